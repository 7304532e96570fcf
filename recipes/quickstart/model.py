"""A small CNN, and its training step on the best device present."""

from collections.abc import Callable

import torch
from torch import nn


def make_step(classes: int = 1000) -> Callable[[list[torch.Tensor]], torch.Tensor]:
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
    blocks = [
        nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())
        for inputs, outputs in ((3, 16), (16, 32), (32, 64))
    ]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    def step(batch: list[torch.Tensor]) -> torch.Tensor:
        images, labels = (part.to(device, non_blocking=True) for part in batch)
        loss = nn.functional.cross_entropy(model(images / 255), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step
