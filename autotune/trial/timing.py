"""Hand batches to the training loop and time them: one trial, or the ceiling."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Generator
from typing import Any

import psutil

from autotune.errors import ConfigError
from autotune.settings import Settings, changed
from autotune.trial import gpu, loads
from autotune.trial.batches import Replay, Size, size_of
from autotune.trial.link import Link, pulse
from autotune.trial.messages import Measurement, Request
from autotune.trial.ranks import Ranks
from autotune.trial.source import Run, Source
from autotune.trial.usage import Usage, usage
from autotune.trial.window import Window

_CACHED_BATCHES = 4
_EMPTY = "the loader gives no batches. Is the dataset empty, or smaller than one batch with drop_last?"

Timed = Generator[Any, None, Measurement]


class Timer:
    """Every batch that the loop gets is yielded from here."""

    def __init__(self, source: Source, link: Link, ranks: Ranks, config_name: str) -> None:
        self._source, self._link, self._ranks, self._config_name = source, link, ranks, config_name
        self.epoch_samples = source.epoch_samples()
        self.fed = 0
        self.interrupted = False  # the script left its loop, to validate or save, since the last batch
        self._gpu = gpu.Gpu(None)
        self._on_gpu = False
        self._busy_before: float | None = None
        self._warm: set[int | None] = set()
        self._cache: tuple[int | None, list[Replay], Measurement] | None = None
        self._left_out = Usage()

    def _hand(self, batch: Any) -> Generator[Any, None, None]:
        self.fed += 1
        self._link.where, self.interrupted = "step", False
        yield batch
        self._link.where = "load"
        pulse()

    def _load_cache(self, settings: Settings) -> tuple[list[Replay], Measurement]:
        """A few real batches, through one worker if `settings` has any, and what they cost."""
        if self._cache and self._cache[0] == settings.batch_size:
            return self._cache[1:]
        self._cache = None
        lean = changed(settings, num_workers=min(1, settings.num_workers), prefetch_factor=1, persistent_workers=False)
        run, cached, sizes = Run(self._source, changed(lean, pin_memory=False)), list[Replay](), []
        asked, got = [], []
        try:
            began = time.perf_counter()
            run.begin_epoch()
            spawned = time.perf_counter()
            while len(cached) < _CACHED_BATCHES:
                asked.append(time.perf_counter())
                try:
                    batch = run.next()
                except StopIteration:
                    break
                got.append(time.perf_counter())
                sizes.append(size_of(batch))
                cached.append(Replay(batch, run.count(batch), settings.pin_memory))
                del batch
                pulse()
                if got[-1] - got[0] > 0.2 or got[0] - began > 3 or len(sizes) * sizes[0].total > 2**28:
                    break
        finally:
            run.close()
        if not cached:
            raise ConfigError(f"{self._config_name}: dataset: {_EMPTY}")
        rows = run.log.rows()
        cost = Measurement(
            0.0,
            0.0,
            0.0,
            float(max(replay.samples for replay in cached)),
            0.0,
            epoch_start=got[0] - began,
            spawn_seconds=spawned - began,
            handover=min(_handovers(rows, 1, asked, got, 1), default=None),  # the first few pay for imports
            loads=loads.summarise(rows),
            **_size_fields(sizes),
        )
        self._cache = (
            settings.batch_size,
            [each for each in cached if each.samples == cost.batch_samples],
            cost,
        )
        return self._cache[1:]

    def _warm_up(self, settings: Settings) -> Generator[Any, None, None]:
        """Compilation and cuDNN's choices are paid once for each host and batch size."""
        if settings.batch_size in self._warm:
            return
        cached, _ = self._load_cache(settings)
        gpu.forget_peak()
        busy_before = None if self._warm else gpu.Gpu(gpu.step_uuid()).busy_now()
        self._link.send("phase", "first step")
        for number in range(4):
            began = time.perf_counter()
            yield from self._hand(cached[number % len(cached)].batch())
            gpu.synchronize()
            seconds = time.perf_counter() - began
            if number == 0:
                self._link.send("phase", "later step")
            elif self._ranks.most(seconds > 0.1):
                break
        self._link.send("phase", "running")
        if not self._warm:
            uuid = gpu.step_uuid()
            self._gpu, self._on_gpu, self._busy_before = gpu.Gpu(uuid), uuid is not None, busy_before
        self._warm.add(settings.batch_size)

    def _shortest(self, request: Request) -> float:
        read_by_nvml = self._gpu.busy_now() is not None
        return max(request.seconds, gpu.SHORTEST_WINDOW) if read_by_nvml else request.seconds

    def probe(self, request: Request) -> Timed:
        """The ceiling: cached batches replayed through the step."""
        request.settings.apply_threads()
        cached, cost = self._load_cache(request.settings)
        yield from self._warm_up(request.settings)
        shortest, steps, cpu, due = self._shortest(request), list[float](), 0.0, 1
        with self._gpu.watched():
            opened = time.perf_counter()
            while due:
                for _ in range(due):
                    batch = cached[len(steps) % len(cached)].batch()
                    began, began_cpu = time.perf_counter(), time.process_time()
                    yield from self._hand(batch)
                    if not self.interrupted:
                        steps.append(time.perf_counter() - began)
                        cpu += time.process_time() - began_cpu
                elapsed, count = time.perf_counter() - opened, len(steps)
                enough = count >= min(request.max_batches or 2000, 2000) and not self._on_gpu
                enough |= elapsed >= shortest and (count >= 4 or (count > 0 and elapsed > 1))
                due = self._ranks.most(0 if enough else 1 if request.max_batches else max(1, count // 4))
            began = time.perf_counter()
            gpu.synchronize()
            closed = time.perf_counter()
        seconds = sum(steps) + closed - began
        rate = cost.batch_samples * len(steps) / seconds
        return dataclasses.replace(
            cost,
            samples_per_sec=rate,
            steady_per_sec=rate,
            error=statistics.pstdev(steps) / statistics.fmean(steps) / len(steps) ** 0.5,
            step_seconds=seconds / len(steps),
            seconds=seconds,
            cpu_cores=cpu / seconds,
            host_cores=cpu / seconds,
            memory=psutil.Process().memory_info().rss,
            **self._gpu_fields(opened, closed),
        )

    def trial(self, request: Request) -> Timed:
        settings = request.settings
        settings.apply_threads()
        yield from self._warm_up(settings)
        request = dataclasses.replace(request, seconds=self._shortest(request), rival=request.rival / self._ranks.world)
        run = Run(self._source, settings)
        try:
            if settings.persistent_workers:
                self._start_persistent(run, settings.num_workers)
            self._ranks.most(0)  # the ranks set off together
            with self._gpu.watched():
                return (yield from self._time(run, request))
        finally:
            run.close()

    def _start_persistent(self, run: Run, workers: int) -> None:
        """Persistence shows from the second epoch, so run a first one of a batch for each worker."""
        run.begin_epoch(cut=workers)
        for _ in range(workers + 1):
            try:
                run.next()
            except StopIteration:
                return
            pulse()
        # A stream cannot be cut. Its queue is left to fill, or the next epoch would wait for that.
        loaded = -1
        while loaded < (loaded := len(rows := run.log.rows())):
            time.sleep(1.2 * float((rows["end"] - rows["start"])[-workers:].max()) if loaded else 0)

    def _time(self, run: Run, request: Request) -> Timed:
        known = run.epochs.batches if run.epochs is not None else None
        window = Window(request, self.epoch_samples, known)
        self._left_out = Usage()
        marks = {0: self._usage(run)}
        sizes: list[Size] = []
        origin = start = time.perf_counter()
        due, position, spawning = 1, -1, 0.0  # position: batches into the epoch, or -1 between epochs
        load_seconds = _mean_load(run)
        while True:
            count = len(window.done)
            if count == due and position != known:
                if not (more := self._ranks.most(window.remaining(load_seconds))):
                    break
                due += more
            if position < 0:
                began = time.perf_counter()
                run.begin_epoch()
                position = 0
                spawning += 0.0 if count else time.perf_counter() - began
            try:
                batch = run.next()
            except StopIteration:
                if not position:
                    raise ConfigError(f"{self._config_name}: dataset: {_EMPTY}") from None
                began = time.perf_counter()
                gpu.synchronize()
                spawning += 0.0 if window.epoch_ends else began - origin - window.done[-1]
                window.epoch_ends.append((count, time.perf_counter() - origin))
                position, due = -1, count if self._ranks.world == 1 else due
                continue
            window.got.append(time.perf_counter() - origin)
            window.samples.append(run.count(batch))
            position += 1
            if not count & (count + 1) and count < 64:  # batches may vary: look at a few
                sizes.append(size_of(batch))
            host_cpu = time.process_time()
            yield from self._hand(batch)
            del batch
            if self.interrupted:
                origin += self._leave_out_pause(run, window, origin, host_cpu, request.settings.num_workers)
            opening = count > 0 and window.opens_now(time.perf_counter() - origin)
            if opening or not count:
                gpu.synchronize()
            window.done.append(time.perf_counter() - origin)
            if opening or not count:
                window.opened = count + 1 if opening else None
                marks[count + 1] = self._usage(run)
        if position > 0:
            began = time.perf_counter()
            gpu.synchronize()
            window.done[-1] += time.perf_counter() - began
        found = window.estimate()
        used = self._usage(run) - marks[found.first]
        rows = run.log.rows()
        summary, workers = loads.summarise(rows), request.settings.num_workers
        timed = min(5000, window.epoch_ends[0][0] if window.epoch_ends else len(window.got))
        asked, got = ([start + at for at in times[:timed]] for times in ([0.0, *window.done], window.got))
        handovers = _handovers(rows[rows["start"] >= start], workers, asked, got, max(workers, found.first))
        return Measurement(
            found.rate,
            found.steady,
            found.error,
            found.batch_samples,
            found.step_seconds,
            data_wait=found.data_wait,
            start_share=found.start_share,
            epoch_start=window.got[0],
            spawn_seconds=spawning,
            # A mean, as one wait often receives many batches.
            handover=statistics.fmean(handovers) if handovers and origin == start else None,
            seconds=used.time,
            cpu_cores=used.tree / used.time,
            host_cores=used.host / used.time,
            other_cores=max(0.0, used.machine - used.tree) / used.time,
            kernel_share=min(1.0, used.kernel / used.tree) if used.tree > 0 else 0.0,
            context_switches=max(0.0, used.switches) / used.time,
            memory=psutil.Process().memory_info().rss + (workers * summary.private if summary else 0),
            loads=summary,
            timeline=window.timeline(),
            **_size_fields(sizes),
            **self._gpu_fields(time.perf_counter() - used.time, time.perf_counter()),
        )

    def _usage(self, run: Run) -> Usage:
        return usage(run.worker_ids()) - self._left_out

    def _leave_out_pause(self, run: Run, window: Window, origin: float, host_cpu: float, workers: int) -> float:
        """Seconds that the script spent outside its loop. What workers loaded meanwhile is charged for."""
        began, rows = origin + window.got[-1], run.log.rows()
        steps = [done - got for got, done in zip(window.got[:20], window.done, strict=False)]
        rows = rows[rows["end"] > began]
        loading = float((rows["end"] - rows["start"])[1:].sum()) / max(1, workers)
        pause = max(0.0, time.perf_counter() - began - statistics.median(steps or [0.0]) - loading)
        cpu = time.process_time() - host_cpu
        self._left_out -= Usage(-pause, -cpu, -cpu, 0.0, -cpu)
        return pause

    def _gpu_fields(self, opened: float, closed: float) -> dict[str, Any]:
        return {
            "on_gpu": self._on_gpu,
            "gpu_busy": self._gpu.busy(opened, closed),
            "gpu_busy_before": self._busy_before,
            "gpu_memory": self._gpu.memory_used(),
            "gpu_memory_share": gpu.peak_share(),
        }


def _mean_load(run: Run) -> Callable[[], float | None]:
    def mean() -> float | None:
        rows = run.log.rows()
        return float((rows["end"] - rows["start"]).mean()) if len(rows) else None

    return mean


def _handovers(rows: Any, workers: int, asked: list[float], got: list[float], first: int) -> list[float]:
    """From batch `first` on, the time from each being both loaded and wanted to its arrival."""
    delays = []
    for worker in range(workers):
        batches = zip(range(worker, len(got), workers), rows["end"][rows["worker"] == worker], strict=False)
        delays += [float(got[index] - max(end, asked[index])) for index, end in batches if index >= first]
    return [delay for delay in delays if delay >= 0]


def _size_fields(sizes: list[Size]) -> dict[str, Any]:
    largest = max(sizes, key=lambda size: size.total)
    names = ("batch_bytes", "shared_bytes", "narrow_bytes", "batch_tensors")
    return dict(zip(names, dataclasses.astuple(largest), strict=True))
