"""Time the training loop that reads a feed group: trials, and probes of the ceiling.

The loop is the user's, and calls the feed. So these are generators: each `yield` lets the loop take one more batch.
"""

import collections
import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Generator
from typing import Any

import psutil

from autotune.config.settings import Settings, cache_scope, with_knobs
from autotune.loading.batches import BatchSize, CachedBatch, batch_size_in_bytes, sample_shape
from autotune.loading.engines import engine_for
from autotune.measure import accelerator
from autotune.measure.accelerator import StepEvents
from autotune.measure.feed_group import FeedGroup
from autotune.measure.gpu_monitor import BusyTime, GpuMonitor
from autotune.measure.records import WHOLE_EPOCH, Measurement, Request
from autotune.measure.running_timeline import RunningTimeline
from autotune.measure.timeline import BACKWARD, BATCH, Meter, loop_period
from autotune.measure.usage import Usage, usage
from autotune.measure.warm_cache import WarmCache
from autotune.measure.window import FEW_ROUNDS, TrialWindow, has_pause, standard_error
from autotune.measure.worker_timer import handover_delays, merge_load_times, summarize_loads

_CACHED_BATCHES = 4  # batches, unless loading them takes longer than the next line says, or they fill the one after
_CACHING_SECONDS = 0.2
_CACHING_BYTES = 2**28
_SETTLING_SECONDS = 0.05  # in which a step fills a queue of work that autotune cannot see into
_SETTLING_BATCHES = 32
_PERIOD_SECONDS = 10.0  # the longest wait for two optimizer steps
_MAX_REPLAYS = 2000
_MAX_RETRIES = 2  # of a measurement that met a pause. Pauses that come in each are a part of the step
_MIN_REMAINDER = 1.0  # seconds of an epoch in which a trial can finish
_MIN_ROUNDS = 2.5  # and rounds of its workers
_BURST = 0.2  # a loop whose usual step is this much shorter than its mean one fetches ahead

Steps = Generator[None, None, None]
Timed = Generator[None, None, Measurement]


class _BatchSizes:
    """Records the sizes of each feed's batches. They may vary, so a few are looked at."""

    def __init__(self, group: FeedGroup) -> None:
        self._seen: dict[str, list[BatchSize]] = collections.defaultdict(list)
        self._counts: collections.Counter[str] = collections.Counter()
        self._lead, self._shapes = group.lead.name, set[tuple[int, ...] | None]()

    def look(self, name: str, batch: Any, samples: int) -> None:
        """Note the size of a loader's batch 1, 2, 4 and so on to 64. Measuring each would slow the loop."""
        self._counts[name] += 1
        if self._counts[name].bit_count() == 1 and self._counts[name] <= 64:
            self._seen[name].append(batch_size_in_bytes(batch))
            if name == self._lead:
                self._shapes.add(sample_shape(batch))

    def fields(self) -> dict[str, Any]:
        """Return the fields of a `Measurement` that describe the largest batches of all feeds together."""
        largest = BatchSize(*map(sum, zip(*map(max, self._seen.values()), strict=True)))
        return largest._asdict() | {"shape": next(iter(self._shapes)) if len(self._shapes) == 1 else None}


