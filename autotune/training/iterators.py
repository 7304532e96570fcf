"""What the iterators of a feed have in common. They give the script's own batches, whichever workers load them."""

import collections
import contextlib
import os
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from autotune.config.settings import Settings, of_workers
from autotune.loading.attribute_watch import AttributeWatch
from autotune.loading.fingerprints import loading_parts, uncompared
from autotune.loading.isolation import isolating_forks, pause_alarm
from autotune.loading.live_engine import BaseSeed, IteratorStandIn, WorkersLost, begin_epoch, was_raised_in_worker
from autotune.loading.signal_handlers import is_from_signal_handler
from autotune.loading.torch_internals import index_sampler
from autotune.measure.batch_timer import PAUSE_FACTOR
from autotune.measure.failures import InternalError, as_internal_error, failure_from
from autotune.safety.changes import against_persistence, changed_in_epoch
from autotune.safety.checks.repeats import Refusal
from autotune.safety.effects import BrokenRule
from autotune.safety.observer import FirstBatchWatch
from autotune.safety.policy import PERSISTENCE
from autotune.safety.sharing import is_read_by_loading
from autotune.training.feed import LiveFeed, PersistentState, WorkerPool

_Result = TypeVar("_Result")
_FREE_PASSES = 8  # at whose start a fingerprint is taken whatever it costs. Later ones have a share of the run's time


