"""Time the loop that reads a group: the ceiling, and trials. Each `yield` lets the loop come back once more."""

import collections
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Generator
from typing import Any

import psutil

from autotune.config.settings import Settings, with_knobs
from autotune.loading.batches import BatchSize, CachedBatch, batch_size_in_bytes, sample_shape
from autotune.loading.hooks import engine_for
from autotune.measure import accelerator
from autotune.measure.accelerator import SHORTEST_WINDOW, GpuMonitor
from autotune.measure.feed_group import FeedGroup
from autotune.measure.meter import BACKWARD, BATCH, Meter
from autotune.measure.records import Measurement, Request
from autotune.measure.timeline import Timeline, loop_period
from autotune.measure.usage import Usage, usage
from autotune.measure.window import FEW_ROUNDS, WHOLE_EPOCH, TrialWindow, standard_error
from autotune.measure.worker_timer import handover_delays, merge_load_times, summarize_loads

_REPLAYED = 4  # batches, unless loading them takes longer than the next line says, or they fill the one after
_RECORDING_SECONDS = 0.2
_RECORDING_BYTES = 2**28
_SETTLING_SECONDS = 0.05  # in which a step that queues its work fills that queue
_SETTLING_BATCHES = 32
_PERIOD_SECONDS = 10.0  # the longest wait for two optimizer steps
_MOST_REPLAYS = 2000
_LEAST_REMAINDER = 1.0  # seconds of an epoch in which a trial can finish
_LEAST_ROUNDS = 2.5  # and rounds of its workers
_BURST = 0.2  # a loop whose usual step is this much shorter than its mean one fetches ahead

Steps = Generator[None, None, None]
Timed = Generator[None, None, Measurement]


class _RunningTimeline:
    """A timeline that starts now, and keeps up with the meter."""

    def __init__(self, meter: Meter, names: list[str]) -> None:
        self._meter, self.line = meter, Timeline(names)
        self.start = self._read = len(meter.events)
        self.began = meter.clock()

    def catch_up(self) -> int:
        """Returns how many batches the loop is done with."""
        events = self._meter.events[self._read :]
        self._read += len(events)
        self.line.read(events)
        self.line.asks_again(self._meter.clock())
        return len(self.line.done)


class _BatchSizes:
    """What the batches of each feed are like. They may vary, so a few are looked at."""

    def __init__(self, group: FeedGroup) -> None:
        self._seen: dict[str, list[BatchSize]] = collections.defaultdict(list)
        self._counts: collections.Counter[str] = collections.Counter()
        self._lead, self._shapes = group.lead.name, set[tuple[int, ...] | None]()

    def look(self, name: str, batch: Any, samples: int) -> None:
        self._counts[name] += 1
        if self._counts[name].bit_count() == 1 and self._counts[name] <= 64:
            self._seen[name].append(batch_size_in_bytes(batch))
            if name == self._lead:
                self._shapes.add(sample_shape(batch))

    def fields(self) -> dict[str, Any]:
        largest = [dataclasses.astuple(max(sizes, key=lambda size: size.total)) for sizes in self._seen.values()]
        names = ("batch_bytes", "shared_bytes", "narrow_bytes", "batch_tensors")
        sums = dict(zip(names, map(sum, zip(*largest, strict=True)), strict=False))
        return sums | {"shape": next(iter(self._shapes)) if len(self._shapes) == 1 else None}


