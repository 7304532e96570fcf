"""A search's feed: gives a loop exactly the batches of its loader's epoch, while the settings change underneath."""

import collections
import contextlib
import dataclasses
import itertools
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import BatchSampler, IterableDataset, RandomSampler

from autotune.config.settings import Settings
from autotune.loading.batches import CachedBatch, SharedTensorLimiter, count_samples, length_of
from autotune.loading.boosts import install_boosts
from autotune.loading.building import settings_of
from autotune.loading.engines import Build, Engine, engine_for, seeded_generator
from autotune.loading.objects import definition_line
from autotune.loading.pinning import PinningGuard
from autotune.loading.torch_internals import index_sampler, indices_of
from autotune.measure.heartbeat import Heartbeat, LoadingFlag
from autotune.measure.records import SamplerTimes
from autotune.measure.timeline import BATCH, END, RESTART, START, Meter
from autotune.measure.worker_timer import LoadLog, TimedInit

_LONG_SHUFFLE = 500_000  # samples


@dataclasses.dataclass
class SamplerTimer:
    """Times a sampler, in seconds: an epoch's first draw, and the sum of `count` later ones."""

    first: float = math.inf  # the least of any epoch, as the very first may also set things up
    later: float = 0.0
    count: int = 0

    def timed(self, sampler: Iterable[Any]) -> Iterator[Any]:
        """Yield the sampler's items, and time each."""
        began = time.thread_time(), time.perf_counter()
        for number, item in enumerate(sampler):
            if number:  # by the CPU's clock, which leaves out waiting for a core beside the workers
                self.later, self.count = self.later + time.thread_time() - began[0], self.count + 1
            else:
                self.first = min(self.first, time.perf_counter() - began[1])
            yield item
            began = time.thread_time(), 0.0


class IndexQueue:
    """One epoch of a sampler, from which one engine after another takes items.

    An item is what a loader fetches at once: a batch's indices, or one index. Each is delivered exactly once, whichever
    engine loads it.
    """

    def __init__(self, sampler: Iterable[Any]) -> None:
        self._rest: Iterator[Any] = itertools.chain(sampler)  # drawn no sooner than torch would
        self._put_back: collections.deque[Any] = collections.deque()
        self._in_flight: collections.deque[Any] = collections.deque()
        self.has_begun = False

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        """Hand the next item to the engine."""
        self._in_flight.append(item := self._put_back.popleft() if self._put_back else next(self._rest))
        self.has_begun = True
        return item

    def delivered(self) -> Any:
        """Note that the oldest item in flight has arrived, and return it.

        None if a wrapper gives more than it loads.
        """
        return self._in_flight.popleft() if self._in_flight else None

    def postpone(self) -> None:
        """Move the items in flight to the epoch's end. They are in the page cache now, and would flatter a trial."""
        if self._in_flight:
            self._rest = _before_last(self._rest, list(self._in_flight))
        self._in_flight.clear()

    def put_back(self) -> None:
        """Take back the items in flight, to hand them out again next."""
        self._put_back.extendleft(reversed(self._in_flight))
        self._in_flight.clear()

    def add(self, item: Any) -> None:
        """Make the epoch one item longer."""
        self._rest = _before_last(self._rest, [item])

    def set_aside(self, count: int) -> list[Any]:
        """Return the next `count` items, and move them to the epoch's end."""
        items = list(itertools.islice(self, count))
        self.postpone()
        return items


def _before_last(items: Iterator[Any], extra: list[Any]) -> Iterator[Any]:
    """Insert `extra` before the last of `items`. The last batch may be short, and loops count on it coming last."""
    held = list(itertools.islice(items, 1))
    for item in items:
        yield held.pop()
        held.append(item)
    yield from extra + held


def compact_sampler(sampler: Any) -> Any:
    """Return a sampler with the same kind of order that does not turn a long shuffle into a list.

    Training forks its workers before it draws that list. A search forks after, and every trial would pay for it.
    """
    inner = sampler.sampler if type(sampler) is BatchSampler else None
    if (
        type(inner) is not RandomSampler
        or inner.replacement
        or not _LONG_SHUFFLE < len(inner) == len(inner.data_source)
    ):
        return sampler
    return BatchSampler(_shuffled(len(inner), inner.generator), sampler.batch_size, sampler.drop_last)


def _shuffled(count: int, generator: torch.Generator | None) -> Iterator[int]:
    for part in torch.randperm(count, generator=generator, device=generator.device if generator else "cpu").split(
        2**14
    ):
        yield from part.tolist()


REMEMBERED_BATCHES = 128  # whose indices are kept, for checks and warm-ups that need some