class LiveIterator(IteratorStandIn):
    """What `iter(loader)` returns for a loader whose workers can be replaced. A subclass fetches the batches."""

    def __init__(self, feed: LiveFeed, loader: Any) -> None:
        self._is_over, self._pid = True, os.getpid()  # for `__del__`, in case the rest raises
        self._feed, self._loader, self._persistent = feed, loader, PersistentState.of(loader)
        self._successor: LiveIterator | None = None
        persistent = self._persistent
        earlier = persistent.iterator()
        self._is_second = earlier is not None and not earlier._is_over  # the script is in the middle of another pass
        if earlier is not None:
            earlier.give_way(self)
        persistent.iterator = weakref.ref(self)
        self._items, self._seed = begin_epoch(loader, bool(feed.baseline.num_workers), persistent.seed)
        if feed.baseline.persistent_workers:
            persistent.seed = self._seed
            persistent.epochs += 1
        self._pools: collections.deque[WorkerPool] = collections.deque()  # the first gives the next batch
        self._wanted: Settings | None = None  # the feed's wish that was last acted on
        self._has_retried = self._is_over = False
        self._batch: Any = None  # only while it is being handed to the loop
        self._first_watch: FirstBatchWatch | None = None  # of the script's own loading in this process
        self._script_watch: AttributeWatch | None = None  # of what the script changes, while it would have no workers

    def __iter__(self) -> Iterator[Any]:
        return self

    def __len__(self) -> int:
        return len(index_sampler(self._loader))

    def __next__(self) -> Any:
        if self._successor is not None:
            return next(self._successor)
        if self._is_over:
            raise StopIteration
        return self._next_data()

    def _next_data(self) -> Any:
        """Fetch and time a batch. Until the loop has it, the feed can gather evidence from it."""
        feed = self._feed
        try:
            batch = feed.timer.take(self._fetch_and_hold)
            if feed.on_batch:
                feed.on_batch()
            return batch
        finally:
            feed.reader = self._batch = None

    def _fetch_and_hold(self) -> Any:
        self._batch = self._fetch()
        self._feed.reader = self
        self._feed.batches += 1
        return self._batch

    def _fetch(self) -> Any:
        raise NotImplementedError

    def gather(self, settings: Settings) -> None:
        """Use the batch at hand to gather the evidence for workers with these settings, if now is a time for that."""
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

    def _first_pool(self, settings: Settings) -> WorkerPool:
        """Return an epoch's first workers: the last epoch's persistent ones if they may go on, or else new ones."""
        feed, pool, self._persistent.pool = self._feed, self._persistent.pool, None
        if pool and not pool.engine.fault:
            # The script's own persistent workers would go on, and miss any change to the dataset.
            if feed.baseline.persistent_workers:
                return pool
            if of_workers(pool.settings) == of_workers(settings) and self._has_current_dataset(pool):
                pool.settings = settings
                return pool
        if pool:
            pool.engine.stop()
        pool = self._new_pool(settings)
        # Later workers must get the dataset that these have. A script that starts very many passes is spared the time.
        total = feed.timer.total
        is_affordable = total.starts < _FREE_PASSES or feed.fingerprint_seconds < total.seconds / PAUSE_FACTOR
        if settings.num_workers and (not pool.is_own or (is_affordable and not feed.stop_reason)):
            began = time.perf_counter()
            self._remember(pool)
            feed.fingerprint_seconds += time.perf_counter() - began
        return pool

    def _has_current_dataset(self, pool: WorkerPool) -> bool:
        """Whether persistent workers are known to have the dataset and the files that new ones would get."""
        if paths := self._remember(pool):
            self._feed.changed_between_epochs = paths[0]
        return not paths and not uncompared(pool.detector.known)

    def _remember(self, pool: WorkerPool) -> list[str]:
        """Note how the dataset is now, and return what has changed since the pool last did."""
        paths = self._carefully(lambda: pool.detector.remember(self._loader), ["dataset"])
        constraints = self._feed.evidence.constraints
        if (path := uncompared(pool.detector.known)) and not any(each.against == PERSISTENCE for each in constraints):
            constraints.append(against_persistence(path))
        return paths

    def _new_pool(self, settings: Settings) -> WorkerPool:
        with as_internal_error():
            pool = WorkerPool(self._feed, self._loader, settings)
            self._feed.watch(pool)
        return pool

    def _may_replace(self, pool: WorkerPool) -> bool:
        """Whether new workers would get the same dataset as the script's own have."""
        feed = self._feed
        if not feed.baseline.num_workers:
            return True
        if not pool.detector.known:
            feed.fingerprint_seconds = 0.0  # so that the next epoch has one
            return False
        paths = self._carefully(lambda: pool.detector.look(self._loader), ["dataset"])
        if paths and feed.baseline.persistent_workers and not feed.fixed_because:
            feed.fixed_because = f"{paths[0]} has changed, which new workers would see and the script's own do not."
            feed.wanted = self._wanted = pool.settings
        return not paths

    def _begin(self, pool: WorkerPool, seed: BaseSeed, indices: Iterator[Any] | None) -> None:
        """Begin an epoch on a pool. Workers that the script would not have started now are kept apart from it."""
        feed = self._feed
        if not pool.is_own and feed.changed_at is None:
            feed.changed_at = feed.batches
        if pool.is_own and not pool.settings.num_workers and feed.needs_first_batch and not self._first_watch:
            self._first_watch = self._carefully(lambda: FirstBatchWatch(loading_parts(self._loader)), None)
        with contextlib.ExitStack() as stack:
            if pool.settings.num_workers and pool.is_new and feed.changed_at is not None:
                stack.enter_context(pause_alarm())
                stack.enter_context(isolating_forks())
                stack.enter_context(feed.evidence.without_handles())
            elif self._first_watch and feed.is_stream:
                stack.enter_context(self._first_watch.loading())
            pool.engine.begin(seed, indices)
        feed.timer.profile_in_process(pool.engine.iterator)

    def _next_of(self, pool: WorkerPool) -> Any:
        """Return a pool's next batch. The first that the script's own loading gives is watched."""
        if not self._first_watch:
            return next(pool.engine)
        with self._first_watch.loading():
            return next(pool.engine)

    def _take_first_batch(self, pool: WorkerPool) -> FirstBatchWatch | None:
        """Give the evidence what was seen of the script's own loading. Returns the watch, if it was in this process."""
        feed, watch, self._first_watch = self._feed, self._first_watch, None
        found = watch.found if watch else None
        if pool.observed:
            found = pool.observed.first_batch()
        if found and feed.needs_first_batch:
            if watch:
                feed.evidence.grown, feed.evidence.handles = watch.grown, watch.handles
            with feed.evidence.checking():
                feed.evidence.take_first_batch(self._loader, found)
        return watch

    def _watch_script(self, pool: WorkerPool) -> None:
        """Begin or end the watch for changes that the script's own loading, without workers, would see at once."""
        feed, self._script_watch = self._feed, None
        if pool.settings.num_workers and not feed.baseline.num_workers:
            parts, first = loading_parts(self._loader), feed.evidence.first_batch
            written = {path.rpartition(".")[2] for path in (first.shared_writes if first else ())}

            def watch() -> AttributeWatch:
                is_read = is_read_by_loading(parts)
                return AttributeWatch(
                    parts, lambda holder, name, value: name not in written and is_read(holder, name, value)
                )

            self._script_watch = self._carefully(watch, None)

    def _script_has_changed(self, pool: WorkerPool) -> bool:
        """Look whether the script has changed what loading reads. If so, go back to its own settings for good."""
        if not (watch := self._script_watch):
            return False
        paths, is_late = self._carefully(lambda: list(watch.changes()), ["dataset"]), False
        if not paths and pool.detector.is_due:
            with self._feed.evidence.checking():
                paths, is_late = pool.detector.look(self._loader), True
        if paths:
            doubt = " Some batches of this epoch may have missed the change." if is_late else ""
            self._feed.refuse(Refusal(changed_in_epoch(paths[0]) + doubt))
        return bool(paths)

    def _lead_with(self, pool: WorkerPool) -> None:
        """Tell the timer that the next batches come from this pool."""
        self._feed.timer.set_settings(pool.settings, pool.log, is_cold=pool.is_new and pool.settings.persistent_workers)
        pool.is_new = False

    def _recover(self, error: Exception, pool: WorkerPool | None) -> bool:
        """Fall back if our workers may have caused the error. Returns whether the batch is to be fetched again."""
        feed, evidence = self._feed, self._feed.evidence
        if isinstance(error, InternalError) and not feed.has_internal_error:
            feed.note_internal_error(error)
        elif (
            is_from_signal_handler(error)
            or isinstance(error, StopIteration)
            or not (pool and pool.settings.num_workers)
        ):
            return False
        elif isinstance(error, BrokenRule) and not pool.is_own:
            feed.refuse(Refusal.of_rule(error))
        elif was_raised_in_worker(error) and not (pool.is_own or self._may_replace(pool)):
            return False  # the script's own workers would have raised it, and new ones would see a later dataset
        elif not pool.is_own and type(error) not in feed.data_errors:
            failure = failure_from(error, "load")
            why = pool.engine.fault if isinstance(error, WorkersLost) else ""
            feed.fall_back(why or ("a worker died" if failure.kind == "crash" else failure.message))
        elif self._has_retried or not (isinstance(error, WorkersLost) and evidence.is_gathered):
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
