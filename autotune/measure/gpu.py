"""The GPU that the step runs on, as NVML sees it."""

import contextlib
import statistics
import threading
import time
from collections.abc import Iterator
from typing import Any

import pynvml

# A reading describes the last sampling period, which is between 1/6 and 1 second by product.
SAMPLING_PERIOD = 1.0
SHORTEST_WINDOW = 2.2


def step_uuid() -> str | None:
    """The UUID of the CUDA device that this process computes on, if there is one."""
    import torch

    if not torch.cuda.is_initialized():
        return None
    device = max(range(torch.cuda.device_count()), key=torch.cuda.max_memory_allocated)
    if not torch.cuda.max_memory_allocated(device):
        return None
    return str(getattr(torch.cuda.get_device_properties(device), "uuid", ""))


def synchronize() -> None:
    import torch

    if torch.cuda.is_initialized():
        if torch.cuda.max_memory_allocated():  # else this would create a context on an unused device
            torch.cuda.synchronize()
    elif torch.backends.mps.is_available():
        torch.mps.synchronize()


def forget_peak() -> None:
    import torch

    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def peak_share() -> float | None:
    """The step's peak memory over all that it could have on its device."""
    import torch

    if not (torch.cuda.is_initialized() and torch.cuda.max_memory_allocated()):
        return None
    free, _ = torch.cuda.mem_get_info()
    return float(torch.cuda.max_memory_allocated() / (free + torch.cuda.memory_reserved()))


class Gpu:
    """Readings of one device. Whatever NVML cannot give is None."""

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
        with contextlib.suppress(pynvml.NVMLError):
            if self._handle is not None:
                return float(pynvml.nvmlDeviceGetUtilizationRates(self._handle).gpu) / 100
        return None

    def memory_used(self) -> int | None:
        with contextlib.suppress(pynvml.NVMLError):
            if self._handle is not None:
                return int(pynvml.nvmlDeviceGetMemoryInfo(self._handle).used)
        return None

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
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
        """The mean of the readings that describe this window and nothing before it."""
        inside = [busy for at, busy in self._readings if opened + SAMPLING_PERIOD <= at <= closed]
        return statistics.fmean(inside) if inside else None

    def figures(self, opened: float, closed: float) -> dict[str, Any]:
        """The fields of a Measurement that describe the GPU."""
        memory = {"gpu_memory": self.memory_used(), "gpu_memory_share": peak_share()}
        return {"on_gpu": self._in_use, "gpu_busy": self.busy(opened, closed)} | memory
