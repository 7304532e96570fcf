"""A live loader's engines: which settings they have, and which may go on from one pass to the next."""

import collections
import dataclasses
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from autotune.config.settings import Settings
from autotune.live_run.faults import warn_of_own_fault
from autotune.live_run.watchdog import watchdog
from autotune.live_run.worker import Tally, WorkerStart
from autotune.loading.batches import SharedTensorLimiter
from autotune.loading.boosts import install_boosts
from autotune.loading.live_engine import (
    BaseSeed,
    IteratorStandIn,
    LiveEngine,
    store_iterator,
    stored_iterator,
    take_over_workers,
)
from autotune.loading.torch_internals import fetcher_of
from autotune.measure.batch_timer import BatchTimer
from autotune.safety.checks.samplers import epoch_length
from autotune.safety.seeding import NO_BASE_SEEDS, BaseSeeds, BatchSeeder, derive_seeds

_REMEMBERED = 128  # items of the sampler, for the checks
# A wait is a hang if it is this many times the longest so far, and at least so many seconds.
_HANG, _LEAST_PATIENCE, _IMPORT_PATIENCE = 10, 10.0, 60.0


def queued_batches(settings: Settings) -> int:
    return settings.num_workers * (settings.prefetch_factor or 0)


def loading_knobs(settings: Settings) -> Settings:
    """Settings that are equal in this can share an engine."""
    return dataclasses.replace(settings, intra_op_threads=None)


class WorkerPool:
    """An engine with its workers' tally. `state` is the dataset's fingerprint when they started."""

    def __init__(self, loader: Any, settings: Settings, state: dict[str, object], is_bare: bool) -> None:
        install_boosts()
        self.engine, self.settings, self.state = LiveEngine(loader, settings), settings, state
        self.tally = Tally(settings.num_workers) if settings.num_workers and not is_bare else None
        self.is_new = True
        if self.tally:
            self.engine.loader.worker_init_fn = WorkerStart(self.engine.loader.worker_init_fn, self.tally.cells)

    def seed_in_place(self) -> None:
        fetcher = fetcher_of(self.engine.iterator)
        fetcher.fetch = functools.partial(
            BatchSeeder(fetcher.dataset, fetcher.collate_fn).fetch_in_place, fetcher.fetch
        )


class PersistentState(IteratorStandIn):
    """What one loader object keeps between its passes. It lies on the loader, and so ends with it."""

    def __init__(self, loader: Any) -> None:
        self.owner = weakref.ref(loader)
        self.crew: WorkerPool | None = None  # of persistent workers
        self.open_pass: Callable[[], Any] = lambda: None
        # Where the script's own workers are persistent: their seed, their passes, and the dataset as they have it.
        self.seed: BaseSeed | None = None
        self.passes = 0
        self.state: dict[str, object] | None = None

    @classmethod
    def of(cls, loader: Any) -> "PersistentState":
        if isinstance(kept := stored_iterator(loader), cls) and kept.owner() is loader:
            return kept
        store_iterator(loader, lasting := cls(loader))
        if kept is not None and not isinstance(kept, cls):  # it was read before it became live
            lasting.seed = take_over_workers(kept)
        return lasting

    def end_workers(self) -> None:
        if (open_pass := self.open_pass()) is not None:
            open_pass.close()
        if self.crew:
            self.crew.engine.stop()
        self.crew = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the loader starts afresh


class LiveFeed:
    """Stands for one loader with the settings `own`, and for those that a script builds anew in its place.

    To change the settings, assign to `wanted`. After a failure they are `fallback`, and `failures` says why.
    """

    def __init__(self, own: Settings, pace: BatchTimer, *, is_seeded: bool, is_stream: bool = False) -> None:
        self.own = self.wanted = self.fallback = own
        self.pace, self.is_seeded, self.salts = pace, is_seeded, NO_BASE_SEEDS
        self.is_stream = is_stream
        self.failures: list[tuple[Settings, str]] = []
        self.final = ""  # why the settings may change no more
        self.is_bare = False  # autotune's own code has failed, and the engines go without it
        self.may_draw_early = self.rebuilt = False
        self.data_errors: set[type] = set()  # the kinds that the script's own settings have raised too
        self.recent: collections.deque[Any] = collections.deque(maxlen=_REMEMBERED)
        self.first_draw_seconds, self.keeping = 0.0, SharedTensorLimiter()
        self.length: int | None = None  # of the latest pass, in batches
        self._loaders, self._last_salts, self._repeats = weakref.WeakSet[Any](), NO_BASE_SEEDS, 0
        self._loader: Callable[[], Any] | None = None
        self._crews = weakref.WeakSet[WorkerPool]()

    @property
    def loader(self) -> Any:
        return self._loader and self._loader()

    def bind(self, loader: Any) -> None:
        self.rebuilt |= self._loader is not None and loader not in self._loaders
        self._loaders.add(loader)
        self._loader, self.length = weakref.ref(loader), None if self.is_stream else epoch_length(loader)

    def going_on(self, salts: BaseSeeds) -> BaseSeeds:
        """Without workers the draws go on from pass to pass, even if each has the same seed."""
        self._repeats, self._last_salts = (self._repeats + 1) * (salts == self._last_salts), salts
        return derive_seeds(salts, self._repeats)

    def seeds(self, settings: Settings) -> bool:
        """On another thread, seeding in place would disturb the loop's own random numbers."""
        is_alone = bool(settings.num_workers) or threading.current_thread() is threading.main_thread()
        return self.is_seeded and is_alone and not self.is_bare

    def patience(self, loader: Any) -> float:
        imports = LiveEngine.processes(loader).get_start_method() != "fork"
        total = self.pace.total
        slowest = max(
            total.longest, total.wait_each * max(1, self.own.num_workers), total.restart / max(1, total.starts)
        )
        return max(_IMPORT_PATIENCE if imports else _LEAST_PATIENCE, _HANG * slowest)

    def workers(self) -> list[Any]:
        return [worker for crew in self._crews for worker in crew.engine.workers()]

    def wait_until_idle(self) -> None:
        """Until the workers have loaded all that they were given."""
        total, counts = self.pace.total, None
        while counts != (counts := [crew.tally.fetched for crew in self._crews if crew.tally]):
            time.sleep(2 * max(total.longest, total.wait_each))

    def employ(self, crew: WorkerPool) -> None:
        """Have it watched. The script's own workers may take as long as they like."""
        self._crews.add(crew)
        if crew.settings.num_workers and not self.is_bare:
            is_own = loading_knobs(crew.settings) == loading_knobs(self.fallback)
            has_more = crew.settings.num_workers > self.own.num_workers
            is_wider = has_more or queued_batches(crew.settings) > queued_batches(self.own)
            watchdog().watch(crew.engine, math.inf if is_own else self.patience(crew.engine.loader), is_wider)

    def fall_back(self, why: str, *, for_good: bool = False) -> None:
        if for_good:
            self.final = self.final or why
        self.failures.append((self.wanted, why))
        self.wanted = self.fallback

    def go_bare(self, error: Exception) -> None:
        warn_of_own_fault(error)
        self.is_bare, self.final, self.wanted = True, "autotune has failed", self.fallback
