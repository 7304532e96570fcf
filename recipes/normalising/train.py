"""An ordinary script, with a flag that says where its images become normalised floats."""

import argparse
import itertools
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).parent.parent))
from pictures import Pictures, normalised

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--normalise", choices=["workers", "step"], default="workers")
    parser.add_argument("--steps", type=int, default=3000)
    arguments = parser.parse_args()
    model = torch.nn.Linear(3 * 7 * 7, 10)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = DataLoader(Pictures(normalise=arguments.normalise), batch_size=32, shuffle=True, num_workers=2)
    began = time.perf_counter()
    for images, labels in itertools.islice(loader, arguments.steps):
        images = images[..., ::32, ::32]  # little is left for the CPU, and a sleep stands in for the GPU's work
        if arguments.normalise == "step":
            images = normalised(images)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images.flatten(1)), labels).backward()
        optimizer.step()
        time.sleep(0.01)
    print(f"{32 * arguments.steps / (time.perf_counter() - began):,.0f} samples/s")
