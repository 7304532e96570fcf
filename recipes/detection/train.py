"""Detection as torchvision's reference feeds it: a list of images and a list of targets. It knows no autotune."""

import argparse
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

sys.path.append(str(Path(__file__).resolve().parent.parent))
from workloads import Detections, as_lists

BACKBONE_SECONDS = 0.01  # a sleep stands in for the work on an accelerator


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--images", type=int, default=6400)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    dataset = Detections(arguments.images, side=192)
    loader = DataLoader(dataset, 32, shuffle=True, num_workers=arguments.workers, collate_fn=as_lists)
    head = nn.Linear(3 * 4 * 6, 4)
    optimizer = torch.optim.SGD(head.parameters(), lr=0.01)
    for epoch in range(1, arguments.epochs + 1):
        began, total = time.perf_counter(), 0.0
        for images, targets in loader:
            features = torch.stack([image[:, :128:32, ::32] for image in images]).flatten(1)
            boxes = torch.stack([target["boxes"][0] for target in targets]) / dataset.side
            loss = nn.functional.smooth_l1_loss(head(features), boxes)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
            time.sleep(BACKBONE_SECONDS)
        rate = len(dataset) / (time.perf_counter() - began)
        print(f"epoch {epoch}: loss {total / len(loader):.9f}, {rate:.0f} samples/s")


if __name__ == "__main__":
    main()
