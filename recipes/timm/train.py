"""A loop over timm's `create_loader` that knows nothing of autotune."""

import argparse
import sys
import time
from pathlib import Path

import torch
from PIL import Image
from timm.data import create_loader
from timm.models import resume_checkpoint
from timm.utils import CheckpointSaver

sys.path.append(str(Path(__file__).resolve().parent.parent))
from workloads import Features, small_cnn


class Pictures(Features):
    transform = None  # timm sets it

    def __getitem__(self, index: int) -> tuple[object, int]:
        features, label = super().__getitem__(index)
        return self.transform(Image.fromarray(features.reshape(16, 16).numpy()).convert("RGB")), label


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path, default="output")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--resume", action="store_true")
    arguments = parser.parse_args()
    arguments.out.mkdir(exist_ok=True)
    dataset, model, done = Pictures(1600, latency_ms=6), small_cnn(), 0
    loader = create_loader(dataset, 32, 16, is_training=True, num_workers=1, device=torch.device("cpu"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if arguments.resume:
        done = resume_checkpoint(model, arguments.out / "last.pth.tar", optimizer)
        print(f"Resumed after epoch {done}")
    # It saves through a temporary file, hard links and deletes.
    saver = CheckpointSaver(model, optimizer, checkpoint_dir=arguments.out, recovery_dir=arguments.out, max_history=2)
    began = time.perf_counter()
    for epoch in range(done, arguments.epochs):
        for step, (images, labels) in enumerate(loader, 1):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            time.sleep(0.02)  # stands in for a GPU's work
            if step % 50 == 0:
                saver.save_checkpoint(epoch, metric=epoch * len(loader) + step)
    print(f"{(arguments.epochs - done) * len(dataset) / (time.perf_counter() - began):.0f} samples/s")
