"""An epoch of an IterableDataset, whose workers take over from others by reading up to where those are."""

from typing import Any

from autotune.config.settings import Settings, of_workers
from autotune.loading.isolation import pause_alarm
from autotune.measure.failures import InternalError
from autotune.safety.checks.repeats import Refusal
from autotune.safety.comparison import BatchSummary
from autotune.safety.effects import BrokenRule
from autotune.training.feed import LiveFeed, WorkerPool
from autotune.training.iterators import LiveIterator

_MAX_CATCH_UP_SECONDS = 3.0  # later in an epoch, a change waits for the next


class StreamIterator(LiveIterator):
    """The last of its pools gives the batches. The others wait where they were, in case it fails or loses its trial."""

    def __init__(self, feed: LiveFeed, loader: Any) -> None:
        super().__init__(feed, loader)
        self._count = 0
        self._positions: dict[WorkerPool, int] = {}  # the batches that each has given
        self._read_with(feed.wanted)

    def _started(self, settings: Settings) -> WorkerPool:
        """Return the pool with these workers, and start it at the stream's beginning if there is none."""
        if pool := self._find(settings):
            return pool
        pool = self._new_pool(settings) if self._pools else self._first_pool(settings)
        if self._pools and self._feed.baseline.num_workers:
            pool.detector = self._pools[-1].detector
        elif self._pools and settings.num_workers:
            self._remember(pool)
        self._pools.appendleft(pool)
        self._positions[pool] = 0
        self._begin(pool, self._seed, None)
        if not (pool.is_own or self._script_watch):  # from now on, as it reads ahead also while it waits
            self._watch_script(pool)
        return pool

    def _find(self, settings: Settings) -> WorkerPool | None:
        return next((pool for pool in self._pools if of_workers(pool.settings) == of_workers(settings)), None)

    def _catch_up(self, pool: WorkerPool) -> Any:
        """Have a pool read the batches that the loop has had already. Returns the last of them."""
        batch = None
        with pause_alarm():
            while self._positions[pool] < self._count:
                batch = next(pool.engine)
                self._positions[pool] += 1
        return batch

    def _can_catch_up(self, settings: Settings) -> bool:
        """Whether workers with these settings can take over soon enough, and with the same dataset."""
        pool = self._find(settings)
        seconds = (self._count - (self._positions[pool] if pool else 0)) * self._feed.timer.total.period
        is_quick = seconds < _MAX_CATCH_UP_SECONDS and self._feed.evidence.budget.allows(seconds)
        return is_quick and (pool is not None or self._may_replace(self._pools[-1]))

    def _drop(self, pool: WorkerPool | None) -> None:
        if pool:
            self._pools.remove(pool)
            pool.engine.kill()
            pool.engine.stop()

    def gather(self, settings: Settings) -> None:
        """Read the stream again in workers with these settings, up to the batch at hand, and compare the two."""
        evidence = self._feed.evidence
        if not (evidence.first_batch and self._can_catch_up(settings)):
            return
        with evidence.checking():
            try:
                again = self._catch_up(self._started(settings))
            except BrokenRule as error:
                raise Refusal.of_rule(error, can_be_vouched_for=False) from None
            except StopIteration:
                again = None
            if parts := BatchSummary(self._batch).differences(BatchSummary(again)):
                raise Refusal(f"Its stream gives another batch when it is read again ({parts}).")
        evidence.is_gathered = not evidence.refusal
        if evidence.refusal:
            self._drop(self._find(settings))

    def _read_with(self, settings: Settings) -> None:
        """Let the workers with these settings give the next batches."""
        self._wanted = settings
        try:
            self._catch_up(pool := self._started(settings))
        except Exception as error:
            self._start_again(error, self._find(settings))
            return
        if of_workers(pool.settings) == of_workers(settings):
            pool.settings = settings
        self._pools.remove(pool)
        self._pools.append(pool)
        self._lead_with(pool)

    def _start_again(self, error: Exception, pool: WorkerPool | None) -> None:
        """Go on with the script's own settings, or raise the error if it is theirs."""
        is_ours = (pool and not pool.is_own) or (isinstance(error, InternalError) and not self._count)
        if not (is_ours and self._recover(error, pool)):
            raise error
        self._drop(pool)
        self._read_with(self._feed.wanted)

    def _fetch(self) -> Any:
        """Return the stream's next batch, after switching workers if others are wanted."""
        feed, added = self._feed, [pool for pool in self._pools if not pool.is_own]
        if added and self._script_has_changed(added[-1]):
            for pool in added:
                self._drop(pool)
            self._read_with(feed.wanted)
        elif feed.wanted is not self._wanted:
            self._wanted = feed.wanted
            if self._can_catch_up(feed.wanted):
                self._read_with(feed.wanted)
        while True:
            pool = self._pools[-1]
            try:
                batch = self._next_of(pool)
            except StopIteration:
                self.close()
                raise
            except Exception as error:
                self._start_again(error, pool)
                continue
            self._count = self._positions[pool] = self._count + 1
            if self._first_watch or feed.needs_first_batch:
                self._take_first_batch(pool)
            if pool.settings.num_workers and not feed.baseline.num_workers:
                feed.limit_shared_tensors(batch)
            return feed.pinning.deliver(batch, pool.settings)
