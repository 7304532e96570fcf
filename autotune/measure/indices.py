"""One epoch of a sampler, lent to one engine after another."""

import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import Any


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

    def recall(self, *, postpone: bool) -> None:
        """Take back what is on loan. It is lent again next, or with `postpone` at the epoch's end.

        A search postpones: the last engine has pulled those samples into the page cache, which would flatter the next.
        """
        if not postpone:
            self._recalled.extendleft(reversed(self._lent))
        elif self._lent:
            self._rest = _before_last(self._rest, list(self._lent))
        self._lent.clear()

    def add(self, item: Any) -> None:
        self._rest = _before_last(self._rest, [item])

    def set_aside(self, count: int) -> list[Any]:
        """The next items, which are postponed."""
        items = list(itertools.islice(self, count))
        self.recall(postpone=True)
        return items


def _before_last(items: Iterator[Any], extra: list[Any]) -> Iterator[Any]:
    """The last batch may be short, and loops count on it coming last."""
    held = list(itertools.islice(items, 1))
    for item in items:
        yield held.pop()
        held.append(item)
    yield from extra + held
