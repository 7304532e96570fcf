"""Follow one loader through a real run: time it, and tune it where that is wanted and safe."""

import collections
import dataclasses
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from torch.utils.data import IterableDataset

from autotune.config.settings import Settings, describe_changes
from autotune.config.train_config import Config
from autotune.live_run.checks import worker_salts
from autotune.live_run.clearance import Clearance
from autotune.live_run.faults import is_from_a_signal
from autotune.live_run.feed import LiveFeed
from autotune.live_run.iterators import StreamIterator
from autotune.live_run.map_iterator import MapIterator
from autotune.live_run.moves import Move, Room
from autotune.live_run.tuner import Gain, LiveTuner
from autotune.live_run.watchdog import SHORT_OF_MEMORY
from autotune.loading.batches import batch_size_in_bytes, count_samples
from autotune.loading.registry import WITHOUT_GRADIENTS
from autotune.loading.torch_internals import around_batches, workers_of
from autotune.measure import accelerator
from autotune.measure.batch_timer import BatchTimer, IntervalStats, ProcessTotals
from autotune.measure.records import LoaderInfo
from autotune.profiles import limits, machine
from autotune.report.history import HistoryEvent

_MOST_MARKS = 60
_GLIMPSE = 3  # batches; a pass of no more was only a look at the data
_MOST_FAILURES = 3
_BACK_OFF = 2 / 3  # of the workers that failed
_MARKS = {"kept": "kept", "dropped": "no gain: back to those before", "compared": "comparing again"}


class Whole(Protocol):
    """The run that a follower is part of."""

    shared: ProcessTotals

    @property
    def followers(self) -> list["WatchedLoader"]: ...

    def say(self, line: str) -> None: ...

    def keep_record(self, *, has_gained: bool = False) -> None: ...

    def give_up(self, error: Exception) -> None: ...


class WatchedLoader:
    """It only watches. `recent` is all that the loader has cost with its present settings."""

    def __init__(self, run: Whole, signs: LoaderInfo, own: Settings) -> None:
        self._run, self.signs, self.own, self.now = run, signs, own, own
        self.name, self.trains = signs.name.removesuffix(", no. 1"), WITHOUT_GRADIENTS not in signs.name
        self.pace, self.recent = BatchTimer(run.shared, self._after_batch), IntervalStats()
        self.marks: collections.deque[HistoryEvent] = collections.deque(maxlen=_MOST_MARKS)
        self.can_be_tuned = self.is_on_a_thread = False
        self._loaders = weakref.WeakSet[Any]()
        self._timed = weakref.WeakSet[Any]()
        ranks = machine.ranks_per_node()
        self._room = Room(machine.cpus_per_rank(ranks), limits.allowed_cpus(), ranks)

    def clock(self) -> float:
        return time.perf_counter() - self._run.shared.began

    def room(self) -> Room:
        seen = self.pace.pass_batches
        return dataclasses.replace(self._room, length=seen if seen > _GLIMPSE else None)

    def is_of(self, loader: Any) -> bool:
        return loader in self._loaders

    def begin(self, loader: Any, real: Callable[[], Any]) -> Any:
        """What `iter(loader)` gives."""
        self._loaders.add(loader)
        iterator = self.pace.begin(real)
        reference = weakref.ref(iterator)
        self.pace.runs_with(self.now)
        self.pace.worker_ids = lambda: [each.pid for each in workers_of(reference()) if hasattr(each, "pid")]
        if iterator not in self._timed:
            self._timed.add(iterator)
            around_batches(iterator, self.pace.take)
        return iterator

    def _after_batch(self, batch: Any) -> None:
        try:
            if not self.pace.batch_samples:
                self._first_look(batch)
            self.catch_up()
            self._run.keep_record()
        except Exception as error:
            if is_from_a_signal(error):
                raise
            self._run.give_up(error)

    def _first_look(self, batch: Any) -> None:
        self.pace.batch_samples = count_samples(batch, self.own.batch_size) or 1
        self.is_on_a_thread = threading.current_thread() is not threading.main_thread()

    def catch_up(self, *, is_ending: bool = False) -> None:
        while self.pace.closed:
            settings, stretch = self.pace.closed.pop(0)
            if settings and not stretch.cold:
                self.recent = self.recent + stretch if settings == self.now else stretch
                self.now = settings
            if not is_ending:
                self._see(settings, stretch)

    def _see(self, settings: Settings | None, stretch: IntervalStats) -> None: ...

    def stand_down(self) -> None:
        """autotune has failed, and the script is to go on by itself."""

    def mark(self, text: str) -> None:
        self.marks.append(HistoryEvent(self.clock(), text))


