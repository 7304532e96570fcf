"""Time each batch inside the workers, for a search and for a live run alike."""

import contextlib
import ctypes
import dataclasses
import functools
import math
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from torch.utils.data import Subset

from autotune.config.knobs import Boosts
from autotune.loading.torch_internals import Fetcher, adapt_in_worker
from autotune.measure.heartbeat import Heartbeat
from autotune.measure.records import LoadTimes
from autotune.profiles import limits
from autotune.profiles.limits import MB

if sys.platform != "win32":
    import resource

# One row for each batch. Times are seconds; `total` is all CPU time of the worker since its last batch.
LOAD_ROW = np.dtype(
    [(name, "f8") for name in ("worker", "number", "start", "end", "cpu", "blocked", "total", "collate")]
)
# One row for each look at the first worker's memory. Sizes are bytes.
_MEMORY_ROW = np.dtype([(name, "f8") for name in ("batches", "private", "anonymous", "read", "threads", "cpus")])
_LOG_ROWS = 8192  # of all workers together, which is more than the benchmark's quickest trial loads
_QUANTILES = 256


def _subprocess_cpu() -> float:
    """Return the CPU seconds of this process's children that have ended. Windows does not tell."""
    if sys.platform == "win32":
        return 0.0
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


class Stopwatch:
    """Splits the calling thread's time into running, waiting for a core, and blocked.

    Waiting for a subprocess that computes, such as ffmpeg, counts as running. It would otherwise pass for slow storage.
    """

    def __init__(self, cpu_time: Callable[[], float] = time.process_time) -> None:
        self._cpu_time, self._schedstat = cpu_time, None
        with contextlib.suppress(OSError):
            if sys.platform == "linux":
                self._schedstat = open("/proc/thread-self/schedstat", "rb", buffering=0)  # noqa: SIM115

    def _run_queue_seconds(self) -> float:
        return int(os.pread(self._schedstat.fileno(), 80, 0).split()[1]) / 1e9 if self._schedstat else 0.0

    def start(self) -> None:
        self._queued = self._run_queue_seconds()
        self._cpu, self._subprocess_cpu = self._cpu_time(), _subprocess_cpu()
        self.started = time.perf_counter()

    def stop(self) -> tuple[float, float]:
        """Return the CPU seconds and the blocked seconds since `start`.

        The CPU seconds include those of subprocesses, which are also kept in `in_subprocesses`.
        """
        self.stopped = time.perf_counter()
        cpu = self._cpu_time() - self._cpu
        blocked = max(0.0, self.stopped - self.started - cpu - (self._run_queue_seconds() - self._queued))
        self.in_subprocesses = min(blocked, _subprocess_cpu() - self._subprocess_cpu)
        return cpu + self.in_subprocesses, blocked - self.in_subprocesses


def _loading_cpu() -> float:
    """Return this process's CPU seconds, less those of the threads that send earlier batches meanwhile."""
    if not hasattr(time, "pthread_getcpuclockid"):
        return time.process_time()
    feeders = [thread.ident for thread in threading.enumerate() if thread.name == "QueueFeederThread"]
    clocks = map(time.pthread_getcpuclockid, filter(None, feeders))
    return time.process_time() - sum(map(time.clock_gettime, clocks))


def bytes_read() -> int:
    """Return the bytes that this process has read so far, or 0 where the system does not tell."""
    counters = limits.io_counters(psutil.Process())
    return max(counters.get("read_bytes", 0), counters.get("read_chars", 0))  # mapped files make no read calls


def _memory_row(batches: int) -> tuple[float, ...]:
    """Read this worker's private and anonymous bytes, bytes read, threads and CPUs, after `batches` batches."""
    process = psutil.Process()
    private = anonymous = process.memory_info().rss
    with contextlib.suppress(OSError):
        lines = Path("/proc/self/smaps_rollup").read_text().splitlines()[1:]
        sizes = {line.split(":")[0]: int(line.split()[1]) * 1024 for line in lines}
        # Mapped files and the batches in shared memory are not the worker's own growth.
        anonymous = sizes["Anonymous"]
        private = min(anonymous, sizes["Private_Dirty"] - sizes.get("Pss_Shmem", 0))
    return batches, max(0, private), anonymous, bytes_read(), process.num_threads(), limits.allowed_cpus()


