"""Time the batches of a real training run, at a cost that neither shows nor grows with the run's length."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from autotune.config.settings import Settings
from autotune.loading.torch_internals import fetcher_of, has_fetcher
from autotune.measure import accelerator
from autotune.measure.failures import InternalError, as_internal_error, warn_of_shortage
from autotune.measure.gpu_monitor import BusyTime, GpuMonitor
from autotune.measure.loop_wait import LoopWaitTimer
from autotune.measure.records import LoadTimes, Measurement
from autotune.measure.run_profiler import RunProfiler
from autotune.measure.usage import usage
from autotune.measure.window import is_pause
from autotune.measure.worker_timer import LOAD_ROW, LoadLog, TimedInit, summarize_loads

_INTERVAL = 0.25  # seconds, at the least
_INTERLUDE = 8  # batches of other loaders between two of this one. More are a validation, and no part of a step
_KEPT_LOADS = 512  # rows of the workers' log in a sum of intervals
_OUTLIER = 3  # times the usual step: a checkpoint, or a wait for another rank's data check
PAUSE_FACTOR = 200  # work beside a real run pauses for this many times its own duration, and so costs it 0.5%


@dataclasses.dataclass(frozen=True)
class IntervalStats:
    """What one loader cost over an interval of training, as totals that can be added up.

    Times are seconds, and leave out the waits for other loaders.
    """

    batches: int = 0  # without the first of each epoch
    wait: float = 0.0  # for those batches
    wait_cpu: float = 0.0  # the part in which this process computed: the hand-over, or loading without workers
    late: float = 0.0  # the part in which a batch was still being loaded
    overlapped: float = 0.0  # where a thread reads ahead: its wait less the loop's own
    steps: int = 0
    step: float = 0.0  # between getting a batch and asking for the next
    starts: int = 0  # epochs begun
    restart: float = 0.0  # waiting for their first batch, and for their end
    cold: int = 0  # starts of persistent workers, which will not come again
    wall: float = 0.0  # over which the CPU times were read. It leaves out an epoch's start
    host_cpu: float = 0.0
    machine_cpu: float = 0.0  # of all programs, on the CPUs that this process may use
    worker_cpu: float = 0.0  # only where the workers keep no log
    other_loaders_cpu: float = 0.0  # of the workers of this process's other loaders, as far as they have logged it
    queues_work: int = 0  # intervals whose first step left work queued on the GPU, less those whose did not
    gpu: BusyTime = dataclasses.field(default_factory=BusyTime)
    loads: Any = dataclasses.field(default_factory=lambda: np.zeros(0, LOAD_ROW))  # the last rows of their log

    def __add__(self, later: IntervalStats) -> IntervalStats:
        sums = {name: value + getattr(later, name) for name, value in vars(self).items() if name != "loads"}
        return IntervalStats(**sums, loads=np.concatenate([self.loads, later.loads])[-_KEPT_LOADS:])

    @property
    def mean_step(self) -> float:
        return self.step / max(1, self.steps)

    @property
    def mean_wait(self) -> float:
        return self.wait / max(1, self.batches)

    @property
    def period(self) -> float:
        """The seconds from one batch to the next, once an epoch is under way."""
        return max(1e-9, self.mean_step + self.mean_wait)

    @property
    def seconds(self) -> float:
        return max(1e-9, self.step + self.wait + self.restart)

    @property
    def hidden_wait(self) -> float:
        """The part of `wait` that cost nothing, as the loop or the GPU worked through it.

        Waiting can cost no more time than the GPU was idle for. That says nothing of a loop that leaves no work queued,
        whose GPU another program may keep busy.
        """
        hidden = max(0.0, self.overlapped)
        if self.queues_work > 0 and (busy := self.gpu.ratio) is not None:
            hidden = max(hidden, self.wait + self.restart - (1 - busy) * self.seconds)
        return min(self.wait, hidden)

    @property
    def lost(self) -> float:
        """The seconds that waiting for batches cost."""
        return self.wait + self.restart - self.hidden_wait

    @property
    def longest_load(self) -> float:
        return float(np.max(self.loads["cpu"] + self.loads["blocked"], initial=0))

    def load_times(self, workers: int, growth: dict[str, Any]) -> LoadTimes:
        """Return what loading a batch costs. Workers that keep no log are taken to be busy all the time."""
        if logged := summarize_loads(self.loads, growth):
            return logged
        cpu = (self.worker_cpu if workers else self.wait_cpu) / max(1, self.batches)
        load = workers * self.period if workers else self.mean_wait
        return LoadTimes(self.batches, (cpu,), (max(0.0, load - cpu),), cpu)


def measure_intervals(
    intervals: list[IntervalStats], workers: int, batch_samples: int, ranks: int, growth: dict[str, Any]
) -> Measurement:
    """Turn intervals of a real run into the figures that a search's trial gives, without the epoch's start.

    A wait in which the loop or the GPU worked on counts as part of the step.
    """
    usual = statistics.median_low(each.mean_step for each in intervals if each.steps)
    kept = [each for each in intervals if each.mean_step <= _OUTLIER * usual + each.mean_wait]
    total = sum(kept, IntervalStats())
    batches, wall = max(1, total.batches), max(1e-9, total.wall)
    # Weighted by their batches, as the interval at an epoch's end may have very few.
    spread = sum((each.batches * (each.period - total.period)) ** 2 for each in kept)
    loads = total.load_times(workers, growth)
    cores = (total.host_cpu + total.other_loaders_cpu + (loads.total_cpu * total.batches if workers else 0)) / wall
    wait = total.wait - total.hidden_wait
    return Measurement(
        samples_per_sec=batch_samples / total.period,
        steady_per_sec=batch_samples / total.period,
        error=math.sqrt(spread * len(kept) / max(1, len(kept) - 1)) / batches / total.period,
        batch_samples=batch_samples,
        step_seconds=total.period - wait / batches,
        data_wait=wait / batches / total.period,
        handover=min(wait, total.wait - total.late) / batches if workers else None,
        seconds=total.seconds,
        cpu_cores=cores,
        host_cores=total.host_cpu / wall,
        other_cores=max(0.0, total.machine_cpu / wall / ranks - cores),
        gpu_busy=total.gpu.ratio,
        loads=loads,
    )


@dataclasses.dataclass
class ProcessTotals:
    """What all the loaders of a process add to, so that each can tell the others' waits and work from its own."""

    began: float = dataclasses.field(default_factory=time.perf_counter)
    waited: float = 0.0
    batches: int = 0
    logged_cpu: float = 0.0  # the CPU seconds that all loaders' workers have logged


