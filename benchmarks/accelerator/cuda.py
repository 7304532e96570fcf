"""The simulated accelerator's functions on a real GPU, so that the same tests and workloads run there."""

import contextlib
import functools
import time
from collections.abc import Iterator

import torch

NAME = "cuda"
_KERNELS = 128  # in a step. CUDA queues about a thousand, so the host runs some eight steps ahead
_TIMED_CYCLES = 10**8


@functools.cache
def _weights() -> torch.Tensor:
    return torch.zeros(1, device=NAME)


@functools.cache
def _cycles_per_second() -> float:
    _weights()  # a model holds memory on its device
    for _ in range(2):  # the first raises the clocks
        began = time.perf_counter()
        torch.cuda._sleep(_TIMED_CYCLES)
        torch.cuda.synchronize()
    return _TIMED_CYCLES / (time.perf_counter() - began)


def launch(seconds: float) -> None:
    """Queue a step that takes the device so long, and return as soon as the queue has room."""
    cycles = round(seconds * _cycles_per_second() / _KERNELS)
    for _ in range(_KERNELS):
        torch.cuda._sleep(cycles)


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    """Capture a graph in the block."""
    weights = _weights()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        weights.add_(1)
        yield
