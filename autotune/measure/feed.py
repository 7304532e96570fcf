"""One epoch of a sampler, lent to one engine after another."""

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
from autotune.loading.engines import Build, Engine
from autotune.loading.hooks import engine_for
from autotune.loading.objects import definition_line
from autotune.loading.torch_internals import index_sampler
from autotune.measure.heartbeat import Heartbeat
from autotune.measure.meter import BATCH, END, RESTART, START, Meter
from autotune.measure.records import SamplerTimes
from autotune.measure.worker_timer import LoadLog

_LONG = 500_000


@dataclasses.dataclass
class SamplerTimer:
    """What a sampler has taken, in seconds."""

    first: float = math.inf  # the least of any epoch, as the very first may also set things up
    later: float = 0.0
    count: int = 0

    def timed(self, sampler: Iterable[Any]) -> Iterator[Any]:
        began = time.thread_time(), time.perf_counter()
        for number, item in enumerate(sampler):
            if number:  # by the CPU's clock, which leaves out waiting for a core beside the workers
                self.later, self.count = self.later + time.thread_time() - began[0], self.count + 1
            else:
                self.first = min(self.first, time.perf_counter() - began[1])
            yield item
            began = time.thread_time(), 0.0


class IndexQueue:
    """An item is what a loader fetches at once. Each is delivered exactly once, whichever engine loads it."""

    def __init__(self, sampler: Iterable[Any]) -> None:
        self._rest: Iterator[Any] = itertools.chain(sampler)  # drawn no sooner than torch would
        self._recalled: collections.deque[Any] = collections.deque()
        self._lent: collections.deque[Any] = collections.deque()
        self.has_begun = False

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        """Lend the next item."""
        self._lent.append(item := self._recalled.popleft() if self._recalled else next(self._rest))
        self.has_begun = True
        return item

    def delivered(self) -> Any:
        """The oldest item on loan, whose batch has come. None if a wrapper gives more batches than it loads."""
        return self._lent.popleft() if self._lent else None

    def postpone(self) -> None:
        """Take back what is on loan, for the epoch's end. It is in the page cache now, and would flatter a trial."""
        if self._lent:
            self._rest = _before_last(self._rest, list(self._lent))
        self._lent.clear()

    def put_back(self) -> None:
        """Take back what is on loan, to lend it again next."""
        self._recalled.extendleft(reversed(self._lent))
        self._lent.clear()

    def add(self, item: Any) -> None:
        self._rest = _before_last(self._rest, [item])

    def set_aside(self, count: int) -> list[Any]:
        """The next items, which are postponed."""
        items = list(itertools.islice(self, count))
        self.postpone()
        return items


def _before_last(items: Iterator[Any], extra: list[Any]) -> Iterator[Any]:
    """The last batch may be short, and loops count on it coming last."""
    held = list(itertools.islice(items, 1))
    for item in items:
        yield held.pop()
        held.append(item)
    yield from extra + held


def compact_sampler(sampler: Any) -> Any:
    """For a search: the same kind of order, but a long shuffle is not turned into a list.

    Training forks its workers before it draws that list. A search forks after, and every trial would pay for it.
    """
    inner = sampler.sampler if type(sampler) is BatchSampler else None
    if type(inner) is not RandomSampler or inner.replacement or not _LONG < len(inner) == len(inner.data_source):
        return sampler
    return BatchSampler(_shuffled(len(inner), inner.generator), sampler.batch_size, sampler.drop_last)


def _shuffled(count: int, generator: torch.Generator | None) -> Iterator[int]:
    for part in torch.randperm(count, generator=generator).split(2**14):
        yield from part.tolist()


_REMEMBERED = 128  # items of the sampler, for a check or a rehearsal when the epoch has no more


@dataclasses.dataclass(frozen=True, eq=False)
class _BatchSource:
    """Where a feed gets its batches: from an engine, or in turn from `replays`."""

    settings: Settings | None = None  # None: the loader's own
    replays: Sequence[CachedBatch] = ()


@dataclasses.dataclass(frozen=True)
class FeedContext:
    """What is the same for all feeds of a process."""

    meter: Meter
    workspace: Heartbeat
    counter: Callable[[Any], int] | None = None  # the user's own count of a batch's samples
    drawn: int = 0  # samples that earlier hosts of the search have read


