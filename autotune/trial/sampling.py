"""Give each trial samples that earlier ones did not read, from the user's own sampler."""

import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import BatchSampler


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


class Cursor:
    """One pass of a sampler that all trials continue.

    No trial then profits from another's page cache, and a long permutation is drawn only once.
    """

    def __init__(self, sampler: Iterable[Any], skip: int = 0) -> None:
        self._sampler = sampler
        self.length = length_of(sampler)
        self.drawn = skip
        self._pass = itertools.islice(sampler, skip % self.length if self.length else 0, None)

    def take(self, count: int) -> list[Any]:
        """The next `count` items. Fewer only where a sampler of unknown length ends its epoch."""
        taken = list(itertools.islice(self._pass, count))
        if len(taken) < count:
            self._pass = itertools.islice(self._sampler, None)
            if self.length:
                taken += itertools.islice(self._pass, count - len(taken))
        self.drawn += len(taken)
        return taken


def is_plain_batching(loader: Any) -> bool:
    return type(loader.batch_sampler) is BatchSampler


def index_source(loader: Any) -> Any:
    """What a cursor for this loader runs over: single indices where the batching can be redone."""
    return loader.batch_sampler.sampler if is_plain_batching(loader) else loader._index_sampler


class Epochs:
    """Stands in for a loader's sampler: epochs of the real length, drawn from a cursor."""

    def __init__(self, loader: Any, cursor: Cursor) -> None:
        self._original, self._cursor = loader._index_sampler, cursor
        self._plain, self._batched = is_plain_batching(loader), loader.batch_sampler is not None
        self.batches = length_of(self._original)
        self.cut: int | None = None  # ends the next epoch early
        self.sizes: collections.deque[int] = collections.deque()
        vars(loader)["batch_sampler" if self._batched else "sampler"] = self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __len__(self) -> int:
        return len(self._original)

    def __iter__(self) -> Iterator[Any]:
        for number in itertools.count():
            if number in (self.batches, self.cut):
                return
            if self._plain:
                size, length = self._original.batch_size, self._cursor.length
                indices = self._cursor.take(min(size, length - number * size) if length else size)
                last = len(indices) < size
                if not indices or (last and self._original.drop_last):
                    return
            elif taken := self._cursor.take(1):
                indices, last = taken[0], False
            else:
                return
            if self._batched:
                self.sizes.append(length_of(indices) or 1)
            yield indices
            if last:
                return
