"""See whether a call of the user's does more than give its result, and which files it reads."""

import os
import pickle
import threading
from collections.abc import Callable
from typing import Any

import torch

from autotune.loading.audit_events import LISTINGS, AuditListener
from autotune.loading.cache.files import Files, stamp_of
from autotune.loading.generators import generator_state, global_generators

# A call that uses one of these cannot be repeated, although it leaves all known generators as they were. They give new
# entropy, the time or the worker's number; read or set a generator's state; or write into a buffer.
UNREPEATABLE = (
    *("os:urandom", "random:_urandom", "random:Random.seed", "time:time", "time:time_ns"),
    *("cv2:randu", "cv2:randn", "cv2:randShuffle"),
    *("random:getstate", "numpy.random:get_state", "torch:get_rng_state", "torch:initial_seed"),
    *("random:seed", "numpy.random:seed", "torch:manual_seed", "torch.random:manual_seed"),
    *("random:setstate", "numpy.random:set_state", "torch:set_rng_state"),
    "torch.utils.data:get_worker_info",
    *("sys:stdout.write", "sys:stderr.write", "logging:Logger.handle"),
)
_thread = threading.local()


def noting_use(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function of `UNREPEATABLE`, so that a `CallWatch` learns of its use."""

    def wrapper(*arguments: Any, **options: Any) -> Any:
        if watch := getattr(_thread, "watch", None):
            watch.has_effect = True
        return function(*arguments, **options)

    return wrapper


def _comparable_state(generator: Any) -> object:
    state = generator_state(generator)
    if isinstance(state, torch.Tensor):
        return state.numpy().tobytes()
    return pickle.dumps(state) if isinstance(state, dict) else state


def _count_of_writes() -> bytes:
    """Return the kernel's count of this thread's writes, which includes those of native code. Empty if it has none."""
    try:
        descriptor = os.open("/proc/thread-self/io", os.O_RDONLY)
    except OSError:
        return b""
    try:
        return os.read(descriptor, 512).partition(b"syscw:")[2].partition(b"\n")[0]
    finally:
        os.close(descriptor)


class CallWatch(AuditListener):
    """Watches the call in its `with` block, and adds the files that it reads to `files`.

    `generators` are those that the call can reach, beside the global ones.
    """

    def __init__(self, generators: list[Any], files: Files) -> None:
        self._generators, self._files = [*global_generators(), *generators], files
        self.has_drawn = self.has_effect = False

    def __enter__(self) -> None:
        self._states, self._writes = list(map(_comparable_state, self._generators)), _count_of_writes()
        _thread.watch = self
        super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__()
        _thread.watch = None
        self.has_drawn = self._states != list(map(_comparable_state, self._generators))
        self.has_effect |= self._writes != _count_of_writes()

    def see(self, event: str, arguments: tuple[Any, ...]) -> None:
        is_read = event in LISTINGS or (event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if not is_read:
            self.has_effect = True
        elif not isinstance(arguments[0], int) and (path := os.fsdecode(arguments[0] or ".")) not in self._files:
            self._files[path] = stamp_of(path)