class TrialTimer:
    """`tell` names the phase to a watchdog. With `may_shorten`, an epoch's unusable end is cut off, not replayed.

    In autotune's `own_loop`, ending an epoch costs nothing.
    """

    def __init__(
        self, group: FeedGroup, meter: Meter, tell: Callable[[str], None], may_shorten: bool, own_loop: bool
    ) -> None:
        self._group, self._meter, self._tell = group, meter, tell
        self._may_shorten, self._own_loop = may_shorten, own_loop
        self.epoch_samples = group.epoch_samples()
        self._gpu = GpuMonitor(None)
        self._busy_before: float | None = None
        self._warm: set[int | None] = set()
        self._replays: dict[str, list[CachedBatch]] = {}
        self._recorded: tuple[int | None, Measurement] | None = None
        self._lean: Settings | None = None  # what the replayed batches were loaded with
        self._pace = 0.0  # seconds per batch, when last measured

    def _follow(self) -> _RunningTimeline:
        return _RunningTimeline(self._meter, self._group.names)

    def _period(self) -> int:
        events, name = self._meter.events, self._group.lead.name
        return loop_period(events, name) or loop_period(events, name, BACKWARD) or 1

    def _record(self, settings: Settings) -> Timed:
        """Load a few batches for replaying, through one worker if `settings` has any. Returns what they cost."""
        if self._recorded and self._recorded[0] == settings.batch_size:
            return self._recorded[1]
        group, sizes = self._group, _BatchSizes(self._group)
        self._recorded, self._replays = None, {name: [] for name in group.names}

        def tap(name: str, batch: Any, samples: int) -> None:
            sizes.look(name, batch, samples)
            self._replays[name].append(CachedBatch(batch, samples, settings.pin_memory))

        workers = min(1, settings.num_workers)
        self._lean = with_knobs(
            settings, num_workers=workers, prefetch_factor=1, persistent_workers=False, pin_memory=False
        )
        for feed in group.feeds:
            feed.switch(self._lean)
            feed.tap = functools.partial(tap, feed.name)
        busy_before = None if self._warm else GpuMonitor(accelerator.step_uuid()).busy_now()
        self._tell("first step")
        group.idle, run = False, self._follow()
        group.start()
        while not (count := run.catch_up()) or not (
            count >= _REPLAYED
            or run.line.done[-1] - run.line.got[0] > _RECORDING_SECONDS
            or run.line.got[0] > _PERIOD_SECONDS / 3
            or count * sizes.fields()["batch_bytes"] > _RECORDING_BYTES
        ):
            yield
        self._tell("later step")
        if not self._warm:
            self._busy_before = busy_before
        for feed in group.feeds:
            feed.tap, most = None, max((each.samples for each in self._replays[feed.name]), default=0)
            self._replays[feed.name] = [each for each in self._replays[feed.name] if each.samples == most]
        group.stop()
        fields = self._of_loading(run, workers, 1, min)  # the first few hand-overs pay for imports
        cost = Measurement(0.0, 0.0, 0.0, float(max(run.line.samples)), 0.0, **fields | sizes.fields())
        self._recorded = settings.batch_size, cost
        return cost

    def _replay(self) -> None:
        for feed in self._group.feeds:
            feed.switch(self._lean, self._replays[feed.name])
        self._group.idle = False

    def _warm_up(self, settings: Settings) -> Timed:
        """Replay until the step has compiled, filled its queue and shown its period. Returns the cost of loading."""
        cost = yield from self._record(settings)
        self._replay()
        run, meter = self._follow(), self._meter
        while (count := run.catch_up()) < 1 or (run.line.done[-1] < _SETTLING_SECONDS and count < _SETTLING_BATCHES):
            yield
        if settings.batch_size not in self._warm and meter.has_optimizer and self._group.stage.trains:
            while loop_period(meter.events, self._group.lead.name) is None and run.line.done[-1] < _PERIOD_SECONDS:
                yield
                run.catch_up()
        accelerator.synchronize()
        self._tell("running")
        if not self._warm:
            self._gpu = GpuMonitor(accelerator.step_uuid())
        self._warm.add(settings.batch_size)
        self._pace = self._pace or run.line.done[-1] / len(run.line.done)
        return cost

    def _shortest(self, request: Request) -> float:
        read_by_nvml = self._gpu.busy_now() is not None
        return max(request.seconds, SHORTEST_WINDOW) if read_by_nvml else request.seconds

    def probe(self, request: Request) -> Timed:
        """The ceiling: cached batches replayed through the step."""
        request.settings.apply_threads()
        accelerator.forget_earlier_runs()
        cost = yield from self._warm_up(request.settings)
        shortest, period, clock = self._shortest(request), self._period(), self._meter.clock
        with self._gpu.watched():
            run, cpu = self._follow(), time.process_time()
            while True:
                yield
                count = run.catch_up()
                elapsed = run.line.done[-1] if count else 0.0
                is_long = elapsed >= shortest and (count >= 4 or elapsed > 1)
                if (
                    count
                    and count % period == 0
                    and (is_long or (count >= _MOST_REPLAYS and accelerator.step_uuid() is None))
                ):
                    break
                if self._group.ending and count >= period:
                    count -= count % period
                    break
            began = clock()
            accelerator.synchronize()
            closed, cpu = clock(), time.process_time() - cpu
        seconds = run.line.stepping(0, count) + closed - began
        groups = [run.line.stepping(at, at + period) for at in range(0, count, period)]
        usual = statistics.median(step for _, step in run.line.rows())
        rate, cores, self._pace = sum(run.line.samples[:count]) / seconds, cpu / (closed - run.began), seconds / count
        return dataclasses.replace(
            cost,
            samples_per_sec=rate,
            steady_per_sec=rate,
            error=standard_error(groups),
            step_seconds=cost.batch_samples / rate,
            seconds=seconds,
            cpu_cores=cores,
            host_cores=cores,
            memory=psutil.Process().memory_info().rss,
            burst=period if usual < _BURST * seconds / count else 1,
            gpu_busy_before=self._busy_before,
            pinning=sum(replays[0].pinning_seconds() for replays in self._replays.values() if replays),
            **self._gpu.figures(run.began, closed),
        )

    def trial(self, request: Request) -> Timed:
        settings, group = request.settings, self._group
        settings.apply_threads()
        accelerator.forget_earlier_runs()
        if settings.batch_size not in self._warm:
            yield from self._warm_up(settings)
        request = dataclasses.replace(request, seconds=self._shortest(request))
        if not request.brief:
            yield from self._leave_short_remainder(settings)
        group.switch(settings)
        # Without a fork, each worker imports the script before it shows any sign of life.
        imports = any(engine_for(each).processes(each).get_start_method() != "fork" for each in group.loaders)
        self._tell("starting workers" if imports and settings.num_workers else "running")
        for feed in group.feeds:
            if feed.loader is not None and (feed.supply.settings or feed.loader).persistent_workers:
                feed.rehearse()
        with self._gpu.watched():
            while not (found := (yield from self._time(request))):
                pass
        return found

    def _leave_short_remainder(self, settings: Settings) -> Steps:
        """Go on to the next epoch, if the trial needs a whole one or would not finish in this one."""
        lead = self._group.lead
        if not lead.current or not (count := lead.current.count):
            return
        length, rounds = lead.current.length, FEW_ROUNDS * max(1, settings.num_workers)
        is_short = self._own_loop and not lead.lends  # it starts again anyway
        if length is not None:
            left = length - count
            is_short |= length <= rounds or length * self._pace <= WHOLE_EPOCH
            # The last two rounds are loaded ahead, so their steps have the cores to themselves and would flatter.
            is_short |= left <= _LEAST_ROUNDS * settings.num_workers + 1 or left * self._pace < _LEAST_REMAINDER
        if is_short:
            if self._may_shorten:
                lead.current.limit = count
            self._replay()
            while lead.current or not self._group.asking:
                yield

    def _time(self, request: Request) -> Generator[None, None, Measurement | None]:
        """None if the epoch ended first."""
        group, sizes, workers = self._group, _BatchSizes(self._group), request.settings.num_workers
        while not group.asking:
            yield
        for feed in group.feeds:
            feed.tap = functools.partial(sizes.look, feed.name)
        marks, rehearsed = {0: usage(group.worker_ids())}, group.lead.log.count()
        garbage, has_drawn = self._meter.garbage, bool(group.lead.current and group.lead.current.indices.has_begun)
        run, collected = self._follow(), (0, garbage.seconds)
        group.start()
        line, size = run.line, request.settings.batch_size
        batches = -(-self.epoch_samples // size) if self.epoch_samples and size and not group.lead.stream else None
        window, due, ends = TrialWindow(line, request, self.epoch_samples, batches, self._period()), 1, 0
        while True:
            yield
            count = run.catch_up()
            if line.broken or (group.ending and not line.epoch_ends):
                if window.salvage():
                    break
                return None
            if count and (len(marks) == 1 or window.opens_now(lambda: group.lead.log.count() - rehearsed)):
                self._synchronize(line)
                window.opened = count if len(marks) > 1 else None
                marks[count], collected = usage(group.worker_ids()), (count, garbage.seconds)
                self._tell("running")
            if count >= due or len(line.epoch_ends) > ends:
                if group.ending or not (more := window.remaining(self._slowest_load)):
                    break
                due, ends = count + more, len(line.epoch_ends)
        self._synchronize(line)
        collecting = (garbage.seconds - collected[1]) / max(1, count - collected[0])
        sampler = group.lead.sampler()
        # A trial that begins in the middle of an epoch does not see what the sampler takes at its start.
        found = window.rates(sampler.first if sampler and has_drawn else 0.0)
        used = usage(group.worker_ids()) - marks.get(found.first, marks[0])
        self._pace = found.batch_samples / found.steady
        samples = sum(line.samples[: line.epoch_ends[0][0]]) if line.epoch_ends else self.epoch_samples
        fields = self._of_loading(run, workers, max(workers, found.first), statistics.fmean) | sizes.fields()
        private = fields["loads"].private if fields["loads"] else 0
        return Measurement(
            found.rate,
            found.steady,
            found.error,
            found.batch_samples,
            found.step_seconds,
            data_wait=found.data_wait,
            start_share=found.start_share,
            memory=psutil.Process().memory_info().rss + workers * private,
            timeline=line.rows(),
            sampler=sampler,
            collecting=collecting,
            collector=garbage.place,
            epoch_seconds=samples / found.rate if samples else None,
            gpu_busy_before=self._busy_before,
            **fields | _of_usage(used) | self._gpu.figures(self._meter.clock() - used.time, self._meter.clock()),
        )

    def _synchronize(self, line: Timeline) -> None:
        """Wait for the work that the last steps have queued on a device, and count it among them."""
        began = self._meter.clock()
        accelerator.synchronize()
        line.lengthen_step(self._meter.clock() - began)

    def _slowest_load(self) -> float | None:
        return max(filter(None, (feed.log.mean_seconds() for feed in self._group.feeds)), default=None)

    def _of_loading(self, run: _RunningTimeline, workers: int, first: int, pool: Callable[[list[float]], float]) -> Any:
        """What the workers' logs and the run's start show. `pool` makes one figure of the hand-overs."""
        line, handover = run.line, list[float]()
        for feed in self._group.feeds:
            timed = min(5000, line.epoch_ends[0][0] if line.epoch_ends else len(line.got))
            own = [e for e in self._meter.events[run.start :] if e.kind == BATCH and e.loader == feed.name][:timed]
            rows = feed.log.rows()
            asked, came = [event.asked for event in own], [event.came for event in own]
            if delays := handover_delays(rows[rows["start"] >= run.began], workers, asked, came, first):
                handover.append(pool(delays))
        return {
            "epoch_start": line.got[0],
            "spawn_seconds": line.spawning,
            "handover": sum(handover) if handover else None,
            "loads": merge_load_times([summarize_loads(feed.log.rows()) for feed in self._group.feeds]),
        }


def _of_usage(used: Usage) -> dict[str, float]:
    return {
        "seconds": used.time,
        "cpu_cores": used.tree / used.time,
        "host_cores": used.host / used.time,
        "other_cores": max(0.0, used.machine - used.tree) / used.time,
        "kernel_share": min(1.0, used.kernel / used.tree) if used.tree > 0 else 0.0,
        "context_switches": max(0.0, used.switches) / used.time,
    }