@dataclasses.dataclass(frozen=True, eq=False)
class _BatchSource:
    """Where a feed gets its batches: from an engine with `settings`, or in turn from the `cached` ones."""

    settings: Settings | None = None  # None: the loader's own
    cached: Sequence[CachedBatch] = ()
    is_baseline: bool = False  # its workers are the script's own


@dataclasses.dataclass(frozen=True)
class FeedContext:
    """What all feeds of a process share."""

    meter: Meter
    heartbeat: Heartbeat
    counter: Callable[[Any], int] | None = None  # the user's own count of a batch's samples
    samples_read: int = 0  # samples that earlier hosts of the search have read
    loading: LoadingFlag = dataclasses.field(default_factory=LoadingFlag)


class Feed:
    """Takes the place of one loader in a search, and of the loaders that a script builds anew in its place."""

    def __init__(self, name: str, context: FeedContext, build: Build | None = None) -> None:
        self.name, self.context, self.heartbeat, self.build = name, context, context.heartbeat, build
        self.batch_source, self.log = _BatchSource(), LoadLog(0)
        self.on_batch: Callable[[Any, int], None] | None = None  # is shown each loaded batch, with its samples
        self.substitute: Callable[[Any], Any] | None = None  # says what to load for an item, until the next switch
        self.passes = self.batches = self.samples_read = 0
        self.ends = 0  # passes that a script has read until they ended
        self.largest_batch = 1  # in samples
        self.rebuilt = False  # the script makes a new loader for each pass
        self.recent: collections.deque[Any] = collections.deque(maxlen=REMEMBERED_BATCHES)
        self.failed: list[Any] = []  # the keys of the last batch that raised
        self.limit_shared_tensors, self.sampler_timer = SharedTensorLimiter(), SamplerTimer()
        self.postponed = 0  # samples at the start of the order that the next engine leaves for the end
        # Weak, as the script decides how long its loaders and iterators live.
        self._loader: Callable[[], Any] = lambda: None
        self._epochs: list[weakref.ref[FeedIterator]] = []
        self._idle_engines: weakref.WeakKeyDictionary[Any, Engine] = weakref.WeakKeyDictionary()

    @property
    def loader(self) -> Any:
        return self._loader()

    @property
    def epochs(self) -> list["FeedIterator"]:
        """The iterators that have not ended, oldest first."""
        return [epoch for reference in self._epochs if (epoch := reference()) is not None and not epoch.ended]

    @property
    def current(self) -> "FeedIterator | None":
        """The iterator of the pass that is under way, or None between passes."""
        return next((epoch for epoch in self.epochs[-1:] if not epoch.end_is_logged), None)

    def bind(self, loader: Any) -> None:
        """Make the next pass be over `loader`."""
        for earlier in self.epochs:
            earlier.supersede()
        if not self.passes:
            self.pinning = PinningGuard(settings_of(loader))
        self.rebuilt |= self.passes > 0 and loader is not self.loader
        self._loader, self.stream = weakref.ref(loader), isinstance(loader.dataset, IterableDataset)
        self.takes_indices = engine_for(loader).takes_indices(loader)

    def begin(self, *, idle: bool = False) -> "FeedIterator":
        """Return the iterator for `iter(loader)`. If `idle`, no worker starts before the first batch is asked for."""
        self.passes += 1
        epoch = FeedIterator(self)
        self._epochs = [weakref.ref(each) for each in (*self.epochs, epoch)]
        if not idle:
            epoch.start()
        return epoch

    def switch(
        self, settings: Settings | None, cached: Sequence[CachedBatch] = (), *, is_baseline: bool = False
    ) -> None:
        """Load with `settings` from the next batch on, or give the `cached` batches in place of loaded ones."""
        self.stop()
        self.batch_source, self.log, self.substitute = _BatchSource(settings, cached, is_baseline), LoadLog(0), None

    def stop(self) -> None:
        """End all workers. The next batch starts them again."""
        with self.context.loading, self.log.abandoning():
            for epoch in self.epochs:
                epoch.stop()
            while self._idle_engines:
                self._idle_engines.popitem()[1].stop()

    def worker_ids(self) -> list[int]:
        engines = {*self._idle_engines.values(), *(epoch.engine for epoch in self.epochs if epoch.engine)}
        return [worker.pid for engine in engines for worker in engine.workers()]

    def engine(self, loader: Any) -> Engine:
        """Return the engine that an earlier pass left running, or a new one whose workers are timed."""
        if (engine := self._idle_engines.pop(loader, None)) is None:
            install_boosts()
            engine = engine_for(loader)(loader, self.batch_source.settings, self.build)
            engine.around_start, engine.freezes_garbage = self.pinning.starting, not self.batch_source.is_baseline
            if workers := engine.loader.num_workers:
                if self.log.workers != workers:
                    self.log = LoadLog(workers)
                engine.loader.timeout = engine.loader.timeout or self.heartbeat.timeout
                engine.loader.worker_init_fn = TimedInit(engine.loader.worker_init_fn, self.log, self.heartbeat)
        return engine

    def keep(self, loader: Any, engine: Engine) -> None:
        """Keep an engine with persistent workers for the loader's next pass."""
        self._idle_engines[loader] = engine

    def warm_up_workers(self) -> None:
        """Give new persistent workers a first epoch that the loop does not see. They pay off only from the second."""
        self.keep(self.loader, engine := self.engine(self.loader))
        workers = engine.loader.num_workers
        with self.context.loading, contextlib.suppress(StopIteration):
            engine.start(itertools.islice(itertools.cycle(list(self.recent)), workers))
            for _ in range(workers + 1):
                next(engine)
            # It took no indices, and goes on. Its queue is left to fill, or the next pass would wait for that.
            self.log.wait_until_idle()

    def load_unseen(self, items: list[Any]) -> None:
        """Load these items of the sampler in workers of their own, and drop the batches."""
        self.keep(self.loader, engine := self.engine(self.loader))
        with self.context.loading, contextlib.suppress(StopIteration):
            engine.start(iter(items))
            for _ in range(len(items) + 1):
                next(engine)
                self.heartbeat.beat()
        self.stop()
        self.log = LoadLog(0)

    def sampler(self) -> SamplerTimes | None:
        """Return what the sampler has cost so far, or None if that is not known."""
        if self.loader is None or not self.sampler_timer.count:
            return None
        sampler = index_sampler(self.loader)
        kind = type(sampler.sampler if type(sampler) is BatchSampler else sampler)
        place = definition_line(getattr(kind, "__iter__", None))
        return SamplerTimes(
            kind.__name__, place, self.sampler_timer.first, self.sampler_timer.later / self.sampler_timer.count
        )

    def take_unread_indices(self, count: int) -> list[Any]:
        """Return `count` indices of a map dataset for a check to read, and move them to the epoch's end.

        They are not in the page cache yet. If the epoch has too few left, the latest that were read make up the rest.
        """
        loader = self.loader
        queue = self.current.indices if self.takes_indices and self.current else IndexQueue(index_sampler(loader))
        unread = queue.set_aside(math.ceil(count / (settings_of(loader).batch_size or 1)))
        return [index for item in (*unread, *reversed(self.recent)) for index in indices_of(loader, item)][:count]


