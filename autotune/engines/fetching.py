"""Watch a worker's fetches from inside it."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from torch.utils.data import Subset
from torch.utils.data._utils import fetch

_worker = threading.local()  # a worker may be a thread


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
