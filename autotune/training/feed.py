"""The feed of a real training run: the workers of one loader, their settings, and what lasts between epochs.

A search has another feed, in `measure/feed.py`. This one never replays batches, draws from the sampler exactly when
the script's own loader would, and lets old workers finish beside new ones.
"""

import dataclasses
import inspect
import math
import os
import sys
import weakref
from collections.abc import Callable, Collection
from typing import Any, Protocol

from torch.utils.data import IterableDataset

from autotune.config.knobs import BOOSTS, Boosts
from autotune.config.settings import (
    Settings,
    of_workers,
    queued_batches,
    restarts_workers,
    with_exact_boosts,
    with_knobs,
)
from autotune.loading.batches import SharedTensorLimiter
from autotune.loading.boosts import BoostedInit, BoostSwitch
from autotune.loading.engines import spawns_workers
from autotune.loading.live_engine import BaseSeed, IteratorStandIn, LiveEngine, store_iterator, stored_iterator
from autotune.loading.pinning import PinningGuard
from autotune.measure.batch_timer import BatchTimer
from autotune.measure.failures import warn_of_internal_error
from autotune.measure.worker_timer import LoadLog
from autotune.safety.audit import Auditor
from autotune.safety.changes import ChangeDetector
from autotune.safety.checks.repeats import Refusal
from autotune.safety.checks.samplers import epoch_length
from autotune.safety.observer import ObservedInit
from autotune.safety.rules import GuardedInit
from autotune.safety.run_evidence import CheckBudget, RunEvidence
from autotune.safety.seeding import RepeatedSeeds, seed_each_batch
from autotune.training.watchdog import watchdog

# A wait is a hang if it is this many times the longest load so far, and at least so many seconds.
_HANG_FACTOR, _MIN_HANG_SECONDS = 10, 10.0
_IMPORT_SECONDS = 60.0  # the least for workers that are not forked, as they import the script first
_USUAL_SPAWN = 3.0  # seconds, which is about what importing torch takes
MAX_FAILURES = 3  # of other settings, after which the script's own stay
_PILE = 2  # earlier loaders whose persistent workers still run. One may only be waiting to be collected
_PILES_UP = (
    "The script builds it anew each time, and keeps the earlier ones alive with their persistent workers, so that "
    "processes pile up. Build it once, or without persistent_workers."
)


class WorkerPool:
    """An engine with the log of its workers. It `is_own` if they are the workers that the script asked for."""

    def __init__(self, feed: "LiveFeed", loader: Any, settings: Settings) -> None:
        self.engine, self.settings = LiveEngine(loader, dataclasses.replace(settings, boosts=())), settings
        self.is_own, self.is_new = feed.is_own(settings), True
        can_seed = not (feed.is_stream or feed.has_internal_error or "indexing" in dict(settings.boosts))
        self.is_seeded = can_seed and (feed.is_seeded or not self.is_own)  # rows of tensors draw no random numbers
        self.detector = ChangeDetector(feed.evidence.files)  # it remembers the dataset that the workers have
        self.log: LoadLog | None = None
        self.observed: ObservedInit | None = None
        self.engine.around_start = feed.pinning.starting
        if not feed.has_internal_error:
            init = self._worker_init(feed) if settings.num_workers else None
            self.engine.loader.worker_init_fn = feed.with_boosts(init, settings)

    def _worker_init(self, feed: "LiveFeed") -> Callable[[int], None]:
        """Wrap the loader's `worker_init_fn` in what seeds, watches and times the workers."""
        loader, evidence = self.engine.loader, feed.evidence
        init = dataclasses.replace(loader.worker_init_fn, reseed=seed_each_batch if self.is_seeded else None)
        watched: Callable[[int], None] = init
        if not self.is_own:
            # An epoch of a stream goes on from what the last one left, in the process that read it.
            starts_afresh = restarts_workers(feed.baseline) and restarts_workers(self.settings)
            rules = dataclasses.replace(evidence.rules, keeps_nothing=feed.is_stream and not starts_afresh)
            may_load_twice = self.is_seeded and evidence.may_read_again and not evidence.is_vouched_for
            state_check = evidence.state_check if may_load_twice and not restarts_workers(feed.baseline) else None
            watched = GuardedInit(init, loader.collate_fn, rules, state_check)
        elif feed.needs_first_batch:
            watched = self.observed = ObservedInit(init, loader.collate_fn)
        self.log = LoadLog(self.settings.num_workers)
        return feed.timer.timed_init(watched, self.log)


