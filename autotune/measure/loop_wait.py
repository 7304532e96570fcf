"""Time the training loop's own wait, where a thread reads the loader ahead and passes its batches through a queue."""

import functools
import queue
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

from autotune.loading.objects import is_autotune_file, package_of


class LoopWaitTimer:
    """Adds up the time that the thread `loop_thread()` spends in `get()` of the reading thread's queues."""

    def __init__(self, loop_thread: Callable[[], int | None]) -> None:
        self._loop_thread = loop_thread
        self.seconds = 0.0
        self.is_known = False  # the loop has taken from such a queue

    def follow_queues(self) -> None:
        """Time the queues that the calling thread can reach. Call it from the reading thread, in each epoch."""
        for each in _reachable_objects():
            if issubclass(type(each), queue.Queue) and not hasattr(each, "_autotune_timer"):
                each._autotune_timer, each.__class__ = self, _timed_class(each.__class__)

    def time(self, get: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Call a queue's own `get`, and time it if the loop is the caller."""
        if threading.get_ident() != self._loop_thread():
            return get(*arguments, **options)
        began = time.perf_counter()
        try:
            return get(*arguments, **options)
        finally:
            self.seconds, self.is_known = self.seconds + time.perf_counter() - began, True


@functools.cache
def _timed_class(cls: Any) -> type:
    """Return a subclass of a queue's class whose `get` is timed. A wrapper on the queue itself would make a cycle."""

    def get(self: Any, *arguments: Any, **options: Any) -> Any:
        return self._autotune_timer.time(cls.get, self, *arguments, **options)

    return type(cls.__name__, (cls,), {"get": get, "__module__": cls.__module__})


def _reachable_objects() -> Iterator[Any]:
    """Yield the variables and the attributes of `self` in the calling thread's stack, outside torch and autotune."""
    frame: types.FrameType | None = sys._getframe()
    while frame:
        code = frame.f_code
        if not is_autotune_file(code.co_filename) and package_of(code.co_filename) != "torch":
            yield from list(frame.f_locals.values())
            yield from list(getattr(frame.f_locals.get("self"), "__dict__", {}).values())
            yield from (frame.f_globals.get(name) for name in code.co_names)
        frame = frame.f_back
