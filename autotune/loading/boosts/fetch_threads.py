"""Read a batch's samples in several threads, so that a few workers can wait for as many reads as many would."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torch.utils.data import IterableDataset

from autotune.loading.objects import is_checkpointed, unwrap_subsets
from autotune.loading.torch_internals import Fetcher

_pool = functools.cache(ThreadPoolExecutor)  # a persistent worker keeps its threads, and their connections


def fits(dataset: Any, collate: Any) -> bool:
    """Whether samples are fetched one by one, by index, from a dataset whose position is not saved."""
    is_by_item = not isinstance(dataset, IterableDataset) and not getattr(
        unwrap_subsets(dataset)[1], "__getitems__", None
    )
    return is_by_item and not is_checkpointed(dataset)


def adapt(fetcher: Fetcher, count: int, is_on: Callable[[], bool]) -> None:
    """Make the fetcher load each batch's samples on `count` threads."""
    if fetcher.auto_collation and fits(fetcher.dataset, fetcher.collate_fn):
        fetcher.dataset = _ThreadedDataset(fetcher.dataset, _pool(count), is_on)


class _ThreadedDataset:
    """Stands in for a map dataset, and reads the samples of a batch in a thread pool."""

    def __init__(self, dataset: Any, pool: ThreadPoolExecutor, is_on: Callable[[], bool]) -> None:
        self._dataset, self._pool, self._is_on = dataset, pool, is_on

    def __getitems__(self, indices: Any) -> list[Any]:
        if self._is_on():
            return list(self._pool.map(self._dataset.__getitem__, indices))
        return [self._dataset[index] for index in indices]
