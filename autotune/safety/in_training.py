"""Gather evidence about a loader inside the training process, and ask the safety policy what it allows.

`check_tuned_loader` does that once, for a profile's settings. `LiveSafety` does it for each change in a live run.
"""

import contextlib
import dataclasses
import inspect
import multiprocessing
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils.data import IterableDataset

from autotune.config.knobs import KNOBS, Boosts
from autotune.config.settings import (
    Settings,
    TuningInfo,
    WorkerInit,
    has_other_workers,
    queued_batches,
    restarts_workers,
    with_knobs,
    without_step_threads,
)
from autotune.config.train_config import Config
from autotune.loading.batches import length_of
from autotune.loading.boosts import usable_boosts
from autotune.loading.building import settings_of
from autotune.loading.engines import engine_for, kill_workers_on_error
from autotune.loading.fingerprints import loader_description, loading_state, object_bytes
from autotune.loading.live_engine import preserve_interrupts
from autotune.loading.objects import walk_objects
from autotune.loading.torch_internals import index_sampler
from autotune.measure import accelerator
from autotune.measure.evidence import Evidence, Space, build_space
from autotune.measure.failures import failure_from, is_from_signal_handler
from autotune.measure.heartbeat import Heartbeat
from autotune.measure.records import Constraint, DataCheck, Record, Request, Resources, Workload
from autotune.measure.usage import resources
from autotune.profiles import machine
from autotune.safety.checks.checker import DataChecker
from autotune.safety.checks.randomness import uses_randomness
from autotune.safety.checks.samplers import LazySamplerJob, is_torch_sampler
from autotune.safety.policy import (
    LONGER_QUEUE,
    NO_WORKERS,
    OTHER_COUNTS,
    OTHER_WORKERS,
    PERSISTENCE,
    RESTARTS,
    SafetyPolicy,
    at_least,
)
from autotune.safety.seeding import BaseSeeds, BaseSeedsJob, held_generators

HANG_SECONDS = 30.0  # of silence, after which a check outside a search gives its workers up
_STREAM_SECONDS = 6.0  # a stream is read whole only if that takes less
_CHOSEN_SEED = 2**32  # torch's own seeds are far larger than those that people choose
_BACK_OFF = 2 / 3  # of a worker count that failed, which may still be tried
_MEMOIZES = "Its dataset keeps what it has read, and other workers would not have that."
_READ_ONCE = "Its stream comes from a socket or a pipe, and checking it would take samples away from training."
_STREAM_ORDER = Constraint(
    OTHER_COUNTS, "Other workers would give its stream in another order. 'autotune search' tunes those."
)
_LAZY_SAMPLER = Constraint(
    LONGER_QUEUE,
    "Its sampler draws from the global random numbers or from a lasting iterator all through an epoch, so loading "
    "further ahead would change the order.",
)


@contextlib.contextmanager
def _checker(
    loader: Any, baseline: Settings, indices: Callable[[int], list[Any]], timeout: float
) -> Iterator[DataChecker]:
    """Provide a checker that gives up on silent workers, and leaves none behind."""
    with tempfile.TemporaryDirectory() as folder, kill_workers_on_error(), preserve_interrupts():
        yield DataChecker(lambda: loader, Heartbeat(folder, timeout), indices, baseline, _STREAM_SECONDS)


def _check(checker: DataChecker, baseline: Settings, settings: Settings) -> DataCheck:
    """Check the data under `settings`. Only a search can tell whether losing a dataset's own cache would pay."""
    check = checker.check(settings)
    if check.problem or checker.inspect().memoized is None:
        return check
    memo = Constraint(PERSISTENCE if restarts_workers(baseline) else OTHER_WORKERS, _MEMOIZES)
    return dataclasses.replace(check, constraints=(*check.constraints, memo))


def _is_read_once(dataset: Any) -> bool:
    """Whether it is a stream that holds a socket or a pipe, so that reading it consumes its samples."""
    if not isinstance(dataset, IterableDataset):
        return False
    channels = (socket.socket, multiprocessing.connection.Connection)
    return any(issubclass(type(value), channels) for _, value in walk_objects(dataset, code=True))


class CheckedSettings(NamedTuple):
    """The settings that a tuned loader may have."""

    settings: Settings
    repeats: bool = False  # its workers repeat random numbers unless they are reseeded
    remark: str = ""  # why the settings are not the tuned ones


