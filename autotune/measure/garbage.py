"""Time the training process's garbage collections."""

import collections
import contextlib
import gc
import time
from collections.abc import Iterator
from typing import Any

from autotune.measure.places import place_in_stack

_FULL = 2  # the generation that gc.collect() takes
_OFTEN = 3


class Garbage:
    def __init__(self) -> None:
        self.seconds, self._began = 0.0, 0.0
        self._places = collections.Counter[str]()

    @property
    def place(self) -> str:
        """The user's line that calls for full collections. Those that Python starts itself fall anywhere."""
        return next((place for place, count in self._places.most_common(1) if count >= _OFTEN), "")

    def _note(self, phase: str, about: dict[str, Any]) -> None:
        if phase == "start":
            self._began = time.perf_counter()
            return
        self.seconds += time.perf_counter() - self._began
        if about["generation"] == _FULL:
            self._places[place_in_stack()] += 1

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        gc.callbacks.append(self._note)
        try:
            yield
        finally:
            gc.callbacks.remove(self._note)
