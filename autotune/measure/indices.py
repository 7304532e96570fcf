"""One epoch of a sampler, lent to one engine after another."""

import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, RandomSampler

_LONG = 500_000


class Indices:
    """An item is what a loader fetches at once. Each is delivered exactly once, whichever engine loads it."""

    def __init__(self, sampler: Iterable[Any]) -> None:
        self._rest: Iterator[Any] = itertools.chain(sampler)  # drawn no sooner than torch would
        self._recalled: collections.deque[Any] = collections.deque()
        self._lent: collections.deque[Any] = collections.deque()

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        """Lend the next item."""
        self._lent.append(item := self._recalled.popleft() if self._recalled else next(self._rest))
        return item

    def delivered(self) -> Any:
        """The oldest item on loan, whose batch has come. None if a wrapper gives more batches than it loads."""
        return self._lent.popleft() if self._lent else None

    def postpone(self) -> None:
        """Take back what is on loan, for the epoch's end. It is in the page cache now, and would flatter a trial."""
        if self._lent:
            self._rest = _before_last(self._rest, list(self._lent))
        self._lent.clear()

    def put_back(self) -> None:
        """Take back what is on loan, to lend it again next."""
        self._recalled.extendleft(reversed(self._lent))
        self._lent.clear()

    def add(self, item: Any) -> None:
        self._rest = _before_last(self._rest, [item])

    def set_aside(self, count: int) -> list[Any]:
        """The next items, which are postponed."""
        items = list(itertools.islice(self, count))
        self.postpone()
        return items


def _before_last(items: Iterator[Any], extra: list[Any]) -> Iterator[Any]:
    """The last batch may be short, and loops count on it coming last."""
    held = list(itertools.islice(items, 1))
    for item in items:
        yield held.pop()
        held.append(item)
    yield from extra + held


def compact(sampler: Any) -> Any:
    """For a search: the same kind of order, but a long shuffle is not turned into a list.

    Training forks its workers before it draws that list. A search forks after, and every trial would pay for it.
    """
    inner = sampler.sampler if type(sampler) is BatchSampler else None
    if type(inner) is not RandomSampler or inner.replacement or not _LONG < len(inner) == len(inner.data_source):
        return sampler
    return BatchSampler(_shuffled(len(inner), inner.generator), sampler.batch_size, sampler.drop_last)


def _shuffled(count: int, generator: torch.Generator | None) -> Iterator[int]:
    for part in torch.randperm(count, generator=generator).split(2**14):
        yield from part.tolist()
