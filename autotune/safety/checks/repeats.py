"""Check that loading is repeatable: a batch comes out the same from its seed, whichever worker loads it and when.

That one test covers counters, tables that are built on the way, and shards for each worker. It passes harmless state,
such as a file that is opened late, a memo, or a transform's last parameters.
"""

import contextlib
import dataclasses
import functools
import pickle
import time
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from autotune.loading.attribute_watch import AttributeWatch
from autotune.loading.batches import leaves, length_of
from autotune.loading.generators import global_generators, held_generators, state_digest
from autotune.loading.objects import definition_line, unwrap_subsets
from autotune.loading.torch_internals import Fetcher, new_fetcher
from autotune.measure.heartbeat import Heartbeat
from autotune.measure.records import Constraint, format_place
from autotune.safety.checks.workers import HasEffect, JobFailed, JobWorkers
from autotune.safety.comparison import BatchSummary
from autotune.safety.effects import BrokenRule
from autotune.safety.policy import ANY_CHANGE, VOUCH
from autotune.safety.rules import CHANGES, RuleKeeper, WorkerRules
from autotune.safety.seeding import BaseSeeds, BatchSeeder, SeededIndices, current_base_seeds, derive_seeds
from autotune.safety.sharing import is_data, is_read_by_loading, memory_kept_in

_ENOUGH_SAMPLES = 4
_WITHOUT_SHARING = "Work it out before training, or return it as a part of the batch."
RANDOM_EVALUATION = "It is not trained on and draws random numbers, so other workers would evaluate on other ones."


class Refusal(Exception):
    """The evidence does not allow other settings for the workers."""

    def __init__(self, reason: str, *, can_be_vouched_for: bool = False) -> None:
        super().__init__(reason)
        if can_be_vouched_for:
            self.constraint = Constraint(ANY_CHANGE, f"{reason} {VOUCH}", vouched_by="num_workers")
        else:
            self.constraint = Constraint(ANY_CHANGE, reason)

    @classmethod
    def of(cls, constraint: Constraint) -> "Refusal":
        """Make a refusal for the reason of a narrower constraint."""
        return cls(constraint.reason.removesuffix(f" {VOUCH}"), can_be_vouched_for=bool(constraint.vouched_by))

    @classmethod
    def of_effect(cls, effect: str, *, can_be_vouched_for: bool = True) -> "Refusal":
        reason = f"Loading {effect}, so no batch can be read again to check it."
        return cls(reason, can_be_vouched_for=can_be_vouched_for)

    @classmethod
    def of_rule(cls, error: BrokenRule, *, can_be_vouched_for: bool = True) -> "Refusal":
        """Make the refusal for a broken rule. If torch has passed the error on, its last line is the rule."""
        rule = str(error).strip().splitlines()[-1].rpartition("BrokenRule: ")[2]
        if rule.startswith(CHANGES):
            return cls(f"{rule}, and a worker would change only its own copy. {_WITHOUT_SHARING}")
        return cls(f"{rule}, which only the script's own loading may do.", can_be_vouched_for=can_be_vouched_for)


@dataclasses.dataclass(frozen=True)
class Reloaded:
    """What a fresh worker made of a batch."""

    summary: BatchSummary
    others: list[BatchSummary]  # of further samples, if the batch has too few to tell
    base_seeds: BaseSeeds  # as the worker's generators were before it loaded anything
    written: tuple[str, ...]  # the paths of the data that loading changed
    sharing: str  # what the loop would lose by getting the batch from a worker, in words
    seconds: float  # of its last load
    drawn: frozenset[int]  # the places of the generators that it drew from, among the global ones and then the held

    @property
    def draws_globally(self) -> bool:
        return any(place < len(global_generators()) for place in self.drawn)


@dataclasses.dataclass(frozen=True)
class ReloadJob:
    """A job that loads one seeded batch."""

    seeded: SeededIndices
    collate_fn: Any
    is_batched: bool
    rules: WorkerRules
    is_first_worker: bool  # the script has none, so that the batch must survive the hand-over
    warms_up: bool = False  # it first loads another sample and the batch's last, as a worker with a past has
    grown: Sequence[tuple[Any, int]] = ()  # lists and dicts are first cut back to these lengths
    loads_twice: bool = False
    keeps_state: bool = False  # loading is known to, although this batch may not show it

    def __call__(self, dataset: Any, heartbeat: Heartbeat) -> Reloaded:
        parts = {"dataset": dataset, "collate_fn": self.collate_fn}
        for container, length in self.grown:
            while len(container) > length:
                container.popitem() if isinstance(container, dict) else container.pop()
        base_seeds, keeper = current_base_seeds(*parts.values()), RuleKeeper(self.rules, parts)
        attributes = AttributeWatch(parts, is_read_by_loading(parts))
        fetcher, drawn = new_fetcher(dataset, self.collate_fn, self.is_batched), set[int]()
        generators = [*global_generators(), *held_generators(*parts.values())]
        fetcher.fetch = functools.partial(_noting_draws, fetcher.fetch, generators, drawn)
        BatchSeeder(fetcher)
        indices = list(self.seeded.item) if self.is_batched else [self.seeded.item]
        if self.warms_up:
            self._load_each(fetcher, [*_spread_from(indices[-1], dataset, 1), indices[-1]], "warm-up")
        for _ in range(2 if self.loads_twice else 1):
            heartbeat.beat()
            began = time.perf_counter()
            batch = fetcher.fetch(self.seeded)
        seconds = time.perf_counter() - began
        written = tuple(path for path, value in attributes.changes().items() if is_data(value))
        summary = BatchSummary(batch)
        sharing = _sharing(batch, summary, parts) if self.is_first_worker else ""
        if not sharing:
            keeper.check()
        # Where loading keeps state, a batch of very few samples may be equal by chance.
        missing = _ENOUGH_SAMPLES - len(set(map(repr, indices))) if written or self.keeps_state else 0
        others = self._load_each(fetcher, _spread_from(indices[0], dataset, missing), "more")
        return Reloaded(summary, others, base_seeds, written, sharing, seconds, frozenset(drawn))

    def _load_each(self, fetcher: Fetcher, indices: list[Any], purpose: str) -> list[BatchSummary]:
        """Load each of these samples as a batch of its own."""
        summaries, seeds = [], derive_seeds(self.seeded.seeds, purpose)
        for index in indices:
            with contextlib.suppress(Exception):  # the collate function may need a whole batch
                summaries.append(
                    BatchSummary(fetcher.fetch(SeededIndices([index] if self.is_batched else index, seeds)))
                )
        return summaries


