"""A loop over timm's `create_loader` that knows nothing of autotune."""

import sys
import time
from pathlib import Path

import torch
from PIL import Image
from timm.data import create_loader

sys.path.append(str(Path(__file__).resolve().parent.parent))
from workloads import Features, small_cnn


class Pictures(Features):
    transform = None  # timm sets it

    def __getitem__(self, index: int) -> tuple[object, int]:
        features, label = super().__getitem__(index)
        return self.transform(Image.fromarray(features.reshape(16, 16).numpy()).convert("RGB")), label


if __name__ == "__main__":
    dataset, model = Pictures(1600, latency_ms=6), small_cnn()
    loader = create_loader(dataset, 32, 16, is_training=True, num_workers=1, device=torch.device("cpu"))
    optimizer, began = torch.optim.SGD(model.parameters(), lr=0.01), time.perf_counter()
    for images, labels in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        time.sleep(0.02)  # stands in for a GPU's work
    print(f"{len(dataset) / (time.perf_counter() - began):.0f} samples/s")
