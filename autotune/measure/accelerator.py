"""Synchronise and time the devices that the step runs on, through torch.

Only `can_pin` and `is_unusable` start a device's runtime, after which a forked process could not use the device.
"""

import collections
import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from autotune.loading.torch_internals import empty_pinned_cache, started_backend


def can_pin() -> bool:
    """Whether there is an accelerator that pinned memory works with."""
    return torch.accelerator.is_available() and started_backend() is not torch.mps


def is_unusable() -> bool:
    """Whether torch was built for an accelerator, and cannot use it."""
    built_for = torch.accelerator.current_accelerator()
    return built_for is not None and built_for.type != "cpu" and not torch.accelerator.is_available()


def _on_device(index: int | None) -> Any:
    """Make a device the current one for a block. Otherwise, torch would start the current one as it switches back."""
    return getattr(started_backend(), "device", contextlib.nullcontext)(index)


def _peaks() -> dict[int, int]:
    """Return the peak bytes of each device that is in use. A script need not have made its device the current one."""
    if (backend := started_backend()) is None:
        return {}
    if backend is torch.mps:
        return {0: held} if (held := torch.mps.current_allocated_memory()) else {}
    # Touching any other device would create a context on it.
    return {index: peak for index in range(backend.device_count()) if (peak := backend.max_memory_allocated(index))}


def step_device() -> int | None:
    """Return the index of the device that holds the most memory, or None if none is in use."""
    peaks = _peaks()
    return max(peaks, key=peaks.__getitem__, default=None)


def device_uuid(index: int) -> str:
    """Return a device's UUID, or "" if it has none."""
    properties = getattr(started_backend(), "get_device_properties", int)
    return str(getattr(properties(index), "uuid", ""))


def has_queued_work(index: int) -> bool:
    """Whether the device's current stream has work that is not done yet. It does not wait."""
    return not torch.accelerator.current_stream(index).query()


def synchronize() -> None:
    """Wait for all queued work on the devices that are in use."""
    for index in _peaks():
        with _on_device(index):
            torch.accelerator.synchronize(index)


def release_pinned_memory() -> None:
    """Give back the pinned blocks that torch keeps for reuse."""
    if started_backend() not in (None, torch.mps):
        empty_pinned_cache()


def forget_earlier_runs() -> None:
    """Reset the peak memory, and release the blocks that the allocators have cached, pinned ones too."""
    if (devices := _peaks()) and (backend := started_backend()) is not torch.mps:
        backend.empty_cache()
        empty_pinned_cache()
        for index in devices:
            backend.reset_peak_memory_stats(index)


def peak_share() -> float | None:
    """Return the step's peak memory as a share of all that it could have, on its fullest device."""
    backend, shares = started_backend(), list[float]()
    for index, peak in _peaks().items():
        if backend is torch.mps:  # it keeps no peak, but its driver keeps what was once needed
            return float(torch.mps.driver_allocated_memory() / torch.mps.recommended_max_memory())
        with contextlib.suppress(RuntimeError):  # some Intel GPUs do not tell their free memory
            shares.append(peak / (backend.mem_get_info(index)[0] + backend.memory_reserved(index)))
    return max(shares, default=None)


class StepEvents:
    """Finds out when the device finishes each step, from events in its queue. The loop never waits for them.

    Times are those of `clock`. Without a device, and on Apple's MPS, it records nothing.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._pending: collections.deque[torch.Event] = collections.deque()
        self.find_device()

    def find_device(self) -> None:
        """Look for the step's device, and forget how long its steps take."""
        self._device = None if started_backend() is torch.mps else step_device()
        self._shortest_step = math.inf

    @property
    def is_recording(self) -> bool:
        return self._device is not None

    def restart(self) -> None:
        """Wait for the device, and forget the steps so far."""
        synchronize()
        if self.is_recording:
            with _on_device(self._device):
                self._pending.clear()
                self._origin = self._record()
                self._origin.synchronize()
        self._began = self._last_finish = self._clock()

    def _record(self) -> torch.Event:
        stream = torch.accelerator.current_stream(self._device)
        event = torch.Event(stream.device, enable_timing=True)
        event.record(stream)
        return event

    def mark(self) -> float:
        """Note that the loop has queued a step. Returns the earliest time at which the device may finish it."""
        with _on_device(self._device):
            self._pending.append(self._record())
        if math.isinf(self._shortest_step):
            return self._last_finish
        return self._last_finish + len(self._pending) * self._shortest_step

    def finished(self) -> Iterator[float]:
        """Yield the time of each step that the device has finished since the last call, in order."""
        while self._pending and self._pending[0].query():
            with _on_device(self._device):
                finish = self._began + self._origin.elapsed_time(self._pending.popleft()) / 1000
            self._shortest_step = min(self._shortest_step, finish - self._last_finish)
            self._last_finish = finish
            yield finish
