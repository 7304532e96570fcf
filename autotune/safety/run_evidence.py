"""What a real training run has shown about one loader, and the time that its checks may take."""

import contextlib
import dataclasses
import functools
import logging
import math
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch.utils.data import IterableDataset

from autotune.config.settings import Settings, WorkerInit, restarts_workers
from autotune.loading.fingerprints import loading_parts, object_snapshot
from autotune.loading.isolation import pause_alarm
from autotune.loading.objects import walk_objects
from autotune.loading.signal_handlers import is_from_signal_handler
from autotune.loading.torch_internals import index_sampler, indices_of
from autotune.measure.heartbeat import Deadline
from autotune.measure.records import Constraint
from autotune.profiles.machine import world_size
from autotune.safety.checks.reading import CACHED_SHARE, has_bounded_cache
from autotune.safety.checks.repeats import (
    Refusal,
    Reloaded,
    ReloadJob,
    check_repeats,
    require_equal,
)
from autotune.safety.checks.samplers import SamplerCheck, check_sampler
from autotune.safety.checks.workers import JobFailed
from autotune.safety.comparison import BatchSummary
from autotune.safety.effects import held_channel
from autotune.safety.observer import FirstBatch, LateHandle
from autotune.safety.policy import ANY_CHANGE, LONGER_QUEUE, NO_WORKERS, PERSISTENCE
from autotune.safety.rules import StateCheck, WorkerRules
from autotune.safety.seeding import NO_BASE_SEEDS, SeededIndices, current_base_seeds
from autotune.safety.sharing import names_read_by_script

_FREE_SECONDS, _MAX_SHARE = 60.0, 0.02  # a run's start, and the share of it that checks may take after that
_ENTRIES_PER_SAMPLE = 0.5, 4  # that a memo gains. A table that is filled at once gains far more
_log = logging.getLogger("autotune")


class CheckBudget:
    """Keeps all the checks of a run within their share of its time."""

    def __init__(self) -> None:
        self._began, self._spent = time.perf_counter(), 0.0

    def allows(self, seconds: float) -> bool:
        """Whether a check of this length may run now."""
        now = time.perf_counter() - self._began
        return now < _FREE_SECONDS or self._spent + seconds <= _MAX_SHARE * now

    def spend(self, seconds: float) -> None:
        if time.perf_counter() - self._began >= _FREE_SECONDS:
            self._spent += seconds


def _code_of(loader: Any) -> object:
    """Describe a loader's functions and the classes of its samplers."""
    samplers = walk_objects(index_sampler(loader), code=False, without=loader.dataset)
    classes = {value for _, value in samplers if isinstance(value, type)}
    return object_snapshot((loader.collate_fn, WorkerInit.of(loader).user_fn), code=True), classes


