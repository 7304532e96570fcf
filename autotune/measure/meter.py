"""Time the training process's garbage collections."""

import collections
import contextlib
import functools
import gc
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from autotune.loading.objects import current_user_line

_FULL = 2  # the generation that gc.collect() takes
_OFTEN = 3


class GcTimer:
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
            self._places[current_user_line()] += 1

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        gc.callbacks.append(self._note)
        try:
            yield
        finally:
            gc.callbacks.remove(self._note)


# A pass over a loader starts, gives batches, perhaps restarts with other settings, and ends.
START, RESTART, BATCH, END = "start", "restart", "batch", "end"
# The loop computed gradients; it stepped an optimizer.
BACKWARD, UPDATE = "backward", "update"


class Event(NamedTuple):
    kind: str
    loader: str  # empty for what the loop itself did
    asked: float
    came: float
    samples: int = 0
    whole: bool = False  # at an END: the pass ran from its start on one set of settings, and was not cut short


class Meter:
    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.clock = clock
        self.events: list[Event] = []
        self.backwards = 0
        self.has_optimizer = False
        self.garbage = GcTimer()

    def note(self, kind: str, loader: str, asked: float, samples: int = 0, whole: bool = False) -> None:
        self.events.append(Event(kind, loader, asked, self.clock(), samples, whole))

    @contextlib.contextmanager
    def watching(self, on_backward: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Also see the loop's garbage collections, and its gradients and updates, which show its role and period."""

        def after_backward() -> None:
            self.backwards += 1
            self.note(BACKWARD, "", self.clock())
            on_backward()

        with (
            self.garbage.watching(),
            _followed(torch.autograd, "backward", after_backward),
            _followed(torch.autograd, "grad", after_backward),
            _followed(torch.optim.Optimizer, "__init__", lambda: setattr(self, "has_optimizer", True)),
            register_optimizer_step_post_hook(lambda *_: self.note(UPDATE, "", self.clock())),
        ):
            yield


@contextlib.contextmanager
def _followed(owner: Any, name: str, action: Callable[[], None]) -> Iterator[None]:
    real = getattr(owner, name)

    @functools.wraps(real)
    def followed(*arguments: Any, **options: Any) -> Any:
        result = real(*arguments, **options)
        if not torch.compiler.is_compiling():
            action()
        return result

    setattr(owner, name, followed)
    try:
        yield
    finally:
        setattr(owner, name, real)