class ClosedInterval(NamedTuple):
    """An interval that has ended."""

    settings: Settings | None  # None if they changed during it, or if a step paused
    stats: IntervalStats
    began: float  # on the clock of `time.perf_counter`, as is the next
    ended: float


class BatchTimer:
    """Times one loader. It cuts the run into intervals of whole rounds of the workers, and adds each to `closed`.

    `on_interval` is then called with the batch at hand, and also with each epoch's first. Its time counts as no step.
    With `reads_gpu`, it looks at the step's GPU once in each interval, and never waits for it.
    """

    def __init__(self, process: ProcessTotals, on_interval: Callable[[Any], None], *, reads_gpu: bool = True) -> None:
        self._process, self._on_interval, self._reads_gpu = process, on_interval, reads_gpu
        self.gpu: GpuMonitor | None = None  # once the step has used one
        self.profiler: RunProfiler | None = None
        self.loop_wait: LoopWaitTimer | None = None  # once a thread has been seen to read ahead of the loop
        self.closed: list[ClosedInterval] = []
        self.total, self.longest_load = IntervalStats(), 0.0
        self.first_start = 0.0  # seconds from the first `iter()` to its batch
        self.epoch_batches = 0  # of the last epoch that has ended
        self.is_open = False  # an epoch is under way
        self.settings: Settings | None = None
        self.log: LoadLog | None = None
        self.worker_ids: Callable[[], list[int]] = list  # of workers that keep no log
        self._count = self._earlier = 0  # batches in this epoch, and in all before it
        self._first_of_workers = 0  # the batch with which the present workers began
        self._has_mixed_settings = self._has_stepped = False
        self._last_period = math.inf  # the seconds for each batch in the last interval
        self._step_began = 0.0  # zero if the step is not to be timed
        self._process_waited, self._process_batches = 0.0, 0  # the process's totals at that time
        self._log_read_at = self._loop_waited = 0.0
        self._length = _INTERVAL
        self._open()

    def _open(self) -> None:
        """Begin an interval."""
        self._batches = self._steps = self._starts = self._cold = self._queues_work = 0
        self._wait = self._wait_cpu = self._late = self._step = self._longest_step = self._restart = 0.0
        self._restart_cpu_times()
        self._opened = self._usage.time
        self._due = self._opened + self._length

    def _restart_cpu_times(self) -> None:
        """Count the interval's CPU times from now."""
        self._usage, self._process_logged_cpu = usage(self.worker_ids()), self._process.logged_cpu

    @property
    def is_being_read(self) -> bool:
        """Whether the loop is taking batches from this loader now, and has not left its epoch for another loader's."""
        return self.is_open and self._process.batches - self._process_batches <= _INTERLUDE

    @property
    def delivered(self) -> int:
        """The batches of all epochs so far."""
        return self._earlier + self._count

    @property
    def seconds(self) -> float:
        """The loader's own time so far. Unlike `total`, it has the interval that is under way."""
        return self.total.seconds + (self._step + self._wait + self._restart if self.is_open else 0.0)

    def timed_init(self, init: Callable[[int], None] | None, log: LoadLog) -> TimedInit:
        """Return a `worker_init_fn` whose workers write to `log`, and follow this timer's profiler."""
        return TimedInit(init, log, profile=self.profiler.adapt if self.profiler else None)

    def profile_in_process(self, iterator: Any) -> None:
        """Make one of torch's iterators follow this timer's profiler, if it has no workers."""
        if self.profiler and has_fetcher(iterator):
            self.profiler.adapt(fetcher_of(iterator))

    def begin(self, start: Callable[[], Any]) -> Any:
        """Begin an epoch by calling `start`, and return what it returns."""
        self.end()
        if self.gpu and self._process.batches - self._process_batches > _INTERLUDE:
            self.gpu.restart()  # it has been busy with a validation
        self._open()
        self.is_open, self._earlier, self._count, self._step_began = True, self.delivered, 0, 0.0
        began = time.perf_counter()
        try:
            return start()
        finally:
            self._restart = time.perf_counter() - began
            self._process.waited += self._restart

    @contextlib.contextmanager
    def outside_epoch_start(self) -> Iterator[None]:
        """Keep a check that runs while an epoch's first batch is fetched out of what starting an epoch costs."""
        began = time.perf_counter()
        yield
        if not self._count:
            self._restart -= time.perf_counter() - began

    def take_in_epochs(self, length: int, fetch: Callable[[], Any]) -> Any:
        """Like `take`, for an iterator that never ends, and from which its loader takes `length` batches an epoch."""
        if not self.is_open:
            self._first_of_workers -= self._count
            self.begin(lambda: None)
        batch = self.take(fetch)
        if self._count == length:
            self.end()
        return batch

    def set_settings(self, settings: Settings | None, log: LoadLog | None = None, *, is_cold: bool = False) -> None:
        """Say which settings load the batch that is being fetched. None while new workers take over from old ones."""
        if log is not self.log or not self._count:
            self._first_of_workers = self._count
        self.settings, self.log = settings, log
        self._cold += is_cold
        if self._count:
            self._has_mixed_settings, self._due = True, 0.0

    def take(self, fetch: Callable[[], Any]) -> Any:
        """Fetch and time the next batch. The loop pays for this at every batch, so it is kept flat."""
        asked, cpu, process = time.perf_counter(), time.thread_time(), self._process
        if self._step_began and process.batches - self._process_batches <= _INTERLUDE:
            step = max(0.0, asked - self._step_began - (process.waited - self._process_waited))
            self._step += step
            self._steps += 1
            if step > self._longest_step:
                self._longest_step = step
            if self._steps == 1 and self._reads_gpu:
                self._look_at_gpu()
                asked, cpu = time.perf_counter(), time.thread_time()
        try:
            batch = fetch()
        except StopIteration:
            self._restart += time.perf_counter() - asked
            self.end()
            raise
        except Exception as error:
            warn_of_shortage(error)
            raise
        cpu, came = time.thread_time() - cpu, time.perf_counter()
        wait = came - asked
        if self._count:
            self._batches += 1
            self._wait += wait
            self._wait_cpu += cpu
            self._late += self._lateness(self.log, asked, wait - cpu) if self.log else wait - cpu
        else:
            self._starts = 1
            self._restart += wait
            self.first_start = self.first_start or self._restart
        if came >= self._due or not self._count:
            came = self._close_if_whole(batch, came)
        self._count += 1
        process.batches = self._process_batches = process.batches + 1
        process.waited = self._process_waited = process.waited + came - asked
        # A run's first step may compile for minutes, and says nothing of the others.
        self._step_began = came if self._has_stepped else 0.0
        self._has_stepped = True
        return batch

    def _look_at_gpu(self) -> None:
        """Note whether the step that has just ended left work queued."""
        # The loop could be capturing a graph beside a thread that reads ahead, and asking the device would break that.
        may_ask = threading.current_thread() is threading.main_thread()
        try:
            with as_internal_error():
                if self.gpu is None and accelerator.step_device() is not None:
                    self.gpu = GpuMonitor()
                if may_ask and self.gpu and self.gpu.device is not None:
                    self._queues_work = 1 if accelerator.has_queued_work(self.gpu.device) else -1
        except InternalError:  # a vendor's backend may lack any of these calls
            self._reads_gpu = False

    def _lateness(self, log: LoadLog, asked: float, wait: float) -> float:
        """Return the part of a wait in which the batch was still being loaded. torch deals batches out in turn."""
        loaded_at: float = log.last_ends.item((self._count - self._first_of_workers) % log.workers)
        return max(0.0, min(wait, loaded_at - asked))

    def _close_if_whole(self, batch: Any, came: float) -> float:
        """Close the interval if a round of the workers has ended. Returns the time at which the loop gets the batch."""
        if not self._count:
            self._on_interval(batch)
            self._restart_cpu_times()  # without what starting the epoch took
        elif self._has_mixed_settings or not self.settings or not self._batches % max(1, self.settings.num_workers):
            self._close()
            self._length = max(_INTERVAL, PAUSE_FACTOR * min(0.01, time.perf_counter() - came))
            self._on_interval(batch)
            self._open()
        return time.perf_counter()

    def cut_soon(self) -> None:
        """Close the interval at the end of this round of the workers. Any thread may call it."""
        self._due = 0.0

    def cut(self) -> None:
        """Close the interval that is under way, and begin another."""
        if self.is_open:
            self._close()
            self._open()
            self._step_began = 0.0

    def end(self) -> None:
        """End the epoch."""
        if self.is_open:
            self._close()
            self.is_open, self._step_began, self.epoch_batches = False, 0.0, self._count

    def _close(self) -> None:
        """End the current interval, and append its figures to `closed`."""
        used = usage(self.worker_ids()) - self._usage
        has_paused = is_pause(self._longest_step, self._last_period, self._steps)
        if self._steps:  # with any pause, as long steps in one interval after another are what the step now takes
            self._last_period = (self._step + self._wait) / self._steps
        if has_paused:
            self._step, self._steps = self._step - self._longest_step, self._steps - 1
        is_usable = not (self._has_mixed_settings or has_paused)
        if self.gpu and not is_usable:
            self.gpu.restart()
        overlapped = 0.0
        if self.loop_wait and self.loop_wait.is_known:
            before, self._loop_waited = self._loop_waited, self.loop_wait.seconds
            overlapped = self._wait - (self._loop_waited - before)
        stats = IntervalStats(
            batches=self._batches,
            overlapped=overlapped,
            wait=self._wait,
            wait_cpu=self._wait_cpu,
            late=self._late,
            steps=self._steps,
            step=self._step,
            starts=self._starts,
            restart=self._restart,
            cold=self._cold,
            wall=used.time,
            host_cpu=used.host,
            machine_cpu=used.machine,
            worker_cpu=max(0.0, used.tree - used.host),
            other_loaders_cpu=self._process.logged_cpu - self._process_logged_cpu,
            queues_work=self._queues_work,
            gpu=sum(self.gpu.read() if self.gpu and is_usable else (), BusyTime()),
        )
        now = time.perf_counter()
        if self.log:
            stats = dataclasses.replace(stats, loads=self.log.rows(since=self._log_read_at))
            self._process.logged_cpu += float(stats.loads["total"].sum())
        self.closed.append(ClosedInterval(self.settings if is_usable else None, stats, self._opened, now))
        self.total, self.longest_load = self.total + stats, max(self.longest_load, stats.longest_load)
        self._has_mixed_settings, self._log_read_at = False, now