class FeedIterator:
    """One pass over a feed. A loader that takes no indices, such as a stream, restarts when its settings change."""

    def __init__(self, feed: Feed) -> None:
        self.ended, self._pid = False, os.getpid()
        self.feed, self.loader, self._meter = feed, feed.loader, feed.context.meter
        self.engine: Engine | None = None
        self.count = 0
        self.limit: int | None = None  # it ends after this many batches
        self.began = self._meter.clock()
        self._lock = threading.RLock()  # another loader's thread may switch this one
        self._batch_source: _BatchSource | None = None
        self._whole = True  # it has run from its start on one set of settings
        self._started = self.end_is_logged = False
        self._draw_from(self.loader, index_sampler(self.loader))

    def _draw_from(self, loader: Any, sampler: Any) -> None:
        """Begin a new queue of indices from this sampler, and note the pass's batch size and length."""
        self.indices = IndexQueue(self.feed.sampler_timer.timed(compact_sampler(sampler)))
        self._batch_size = settings_of(loader).batch_size
        self.length = length_of(loader if self.feed.stream else sampler)

    def start(self) -> None:
        """Start loading from the feed's present source, unless that has been done."""
        feed, asked = self.feed, self._meter.clock()
        with self._lock, feed.context.loading:
            if self._batch_source is feed.batch_source or self.ended:
                return
            if not feed.batch_source.cached:
                self._start_engine()
            self._whole = not self.count and not feed.batch_source.cached
            if self.count and not feed.takes_indices and self.limit is None:
                self.limit = self.length  # or starting again would make the epoch longer
            self._meter.note(RESTART if self._started else START, feed.name, asked)
            self._batch_source, self._started = feed.batch_source, True

    def _start_engine(self) -> None:
        """Start an engine with the feed's current settings on what is left of this pass."""
        feed = self.feed
        self.engine = engine = feed.engine(self.loader)
        self._settings = settings_of(engine.loader)
        if self._settings.batch_size != self._batch_size:
            self._draw_from(engine.loader, engine.sampler)
            self.count, feed.postponed = 0, feed.context.samples_read + feed.samples_read
        if feed.postponed and feed.takes_indices and self.length:
            self.indices.set_aside(feed.postponed // (self._batch_size or 1) % self.length)
            feed.postponed = 0
        if self.count:  # the loop's own random numbers must not seed these workers
            engine.loader.generator = seeded_generator(int.from_bytes(os.urandom(7), "big"))
        engine.start(map(feed.substitute, self.indices) if feed.substitute else self.indices)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        feed = self.feed
        with self._lock, feed.context.loading:
            if self.ended:
                raise StopIteration
            if self.limit is not None and self.count >= self.limit:
                self._whole = False
                self._end(self._meter.clock(), exhausted=False)
                raise StopIteration
            self.start()
            asked = self._meter.clock()
            try:
                batch, samples = self._load() if self.engine else self._replay()
            except StopIteration:
                self._end(asked, exhausted=True)
                raise
            self.count, feed.batches = self.count + 1, feed.batches + 1
            feed.largest_batch = max(feed.largest_batch, samples)
            self._meter.note(BATCH, feed.name, asked, samples)
            if feed.on_batch and self.engine:
                feed.on_batch(batch, samples)
        feed.heartbeat.beat()
        return batch

    def _load(self) -> tuple[Any, int]:
        """Return the engine's next batch and its number of samples."""
        feed = self.feed
        assert self.engine
        try:
            batch = next(self.engine)
        except Exception as error:
            item = self.indices.delivered()
            if item is not None and not isinstance(error, StopIteration):
                feed.failed = indices_of(self.loader, item)
                # The loop never sees this error, and is owed a batch for it.
                self.indices.add(feed.recent[-1] if feed.recent else item)
            raise
        if self.engine.loader.num_workers and not self.loader.num_workers:
            feed.limit_shared_tensors(batch)  # as in training
        batch = feed.pinning.deliver(batch, self._settings)
        item, size = self.indices.delivered(), None
        if item is not None:
            feed.recent.append(item)
            size = None if self.loader.batch_sampler is None else length_of(item)
        feed.samples_read += size or 1
        if feed.context.counter:
            return batch, int(feed.context.counter(batch))
        return batch, size or count_samples(batch, self._batch_size)

    def _replay(self) -> tuple[Any, int]:
        """Return the next cached batch and its number of samples."""
        if self.feed.takes_indices:
            item = next(self.indices)  # so that the epoch keeps its length
            if self._batch_size and not self.feed.build and len(item) < self._batch_size:
                self.indices.put_back()
                self._start_engine()  # a script may count its samples, so a short batch is a real one
                return self._load()
            self.indices.delivered()
        elif self.length is not None and self.count >= self.length:
            raise StopIteration
        cached = self.feed.batch_source.cached
        cached_batch = cached[self.count % len(cached)]
        return cached_batch.batch(), cached_batch.samples

    def stop(self) -> None:
        """End the workers. The next batch starts new ones."""
        with self._lock:
            if self.engine:
                self.engine.stop()
            self.indices.postpone()
            self.engine = self._batch_source = None

    def _end(self, asked: float, *, exhausted: bool) -> None:
        """End the pass, and give the engine back to the feed if its workers persist."""
        engine = self.engine
        if engine and (engine.loader.persistent_workers or (engine.is_built and exhausted)):
            self.feed.keep(self.loader, engine)
            self.engine = None
        self.ended = True
        # The workers of a newer pass read the same flag.
        with contextlib.nullcontext() if self.feed.epochs else self.feed.log.abandoning():
            self.stop()
        self._log_end(asked, exhausted)

    def supersede(self) -> None:
        """Note that a new pass begins. A script often still holds this iterator then, and may even go on with it."""
        if self.count == self.length or (self.engine and self.engine.loader.persistent_workers):
            self._end(self._meter.clock(), exhausted=False)
        self._log_end(self._meter.clock(), exhausted=False)

    def _log_end(self, asked: float, exhausted: bool) -> None:
        """Tell the meter, once, that the pass has ended."""
        if self._started and not self.end_is_logged:
            # A loop that breaks off has its own idea of an epoch. A look at one batch is none.
            self._meter.note(END, self.feed.name, asked, whole=self._whole and (exhausted or self.count > 1))
        self.end_is_logged = True

    def __del__(self) -> None:
        if not self.ended and self._pid == os.getpid():
            with contextlib.suppress(Exception):  # the interpreter may be going, and the workspace with it
                self._end(self._meter.clock(), exhausted=False)
