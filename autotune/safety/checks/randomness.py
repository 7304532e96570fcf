"""See whether workers repeat each other's random numbers, or their own in every epoch."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from autotune.config.settings import Settings, restarts_workers
from autotune.loading.generators import global_generators, held_generators, state_digest
from autotune.measure.heartbeat import Heartbeat
from autotune.measure.records import Constraint
from autotune.safety.checks.reading import DatasetReader, fetch_one, seed_globals
from autotune.safety.comparison import digest
from autotune.safety.policy import MORE_WORKERS, RESTARTS
from autotune.safety.seeding import Reseeding, reseeding_for

_SAMPLES = 10
_WATCHED_SAMPLES = 4
_FIXED_SAMPLES = 2  # without randomness, a sample may still depend on how often it has been read
_FIX = (
    "Draw from the global generators of torch, NumPy or Python, or seed your own in each worker from "
    "torch.utils.data.get_worker_info().seed."
)
ACROSS_WORKERS = Constraint(
    MORE_WORKERS, f"Every worker would draw the same random numbers, or count from the same start. {_FIX}"
)
ACROSS_EPOCHS = Constraint(
    RESTARTS,
    "Each epoch's workers would start from the same state, and repeat the last epoch's random numbers, counts or "
    f"order. {_FIX}",
)


@dataclasses.dataclass(frozen=True)
class WorkerRandomness:
    """Hashes of the random numbers that one worker draws. Two workers that share a hash draw alike."""

    seeds: frozenset[object]  # of the global generators
    own: frozenset[object]  # of all else that went on from the first pass to the second
    local: frozenset[object]  # of the generators that a stream's iterator made

    def repeats(self, other: "WorkerRandomness") -> bool:
        return bool(self.seeds & other.seeds or self.own & other.own)


@dataclasses.dataclass(frozen=True)
class RandomnessJob:
    """A job that reads the same few samples twice, to see which random state moves on between the reads.

    The global generators are seeded alike each time, so that they hide no other source.
    """

    indices: list[Any] | None  # None for a stream
    count: int
    batched: bool
    collate: Any  # None unless it has generators of its own

    def __call__(self, dataset: Any, heartbeat: Heartbeat) -> WorkerRandomness:
        seeds = frozenset(enumerate(map(state_digest, global_generators())))
        unused = set(map(state_digest, held_generators(dataset, self.collate)))
        contents, states, local = list[set[Any]](), list[set[bytes]](), set[bytes]()
        for _ in range(2):
            seed_globals()
            items = self._items(dataset)
            samples = list(itertools.islice(items, self.count))
            contents.append(_by_part([*samples, self.collate(samples)] if self.collate and samples else samples))
            states.append(set(map(state_digest, held_generators(dataset, self.collate))))
            local = set(map(state_digest, held_generators(items))) - states[-1] - unused
            heartbeat.beat()
        # What is the same in both passes follows from the samples alone.
        return WorkerRandomness(
            seeds, frozenset((contents[1] - contents[0]) | (states[1] - states[0])), frozenset(local)
        )

    def _items(self, dataset: Any) -> Iterator[Any]:
        return (
            iter(dataset) if self.indices is None else (fetch_one(dataset, key, self.batched) for key in self.indices)
        )


def _by_part(samples: list[Any]) -> set[Any]:
    """Return one value for each part of the samples, which stands for that part in all of them."""
    digests = list(map(digest, samples))
    return {(path, *(each.get(path) for each in digests)) for path in set().union(*digests)}


def _moves_a_generator(indices: list[Any], batched: bool, dataset: Any, heartbeat: object) -> bool:
    """Whether fetching these samples draws from a global generator, or from one that the dataset holds."""
    generators = [*global_generators(), *held_generators(dataset)]
    before = list(map(state_digest, generators))
    for key in indices:
        fetch_one(dataset, key, batched)
    return before != list(map(state_digest, generators))


def uses_randomness(reader: DatasetReader) -> bool:
    """Whether reading a map dataset moves any generator on. Its samples alone would not show a rare augmentation."""
    indices, batched = (reader.reference.indices or [])[:_WATCHED_SAMPLES], reader.loader.batch_sampler is not None
    return bool(indices and reader.in_workers(1, functools.partial(_moves_a_generator, indices, batched))[0])


class Repeats(NamedTuple):
    """The ways in which a loader's workers repeat random numbers."""

    constraints: tuple[Constraint, ...] = ()  # one for each way in which draws repeat
    iterators_alike: bool = False  # a stream's iterators make equal generators in every worker


class RandomnessCheck:
    """Finds out whether workers repeat random numbers, and whether reseeding them cures that."""

    def __init__(self, reader: DatasetReader, baseline: Settings) -> None:
        self._reader, self._baseline = reader, baseline

    @functools.cached_property
    def unrepaired(self) -> Repeats:
        """What repeats without reseeding."""
        return self._draw(None)

    @functools.cached_property
    def is_mended(self) -> bool:
        """Whether draws repeat, and do not once the workers are reseeded."""
        if not self.unrepaired.constraints:
            return False
        left = self._draw(reseeding_for(self._reader.loader, self._baseline, repeats=True)).constraints
        # Where the baseline's workers restart, the repair leaves each epoch as like the last as it was.
        return not (ACROSS_WORKERS in left or (left and not restarts_workers(self._baseline)))

    def _draw(self, reseed: Reseeding | None) -> Repeats:
        """Load the same samples in two workers and again in a new epoch, and say which random numbers repeat."""
        reader, loader = self._reader, self._reader.loader
        batched = loader.batch_sampler is not None
        collate = loader.collate_fn if batched and held_generators(loader.collate_fn) else None
        may_draw = reader.reference.may_be_random or collate or held_generators(loader.dataset)
        job = RandomnessJob(reader.reference.indices, _SAMPLES if may_draw else _FIXED_SAMPLES, batched, collate)
        one, other = reader.in_workers(2, job, 6, reseed)
        constraints = [ACROSS_WORKERS] if one.repeats(other) else []
        if (one.own or reader.has_init) and one.repeats(reader.in_workers(2, job, 7, reseed)[0]):
            constraints.append(ACROSS_EPOCHS)
        return Repeats(tuple(constraints), bool(one.local & other.local))
