"""Apply the boosts that a loader's `worker_init_fn` names.

Each boost is a module here, named as in the table in `config/knobs.py`. It defines those of these that it needs:

- `is_supported()`: whether this torch version and platform allow it.
- `fits(dataset, collate)`: whether it can work on a loader that batches this dataset.
- `start(value)`: runs in each worker as it starts.
- `adapt(fetcher, value)`: changes the fetcher of each epoch.
- `attach(iterator)`: runs in the training process once the workers have started.
"""

import dataclasses
import functools
import importlib
import multiprocessing
from collections.abc import Callable, Iterable
from typing import Any

from autotune.config.knobs import BOOSTS, Boosts
from autotune.loading.engines import engine_for
from autotune.loading.hooks import Layer, register
from autotune.loading.torch_internals import Fetcher, adapt_in_worker, can_adapt, fetcher_of


def _function_of(boost: str, name: str) -> Any:
    """Return one of the functions that a boost's module may define, or None."""
    return getattr(importlib.import_module(f"autotune.loading.boosts.{boost}"), name, None)


@functools.cache
def _is_supported(boost: str) -> bool:
    """Whether this boost works on this system, with this torch."""
    try:
        test = _function_of(boost, "is_supported")
        return (not test or bool(test())) and can_adapt()
    except (ImportError, AttributeError, OSError):
        return False


def unsupported_boosts(boosts: Iterable[str]) -> list[str]:
    """Return those of the boosts that this torch version or platform lacks something for."""
    return [boost for boost in boosts if not _is_supported(boost)]


def usable_boosts(loader: Any) -> set[str]:
    """Return the names of the boosts that are supported and fit this loader."""

    def fits(boost: str) -> bool:
        test = _function_of(boost, "fits")
        return not test or (loader.batch_sampler is not None and test(loader.dataset, loader.collate_fn))

    return set(filter(fits, filter(_is_supported, BOOSTS))) if engine_for(loader).has_processes else set()


def _adapt(boosts: Boosts, fetcher: Fetcher) -> None:
    for boost, value in boosts:
        if adapt := _function_of(boost, "adapt"):
            adapt(fetcher, value)


@dataclasses.dataclass(frozen=True)
class _BoostedInit:
    """A `worker_init_fn` that runs the loader's own, and then starts the boosts."""

    init: Callable[[int], None]
    boosts: Boosts

    def __call__(self, worker_id: int) -> None:
        self.init(worker_id)
        if not multiprocessing.current_process().daemon:  # a thread of the training process
            return
        for boost, value in self.boosts:
            if start := _function_of(boost, "start"):
                start(value)
        adapt_in_worker(functools.partial(_adapt, self.boosts))


def _make_iterator(loader: Any, real: Callable[[], Any]) -> Any:
    """Make a loader's iterator with its boosts applied."""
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
    for attach in filter(None, (_function_of(boost, "attach") for boost, _ in boosts)):
        attach(iterator)
    return iterator


def install_boosts() -> None:
    """Make loaders in this process apply the boosts that their `worker_init_fn` names."""
    register(Layer.BOOSTS, _make_iterator)
