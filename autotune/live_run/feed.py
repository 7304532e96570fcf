"""A live run's feed: the workers of one loader, their settings, and what lasts from one epoch to the next.

A search has another feed, in `measure/feed.py`. This one never replays batches, draws from the sampler exactly when
the script's own loader would, and lets old workers finish beside new ones.
"""

import collections
import dataclasses
import math
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset

from autotune.config.settings import Settings, queued_batches, without_step_threads
from autotune.live_run.watchdog import watchdog
from autotune.loading.batches import SharedTensorLimiter
from autotune.loading.live_engine import (
    BaseSeed,
    IteratorStandIn,
    LiveEngine,
    store_iterator,
    stored_iterator,
    take_over_workers,
)
from autotune.loading.torch_internals import indices_of
from autotune.measure.batch_timer import BatchTimer
from autotune.measure.failures import warn_of_internal_error
from autotune.measure.feed import REMEMBERED_BATCHES
from autotune.measure.worker_timer import LoadLog, TimedInit
from autotune.safety.checks.samplers import epoch_length
from autotune.safety.seeding import NO_BASE_SEEDS, BaseSeeds, derive_seeds, seed_each_batch

# A wait is a hang if it is this many times the longest load so far, and at least so many seconds.
_HANG_FACTOR, _MIN_HANG_SECONDS = 10, 10.0
_IMPORT_SECONDS = 60.0  # the least for workers that are not forked, as they import the script first


class WorkerPool:
    """An engine with the log of its workers. `state` is the dataset's fingerprint when they started."""

    def __init__(self, feed: "LiveFeed", loader: Any, settings: Settings, state: dict[str, object]) -> None:
        self.engine, self.settings, self.state = LiveEngine(loader, settings), settings, state
        self.is_new = True
        self.log: LoadLog | None = None
        if settings.num_workers and not feed.has_internal_error:
            init, self.log = self.engine.loader.worker_init_fn, LoadLog(settings.num_workers)
            if feed.is_seeded:
                init = dataclasses.replace(init, reseed=seed_each_batch)
            self.engine.loader.worker_init_fn = TimedInit(init, self.log)


class PersistentState(IteratorStandIn):
    """What one loader object keeps between its epochs. It is stored on the loader, and so ends with it."""

    def __init__(self, loader: Any) -> None:
        self.owner = weakref.ref(loader)
        self.pool: WorkerPool | None = None  # of persistent workers
        self.iterator: Callable[[], Any] = lambda: None  # a weak reference to that of the latest epoch
        # If the script's own workers are persistent: their seed, their epochs, and the dataset as they have it.
        self.seed: BaseSeed | None = None
        self.epochs = 0
        self.state: dict[str, object] | None = None

    @classmethod
    def of(cls, loader: Any) -> "PersistentState":
        """Return the loader's state, and create it on first use."""
        if isinstance(stored := stored_iterator(loader), cls) and stored.owner() is loader:
            return stored
        store_iterator(loader, persistent := cls(loader))
        if stored is not None and not isinstance(stored, cls):  # it was iterated before it became live
            persistent.seed = take_over_workers(stored)
        return persistent

    def end_workers(self) -> None:
        """Close the pass in progress, and stop the persistent workers."""
        if (iterator := self.iterator()) is not None:
            iterator.close()
        if self.pool:
            self.pool.engine.stop()
        self.pool = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the loader starts afresh


