"""Follow one loader through a real run: time it, and in a live run also tune it."""

from __future__ import annotations

import collections
import dataclasses
import threading
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from autotune.config.knobs import KNOBS
from autotune.config.settings import Settings, describe_changes
from autotune.live_run.feed import LiveFeed
from autotune.live_run.iterators import StreamIterator
from autotune.live_run.map_iterator import MapIterator
from autotune.live_run.moves import Move
from autotune.live_run.tuner import NO_GAIN, LiveTuner
from autotune.live_run.watchdog import SHORT_OF_MEMORY
from autotune.live_run.windows import LoaderFacts, Window
from autotune.loading.batches import BatchSize, batch_size_in_bytes, count_samples
from autotune.loading.hooks import apply_step_threads
from autotune.loading.torch_internals import around_batches, workers_of
from autotune.measure.batch_timer import BatchTimer, ClosedInterval, IntervalStats
from autotune.measure.evidence import Evidence, build_space
from autotune.measure.records import Workload
from autotune.measure.timeline import PEEK_BATCHES
from autotune.measure.usage import resources
from autotune.profiles import machine
from autotune.profiles.identity import LoaderInfo
from autotune.report.history import HistoryEvent, RatePoint
from autotune.safety.in_training import LiveSafety
from autotune.search.comparison import Estimate

if TYPE_CHECKING:
    from autotune.live_run.run import LiveRun

_MAX_EVENTS, _MAX_POINTS = 60, 400  # in a loader's history
_MAX_FAILURES = 3
_EVENT_TEXTS = {"kept": "kept", "dropped": "no gain: back to those before", "compared": "comparing again"}


class WatchedLoader:
    """Times a loader, and changes nothing."""

    def __init__(self, run: LiveRun, info: LoaderInfo, settings: Settings) -> None:
        self._run, self.info = run, info
        self.name, self.trains = info.id.label, info.id.has_gradients
        self.baseline = self.current = settings
        self.timer = BatchTimer(run.totals, self._on_interval)
        self.recent = IntervalStats()  # all that it has cost with the `current` settings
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
        return LoaderFacts(self._evidence(), self.batch_samples, self.batch_size, length, growth=growth)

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
            samples, wait = (stats.batches + stats.starts) * self.batch_samples, stats.wait + stats.restart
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


