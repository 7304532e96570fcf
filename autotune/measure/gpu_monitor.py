"""Read how busy the step's GPU is, and its memory, through NVML."""

import contextlib
import dataclasses
import itertools
from typing import Any

import pynvml

from autotune.measure import accelerator

_PERIODS_IN_WINDOW = 2.5  # so that a whole sampling period lies inside it, and has been reported
_LATE = 1.5  # periods. Some drivers take no samples while the GPU is idle


@dataclasses.dataclass(frozen=True)
class BusyTime:
    """The seconds that NVML's samples cover, and those of them in which a kernel ran."""

    busy: float = 0.0
    sampled: float = 0.0

    def __add__(self, later: "BusyTime") -> "BusyTime":
        return BusyTime(self.busy + later.busy, self.sampled + later.sampled)

    @property
    def ratio(self) -> float | None:
        return self.busy / self.sampled if self.sampled else None


class GpuMonitor:
    """NVML's readings of the device that the step uses now. Whatever NVML cannot give is None.

    The driver keeps its latest samples, so nothing has to poll it.
    """

    def __init__(self) -> None:
        self.device = accelerator.step_device()
        self._handle = None if self.device is None else _handle_of(accelerator.device_uuid(self.device))
        self.restart()

    def _samples(self) -> list[tuple[float, float]]:
        """Return the end of each sampling period, in seconds of NVML's own clock, with its busy ratio."""
        with contextlib.suppress(pynvml.NVMLError):
            if self._handle is not None:
                _, samples = pynvml.nvmlDeviceGetSamples(self._handle, pynvml.NVML_GPU_UTILIZATION_SAMPLES, 0)
                return sorted((each.timeStamp / 1e6, min(1.0, each.sampleValue.uiVal / 100)) for each in samples)
        return []

    def shortest_window(self) -> float:
        """Return the seconds that a busy ratio needs, or 0 if none can be had."""
        return _PERIODS_IN_WINDOW * _period(self._samples())

    def restart(self) -> None:
        """Make the next reading cover no time before now."""
        self._read_up_to = max((end for end, _ in self._samples()), default=0.0)
        self._is_in_earlier_period = True

    def read(self) -> list[BusyTime]:
        """Return the busy time of each sampling period that has ended since the last reading."""
        samples, periods = self._samples(), []
        period = _period(samples)
        for end, ratio in samples:
            if (gap := end - self._read_up_to) <= 0:
                continue
            if not self._is_in_earlier_period:
                periods.append(BusyTime(ratio * (gap if gap < _LATE * period else period), gap))
            self._read_up_to, self._is_in_earlier_period = end, False
        return periods

    def busy_now(self) -> float | None:
        """Return NVML's latest busy ratio, from 0 to 1."""
        with contextlib.suppress(pynvml.NVMLError):
            if self._handle is not None:
                return float(pynvml.nvmlDeviceGetUtilizationRates(self._handle).gpu) / 100
        return None

    def memory_used(self) -> int | None:
        """Return the bytes in use on the whole device."""
        with contextlib.suppress(pynvml.NVMLError):
            if self._handle is not None:
                return int(pynvml.nvmlDeviceGetMemoryInfo(self._handle).used)
        return None

    def figures(self, periods: list[BusyTime]) -> dict[str, Any]:
        """Return the fields of a `Measurement` that describe the GPU in these sampling periods."""
        memory = {"gpu_memory": self.memory_used(), "gpu_memory_share": accelerator.peak_share()}
        return {"on_gpu": self.device is not None, "gpu_busy": sum(periods, BusyTime()).ratio} | memory


def _handle_of(uuid: str) -> Any:
    """Return NVML's handle for a device, or None. CUDA and NVML number their devices differently."""
    if not uuid:
        return None
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError):
                if pynvml.nvmlDeviceGetUUID(handle := pynvml.nvmlDeviceGetHandleByIndex(index)).endswith(uuid):
                    return handle
    return None


def _period(samples: list[tuple[float, float]]) -> float:
    """Return the driver's sampling period, which is between 1/6 and 1 second by product, or 0 without samples."""
    gaps = sorted(later - earlier for (earlier, _), (later, _) in itertools.pairwise(samples))
    return min(1.0, gaps[len(gaps) // 4]) if gaps else 0.0
