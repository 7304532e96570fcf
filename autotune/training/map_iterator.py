"""An epoch of a map dataset, whose workers can be replaced at any batch."""

import collections
import threading
from typing import Any

from autotune.config.settings import Settings, of_workers, queued_batches
from autotune.loading.attribute_watch import AttributeWatch
from autotune.loading.batches import length_of
from autotune.loading.generators import restore_generator
from autotune.loading.live_engine import WorkersLost, was_raised_in_worker
from autotune.loading.signal_handlers import is_from_signal_handler
from autotune.loading.torch_internals import fetcher_of, index_sampler
from autotune.measure.failures import as_internal_error
from autotune.measure.timeline import PEEK_BATCHES
from autotune.safety.changes import changed_in_epoch
from autotune.safety.checks.repeats import Refusal
from autotune.safety.checks.samplers import watch_sampler
from autotune.safety.observer import FirstBatchWatch
from autotune.safety.seeding import BatchSeeder, EpochSeeds, SeededIndices, chosen_seed, derive_seeds
from autotune.training.feed import LiveFeed, WorkerPool
from autotune.training.indices import EpochIndices, IndexSource
from autotune.training.iterators import LiveIterator

_ON_A_THREAD = "A thread reads it and draws the loop's random numbers. Give the script a worker of its own."
_WATCHED_BATCHES = 64  # at a run's start, in which the sampler is watched although nothing depends on it yet


