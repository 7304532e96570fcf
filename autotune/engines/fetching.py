"""Get at what fetches a loader's batches: to watch it in a worker, or to adapt it."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from torch.utils.data import Subset, dataloader, get_worker_info
from torch.utils.data._utils import fetch

_worker = threading.local()  # a worker may be a thread


class Fetcher(Protocol):
    """torch's own object, which reads the samples of a batch and collates them."""

    dataset: Any
    auto_collation: bool  # it is given a batch's indices, and not one index
    collate_fn: Callable[[Any], Any]
    fetch: Callable[[Any], Any]


def can_adapt() -> bool:
    made = dataloader._DatasetKind.create_fetcher(dataloader._DatasetKind.Map, (), True, list, False)
    return all(hasattr(made, name) for name in Fetcher.__annotations__)


def fetcher_of(iterator: Any) -> Fetcher:
    """Of an iterator without workers."""
    fetcher: Fetcher = iterator._dataset_fetcher
    return fetcher


def adapt_in_worker(adapt: Callable[[Fetcher], None]) -> None:
    """Show `adapt` the fetcher of each of this worker's passes, and not that of a loader inside the dataset."""
    kinds: Any = dataloader._DatasetKind
    real, info = kinds.create_fetcher, get_worker_info()

    def create_fetcher(*arguments: Any, **options: Any) -> Fetcher:
        fetcher: Fetcher = real(*arguments, **options)
        if info and fetcher.dataset is info.dataset:
            adapt(fetcher)
        return fetcher

    kinds.create_fetcher = staticmethod(create_fetcher)


class Watcher(Protocol):
    def fetch(self, load: Callable[[], Any]) -> Any: ...

    def collate(self, collate: Callable[[Any], Any], samples: Any) -> Any: ...

    def each(self, samples: Iterable[Any]) -> Iterator[Any]:
        """Wraps a stream, or a batch's indices where they are read one by one."""


def watch_fetches(watcher: Watcher) -> None:
    """Send every later fetch of the calling worker through `watcher`."""
    _worker.watcher = watcher
    _patch()


def in_worker() -> bool:
    return hasattr(_worker, "watcher")


@functools.cache
def _patch() -> None:
    fetcher: Any
    for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
        fetcher.fetch = functools.partialmethod(_fetch, fetcher.fetch)


def _fetch(fetcher: Any, real: Callable[[Any, Any], Any], indices: Any) -> Any:
    watcher: Watcher | None = getattr(_worker, "watcher", None)
    if watcher is None:
        return real(fetcher, indices)
    if not hasattr(fetcher, "by_sample"):
        _prepare(fetcher, watcher)
    _worker.watcher = None  # a loader inside the dataset is part of this fetch
    try:
        return watcher.fetch(lambda: real(fetcher, watcher.each(indices) if fetcher.by_sample else indices))
    finally:
        _worker.watcher = watcher


def _prepare(fetcher: Any, watcher: Watcher) -> None:
    fetcher.collate_fn, fetcher.by_sample = functools.partial(watcher.collate, fetcher.collate_fn), False
    if hasattr(fetcher, "dataset_iter"):
        fetcher.dataset_iter = watcher.each(fetcher.dataset_iter)
    elif fetcher.auto_collation:
        # A Subset passes the indices on one by one, unless what it holds takes them as a list.
        dataset = fetcher.dataset.dataset if type(fetcher.dataset) is Subset else fetcher.dataset
        fetcher.by_sample = not getattr(dataset, "__getitems__", None)