class LiveLoader(WatchedLoader):
    def __init__(self, run: Whole, signs: LoaderInfo, own: Settings, loader: Any, config: Config) -> None:
        super().__init__(run, signs, own)
        self.feed = feed = LiveFeed(
            own, self.pace, is_seeded=self.trains, is_stream=isinstance(loader.dataset, IterableDataset)
        )
        feed.bind(loader)
        self.clearance = clearance = Clearance(feed, config, loader, trains=self.trains)
        can_index = "indexing" in clearance.boosts
        feed.is_seeded &= not (feed.is_stream or can_index)  # rows of tensors draw nothing
        if feed.is_seeded and own.num_workers and machine.world_size() > 1:
            feed.salts = worker_salts(feed)
        self._room = dataclasses.replace(self._room, can_index=can_index, can_pin=accelerator.can_pin())
        self.tuner = LiveTuner(own, self, self.clock, Gain())
        self.can_be_tuned, self._failures, self._applied = True, 0, own

    def start_with(self, settings: Settings, source: str, *, is_checked: bool, gain: Gain | None = None) -> None:
        """Begin from a profile's settings. Without a known `gain`, they are compared with the script's own."""
        feed, own = self.feed, self.own
        start = self.clearance.permit(settings, own, is_checked=is_checked and self.trains, is_start=True)
        if not start:
            feed.final = ""  # the check had no keys from the sampler yet, and is made again
            return
        feed.fallback = own if start.num_workers or start.boosts else start
        rival = Move("own", own) if gain is None and own.num_workers and start.num_workers else None
        self.tuner = LiveTuner(start, self, self.clock, gain if gain and start == settings else Gain(), rival)
        self._apply(start)
        self.mark(line := f"{describe_changes(own, start)} for {self.name} (from {source})")
        self._run.say(line)

    def begin(self, loader: Any, real: Callable[[], Any]) -> Any:
        self._loaders.add(loader)
        return self.pace.begin(lambda: (StreamIterator if self.feed.is_stream else MapIterator)(self.feed, loader))

    def room(self) -> Room:
        room, feed = super().room(), self.feed
        return dataclasses.replace(
            room,
            length=room.length or feed.length,
            batch_bytes=self.clearance.size.total,
            first_draw=feed.first_draw_seconds,
        )

    def permit(self, settings: Settings, now: Settings) -> Settings | None:
        return self.clearance.permit(settings, now)

    def is_another_trying(self) -> bool:
        """Loaders that are read together would take each other's gains for their own."""
        others = (each for each in self._run.followers if each is not self and isinstance(each, LiveLoader))
        return any(each.tuner.trial and each.pace.is_open for each in others)

    def _first_look(self, batch: Any) -> None:
        super()._first_look(batch)
        self.clearance.size = batch_size_in_bytes(batch)

    def _see(self, settings: Settings | None, stretch: IntervalStats) -> None:
        feed = self.feed
        while feed.failures:
            self._learn(*feed.failures.pop(0))
        if not feed.final:
            self.tuner.see(settings, stretch)
        if feed.final:  # the check may just have said so
            self.tuner.trial = None
        elif self.tuner.wanted != self._applied:
            self._apply(self.tuner.wanted)

    def _apply(self, settings: Settings) -> None:
        if settings.intra_op_threads != self._applied.intra_op_threads:
            settings.apply_threads()
        self.feed.wanted = self._applied = settings

    def _learn(self, failed: Settings, why: str) -> None:
        feed, clearance = self.feed, self.clearance
        # Settings that had been working get a second chance: storage may have stalled, or someone killed a worker.
        is_forgiven = not self._failures and failed == self.tuner.best and why != SHORT_OF_MEMORY
        self._failures += 1
        if not is_forgiven and failed.boosts and why != SHORT_OF_MEMORY:
            clearance.boosts.clear()
        elif not is_forgiven:
            clearance.most_workers = int(_BACK_OFF * failed.num_workers)
        if self._failures >= _MOST_FAILURES:
            feed.final = feed.final or f"Other settings failed {self._failures} times"
        clearance.reasons["failure"] = f"With {describe_changes(self.own, failed)}: {why.rstrip('.')}."
        self.mark(line := f"back to the script's own settings for {self.name}: {why}")
        self._run.say(line)
        self.tuner.start_over(feed.fallback)
        self._apply(feed.fallback)

    def stand_down(self) -> None:
        self.feed.final, self.feed.wanted, self.tuner.trial = "autotune failed", self.feed.fallback, None
        self.feed.fallback.apply_threads()

    def tell(self, event: str, text: str = "") -> None:
        tuner = self.tuner
        if event == "trying":
            self.mark(f"trying {describe_changes(tuner.best, tuner.wanted)}")
        elif event == "again":
            self.mark(text)
            self._run.say(f"for {self.name}, {text}: tuning again")
        elif event == "settled":
            gain = f", {tuner.gain.ratio:.2f}x the script's own" * (tuner.gain.ratio > 1)
            self._run.say(f"{describe_changes(self.own, tuner.best) or 'its own settings'} for {self.name}{gain}")
        elif event == "gained":
            self._run.keep_record(has_gained=True)
        else:
            self.mark(_MARKS[event])

    @property
    def reasons(self) -> list[str]:
        """Why it has not gone further."""
        return [f"{self.feed.final.rstrip('.')}."] if self.feed.final else list(self.clearance.reasons.values())
