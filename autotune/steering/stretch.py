"""What a stretch of a real run cost."""

from __future__ import annotations

import dataclasses

_ALWAYS_AT_HAND = 0.5  # cores


@dataclasses.dataclass(frozen=True)
class Stretch:
    """Totals for one loader, so that stretches add up. Times are seconds, and leave out waits for other loaders."""

    batches: int = 0  # without the first of each pass
    wait: float = 0.0  # for those
    wait_cpu: float = 0.0  # the part in which this process computed: the hand-over, or the loading itself
    late: float = 0.0  # the part in which batches were plainly not ready
    steps: int = 0
    step: float = 0.0
    starts: int = 0  # passes begun
    restart: float = 0.0  # waiting for their first batch, and for their end
    cold: int = 0  # starts of persistent workers, which will not come again
    samples: float = 0.0
    wall: float = 0.0  # over which the next three were read, which leaves out a pass's start
    host_cpu: float = 0.0
    machine_cpu: float = 0.0  # on the CPUs that this process may use
    worker_cpu: float = 0.0
    # The rest is from the workers' tally, which a watched run has not.
    loaded: float = 0.0
    load_cpu: float = 0.0  # without the hand-over and other threads
    load_blocked: float = 0.0
    longest: float = 0.0

    def __add__(self, other: Stretch) -> Stretch:
        sums = {name: value + getattr(other, name) for name, value in vars(self).items()}
        sums["longest"] = max(self.longest, other.longest)
        return Stretch(**sums)

    @property
    def step_each(self) -> float:
        return self.step / max(1, self.steps)

    @property
    def wait_each(self) -> float:
        return self.wait / max(1, self.batches)

    @property
    def handover(self) -> float:
        return self.wait_cpu / max(1, self.batches)

    @property
    def period(self) -> float:
        """From one batch to the next, once a pass is under way."""
        return max(1e-9, self.step_each + self.wait_each)

    @property
    def seconds(self) -> float:
        return max(1e-9, self.step + self.wait + self.restart)

    @property
    def lost(self) -> float:
        """The share of the time spent waiting."""
        return (self.wait + self.restart) / self.seconds

    @property
    def worker_cpu_each(self) -> float:
        return self.worker_cpu / (self.loaded or self.batches or 1)

    @property
    def host_cpu_each(self) -> float:
        return self.host_cpu / max(1, self.batches)

    @property
    def cores_used(self) -> float:
        """By this process and the loader's workers."""
        return (self.host_cpu + self.worker_cpu_each * self.batches) / max(1e-9, self.wall)

    def cores_at_hand(self, share: float, allowed: int, ranks: int) -> float:
        """Those in use, and this rank's part of the idle ones, up to its `share` of the machine."""
        idle = max(0.0, allowed - self.machine_cpu / max(1e-9, self.wall))
        # Other programs yield to a process that wants to run, so a full machine still has some to give.
        return min(share, max(_ALWAYS_AT_HAND, self.cores_used + idle / ranks))

    def load(self, workers: int) -> tuple[float, float]:
        """CPU seconds and blocked seconds that one batch takes to load. Without a tally, workers count as busy."""
        if not workers:
            return self.handover, max(0.0, self.wait_each - self.handover)
        if self.loaded:
            return self.worker_cpu_each, self.load_blocked / self.loaded
        return self.worker_cpu_each, max(0.0, workers * self.period - self.worker_cpu_each)
