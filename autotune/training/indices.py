"""An epoch's indices in a real run, drawn when the script's own loader would draw them and dealt out to pools."""

import collections
import dataclasses
import time
from collections.abc import Iterator
from typing import Any

from autotune.safety.checks.samplers import LAST_ITEMS
from autotune.safety.seeding import (
    EpochSeeds,
    SeededIndices,
)


class EpochIndices:
    """One epoch of a sampler, drawn at the moments at which the script's own loader would draw it.

    An item is what a loader fetches at once, and items are numbered from the epoch's start. The script's own loader
    draws `queue_length` items ahead of the loop. More workers need items sooner than that, which only the first
    `early_items` may be.
    """

    def __init__(self, items: Iterator[Any], queue_length: int) -> None:
        self._rest: Iterator[Any] | None = items
        self._queue_length = queue_length
        self._drawn: collections.deque[Any] = collections.deque()  # and not delivered
        self._error: Exception | None = None
        self.early_items = 0.0
        self.delivered = self._draws = 0
        self._due = 0  # the draws that the script's own loader would have made by now
        self.first_draw_seconds = 0.0
        self._advance_due(queue_length)

    @property
    def is_ahead(self) -> bool:
        """Whether items have been drawn that the script's own loader would not have drawn yet."""
        return self._draws > self._due

    def is_near(self, length: int | None) -> bool:
        """Whether the draws have come to the epoch's end, where a sampler may count its epochs."""
        return self._rest is None or (length is not None and self._draws > length - LAST_ITEMS)

    def has(self, number: int) -> bool:
        """Whether the item with this number is there. It is drawn now if it has not been yet, and may be."""
        while self._rest is not None and self._draws <= number and self._draws < max(self._due, self.early_items):
            self._draw(self._rest)
        return number - self.delivered < len(self._drawn)

    def __getitem__(self, number: int) -> Any:
        return self._drawn[number - self.delivered]

    def seeded(self, number: int, seeds: EpochSeeds) -> SeededIndices:
        """Return an item with its seeds, which it keeps if it is loaded again."""
        if type(item := self[number]) is not SeededIndices:
            item = self._drawn[number - self.delivered] = seeds.of(item)
        return item

    def _draw(self, rest: Iterator[Any]) -> None:
        """Draw the sampler's next item."""
        began = 0.0 if self._draws else time.perf_counter()
        try:
            self._drawn.append(next(rest))
        except Exception as error:  # the script gets it when it is due
            self._rest, self._error = None, None if isinstance(error, StopIteration) else error
        self._draws += 1
        if began:
            self.first_draw_seconds = time.perf_counter() - began

    def _advance_due(self, count: int) -> None:
        """Make the draws that the script's own loader has made by its `count`th item, and raise their error."""
        if count > self._due:
            self._due = count
        while self._rest is not None and self._draws < self._due:
            self._draw(self._rest)
        if self._error and self._due >= self._draws:
            error, self._error = self._error, None
            raise error

    def ask(self) -> bool:
        """Note that the loop wants a batch, and return whether there is one."""
        if not self._queue_length:
            self._advance_due(self.delivered + 1)
        return bool(self._drawn)

    def expect_delivery(self) -> None:
        """Draw one more item, as torch does for its workers whenever it hands a batch to the loop."""
        if self._queue_length:
            self._advance_due(self.delivered + 1 + self._queue_length)

    def deliver(self) -> Any:
        """Return the item of the batch that the loop now gets."""
        self.delivered += 1
        return self._drawn.popleft()


@dataclasses.dataclass
class IndexSource:
    """Gives one pool the epoch's items from `number` on, until it is closed."""

    indices: EpochIndices
    number: int
    seeds: EpochSeeds | None
    is_open: bool = True
    has_run_dry: bool = False

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if not (self.is_open and self.indices.has(number := self.number)):
            self.has_run_dry = True
            raise StopIteration
        self.number += 1
        if self.seeds:
            return self.indices.seeded(number, self.seeds)
        return item.item if type(item := self.indices[number]) is SeededIndices else item