class MapIterator(LiveIterator):
    """New workers start on the next items while the old ones finish theirs, so that a change loses no work."""

    def __init__(self, feed: LiveFeed, loader: Any) -> None:
        self._sources: collections.deque[IndexSource] = collections.deque()  # one for each pool
        was_peek = 0 < feed.timer.epoch_batches <= PEEK_BATCHES < (feed.length or PEEK_BATCHES + 1)
        feed.peeks = feed.peeks + 1 if was_peek else 0
        super().__init__(feed, loader)
        # A look at a few batches is not worth starting more workers for.
        starts_more = feed.wanted.num_workers > feed.baseline.num_workers and not self._persistent.pool
        self._may_be_peek = starts_more and (feed.peeks > 1 or self._is_second)
        self._indices = EpochIndices(self._items, queued_batches(feed.baseline))
        self._seeds: EpochSeeds | None = None
        self._item: Any = None  # of the latest batch
        self._sampler_watch: AttributeWatch | None = None
        self._last_pool: WorkerPool | None = None  # also after it has ended
        if feed.baseline.num_workers:  # the script's own would start now, and not at the first batch
            self._start()

    def _new_seeds(self, difference: list[bytes]) -> EpochSeeds:
        epoch = self._seed.value, chosen_seed(), self._persistent.epochs, difference
        return EpochSeeds(derive_seeds(self._feed.evidence.base_seeds, *epoch))

    def _epoch_seeds(self) -> EpochSeeds:
        """Return what seeds this epoch's batches. A script that goes back to an earlier state gets the same again."""
        self._seeds = self._seeds or self._new_seeds(self._feed.repeated_seeds.tell_apart(self._seed.value))
        return self._seeds

    def _start(self) -> None:
        """Start the epoch's first workers, or new ones after an interrupt."""
        feed = self._feed
        if not self._last_pool and not (feed.stop_reason or feed.has_failed or feed.evidence.is_vouched_for):
            sampler, dataset = index_sampler(self._loader), self._loader.dataset
            self._sampler_watch = self._carefully(lambda: watch_sampler(sampler, dataset), None)
        feed.auditor.spawn_seconds = feed.spawn_seconds()
        feed.first_draw_seconds = self._indices.first_draw_seconds
        self._add_pool(feed.own_settings() if self._may_be_peek else feed.wanted)

    def _add_pool(self, settings: Settings) -> None:
        """Start workers on the items that no earlier pool has been given."""
        feed, indices, pool, last = self._feed, self._indices, None, self._last_pool
        first = self._sources[-1].number if self._sources else indices.delivered
        indices.early_items = (
            0 if feed.stop_reason and feed.is_own(settings) else feed.evidence.early_items(feed.length)
        )
        try:
            pool = self._last_pool = self._new_pool(settings) if last else self._first_pool(settings)
            if last and feed.baseline.num_workers:
                pool.detector = last.detector
            elif last and settings.num_workers:
                self._remember(pool)
            self._pools.append(pool)
            self._sources.append(IndexSource(indices, first, self._epoch_seeds() if pool.is_seeded else None))
            self._begin(pool, self._seed.later(first), self._sources[-1])
            if pool.is_seeded and not settings.num_workers:
                with as_internal_error():
                    BatchSeeder(fetcher_of(pool.engine.iterator))
        except Exception as error:
            if not self._recover(error, pool):
                raise
            self._replace_pools()
            return
        self._wanted = feed.wanted if pool.settings == feed.wanted else None
        if len(self._pools) == 1:
            self._lead_with(pool)
        else:
            feed.timer.set_settings(None)
        self._watch_script(pool)

    def _drop_pools(self, *, kill: bool = False) -> None:
        """End all workers, and forget what they were loading. They are killed if any has failed."""
        self._end_pools(kill=kill or any(pool.engine.fault for pool in self._pools))
        self._sources.clear()

    def _replace_pools(self) -> None:
        """End all workers, and load all that is not delivered yet with the wanted settings."""
        self._drop_pools()
        self._add_pool(self._feed.wanted)

    def _switch(self) -> None:
        """Act on new wanted settings."""
        feed, last = self._feed, self._pools[-1]
        if self._may_be_peek and self._indices.delivered < PEEK_BATCHES:
            return
        wanted = self._wanted = feed.wanted
        if of_workers(wanted) == of_workers(last.settings):
            last.settings = wanted
            feed.timer.set_settings(wanted if len(self._pools) == 1 else None, last.log)
        elif self._has_work_for(wanted) and self._may_replace(last):  # or else the switch waits for the next epoch
            self._sources[-1].is_open = False
            if not last.settings.num_workers:
                self._drop_pools()
            self._add_pool(wanted)

    @property
    def _keeps_first_files(self) -> bool:
        """Whether the script's own workers would keep, for all epochs, the files that they read for a first batch."""
        return self._feed.baseline.persistent_workers and bool(self._feed.evidence.files)

    def _has_work_for(self, settings: Settings) -> bool:
        """Whether each new worker that must read such files in this epoch would get a batch to do that for."""
        self._indices.early_items = self._feed.evidence.early_items(self._feed.length)
        return not self._keeps_first_files or self._indices.has(self._sources[-1].number + settings.num_workers - 1)

    def _sampler_has_changed(self) -> bool:
        """Look whether the sampler has changed in this epoch, which rules a longer queue out.

        Returns whether the loader had one, and so goes back to the script's own settings.
        """
        feed, indices, watch = self._feed, self._indices, self._sampler_watch
        if not watch:
            return False
        has_longer_queue = queued_batches(feed.wanted) > queued_batches(feed.baseline) or indices.is_ahead
        if not (has_longer_queue or feed.batches < _WATCHED_BATCHES) or indices.is_near(feed.length):
            return False
        if not (paths := self._carefully(lambda: list(watch.changes()), list[str]())):
            return False
        self._sampler_watch, reason = None, changed_in_epoch(paths[0])
        if has_longer_queue:
            doubt = " The next few batches were drawn before the change." if indices.is_ahead else ""
            feed.refuse(Refusal(reason + doubt))
            indices.early_items = 0
        else:
            feed.evidence.sampler_change = reason
        return has_longer_queue and not self._pools[-1].is_own

    def _fetch(self) -> Any:
        """Return the epoch's next batch, after starting or switching workers if others are wanted."""
        feed, indices = self._feed, self._indices
        if not indices.ask():
            if self._pools:
                self._finish_audit(self._pools[0], waits=True)
            if feed.failures and feed.on_batch:  # there may be no later batch to tell of it at
                feed.on_batch()
            self.close()
            raise StopIteration
        if not self._pools:
            self._start()
        elif self._script_has_changed(self._pools[-1]) or self._sampler_has_changed():
            self._replace_pools()
        elif feed.wanted is not self._wanted:
            self._switch()
        indices.expect_delivery()
        batch = self._load()
        if self._first_watch or feed.needs_first_batch:
            with feed.timer.outside_epoch_start():
                batch = self._settle_seeding(batch, self._take_first_batch(self._pools[0]))
        self._item, self._has_retried, pool = indices.deliver(), False, self._pools[0]
        if pool.settings.num_workers and not feed.baseline.num_workers:
            size = length_of(getattr(self._item, "item", None)) or 0
            feed.limit_shared_tensors(batch, is_short=size < (feed.baseline.batch_size or 0))
        if pool.is_seeded:
            self._audit(batch, pool)
        return feed.pinning.deliver(batch, pool.settings) if pool.settings.pin_memory else batch

    def _settle_seeding(self, batch: Any, watch: FirstBatchWatch | None) -> Any:
        """Decide whether a loader that draws random numbers is seeded by the batch. Returns the batch to deliver.

        That is settled before the loop gets any, so that its augmentations do not depend on when settings change.
        """
        feed, evidence, indices = self._feed, self._feed.evidence, self._indices
        if not evidence.needs_seeding or evidence.is_gathered or not feed.can_start_workers():
            return batch
        if not feed.baseline.num_workers:  # it can get none if its sampler cannot be drawn from early
            evidence.check_sampler(self._loader, feed.hang_timeout())
            if evidence.sampler and evidence.sampler.constraint:
                evidence.refuse(Refusal.of(evidence.sampler.constraint))
            if evidence.refusal:
                return batch
        seeded = self._new_seeds([]).of(indices[indices.delivered])
        reloaded = evidence.reload(self._loader, seeded, feed.hang_timeout())
        if reloaded and not reloaded.drawn:  # it was another thread that drew
            evidence.confirm(self._loader, batch, reloaded)
            return batch
        if not feed.baseline.num_workers and threading.current_thread() is not threading.main_thread():
            evidence.refuse(Refusal(_ON_A_THREAD, can_be_vouched_for=True))
            reloaded = None
        if evidence.refusal:
            return batch
        feed.repeated_seeds.drawn = [generator for generator, _ in watch.drawn] if watch else []
        if reloaded:  # or else the user has vouched for it, and only added workers are seeded
            for generator, state in watch.drawn if watch else ():
                restore_generator(generator, state)
            feed.is_seeded, feed.changed_at = True, feed.batches
            self._drop_pools(kill=True)
            self._add_pool(feed.own_settings())
            batch = self._load()
            if indices[indices.delivered].seeds != seeded.seeds:  # as the check has found out how this rank is seeded
                feed.auditor.hurry()
                reloaded = None
        evidence.confirm(self._loader, batch, reloaded)
        feed.is_seeded &= evidence.is_gathered
        return batch

    def gather(self, settings: Settings) -> None:
        """Have fresh workers load the batch at hand, and compare."""
        feed, evidence = self._feed, self._feed.evidence
        if evidence.first_batch and evidence.budget.allows(2 * evidence.first_batch.seconds):
            seeded = self._item if type(self._item) is SeededIndices else self._epoch_seeds().of(self._item)
            evidence.confirm(self._loader, self._batch, evidence.reload(self._loader, seeded, feed.hang_timeout()))

    def _finish_audit(self, pool: WorkerPool, *, waits: bool = False) -> None:
        """Take an audit's result. After a mismatch, go back to the script's own settings for good."""
        feed = self._feed
        if feed.evidence.refusal:
            return
        feed.auditor.poll(self._loader, pool.settings.num_workers, waits=waits)
        if refusal := feed.evidence.refusal:
            feed.is_seeded, last = False, feed.batches + (not waits)
            feed.fall_back(f"{refusal} Its batches {(feed.changed_at or 0) + 1} to {last} may be affected.")
            self._drop_pools()

    def _audit(self, batch: Any, pool: WorkerPool) -> None:
        """Finish the audit that is under way, or begin one of this batch if it is time."""
        feed, auditor = self._feed, self._feed.auditor
        self._finish_audit(pool)
        if feed.evidence.refusal:
            return
        has_added_persistence = pool.settings.persistent_workers and not feed.baseline.persistent_workers
        if auditor.is_due(is_urgent=has_added_persistence and self._indices.delivered == 1):
            with feed.evidence.checking():
                # A fresh worker must get the dataset that this batch was loaded from.
                is_current = not pool.settings.num_workers or (
                    pool.detector.known and not pool.detector.look(self._loader)
                )
            if is_current:
                auditor.begin(self._loader, self._item, batch, feed.hang_timeout())
            else:
                auditor.postpone()

    def _load(self) -> Any:
        """Return the next batch from the oldest pool that still has one. After a failure, new workers load it again."""
        while True:
            while not self._sources[0].is_open and self._sources[0].number == self._indices.delivered:
                self._sources.popleft()
                self._pools.popleft().engine.stop()
                if len(self._pools) == 1:
                    self._lead_with(self._pools[0])
            source, engine = self._sources[-1], self._pools[-1].engine
            while source.has_run_dry and source.is_open and self._indices.has(source.number) and engine.has_room():
                engine.ask_for_more()
            pool = self._pools[0]
            try:
                return self._next_of(pool)
            except Exception as error:
                if self._recover(error, pool):
                    self._replace_pools()
                    continue
                if is_from_signal_handler(error) or (pool.settings.num_workers and not was_raised_in_worker(error)):
                    self._give_up_batch(pool)
                else:
                    self._blame_the_data(error)
                    self._indices.deliver()  # as in torch, the loop may go on with the next batch
                raise
            except BaseException:
                self._give_up_batch(pool)
                raise

    def _give_up_batch(self, pool: WorkerPool) -> None:
        """Leave things as torch would after an interrupt. If the loop goes on, it gets the batch that it would."""
        if not pool.is_own or len(self._pools) > 1:
            self._drop_pools(kill=True)  # the batch may be half read, so it is loaded again
        elif not pool.settings.num_workers and self._sources[0].number > self._indices.delivered:
            self._indices.deliver()

    def _blame_the_data(self, error: Exception) -> None:
        """Go back to the settings that were given up, if the script's own have now raised the error too.

        Without workers of its own, the script is to get each such error from its own loading, with all its attributes.
        """
        feed = self._feed
        if self._has_retried and feed.failures and not isinstance(error, WorkersLost) and not feed.stop_reason:
            if feed.baseline.num_workers:
                feed.data_errors.add(type(error))
            feed.wanted = feed.failures.pop()[0]
        self._has_retried = False

    def close(self) -> None:
        """End the epoch. Persistent workers stay."""
        if self._keeps_first_files and len(self._pools) > 1 and (log := self._pools[-1].log):
            log.wait_for_first_batches(self._feed.hang_timeout())
        if not self._is_second:
            self._feed.auditor.close()
        super().close()
        self._sources.clear()
