"""The meter: a log of when batches were asked for and when they came. It steers nothing."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from autotune.measure.garbage import Garbage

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
        self.garbage = Garbage()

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