_checked: dict[tuple[Any, ...], CheckedSettings] = {}  # scripts build their loaders anew for each epoch


def check_tuned_loader(loader: Any, baseline: Settings, tuning: TuningInfo) -> CheckedSettings:
    """Check a loader with tuned settings before its first batch, unless the search has checked it."""
    dataset, tuned = loader.dataset, settings_of(loader)
    was_searched = tuning.checked is not False and tuning.is_about(dataset)
    if not has_other_workers(baseline, tuned) or tuning.is_vouched_for or (was_searched and tuning.checked):
        return CheckedSettings(tuned, tuning.reseed)
    # A profile that does not say what was checked had all but a stream's length and the random draws checked.
    if was_searched and not isinstance(dataset, IterableDataset) and not held_generators(dataset, loader.collate_fn):
        return CheckedSettings(tuned)
    if _is_read_once(dataset):
        return CheckedSettings(baseline, remark=_READ_ONCE)
    key = type(dataset), length_of(dataset), loader_description(loader), tuned, baseline, tuning
    if key not in _checked:
        try:
            _checked[key] = _check_now(loader, baseline, tuning.trusts_stream or was_searched)
        except Exception as error:  # the untuned loader may well work
            remark = f"it could not be checked ({failure_from(error, 'load').message})."
            _checked[key] = CheckedSettings(baseline, remark=remark)
    return _checked[key]


