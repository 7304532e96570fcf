"""Register the simulated accelerator with torch, and queue work on it."""

import contextlib
import ctypes
import functools
import os
import types
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.accelerator.build import BACKEND, DRIVER, built

NAME = "sim"
STEPS_AHEAD = 8  # that the host may launch before it has to wait
_MEMORY = 80 * 2**30

_driver = ctypes.CDLL(built() / DRIVER, ctypes.RTLD_GLOBAL)
_driver.device_launch.argtypes = ctypes.c_double, ctypes.c_int
_backend = ctypes.CDLL(built() / BACKEND)
for _name in ("device_bytes", "pinned_bytes", "pinned_mappings"):
    getattr(_backend, f"backend_{_name}").restype = ctypes.c_long
for _name in ("in_bad_fork", "end_capture"):
    getattr(_backend, f"backend_{_name}").restype = ctypes.c_bool

pinned_bytes = _backend.backend_pinned_bytes  # that the allocator holds, in use or cached
pinned_mappings = _backend.backend_pinned_mappings  # how often it has had to ask the system for a block


@functools.cache
def _weights() -> torch.Tensor:
    return torch.empty(1, device=NAME)


def launch(seconds: float, steps_ahead: int = STEPS_AHEAD) -> None:
    """Queue a step that takes the device so long, and return as soon as the queue has room."""
    _weights()  # a model holds memory on its device
    _driver.device_launch(seconds, steps_ahead)


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    """Capture a graph in the block."""
    (graph := torch.cuda.CUDAGraph()).capture_begin()
    yield
    graph.capture_end()


class _Graph:
    """Stands in for `torch.cuda.CUDAGraph`. Pinning on any thread during a capture breaks it."""

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        _backend.backend_begin_capture()

    def capture_end(self) -> None:
        if not _backend.backend_end_capture():
            raise RuntimeError("operation failed due to a previous error during capture")


def _is_available() -> bool:
    """As with CUDA, asking leaves later forks unable to use the device. $SIM_BROKEN plays a driver that fails."""
    _backend.backend_touch_runtime()
    return not os.environ.get("SIM_BROKEN")


_module = types.ModuleType(f"torch.{NAME}")
vars(_module).update(
    is_available=_is_available,
    is_initialized=lambda: _backend.backend_device_bytes() > 0 and not _backend.backend_in_bad_fork(),
    _lazy_init=lambda: None,  # without it, older torch takes the device for unused, and does not wait for it
    _is_in_bad_fork=_backend.backend_in_bad_fork,
    device_count=lambda: 1,
    current_device=lambda: 0,
    set_device=lambda index: None,
    manual_seed_all=lambda seed: None,
    get_device_name=lambda index: "Simulated GPU",
    get_device_properties=lambda index: types.SimpleNamespace(uuid="aaaa-1111"),
    max_memory_allocated=lambda index: _backend.backend_device_bytes(),
    memory_reserved=lambda index: _backend.backend_device_bytes(),
    mem_get_info=lambda index: (_MEMORY - _backend.backend_device_bytes(), _MEMORY),
    reset_peak_memory_stats=lambda index: None,
    empty_cache=lambda: None,
)
torch.utils.rename_privateuse1_backend(NAME)
torch._register_device_module(NAME, _module)
_backend.backend_register()
torch.accelerator.empty_host_cache = _backend.backend_empty_pinned_cache
torch.cuda.CUDAGraph = _Graph