class LoadLog:
    """What one loader's workers record about their batches, in shared memory.

    Each worker has a ring of rows, so the log does not grow however long they run. With `has_looks`, the first also
    records its memory.
    """

    def __init__(self, workers: int, memory: Any = None, has_looks: bool = True) -> None:
        self.workers, self.has_looks = workers, has_looks
        layout = np.dtype(
            [
                ("abandon", "i8"),
                ("counts", "i8", (workers,)),
                ("last_ends", "f8", (workers,)),
                ("rings", LOAD_ROW, (workers, _LOG_ROWS // max(1, workers))),
                ("looks", _MEMORY_ROW, (32,)),
            ]
        )
        if memory is None:
            memory = multiprocessing.RawArray(ctypes.c_ubyte, layout.itemsize)
        self.memory: Any = memory
        fields = np.frombuffer(self.memory, layout)[0]
        self.counts, self.last_ends = fields["counts"], fields["last_ends"]
        self.rings, self.looks = fields["rings"], fields["looks"]

    def __reduce__(self) -> tuple[Any, ...]:
        return LoadLog, (self.workers, self.memory, self.has_looks)

    @contextlib.contextmanager
    def abandoning(self) -> Iterator[None]:
        """In the block, a search's workers give up the batch that they are loading."""
        self.memory[0] = 1
        try:
            yield
        finally:
            self.memory[0] = 0

    def count(self) -> int:
        """Count the batches that have been loaded."""
        return int(self.counts.sum())

    def rows(self, since: float = 0.0) -> Any:
        """Return the rows of the batches that were finished after a `time.perf_counter()` reading."""
        return self.rings[self.rings["end"] > since]

    def mean_seconds(self) -> float | None:
        """Return the mean time to load a batch, or None before the first."""
        rows = self.rows()
        return float((rows["end"] - rows["start"]).mean()) if len(rows) else None

    def wait_until_idle(self) -> None:
        """Wait until no batch has been finished for longer than the last ones took."""
        loaded = 0
        while loaded < (loaded := self.count()):
            rows = np.sort(self.rows(), order="end")[-self.workers :]
            time.sleep(1.2 * float((rows["end"] - rows["start"]).max()))

    def wait_for_first_batches(self, timeout: float) -> None:
        """Wait until each worker has loaded a batch."""
        deadline = time.monotonic() + timeout
        while not self.counts.all() and time.monotonic() < deadline:
            time.sleep(0.005)

    def growth(self) -> dict[str, Any]:
        """Return the fields of `LoadTimes` that describe the first worker's memory and reads."""
        looks = self.looks[self.looks["batches"] > 0]
        if not len(looks):
            return {}
        batches, anonymous = looks["batches"], looks["anonymous"]
        shared = anonymous - looks["private"]

        def slope(series: Any) -> float:
            # Allocators settle within a few batches, so real growth must show in both of the last two intervals.
            return max(0.0, float((np.diff(series) / np.diff(batches))[-2:].min()))

        has_trend = len(looks) >= 4
        return {
            "private": int(looks["private"][-1]),
            "shared": int(shared[-1]),
            "copied": slope(-shared) if has_trend else None,
            "grown": slope(anonymous) if has_trend and anonymous[-1] - anonymous[-3] > 4 * MB else 0.0,
            "read_bytes": float((looks["read"][-1] - looks["read"][0]) / max(1, batches[-1] - batches[0])),
            "threads": int(looks["threads"][-1]),
            "allowed_cpus": int(looks["cpus"][-1]),
        }


@dataclasses.dataclass(frozen=True)
class TimedInit:
    """A `worker_init_fn` that runs the loader's own, and makes the worker time each batch.

    With a `heartbeat`, as in a search, the worker also shows signs of life and can abandon a batch between samples.
    """

    init: Callable[[int], None] | None
    log: LoadLog
    heartbeat: Heartbeat | None = None
    profile: Callable[[Fetcher], None] | None = None  # adapts each epoch's fetcher for a real run's profiler

    def __call__(self, worker_id: int) -> None:
        if self.profile:
            adapt_in_worker(self.profile)
        timer = _WorkerTimer(self.log, worker_id, self.heartbeat)
        adapt_in_worker(timer.adapt)
        if self.init:
            self.init(worker_id)
        timer.ready()

    @property
    def boosts(self) -> Boosts:
        return getattr(self.init, "boosts", ())


class _Abandoned(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class _Abandonable:
    """A batch's indices, which are iterated through `guard` and keep their length."""

    indices: Any
    guard: Callable[[Iterable[Any]], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.guard(self.indices)

    def __len__(self) -> int:
        return len(self.indices)


class _WorkerTimer:
    """Runs in one worker, and writes its rows of the log."""

    def __init__(self, log: LoadLog, worker: int, heartbeat: Heartbeat | None) -> None:
        self._log, self._worker, self._heartbeat = log, worker, heartbeat
        self._ring = log.rings[worker]
        is_process = multiprocessing.current_process().daemon
        if heartbeat and is_process:
            heartbeat.report_stacks()
        self._total_cpu = time.process_time if is_process else time.thread_time
        self._stopwatch = Stopwatch(_loading_cpu if is_process else time.thread_time)
        self._collate_seconds = 0.0
        # Reading the memory map is slow. So only the first worker of the first epoch does it, ever more rarely.
        looks = log.has_looks and is_process and worker == 0 and not log.counts[0]
        self._next_look = 0.0 if looks else math.inf

    def ready(self) -> None:
        """Mark the start of the next batch's CPU time, and tell the watchdog that the worker is alive."""
        self._cpu_so_far = self._total_cpu()
        if self._heartbeat:
            self._heartbeat.beat()

    def adapt(self, fetcher: Any) -> None:
        fetcher.fetch = functools.partial(self._fetch, fetcher, fetcher.fetch)

    def _prepare(self, fetcher: Any) -> None:
        """Wrap the fetcher's parts. It waits for the first batch, so that boosts still find the user's own."""
        fetcher.collate_fn = functools.partial(self._collate, fetcher.collate_fn)
        fetcher.reads_one_by_one = False
        if self._heartbeat and hasattr(fetcher, "dataset_iter"):
            fetcher.dataset_iter = self._until_abandoned(fetcher.dataset_iter)
        elif self._heartbeat and fetcher.auto_collation:
            # A Subset passes the indices on one by one, unless what it holds takes them as a list.
            dataset = fetcher.dataset.dataset if type(fetcher.dataset) is Subset else fetcher.dataset
            fetcher.reads_one_by_one = not getattr(dataset, "__getitems__", None)

    def _until_abandoned(self, samples: Iterable[Any]) -> Iterator[Any]:
        """Stop between two samples when a trial ends. Killing the worker could leave a lock held or a file torn."""
        memory = self._log.memory
        for sample in samples:
            if memory[0]:
                raise _Abandoned
            yield sample

    def _collate(self, collate: Callable[[Any], Any], samples: Any) -> Any:
        """Call the collate function, and note its CPU time."""
        began = time.thread_time()
        batch = collate(samples)
        self._collate_seconds = time.thread_time() - began
        return batch

    def _fetch(self, fetcher: Any, fetch: Callable[[Any], Any], indices: Any) -> Any:
        """Fetch a batch, and log what it cost."""
        if not hasattr(fetcher, "reads_one_by_one"):
            self._prepare(fetcher)
        self._stopwatch.start()
        batch = fetch(_Abandonable(indices, self._until_abandoned) if fetcher.reads_one_by_one else indices)
        self._write(*self._stopwatch.stop())
        return batch

    def _write(self, cpu: float, blocked: float) -> None:
        """Log the batch that was just loaded. At batch 1, 2, 4 and so on, also log the worker's memory."""
        log, worker, start, end = self._log, self._worker, self._stopwatch.started, self._stopwatch.stopped
        number, total = int(log.counts[worker]), self._total_cpu() - self._cpu_so_far + self._stopwatch.in_subprocesses
        self._ring[number % len(self._ring)] = worker, number, start, end, cpu, blocked, total, self._collate_seconds
        log.counts[worker], log.last_ends[worker] = number + 1, end
        if (number + 1).bit_count() == 1 and end > self._next_look:
            log.looks[number.bit_length()] = _memory_row(number + 1)
            self._next_look = time.perf_counter() + 5 * (time.perf_counter() - end)
        self.ready()


def handover_delays(rows: Any, workers: int, asked: list[float], got: list[float], first: int) -> list[float]:
    """Return, from batch `first` on, the time from each batch being both loaded and asked for until it arrived."""
    delays = []
    for worker in range(workers):
        batches = zip(range(worker, len(got), workers), np.sort(rows["end"][rows["worker"] == worker]), strict=False)
        delays += [float(got[index] - max(end, asked[index])) for index, end in batches if index >= first]
    return [delay for delay in delays if delay >= 0]


def summarize_loads(rows: Any, growth: dict[str, Any]) -> LoadTimes | None:
    """Reduce the log's rows to quantiles and means. `growth` is what `LoadLog.growth` returned."""
    if not len(rows):
        return None
    later = rows[rows["number"] > 0]  # a worker's first batch also pays for lazy set-up and for touching fresh pages
    timed = later if len(later) else rows
    timed = timed[np.argsort(timed["cpu"] + timed["blocked"])]
    edges = np.linspace(0, len(timed), min(len(timed), _QUANTILES) + 1).astype(int)

    def quantiles(column: str) -> tuple[float, ...]:
        return tuple((np.add.reduceat(timed[column], edges[:-1]) / np.diff(edges)).round(7).tolist())

    return LoadTimes(
        count=len(later),
        cpu=quantiles("cpu"),
        blocked=quantiles("blocked"),
        total_cpu=float(timed["total"].mean()),
        collate=float(timed["collate"].mean()),
        **growth,
    )


def merge_load_times(each: list[LoadTimes | None]) -> LoadTimes | None:
    """Merge the times of loaders that are read together. The slowest sets the pace, and all take CPU and memory."""
    if not (known := [loads for loads in each if loads]):
        return None
    slowest = max(known, key=lambda loads: np.mean(loads.cpu) + np.mean(loads.blocked))
    sums: dict[str, Any] = {
        name: sum(getattr(loads, name) for loads in known) for name in ("total_cpu", "private", "grown")
    }
    return dataclasses.replace(slowest, **sums)