class LiveFeed:
    """The state that the iterators of one live loader share, also across loaders that the script builds anew.

    To change the settings, assign to `wanted`. After a failure they are `fallback`, and `failures` says why.
    """

    def __init__(self, loader: Any, baseline: Settings, timer: BatchTimer) -> None:
        self.baseline = self.wanted = self.fallback = baseline
        self.timer, self.is_stream = timer, isinstance(loader.dataset, IterableDataset)
        self.failures: list[tuple[Settings, str]] = []
        self.data_errors: set[type] = set()  # the kinds that the script's own settings have raised too
        self.stop_reason = ""  # why the settings may change no more
        self.has_internal_error = False  # workers then go without autotune's timing and seeding
        self.is_seeded, self.base_seeds = False, NO_BASE_SEEDS
        self.may_draw_early = False  # the sampler gives the same order if it is drawn from sooner
        self.is_repeatable = False  # the stream gives the same samples each time that it is read
        self.rebuilt = False  # the script builds the loader anew
        self.recent: collections.deque[Any] = collections.deque(maxlen=REMEMBERED_BATCHES)
        self.first_draw_seconds = 0.0
        self.limit_shared_tensors = SharedTensorLimiter()
        self._loaders, self._pools = weakref.WeakSet([loader]), weakref.WeakSet[WorkerPool]()
        self._last_seeds, self._repeats = NO_BASE_SEEDS, 0
        self.bind(loader)

    @property
    def loader(self) -> Any:
        return self._loader()

    @property
    def has_finished_epoch(self) -> bool:
        return self.timer.epoch_batches > 0

    def bind(self, loader: Any) -> None:
        """Make the next epoch be over `loader`."""
        self.rebuilt |= loader not in self._loaders
        self._loaders.add(loader)
        self._loader = weakref.ref(loader)
        self.length = None if self.is_stream else epoch_length(loader)  # in batches

    def unrepeated(self, seeds: BaseSeeds) -> BaseSeeds:
        """Return other seeds if these were the last epoch's too. Without workers, an epoch never repeats the draws."""
        self._repeats = self._repeats + 1 if seeds == self._last_seeds else 0
        self._last_seeds = seeds
        return derive_seeds(seeds, self._repeats)

    def seeds_batches(self, settings: Settings) -> bool:
        """Whether each batch is seeded. In a prefetching thread, that would disturb the loop's own random numbers."""
        is_apart = bool(settings.num_workers) or threading.current_thread() is threading.main_thread()
        return self.is_seeded and is_apart and not self.has_internal_error

    def recent_indices(self, count: int) -> list[Any]:
        """Return indices for a check: those that were read last, as drawing new ones would use up random numbers."""
        recent = [index for item in reversed(self.recent) for index in indices_of(self.loader, item)]
        return (recent or list(range(min(count, len(self.loader.dataset)))))[:count]

    def hang_timeout(self) -> float:
        """Return the seconds after which a wait for a worker counts as a hang."""
        forks = LiveEngine.multiprocessing_context(self.loader).get_start_method() == "fork"
        total, workers = self.timer.total, max(1, self.baseline.num_workers)
        slowest = max(self.timer.longest_load, total.mean_wait * workers, total.restart / max(1, total.starts))
        return max(_MIN_HANG_SECONDS if forks else _IMPORT_SECONDS, _HANG_FACTOR * slowest)

    def wait_until_idle(self) -> None:
        """Wait until the workers have loaded all that they were asked for."""
        for pool in list(self._pools):
            if pool.log:
                pool.log.wait_until_idle(2 * self.timer.longest_load)

    def can_start_again(self, settings: Settings) -> bool:
        """Whether batches can be loaded anew if workers with these settings fail. A stream is read again for that."""
        return without_step_threads(settings) != without_step_threads(self.fallback) and (
            self.is_repeatable or not self.is_stream
        )

    def watch(self, pool: WorkerPool) -> None:
        """Hand a pool to the watchdog. Workers that nothing could replace may take as long as they like."""
        self._pools.add(pool)
        settings, baseline = pool.settings, self.baseline
        if settings.num_workers and not self.has_internal_error:
            is_wider = settings.num_workers > baseline.num_workers or queued_batches(settings) > queued_batches(
                baseline
            )
            if self.can_start_again(settings):
                watchdog(os.getpid()).watch(pool.engine, self.hang_timeout(), is_wider)
            else:
                watchdog(os.getpid()).watch(pool.engine, math.inf, is_wider and not self.is_stream)

    def fall_back(self, why: str, *, for_good: bool = False) -> None:
        """Go back to the fallback settings after a failure."""
        if for_good:
            self.stop_reason = self.stop_reason or why
        self.failures.append((self.wanted, why))
        self.wanted = self.fallback

    def stand_down(self) -> None:
        """Go back to the fallback settings for good, because autotune itself has failed."""
        self.stop_reason, self.wanted = "autotune has failed", self.fallback

    def note_internal_error(self, error: Exception) -> None:
        """Stand down, and leave autotune's code out of all later workers."""
        warn_of_internal_error(error)
        self.has_internal_error = True
        self.stand_down()
