"""Make the thread knobs take effect in libraries that are already loaded."""

import dataclasses
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

_BLAS_VARIABLES = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS", "NUMEXPR_NUM_THREADS")


@functools.lru_cache(maxsize=1)
def _scan(modules_loaded: int) -> list[Any]:
    # Scanning takes milliseconds. Keyed so, forked workers reuse it until something new is imported.
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().lib_controllers)


def _pools(*kinds: str) -> list[Any]:
    import threadpoolctl  # noqa: F401  (counted among the modules before the key is taken)

    return [pool for pool in _scan(len(sys.modules)) if pool.user_api in kinds]


def _resize(pools: list[Any], count: int) -> None:
    for pool in pools:
        # Resizing OpenBLAS after a fork starts its spinning threads, even for the same count.
        if pool.num_threads != count:
            pool.set_num_threads(count)


def set_process_threads(count: int) -> None:
    """Set torch, OpenMP and BLAS threads in the training process."""
    import torch

    torch.set_num_threads(count)
    _resize(_pools("blas", "openmp"), count)


def set_worker_threads(count: int) -> None:
    """Set BLAS and OpenCV threads in a worker. torch stays at one: more would hang after a fork."""
    import torch

    # The variables reach libraries that the dataset imports later.
    os.environ.update(dict.fromkeys((*_BLAS_VARIABLES, "OPENCV_FOR_THREADS_NUM"), str(count)))
    _resize(pools := _pools("blas"), count)
    for pool in pools if count == 1 else ():
        # OpenBLAS has just started threads that it will not use, and they would spin for a tenth of a second.
        getattr(pool.dynlib, "blas_thread_shutdown_", int)()
    if cv2 := sys.modules.get("cv2"):
        # 0 also means one thread, and does not wait for pool threads that a fork left behind.
        cv2.setNumThreads(0 if count == 1 else count)
    torch.set_num_threads(1)


def inherited_worker_threads() -> int | None:
    """The pool size that workers have when nothing sets it. None if the libraries differ."""
    counts = {pool.num_threads for pool in _pools("blas")}
    if cv2 := sys.modules.get("cv2"):
        counts.add(cv2.getNumThreads())
    return int(counts.pop()) if len(counts) == 1 else None


@dataclasses.dataclass(frozen=True)
class TuningInfo:
    """What a loader had before it was tuned, and what the search knows of it."""

    workers: int
    persistent: bool
    searched: str | None = None  # the class of the dataset that the search had. Empty if the profile does not say
    checked: bool = False
    reseed: bool = False
    trusts_stream: bool = False
    boosted_for: str = ""  # the class of the dataset that its boosts were checked on. Empty if the profile does not say
    unboosted: tuple[tuple[str, Any], ...] = ()  # the plain values of the knobs that differ with the boosts


@dataclasses.dataclass(frozen=True)
class WorkerInit:
    """A picklable `worker_init_fn`: the worker's threads, then the user's own function, then any repair.

    Frameworks that rebuild a loader keep this object, so it also carries what a search and the safeguards must know.
    """

    threads: int | None
    then: Callable[[int], None] | None = None
    fixed: frozenset[str] = frozenset()
    train: bool = True
    origin: TuningInfo | None = None
    after: Callable[[], None] | None = None
    boosts: tuple[tuple[str, Any], ...] = ()

    def __call__(self, worker_id: int) -> None:
        if self.threads:
            set_worker_threads(self.threads)
        if self.then is not None:
            self.then(worker_id)
        elif os.environ.get("PL_SEED_WORKERS") == "1":
            # Lightning adds its seeding only to loaders that have no worker_init_fn.
            for package in ("lightning.fabric", "lightning_fabric"):
                if seeding := sys.modules.get(f"{package}.utilities.seed"):
                    seeding.pl_worker_init_function(worker_id)
                    break
        if self.after:
            self.after()


def user_init_fn(worker_init_fn: Any) -> Any:
    """The user's part of a loader's `worker_init_fn`."""
    return worker_init_fn.then if isinstance(worker_init_fn, WorkerInit) else worker_init_fn
