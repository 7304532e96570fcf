"""What the scripts here share. Each is run as `SCRIPT FOLDER EPOCHS`, on a folder of JPEGs with one for each class."""

import hashlib
import random
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

FOLDER, EPOCHS = Path(sys.argv[1]), int(sys.argv[2])
FILES = sorted(FOLDER.glob("*/*.jpg"))
SIZE, BATCH, WORKERS = 64, 16, 2

random.seed(0)
np.random.seed(0)
torch.manual_seed(0)


def augmented(image: Image.Image) -> torch.Tensor:
    """A random square of the image, at the size that the model takes."""
    left, top = random.randrange(image.width // 2), random.randrange(image.height // 3)
    square = image.convert("RGB").crop((left, top, left + 256, top + 256)).resize((SIZE, SIZE))
    return torch.from_numpy(np.array(square)).permute(2, 0, 1) / 255


def sample(path: Path | str) -> tuple[torch.Tensor, int]:
    return augmented(Image.open(path)), int(Path(path).parent.name)


class Photos(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return len(FILES)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return sample(FILES[index])


def small_cnn() -> torch.nn.Module:
    layers = torch.nn.Conv2d(3, 8, 4, 4), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(4), torch.nn.Flatten()
    return torch.nn.Sequential(*layers, torch.nn.Linear(128, 10))


class EpochLog:
    """Prints each epoch's seconds, with a hash of its losses."""

    def __init__(self) -> None:
        self._began, self._losses = time.perf_counter(), hashlib.sha256()

    def add(self, loss: float) -> None:
        self._losses.update(float(loss).hex().encode())

    def end_epoch(self) -> None:
        print(f"\nepoch: {time.perf_counter() - self._began:.3f} {self._losses.hexdigest()[:16]}", flush=True)
        self._began = time.perf_counter()


class Training(EpochLog):
    """A model and its optimizer, for the scripts that have a loop of their own."""

    def __init__(self) -> None:
        self._model = small_cnn()
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=0.01)
        super().__init__()

    def step(self, images: torch.Tensor, labels: torch.Tensor) -> None:
        self._optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(self._model(images), labels)).backward()
        self._optimizer.step()
        self.add(loss.item())
        time.sleep(0.01)  # stands in for a larger model on a GPU