class PersistentState(IteratorStandIn):
    """What one loader object keeps between its epochs. It is stored on the loader, and so ends with it."""

    def __init__(self, loader: Any) -> None:
        self.owner = weakref.ref(loader)
        self.pool: WorkerPool | None = None  # of persistent workers
        self.iterator: Callable[[], Any] = lambda: None  # a weak reference to that of the latest epoch
        # If the script's own workers are persistent: their seed, and their epochs so far.
        self.seed: BaseSeed | None = None
        self.epochs = 0

    @classmethod
    def of(cls, loader: Any) -> "PersistentState":
        """Return the loader's state, and create it on first use."""
        if isinstance(stored := stored_iterator(loader), cls) and stored.owner() is loader:
            return stored
        store_iterator(loader, persistent := cls(loader))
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


class Reader(Protocol):
    """An iterator while it hands a batch to the loop."""

    def gather(self, settings: Settings) -> None:
        """Use the batch at hand to gather the evidence for workers with these settings, if now is a time for that."""


class LiveFeed:
    """The state that the iterators of one loader share, also across loaders that the script builds anew.

    To change the settings, assign to `wanted`. After a failure they are the baseline, and `failures` says why. The
    workers can switch the `offered` boosts on and off. `repairs` is for their `ShortageCheck`.
    """

    def __init__(
        self,
        loader: Any,
        baseline: Settings,
        timer: BatchTimer,
        budget: CheckBudget,
        *,
        offered: Boosts,
        trains: bool,
        listed: Collection[str],
        repairs: bool = False,
    ) -> None:
        self.baseline, self.timer, self.is_stream = baseline, timer, isinstance(loader.dataset, IterableDataset)
        self._offered, self._switch, self._wanted = offered, BoostSwitch(), baseline
        self._kept_on: Boosts = ()
        self._repairs = repairs
        self._budget, self._trains, self._listed = budget, trains, listed
        self.failures: list[tuple[Settings, str]] = []
        self.data_errors: set[type] = set()  # the kinds that the script's own workers have raised too
        self.fixed_because = ""  # why its workers never change, whatever the evidence
        self.has_failed = False  # autotune has, so nothing changes any more
        self.has_internal_error = False  # workers then go without autotune's timing and seeding
        self.rebuilt = False  # the script builds the loader anew
        self.changed_between_epochs = ""  # the path of a change for which persistent workers had to start again
        self.reader: Reader | None = None
        self.on_batch: Callable[[], None] | None = None  # is called with each `reader`, and after a last failure
        self.batches = 0  # that the loop has had
        self.peeks = 0  # the latest passes in a row that only looked at a few batches
        self.first_draw_seconds = self.fingerprint_seconds = 0.0
        self.limit_shared_tensors = SharedTensorLimiter()
        self.pinning = PinningGuard(baseline)
        self._loaders = weakref.WeakSet([loader])
        self._loader = weakref.ref(loader)
        self._forget_evidence(loader)

    def _forget_evidence(self, loader: Any) -> None:
        """Start with no evidence, and so with the script's own workers."""
        self.evidence = RunEvidence(loader, self.baseline, self._budget, trains=self._trains, listed=self._listed)
        self.auditor = Auditor(self.evidence, self.baseline.num_workers)
        self.is_seeded = False  # each batch is, also in the script's own workers
        self.repeated_seeds = RepeatedSeeds()
        self.changed_at: int | None = None  # the first batch that was loaded otherwise than the script would
        self.length: int | None = None  # of an epoch, in batches
        self.wanted = self.own_settings()

    @property
    def loader(self) -> Any:
        return self._loader()

    @property
    def wanted(self) -> Settings:
        return self._wanted

    @wanted.setter
    def wanted(self, settings: Settings) -> None:
        self._wanted = settings
        self._switch.set((*settings.boosts, *self._kept_on))

    def keep_on(self, boosts: Boosts) -> None:
        """Have these boosts on whatever the settings say, as the cache must be to fill before it can be tried."""
        self._kept_on = boosts
        self.wanted = self.wanted  # the setter adds them

    @property
    def stop_reason(self) -> str:
        """Why the workers may change no more, or "" if they may."""
        return self.fixed_because or self.evidence.refusal

    @property
    def needs_first_batch(self) -> bool:
        """Whether the script's own loading is still to be watched."""
        return self.evidence.first_batch is None and not (self.stop_reason or self.has_failed)

    def own_settings(self) -> Settings:
        """Return the script's own workers, with the wanted settings that need no others."""
        own = with_knobs(self.baseline, intra_op_threads=self.wanted.intra_op_threads)
        return with_exact_boosts(own, self.wanted.boosts)

    def is_own(self, settings: Settings) -> bool:
        """Whether these settings have the script's own workers."""
        return of_workers(settings) == of_workers(self.baseline)

    def with_boosts(self, init: Callable[[int], None] | None, settings: Settings) -> BoostedInit:
        """Return a `worker_init_fn` whose workers follow the boosts of `wanted`."""
        values = dict(self._offered) | dict(settings.boosts)
        boosts = tuple((name, values[name]) for name in BOOSTS if name in values)
        return BoostedInit(init, boosts, self._switch, repairs=self._repairs)

    def bind(self, loader: Any) -> bool:
        """Make the next epoch be over `loader`. Returns whether the evidence so far holds for it."""
        is_known = loader in self._loaders and loader is self.loader
        holds = is_known or self.evidence.is_about(loader)
        if not holds:
            self.auditor.close()
            self._forget_evidence(loader)
        if loader not in self._loaders:
            self.rebuilt = True
            self._notice_pile_up()
            self._loaders.add(loader)
        self._loader = weakref.ref(loader)
        self.length = None if self.is_stream else epoch_length(loader)
        return holds

    def _notice_pile_up(self) -> None:
        """End the idle workers that were added to earlier loaders, and add no more if those loaders pile up."""
        states = [each for each in map(stored_iterator, self._loaders) if isinstance(each, PersistentState)]
        for state in states:
            if state.pool and not state.pool.is_own:
                state.pool.engine.stop()
                state.pool = None
        if self.baseline.persistent_workers and len(states) >= _PILE and not self.fixed_because:
            self.fixed_because = _PILES_UP
            self.fall_back(_PILES_UP)

    def can_start_workers(self) -> bool:
        """Whether workers can start. One that is not forked imports the script, which must not then begin to train."""
        main, method = sys.modules["__main__"], LiveEngine.multiprocessing_context(self.loader).get_start_method()
        imports_script = method != "fork" and hasattr(main, "__file__") and not self.baseline.num_workers
        if imports_script and "__main__" not in inspect.getsource(main):
            self.fixed_because = "The script has no __main__ guard, so each worker would run it again."
        return not self.fixed_because

    def spawn_seconds(self) -> float:
        """Estimate how long new workers take to start if they are spawned, as on Windows. Others take next to none."""
        if self.loader is None or not spawns_workers(self.loader):
            return 0.0
        return (self.timer.first_start if self.baseline.num_workers else 0.0) or _USUAL_SPAWN

    def hang_timeout(self) -> float:
        """Return the seconds after which a wait for a worker counts as a hang."""
        forks = LiveEngine.multiprocessing_context(self.loader).get_start_method() == "fork"
        total, workers, first = self.timer.total, max(1, self.baseline.num_workers), self.evidence.first_batch
        slowest = max(self.timer.longest_load, total.mean_wait * workers, total.restart / max(1, total.starts))
        slowest = max(slowest, first.seconds if first else 0.0)
        return max(_MIN_HANG_SECONDS if forks else _IMPORT_SECONDS, _HANG_FACTOR * slowest)

    def watch(self, pool: WorkerPool) -> None:
        """Hand a pool to the watchdog. The script's own workers may take as long as they like."""
        settings, baseline = pool.settings, self.baseline
        if settings.num_workers and not self.has_internal_error:
            has_more = settings.num_workers > baseline.num_workers
            is_wider = has_more or queued_batches(settings) > queued_batches(baseline)
            watchdog(os.getpid()).watch(pool.engine, math.inf if pool.is_own else self.hang_timeout(), is_wider)

    def fall_back(self, why: str) -> None:
        """Go back to the script's own settings after a failure."""
        self.failures.append((self.wanted, why))
        self.wanted = self.baseline

    def refuse(self, refusal: Refusal) -> None:
        """Go back to the script's own settings for good, because the evidence has turned against others."""
        self.evidence.refuse(Refusal(refusal.constraint.reason))
        self.fall_back(refusal.constraint.reason)

    def stand_down(self) -> None:
        """Go back to the script's own settings for good, because autotune itself has failed."""
        self.has_failed, self.wanted, self.on_batch = True, self.baseline, None
        self.keep_on(())

    def note_internal_error(self, error: Exception) -> None:
        """Stand down, and leave autotune's code out of all later workers."""
        warn_of_internal_error(error)
        self.has_internal_error = True
        self.stand_down()
