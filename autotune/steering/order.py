"""One epoch of a sampler, drawn when the script's own loader would draw it."""

import collections
import time
from collections.abc import Iterator
from typing import Any

from autotune.measure.repairs.reseeding import restore, saved, state_of


class Order:
    """An item is what a loader fetches at once. Items are numbered from the epoch's start.

    The script's own loader draws `lead` items ahead of the loop. More workers need items sooner than that, so what
    those early draws do to the sampler's `generators` is undone if the loop leaves the epoch before they were due.
    Nothing is drawn early beyond its `length`, as a sampler may count its epochs at its end.
    """

    def __init__(self, items: Iterator[Any], lead: int, generators: list[Any], length: int | None = None) -> None:
        self._rest: Iterator[Any] | None = items
        self._lead, self._generators, self._length = lead, generators, length
        self._drawn: collections.deque[Any] = collections.deque()  # and not delivered
        self._before_early: collections.deque[list[Any]] = collections.deque()  # the generators' states
        self._after_early: list[bytes] = []
        self._error: Exception | None = None
        self.delivered = self._draws = self._due = 0
        self.first_draw_seconds = 0.0
        self._fall_due(lead)

    @property
    def is_exhausted(self) -> bool:
        return self._rest is None or self._draws == self._length

    def has(self, number: int) -> bool:
        while self._draws <= number and self._rest is not None:
            if self._draws == self._length and self._draws >= self._due:
                break
            self._draw(self._rest)
        return number - self.delivered < len(self._drawn)

    def __getitem__(self, number: int) -> Any:
        return self._drawn[number - self.delivered]

    def _draw(self, rest: Iterator[Any]) -> None:
        if is_early := bool(self._generators) and self._draws >= self._due:
            self._before_early.append(list(map(saved, self._generators)))
        began = 0.0 if self._draws else time.perf_counter()
        try:
            self._drawn.append(next(rest))
        except Exception as error:  # the script gets it when it is due
            self._rest, self._error = None, None if isinstance(error, StopIteration) else error
        self._draws += 1
        if began:
            self.first_draw_seconds = time.perf_counter() - began
        if is_early:
            self._after_early = list(map(state_of, self._generators))

    def _fall_due(self, count: int) -> None:
        while self._due < count:
            self._due += 1
            if self._before_early:
                self._before_early.popleft()
            self.has(self._due - 1)
        if self._error and self._due >= self._draws:
            error, self._error = self._error, None
            raise error

    def ask(self) -> bool:
        """The loop wants a batch. Returns whether there is one."""
        if not self._lead:
            self._fall_due(self.delivered + 1)
        return bool(self._drawn)

    def expect_delivery(self) -> None:
        """Workers are given one more item as each batch is handed to the loop."""
        self._fall_due(self.delivered + 1 + self._lead)

    def deliver(self) -> Any:
        self.delivered += 1
        return self._drawn.popleft()

    def leave(self) -> None:
        if self._before_early and self._after_early == list(map(state_of, self._generators)):
            for generator, state in zip(self._generators, self._before_early[0], strict=True):
                restore(generator, state)
        self._before_early.clear()
