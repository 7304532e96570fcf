"""ResNet-50 on JPEGs, as an ordinary script that saves checkpoints. It can print its rate or its losses, and end."""

import argparse
import io
import itertools
import json
import random
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

_WARM_UP_STEPS = 10


class Photos(Dataset):
    def __init__(self, folder: Path, side: int, length: int) -> None:
        self.paths, self.side, self.length = sorted(folder.glob("*.jpg")), side, length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        # A few pictures stand in for many. The index at their end keeps a cache from telling.
        content = self.paths[index % len(self.paths)].read_bytes() + index.to_bytes(8, "little")
        image = Image.open(io.BytesIO(content)).convert("RGB")
        crop = round(min(image.size) * random.uniform(0.5, 1))
        left, top = (random.randint(0, length - crop) for length in image.size)
        pixels = np.array(image.resize((self.side, self.side), box=(left, top, left + crop, top + crop)))
        return torch.from_numpy(pixels).permute(2, 0, 1).float().div_(255), index % 1000


def convolution(inputs: int, outputs: int, size: int = 1, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        inner = convolution(inputs, width), nn.ReLU(), convolution(width, width, 3, stride), nn.ReLU()
        self.body = nn.Sequential(*inner, convolution(width, 4 * width))
        self.shortcut = nn.Identity() if inputs == 4 * width else convolution(inputs, 4 * width, 1, stride)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.body(features) + self.shortcut(features))


def resnet(depths: tuple[int, ...], width: int) -> nn.Module:
    layers, inputs = [convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], width
    for stage, depth in enumerate(depths):
        for block in range(depth):
            layers.append(Bottleneck(inputs, width << stage, 2 if stage and not block else 1))
            inputs = 4 * (width << stage)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--samples", type=int, default=1_000_000)
    parser.add_argument("--no-pin", action="store_true")
    parser.add_argument(
        "--tiny", action="store_true", help="a small model on the CPU, beside the simulated accelerator"
    )
    parser.add_argument("--seconds", type=float, help="print the samples/s over so long")
    parser.add_argument("--steps", type=int, help="print the losses of so many seeded steps, and their times")
    options = parser.parse_args()
    if options.steps:
        torch.manual_seed(0)
        torch.backends.cudnn.deterministic = True
    if options.tiny:
        from benchmarks.accelerator import device_step

        simulated_step = device_step(20 if options.samples > 10_000 else 2)
    device = torch.device("cpu") if options.tiny else torch.accelerator.current_accelerator()
    model = resnet((1,), 2) if options.tiny else resnet((3, 4, 6, 3), 64)
    model = model.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    dataset, pin = Photos(options.data, 32 if options.tiny else 224, options.samples), not options.no_pin
    loader = DataLoader(dataset, options.batch_size, shuffle=True, num_workers=options.workers, pin_memory=pin)
    opened = first = None
    losses, times = [], []
    for step, (images, labels) in enumerate(itertools.chain.from_iterable(itertools.repeat(loader))):
        images = images.to(device, non_blocking=True).contiguous(memory_format=torch.channels_last)
        with torch.autocast(device.type, torch.bfloat16, enabled=not options.tiny):
            loss = nn.functional.cross_entropy(model(images), labels.to(device, non_blocking=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if options.tiny:
            simulated_step([images])
        if not step:
            torch.save(model.state_dict(), "last.pt")
            began = time.perf_counter()
        if options.steps:
            losses.append(loss.detach())
            times.append(time.perf_counter() - began)
            if len(losses) == options.steps:
                print(json.dumps({"losses": torch.stack(losses).tolist(), "times": times}))
                return
        # Whole rounds, once the queue that filled during the first step is used up.
        queue = loader.num_workers * (loader.prefetch_factor or 0)
        if options.seconds and step > queue + _WARM_UP_STEPS and step % max(1, loader.num_workers) == 0:
            if not opened:
                torch.accelerator.synchronize()
                opened, first = time.perf_counter(), step
            elif time.perf_counter() - opened > options.seconds:
                torch.accelerator.synchronize()
                print((step - first) * options.batch_size / (time.perf_counter() - opened))
                return


if __name__ == "__main__":
    main()
