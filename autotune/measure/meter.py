"""The meter: a log of when a search's batches were asked for and when they came. It changes nothing."""

import collections
import contextlib
import gc
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.optim.optimizer import register_optimizer_step_post_hook

from autotune.loading.hooks import BACKWARD_HOOK, GRAD_HOOK, OPTIMIZER_HOOK
from autotune.loading.objects import current_user_line

_FULL = 2  # the generation that gc.collect() takes
_OFTEN = 3  # full collections at one line, which show that the line calls for them


class GcTimer:
    """Adds up the time of the training process's garbage collections."""

    def __init__(self) -> None:
        self.seconds, self._began = 0.0, 0.0
        self._places = collections.Counter[str]()

    @property
    def place(self) -> str:
        """The user's `file:line` that calls for full collections, or "". Those that Python starts fall anywhere."""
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
    """One entry of the meter's log."""

    kind: str
    loader: str  # empty for what the loop itself did
    asked: float  # when the loop asked for it, and when it came
    came: float
    samples: int = 0
    whole: bool = False  # at an END: the pass ran from its start on one set of settings, and was not cut short


class Meter:
    """Logs the events of all loaders of a process, in order."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.clock = clock
        self.events: list[Event] = []
        self.backwards = 0
        self.has_optimizer = False
        self.gc_timer = GcTimer()

    def note(self, kind: str, loader: str, asked: float, samples: int = 0, whole: bool = False) -> None:
        """Log an event that was asked for at the time `asked`, and has happened now."""
        self.events.append(Event(kind, loader, asked, self.clock(), samples, whole))

    @contextlib.contextmanager
    def watching(self, on_backward: Callable[[], None] = lambda: None) -> Iterator[None]:
        """In the block, also log the loop's gradients and optimizer steps, and time its garbage collections."""

        def after_backward() -> None:
            self.backwards += 1
            self.note(BACKWARD, "", self.clock())
            on_backward()

        def after_optimizer() -> None:
            self.has_optimizer = True

        listeners = {BACKWARD_HOOK: after_backward, GRAD_HOOK: after_backward, OPTIMIZER_HOOK: after_optimizer}
        with contextlib.ExitStack() as stack:
            for hook, listener in listeners.items():
                hook.add(listener)
                stack.callback(hook.remove, listener)
            stack.enter_context(self.gc_timer.watching())
            stack.enter_context(register_optimizer_step_post_hook(lambda *_: self.note(UPDATE, "", self.clock())))
            yield
