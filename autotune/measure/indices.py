"""One epoch of a sampler, lent to one engine after another."""

import collections
import dataclasses
import itertools
import math
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, RandomSampler

_LONG = 500_000


@dataclasses.dataclass
class Draws:
    """What a sampler has taken, in seconds."""

    first: float = math.inf  # the least of any epoch, as the very first may also set things up
    later: float = 0.0
    count: int = 0

    def timed(self, sampler: Iterable[Any]) -> Iterator[Any]:
        began = time.thread_time(), time.perf_counter()
        for number, item in enumerate(sampler):
            if number:  # by the CPU's clock, which leaves out waiting for a core beside the workers
                self.later, self.count = self.later + time.thread_time() - began[0], self.count + 1
            else:
                self.first = min(self.first, time.perf_counter() - began[1])
            yield item
            began = time.thread_time(), 0.0


class Indices:
    """An item is what a loader fetches at once. Each is delivered exactly once, whichever engine loads it."""

    def __init__(self, sampler: Iterable[Any]) -> None:
        self._rest: Iterator[Any] = itertools.chain(sampler)  # drawn no sooner than torch would
        self._recalled: collections.deque[Any] = collections.deque()
        self._lent: collections.deque[Any] = collections.deque()
        self.has_begun = False

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        """Lend the next item."""
        self._lent.append(item := self._recalled.popleft() if self._recalled else next(self._rest))
        self.has_begun = True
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