def _check_now(loader: Any, baseline: Settings, trusts_stream: bool) -> CheckedSettings:
    """Check a tuned loader's data, and return the settings to train with: its own, or safer ones and why."""

    def indices(count: int) -> list[int]:  # not from the sampler, which would use up random numbers
        return list(range(0, len(loader.dataset), max(1, len(loader.dataset) // count)))

    tuned = settings_of(loader)
    with _checker(loader, baseline, indices, HANG_SECONDS) as checker:
        request = Request("check", tuned if tuned.num_workers else baseline)
        check = _check(checker, baseline, request.settings)
    if check.problem:
        most = check.fails_from - 1 if check.fails_from else baseline.num_workers
        return CheckedSettings(with_knobs(baseline, num_workers=min(most, baseline.num_workers)), remark=check.problem)
    record = Record(request, check=check)
    if checker.is_stream and machine.world_size() > 1 and not trusts_stream:
        reason = "the search did not check its stream, and all ranks must have one worker count."
        record = dataclasses.replace(record, constraints=(Constraint(OTHER_WORKERS, reason),))
    workload = Workload(machine.detect(1), Resources(1), baseline, ())
    policy = SafetyPolicy(Evidence(workload, Space({}, ()), (record,), trusts_stream=trusts_stream))
    tuned = with_knobs(tuned, num_workers=min(tuned.num_workers, check.shards or tuned.num_workers))
    if refusal := policy.refusal(tuned):
        return CheckedSettings(baseline, remark=refusal.reason)
    return CheckedSettings(tuned, check.reseed)


class RunningLoader(Protocol):
    """What `LiveSafety` needs of the live loader that it is about. `LiveFeed` provides it."""

    baseline: Settings
    rebuilt: bool
    stop_reason: str
    may_draw_early: bool
    is_repeatable: bool

    @property
    def loader(self) -> Any: ...

    @property
    def has_finished_epoch(self) -> bool: ...

    def recent_indices(self, count: int) -> list[Any]: ...

    def hang_timeout(self) -> float: ...

    def wait_until_idle(self) -> None: ...


class LiveSafety:
    """Decides which changes one loader of a live run may have. It runs the data checks when they are first needed.

    A live run replaces workers in the middle of an epoch and keeps the samples' order. So it asks more than a search:
    any doubt about the data stops all changes, through the feed's `stop_reason`.
    """

    def __init__(self, feed: RunningLoader, config: Config, *, trains: bool) -> None:
        self._feed, self._config, self._trains = feed, config, trains
        loader, ranks = feed.loader, machine.ranks_per_node()
        self._workload = Workload(
            machine.detect(),
            resources(ranks),
            feed.baseline,
            tuple(KNOBS.keys() - WorkerInit.of(loader).fixed - {"batch_size"}),
            stream=isinstance(loader.dataset, IterableDataset),
            epoch_samples=length_of(loader.dataset),
            can_pin=accelerator.can_pin(),
            boosts=tuple(usable_boosts(loader) & config.allowed_boosts.keys()) if trains else (),
        )
        # Another thread count changes the last bits of the step's sums, which a seeded script may rely on.
        is_seeded = torch.initial_seed() < _CHOSEN_SEED and "intra_op_threads" not in config.candidates
        self._keeps_threads = is_seeded or not trains
        self._constraints = [_STREAM_ORDER] if self._workload.stream else []
        if feed.baseline.persistent_workers:
            self._constraints.append(Constraint(RESTARTS, "Its persistent workers may hold state between epochs."))
        self.check: DataCheck | None = None  # once the data has been checked
        self.seconds = 0.0  # for which the checks have paused training
        self.reasons: dict[str, str] = {}  # what has held the loader back
        self._loading_state: object = None  # at the last check
        self._equal_boosts: set[Boosts] = set()

    def evidence(self, *measured: Record) -> Evidence:
        """Return what is known of the loader, with the records of its latest measurement."""
        constraints = list(self._constraints)
        if self._feed.rebuilt:
            constraints.append(Constraint(PERSISTENCE, "The script builds its loader anew for each epoch."))
        stated = Record(Request("check", self._feed.baseline), constraints=tuple(constraints))
        return Evidence(self._workload, build_space(self._config.candidates, self._workload), (stated, *measured))

    def permit(self, wanted: Settings, current: Settings, *measured: Record) -> Settings | None:
        """Return the safe settings that are closest to `wanted`, or None if those are the `current` ones."""
        if wanted.boosts and set(self._workload.boosts).isdisjoint(dict(wanted.boosts)):
            return None  # the rest of such a change is not worth a check and new workers
        if self._keeps_threads:
            wanted = with_knobs(wanted, intra_op_threads=current.intra_op_threads)
        return self._permit(wanted, current, measured, is_checked=False)

    def permit_start(self, wanted: Settings, *, is_checked: bool) -> Settings | None:
        """Like `permit`, for a profile's settings before the first batch. `is_checked` spares the check of the data."""
        return self._permit(wanted, self._feed.baseline, (), is_checked=is_checked and self._trains)

    def note_failure(self, failed: Settings, why: str, *, is_memory: bool) -> None:
        """Learn from settings whose workers failed: the next try has no boosts, or fewer workers."""
        if failed.boosts and not is_memory:
            self._workload = dataclasses.replace(self._workload, boosts=())
        else:
            count = max(int(_BACK_OFF * failed.num_workers), self._feed.baseline.num_workers)
            self._constraints.append(at_least(why, {"num_workers": count + 1}, is_memory=is_memory))

    def worker_seeds(self) -> BaseSeeds:
        """Find out how the script's own first worker seeds its generators, which may depend on the rank."""
        with self._checker() as checker:
            seeds: BaseSeeds = checker.reader.in_workers(1, BaseSeedsJob(self._feed.loader.collate_fn))[0]
        return seeds

    def _checker(self) -> contextlib.AbstractContextManager[DataChecker]:
        feed = self._feed
        return _checker(feed.loader, feed.baseline, feed.recent_indices, feed.hang_timeout())

    def _permit(
        self, wanted: Settings, current: Settings, measured: tuple[Record, ...], *, is_checked: bool
    ) -> Settings | None:
        """Find the nearest allowed settings, and run the checks that they need. See `permit`."""
        feed = self._feed
        if feed.stop_reason or feed.loader is None:
            return None
        # Loading without workers could leave a file open, which later workers would share. Indexing opens none.
        if current.num_workers and not (wanted.num_workers or wanted.boosts or is_checked):
            return None
        if wanted.num_workers > current.num_workers or queued_batches(wanted) > queued_batches(current):
            self._workload = dataclasses.replace(
                self._workload,
                resources=resources(self._workload.resources.ranks),
                object_bytes=self._workload.object_bytes or object_bytes(feed.loader.dataset),
            )
        settings = self._nearest(wanted, current, measured)
        if without_step_threads(settings) != without_step_threads(current):
            began = time.perf_counter()
            try:
                is_safe = self._run_checks(settings, current, is_checked)
            except Exception as error:  # the script's own settings may well work
                if is_from_signal_handler(error):
                    raise
                feed.stop_reason = f"Its data could not be checked in a worker ({failure_from(error, 'load').message})"
                return None
            finally:
                self.seconds += time.perf_counter() - began
            settings = self._nearest(wanted, current, measured) if is_safe else current
        return None if settings == current else settings

    def _nearest(self, wanted: Settings, current: Settings, measured: tuple[Record, ...]) -> Settings:
        """Return the allowed settings nearest to `wanted`, and note the reason if they fall short of it."""
        wanted = with_knobs(wanted, **{name: None for name, _ in wanted.boosts if name not in self._workload.boosts})
        policy = SafetyPolicy(self.evidence(*measured))
        settings = policy.nearest_allowed(wanted, current)
        # Persistence is only added on the way, so its refusal is not what holds the loader back.
        refusal = policy.refusal(with_knobs(wanted, persistent_workers=current.persistent_workers))
        if refusal and settings != wanted:
            self.reasons["memory" if refusal.is_memory else refusal.against] = refusal.reason
        return settings

    def _run_checks(self, settings: Settings, current: Settings, is_checked: bool) -> bool:
        """Gather the evidence that a change to `settings` needs. Returns False if the change must not be made."""
        feed, baseline = self._feed, self._feed.baseline
        if not (baseline.num_workers or _can_start_workers(feed.loader)):
            feed.stop_reason = "The script has no __main__ guard, so each worker would run it again"
            return False
        if self._workload.stream and not is_checked:
            if _is_read_once(feed.loader.dataset):
                feed.stop_reason = _READ_ONCE
                return False
            if restarts_workers(baseline) and not has_other_workers(baseline, settings) and not settings.boosts:
                return True  # they are the same workers, from the same seed
            if not feed.has_finished_epoch:
                return False
        with self._checker() as checker:
            if is_checked:  # a search does not look at the sampler
                self._check_sampler(checker)
                return True
            state = self._loading_state if current.num_workers else loading_state(feed.loader)
            if settings.num_workers and (not self.check or state != self._loading_state):
                self._loading_state = state
                feed.stop_reason = self._check_data(checker, settings)
            return not feed.stop_reason and self._check_boosts(checker, settings, current)

    def _check_data(self, checker: DataChecker, settings: Settings) -> str:
        """Return why no other copies of the dataset may read it, or "" if they may."""
        feed = self._feed
        if feed.baseline.num_workers == 1:  # it may share a file with the check's workers
            feed.wait_until_idle()
        check = _check(checker, feed.baseline, settings if checker.is_stream else with_knobs(settings, num_workers=2))
        doubts = [each.reason for each in check.constraints if each.against not in (NO_WORKERS, PERSISTENCE)]
        if check.problem or doubts:
            return check.problem or doubts[0]
        if checker.is_stream:
            _, first, second = checker.reader.reference
            feed.is_repeatable = first.complete and first.samples == second.samples
            if not feed.is_repeatable:
                return "Its stream is random, or too long to be checked"
        elif not self._trains and (uses_randomness(checker.reader) or held_generators(feed.loader.collate_fn)):
            return "It draws random numbers, and other workers would evaluate on other ones"
        self._check_sampler(checker)
        self.check = check
        self._constraints += [each for each in check.constraints if each.against == PERSISTENCE]
        return ""

    def _check_sampler(self, checker: DataChecker) -> None:
        """Find out whether indices may be drawn ahead of the script's loader. If not, add that constraint."""
        if not checker.is_stream:
            sampler = index_sampler(self._feed.loader)
            is_lazy = not is_torch_sampler(sampler) and checker.reader.in_workers(0, LazySamplerJob(sampler))[0]
            self._feed.may_draw_early = not is_lazy
            if is_lazy:
                self._constraints.append(_LAZY_SAMPLER)

    def _check_boosts(self, checker: DataChecker, settings: Settings, current: Settings) -> bool:
        """Whether batches stay equal with the boosts. Those that fail are not offered again."""
        if settings.boosts in ((), current.boosts, *self._equal_boosts):
            return True
        if checker.check_boosts(settings).problem:
            usable = tuple(name for name in self._workload.boosts if name not in dict(settings.boosts))
            self._workload = dataclasses.replace(self._workload, boosts=usable)
            return False
        self._equal_boosts.add(settings.boosts)
        return True


def _can_start_workers(loader: Any) -> bool:
    """Whether workers can start. One that is not forked imports the script, which must not then begin to train."""
    main = sys.modules["__main__"]
    method = engine_for(loader).multiprocessing_context(loader).get_start_method()
    if method == "fork" or not hasattr(main, "__file__"):
        return True
    return "__main__" in inspect.getsource(main)
