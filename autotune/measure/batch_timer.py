"""What a stretch of a real run cost."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable
from typing import Any

from autotune.config.settings import Settings
from autotune.live_run.worker import Tally
from autotune.measure.usage import usage
from autotune.report.history import RatePoint

_ALWAYS_AT_HAND = 0.5  # cores


@dataclasses.dataclass(frozen=True)
class IntervalStats:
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

    def __add__(self, other: IntervalStats) -> IntervalStats:
        sums = {name: value + getattr(other, name) for name, value in vars(self).items()}
        sums["longest"] = max(self.longest, other.longest)
        return IntervalStats(**sums)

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


_TICK = 0.25  # seconds in a stretch, at the least
_PAUSE = 200  # times what closing a stretch costs, until the next
_LATE = 0.008  # seconds; a batch that is ready comes sooner, even where hand-overs are slow
_INTERLUDE = 8  # batches of other loaders between two of this one: a validation, and no step
_MOST_POINTS = 400


@dataclasses.dataclass
class ProcessTotals:
    """What all loaders of a process add to."""

    began: float = dataclasses.field(default_factory=time.perf_counter)
    waited: float = 0.0
    batches: int = 0


class BatchTimer:
    """Of one loader. It cuts the run into stretches of whole rounds of the workers, and puts them on `closed`.

    `after_batch` is called with a batch in hand, when there are new stretches. Its time counts as no step.
    """

    def __init__(self, shared: ProcessTotals, after_batch: Callable[[Any], None]) -> None:
        self._shared, self._after_batch = shared, after_batch
        self.closed: list[tuple[Settings | None, IntervalStats]] = []  # None: the settings changed in it
        self.total, self.points, self._span = IntervalStats(), list[RatePoint](), 1.0
        self.batch_samples, self.pass_batches = 0, 0  # the second of the last pass that has ended
        self.settings: Settings | None = None
        self.tally: Tally | None = None
        self.worker_ids: Callable[[], list[int]] = list  # of those that keep no tally
        self.is_open, self._is_mixed, self._has_stepped = False, False, False
        self._count, self._left, self._waited, self._seen, self._every = 0, 0.0, 0.0, 0, _TICK
        self._first = 0
        self._open()

    def _open(self) -> None:
        self._batches = self._steps = self._starts = self._cold = 0
        self._wait = self._wait_cpu = self._late = self._step = self._restart = 0.0
        self._usage = usage(self.worker_ids())
        self._opened, self._due = self._usage.time, self._usage.time + self._every

    def begin(self, start: Callable[[], Any]) -> Any:
        """Call what starts a pass."""
        self.end()
        self._open()
        self.is_open, self._count, self._left, began = True, 0, 0.0, time.perf_counter()
        try:
            return start()
        finally:
            self._restart = time.perf_counter() - began
            self._shared.waited += self._restart

    def runs_with(self, settings: Settings | None, tally: Tally | None = None, *, is_cold: bool = False) -> None:
        """From the batch that is being fetched. None while one engine takes over from another."""
        if tally is not self.tally or not self._count:
            self._first = self._count  # the batch at which these workers took over
        self.settings, self.tally, self._cold = settings, tally, self._cold + is_cold
        if self._count:
            self._is_mixed, self._due = True, 0.0

    def take(self, fetch: Callable[[], Any]) -> Any:
        """Fetch the next batch. This is all that a loop pays for each, so it is kept flat."""
        asked, cpu, shared = time.perf_counter(), time.thread_time(), self._shared
        if self._left and shared.batches - self._seen <= _INTERLUDE:
            self._step += max(0.0, asked - self._left - (shared.waited - self._waited))
            self._steps += 1
        try:
            batch = fetch()
        except StopIteration:
            self._restart += time.perf_counter() - asked
            self.end()
            raise
        cpu, came = time.thread_time() - cpu, time.perf_counter()
        wait = came - asked
        if self._count:
            self._batches += 1
            self._wait += wait
            self._wait_cpu += cpu
            if wait - cpu > _LATE:
                self._late += self._lateness(asked, wait - cpu)
        else:
            self._starts, self._restart = 1, self._restart + wait
        if came >= self._due or not self._count:
            came = self._look_up(batch, came)
        self._count += 1
        shared.batches = self._seen = shared.batches + 1
        shared.waited = self._waited = shared.waited + came - asked
        # A run's first step may compile for minutes, and says nothing of the others.
        self._left, self._has_stepped = came * self._has_stepped, True
        return batch

    def _lateness(self, asked: float, wait: float) -> float:
        """The part of a wait in which the batch was still being loaded. The rest is a slow hand-over."""
        return max(0.0, min(wait, self.tally.ended(self._count - self._first) - asked)) if self.tally else wait

    def _look_up(self, batch: Any, came: float) -> float:
        """Close the stretch if a round has ended. Returns the time at which the loop gets the batch."""
        if not self._count:
            self._after_batch(batch)
            self._usage = usage(self.worker_ids())  # without what starting the pass took
        elif self._is_mixed or not self.settings or not self._batches % max(1, self.settings.num_workers):
            self._close()
            self._every = max(_TICK, _PAUSE * min(0.01, time.perf_counter() - came))
            self._after_batch(batch)
            self._open()
        return time.perf_counter()

    def cut(self) -> None:
        """Close the stretch that is under way."""
        if self.is_open:
            self._close()
            self._open()
            self._left = 0.0

    def end(self) -> None:
        if self.is_open:
            self._close()
            self.is_open, self._left, self.pass_batches = False, 0.0, self._count

    def _close(self) -> None:
        used = usage(self.worker_ids()) - self._usage
        of_workers = self.tally.take() if self.tally else {"worker_cpu": max(0.0, used.tree - used.host)}
        stretch = IntervalStats(
            batches=self._batches,
            wait=self._wait,
            wait_cpu=self._wait_cpu,
            late=self._late,
            steps=self._steps,
            step=self._step,
            starts=self._starts,
            restart=self._restart,
            cold=self._cold,
            samples=(self._batches + self._starts) * self.batch_samples,
            wall=used.time,
            host_cpu=used.host,
            machine_cpu=used.machine,
            **of_workers,
        )
        self.closed.append((None if self._is_mixed else self.settings, stretch))
        self.total, self._is_mixed = self.total + stretch, False
        seconds = time.perf_counter() - self._opened
        self._plot(RatePoint(self._opened - self._shared.began, seconds, stretch.samples, self._wait + self._restart))

    def _plot(self, point: RatePoint) -> None:
        """Points grow wider as the run goes on, so that there are never many."""
        points = [point]
        if len(self.points) >= _MOST_POINTS:
            points, self.points, self._span = [*self.points, point], [], 2 * self._span
        for each in points:
            if self.points and each.at - self.points[-1].at < self._span:
                self.points[-1] = self.points[-1].joined(each)
            else:
                self.points.append(each)
