"""A thread that gives up on workers that have died, hang, or are using up the memory."""

import contextlib
import functools
import os
import threading
import time
import weakref

from autotune.loading.live_engine import LiveEngine
from autotune.profiles.limits import SystemMemory

SHORT_OF_MEMORY = "memory ran short"
_SECONDS = 0.2
_LEAST_FREE, _ENOUGH_FREE = 0.05, 2**31  # a share of the memory, and bytes


class WorkerWatchdog:
    def __init__(self) -> None:
        # Each engine's patience, and whether it needs more memory than the script's own would.
        self._terms: weakref.WeakKeyDictionary[LiveEngine, tuple[float, bool]] = weakref.WeakKeyDictionary()
        self._memory = SystemMemory()
        threading.Thread(target=self._patrol, name="autotune-watchdog", daemon=True).start()

    def watch(self, engine: LiveEngine, patience: float, is_wider: bool) -> None:
        self._terms[engine] = patience, is_wider

    def _patrol(self) -> None:
        while True:
            time.sleep(_SECONDS)
            with contextlib.suppress(Exception):  # the loop may start or stop an engine at any moment
                self._look()

    def _look(self) -> None:
        for engine, (patience, is_wider) in list(self._terms.items()):
            if engine.fault or not engine.workers():
                continue
            if engine.has_lost_a_worker():
                engine.give_up("a worker died")
            elif (asked_at := engine.asked_at) and time.perf_counter() - asked_at > patience:
                engine.give_up(f"no batch came for {patience:.0f} s")
            elif is_wider and self._memory.free() < min(_ENOUGH_FREE, _LEAST_FREE * self._memory.total):
                engine.give_up(SHORT_OF_MEMORY)


@functools.cache
def _of_process(pid: int) -> WorkerWatchdog:
    return WorkerWatchdog()


def watchdog() -> WorkerWatchdog:
    return _of_process(os.getpid())
