"""Have each worker time its own loading, and summarise what they wrote."""

import contextlib
import dataclasses
import mmap
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from torch.utils.data import Subset, get_worker_info
from torch.utils.data._utils import fetch

from autotune import limits
from autotune.trial.link import pulse, report_stacks
from autotune.trial.messages import Loads

_TIMES = ("worker", "start", "end", "cpu", "blocked", "total", "collate")
_ROW = np.dtype([(name, "f8") for name in (*_TIMES, "private", "anonymous", "read", "threads", "cpus")])
_UNSAMPLED: tuple[float, ...] = (-1.0,) * 5
_QUANTILES = 256


class Stopwatch:
    """Splits this thread's time into running, waiting for a core, and blocked."""

    def __init__(self) -> None:
        self._schedule = None
        with contextlib.suppress(OSError):
            self._schedule = open("/proc/thread-self/schedstat", "rb", buffering=0)  # noqa: SIM115

    def _queued(self) -> float:
        return int(os.pread(self._schedule.fileno(), 80, 0).split()[1]) / 1e9 if self._schedule else 0.0

    def start(self) -> None:
        self._queue, self._cpu, self.started = self._queued(), time.process_time(), time.perf_counter()

    def stop(self) -> tuple[float, float]:
        """CPU seconds and blocked seconds."""
        self.stopped, cpu = time.perf_counter(), time.process_time() - self._cpu
        return cpu, max(0.0, self.stopped - self.started - cpu - (self._queued() - self._queue))


def bytes_read() -> int:
    process = psutil.Process()
    if not hasattr(process, "io_counters"):
        return 0
    counters = process.io_counters()
    return int(max(counters.read_bytes, getattr(counters, "read_chars", 0)))  # mapped files make no read calls


def _own_state() -> tuple[float, ...]:
    process = psutil.Process()
    rollup = Path("/proc/self/smaps_rollup")
    if rollup.exists():
        sizes = {line.split(":")[0]: line.split()[1] for line in rollup.read_text().splitlines()[1:]}
        # Mapped files and the batches in shared memory are not the worker's own growth.
        anonymous = int(sizes["Anonymous"]) * 1024
        private = min(anonymous, (int(sizes["Private_Dirty"]) - int(sizes.get("Pss_Shmem", 0))) * 1024)
    else:
        private = anonymous = process.memory_info().rss
    return max(0, private), anonymous, bytes_read(), process.num_threads(), limits.allowed_cpus()


