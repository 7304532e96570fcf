"""A thread that gives up on workers that have died, hang, or are using up the memory."""

import functools
import logging
import threading
import time
import weakref

from autotune.loading.live_engine import LiveEngine
from autotune.profiles import limits

SHORT_OF_MEMORY = "memory ran short"
_POLL_SECONDS = 0.2

_log = logging.getLogger("autotune")


class WorkerWatchdog:
    """Watches all the live engines of a process."""

    def __init__(self) -> None:
        self._limits: weakref.WeakKeyDictionary[LiveEngine, tuple[float, bool]] = weakref.WeakKeyDictionary()
        self._memory = limits.SystemMemory()
        threading.Thread(target=self._poll, name="autotune-watchdog", daemon=True).start()

    def watch(self, engine: LiveEngine, timeout: float, is_wider: bool) -> None:
        """Give the engine up after a wait of `timeout` seconds, or if memory runs short and it `is_wider`."""
        self._limits[engine] = timeout, is_wider

    def _poll(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            try:
                self._look()
            except Exception:  # the loop may start or stop an engine at any moment
                _log.debug("The watchdog could not look at the workers, and tries again.", exc_info=True)

    def _look(self) -> None:
        """Give up each engine whose worker has died or hangs, or whose added workers leave too little memory."""
        for engine, (timeout, is_wider) in list(self._limits.items()):
            if engine.fault or not engine.workers():
                continue
            if engine.has_lost_a_worker():
                engine.give_up("a worker died")
            elif (asked_at := engine.asked_at) and time.perf_counter() - asked_at > timeout:
                engine.give_up(f"no batch came for {timeout:.0f} s")
            elif is_wider and self._memory.free() < self._memory.reserve:
                engine.give_up(SHORT_OF_MEMORY)


@functools.cache
def watchdog(pid: int) -> WorkerWatchdog:
    """Return the watchdog of the process with this id. A forked process needs its own, as threads are not inherited."""
    return WorkerWatchdog()
