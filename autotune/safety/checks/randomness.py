"""See whether workers repeat each other's random numbers, or their own in every epoch."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from autotune.config.settings import Settings
from autotune.measure.heartbeat import Heartbeat
from autotune.safety.checks.reading import DatasetReader, fetch_one, seed_globals
from autotune.safety.comparison import digest
from autotune.safety.holds import MORE_WORKERS, RESTARTS, Hold, restarts_workers
from autotune.safety.seeding import Reseeding, global_generators, held_generators, reseeding_for, state_digest

_SAMPLES = 10
_WATCHED_SAMPLES = 4
_FIXED_SAMPLES = 2  # without randomness, a sample may still depend on how often it has been read
_FIX = (
    "Draw from the global generators of torch, NumPy or Python, or seed your own in each worker from "
    "torch.utils.data.get_worker_info().seed."
)
ACROSS_WORKERS = Hold(
    MORE_WORKERS, f"Every worker would draw the same random numbers, or count from the same start. {_FIX}"
)
ACROSS_EPOCHS = Hold(
    RESTARTS,
    "Each epoch's workers would start from the same state, and repeat the last epoch's random numbers, counts or "
    f"order. {_FIX}",
)


@dataclasses.dataclass(frozen=True)
class WorkerRandomness:
    """Signs of one worker's randomness. Two workers that share a sign draw alike."""

    seeds: frozenset[object]  # of the global generators
    own: frozenset[object]  # of all else that went on from the first pass to the second
    local: frozenset[object]  # of the generators that a stream's iterator made

    def repeats(self, other: "WorkerRandomness") -> bool:
        return bool(self.seeds & other.seeds or self.own & other.own)


@dataclasses.dataclass(frozen=True)
class RandomnessJob:
    """Reads the same few samples twice. The global generators are seeded alike, so that they hide no other source."""

    keys: list[Any] | None  # None for a stream
    count: int
    batched: bool
    collate: Any  # None unless it has generators of its own

    def __call__(self, dataset: Any, workspace: Heartbeat) -> WorkerRandomness:
        seeds = frozenset(enumerate(map(state_digest, global_generators())))
        unused = set(map(state_digest, held_generators(dataset, self.collate)))
        signs, states, local = list[set[Any]](), list[set[bytes]](), set[bytes]()
        for _ in range(2):
            seed_globals()
            items = self._items(dataset)
            samples = list(itertools.islice(items, self.count))
            signs.append(_by_part([*samples, self.collate(samples)] if self.collate and samples else samples))
            states.append(set(map(state_digest, held_generators(dataset, self.collate))))
            local = set(map(state_digest, held_generators(items))) - states[-1] - unused
            workspace.pulse()
        # What is the same in both passes follows from the samples alone.
        return WorkerRandomness(seeds, frozenset((signs[1] - signs[0]) | (states[1] - states[0])), frozenset(local))

    def _items(self, dataset: Any) -> Iterator[Any]:
        return iter(dataset) if self.keys is None else (fetch_one(dataset, key, self.batched) for key in self.keys)


def _by_part(samples: list[Any]) -> set[Any]:
    digests = list(map(digest, samples))
    return {(path, *(each.get(path) for each in digests)) for path in set().union(*digests)}


def _moves_a_generator(keys: list[Any], batched: bool, dataset: Any, workspace: object) -> bool:
    generators = [*global_generators(), *held_generators(dataset)]
    before = list(map(state_digest, generators))
    for key in keys:
        fetch_one(dataset, key, batched)
    return before != list(map(state_digest, generators))


def uses_randomness(reference: DatasetReader) -> bool:
    """Whether reading a map dataset moves a generator on. Its samples would not show a rare augmentation."""
    keys, batched = (reference.passes.keys or [])[:_WATCHED_SAMPLES], reference.loader.batch_sampler is not None
    return bool(keys and reference.in_workers(1, functools.partial(_moves_a_generator, keys, batched))[0])


class Repeats(NamedTuple):
    holds: tuple[Hold, ...] = ()  # one for each way in which draws repeat
    iterators_alike: bool = False  # a stream's iterators make equal generators in every worker


class RandomnessCheck:
    def __init__(self, reference: DatasetReader, baseline: Settings) -> None:
        self._reference, self._baseline = reference, baseline

    @functools.cached_property
    def unrepaired(self) -> Repeats:
        return self._draw(None)

    @functools.cached_property
    def is_mended(self) -> bool:
        """Whether draws repeat, and do not once the workers are reseeded."""
        if not self.unrepaired.holds:
            return False
        left = self._draw(reseeding_for(self._reference.loader, self._baseline, repeats=True)).holds
        # Where the baseline's workers restart, the repair leaves each epoch as like the last as it was.
        return not (ACROSS_WORKERS in left or (left and not restarts_workers(self._baseline)))

    def _draw(self, repair: Reseeding | None) -> Repeats:
        reference, loader = self._reference, self._reference.loader
        batched = loader.batch_sampler is not None
        collate = loader.collate_fn if batched and held_generators(loader.collate_fn) else None
        may_draw = reference.passes.may_be_random or collate or held_generators(loader.dataset)
        job = RandomnessJob(reference.passes.keys, _SAMPLES if may_draw else _FIXED_SAMPLES, batched, collate)
        one, other = reference.in_workers(2, job, 6, repair)
        holds = [ACROSS_WORKERS] * one.repeats(other)
        if (one.own or reference.has_init) and one.repeats(reference.in_workers(2, job, 7, repair)[0]):
            holds.append(ACROSS_EPOCHS)
        return Repeats(tuple(holds), bool(one.local & other.local))