class _Abandoned(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Recorder:
    """A `worker_init_fn` that runs the real one and then logs every batch that the worker loads."""

    path: str
    then: Callable[[int], None]

    def __call__(self, worker_id: int) -> None:
        report_stacks()
        self.then(worker_id)
        log = _WorkerLog(self.path, worker_id)
        fetcher: Any
        for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
            fetcher.fetch = log.timed(fetcher.fetch)


class _WorkerLog:
    def __init__(self, path: str, worker: int) -> None:
        self._file = open(path, "ab", buffering=0)  # noqa: SIM115  (for the worker's life)
        with open(path + ".stop", "rb") as flag:
            self._stop = mmap.mmap(flag.fileno(), 1, access=mmap.ACCESS_READ)
        self._worker, self._batches, self._next_look = worker, 0, 0.0
        self._watch, self._cpu_so_far, self._collate = Stopwatch(), time.process_time(), 0.0

    def _until_stopped(self, items: Iterable[Any]) -> Iterator[Any]:
        # A trial ends between samples. Killing the worker could leave a lock held or a cache file torn.
        stop = self._stop
        for item in items:
            if stop[0]:
                raise _Abandoned
            yield item

    def _prepare(self, fetcher: Any) -> None:
        collate = fetcher.collate_fn

        def timed_collate(samples: Any) -> Any:
            began = time.thread_time()
            batch = collate(samples)
            self._collate = time.thread_time() - began
            return batch

        fetcher.collate_fn = timed_collate
        if hasattr(fetcher, "dataset_iter"):
            fetcher.dataset_iter = self._until_stopped(fetcher.dataset_iter)
        else:
            dataset = fetcher.dataset
            while type(dataset) is Subset:
                dataset = dataset.dataset
            fetcher.by_sample = fetcher.auto_collation and not getattr(dataset, "__getitems__", None)
            fetcher.by_sample &= fetcher.dataset is dataset or type(fetcher.dataset.dataset) is not Subset
        fetcher.prepared = True

    def timed(self, original: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        info = get_worker_info()

        def timed_fetch(fetcher: Any, indices: Any) -> Any:
            if info is None or fetcher.dataset is not info.dataset:  # a loader inside the dataset
                return original(fetcher, indices)
            if not hasattr(fetcher, "prepared"):
                self._prepare(fetcher)
            self._watch.start()
            batch = original(fetcher, self._until_stopped(indices) if vars(fetcher).get("by_sample") else indices)
            self._write(*self._watch.stop())
            return batch

        return timed_fetch

    def _write(self, cpu: float, blocked: float) -> None:
        self._batches += 1
        total, state = time.process_time() - self._cpu_so_far, _UNSAMPLED
        # Reading the memory map is dear: one worker does it, at doubling distances.
        if self._worker == 0 and self._batches.bit_count() == 1 and time.perf_counter() > self._next_look:
            state = _own_state()
            self._next_look = time.perf_counter() + 5 * (time.perf_counter() - self._watch.stopped)
        row = (
            self._worker,
            self._watch.started,
            self._watch.stopped,
            cpu,
            blocked,
            total,
            self._collate,
            *state,
        )
        self._file.write(np.array(row, dtype=_ROW).tobytes())
        self._cpu_so_far = time.process_time()
        pulse()


class LoadLog:
    """The host's end of one trial's log."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / f"loads-{os.urandom(6).hex()}"
        self.path.touch()
        Path(f"{self.path}.stop").write_bytes(b"\0")

    def stop_workers(self) -> None:
        with open(f"{self.path}.stop", "r+b") as flag:
            flag.write(b"\1")

    def rows(self) -> Any:
        data = self.path.read_bytes()
        return np.frombuffer(data, dtype=_ROW, count=len(data) // _ROW.itemsize)


def summarise(rows: Any) -> Loads | None:
    if not len(rows):
        return None
    # A worker's first batch also pays for lazy set-up and for touching fresh pages.
    later = np.delete(rows, np.unique(rows["worker"], return_index=True)[1])
    timed = later if len(later) else rows
    timed = timed[np.argsort(timed["cpu"] + timed["blocked"])]
    groups = np.array_split(timed, min(len(timed), _QUANTILES))
    return Loads(
        count=len(later),
        cpu=tuple(round(float(group["cpu"].mean()), 7) for group in groups),
        blocked=tuple(round(float(group["blocked"].mean()), 7) for group in groups),
        total_cpu=float(timed["total"].mean()),
        collate=float(timed["collate"].mean()),
        **_growth(rows[rows["worker"] == 0]),
    )


def _growth(rows: Any) -> dict[str, Any]:
    """What the first worker's memory does, batch by batch."""
    # Each epoch's worker starts anew: keep the first one's life.
    numbers = np.flatnonzero(rows["private"] >= 0)
    restarts = np.flatnonzero(np.diff(rows["read"][numbers]) < 0)
    numbers = numbers[: restarts[0] + 1] if len(restarts) else numbers
    if not len(numbers):
        return {}
    looks = rows[numbers]
    shared = looks["anonymous"] - looks["private"]

    def slope(series: Any) -> float:
        # Allocators settle within a few batches; real growth shows in both of the last stretches.
        return max(0.0, float((np.diff(series) / np.diff(numbers))[-2:].min()))

    seen, anonymous = len(numbers) >= 4, looks["anonymous"]
    return {
        "private": int(looks["private"][-1]),
        "shared": int(shared[-1]),
        "copied": slope(-shared) if seen else None,
        "grown": slope(anonymous) if seen and anonymous[-1] - anonymous[-3] > 4 * 2**20 else 0.0,
        "read_bytes": float((looks["read"][-1] - looks["read"][0]) / max(1, numbers[-1] - numbers[0])),
        "threads": int(looks["threads"][-1]),
        "allowed_cpus": int(looks["cpus"][-1]),
    }
