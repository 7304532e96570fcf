"""A loop shaped like nanoGPT's: no DataLoader, but a function that is called for each batch."""

import torch
from common import BATCH, EPOCHS, FILES, Training, sample

import autotune


@autotune.watch
def get_batch() -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = zip(*(sample(FILES[index]) for index in torch.randint(len(FILES), (BATCH,))), strict=True)
    return torch.stack(images), torch.tensor(labels)


if __name__ == "__main__":
    training = Training()
    for _ in range(EPOCHS):
        for _ in range(len(FILES) // BATCH):
            training.step(*get_batch())
        training.end_epoch()
