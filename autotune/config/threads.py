"""Make the thread knobs take effect in libraries that are already loaded."""

import functools
import os
import sys
from typing import Any

_BLAS_VARIABLES = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS", "NUMEXPR_NUM_THREADS")


@functools.lru_cache(maxsize=1)
def _scan(modules_loaded: int) -> list[Any]:
    """Find the thread pools of all loaded libraries.

    That takes milliseconds, so the result is cached until another module is imported. Forked workers inherit it.
    """
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().lib_controllers)


def _pools(*kinds: str) -> list[Any]:
    """Return threadpoolctl's controllers for the loaded thread pools of these kinds, such as "blas"."""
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
    for pool in pools:
        if count == 1 and hasattr(pool.dynlib, "blas_thread_shutdown_"):
            # OpenBLAS has just started threads that it will not use, and they would spin for a tenth of a second.
            pool.dynlib.blas_thread_shutdown_()
    if cv2 := sys.modules.get("cv2"):
        # 0 also means one thread, and does not wait for pool threads that a fork left behind.
        cv2.setNumThreads(0 if count == 1 else count)
    torch.set_num_threads(1)


def inherited_worker_threads() -> int | None:
    """Return the BLAS and OpenCV threads that a worker has by default, or None if the libraries differ."""
    counts = {pool.num_threads for pool in _pools("blas")}
    if cv2 := sys.modules.get("cv2"):
        counts.add(cv2.getNumThreads())
    return int(counts.pop()) if len(counts) == 1 else None
