"""Have each worker time its own loading, and summarise what they wrote."""

import contextlib
import dataclasses
import mmap
import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from autotune.loading.torch_internals import watch_fetches
from autotune.measure.heartbeat import Heartbeat
from autotune.measure.records import LoadTimes
from autotune.profiles import limits

_TIMES = ("worker", "start", "end", "cpu", "blocked", "total", "collate")
_ROW = np.dtype([(name, "f8") for name in (*_TIMES, "private", "anonymous", "read", "threads", "cpus")])
_UNSAMPLED: tuple[float, ...] = (-1.0,) * 5
_QUANTILES = 256


class Stopwatch:
    """Splits this thread's time into running, waiting for a core, and blocked."""

    def __init__(self, cpu_time: Callable[[], float] = time.process_time) -> None:
        self._cpu_time, self._schedule = cpu_time, None
        with contextlib.suppress(OSError):
            self._schedule = open("/proc/thread-self/schedstat", "rb", buffering=0)  # noqa: SIM115

    def _queued(self) -> float:
        return int(os.pread(self._schedule.fileno(), 80, 0).split()[1]) / 1e9 if self._schedule else 0.0

    def start(self) -> None:
        self._queue, self._cpu, self.started = self._queued(), self._cpu_time(), time.perf_counter()

    def stop(self) -> tuple[float, float]:
        """CPU seconds and blocked seconds."""
        self.stopped, cpu = time.perf_counter(), self._cpu_time() - self._cpu
        return cpu, max(0.0, self.stopped - self.started - cpu - (self._queued() - self._queue))


def _loading_cpu() -> float:
    """This process's CPU seconds, less those of the threads that hand earlier batches over meanwhile."""
    feeders = [thread.ident for thread in threading.enumerate() if thread.name == "QueueFeederThread"]
    clocks = map(time.pthread_getcpuclockid, filter(None, feeders)) if hasattr(time, "pthread_getcpuclockid") else ()
    return time.process_time() - sum(map(time.clock_gettime, clocks))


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

    path: Path
    workspace: Heartbeat
    then: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        watch_fetches(log := _WorkerLog(self.path, self.workspace, worker_id))
        if self.then:
            self.then(worker_id)
        log.ready()

    @property
    def boosts(self) -> Any:
        """Those that the real one names."""
        return getattr(self.then, "boosts", ())


class _WorkerLog:
    def __init__(self, path: Path, workspace: Heartbeat, worker: int) -> None:
        self._file = open(path, "ab", buffering=0)  # noqa: SIM115  (for the worker's life)
        with open(f"{path}.stop", "rb") as flag:
            self._stop = mmap.mmap(flag.fileno(), 1, access=mmap.ACCESS_READ)
        self._workspace, self._worker, self._batches, self._next_look = workspace, worker, 0, 0.0
        self._is_process = multiprocessing.current_process().daemon
        if self._is_process:
            workspace.report_stacks()
        self._total_cpu = time.process_time if self._is_process else time.thread_time
        self._watch, self._collate = Stopwatch(_loading_cpu if self._is_process else time.thread_time), 0.0

    def ready(self) -> None:
        self._cpu_so_far = self._total_cpu()
        self._workspace.pulse()

    def each(self, samples: Iterable[Any]) -> Iterator[Any]:
        # A trial ends between samples. Killing the worker could leave a lock held or a cache file torn.
        stop = self._stop
        for sample in samples:
            if stop[0]:
                raise _Abandoned
            yield sample

    def collate(self, collate: Callable[[Any], Any], samples: Any) -> Any:
        began = time.thread_time()
        batch = collate(samples)
        self._collate = time.thread_time() - began
        return batch

    def fetch(self, load: Callable[[], Any]) -> Any:
        self._watch.start()
        batch = load()
        self._write(*self._watch.stop())
        return batch

    def _write(self, cpu: float, blocked: float) -> None:
        self._batches += 1
        total, state = self._total_cpu() - self._cpu_so_far, _UNSAMPLED
        # Reading the memory map is dear: one worker does it, at doubling distances.
        is_due = self._batches.bit_count() == 1 and time.perf_counter() > self._next_look
        if is_due and self._worker == 0 and self._is_process:
            state = _own_state()
            self._next_look = time.perf_counter() + 5 * (time.perf_counter() - self._watch.stopped)
        row = (self._worker, self._watch.started, self._watch.stopped, cpu, blocked, total, self._collate, *state)
        self._file.write(np.array(row, dtype=_ROW).tobytes())
        self.ready()


class LoadLog:
    """The host's end of what one loader's workers write."""

    def __init__(self, workspace: Heartbeat) -> None:
        self._workspace, self._path = workspace, workspace.folder / f"loads-{os.urandom(6).hex()}"
        self._path.touch()
        Path(f"{self._path}.stop").write_bytes(b"\0")

    def recorder(self, then: Callable[[int], None] | None) -> Recorder:
        return Recorder(self._path, self._workspace, then)

    @contextlib.contextmanager
    def abandoning(self) -> Iterator[None]:
        """In the block, workers give up the batch that they are loading."""
        with open(f"{self._path}.stop", "r+b", buffering=0) as flag:
            flag.write(b"\1")
            try:
                yield
            finally:
                flag.seek(0)
                flag.write(b"\0")

    def rows(self) -> Any:
        data = self._path.read_bytes()
        return np.frombuffer(data, dtype=_ROW, count=len(data) // _ROW.itemsize)

    def count(self) -> int:
        return self._path.stat().st_size // _ROW.itemsize

    def mean_seconds(self) -> float | None:
        rows = self.rows()
        return float((rows["end"] - rows["start"]).mean()) if len(rows) else None

    def wait_until_quiet(self, workers: int) -> None:
        loaded = -1
        while loaded < (loaded := len(rows := self.rows())):
            time.sleep(1.2 * float((rows["end"] - rows["start"])[-workers:].max()) if loaded else 0)


def handover_delays(rows: Any, workers: int, asked: list[float], got: list[float], first: int) -> list[float]:
    """From batch `first` on, the time from each being both loaded and wanted to its arrival."""
    delays = []
    for worker in range(workers):
        batches = zip(range(worker, len(got), workers), rows["end"][rows["worker"] == worker], strict=False)
        delays += [float(got[index] - max(end, asked[index])) for index, end in batches if index >= first]
    return [delay for delay in delays if delay >= 0]


def merge_load_times(each: list[LoadTimes | None]) -> LoadTimes | None:
    """Loaders that are read together, as one: the slowest sets the pace, and all take CPU and memory."""
    if not (known := [loads for loads in each if loads]):
        return None
    slowest = max(known, key=lambda loads: np.mean(loads.cpu) + np.mean(loads.blocked))
    sums: dict[str, Any] = {
        name: sum(getattr(loads, name) for loads in known) for name in ("total_cpu", "private", "grown")
    }
    return dataclasses.replace(slowest, **sums)


def summarize_loads(rows: Any) -> LoadTimes | None:
    if not len(rows):
        return None
    # A worker's first batch also pays for lazy set-up and for touching fresh pages.
    later = np.delete(rows, np.unique(rows["worker"], return_index=True)[1])
    timed = later if len(later) else rows
    timed = timed[np.argsort(timed["cpu"] + timed["blocked"])]
    groups = np.array_split(timed, min(len(timed), _QUANTILES))
    return LoadTimes(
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
