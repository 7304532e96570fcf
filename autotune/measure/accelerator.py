"""Synchronise and monitor the devices that the step runs on: through torch for any kind, and through NVML."""

import contextlib
import statistics
import threading
import time
from collections.abc import Iterator
from typing import Any

import pynvml
import torch

from autotune.loading.torch_internals import empty_pinned_cache


def _backend() -> Any:
    """Return the accelerator's own module, such as `torch.cuda`, or None."""
    return (
        torch.get_device_module(torch.accelerator.current_accelerator()) if torch.accelerator.is_available() else None
    )


def can_pin() -> bool:
    """Whether there is an accelerator that pinned memory works with."""
    return _backend() not in (None, torch.mps)


def _peaks() -> dict[int, int]:
    """Return the peak bytes of each device that is in use. A script need not have made its device the current one."""
    if (backend := _backend()) is torch.mps:
        return {0: held} if (held := torch.mps.current_allocated_memory()) else {}
    if backend is None or not backend.is_initialized():
        return {}
    # Touching any other device would create a context on it.
    return {index: peak for index in range(backend.device_count()) if (peak := backend.max_memory_allocated(index))}


def step_uuid() -> str | None:
    """Return the UUID of the device that holds the most memory, "" if it has no UUID, or None if none is in use."""
    if not (peaks := _peaks()):
        return None
    properties = getattr(_backend(), "get_device_properties", int)
    return str(getattr(properties(max(peaks, key=peaks.__getitem__)), "uuid", ""))


def synchronize() -> None:
    """Wait for all queued work on the devices that are in use."""
    for index in _peaks():
        torch.accelerator.synchronize(index)


def forget_earlier_runs() -> None:
    """Reset the peak memory, and release the blocks that the allocators have cached, pinned ones too."""
    if (devices := _peaks()) and (backend := _backend()) is not torch.mps:
        backend.empty_cache()
        empty_pinned_cache()
        for index in devices:
            backend.reset_peak_memory_stats(index)


def peak_share() -> float | None:
    """Return the step's peak memory as a share of all that it could have, on its fullest device."""
    backend, shares = _backend(), list[float]()
    for index, peak in _peaks().items():
        if backend is torch.mps:  # it keeps no peak, but its driver keeps what was once needed
            return float(torch.mps.driver_allocated_memory() / torch.mps.recommended_max_memory())
        with contextlib.suppress(RuntimeError):  # some Intel GPUs do not tell their free memory
            shares.append(peak / (backend.mem_get_info(index)[0] + backend.memory_reserved(index)))
    return max(shares, default=None)


# A reading describes the last sampling period, which is between 1/6 and 1 second by product.
SAMPLING_PERIOD = 1.0
SHORTEST_WINDOW = 2.2


class GpuMonitor:
    """NVML's readings of one device. Whatever NVML cannot give is None."""

    def __init__(self, uuid: str | None) -> None:
        self._in_use, self._handle = uuid is not None, None
        self._readings: list[tuple[float, float]] = []
        with contextlib.suppress(pynvml.NVMLError):
            if uuid:
                pynvml.nvmlInit()
                # By UUID: CUDA and NVML number their devices differently.
                for index in range(pynvml.nvmlDeviceGetCount()):
                    with contextlib.suppress(pynvml.NVMLError):
                        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                        if pynvml.nvmlDeviceGetUUID(handle).endswith(uuid):
                            self._handle = handle

    def busy_now(self) -> float | None:
        """Return NVML's latest busy ratio, from 0 to 1, or None if there is none."""
        with contextlib.suppress(pynvml.NVMLError):
            if self._handle is not None:
                return float(pynvml.nvmlDeviceGetUtilizationRates(self._handle).gpu) / 100
        return None

    def memory_used(self) -> int | None:
        """Return the bytes in use on the whole device, or None if NVML cannot say."""
        with contextlib.suppress(pynvml.NVMLError):
            if self._handle is not None:
                return int(pynvml.nvmlDeviceGetMemoryInfo(self._handle).used)
        return None

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Poll the busy ratio on a thread for the duration of the block."""
        self._readings = []
        done = threading.Event()

        def poll() -> None:
            while not done.wait(0.1):
                if (busy := self.busy_now()) is not None:
                    self._readings.append((time.perf_counter(), busy))

        if self._handle is not None:
            threading.Thread(target=poll, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def busy(self, opened: float, closed: float) -> float | None:
        """Return the mean of the readings that describe the time from `opened` to `closed` and nothing before it."""
        inside = [busy for at, busy in self._readings if opened + SAMPLING_PERIOD <= at <= closed]
        return statistics.fmean(inside) if inside else None

    def figures(self, opened: float, closed: float) -> dict[str, Any]:
        """Return the fields of a `Measurement` that describe the GPU."""
        memory = {"gpu_memory": self.memory_used(), "gpu_memory_share": peak_share()}
        return {"on_gpu": self._in_use, "gpu_busy": self.busy(opened, closed)} | memory
