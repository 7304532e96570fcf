"""Time one loader through a real run, and keep its history."""

from __future__ import annotations

import collections
import functools
import threading
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import psutil
from torch.utils.data import IterableDataset

from autotune.config.knobs import KNOBS
from autotune.config.settings import Settings, WorkerInit, with_knobs
from autotune.live_run.windows import LoaderFacts
from autotune.loading.batches import BatchSize, batch_size_in_bytes, count_samples
from autotune.loading.boosts import BoostedInit
from autotune.loading.live_engine import stored_iterator
from autotune.loading.registry import endless_epoch_length
from autotune.loading.torch_internals import around_batches, process_ids
from autotune.measure.batch_timer import BatchTimer, ClosedInterval, IntervalStats
from autotune.measure.evidence import Evidence, build_space
from autotune.measure.growth import GrowthWatch
from autotune.measure.loop_wait import LoopWaitTimer
from autotune.measure.profiler import SAMPLING_INTERVAL
from autotune.measure.records import LoaderUse, LoadingProfile, Workload
from autotune.measure.run_profiler import RunProfiler
from autotune.measure.timeline import PEEK_BATCHES
from autotune.measure.usage import resources
from autotune.measure.worker_timer import LoadLog
from autotune.profiles.identity import LoaderInfo
from autotune.report.history import HistoryEvent, RatePoint
from autotune.report.script_findings import skipping_finding
from autotune.search.cost_model import WAITING_SHARE

if TYPE_CHECKING:
    from autotune.live_run.run import LiveRun

_MAX_EVENTS, _MAX_POINTS = 60, 400  # in a loader's history
_LATEST_SECONDS = 10.0  # of the loader's own time, which `metrics()` is about
_LONG_EPOCH = 60.0  # seconds
_FIRST_PROFILE = 1.0  # seconds that it must have run with some settings before they are worth profiling
_PROFILE_PAUSE = 4  # times the loader's time so far, before other settings are profiled again at the earliest