class Feed:
    """Stands for one loader, and for those that a script builds anew in its place."""

    def __init__(self, name: str, source: FeedContext, build: Build | None = None) -> None:
        self.name, self.source, self.workspace, self.build = name, source, source.workspace, build
        self.supply, self.log = _BatchSource(), LoadLog(source.workspace)
        self.tap: Callable[[Any, int], None] | None = None  # is shown each loaded batch, with its samples
        self.passes = self.batches = self.drawn = 0
        self.rebuilt = False  # the script makes a new loader for each pass
        self.recent: collections.deque[Any] = collections.deque(maxlen=_REMEMBERED)
        self.failed: list[Any] = []  # the keys of the last batch that raised
        self.keeping, self.draws = SharedTensorLimiter(), SamplerTimer()
        self.postponed = 0  # samples at the start of the order that the next engine leaves for the end
        # Weak, as the script decides how long its loaders and iterators live.
        self._loader: Callable[[], Any] = lambda: None
        self._epochs: list[weakref.ref[FeedIterator]] = []
        self._kept: weakref.WeakKeyDictionary[Any, Engine] = weakref.WeakKeyDictionary()

    @property
    def loader(self) -> Any:
        return self._loader()

    @property
    def epochs(self) -> list["FeedIterator"]:
        """The passes under way, oldest first."""
        return [epoch for reference in self._epochs if (epoch := reference()) is not None and not epoch.ended]

    @property
    def current(self) -> "FeedIterator | None":
        return next((epoch for epoch in self.epochs[-1:] if not epoch.end_is_logged), None)

    def bind(self, loader: Any) -> None:
        """The next pass is over `loader`."""
        for earlier in self.epochs:
            earlier.supersede()
        self.rebuilt |= self.passes > 0 and loader is not self.loader
        self._loader, self.stream = weakref.ref(loader), isinstance(loader.dataset, IterableDataset)
        self.lends = engine_for(loader).lends(loader)

    def begin(self, *, idle: bool = False) -> "FeedIterator":
        """What `iter(loader)` gives. If `idle`, no worker starts before the first batch is asked for."""
        self.passes += 1
        epoch = FeedIterator(self)
        self._epochs = [weakref.ref(each) for each in (*self.epochs, epoch)]
        if not idle:
            epoch.start()
        return epoch

    def switch(self, settings: Settings | None, replays: Sequence[CachedBatch] = ()) -> None:
        """From the next batch on, load with `settings`. A search may also have `replays` given in place of batches."""
        self.stop()
        self.supply, self.log = _BatchSource(settings, replays), LoadLog(self.workspace)

    def stop(self) -> None:
        """End all workers. The next batch starts them again."""
        with self.log.abandoning():
            for epoch in self.epochs:
                epoch.stop()
            while self._kept:
                self._kept.popitem()[1].stop()

    def worker_ids(self) -> list[int]:
        engines = {*self._kept.values(), *(epoch.engine for epoch in self.epochs if epoch.engine)}
        return [worker.pid for engine in engines for worker in engine.workers()]

    def engine(self, loader: Any) -> Engine:
        """The engine that an earlier pass left running, or a new one."""
        if (engine := self._kept.pop(loader, None)) is None:
            install_boosts()
            engine = engine_for(loader)(loader, self.supply.settings, self.build)
            if engine.loader.num_workers:  # where no watchdog would end a hang
                engine.loader.timeout = engine.loader.timeout or self.workspace.patience
            engine.loader.worker_init_fn = self.log.recorder(engine.loader.worker_init_fn)
        return engine

    def keep(self, loader: Any, engine: Engine) -> None:
        self._kept[loader] = engine

    def rehearse(self) -> None:
        """Persistence shows from the second epoch, so give new workers a first one that the loop does not see."""
        self.keep(self.loader, engine := self.engine(self.loader))
        workers = engine.loader.num_workers
        engine.start(itertools.islice(itertools.cycle(list(self.recent)), workers))
        with contextlib.suppress(StopIteration):
            for _ in range(workers + 1):
                next(engine)
            # It took no indices, and goes on. Its queue is left to fill, or the next pass would wait for that.
            self.log.wait_until_quiet(workers)

    def sampler(self) -> SamplerTimes | None:
        """What its draws have cost so far."""
        if self.loader is None or not self.draws.count:
            return None
        sampler = index_sampler(self.loader)
        kind = type(sampler.sampler if type(sampler) is BatchSampler else sampler)
        place = definition_line(getattr(kind, "__iter__", None))
        return SamplerTimes(kind.__name__, place, self.draws.first, self.draws.later / self.draws.count)

    def unread_keys(self, count: int) -> list[Any]:
        """Keys of a map dataset: unread ones, as far as the epoch has any."""
        loader, keys = self.loader, list[Any]()
        indices = self.current.indices if self.lends and self.current else IndexQueue(index_sampler(loader))
        wanted = -(-count // (settings_of(loader).batch_size or 1))
        for item in (*indices.set_aside(wanted), *reversed(self.recent)):
            keys += [item] if loader.batch_sampler is None else item
        return keys[:count]


class FeedIterator:
    """One pass over a loader. A loader that takes no indices changes its settings by starting again."""

    def __init__(self, feed: Feed) -> None:
        self.ended, self._pid = False, os.getpid()
        self.feed, self.loader, self._meter = feed, feed.loader, feed.source.meter
        self.engine: Engine | None = None
        self.count = 0
        self.limit: int | None = None  # it ends after this many batches
        self.began = self._meter.clock()
        self._lock = threading.RLock()  # another loader's thread may switch this one
        self._supply: _BatchSource | None = None
        self._whole, self._started, self.end_is_logged = True, False, False
        self._draw_from(self.loader, index_sampler(self.loader))

    def _draw_from(self, loader: Any, sampler: Any) -> None:
        self.indices = IndexQueue(self.feed.draws.timed(compact_sampler(sampler)))
        self._batch_size = settings_of(loader).batch_size
        self.length = length_of(loader if self.feed.stream else sampler)

    def start(self) -> None:
        """Get the feed's present supply going."""
        feed, asked = self.feed, self._meter.clock()
        with self._lock:
            if self._supply is feed.supply or self.ended:
                return
            if not feed.supply.replays:
                self._start_engine()
            self._whole = not self.count and not feed.supply.replays
            if self.count and not feed.lends and self.limit is None:
                self.limit = self.length  # or starting again would make the epoch longer
            self._meter.note(RESTART if self._started else START, feed.name, asked)
            self._supply, self._started = feed.supply, True

    def _start_engine(self) -> None:
        feed = self.feed
        self.engine = engine = feed.engine(self.loader)
        if settings_of(engine.loader).batch_size != self._batch_size:
            self._draw_from(engine.loader, engine.sampler)
            self.count, feed.postponed = 0, feed.source.drawn + feed.drawn
        if feed.postponed and feed.lends and self.length:
            self.indices.set_aside(feed.postponed // (self._batch_size or 1) % self.length)
            feed.postponed = 0
        if self.count:  # the loop's own random numbers must not seed these workers
            engine.loader.generator = torch.Generator().manual_seed(int.from_bytes(os.urandom(7), "big"))
        engine.start(self.indices)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        feed = self.feed
        with self._lock:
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
            self._meter.note(BATCH, feed.name, asked, samples)
            if feed.tap and self.engine:
                feed.tap(batch, samples)
        feed.workspace.pulse()
        return batch

    def _load(self) -> tuple[Any, int]:
        feed = self.feed
        assert self.engine
        try:
            batch = next(self.engine)
        except Exception as error:
            item = self.indices.delivered()
            if item is not None and not isinstance(error, StopIteration):
                feed.failed = [item] if self.loader.batch_sampler is None else list(item)
                # The loop never sees this error, and is owed a batch for it.
                self.indices.add(feed.recent[-1] if feed.recent else item)
            raise
        if self.engine.loader.num_workers and not self.loader.num_workers:
            feed.keeping(batch)  # as in training
        item, size = self.indices.delivered(), None
        if item is not None:
            feed.recent.append(item)
            size = None if self.loader.batch_sampler is None else length_of(item)
        feed.drawn += size or 1
        if feed.source.counter:
            return batch, int(feed.source.counter(batch))
        return batch, size or count_samples(batch, self._batch_size)

    def _replay(self) -> tuple[Any, int]:
        if self.feed.lends:
            item = next(self.indices)  # so that the epoch keeps its length
            if self._batch_size and not self.feed.build and len(item) < self._batch_size:
                self.indices.put_back()
                self._start_engine()  # a script may count its samples, so a short batch is a real one
                return self._load()
            self.indices.delivered()
        elif self.length is not None and self.count >= self.length:
            raise StopIteration
        replays = self.feed.supply.replays
        replay = replays[self.count % len(replays)]
        return replay.batch(), replay.samples

    def stop(self) -> None:
        with self._lock:
            if self.engine:
                self.engine.stop()
            self.indices.postpone()
            self.engine = self._supply = None

    def _end(self, asked: float, *, exhausted: bool) -> None:
        engine = self.engine
        if engine and (engine.loader.persistent_workers or (engine.built and exhausted)):
            self.feed.keep(self.loader, engine)
            self.engine = None
        self.ended = True
        # The workers of a newer pass read the same flag.
        with contextlib.nullcontext() if self.feed.epochs else self.feed.log.abandoning():
            self.stop()
        self._log_end(asked, exhausted)

    def supersede(self) -> None:
        """A new pass begins. A script often still holds this one then, and may even go on with it."""
        if self.count == self.length or (self.engine and self.engine.loader.persistent_workers):
            self._end(self._meter.clock(), exhausted=False)
        self._log_end(self._meter.clock(), exhausted=False)

    def _log_end(self, asked: float, exhausted: bool) -> None:
        if self._started and not self.end_is_logged:
            # A loop that breaks off has its own idea of an epoch. A look at one batch is none.
            self._meter.note(END, self.feed.name, asked, whole=self._whole and (exhausted or self.count > 1))
        self.end_is_logged = True

    def __del__(self) -> None:
        if not self.ended and self._pid == os.getpid():
            with contextlib.suppress(Exception):  # the interpreter may be going, and the workspace with it
                self._end(self._meter.clock(), exhausted=False)
