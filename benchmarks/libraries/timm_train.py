"""timm's `create_loader`. A third argument picks its MultiEpochsDataLoader, whose one iterator never ends."""

import sys

import torch
from common import BATCH, EPOCHS, FOLDER, SIZE, WORKERS, Training
from timm.data import create_dataset, create_loader

if __name__ == "__main__":
    loader = create_loader(
        create_dataset("", str(FOLDER), is_training=True),
        SIZE,
        BATCH,
        is_training=True,
        scale=(0.05, 0.15),
        num_workers=WORKERS,
        device=torch.device("cpu"),
        use_multi_epochs_loader=bool(sys.argv[3:]),
    )
    training = Training()
    for _ in range(EPOCHS):
        for images, labels in loader:
            training.step(images, labels)
        training.end_epoch()
