"""The accelerator that the benchmark and the tests train on: a simulated one, or with ACCELERATOR=cuda a real GPU.

On the simulated one, torch's real pinning, pin thread, events and `torch.accelerator` run without a GPU.
"""

import importlib
import os
import time
from collections.abc import Callable
from typing import Any

import torch


def is_simulated() -> bool:
    return os.environ.get("ACCELERATOR") != "cuda"


def device() -> Any:
    """Return the accelerator's module, which has `NAME`, `launch(seconds)` and `capturing()`.

    The simulated one then stays registered with torch for the life of the process.
    """
    return importlib.import_module(f"benchmarks.accelerator.{'simulated' if is_simulated() else 'cuda'}")


def finished_at() -> float:
    """Wait for the queued work, if there is a device, and return the time."""
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


def device_step(fixed_ms: float, sample_ms: float = 0, synchronizes: bool = False) -> Callable[[Any], None]:
    """A step that copies its inputs to the device and queues its work. One that `synchronizes` also waits for it."""
    accelerator = device()
    accelerator.launch(0)

    def step(batch: Any) -> None:
        for tensor in [batch[0]] if isinstance(batch[0], torch.Tensor) else batch[0]:
            tensor.to(accelerator.NAME, non_blocking=True)
        accelerator.launch((fixed_ms + sample_ms * len(batch[0])) / 1000)
        if synchronizes:
            torch.accelerator.synchronize()

    return step