class TrialTimer:
    """Answers `probe` and `trial` requests.

    `set_phase` tells the watchdog what is going on. With `may_shorten`, an epoch whose rest is too short for a trial is
    ended early. `own_loop` says that the loop is autotune's, in which ending an epoch costs nothing.
    """

    def __init__(
        self, group: FeedGroup, meter: Meter, set_phase: Callable[[str], None], may_shorten: bool, own_loop: bool
    ) -> None:
        self._group, self._meter, self._set_phase = group, meter, set_phase
        self._may_shorten, self._own_loop = may_shorten, own_loop
        self.epoch_samples = group.epoch_samples()
        self._gpu, self._events = GpuMonitor(), StepEvents(meter.clock)
        self._warm_cache = WarmCache(group.feeds)
        self._busy_before: float | None = None
        self._warm: set[int | None] = set()
        self._cached: dict[str, list[CachedBatch]] = {}
        self._caching_cost: tuple[int | None, Measurement] | None = None
        self._caching_settings: Settings | None = None  # what the replayed batches were loaded with
        self._pace = 0.0  # seconds per batch, when last measured
        self._batch_size: int | None = None  # of the last request
        self._usual_step = math.inf  # seconds per batch at that size, by the last probe or a quicker warm-up
        self._timed: RunningTimeline | None = None  # the latest

    def _start_timeline(self) -> RunningTimeline:
        self._timed = RunningTimeline(self._meter, self._group.names, self._events)
        return self._timed

    def measure(self, request: Request) -> Timed:
        """Answer a `probe` or a `trial`. One in which the step paused is run again, as workers load ahead meanwhile."""
        settings = request.settings
        settings.apply_threads()
        if settings.batch_size != self._batch_size:
            # Not otherwise: a real run also pays only once for the blocks that the allocators keep.
            accelerator.forget_earlier_runs()
            self._batch_size, self._usual_step = settings.batch_size, math.inf
            self._events.find_device()
        for _ in range(1 + _MAX_RETRIES):
            measurement = yield from (self._probe if request.kind == "probe" else self._trial)(request)
            assert self._timed
            if self._group.ending or not has_pause(self._timed.timeline, self._period(), self._usual_step):
                break
        if request.kind == "probe":
            self._usual_step = measurement.step_seconds
        return measurement

    def _period(self) -> int:
        """Count the batches that the loop reads for each optimizer step, as under gradient accumulation."""
        events, name = self._meter.events, self._group.lead.name
        return loop_period(events, name) or loop_period(events, name, BACKWARD) or 1

    def _cache_batches(self, settings: Settings) -> Timed:
        """Load a few batches to replay, through one worker if `settings` has any. Returns what loading them cost."""
        if self._caching_cost and self._caching_cost[0] == settings.batch_size:
            return self._caching_cost[1]
        group, sizes = self._group, _BatchSizes(self._group)
        self._caching_cost, self._cached = None, {name: [] for name in group.names}

        def on_batch(name: str, batch: Any, samples: int) -> None:
            sizes.look(name, batch, samples)
            self._cached[name].append(CachedBatch(batch, samples))
            if group.can_pin:
                group.feeds[group.names.index(name)].pinning.watch(batch)

        workers = min(1, settings.num_workers)
        self._caching_settings = with_knobs(
            settings, num_workers=workers, prefetch_factor=1, persistent_workers=False, pin_memory=False
        )
        for feed in group.feeds:
            feed.switch(self._caching_settings)
            feed.on_batch = functools.partial(on_batch, feed.name)
        busy_before = None if self._warm else GpuMonitor().busy_now()
        self._set_phase("first step")
        group.idle, run = False, self._start_timeline()
        group.start()
        while not (count := run.catch_up()) or not (
            count >= _CACHED_BATCHES
            or run.timeline.done[-1] - run.timeline.got[0] > _CACHING_SECONDS
            or run.timeline.got[0] > _PERIOD_SECONDS / 3
            or count * sizes.fields()["batch_bytes"] > _CACHING_BYTES
        ):
            yield
        self._set_phase("later step")
        if not self._warm:
            self._busy_before = busy_before
        for feed in group.feeds:
            feed.on_batch, most = None, max((each.samples for each in self._cached[feed.name]), default=0)
            self._cached[feed.name] = [each for each in self._cached[feed.name] if each.samples == most]
        group.stop()
        fields = self._loading_fields(run, workers, 1, min)  # the first few hand-overs pay for imports
        cost = Measurement(0.0, 0.0, 0.0, float(max(run.timeline.samples)), 0.0, **fields | sizes.fields())
        self._caching_cost = settings.batch_size, cost
        return cost

    def _replay(self) -> None:
        """Give the loop cached batches from now on."""
        for feed in self._group.feeds:
            feed.switch(self._caching_settings, self._cached[feed.name])
        self._group.idle = False

    def _warm_up(self, settings: Settings) -> Timed:
        """Replay batches until the step has compiled, filled its queue and shown its period.

        Returns what loading those batches cost.
        """
        cost = yield from self._cache_batches(settings)
        if self._gpu.device is None:  # the first step may be what puts the model on its device
            self._gpu = GpuMonitor()
            self._events.find_device()
        self._replay()
        run, meter = self._start_timeline(), self._meter
        settling = 1 if self._events.is_recording else _SETTLING_BATCHES
        while (count := run.catch_up()) < 1 or (run.timeline.done[-1] < _SETTLING_SECONDS and count < settling):
            yield
        if settings.batch_size not in self._warm and meter.has_optimizer and self._group.loader_group.trains:
            while loop_period(meter.events, self._group.lead.name) is None and run.timeline.done[-1] < _PERIOD_SECONDS:
                yield
                run.catch_up()
        run.synchronize()
        self._set_phase("running")
        self._settle_pinning(settings)
        self._warm.add(settings.batch_size)
        pace = run.timeline.done[-1] / len(run.timeline.done)
        self._pace, self._usual_step = self._pace or pace, min(self._usual_step, pace)
        return cost

    def _settle_pinning(self, settings: Settings) -> None:
        """See whether the batches that the loop has stepped through may be pinned, and pin those for replays."""
        for feed in self._group.feeds if self._group.can_pin else ():
            feed.pinning.review()
            if self._gpu.device is None:  # pinning would start a device that the script does not use
                continue
            for cached in self._cached[feed.name]:
                feed.pinning.check(cached.batch())
                cached.pin_with(feed.pinning.pin if settings.pin_memory else None)

    def _probe(self, request: Request) -> Timed:
        """Measure the ceiling, by replaying cached batches through the step."""
        cost = yield from self._warm_up(request.settings)
        shortest, period = max(request.seconds, self._gpu.shortest_window()), self._period()
        most = _MAX_REPLAYS if self._gpu.device is None else math.inf
        run, cpu = self._start_timeline(), time.process_time()
        self._gpu.restart()
        while True:
            yield
            count = run.catch_up()
            elapsed = run.timeline.done[-1] if count else 0.0
            is_long = elapsed >= shortest and (count >= 4 or elapsed > 1)
            if count and count % period == 0 and (is_long or count >= most):
                break
            if self._group.ending and count >= period:
                count -= count % period
                break
        run.synchronize()
        cores = (time.process_time() - cpu) / (self._meter.clock() - run.began)
        groups = [run.timeline.work_seconds(at, at + period) for at in range(0, count, period)]
        seconds, usual = sum(groups), statistics.median(step for _, step in run.timeline.rows())
        rate, self._pace = sum(run.timeline.samples[:count]) / seconds, seconds / count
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
            pinning=sum(cached[0].pinning_seconds() for cached in self._cached.values() if cached),
            **self._gpu.figures(self._gpu.read()),
        )

    def _trial(self, request: Request) -> Timed:
        """Measure the loop with the request's settings."""
        settings, group = request.settings, self._group
        if settings.batch_size not in self._warm:
            yield from self._warm_up(settings)
        request = dataclasses.replace(request, seconds=max(request.seconds, self._gpu.shortest_window()))
        if not request.few_epochs:
            yield from self._leave_short_remainder(settings)
        group.switch(settings)
        # Without a fork, each worker imports the script before it shows any sign of life.
        imports = any(
            engine_for(each).multiprocessing_context(each).get_start_method() != "fork" for each in group.loaders
        )
        self._set_phase("starting workers" if imports and settings.num_workers else "running")
        cache = self._warm_cache.prepare(settings, self._pace) if cache_scope(settings) else None
        for feed in group.feeds:
            if feed.loader is not None and (feed.batch_source.settings or feed.loader).persistent_workers:
                feed.warm_up_workers()
        measurement = None
        while measurement is None:
            measurement = yield from self._time(request)
        return dataclasses.replace(measurement, cache=cache)

    def _leave_short_remainder(self, settings: Settings) -> Steps:
        """Go on to the next epoch, if the trial needs a whole one or would not finish in this one."""
        lead = self._group.lead
        if not lead.current or not (count := lead.current.count):
            return
        length, rounds = lead.current.length, FEW_ROUNDS * max(1, settings.num_workers)
        is_short = self._own_loop and not lead.takes_indices  # it starts again anyway
        if length is not None:
            left = length - count
            is_short |= length <= rounds or length * self._pace <= WHOLE_EPOCH
            # The last two rounds are loaded ahead, so their steps have the cores to themselves and would flatter.
            is_short |= left <= _MIN_ROUNDS * settings.num_workers + 1 or left * self._pace < _MIN_REMAINDER
        if is_short:
            if self._may_shorten:
                lead.current.limit = count
            self._replay()
            while lead.current or not self._group.asking:
                yield

    def _time(self, request: Request) -> Generator[None, None, Measurement | None]:
        """Run one window and measure it. Returns None if the epoch ended too soon."""
        group, sizes, workers = self._group, _BatchSizes(self._group), request.settings.num_workers
        while not group.asking:
            yield
        for feed in group.feeds:
            feed.on_batch = functools.partial(sizes.look, feed.name)
        accelerator.synchronize()
        self._gpu.restart()
        usage_at, warm_up_batches = {0: usage(group.worker_ids())}, group.lead.log.count()
        gc_timer, has_drawn = self._meter.gc_timer, bool(group.lead.current and group.lead.current.indices.has_begun)
        run, collected = self._start_timeline(), (0, gc_timer.seconds)
        busy: list[BusyTime] = []  # before the window opens. It counts where whole epochs are measured
        group.start()
        timeline, size = run.timeline, request.settings.batch_size
        batches = (
            math.ceil(self.epoch_samples / size) if self.epoch_samples and size and not group.lead.stream else None
        )
        window = TrialWindow(timeline, request, self.epoch_samples, batches, self._period())
        due, ends = 1, 0  # the count of batches, and of ended epochs, at which to ask the window again
        while True:
            yield
            count = run.catch_up()
            if timeline.broken or (group.ending and not timeline.epoch_ends):
                run.synchronize()
                if window.salvage():
                    break
                return None
            if count and (len(usage_at) == 1 or window.opens_now(lambda: group.lead.log.count() - warm_up_batches)):
                if not timeline.lags[-1]:  # the device may still have work that the events do not show
                    run.synchronize()
                window.opened, busy = count if len(usage_at) > 1 else None, busy + self._gpu.read()
                usage_at[count], collected = usage(group.worker_ids()), (count, gc_timer.seconds)
                self._set_phase("running")
            if count >= due or len(timeline.epoch_ends) > ends:
                if group.ending or not (more := window.remaining(self._slowest_load)):
                    break
                due, ends = count + more, len(timeline.epoch_ends)
        run.synchronize()
        busy = self._gpu.read()[1:] if window.first_batch else busy + self._gpu.read()  # one period spans the opening
        collecting = (gc_timer.seconds - collected[1]) / max(1, count - collected[0])
        sampler = group.lead.sampler()
        # A trial that begins in the middle of an epoch does not see what the sampler takes at its start.
        measurement = window.measure(sampler.first if sampler and has_drawn else 0.0)
        used = usage(group.worker_ids()) - usage_at.get(window.first_batch, usage_at[0])
        self._pace = measurement.batch_samples / measurement.steady_per_sec
        samples = sum(timeline.samples[: timeline.epoch_ends[0][0]]) if timeline.epoch_ends else self.epoch_samples
        fields = self._loading_fields(run, workers, max(workers, window.first_batch), statistics.fmean) | sizes.fields()
        private = fields["loads"].private if fields["loads"] else 0
        return dataclasses.replace(
            measurement,
            memory=psutil.Process().memory_info().rss + workers * private,
            timeline=timeline.rows(),
            sampler=sampler,
            collecting=collecting,
            collector=gc_timer.place,
            event_seconds=run.event_seconds / count,
            epoch_seconds=samples / measurement.samples_per_sec if samples else None,
            gpu_busy_before=self._busy_before,
            **fields | _usage_fields(used) | self._gpu.figures(busy),
        )

    def _slowest_load(self) -> float | None:
        return max(filter(None, (feed.log.mean_seconds() for feed in self._group.feeds)), default=None)

    def _loading_fields(
        self, run: RunningTimeline, workers: int, first: int, summarize: Callable[[list[float]], float]
    ) -> Any:
        """Return the fields of a `Measurement` that come from the workers' logs and the run's start.

        `summarize` makes one figure of the hand-over times from batch `first` on.
        """
        timeline, handover = run.timeline, list[float]()
        for feed in self._group.feeds:
            timed = min(5000, timeline.epoch_ends[0][0] if timeline.epoch_ends else len(timeline.got))
            own = [e for e in self._meter.events[run.start :] if e.kind == BATCH and e.loader == feed.name][:timed]
            rows = feed.log.rows()
            asked, came = [event.asked for event in own], [event.came for event in own]
            if delays := handover_delays(rows[rows["start"] >= run.began], workers, asked, came, first):
                handover.append(summarize(delays))
        return {
            "epoch_start": timeline.got[0],
            "spawn_seconds": timeline.spawning,
            "handover": sum(handover) if handover else None,
            "loads": merge_load_times(
                [summarize_loads(feed.log.rows(), feed.log.growth()) for feed in self._group.feeds]
            ),
        }


def _usage_fields(used: Usage) -> dict[str, float]:
    """Return the fields of a `Measurement` that describe the use of the CPUs."""
    return {
        "seconds": used.time,
        "cpu_cores": used.tree / used.time,
        "host_cores": used.host / used.time,
        "other_cores": max(0.0, used.machine - used.tree) / used.time,
        "kernel_share": min(1.0, used.kernel / used.tree) if used.tree > 0 else 0.0,
        "context_switches": max(0.0, used.switches) / used.time,
    }
