"""An epoch of a map dataset in a live run, whose workers can be replaced at any batch."""

import collections
import dataclasses
import time
from collections.abc import Iterator
from typing import Any

from autotune.config.settings import queued_batches, without_step_threads
from autotune.live_run.feed import LiveFeed
from autotune.live_run.iterators import LiveIterator
from autotune.loading.live_engine import WorkersLost, was_raised_in_worker
from autotune.loading.torch_internals import fetcher_of, index_sampler
from autotune.measure.failures import as_internal_error, is_from_signal_handler
from autotune.safety.changes import ChangeDetector
from autotune.safety.checks.samplers import sampler_generators
from autotune.safety.seeding import (
    BaseSeeds,
    BatchSeeder,
    SeededIndices,
    current_base_seeds,
    derive_seeds,
    generator_state,
    restore_generator,
    state_digest,
)


class EpochIndices:
    """One epoch of a sampler, drawn at the moments at which the script's own loader would draw it.

    An item is what a loader fetches at once, and items are numbered from the epoch's start. The script's own loader
    draws `queue_length` items ahead of the loop. More workers need items sooner than that. So what those early draws do
    to the sampler's `generators` is undone if the loop leaves the epoch before they were due. Nothing is drawn early
    beyond the epoch's `length`, as a sampler may count its epochs at its end.
    """

    def __init__(
        self, items: Iterator[Any], queue_length: int, generators: list[Any], length: int | None = None
    ) -> None:
        self._rest: Iterator[Any] | None = items
        self._queue_length, self._generators, self._length = queue_length, generators, length
        self._drawn: collections.deque[Any] = collections.deque()  # and not delivered
        self._before_early: collections.deque[list[Any]] = collections.deque()  # the generators' states
        self._after_early: list[bytes] = []
        self._error: Exception | None = None
        self.delivered = self._draws = 0
        self._due = 0  # the draws that the script's own loader would have made by now
        self.first_draw_seconds = 0.0
        self._advance_due(queue_length)

    @property
    def is_exhausted(self) -> bool:
        return self._rest is None or self._draws == self._length

    def has(self, number: int) -> bool:
        """Whether the epoch has an item with this number. It is drawn now if it has not been yet."""
        while self._draws <= number and self._rest is not None:
            if self._draws == self._length and self._draws >= self._due:
                break
            self._draw(self._rest)
        return number - self.delivered < len(self._drawn)

    def __getitem__(self, number: int) -> Any:
        return self._drawn[number - self.delivered]

    def _draw(self, rest: Iterator[Any]) -> None:
        """Draw the sampler's next item. If that is ahead of the script's loader, note the generators' states."""
        if is_early := bool(self._generators) and self._draws >= self._due:
            self._before_early.append(list(map(generator_state, self._generators)))
        began = 0.0 if self._draws else time.perf_counter()
        try:
            self._drawn.append(next(rest))
        except Exception as error:  # the script gets it when it is due
            self._rest, self._error = None, None if isinstance(error, StopIteration) else error
        self._draws += 1
        if began:
            self.first_draw_seconds = time.perf_counter() - began
        if is_early:
            self._after_early = list(map(state_digest, self._generators))

    def _advance_due(self, count: int) -> None:
        """Make the draws that the script's own loader has made by its `count`th item, and raise their error."""
        while self._due < count:
            self._due += 1
            if self._before_early:
                self._before_early.popleft()
            self.has(self._due - 1)
        if self._error and self._due >= self._draws:
            error, self._error = self._error, None
            raise error

    def ask(self) -> bool:
        """Note that the loop wants a batch, and return whether there is one."""
        if not self._queue_length:
            self._advance_due(self.delivered + 1)
        return bool(self._drawn)

    def expect_delivery(self) -> None:
        """Draw one more item, as torch does for its workers whenever it hands a batch to the loop."""
        self._advance_due(self.delivered + 1 + self._queue_length)

    def deliver(self) -> Any:
        """Return the item of the batch that the loop now gets."""
        self.delivered += 1
        return self._drawn.popleft()

    def leave(self) -> None:
        """Undo the early draws, as the epoch is left, unless something else has used the generators since."""
        if self._before_early and self._after_early == list(map(state_digest, self._generators)):
            for generator, state in zip(self._generators, self._before_early[0], strict=True):
                restore_generator(generator, state)
        self._before_early.clear()


