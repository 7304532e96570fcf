"""Turn the intervals of a real run into evidence like a search's, so that one cost model and diagnosis serve both."""

import collections
import dataclasses
import math
import statistics
from collections.abc import Callable
from typing import Any

from autotune.config.settings import Settings, queued_batches, restarts_workers
from autotune.loading.batches import BatchSize
from autotune.measure.batch_timer import IntervalStats, measure_intervals
from autotune.measure.evidence import Evidence, estimated_probe
from autotune.measure.records import LoadingProfile, LoadTimes, Measurement, Record, Request
from autotune.report.analysis import RunAnalysis
from autotune.search.comparison import Estimate, NoisyRate, compare
from autotune.search.cost_model import STALL
from autotune.search.ranking import Ranking

# The seconds of a window: in a trial, where loads stall, and once the settings have settled.
_WINDOW, _UNEVEN_WINDOW, _SETTLED_WINDOW = 0.75, 2.5, 1.5
_MIN_INTERVALS = 3
_GPU_SAMPLED, _GPU_PATIENCE = 0.3, 2.5  # seconds that NVML's samples should cover, and the longest wait for those
_STARVED = 0.5  # of the time. No queue of ready batches has flattered a loop that waits more
_FAR = 1.5  # a window whose period differs by this factor from the other side's may be half as long


@dataclasses.dataclass(frozen=True)
class LoaderFacts:
    """What is known of a loader beside its timings."""

    evidence: Evidence  # without any measurement
    batch_samples: int
    batch_size: BatchSize
    epoch_batches: int | None = None
    first_draw: float = 0.0  # seconds that each epoch waits for its sampler, whatever the settings
    growth: dict[str, Any] = dataclasses.field(default_factory=dict)  # of a worker's memory, from `LoadLog.growth`
    on_gpu: bool = False
    spawn: float = 0.0  # seconds that new workers take to start, where they are spawned
    breakdown: LoadingProfile | None = None  # of loading with the present settings
    group: int = 1  # the items that the script makes one batch of, if they are single samples


@dataclasses.dataclass(frozen=True)
class Window:
    """Enough intervals with one set of settings to judge them by. It is a live run's trial."""

    evidence: Evidence  # its last record is this window's
    restart: float  # seconds to start and end an epoch
    batches: int
    longest_load: float  # seconds
    spawn: float = 0.0  # as in `LoaderFacts`

    @classmethod
    def of(cls, facts: LoaderFacts, settings: Settings, intervals: list[IntervalStats], restart: float) -> "Window":
        """Measure the intervals, and spread the `restart` of each epoch over its batches."""
        samples, length, workload = facts.batch_samples, facts.epoch_batches, facts.evidence.workload
        steady = measure_intervals(intervals, settings.num_workers, samples, workload.resources.ranks, facts.growth)
        total = sum(intervals, IntervalStats())
        if steady.handover and facts.evidence.cores_full(steady):
            # Count only its CPU time. The rest was a wait for a free core, which a cheaper hand-over would not end.
            steady = dataclasses.replace(steady, handover=min(steady.handover, total.wait_cpu / total.batches))
        if facts.breakdown and facts.breakdown.hotspots and steady.loads and not settings.num_workers:
            steady = dataclasses.replace(steady, loads=_split_as_profiled(steady.loads, facts.breakdown))
        steady = dataclasses.replace(steady, on_gpu=facts.on_gpu)
        steady_period = samples / steady.steady_per_sec
        period = steady_period + restart / (length or math.inf)
        measurement = dataclasses.replace(
            steady,
            samples_per_sec=samples / period,
            data_wait=1 - steady.step_seconds / period,
            start_share=1 - steady_period / period,
            epoch_start=max(0.0, restart - facts.first_draw),
            breakdown=facts.breakdown,
            **facts.batch_size._asdict(),
        )
        if length:
            workload = dataclasses.replace(workload, epoch_samples=length * samples)
        records = estimated_probe(settings, steady, facts.group), Record(Request("trial", settings), measurement)
        evidence = dataclasses.replace(facts.evidence, workload=workload, records=facts.evidence.records + records)
        return cls(evidence, restart, total.batches, max(each.longest_load for each in intervals), facts.spawn)

    @property
    def settings(self) -> Settings:
        return self.evidence.trials[-1][0]

    @property
    def measurement(self) -> Measurement:
        return self.evidence.trials[-1][1]

    @property
    def period(self) -> float:
        """The seconds for each batch, with its share of the restart."""
        return self.evidence.period(self.measurement)

    @property
    def rate(self) -> NoisyRate:
        return NoisyRate(self.measurement.samples_per_sec, self.evidence.noise(self.measurement))

    @property
    def waiting(self) -> float:
        """The seconds of that period in which the loop waits."""
        return self.period - self.measurement.step_seconds

    def analysis(self) -> RunAnalysis:
        return RunAnalysis(Ranking(self.evidence), self.settings, [self.measurement])