def _spread_from(index: Any, dataset: Any, count: int) -> list[int]:
    """Return so many other indices, spread evenly over the dataset. None, if its indices are not plain numbers."""
    if not (length := length_of(dataset)) or type(index) is not int:
        return []
    return [(index + length * part // (count + 1)) % length for part in range(1, count + 1)]


def _noting_draws(fetch: Callable[[Any], Any], generators: list[Any], drawn: set[int], item: Any) -> Any:
    """Fetch a batch, and add to `drawn` the places of the generators that it has drawn from."""
    before = list(map(state_digest, generators))
    batch = fetch(item)
    drawn.update(place for place, each in enumerate(generators) if state_digest(each) != before[place])
    return batch


def _sharing(batch: Any, summary: BatchSummary, parts: dict[str, Any]) -> str:
    """Say why this batch cannot come from a worker in place of the training process, or return "" if it can."""
    if any(isinstance(leaf, torch.Tensor) and leaf.requires_grad for leaf in leaves(batch)):
        return "Its samples need gradients, which do not flow back into a worker."
    if path := memory_kept_in(batch, parts):
        return f"A batch is the memory of {path}, which loading keeps. Return a copy, as with .clone()."
    try:
        arrived = pickle.loads(ForkingPickler.dumps(batch))
    except Exception as error:
        return f"A batch cannot be sent from a worker ({type(error).__name__}: {error})."
    if lost := summary.differences(BatchSummary(arrived)):
        return (
            f"A batch from a worker loses something ({lost}). Return plain tensors, and their attributes beside them."
        )
    return ""


def start_reload(loader: Any, job: ReloadJob, heartbeat: Heartbeat, own_workers: int, *, like_own: bool) -> JobWorkers:
    """Start the job in a fresh worker: one like the script's first, or one with a number and a count that none has."""
    number, count = (0, own_workers) if like_own else (own_workers + 1, own_workers + 2)
    workers = JobWorkers(loader, heartbeat, min(1, count), job, pose=(number, count), is_guarded=True)
    workers.release()
    return workers


def reloaded_by(workers: JobWorkers) -> Reloaded:
    """Wait for a reload. Raises `Refusal` if loading has broken a rule, or if its batch cannot come from a worker."""
    try:
        reloaded: Reloaded = workers.results()[0]
    except HasEffect as effect:
        raise Refusal.of_effect(str(effect)) from None
    except BrokenRule as error:
        raise Refusal.of_rule(error) from None
    if reloaded.sharing:
        raise Refusal(reloaded.sharing)
    return reloaded


def require_equal(loader: Any, expected: BatchSummary, reloaded: Reloaded) -> None:
    """Raise `Refusal` unless the reloaded batch is the expected one."""
    if parts := expected.differences(reloaded.summary):
        getter = getattr(type(unwrap_subsets(loader.dataset)[1]), "__getitem__", None)
        cause = f" Loading changes {', '.join(reloaded.written[:3])}." if reloaded.written else ""
        raise Refusal(
            f"A fresh worker loads another batch ({parts}){format_place(definition_line(getter))}.{cause} Make each "
            "sample depend only on its index, and on random generators that exist before the first sample."
        )


def check_repeats(loader: Any, job: ReloadJob, heartbeat: Heartbeat, own_workers: int, *, trains: bool) -> Reloaded:
    """Load a batch in a worker like the script's own, and in another that has a past. Returns the first one's.

    Raises `Refusal` if they differ. A loader that is not trained on must give the same batch from any seed.
    """
    seeded = job.seeded if trains else job.seeded._replace(seeds=derive_seeds(job.seeded.seeds, "other"))
    other_job = dataclasses.replace(job, seeded=seeded, warms_up=True, loads_twice=False)
    with (
        start_reload(loader, dataclasses.replace(job, grown=()), heartbeat, own_workers, like_own=True) as first,
        start_reload(loader, other_job, heartbeat, own_workers, like_own=False) as second,
    ):
        own = reloaded_by(first)
        try:
            other = reloaded_by(second)
        except JobFailed:
            if not job.grown:
                raise
            # The dataset needs what was cut from it, as when a flag says that a table has been filled.
            return check_repeats(loader, dataclasses.replace(job, grown=()), heartbeat, own_workers, trains=trains)
    if not trains and (own.draws_globally or own.summary.differences(other.summary)):
        check_repeats(loader, job, heartbeat, own_workers, trains=True)  # a fault comes first
        raise Refusal(RANDOM_EVALUATION, can_be_vouched_for=True)
    require_equal(loader, own.summary, other)
    for expected, found in zip(own.others, other.others, strict=False):
        require_equal(loader, expected, dataclasses.replace(other, summary=found))
    return own
