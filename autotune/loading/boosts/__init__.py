"""Apply the boosts that a loader's `worker_init_fn` names.

Each boost is a module here, named as in the table in `config/knobs.py`. It defines those of these that it needs:

- `is_supported()`: whether this torch version and platform allow it.
- `fits(dataset, collate)`: whether it can work on a loader that batches this dataset.
- `prepare(loader, value)`: runs in the training process before each start, and returns the value for the others.
- `start(value)`: runs in each worker, before the first batch for which the boost is on. It is not undone.
- `adapt(fetcher, value, is_on)`: changes the fetcher of each epoch, which works as before while `is_on()` is false.
- `adapt_first(fetcher, value, is_on)`: the same, before any timer or check has wrapped the fetcher.
- `attach(iterator)`: runs in the training process once the workers have started.
"""

import ctypes
import dataclasses
import functools
import importlib
import multiprocessing
from collections.abc import Callable, Iterable
from typing import Any

from autotune.config.knobs import BOOSTS, DEFAULT_CACHE_LIMIT, Boosts
from autotune.loading.boosts.shortage import ShortageCheck
from autotune.loading.engines import engine_for
from autotune.loading.hooks import InternalLoader, Layer, register
from autotune.loading.torch_internals import Fetcher, adapt_in_worker, can_adapt, fetcher_of

_cache_limit = DEFAULT_CACHE_LIMIT
_repairs: bool | None = None


def set_cache_limit(limit: float) -> None:
    """Set the config's `cache_limit` for the loaders that start from now on. It is for all of them together."""
    global _cache_limit
    _cache_limit = limit


def cache_limit() -> float:
    return _cache_limit


def check_all_for_shortages(*, repairs: bool) -> None:
    """Give each loader that starts from now on a `ShortageCheck`, whether or not it has boosts."""
    global _repairs
    _repairs = repairs
    install_boosts()


def repairs_all() -> bool:
    return bool(_repairs)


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


class BoostSwitch:
    """Turns boosts on and off in workers that are running, through a flag for each in shared memory."""

    def __init__(self) -> None:
        self._flags = multiprocessing.RawArray(ctypes.c_bool, len(BOOSTS))

    def set(self, boosts: Boosts) -> None:
        """Turn these boosts on, and the others off, from each worker's next batch."""
        self._flags[:] = [name in dict(boosts) for name in BOOSTS]

    def reader(self, boost: str) -> Callable[[], bool]:
        """Return a function that says whether the boost is on now."""
        return functools.partial(self._flags.__getitem__, list(BOOSTS).index(boost))


@dataclasses.dataclass(frozen=True)
class BoostedInit:
    """A `worker_init_fn` that runs the loader's own, and then sets the boosts up. Without a `switch`, all are on.

    Unless `repairs` is None, the workers get a `ShortageCheck`.
    """

    init: Callable[[int], None] | None
    boosts: Boosts
    switch: BoostSwitch | None = None
    repairs: bool | None = None
    check: ShortageCheck | None = None  # made by `prepared`

    def __call__(self, worker_id: int) -> None:
        if self.init:
            self.init(worker_id)
        if multiprocessing.current_process().daemon:  # and not a thread of the training process
            adapt_in_worker(functools.partial(self.adapt, step="adapt_first", in_worker=True), is_first=True)
            adapt_in_worker(functools.partial(self._adapt_in_worker, dict(self.boosts)))
            if self.check:
                adapt_in_worker(self.check.adapt)

    def _reader(self, boost: str) -> Callable[[], bool]:
        return self.switch.reader(boost) if self.switch else lambda: True

    def prepared(self, loader: Any) -> "BoostedInit":
        """Return a copy whose boosts have the values that their `prepare` gives."""
        steps = ((boost, value, _function_of(boost, "prepare")) for boost, value in self.boosts)
        boosts = tuple((boost, prepare(loader, value) if prepare else value) for boost, value, prepare in steps)
        if self.repairs is None or not (loader.num_workers and engine_for(loader).has_processes):
            return dataclasses.replace(self, boosts=boosts)
        check = ShortageCheck.of(loader, repairs=self.repairs and _is_supported("handover"))
        return dataclasses.replace(self, boosts=boosts, check=check)

    def adapt(self, fetcher: Fetcher, *, in_worker: bool, step: str = "adapt") -> None:
        """Change a fetcher for each boost that works where it runs."""
        for boost, value in self.boosts:
            if (in_worker or not BOOSTS[boost].needs_workers) and (adapt := _function_of(boost, step)):
                adapt(fetcher, value, self._reader(boost))

    def _adapt_in_worker(self, unstarted: dict[str, Any], fetcher: Fetcher) -> None:
        """Adapt a worker's fetcher, and have it start each boost that it finds on for the first time."""
        self.adapt(fetcher, in_worker=True)
        fetch, readers = fetcher.fetch, {boost: self._reader(boost) for boost in unstarted}

        def start_and_fetch(indices: Any) -> Any:
            for boost in [boost for boost in unstarted if readers[boost]()]:
                value = unstarted.pop(boost)
                if start := _function_of(boost, "start"):
                    start(value)
            return fetch(indices)

        fetcher.fetch = start_and_fetch


def _make_iterator(loader: Any, real: Callable[[], Any]) -> Any:
    """Make a loader's iterator with its boosts applied."""
    init = loader.worker_init_fn
    repairs = None if isinstance(loader, InternalLoader) else _repairs
    boosted = init if isinstance(init, BoostedInit) else BoostedInit(init, getattr(init, "boosts", ()), None, repairs)
    boosted = boosted.prepared(loader)
    if not (boosted.boosts or boosted.check):
        return real()
    if not loader.num_workers:
        iterator = real()
        for step in ("adapt_first", "adapt"):
            boosted.adapt(fetcher_of(iterator), in_worker=False, step=step)
        return iterator
    loader.worker_init_fn = boosted  # only while torch takes it
    try:
        iterator = real()
    finally:
        loader.worker_init_fn = init
    names = {*dict(boosted.boosts), *(["handover"] if boosted.check and boosted.check.repairs else [])}
    for attach in filter(None, (_function_of(boost, "attach") for boost in names)):
        attach(iterator)
    return iterator


def install_boosts() -> None:
    """Make loaders in this process apply the boosts that their `worker_init_fn` names."""
    register(Layer.BOOSTS, _make_iterator)