_FIRST_LOOKS = 3  # batches after a change of settings, before each of which there is a look


@dataclasses.dataclass
class _IndexSource:
    """Gives one pool the epoch's items from `number` on, until it is closed."""

    indices: EpochIndices
    number: int
    base_seeds: BaseSeeds | None
    is_open: bool = True
    has_run_dry: bool = False

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if not (self.is_open and self.indices.has(number := self.number)):
            self.has_run_dry = True
            raise StopIteration
        self.number += 1
        item = self.indices[number]
        return SeededIndices(item, self.base_seeds, number) if self.base_seeds else item


class MapIterator(LiveIterator):
    """New workers start on the next items while the old ones finish theirs, so that a change loses no work."""

    def __init__(self, feed: LiveFeed, loader: Any) -> None:
        self._sources: collections.deque[_IndexSource] = collections.deque()  # one for each pool
        self._indices = EpochIndices(iter(()), 0, [])  # for `close`, in case the next line raises
        super().__init__(feed, loader)
        has_workers, seeds = feed.baseline.num_workers, feed.base_seeds
        if feed.is_seeded and not has_workers:
            seeds = self._carefully(lambda: current_base_seeds(loader.dataset, loader.collate_fn), seeds)
        self._seeds = derive_seeds(seeds, self._seed.value, self._persistent.epochs)
        if not has_workers:
            self._seeds = feed.unrepeated(self._seeds)
        generators: list[Any] = self._carefully(lambda: sampler_generators(loader), [])
        self._indices = EpochIndices(self._items, queued_batches(feed.baseline), generators, feed.length)
        self._detector = ChangeDetector(sampler=index_sampler(loader))
        self._has_started = False
        self._looks: int | None = None  # since the last change of workers. None if they see all that the script's would
        if has_workers:  # the script's own would start now, and not at the first batch
            self._start()

    @property
    def _dataset_state(self) -> dict[str, object]:
        return {path: token for path, token in self._detector.known.items() if not _is_sampler_attribute(path)}

    def _remember(self) -> None:
        self._carefully(lambda: self._detector.remember(self._loader), list[str]())

    def _changes(self) -> list[str]:
        """Return what the script has changed in this epoch. A sampler that has ended may count its epochs freely."""
        paths: list[str] = self._carefully(lambda: self._detector.look(self._loader), [])
        return [path for path in paths if not (self._indices.is_exhausted and _is_sampler_attribute(path))]

    def _start(self) -> None:
        """Start the epoch's first workers, or new ones after an interrupt."""
        if not self._has_started:
            self._has_started, self._feed.first_draw_seconds = True, self._indices.first_draw_seconds
            self._remember()
            self._keep_persistent_workers(self._dataset_state)
        self._add_pool()

    def _add_pool(self) -> None:
        """Start workers with the wanted settings, on the items that no earlier pool has been given."""
        feed, indices = self._feed, self._indices
        settings = self._wanted = feed.wanted
        first = self._sources[-1].number if self._sources else indices.delivered
        try:
            pool = self._pool_for(settings, self._dataset_state)
            source = _IndexSource(indices, first, self._seeds if feed.seeds_batches(settings) else None)
            self._pools.append(pool)
            self._sources.append(source)
            pool.engine.begin(self._seed, source)
            if source.base_seeds and not settings.num_workers:
                with as_internal_error():
                    BatchSeeder(fetcher_of(pool.engine.iterator))
        except Exception as error:
            if not self._recover(error, settings):
                raise
            self._replace_pools()
            return
        if len(self._pools) == 1:
            self._lead_with(pool)
        else:
            feed.timer.set_settings(None)
        has_first_workers = settings.num_workers and not feed.baseline.num_workers
        self._looks = 0 if has_first_workers or queued_batches(settings) > queued_batches(feed.baseline) else None

    def _drop_pools(self, *, kill: bool = False) -> None:
        """End all workers, and forget what they were loading. They are killed if any has failed."""
        self._end_pools(kill=kill or any(pool.engine.fault for pool in self._pools))
        self._sources.clear()

    def _replace_pools(self) -> None:
        """End all workers, and load all that is not delivered yet with the wanted settings."""
        self._drop_pools()
        self._add_pool()

    def _switch(self) -> None:
        """Act on new wanted settings."""
        feed, last = self._feed, self._pools[-1]
        self._wanted = feed.wanted
        if without_step_threads(feed.wanted) == without_step_threads(last.settings):
            last.settings = feed.wanted
            feed.timer.set_settings(feed.wanted if len(self._pools) == 1 else None, last.log)
            return
        paths = self._changes()
        if of_sampler := list(filter(_is_sampler_attribute, paths)):
            self._keep_baseline(of_sampler[0])
        elif paths and feed.baseline.num_workers:
            return  # the script's workers would not see that change before the next epoch, so the switch waits for it
        if not last.settings.num_workers:  # loading without workers may have changed the dataset
            self._remember()
        if without_step_threads(feed.wanted) == without_step_threads(last.settings):
            self._wanted = feed.wanted
            return
        self._sources[-1].is_open = False
        if not feed.may_draw_early or not last.settings.num_workers:
            self._drop_pools()
        self._add_pool()

    def _keep_baseline(self, path: str) -> None:
        self._feed.fall_back(f"{path} changes during an epoch, which other workers would see too late", for_good=True)

    def _look(self) -> None:
        """Fall back after a change that the script's own loader would have seen at once."""
        self._looks = (self._looks or 0) + 1
        if paths := [
            path for path in self._changes() if not self._feed.baseline.num_workers or _is_sampler_attribute(path)
        ]:
            self._keep_baseline(paths[0])
            self._replace_pools()

    def _fetch(self) -> Any:
        """Return the epoch's next batch, after starting or switching workers if the tuner wants others."""
        feed, indices = self._feed, self._indices
        if not indices.ask():
            self.close()
            raise StopIteration
        if self._sources and self._sources[-1].has_run_dry and self._sources[-1].number == indices.delivered:
            self._drop_pools()  # the sampler has more items than its length said
        if not self._pools:
            self._start()
        elif feed.wanted is not self._wanted:
            self._switch()
        elif self._looks is not None and (self._looks < _FIRST_LOOKS or self._detector.is_due):
            self._look()
        indices.expect_delivery()
        batch = self._load()
        feed.recent.append(indices.deliver())
        if self._pools[0].settings.num_workers and not feed.baseline.num_workers:
            feed.limit_shared_tensors(batch)
        self._has_retried = False
        return batch

    def _load(self) -> Any:
        """Return the next batch from the oldest pool that still has one. After a failure, new workers load it again."""
        while True:
            while not self._sources[0].is_open and self._sources[0].number == self._indices.delivered:
                self._sources.popleft()
                self._pools.popleft().engine.stop()
                if len(self._pools) == 1:
                    self._lead_with(self._pools[0])
            pool = self._pools[0]
            try:
                return next(pool.engine)
            except Exception as error:
                if self._recover(error, pool.settings):
                    self._replace_pools()
                    continue
                if is_from_signal_handler(error) or (pool.settings.num_workers and not was_raised_in_worker(error)):
                    self._drop_pools(kill=True)  # the batch may be half read. If the loop goes on, it is loaded again
                else:
                    self._blame_the_data(error)
                    self._indices.deliver()  # as in torch, the loop may go on with the next batch
                raise
            except BaseException:
                self._drop_pools(kill=True)
                raise

    def _blame_the_data(self, error: Exception) -> None:
        """Go back to the settings that were given up, if the script's own have now raised the error too."""
        feed = self._feed
        if self._has_retried and feed.failures and not isinstance(error, WorkersLost) and not feed.stop_reason:
            feed.data_errors.add(type(error))
            feed.wanted = feed.failures.pop()[0]
        self._has_retried = False

    def give_way(self, successor: LiveIterator) -> None:
        self._indices.leave()
        super().give_way(successor)

    def close(self) -> None:
        """End the epoch, and undo its early draws from the generators. Persistent workers stay."""
        self._indices.leave()
        super().close()
        self._sources.clear()


def _is_sampler_attribute(path: str) -> bool:
    """Whether a chain of attributes from `ChangeDetector`, such as `sampler.epoch`, starts at the sampler."""
    return path.startswith("sampler")
