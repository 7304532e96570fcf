"""The GPU that the step runs on, as NVML sees it."""

import contextlib
import statistics
import threading
import time
from collections.abc import Iterator
from typing import Any

import pynvml

from autotune.measure.accelerator import peak_share

# A reading describes the last sampling period, which is between 1/6 and 1 second by product.
SAMPLING_PERIOD = 1.0
SHORTEST_WINDOW = 2.2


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
