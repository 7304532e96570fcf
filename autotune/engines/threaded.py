"""The engine of a loader whose workers are threads, as MONAI's can be."""

import dataclasses
import multiprocessing
import threading
from typing import Any

from autotune.engines.stock import Engine
from autotune.settings import Settings


def has_thread_workers(loader: Any) -> bool:
    worker = getattr(loader.multiprocessing_context, "Process", None)
    return isinstance(worker, type) and issubclass(worker, threading.Thread)


class ThreadedEngine(Engine):
    fixed = ("persistent_workers", "worker_threads")
    has_processes = False

    @staticmethod
    def retune(loader: Any, settings: Settings) -> None:
        # The workers share this process's thread pools, and must leave them alone.
        Engine.retune(loader, dataclasses.replace(settings, worker_threads=None, persistent_workers=False))

    @staticmethod
    def processes(loader: Any) -> Any:
        return multiprocessing.get_context()

    def workers(self) -> list[Any]:
        return []
