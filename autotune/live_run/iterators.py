"""The iterators of a live loader. They give the batches of the script's own loader, whichever workers load them."""

import collections
import contextlib
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from autotune.config.settings import Settings, without_step_threads
from autotune.live_run.feed import LiveFeed, PersistentState, WorkerPool
from autotune.loading.fingerprints import changed_paths, fingerprint, paths_read_by
from autotune.loading.live_engine import IteratorStandIn, WorkersLost, begin_epoch
from autotune.loading.torch_internals import index_sampler
from autotune.measure.failures import InternalError, as_internal_error, failure_from, is_from_signal_handler

_Result = TypeVar("_Result")


class LiveIterator(IteratorStandIn):
    """What `iter(loader)` returns in a live run. A subclass fetches the batches."""

    def __init__(self, feed: LiveFeed, loader: Any) -> None:
        self._is_over, self._pid = True, os.getpid()  # for `__del__`, in case the rest raises
        self._feed, self._loader, self._persistent = feed, loader, PersistentState.of(loader)
        self._successor: LiveIterator | None = None
        feed.bind(loader)
        persistent = self._persistent
        if (earlier := persistent.iterator()) is not None:
            earlier.give_way(self)
        persistent.iterator = weakref.ref(self)
        self._items, self._seed = begin_epoch(loader, bool(feed.baseline.num_workers), persistent.seed)
        if feed.baseline.persistent_workers:
            persistent.seed = self._seed
            persistent.epochs += 1
        self._pools: collections.deque[WorkerPool] = collections.deque()  # the first gives the next batch
        self._wanted = feed.baseline  # the feed's wish that was last acted on
        self._has_retried = self._is_over = False
        self._take = feed.timer.take

    def __iter__(self) -> Iterator[Any]:
        return self

    def __len__(self) -> int:
        return len(index_sampler(self._loader))

    def __next__(self) -> Any:
        if self._successor is not None:
            return next(self._successor)
        if self._is_over:
            raise StopIteration
        return self._take(self._fetch)

    def _fetch(self) -> Any:
        raise NotImplementedError

    def _carefully(self, look: Callable[[], _Result], nothing: _Result) -> _Result:
        """Look into the user's objects. If that fails, return `nothing`, and keep to the script's own settings."""
        try:
            return nothing if self._feed.has_internal_error else look()
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            self._feed.note_internal_error(error)
            return nothing

    def _pool_for(self, settings: Settings, state: dict[str, object]) -> WorkerPool:
        """Return the last epoch's persistent workers if they fit the settings and the dataset's state, or new ones."""
        feed, pool, self._persistent.pool = self._feed, self._persistent.pool, None
        is_current = pool and (feed.baseline.persistent_workers or pool.state == state)
        if pool and (
            pool.engine.fault or not is_current or without_step_threads(pool.settings) != without_step_threads(settings)
        ):
            pool.engine.stop()
            pool = None
        with as_internal_error():
            pool = pool or WorkerPool(feed, self._loader, settings, state)
            pool.settings = settings
            feed.watch(pool)
        return pool

    def _lead_with(self, pool: WorkerPool) -> None:
        """Tell the timer that the next batches come from this pool."""
        self._feed.timer.set_settings(pool.settings, pool.log, is_cold=pool.is_new and pool.settings.persistent_workers)
        pool.is_new = False

    def _keep_persistent_workers(self, state: dict[str, object]) -> None:
        """Stop tuning if new workers would see a change to the dataset that the script's persistent ones do not."""
        feed, persistent = self._feed, self._persistent
        if not feed.baseline.persistent_workers:
            return
        first = persistent.state = persistent.state or state
        if paths := self._carefully(lambda: paths_read_by(self._loader, changed_paths(first, state)), list[str]()):
            feed.stop_reason = f"{paths[0]} has changed, which new workers would see and the script's own do not"
            feed.wanted = persistent.pool.settings if persistent.pool else feed.fallback

    def _recover(self, error: Exception, settings: Settings) -> bool:
        """Fall back if the settings may have caused the error. Returns whether the batch is to be fetched again."""
        feed = self._feed
        if isinstance(error, InternalError) and not feed.has_internal_error:
            feed.note_internal_error(error)
        elif is_from_signal_handler(error) or isinstance(error, StopIteration) or not settings.num_workers:
            return False
        elif feed.can_start_again(settings) and type(error) not in feed.data_errors:
            why = self._pools[0].engine.fault if isinstance(error, WorkersLost) and self._pools else ""
            failure = failure_from(error, "load")
            feed.fall_back(why or ("a worker died" if failure.kind == "crash" else failure.message))
        elif self._has_retried or not isinstance(error, WorkersLost):
            return False
        self._has_retried = True
        return True

    def _end_pools(self, *, kill: bool = False) -> None:
        while self._pools:
            engine = self._pools.pop().engine
            if kill:
                engine.kill()
            engine.stop()

    def give_way(self, successor: "LiveIterator") -> None:
        """Note that a new epoch begins while the script still holds this iterator."""
        if self._feed.baseline.persistent_workers:  # torch has one iterator for such a loader, and rewinds it
            self.close()
            self._successor = successor

    def end_workers(self) -> None:
        self.close()
        self._persistent.end_workers()

    def close(self) -> None:
        """End the epoch, and its workers unless they are persistent."""
        self._is_over = True
        if self._pools and self._pools[-1].settings.persistent_workers and not self._persistent.pool:
            self._persistent.pool = self._pools.pop()
        self._end_pools()

    def __del__(self) -> None:
        if not self._is_over and self._pid == os.getpid():
            with contextlib.suppress(Exception):  # the interpreter may be shutting down
                self.close()
                if self._persistent.iterator() is None:  # no newer epoch is being timed
                    self._feed.timer.end()


class StreamIterator(LiveIterator):
    """An epoch of an IterableDataset, which keeps its settings to its end.

    After a failure, a repeatable stream is read again from the same seed, up to where it was.
    """

    def __init__(self, feed: LiveFeed, loader: Any) -> None:
        super().__init__(feed, loader)
        self._count = 0
        self._state: dict[str, object] = self._carefully(lambda: fingerprint(loader), {})
        self._keep_persistent_workers(self._state)
        self._start()

    def _start(self) -> None:
        """Start workers with the wanted settings, and skip the batches that the loop has had already."""
        self._wanted = self._feed.wanted
        try:
            self._pools.append(pool := self._pool_for(self._wanted, self._state))
            pool.engine.begin(self._seed, None)
        except Exception as error:
            self._start_again(error)
            return
        self._lead_with(pool)
        for _ in range(self._count):
            next(pool.engine)

    def _start_again(self, error: Exception) -> None:
        """Start anew with the fallback settings, or raise the error if that could lose samples."""
        is_safe = self._feed.can_start_again(self._wanted) or (isinstance(error, InternalError) and not self._count)
        if not (is_safe and self._recover(error, self._wanted)):
            raise error
        self._end_pools(kill=True)
        self._start()

    def _fetch(self) -> Any:
        """Return the stream's next batch. An error is left to `_start_again`."""
        while True:
            try:
                batch = next(self._pools[0].engine)
            except StopIteration:
                self.close()
                raise
            except Exception as error:
                self._start_again(error)
            else:
                self._count += 1
                if self._pools[0].settings.num_workers and not self._feed.baseline.num_workers:
                    self._feed.limit_shared_tensors(batch)
                return batch
