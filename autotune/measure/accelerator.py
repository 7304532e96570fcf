"""The devices that this process computes on, through torch: CUDA, ROCm, XPU or MPS."""

import contextlib
from typing import Any

import torch

from autotune.engines.internals import empty_pinned_cache


def _backend() -> Any:
    """The accelerator's own module, such as `torch.cuda`, or None."""
    return (
        torch.get_device_module(torch.accelerator.current_accelerator()) if torch.accelerator.is_available() else None
    )


def can_pin() -> bool:
    return _backend() not in (None, torch.mps)


def _peaks() -> dict[int, int]:
    """Bytes by device, for those in use. A script need not have made its device the current one."""
    if (backend := _backend()) is torch.mps:
        return {0: held} if (held := torch.mps.current_allocated_memory()) else {}
    if backend is None or not backend.is_initialized():
        return {}
    # Touching any other device would create a context on it.
    return {index: peak for index in range(backend.device_count()) if (peak := backend.max_memory_allocated(index))}


def step_uuid() -> str | None:
    """The UUID of the device that holds the most, which is empty if it has none. None without such a device."""
    if not (peaks := _peaks()):
        return None
    properties = getattr(_backend(), "get_device_properties", int)
    return str(getattr(properties(max(peaks, key=peaks.__getitem__)), "uuid", ""))


def synchronize() -> None:
    for index in _peaks():
        torch.accelerator.synchronize(index)


def forget_earlier_runs() -> None:
    """Drop their peaks, and the blocks that the allocators keep for them, pinned ones too."""
    if (devices := _peaks()) and (backend := _backend()) is not torch.mps:
        backend.empty_cache()
        empty_pinned_cache()
        for index in devices:
            backend.reset_peak_memory_stats(index)


def peak_share() -> float | None:
    """The step's peak memory over all that it could have, on its fullest device."""
    backend, shares = _backend(), list[float]()
    for index, peak in _peaks().items():
        if backend is torch.mps:  # it keeps no peak, but its driver keeps what was once needed
            return float(torch.mps.driver_allocated_memory() / torch.mps.recommended_max_memory())
        with contextlib.suppress(RuntimeError):  # some Intel GPUs do not tell their free memory
            shares.append(peak / (backend.mem_get_info(index)[0] + backend.memory_reserved(index)))
    return max(shares, default=None)
