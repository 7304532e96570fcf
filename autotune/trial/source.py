"""Loaders for trials: the user's own, with other settings, fresh samples and timed workers."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from autotune.building import inner_loader, retune
from autotune.settings import Settings
from autotune.trial.batches import count_samples
from autotune.trial.link import orders
from autotune.trial.loads import LoadLog, Recorder
from autotune.trial.sampling import Cursor, Epochs, index_source, is_plain_batching, length_of


class Source:
    """`make` gives the loader for some settings, and `iterate` starts an epoch of it."""

    def __init__(
        self,
        template: Any,
        make: Callable[[Settings], Any],
        iterate: Callable[[Any], Iterator[Any]] = iter,
        counter: Callable[[Any], int] | None = None,
    ) -> None:
        self.template = template  # a DataLoader as the user has it today
        self.make, self.iterate, self.counter = make, iterate, counter
        self.stream = isinstance(template.dataset, IterableDataset)
        self._cursors: dict[int | None, Cursor] = {}

    @classmethod
    def copying(cls, loader: Any, iterate: Callable[[Any], Iterator[Any]], counter: Any) -> "Source":
        """For a script's loader, whose class, sampler and collate function stay as they are."""

        def make(settings: Settings) -> Any:
            twin = copy.copy(loader)
            retune(twin, settings)
            return twin

        return cls(loader, make, iterate, counter)

    def cursor(self, loader: Any) -> Cursor:
        key = None if is_plain_batching(loader) else getattr(loader.batch_sampler, "batch_size", None)
        if key not in self._cursors:
            self._cursors[key] = Cursor(index_source(loader), orders().drawn)
        return self._cursors[key]

    @property
    def drawn(self) -> int:
        return max((cursor.drawn for cursor in self._cursors.values()), default=0)

    def some_keys(self, count: int) -> list[Any]:
        """Unread keys of a map dataset."""
        loader, keys = self.template, list[Any]()
        if is_plain_batching(loader) or loader.batch_sampler is None:
            return self.cursor(loader).take(count)
        while len(keys) < count and (taken := self.cursor(loader).take(1)):
            keys += taken[0]
        return keys[:count]

    def epoch_samples(self) -> int | None:
        loader = self.template
        if self.stream:
            return length_of(loader.dataset)
        length = length_of(index_source(loader))
        if length and loader.batch_sampler is not None and not is_plain_batching(loader):
            return length * len(self.cursor(loader).take(1)[0])
        return length


@contextlib.contextmanager
def collecting_iterators(found: list[Any]) -> Iterator[None]:
    """Note the worker pools that start in the block, however deep in a wrapper."""
    cls: Any = _MultiProcessingDataLoaderIter
    original = cls.__init__

    def init(self: Any, *arguments: Any) -> None:
        original(self, *arguments)
        found.append(weakref.ref(self))

    cls.__init__ = init
    try:
        yield
    finally:
        cls.__init__ = original


class Run:
    """One trial's loader."""

    def __init__(self, source: Source, settings: Settings) -> None:
        self._source, self._pools = source, list[Any]()
        with collecting_iterators(self._pools):
            self._loader = source.make(settings)
        inner = inner_loader(self._loader)
        self._batch_size = getattr(inner.batch_sampler, "batch_size", None)
        self.log = LoadLog(Path(orders().folder))
        inner.worker_init_fn = Recorder(str(self.log.path), inner.worker_init_fn)
        self.epochs = None if source.stream else Epochs(inner, source.cursor(inner))
        self._iterator: Iterator[Any] = iter(())
        self._starting = False

    def begin_epoch(self, cut: int | None = None) -> None:
        if self.epochs is not None:
            self.epochs.cut = cut
            self.epochs.sizes.clear()
        with collecting_iterators(self._pools):
            self._iterator = self._source.iterate(self._loader)
        self._starting = True

    def next(self) -> Any:
        """The epoch's next batch. Raises StopIteration at its end."""
        if not self._starting:
            return next(self._iterator)
        self._starting = False
        with collecting_iterators(self._pools):  # a generator starts its workers only now
            return next(self._iterator)

    def count(self, batch: Any) -> int:
        if self._source.counter:
            return int(self._source.counter(batch))
        if self.epochs is not None and self.epochs.sizes:
            return self.epochs.sizes.popleft()
        return count_samples(batch, self._batch_size)

    def _live_pools(self) -> list[Any]:
        self._pools[:] = [reference for reference in self._pools if reference() is not None]
        return [pool for reference in self._pools if (pool := reference()) is not None and not pool._shutdown]

    def worker_ids(self) -> list[int]:
        return [worker.pid for pool in self._live_pools() for worker in pool._workers]

    def close(self) -> None:
        self.log.stop_workers()
        for pool in self._live_pools():
            pool._shutdown_workers()
        self._iterator, self._loader = iter(()), None