class RunEvidence:
    """The evidence about one loader. It starts empty, and a profile adds nothing to it.

    `listed` are the knobs whose values the user has given, which makes up for evidence that cannot be had.
    """

    def __init__(
        self, loader: Any, baseline: Settings, budget: CheckBudget, *, trains: bool, listed: Collection[str]
    ) -> None:
        self._baseline, self.budget, self.trains = baseline, budget, trains
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self.is_vouched_for = "num_workers" in listed and not self._is_stream
        self._dataset: Callable[[], Any] = lambda: None
        with contextlib.suppress(TypeError):  # a list has no weak references
            self._dataset = weakref.ref(loader.dataset, self._let_go)
        self._snapshot, self._code = object_snapshot(loader.dataset, code=True), _code_of(loader)
        self._channel = held_channel(loading_parts(loader), is_stream=self._is_stream)
        self.constraints: list[Constraint] = []
        self.first_batch: FirstBatch | None = None
        self.files: dict[str, object] = {}  # that loading reads as it sets itself up, with their stamps
        self.grown: list[tuple[Any, int]] = []  # the lists and dicts that the first batch added to in this process
        self.handles: list[LateHandle] = []  # that it opened here
        self.may_read_again = True  # loading has no effects that an extra read would repeat
        self.is_gathered = False  # the workers may change, as far as the constraints allow
        self.rules = WorkerRules()
        self.base_seeds = NO_BASE_SEEDS
        self.sampler: SamplerCheck | None = None
        self.sampler_change = ""  # that was seen during an epoch, as the reason against a longer queue
        self.is_memoized = False  # the dataset keeps what it has read
        self.seconds = 0.0  # for which checks have paused training

    @functools.cached_property
    def state_check(self) -> StateCheck:
        return StateCheck()

    def _let_go(self, _: object) -> None:
        """Keep no part of a dataset that the script has dropped."""
        self.grown, self.handles = [], []

    def is_about(self, loader: Any) -> bool:
        """Whether this loader has the same dataset and functions, or ones that were built alike."""
        is_same = self._dataset() is loader.dataset or self._snapshot == object_snapshot(loader.dataset, code=True)
        return is_same and self._code == _code_of(loader)

    @property
    def refusal(self) -> str:
        """Why the loader must stay at the exact level, or "" if nothing has spoken against more."""
        return next((each.reason for each in self.constraints if each.against == ANY_CHANGE), "")

    def refuse(self, refusal: Refusal) -> None:
        """Note a refusal, unless the user has vouched for what it is about."""
        if refusal.constraint.vouched_by and self.is_vouched_for:
            return
        self.constraints.append(dataclasses.replace(refusal.constraint, vouched_by=""))

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Run a check in the block: count its time, and turn its failure into a refusal."""
        began = time.perf_counter()
        try:
            with pause_alarm():
                yield
        except Refusal as refusal:
            self.refuse(refusal)
        except Exception as error:  # the script's own settings may well work
            if is_from_signal_handler(error):
                raise
            _log.debug("A check has failed.", exc_info=True)
            message = (str(error).strip() or repr(error)).splitlines()[-1][:300]
            self.refuse(Refusal(f"Its data could not be checked in a worker ({message})."))
        finally:
            self.seconds += (seconds := time.perf_counter() - began)
            self.budget.spend(seconds)

    def take_first_batch(self, loader: Any, found: FirstBatch) -> None:
        """Draw the conclusions from watching the script's own loading, before anything is read again."""
        self.first_batch = found
        self.files.update(found.files)
        effect = self._channel or found.effect
        if found.shared_writes and not effect:
            read = names_read_by_script(loading_parts(loader))
            effect = next((f"changes {path}" for path in found.shared_writes if path.rpartition(".")[2] in read), "")
        if effect:
            self.may_read_again = False
            self.refuse(Refusal.of_effect(effect, can_be_vouched_for=not self._is_stream))
        is_on_a_thread = threading.current_thread() is not threading.main_thread()
        if WorkerInit.of(loader).user_fn or (found.draws and is_on_a_thread):
            self.constraints.append(Constraint(NO_WORKERS, "Its loading needs a process of its own."))
        if found.draws and self._is_stream and self._baseline.num_workers:
            self.constraints.append(Constraint(PERSISTENCE, "Its stream draws from each epoch's own seed."))

    @property
    def needs_seeding(self) -> bool:
        """Whether other workers would change the loader's augmentations, unless each batch is seeded."""
        return bool(self.first_batch and self.first_batch.draws and self.trains) and not (
            self._is_stream or self.refusal
        )

    def set_rules(self, loader: Any) -> None:
        """Work out what added workers may not do."""
        needs_names = not (self._baseline.num_workers or self._is_stream)
        names = names_read_by_script(loading_parts(loader)) if needs_names else frozenset[str]()
        self.rules = WorkerRules(allows_effects=self.is_vouched_for, script_reads=names)

    def reload_job(self, loader: Any, seeded: SeededIndices, **options: Any) -> ReloadJob:
        is_batched, is_first = loader.batch_sampler is not None, not self._baseline.num_workers
        return ReloadJob(seeded, loader.collate_fn, is_batched, self.rules, is_first, **options)

    def reload(self, loader: Any, seeded: SeededIndices, timeout: float) -> Reloaded | None:
        """Check that fresh workers agree on a batch of a map dataset, and return what they made of it.

        Returns None if they do not, or if the batch may not be read again.
        """
        assert self.first_batch
        reloaded, samples = None, len(indices_of(loader, seeded.item))
        low, high = (samples * each for each in _ENTRIES_PER_SAMPLE)
        may_be_memo = any(low <= growth <= high for growth in self.first_batch.growths)
        with self.checking():
            self.set_rules(loader)
            if self.may_read_again:
                job = self.reload_job(
                    loader, seeded, grown=self.grown, keeps_state=bool(self.grown), loads_twice=may_be_memo
                )
                reloaded = self._check_repeats(loader, job, timeout)
        if reloaded and may_be_memo and not has_bounded_cache(loader.dataset):
            self.is_memoized = reloaded.seconds < CACHED_SHARE * self.first_batch.seconds
        if self.is_memoized and restarts_workers(self._baseline):
            reason = "Its dataset keeps what it has read, which would pile up in persistent workers."
            self.constraints.append(Constraint(PERSISTENCE, reason))
        if reloaded and world_size() > 1:  # ranks may seed their generators differently
            here = current_base_seeds(loader.dataset, loader.collate_fn)
            self.base_seeds = reloaded.base_seeds if self._baseline.num_workers else here
        return reloaded

    def _check_repeats(self, loader: Any, job: ReloadJob, timeout: float) -> Reloaded:
        """Run the check with handles that the workers open themselves, and if that fails with those of this process."""
        try:
            with self.without_handles():
                return check_repeats(loader, job, Deadline(timeout), self._baseline.num_workers, trains=self.trains)
        except JobFailed:
            if not self.handles:
                raise
        self.handles = []  # as when a flag says that the file is open, or a library opens it only once in a process
        return self._check_repeats(loader, job, timeout)

    @contextlib.contextmanager
    def without_handles(self) -> Iterator[None]:
        """Workers that start in the block get the dataset without what loading has opened in this process."""
        with contextlib.ExitStack() as stack:
            for handle in self.handles:
                stack.enter_context(handle.unopened())
            yield

    def confirm(self, loader: Any, batch: Any, reloaded: Reloaded | None) -> None:
        """Compare a batch of the real run with the reloaded one, which completes the evidence."""
        if reloaded and not self.refusal:
            with self.checking():
                require_equal(loader, BatchSummary(batch), reloaded)
        self.is_gathered = not self.refusal

    def check_sampler(self, loader: Any, timeout: float) -> None:
        """Find out, once, how far ahead the sampler may be drawn from."""
        if self.sampler is None and not self._is_stream:
            with self.checking():
                self.sampler = check_sampler(loader, Deadline(timeout))
            if self.sampler and self.sampler.constraint:
                self.constraints.append(self.sampler.constraint)
        if self.sampler and self.sampler_change and not self.sampler.constraint:  # so it was the script's doing
            self.sampler = SamplerCheck(0, Constraint(LONGER_QUEUE, self.sampler_change))
            self.constraints.append(Constraint(LONGER_QUEUE, self.sampler_change))

    def early_items(self, length: int | None) -> float:
        """Count the items at an epoch's start that may be drawn sooner than the script's own loader would."""
        if self.sampler is None or (self.sampler.constraint and not self.is_vouched_for):
            return 0
        return math.inf if length is None else length - self.sampler.held_back
