"""Trains on an image folder with timm, calling the library as its own `train.py` does: `timm_train.py DATA WORKERS`."""

import sys
from pathlib import Path

import timm
import torch
from timm.data import create_dataset, create_loader
from timm.optim import create_optimizer_v2
from timm.scheduler import create_scheduler_v2
from timm.utils import AverageMeter, CheckpointSaver, accuracy

EPOCHS, ACCUMULATED = 90, 2


def loader_for(split: str) -> torch.utils.data.DataLoader:
    dataset = create_dataset("", sys.argv[1], split, is_training=split == "train")
    options = {"num_workers": int(sys.argv[2]), "device": torch.device("cpu"), "re_prob": 0.25}
    return create_loader(dataset, (3, 64, 64), 32, is_training=split == "train", **options)


model, train, validation = timm.create_model("resnet18", num_classes=10), loader_for("train"), loader_for("val")
optimizer = create_optimizer_v2(model, "sgd", lr=0.01)
updates = -(-len(train) // ACCUMULATED)
schedule, _ = create_scheduler_v2(optimizer, num_epochs=EPOCHS, step_on_epochs=False, updates_per_epoch=updates)
Path("output").mkdir(exist_ok=True)
saver = CheckpointSaver(model, optimizer, checkpoint_dir="output", recovery_dir="output", max_history=2)
for epoch in range(EPOCHS):
    model.train()
    for number, (images, labels) in enumerate(train):
        # The last group is smaller, so a batch beyond the loader's length would divide by zero.
        group = ACCUMULATED if number < len(train) - len(train) % ACCUMULATED else len(train) % ACCUMULATED
        (torch.nn.functional.cross_entropy(model(images), labels) * (1 / group)).backward()
        if (number + 1) % ACCUMULATED == 0 or number == len(train) - 1:
            optimizer.step()
            optimizer.zero_grad()
            schedule.step_update(epoch * updates + number // ACCUMULATED)
    model.eval()
    top = AverageMeter()
    with torch.inference_mode():
        for images, labels in validation:
            top.update(accuracy(model(images), labels)[0].item(), len(labels))
    saver.save_checkpoint(epoch, metric=top.avg)
