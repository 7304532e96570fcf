"""Put to work the boosts that a loader's `worker_init_fn` names.

A boost's module has some of: `is_supported()`, `fits(dataset, collate)` for batched loaders, `start(value)` as a worker
starts, `adapt(fetcher, value)` for each pass, and `attend(iterator)` in the training process once there are workers.
"""

import dataclasses
import functools
import importlib
import multiprocessing
from collections.abc import Callable, Iterable
from typing import Any

from autotune.config.knobs import BOOSTS, Boosts
from autotune.loading.hooks import as_iterators_are_made, engine_for
from autotune.loading.torch_internals import Fetcher, adapt_in_worker, can_adapt, fetcher_of


def _part(boost: str, name: str) -> Any:
    return getattr(importlib.import_module(f"autotune.loading.boosts.{boost}"), name, None)


@functools.cache
def _is_supported(boost: str) -> bool:
    try:
        return bool((_part(boost, "is_supported") or (lambda: True))()) and can_adapt()
    except (ImportError, AttributeError, OSError):
        return False


def unsupported_boosts(boosts: Iterable[str]) -> list[str]:
    """Those that this torch or this platform lacks something for."""
    return [boost for boost in boosts if not _is_supported(boost)]


def usable_boosts(loader: Any) -> set[str]:
    def fits(boost: str) -> bool:
        test = _part(boost, "fits")
        return not test or (loader.batch_sampler is not None and test(loader.dataset, loader.collate_fn))

    return set(filter(fits, filter(_is_supported, BOOSTS))) if engine_for(loader).has_processes else set()


def _adapt(boosts: Boosts, fetcher: Fetcher) -> None:
    for boost, value in boosts:
        if adapt := _part(boost, "adapt"):
            adapt(fetcher, value)


@dataclasses.dataclass(frozen=True)
class _BoostedInit:
    init: Callable[[int], None]
    boosts: Boosts

    def __call__(self, worker_id: int) -> None:
        self.init(worker_id)
        if not multiprocessing.current_process().daemon:  # a thread of the training process
            return
        for boost, value in self.boosts:
            if start := _part(boost, "start"):
                start(value)
        adapt_in_worker(functools.partial(_adapt, self.boosts))


def _make_iterator(loader: Any, real: Callable[[], Any]) -> Any:
    init = loader.worker_init_fn
    if not (boosts := getattr(init, "boosts", ())):
        return real()
    if not loader.num_workers:
        in_place = tuple(pair for pair in boosts if not BOOSTS[pair[0]].needs_workers)
        _adapt(in_place, fetcher_of(iterator := real()))
        return iterator
    loader.worker_init_fn = _BoostedInit(init, boosts)  # only while torch takes it
    try:
        iterator = real()
    finally:
        loader.worker_init_fn = init
    for attend in filter(None, (_part(boost, "attend") for boost, _ in boosts)):
        attend(iterator)
    return iterator


@functools.cache
def install_boosts() -> None:
    as_iterators_are_made(_make_iterator)
