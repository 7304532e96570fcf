"""See whether workers repeat each other's random numbers, or their own in every epoch."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from autotune.holds import MORE_WORKERS, RESTARTS, Hold
from autotune.measure.check.digests import digest
from autotune.measure.check.reading import fetch_one, seed_alike
from autotune.measure.repairs.reseeding import global_generators, held_generators, state_of
from autotune.measure.workspace import Workspace

_FIX = (
    "Draw from the global generators of torch, NumPy or Python, or seed your own in each worker from "
    "torch.utils.data.get_worker_info().seed."
)
ACROSS_WORKERS = Hold(MORE_WORKERS, f"Every worker would draw the same random numbers. {_FIX}")
ACROSS_EPOCHS = Hold(
    RESTARTS,
    "Each epoch's workers would start from the same state, and repeat the last epoch's random numbers or order. "
    f"{_FIX}",
)


@dataclasses.dataclass(frozen=True)
class Draws:
    """Signs of one worker's randomness. Two workers that share a sign draw alike."""

    seeds: frozenset[object]  # of the global generators
    own: frozenset[object]  # of all else that went on from the first pass to the second
    local: frozenset[object]  # of the generators that a stream's iterator made

    def repeats(self, other: "Draws") -> bool:
        return bool(self.seeds & other.seeds or self.own & other.own)


@dataclasses.dataclass(frozen=True)
class DrawJob:
    """Reads the same few samples twice. The global generators are seeded alike, so that they hide no other source."""

    keys: list[Any] | None  # None for a stream
    count: int
    batched: bool
    collate: Any  # None unless it has generators of its own

    def __call__(self, dataset: Any, workspace: Workspace) -> Draws:
        seeds = frozenset(enumerate(map(state_of, global_generators())))
        if not self.count:
            return Draws(seeds, frozenset(), frozenset())
        unused = set(map(state_of, held_generators(dataset, self.collate)))
        signs, states, local = list[set[Any]](), list[set[bytes]](), set[bytes]()
        for _ in range(2):
            seed_alike()
            items = self._items(dataset)
            samples = list(itertools.islice(items, self.count))
            signs.append(_by_part([*samples, self.collate(samples)] if self.collate and samples else samples))
            states.append(set(map(state_of, held_generators(dataset, self.collate))))
            local = set(map(state_of, held_generators(items))) - states[-1] - unused
            workspace.pulse()
        # What is the same in both passes follows from the samples alone.
        return Draws(seeds, frozenset((signs[1] - signs[0]) | (states[1] - states[0])), frozenset(local))

    def _items(self, dataset: Any) -> Iterator[Any]:
        return iter(dataset) if self.keys is None else (fetch_one(dataset, key, self.batched) for key in self.keys)


def _by_part(samples: list[Any]) -> set[Any]:
    digests = list(map(digest, samples))
    return {(path, *(each.get(path) for each in digests)) for path in set().union(*digests)}
