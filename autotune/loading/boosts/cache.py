"""Keep what loading reads and decodes in memory, so that later epochs need not do it again. See `loading/cache/`."""

import dataclasses
import multiprocessing.util
from collections.abc import Callable
from typing import Any

from autotune.config.errors import warn_once
from autotune.loading.batches import length_of
from autotune.loading.boosts import cache_limit
from autotune.loading.cache.loader_cache import LoaderCache
from autotune.loading.cache.node import dataset_id, forget_replaced_datasets, node_store
from autotune.loading.cache.store import Store
from autotune.loading.torch_internals import Fetcher, in_worker


def is_supported() -> bool:
    """Whether the system has files in memory, counts what they take, and can free a part of one."""
    (store := Store.create(2**20)).write(bytes(16), 0, [bytes(2**16)], store.limit)
    before = store.used
    store.drop()
    return store.used < before


@dataclasses.dataclass
class CacheSetup:
    """What the training process gives a loader's workers."""

    scope: str
    store: Store | None  # None in a worker that cannot open it
    dataset: bytes
    cache: LoaderCache | None = None  # made in the process that loads. A persistent worker keeps it


def prepare(loader: Any, scope: str) -> CacheSetup:
    """Find the store. If there can be none, the loader goes without the cache."""
    try:
        store, dataset = node_store(cache_limit()), dataset_id(loader.dataset)
        forget_replaced_datasets(store, dataset)
        return CacheSetup(scope, store, dataset)
    except OSError as error:
        warn_once(f"Loading goes on without the cache. {error.strerror}.")
        return CacheSetup(scope, None, b"")


def adapt_first(fetcher: Fetcher, setup: CacheSetup, is_on: Callable[[], bool]) -> None:
    """Make the fetcher load with the cache. Timers and checks wrap it later, and so see none of its wrappers."""
    if setup.store is None:
        return
    if setup.cache:
        setup.cache.end_epoch()
    else:
        setup.cache = LoaderCache(setup.store, fetcher.dataset, setup.dataset, setup.scope, in_worker=in_worker())
        if in_worker():
            multiprocessing.util.Finalize(None, setup.cache.end_epoch, exitpriority=1)
    cache, fetch, is_batched = setup.cache, fetcher.fetch, fetcher.auto_collation

    def fetch_with_cache(indices: Any) -> Any:
        if not is_on() or cache.skips_batch():
            return fetch(indices)
        return cache.load(lambda: fetch(indices), (length_of(indices) or 0) if is_batched else 1)

    fetcher.fetch = fetch_with_cache
