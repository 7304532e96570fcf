"""Time one loader through a real run, and keep its history."""

from __future__ import annotations

import collections
import threading
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from autotune.config.knobs import KNOBS
from autotune.config.settings import (
    Settings,
)
from autotune.live_run.windows import LoaderFacts
from autotune.loading.batches import BatchSize, batch_size_in_bytes, count_samples
from autotune.loading.torch_internals import around_batches, workers_of
from autotune.measure.batch_timer import BatchTimer, ClosedInterval, IntervalStats
from autotune.measure.evidence import Evidence, build_space
from autotune.measure.records import Workload
from autotune.measure.timeline import PEEK_BATCHES
from autotune.measure.usage import resources
from autotune.profiles.identity import LoaderInfo
from autotune.report.history import HistoryEvent, RatePoint

if TYPE_CHECKING:
    from autotune.live_run.run import LiveRun

_MAX_EVENTS, _MAX_POINTS = 60, 400  # in a loader's history


class WatchedLoader:
    """Times a loader, and changes nothing."""

    def __init__(self, run: LiveRun, info: LoaderInfo, settings: Settings) -> None:
        self._run, self.info = run, info
        self.name, self.trains = info.id.label, info.id.has_gradients
        self.baseline = self.current = settings
        self.timer = BatchTimer(run.totals, self._on_interval)
        self.recent = IntervalStats()  # all that it has cost with the `current` settings
        self.lost = 0.0  # seconds of the run that waiting for its batches has cost
        self.batch_samples, self.batch_size = 0, BatchSize()
        self.points: list[RatePoint] = []
        self.events: collections.deque[HistoryEvent] = collections.deque(maxlen=_MAX_EVENTS)
        self.can_be_tuned = self.is_on_a_thread = False
        self._point_seconds = 1.0
        self._loaders, self._iterators = weakref.WeakSet[Any](), weakref.WeakSet[Any]()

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
        on_gpu = self.timer.gpu is not None
        return LoaderFacts(self._evidence(), self.batch_samples, self.batch_size, length, growth=growth, on_gpu=on_gpu)

    def _evidence(self) -> Evidence:
        """Return what is known of the loader and the machine, without any measurement."""
        here = self._run.machine
        workload = Workload(here, resources(here.ranks_per_node), self.baseline, tuple(KNOBS))
        return Evidence(workload, build_space({}, workload))

    def begin(self, loader: Any, real: Callable[[], Any]) -> Any:
        """Return the iterator for `iter(loader)`: torch's own, timed."""
        self._loaders.add(loader)
        iterator = self.timer.begin(real)
        reference = weakref.ref(iterator)
        self.timer.set_settings(self.current)
        self.timer.worker_ids = lambda: [each.pid for each in workers_of(reference()) if hasattr(each, "pid")]
        if iterator not in self._iterators:
            self._iterators.add(iterator)
            around_batches(iterator, self.timer.take)
        return iterator

    def _on_interval(self, batch: Any) -> None:
        """Take in the intervals that the timer has closed, and at the first call the size of a batch."""
        with self._run.surviving_errors():
            if not self.batch_samples:
                self.batch_samples = count_samples(batch, self.baseline.batch_size) or 1
                self.batch_size = batch_size_in_bytes(batch)
                self.is_on_a_thread = threading.current_thread() is not threading.main_thread()
            for interval in self.take_intervals():
                self._see(interval.settings, interval.stats)
            self._run.save_if_due()

    def take_intervals(self) -> list[ClosedInterval]:
        """Add the intervals that have ended to the totals and the history, and return them."""
        intervals, self.timer.closed = self.timer.closed, []
        for settings, stats, began, ended in intervals:
            if settings and not stats.cold:
                self.recent = self.recent + stats if settings == self.current else stats
                self.current = settings
            hidden_share = self.recent.hidden_wait / max(1e-9, self.recent.wait)  # an interval may have no GPU reading
            samples = (stats.batches + stats.starts) * self.batch_samples
            wait = stats.restart + stats.wait * (1 - hidden_share)
            self.lost += wait
            self._add_point(RatePoint(began - self._run.totals.began, ended - began, samples, wait))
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