class WatchedLoader:
    """Times a loader, and changes nothing."""

    is_loader = True  # and not another source of batches

    def __init__(self, run: LiveRun, info: LoaderInfo, settings: Settings) -> None:
        self._run, self.info = run, info
        self.name, self.trains = info.id.label, info.id.has_gradients
        self.baseline = self.current = settings
        self.timer = BatchTimer(run.totals, self._on_interval)
        self.timer.profiler = RunProfiler()
        self.latest_intervals = collections.deque[ClosedInterval]()
        self.recent = IntervalStats()  # all that it has cost with the `current` settings
        self.trained = IntervalStats()  # and with any settings. Neither has the batches that a resume skipped
        self._has_seen_a_step = False
        self.lost = 0.0  # seconds of the run that waiting for its batches has cost
        self.batch_samples, self.batch_size = 0, BatchSize()
        self.points: list[RatePoint] = []
        self.events: collections.deque[HistoryEvent] = collections.deque(maxlen=_MAX_EVENTS)
        self.can_be_tuned = self.has_profile = self._is_stream = False
        self.is_inside_source = False  # it is read by something else that is watched
        self._profiled: Settings | None = None  # the settings that the profiler was last asked about
        self._profile_after = 0.0  # seconds of the loader's own time
        self._logs = weakref.WeakKeyDictionary[Any, LoadLog | None]()  # of torch's own iterators
        self._point_seconds = 1.0
        self._loaders = weakref.WeakSet[Any]()
        self._growth, self._idle_loaders = GrowthWatch(), 0

    def clock(self) -> float:
        """Return the seconds since the run began."""
        return time.perf_counter() - self._run.totals.began

    def follows(self, loader: Any) -> bool:
        return loader in self._loaders

    def facts(self) -> LoaderFacts:
        """Return what is known of the loader beside its timings."""
        batches = self.timer.epoch_batches
        growth = self.timer.log.growth() if self.timer.log else {}
        length = batches if batches > PEEK_BATCHES else None
        return LoaderFacts(
            self._evidence(),
            self.batch_samples,
            self.batch_size,
            length,
            growth=growth,
            on_gpu=self.timer.gpu is not None,
            group=self._run.steps.items_per_step(self.timer) if self.batch_samples == 1 else 1,
        )

    @property
    def use(self) -> LoaderUse:
        """What the script has done with it beside training."""
        skipped = self._run.steps.skipped(self.timer) if self.trains else (0, 0.0)
        return LoaderUse(*skipped, *self._growth.growth, self._idle_loaders)

    @property
    def final_run(self) -> tuple[Settings, IntervalStats]:
        """The settings that it ends on, and what it has cost with them."""
        return self.current, self.recent

    @property
    def breakdown(self) -> LoadingProfile | None:
        """Where the time of loading goes, if it has been profiled with the cache and the indexing that it now has."""
        assert self.timer.profiler
        is_current = self._profiled is not None and _loads_alike(self._profiled, self.current)
        return self.timer.profiler.result() if is_current else None

    @property
    def is_on_a_thread(self) -> bool:
        """Whether a thread of the script's reads it ahead of the loop."""
        return self.timer.loop_wait is not None

    @property
    def is_wait_known(self) -> bool:
        """Whether the loop's own wait is known. It is no longer than that of a thread that hardly waits."""
        loop_wait, total = self.timer.loop_wait, self.timer.total
        return loop_wait is None or loop_wait.is_known or total.wait < WAITING_SHARE * total.seconds

    @property
    def plan(self) -> str:
        """What the run does for it, in words."""
        return "It has its profile's settings, and is timed." if self.has_profile else "It is timed, and not changed."

    def _evidence(self) -> Evidence:
        """Return what is known of the loader and the machine, without any measurement."""
        here, tunable = self._run.machine, tuple(KNOBS) if self.is_loader else ()
        workload = Workload(here, resources(here.ranks_per_node), self.baseline, tunable, stream=self._is_stream)
        return Evidence(workload, build_space({}, workload))

    def begin(self, loader: Any, real: Callable[[], Any]) -> Any:
        """Return the iterator for `iter(loader)`: torch's own. Its workers start as they would, and time themselves."""
        self._loaders.add(loader)
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        init, timer = loader.worker_init_fn, self.timer
        log = None
        if loader.num_workers and self._times_workers(loader):
            # Reading a worker's memory map takes tens of milliseconds, which short epochs would pay again and again.
            has_short_epochs = timer.total.seconds < _LONG_EPOCH * timer.total.starts
            log = LoadLog(loader.num_workers, has_looks=not has_short_epochs)

        def start() -> Any:
            loader.worker_init_fn = self._worker_init(timer.timed_init(init, log) if log else init)
            try:
                return real()
            finally:
                loader.worker_init_fn = init

        was_running = stored_iterator(loader)  # and so has not got that function now
        iterator = timer.begin(start if self._times_workers(loader) else real)
        if iterator not in self._logs:
            self._logs[iterator] = None if iterator is was_running else log
            timer.profile_in_process(iterator)
            length = endless_epoch_length(loader)
            around_batches(iterator, functools.partial(timer.take_in_epochs, length) if length else timer.take)
        timer.set_settings(self._wanted, self._logs[iterator])
        self._idle_loaders = sum(each is not iterator and _has_running_workers(each) for each in self._logs)
        reference = weakref.ref(iterator)
        timer.worker_ids = list if timer.log else lambda: process_ids(reference())
        return iterator

    @property
    def _wanted(self) -> Settings:
        return self.current

    def _times_workers(self, loader: Any) -> bool:
        """Whether the `worker_init_fn` may be wrapped. That of a profile must stay where its safeguards find it."""
        return not WorkerInit.of(loader).tuning and not self._run.has_failed

    def _worker_init(self, init: Callable[[int], None] | None) -> BoostedInit:
        """Wrap the `worker_init_fn`, so that the workers warn if their batches may not fit in shared memory."""
        return BoostedInit(init, getattr(init, "boosts", ()), repairs=False)

    def _on_interval(self, batch: Any) -> None:
        """Take in the intervals that the timer has closed, and at the first call the size of a batch."""
        with self._run.surviving_errors():
            if not self.batch_samples:
                self.batch_samples = count_samples(batch, self.baseline.batch_size) or 1
                self.batch_size = batch_size_in_bytes(batch)
                self.is_inside_source = self.is_loader and self._run.is_in_source
                self._run.introduce(self)
            self._follow_thread()
            self._growth.look(batch, self.timer.delivered)
            for interval in self.take_intervals():
                self._see(interval.settings, interval.stats)
            self._profile_if_due()
            self._run.save_if_due()

    def _follow_thread(self) -> None:
        """Time the loop's own wait if the calling thread is another one."""
        if threading.get_ident() == self._run.steps.thread:
            self.timer.loop_wait = None
        else:
            self.timer.loop_wait = self.timer.loop_wait or LoopWaitTimer(lambda: self._run.steps.thread)
            self.timer.loop_wait.follow_queues()

    @property
    def _is_steady(self) -> bool:
        """Whether no decision depends on the next intervals, which profiling would slow."""
        return True

    def _profile_if_due(self) -> None:
        """Ask for a profile of the next batches if loading has changed since the last one, and ever more rarely."""
        seconds = self.timer.total.seconds
        is_due = self.recent.seconds > _FIRST_PROFILE and seconds > self._profile_after and self._is_steady
        is_due &= self.recent.period > SAMPLING_INTERVAL  # the profiler would see nothing of quicker batches
        if is_due and self.timer.profiler and not (self._profiled and _loads_alike(self._profiled, self.current)):
            self._profiled, self._profile_after = self.current, _PROFILE_PAUSE * seconds if self._profiled else 0.0
            self.timer.profiler.request()

    def take_intervals(self) -> list[ClosedInterval]:
        """Add the intervals that have ended to the totals and the history, and return them."""
        intervals, self.timer.closed = self.timer.closed, []
        for settings, stats, began, ended in intervals:
            if settings and not stats.cold:
                self.recent = self.recent + stats if settings == self.current else stats
                self.current = settings
            self.trained += stats
            if not self._has_seen_a_step and 0 < self._run.steps.first_at < ended:
                self._has_seen_a_step = True
                if skipping_finding(self.use):
                    self.recent = self.trained = IntervalStats()  # training begins only now
            hidden_share = self.recent.hidden_wait / max(1e-9, self.recent.wait)  # an interval may have no GPU reading
            samples = (stats.batches + stats.starts) * self.batch_samples
            wait = stats.restart + stats.wait * (1 - hidden_share)
            self.lost += wait
            self._add_point(RatePoint(began - self._run.totals.began, ended - began, samples, wait))
        latest = self.latest_intervals
        latest.extend(intervals)
        while sum(each.stats.seconds for each in latest) - (latest[0].stats.seconds if latest else 0) > _LATEST_SECONDS:
            latest.popleft()
        return intervals

    def _add_point(self, point: RatePoint) -> None:
        """Add a point to the history. Points grow wider as the run goes on, so that there are never many."""
        points = [point]
        if len(self.points) >= _MAX_POINTS:
            points, self.points = [*self.points, point], []
            self._point_seconds *= 2
        for each in points:
            if self.points and each.at - self.points[-1].at < self._point_seconds:
                self.points[-1] = self.points[-1].joined(each)
            else:
                self.points.append(each)

    def _see(self, settings: Settings | None, stats: IntervalStats) -> None:
        """Act on an interval that has ended."""

    def stand_down(self) -> None:
        """Leave the loader to the script, because autotune has failed."""


def _has_running_workers(iterator: Any) -> bool:
    return any(map(psutil.pid_exists, process_ids(iterator)[:1]))


def _loads_alike(one: Settings, other: Settings) -> bool:
    """Whether the same code loads a batch with both. Only the boosts that need no workers change that."""
    return with_knobs(one, num_workers=0).boosts == with_knobs(other, num_workers=0).boosts
