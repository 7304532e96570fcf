"""Tell a host's hang from slow work, and stop a trial before memory runs out."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable

import psutil

from autotune.measure.records import Failure
from autotune.profiles.limits import SystemMemory, io_counters

STEP = "step"  # the script's own code runs, which may compile a model or save a checkpoint
# Seconds without progress and without CPU or disk activity, by what the host is doing.
_IDLE_SECONDS = {
    "setup": math.inf,
    "first sample": 15.0,
    "first step": 30.0,
    "later step": 30.0,
    "starting workers": 30.0,
    "between passes": 60.0,
    "running": 6.0,
    STEP: 120.0,
}
_WITH_STEPS = ("first step", "later step", "starting workers", "running")  # the phases in which the loop runs
UNSEEN_LOAD_SECONDS = 4.0  # that a batch is expected to take, in a trial before any sample has been timed
_SHORT_SILENCE = 0.5  # seconds, for which it does not matter what the host is doing
_BUSY_FACTOR = 4  # times as long, while the CPUs or the disk are busy
_ACTIVE_CORES = 0.05  # a host that uses fewer is idle


@dataclasses.dataclass
class HangLimits:
    """How long a host may be silent, learnt from the work so far. It outlives a host."""

    stated: float | None = None  # `search.timeout`
    longest: float = 0.0  # the longest silence that ended well
    load_seconds: float = 0.0  # expected of one batch
    workers: int = 1

    def limit(self, phase: str, busy: bool) -> float:
        """Return the seconds of silence that count as a hang in this phase."""
        if self.stated and phase not in ("setup", "between passes"):
            return self.stated
        idle = max(_IDLE_SECONDS[phase], self.stated or 0, 4 * self.longest, 4 * self.load_seconds)
        if busy and phase != "running":
            return math.inf  # indexing a dataset and compiling a model have no usual length: the budget ends them
        return max(_BUSY_FACTOR * idle, 4 * self.load_seconds * self.workers) if busy else idle


class HostWatchdog:
    """Watches one host's process tree. `activity()` returns its total work so far.

    `is_loading()` says whether its loop waits for a loader. Only such a wait can be the fault of the settings.
    """

    def __init__(
        self,
        hang_limits: HangLimits,
        activity: Callable[[], float],
        is_loading: Callable[[], bool],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._limits, self._activity, self._clock = hang_limits, activity, clock
        self._is_loading, self._memory = is_loading, SystemMemory()
        self._free = self._memory.free()
        self._reserve = min(self._memory.reserve, self._free // 2)
        self.enter("setup")

    def enter(self, phase: str) -> None:
        """Note that the host has begun a phase, and restart the clock."""
        self.phase = phase
        self._progressed = self._stepped = self._active = self._sampled = self._clock()
        self._work: float | None = None

    def progress(self) -> None:
        """Note a sign of life."""
        if self.phase not in ("setup", "first step", "starting workers", "between passes"):
            self._limits.longest = max(self._limits.longest, self._clock() - self._stepped)
        self.enter(self.phase)

    def check(self) -> Failure | None:
        """Return a failure if the host hangs or memory is running out. Call it several times a second."""
        return self._memory_failure() or self._hang()

    def _memory_failure(self) -> Failure | None:
        """Return a failure if the machine is about to run out of memory."""
        before, self._free = self._free, self._memory.free()
        # The next look could be too late if memory keeps going at this rate.
        if self._free - 2 * max(0, before - self._free) < self._reserve:
            return Failure("host_memory", f"stopped with only {self._free // 2**20} MB of memory left")
        return None

    def _hang(self) -> Failure | None:
        """Return a failure if the host has made no progress for too long. A busy CPU earns it a longer limit."""
        now = self._clock()
        if now - self._sampled >= 1:
            work = self._activity()
            if self._work is not None and work - self._work > _ACTIVE_CORES * (now - self._sampled):
                self._active = now
            self._work, self._sampled = work, now
        if self.phase in _WITH_STEPS and now - self._progressed > _SHORT_SILENCE and not self._is_loading():
            phase, silence, self._stepped = STEP, now - self._progressed, now
        else:
            phase, silence = self.phase, now - self._stepped
        busy = now - self._active <= self._limits.limit(phase, False)
        if silence <= self._limits.limit(phase, busy):
            return None
        state = "though the CPU was busy" if busy else "with the CPU idle"
        return Failure(
            "hang",
            f"no progress for {silence:.0f} s{' in the step' if phase == STEP else ''}, {state}. "
            "The stacks are in the log. If it is only slow, raise search.timeout",
            where="step" if phase == STEP else "load",
        )


def tree_activity(root: psutil.Process) -> float:
    """Add up the CPU seconds of the processes below `root`, with a second for each 10 MB of their disk I/O."""
    work = 0.0
    with contextlib.suppress(psutil.Error):
        for process in root.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                work += sum(process.cpu_times()[:4])
                counters = io_counters(process)
                work += (counters.get("read_bytes", 0) + counters.get("write_bytes", 0)) / 1e7
    return work
