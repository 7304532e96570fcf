"""Predict the rate of settings that have not run, from what the workers and the step were seen to cost."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Iterable

import numpy as np

from autotune.config.settings import Settings
from autotune.measure.evidence import Evidence
from autotune.measure.records import LoadTimes, Measurement

EQUAL = 0.02  # rates this close are the same rate
# Fitted to the benchmark's real workloads on two cores.
_HEADROOM = 1.15  # workers that only just keep up fall behind at every hiccup
_CROWDING = 0.01  # lost for each runnable worker per core beyond the first
_MOST_CROWDING = 10
FIGHTING = 1.3  # times the usual CPU per sample: thread pools are fighting each other
THREADED = 1.15  # cores that a step keeps busy if it has threads
_THREAD_STALL = 1.2  # what such a step loses for each second of loading that the idle cores cannot take
CHEAPER_IN_PLACE = 0.55  # the least that loading without workers has cost, of what workers took
_CROWD = 3  # workers for each full core, beyond which their load times are no guide
_SAME_SIZE = 0.3  # batch sizes whose logarithms are this close share their costs
_QUEUED = 0.5  # of the ceiling's step; noise has never made a blocking step this much quicker
_WAKING = 0.0005  # seconds to reach one persistent worker
# Fitted to the simulated disks and stalls.
_QUEUEING = 1.4  # times the wait that fewer workers had: they now queue for storage
_SAME_WAIT = 1.25  # the most that a wait grows by noise
_SAME_WAIT_POWER = 0.3  # nor does it grow by more than this power of the workers' ratio
_MISREAD_WAIT = 0.3  # of a load's CPU time, which can show up as waiting
_WAITING = 0.1  # of the time; below it, storage is not what limits the loop
_DISK_HEADROOM = 1.35  # a disk nears its limit slowly, as reads come to queue
STALL = 3  # times the usual load
_SHORTEST_STALL = 0.03  # seconds
_STALL_WEIGHT = 6  # rare stalls are undercounted in a few seconds, so headroom weighs them more
_SEQUENCE = 507  # load times that stand for all; few worker counts divide it


@dataclasses.dataclass(frozen=True)
class BatchCosts:
    """Seconds for one batch of one size."""

    samples: float
    loads: tuple[float, ...]  # in a worker that has a core to itself: a typical sequence
    load: float  # their mean
    blocked: float
    worker_cpu: float
    handover: float
    collate: float

    @functools.cached_property
    def usual(self) -> float:
        return statistics.median(self.loads)

    @functools.cached_property
    def worst(self) -> float:
        return max(self.loads)


def _middle_blocked(found: Measurement, loads: LoadTimes) -> float:
    return statistics.median(loads.blocked) / found.batch_samples


@functools.lru_cache(maxsize=4096)
def _queue_period(loads: tuple[float, ...], workers: int, depth: int, consume: float, burst: int) -> float:
    """Seconds per batch when batches are dealt to the workers in turn, and taken in order, `burst` at a time."""
    window, count = workers * depth, len(loads)
    finished, taken, last = [0.0] * workers, [0.0] * window, 0.0
    start = 2 * workers
    total = start + math.ceil(max(count, 4 * window) / count) * count
    total += -(total - start) % workers
    opened = 0.0
    for index in range(total + 1):
        worker, slot = index % workers, index % window
        finished[worker] = max(finished[worker], taken[slot]) + loads[index % count]
        last = taken[slot] = max(finished[worker], last + (0 if index % burst else burst * consume))
        if index == start:
            opened = last
    return max((last - opened) / (total - start), consume)


class CostModel:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self.costs = functools.cache(self._costs)
        self.predict = functools.cache(self._predict)
        self._dearer = functools.cache(self._dearer_loads)
        runs = [(s, m, m.loads) for s, m in evidence.probes + evidence.trials if m.loads]
        fewest = min((s.worker_threads or 2**10 for s, _, _ in runs), default=0)
        calm = [
            statistics.fmean(each.cpu) / m.batch_samples for s, m, each in runs if (s.worker_threads or 2**10) == fewest
        ]
        # Thread pools that fight each other say nothing of what a batch costs.
        runs = [run for run in runs if statistics.fmean(run[2].cpu) / run[1].batch_samples <= FIGHTING * max(calm)]
        self._runs = [run for run in runs if not self._slowed_by_others(*run, runs)]
        # The most that storage gave, if more workers only made each of them wait longer.
        largest = max(runs, key=lambda run: run[0].num_workers, default=None)
        self.storage_rate = math.inf
        self.storage_slowdown = 1.0
        if largest and largest not in self._runs and largest[1].data_wait > _WAITING:
            self.storage_rate = max(m.steady_per_sec for _, m in evidence.trials) / evidence.workload.world
            least = min(_middle_blocked(m, each) for _, m, each in runs)
            # Workers that queue for one disk cannot slow each other by more than their number.
            self.storage_slowdown = min(largest[0].num_workers, _middle_blocked(*largest[1:]) / max(least, 1e-9))

    @staticmethod
    def _slowed_by_others(
        settings: Settings, found: Measurement, loads: LoadTimes, runs: list[tuple[Settings, Measurement, LoadTimes]]
    ) -> bool:
        blocked, cpu = _middle_blocked(found, loads), statistics.median(loads.cpu) / found.batch_samples
        for other, trial, each in runs:
            # Waits that stayed the same from one trial to a larger one outweigh a probe's few batches.
            crowd = settings.num_workers / max(1, other.num_workers)
            if (
                trial.timeline
                and crowd >= _QUEUEING
                and blocked < min(_SAME_WAIT, crowd**_SAME_WAIT_POWER) * _middle_blocked(trial, each)
            ):
                return False
        fewer = [_middle_blocked(m, each) for s, m, each in runs if s.num_workers < settings.num_workers]
        # Where stalls are most of the wait, a change in the usual one explains little.
        stalls = max(0.0, statistics.fmean(loads.blocked) / found.batch_samples - blocked)
        return bool(fewer) and blocked > _QUEUEING * min(fewer) + _MISREAD_WAIT * cpu + stalls

    def _costs(self, batch_size: int | None) -> BatchCosts:
        evidence = self._evidence
        probe = evidence.probe(batch_size)
        samples = probe.batch_samples if probe else float(batch_size or 1)
        # Trials see many more batches than probes do.
        runs = [run for run in self._runs if run[1].timeline and run[2].count] or self._runs
        if not runs:
            cpu, blocked = (evidence.reading.cpu, evidence.reading.blocked) if evidence.reading else (0.0, 0.0)
            load = samples * (cpu + blocked)
            return BatchCosts(samples, (load,), load, samples * blocked, samples * cpu, 0.0, 0.0)
        # In a crowd, a worker's own threads keep each other waiting, which looks like a stall.
        runs = [
            run for run in runs if run[0].num_workers <= _CROWD * evidence.cores or not evidence.cores_full(run[1])
        ] or runs
        nearest = min((m.batch_samples for _, m, _ in runs), key=lambda size: abs(math.log(size / samples)))
        runs = [run for run in runs if abs(math.log(run[1].batch_samples / nearest)) < _SAME_SIZE]
        weights = [max(1, each.count) for _, _, each in runs]

        def pooled(value: Callable[[Measurement, LoadTimes], float]) -> float:
            return float(np.average([value(m, each) for _, m, each in runs], weights=weights))

        scales = [samples / m.batch_samples for _, m, _ in runs]
        times = np.concatenate([np.add(run[2].cpu, run[2].blocked) * k for run, k in zip(runs, scales, strict=True)])
        shares = np.concatenate(
            [np.full(len(run[2].cpu), w / len(run[2].cpu)) for run, w in zip(runs, weights, strict=True)]
        )
        load = float(np.average(times, weights=shares))
        # Means of equal slices keep the rare stall that a random draw could miss.
        order = np.argsort(times)
        edges = np.linspace(0, shares.sum(), _SEQUENCE + 1)
        area = np.interp(edges, np.cumsum([0, *shares[order]]), np.cumsum([0, *(shares * times)[order]]))
        sequence = np.random.default_rng(0).permutation(np.diff(area) / np.diff(edges))
        fetch_cpu = pooled(lambda m, each: statistics.fmean(each.cpu) * samples / m.batch_samples)
        # With the cores full, a hand-over also waits its turn for one.
        handovers = [m.handover for _, m, _ in runs if m.handover and not evidence.cores_full(m)]
        handovers = handovers or sorted(m.handover for _, m, _ in self._runs if m.handover)[:1]
        return BatchCosts(
            samples,
            tuple(sequence.tolist()),
            load,
            load - fetch_cpu,
            fetch_cpu + max(0.0, pooled(lambda m, each: each.total_cpu - statistics.fmean(each.cpu))),
            statistics.median(handovers or [0.0]),
            pooled(lambda m, each: each.collate * samples / m.batch_samples),
        )

    def step(self, settings: Settings) -> tuple[float, float]:
        """Wall and CPU seconds of one step."""
        probe = self._evidence.probe(settings.batch_size, settings.intra_op_threads or 1)
        if probe is None:
            return 0.0, 0.0
        return probe.step_seconds, probe.step_seconds * probe.host_cores

    def _consume(self, settings: Settings, costs: BatchCosts) -> float:
        """Seconds from one batch to the next, if each is ready. A device works on during the hand-over."""
        wall = self.step(settings)[0]
        return max(wall, costs.handover) if self._queues_its_work else wall + costs.handover

    @functools.cached_property
    def _queues_its_work(self) -> bool:
        """Whether a step that had to wait for its batch returned sooner than any step can finish."""
        return any(found.step_seconds < _QUEUED * self.step(each)[0] for each, found in self._evidence.trials)

    def stall(self, batch_size: int | None) -> float:
        """How much longer than usual the slowest batches take, or 0 if loading is even."""
        usual, worst = self.costs(batch_size).usual, self.costs(batch_size).worst
        return worst - usual if worst > STALL * usual and worst > usual + _SHORTEST_STALL else 0.0

    def stall_noise(self, settings: Settings, seconds: float) -> float:
        """How far a rate over `seconds` is off by the luck of how many stalls it met."""
        costs = self.costs(settings.batch_size)
        if not (stall := self.stall(settings.batch_size)):
            return 0.0
        rate = self.predict(settings)
        share = sum(load > STALL * costs.usual for load in costs.loads) / len(costs.loads)
        in_place = share * stall * rate / costs.samples / self._evidence.workload.world
        lost = 1 - rate / self.bound(settings) if settings.num_workers else in_place
        stalls = share * seconds * rate / costs.samples / self._evidence.workload.world
        return max(0.0, lost) / math.sqrt(max(1.0, stalls))

    def bound(self, settings: Settings, costs: BatchCosts | None = None, cores: float | None = None) -> float:
        """Samples/s that no number of workers can pass, at this batch size and thread count."""
        costs = costs or self.costs(settings.batch_size)
        _, cpu = self.step(settings)
        period = max(
            self._consume(settings, costs),
            (cpu + costs.worker_cpu + costs.handover / 2) / (cores or self._evidence.cores),
            costs.samples / self.storage_rate,
            1e-7,
        )
        return self._evidence.workload.world * costs.samples / period

    def alone_at_best(self, settings: Settings) -> float:
        """Samples/s without workers if loading in place is much cheaper than it seemed, as it can be."""
        samples = self._evidence.workload.world * self.costs(settings.batch_size).samples
        step = self.step(settings)[0]
        return samples / (step + CHEAPER_IN_PLACE * (samples / self.predict(settings) - step))

    @functools.cached_property
    def start_costs(self) -> tuple[float, float]:
        """Seconds to start the workers of an epoch: once, and for each worker."""
        runs = [run for run in self._runs if not run[0].persistent_workers]
        if not runs:
            return 0.0, 0.0
        waits = [m.epoch_start - m.spawn_seconds - statistics.median(np.add(e.cpu, e.blocked)) for _, m, e in runs]
        return max(0.0, min(waits)), statistics.median(m.spawn_seconds / s.num_workers for s, m, _ in runs)

    def _dearer_loads(self, batch_size: int | None, headroom: float) -> tuple[tuple[float, ...], float]:
        """Load times with headroom, and the longest of them."""
        costs = self.costs(batch_size)
        stalls = 1 + _STALL_WEIGHT * (headroom - 1) if self.stall(batch_size) else 1
        loads = tuple(each * headroom * (stalls if each > STALL * costs.usual else 1) for each in costs.loads)
        return loads, max(loads)

    def _predict(self, settings: Settings, headroom: float = 1.0, even: bool = False) -> float:
        """Samples/s of the job. `headroom` makes loading dearer; `even` is a quick upper limit."""
        evidence, costs = self._evidence, self.costs(settings.batch_size)
        wall, cpu = self.step(settings)
        workers, cores, world = settings.num_workers, evidence.cores, evidence.workload.world
        if not workers:
            alone = costs.load
            if reading := evidence.reading:  # nothing is copied into shared memory
                alone = min(alone, max(costs.samples * (reading.cpu + reading.blocked), alone - costs.collate))
            return world * costs.samples / max(wall + alone, 1e-7)
        if headroom > 1 and self.storage_rate < math.inf:
            headroom *= _DISK_HEADROOM
        worker_cpu, consume = costs.worker_cpu, self._consume(settings, costs)
        # Headroom includes the hand-over, which a worker that is still loading answers late.
        load = (worker_cpu + costs.blocked) * headroom + costs.handover * (headroom > 1)
        threads = min(settings.intra_op_threads or 1, cores) if cpu > THREADED * wall else 0
        if threads:
            # A threaded step waits for its slowest thread, so loading that the idle cores cannot take stalls it.
            consume += _THREAD_STALL * max(0.0, worker_cpu - (cores - threads) * wall) / min(workers, cores)
        crowd = max(1.0, workers * worker_cpu / max(load, 1e-9) / cores)
        period = max(
            consume,
            load / workers,
            (cpu + worker_cpu + costs.handover / 2) / cores * (1 + _CROWDING * min(crowd - 1, _MOST_CROWDING)),
            costs.samples / self.storage_rate,
            1e-7,
        )
        burst = probe.burst if (probe := evidence.probe(settings.batch_size)) else 1
        if not even and (burst > 1 or costs.worst > (1 + EQUAL) * costs.load):
            loads, worst = self._dearer(settings.batch_size, headroom)
            depth = settings.prefetch_factor or 2
            if worst / workers > consume or burst > workers * depth:  # else even the slowest batches keep up
                period = max(period, _queue_period(loads, workers, depth, consume, burst))
        if not evidence.epoch_samples:
            return world * costs.samples / period
        batches = max(1, math.ceil(evidence.epoch_samples / costs.samples))
        once, each = (0.0, _WAKING) if settings.persistent_workers else self.start_costs
        epoch = max(
            load * crowd + batches * consume,
            math.ceil(batches / workers) * load + ((batches - 1) % workers + 1) * consume,
            batches * period + consume,
        )
        return world * batches * costs.samples / (once + each * workers + epoch)

    def best(self, candidates: Iterable[Settings], allows: Callable[[Settings], bool]) -> Settings | None:
        """The first of `candidates`, which come leanest first, that is about as fast as any."""
        rated, top = [], 0.0
        for settings in candidates:
            if self.predict(settings, _HEADROOM, True) > top * (1 + EQUAL / 10) and allows(settings):
                rated.append((self.predict(settings, _HEADROOM), settings))
                top = max(top, rated[-1][0])
        return next((settings for rate, settings in rated if rate >= top * (1 - EQUAL / 2)), None)