class LiveLoader(WatchedLoader):
    """Tunes a loader while it is used. It connects the feed, the tuner and the safety policy."""

    def __init__(self, run: LiveRun, info: LoaderInfo, baseline: Settings, loader: Any) -> None:
        super().__init__(run, info, baseline)
        self.feed = feed = LiveFeed(loader, baseline, self.timer)
        self.safety = LiveSafety(feed, run.config, trains=self.trains)
        has_rows = "indexing" in self.safety.evidence().workload.boosts  # rows of tensors draw no random numbers
        feed.is_seeded = self.trains and not (feed.is_stream or has_rows)
        if feed.is_seeded and baseline.num_workers and machine.world_size() > 1:
            feed.base_seeds = self.safety.worker_seeds()
        self.tuner = LiveTuner(self, baseline)
        self.plain = baseline  # the last best settings without boosts
        self.is_checked_by_profile = False
        self._failures, self._applied = 0, baseline

    def start_with(self, settings: Settings, source: str, *, is_checked: bool, gain: Estimate | None = None) -> None:
        """Begin with a profile's settings. If their `gain` is not known, they are compared with the script's own."""
        feed, baseline = self.feed, self.baseline
        if not (start := self.safety.permit_start(settings, is_checked=is_checked)):
            feed.stop_reason = ""  # the check had no indices from the sampler yet, so it is made again later
            return
        self.is_checked_by_profile, self.plain = is_checked, start
        feed.fallback = baseline if start.num_workers or start.boosts else start
        own = Move("own", baseline) if gain is None and baseline.num_workers and start.num_workers else None
        self.tuner.start_over(start, gain if gain and start == settings else NO_GAIN, own)
        self._apply(start)
        self._announce(f"{describe_changes(baseline, start)} for {self.name} (from {source})")

    def begin(self, loader: Any, real: Callable[[], Any]) -> Any:
        """Return the iterator for `iter(loader)`: one of autotune's, whose workers can change."""
        self._loaders.add(loader)
        kind = StreamIterator if self.feed.is_stream else MapIterator
        return self.timer.begin(lambda: kind(self.feed, loader))

    def facts(self) -> LoaderFacts:
        facts = super().facts()
        length = facts.epoch_batches or self.feed.length
        return dataclasses.replace(facts, epoch_batches=length, first_draw=self.feed.first_draw_seconds)

    def _evidence(self) -> Evidence:
        return self.safety.evidence()

    def permit(self, wanted: Settings, window: Window) -> Settings | None:
        return self.safety.permit(wanted, window.settings, window.evidence.records[-1])

    def is_another_trying(self) -> bool:
        """Whether a loader that is read along with this one is in a trial.

        Each would take the other's gain as its own.
        """
        others = (each for each in self._run.loaders if each is not self and isinstance(each, LiveLoader))
        return any(each.tuner.trial and each.timer.is_being_read and not each.feed.stop_reason for each in others)

    @property
    def has_gain(self) -> bool:
        return self.tuner.gain.value > 1

    @property
    def reasons(self) -> list[str]:
        """Why tuning has not gone further."""
        stop_reason = self.feed.stop_reason
        return [f"{stop_reason.rstrip('.')}."] if stop_reason else list(self.safety.reasons.values())

    def _see(self, settings: Settings | None, stats: IntervalStats) -> None:
        """Give the tuner an interval and any failures, and apply the settings that it then wants."""
        feed = self.feed
        while feed.failures:
            self._learn_from_failure(*feed.failures.pop(0))
        if not feed.stop_reason:
            self.tuner.see(settings, stats)
        if not feed.stop_reason and self.tuner.wanted != self._applied:  # the tuner's check may just have stopped it
            self._apply(self.tuner.wanted)

    def _apply(self, settings: Settings) -> None:
        """Set the step's threads now, and ask the feed for the other settings from its next batch on."""
        if settings.intra_op_threads != self._applied.intra_op_threads:
            apply_step_threads(settings)
        self.feed.wanted = self._applied = settings

    def _learn_from_failure(self, failed: Settings, why: str) -> None:
        """Go back to the script's own settings after ours have failed, and rule those out."""
        feed, is_memory = self.feed, why == SHORT_OF_MEMORY
        # Settings that had been working get a second chance: storage may have stalled, or someone killed a worker.
        if self._failures or failed != self.tuner.best or is_memory:
            self.safety.note_failure(failed, why, is_memory=is_memory)
        self._failures += 1
        if self._failures >= _MAX_FAILURES:
            feed.stop_reason = feed.stop_reason or f"Other settings failed {self._failures} times"
        self.safety.reasons["failure"] = f"With {describe_changes(self.baseline, failed)}: {why.rstrip('.')}."
        self._announce(f"back to the script's own settings for {self.name}: {why}")
        self.tuner.start_over(feed.fallback)
        self.plain = feed.fallback
        self._apply(feed.fallback)
        self._run.save_profile()  # so that it no longer has the settings that failed

    def stand_down(self) -> None:
        self.feed.stand_down()
        apply_step_threads(self.feed.fallback)

    def _announce(self, line: str) -> None:
        """Print the line, and add it to the run's history."""
        self._note(line)
        self._run.say(line)

    def _note(self, text: str) -> None:
        self.events.append(HistoryEvent(self.clock(), text))

    def tell(self, event: str, text: str = "") -> None:
        """Put a step of the tuner's into the history, and tell the user of those that matter."""
        tuner = self.tuner
        if not tuner.best.boosts:
            self.plain = tuner.best
        if event == "trying":
            self._note(f"trying {describe_changes(tuner.best, tuner.wanted)}")
        elif event == "again":
            self._note(text)
            self._run.say(f"for {self.name}, {text}: tuning again")
        elif event == "settled":
            gain = f", {tuner.gain.value:.2f}x the script's own" if self.has_gain else ""
            self._run.say(f"{describe_changes(self.baseline, tuner.best) or 'its own settings'} for {self.name}{gain}")
        elif event == "gained":
            self._run.save_profile()
        else:
            self._note(_EVENT_TEXTS[event])