def _split_as_profiled(loads: LoadTimes, profile: LoadingProfile) -> LoadTimes:
    """Split the loop's own loading into computing and waiting. The timer alone counts a wait for a core as I/O."""
    share = sum(each.blocked for each in profile.hotspots) / (sum(each.seconds for each in profile.hotspots) or 1)
    seconds = loads.cpu[0] + loads.blocked[0]
    blocked = min(loads.blocked[0], share * seconds)
    return dataclasses.replace(loads, cpu=(seconds - blocked,), blocked=(blocked,))


def compare_windows(ours: list[Window], theirs: list[Window]) -> Estimate:
    """Estimate how many times as fast `ours` are."""
    return compare([each.rate for each in ours], [each.rate for each in theirs])


class WindowCollector:
    """Gathers the intervals that ran with `settings` until they make a window."""

    def __init__(self, facts: Callable[[], LoaderFacts], settings: Settings) -> None:
        self._facts = facts
        self._restarts: dict[Settings, IntervalStats] = collections.defaultdict(IntervalStats)
        self.switch(settings)

    def switch(self, settings: Settings) -> None:
        """Drop what has been gathered, and wait for intervals with other settings."""
        self.settings = settings
        self._intervals: list[IntervalStats] = []
        self._unstarted = settings.num_workers  # that have not given a batch yet
        self.skip_queue()

    def skip_queue(self) -> None:
        """Leave out the batches that the workers have loaded ahead, while others fed the loop or a step paused."""
        self._queued = queued_batches(self.settings)

    def add(self, stats: IntervalStats, rival: Window | None, *, is_settled: bool) -> Window | None:
        """Take in an interval, and return a window if it completes one. `rival` is the other side of a trial."""
        if not stats.cold:
            self._restarts[self.settings] += IntervalStats(starts=stats.starts, restart=stats.restart)
        if rival and rival.spawn and self._unstarted > 0:  # spawned workers come up one after another
            self._unstarted -= stats.batches
            return None
        is_far_slower = rival is not None and stats.batches > 0 and stats.period > _FAR * rival.period
        if self._queued > 0 and not (stats.starts or is_far_slower or stats.wait > _STARVED * stats.seconds):
            self._queued -= stats.batches
            return None
        self._queued = 0
        if stats.batches and stats.steps:
            self._intervals.append(stats)
        total = sum(self._intervals, IntervalStats())
        if not self._is_enough(total, rival, is_settled):
            return None
        facts, intervals, self._intervals = self._facts(), self._intervals, []
        return Window.of(facts, self.settings, intervals, self._restart(total, rival, facts))

    def _is_enough(self, total: IntervalStats, rival: Window | None, is_settled: bool) -> bool:
        """Whether these intervals make a window.

        Half the time will do if the result is already obvious, unless the tuner `is_settled` and only watches.
        """
        length = _SETTLED_WINDOW if is_settled else _WINDOW
        if rival and len(total.loads) and rival.longest_load > STALL * self._load(total):
            length = _UNEVEN_WINDOW
        seconds = total.step + total.wait
        if total.queues_work > 0 and total.gpu.sampled < _GPU_SAMPLED and seconds < _GPU_PATIENCE:
            return False  # it is not known yet whether the GPU hides the wait
        if seconds >= length and len(self._intervals) >= _MIN_INTERVALS:
            return True
        if rival:
            is_far_faster = total.wait > _STARVED * total.seconds and _FAR * total.period < rival.period
            is_obvious = is_far_faster or total.period > _FAR * rival.period
        else:
            is_obvious = total.wait + total.restart > _STARVED * total.seconds
        return is_obvious and not is_settled and seconds >= length / 2 and total.batches >= self.settings.num_workers

    def _load(self, total: IntervalStats) -> float:
        """Return the mean seconds to load a batch."""
        loads = total.load_times(self.settings.num_workers, {})
        return statistics.fmean(loads.cpu) + statistics.fmean(loads.blocked)

    def _restart(self, total: IntervalStats, rival: Window | None, facts: LoaderFacts) -> float:
        """Return the seconds that an epoch's start and end take with these settings: as seen, or else estimated."""
        if (seen := self._restarts[self.settings]).starts:
            return seen.restart / seen.starts
        if rival and restarts_workers(self.settings):
            return max(self._load(total), rival.restart, facts.spawn)
        return self._load(total) + facts.first_draw
