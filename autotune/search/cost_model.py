"""The cost model: predict the rate of settings that have not run, from the measured cost of loading and the step."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from autotune.config.knobs import DEFAULT_PREFETCH
from autotune.config.settings import Settings, restarts_workers
from autotune.measure.evidence import Evidence
from autotune.measure.records import LoadTimes, Measurement

EQUAL = 0.02  # rates this close are the same rate
# Fitted to the benchmark's real workloads on two cores.
_HEADROOM = 1.15  # workers that only just keep up fall behind at every hiccup
_CROWDING = 0.01  # lost for each runnable worker per core beyond the first
_MAX_CROWDING = 10
FIGHTING = 1.3  # times the usual CPU per sample: thread pools are fighting each other
THREADED = 1.15  # cores that a step keeps busy if it has threads
_THREAD_STALL = 1.2  # what such a step loses for each second of loading that the idle cores cannot take
CHEAPER_IN_PLACE = 0.55  # the least that loading without workers has cost, of what workers took
_NOISY_CROWD = 3  # workers for each full core, beyond which their load times are no guide
_SAME_SIZE = 0.3  # batch sizes whose logarithms are this close share their costs
_QUEUED = 0.5  # of the ceiling's step; noise has never made a blocking step this much quicker
_WAKING = 0.0005  # seconds to reach one persistent worker
_UNSEEN_HANDOVER = 0.0005  # seconds, until one has been timed
# Fitted to the simulated disks and stalls.
_QUEUEING = 1.4  # times the wait that fewer workers had: they now queue for storage
_SAME_WAIT = 1.25  # the most that a wait grows by noise
_SAME_WAIT_POWER = 0.3  # nor does it grow by more than this power of the workers' ratio
_MISREAD_WAIT = 0.3  # of a load's CPU time, which can show up as waiting
WAITING_SHARE = 0.1  # of the time. A loop that waits less for its batches counts as fed
_DISK_HEADROOM = 1.35  # a disk nears its limit slowly, as reads come to queue
STALL = 3  # times the usual load
_SHORTEST_STALL = 0.03  # seconds
_STALL_WEIGHT = 6  # rare stalls are undercounted in a few seconds, so headroom weighs them more
_SEQUENCE = 507  # load times that stand for all; few worker counts divide it


@dataclasses.dataclass(frozen=True)
class BatchCosts:
    """What one batch of one size costs. All but `samples` are seconds."""

    samples: float
    loads: tuple[float, ...]  # a typical sequence of load times, in a worker that has a core to itself
    load: float  # their mean
    blocked: float  # the part of it that waits for storage
    worker_cpu: float  # the CPU time of a worker, sending included
    handover: float  # what the training process waits for a batch that is ready
    collate: float

    @functools.cached_property
    def usual(self) -> float:
        return statistics.median(self.loads)

    @functools.cached_property
    def worst(self) -> float:
        return max(self.loads)

    @property
    def stall_share(self) -> float:
        """The share of the batches that take much longer to load than the usual one."""
        return sum(load > STALL * self.usual for load in self.loads) / len(self.loads)

    @property
    def sending(self) -> float:
        """A worker's CPU time for handing the batch over."""
        return self.worker_cpu - (self.load - self.blocked)


class _Run(NamedTuple):
    """A trial or a probe in which the workers timed their loading."""

    settings: Settings
    measurement: Measurement
    loads: LoadTimes

    @property
    def cpu(self) -> float:
        """The mean CPU seconds for each sample."""
        return statistics.fmean(self.loads.cpu) / self.measurement.batch_samples

    @property
    def blocked(self) -> float:
        """The median seconds of waiting for each sample."""
        return statistics.median(self.loads.blocked) / self.measurement.batch_samples

    def is_queueing(self, runs: list["_Run"]) -> bool:
        """Whether its workers waited longer than fewer did in other `runs`, as they do for saturated storage."""
        workers, samples = self.settings.num_workers, self.measurement.batch_samples
        for other in runs:
            # Waits that stayed the same from one trial to a larger one outweigh a probe's few batches.
            ratio = workers / max(1, other.settings.num_workers)
            is_same_wait = self.blocked < min(_SAME_WAIT, ratio**_SAME_WAIT_POWER) * other.blocked
            if other.measurement.timeline and ratio >= _QUEUEING and is_same_wait:
                return False
        fewer = [other.blocked for other in runs if other.settings.num_workers < workers]
        # Where stalls are most of the wait, a change in the usual one explains little.
        stalls = max(0.0, statistics.fmean(self.loads.blocked) / samples - self.blocked)
        misread = _MISREAD_WAIT * statistics.median(self.loads.cpu) / samples
        return bool(fewer) and self.blocked > _QUEUEING * min(fewer) + misread + stalls


@functools.lru_cache(maxsize=4096)
def _queue_period(loads: tuple[float, ...], workers: int, depth: int, fed_period: float, burst: int) -> float:
    """Simulate torch's queue, and return the seconds per batch.

    Batches are dealt to the workers in turn, and taken in order, `burst` at a time. A fed loop takes one each
    `fed_period`.
    """
    window, count = workers * depth, len(loads)
    finished, taken, last = [0.0 for _ in range(workers)], [0.0 for _ in range(window)], 0.0
    start = 2 * workers
    total = start + math.ceil(max(count, 4 * window) / count) * count
    total += -(total - start) % workers
    opened = 0.0
    for index in range(total + 1):
        worker, slot = index % workers, index % window
        finished[worker] = max(finished[worker], taken[slot]) + loads[index % count]
        last = taken[slot] = max(finished[worker], last + (0 if index % burst else burst * fed_period))
        if index == start:
            opened = last
    return max((last - opened) / (total - start), fed_period)


def _load_sequence(runs: list[_Run], weights: list[int], samples: float) -> tuple[float, ...]:
    """Return load times for batches of `samples`, in a random order, that have the distribution of the runs'.

    Each is the mean of an equal slice of that distribution. A random draw could miss a rare stall.
    """
    scaled = [np.add(run.loads.cpu, run.loads.blocked) * samples / run.measurement.batch_samples for run in runs]
    times = np.concatenate(scaled)
    shares = np.concatenate(
        [np.full(len(each), weight / len(each)) for each, weight in zip(scaled, weights, strict=True)]
    )
    order = np.argsort(times)
    edges = np.linspace(0, shares.sum(), _SEQUENCE + 1)
    area = np.interp(edges, np.cumsum([0, *shares[order]]), np.cumsum([0, *(shares * times)[order]]))
    return tuple(np.random.default_rng(0).permutation(np.diff(area) / np.diff(edges)).tolist())


class CostModel:
    """Predicts samples/s for any settings. A search, a live run and the diagnosis all use it."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self.costs = functools.cache(self._costs)
        self.predict = functools.cache(self._predict)
        self._probe = functools.cache(evidence.probe)
        self._padded_loads = functools.cache(self._pad_loads)
        runs = [
            _Run(each, measurement, measurement.loads)
            for each, measurement in evidence.probes + evidence.trials
            if measurement.loads
        ]
        fewest_threads = min((run.settings.worker_threads or math.inf for run in runs), default=0)
        calm = [run.cpu for run in runs if (run.settings.worker_threads or math.inf) == fewest_threads]
        # Thread pools that fight each other say nothing of what a batch costs.
        runs = [run for run in runs if run.cpu <= FIGHTING * max(calm)]
        self._runs = [run for run in runs if not run.is_queueing(runs)]
        self.storage_rate = math.inf  # one rank's samples/s, if more workers only made each of them wait longer
        self.storage_slowdown = 1.0  # how much longer
        largest = max(runs, key=lambda run: run.settings.num_workers, default=None)
        if largest and largest not in self._runs and largest.measurement.data_wait > WAITING_SHARE:
            self.storage_rate = (
                max(measurement.steady_per_sec for _, measurement in evidence.trials) / evidence.workload.world
            )
            slowdown = largest.blocked / max(min(run.blocked for run in runs), 1e-9)
            # Workers that queue for one disk cannot slow each other by more than their number.
            self.storage_slowdown = min(largest.settings.num_workers, slowdown)

    def _costs(self, batch_size: int | None) -> BatchCosts:
        """Pool the runs that say most about this batch size. Call it as `costs`, which caches."""
        evidence = self._evidence
        probe = evidence.probe(batch_size)
        samples = probe.batch_samples if probe else float(batch_size or 1)
        # Trials see many more batches than probes do.
        runs = [run for run in self._runs if run.measurement.timeline and run.loads.count] or self._runs
        if not runs:
            alone = evidence.sample_costs
            cpu, blocked = (samples * alone.cpu, samples * alone.blocked) if alone else (0.0, 0.0)
            return BatchCosts(samples, (cpu + blocked,), cpu + blocked, blocked, cpu, 0.0, 0.0)
        # In a crowd, a worker's own threads keep each other waiting, which looks like a stall.
        most = _NOISY_CROWD * evidence.cores
        runs = [
            run for run in runs if run.settings.num_workers <= most or not evidence.cores_full(run.measurement)
        ] or runs
        nearest = min((run.measurement.batch_samples for run in runs), key=lambda size: abs(math.log(size / samples)))
        runs = [run for run in runs if abs(math.log(run.measurement.batch_samples / nearest)) < _SAME_SIZE]
        weights = [max(1, run.loads.count) for run in runs]

        def pooled(value: Callable[[_Run], float]) -> float:
            return float(np.average(list(map(value, runs)), weights=weights))

        sequence = _load_sequence(runs, weights, samples)
        load, fetch_cpu = statistics.fmean(sequence), pooled(lambda run: run.cpu * samples)
        sending = max(0.0, pooled(lambda run: run.loads.total_cpu - statistics.fmean(run.loads.cpu)))
        # With the cores full, a hand-over also waits its turn for one.
        handovers = [
            run.measurement.handover
            for run in runs
            if run.measurement.handover and not evidence.cores_full(run.measurement)
        ]
        handovers = handovers or sorted(run.measurement.handover for run in self._runs if run.measurement.handover)[:1]
        handover = statistics.median(handovers or [_UNSEEN_HANDOVER])
        collate = pooled(lambda run: run.loads.collate * samples / run.measurement.batch_samples)
        return BatchCosts(samples, sequence, load, load - fetch_cpu, fetch_cpu + sending, handover, collate)

    def filling_workers(self, batch_size: int | None) -> int:
        """Count the workers that just fill the cores, given the share of loading that waits."""
        costs = self.costs(batch_size)
        return max(1, round(self._evidence.cores * (1 + costs.blocked / max(costs.worker_cpu, 1e-9))))

    def step(self, settings: Settings) -> tuple[float, float]:
        """Return the wall and the CPU seconds of one step with these settings' batch size and threads."""
        probe = self._probe(settings.batch_size, settings.intra_op_threads or 1)
        if probe is None:
            return 0.0, 0.0
        return probe.step_seconds, probe.step_seconds * probe.host_cores

    def _fed_period(self, settings: Settings, costs: BatchCosts) -> float:
        """Return the seconds from one batch to the next if each is ready. A GPU works on during the hand-over."""
        wall = self.step(settings)[0]
        return max(wall, costs.handover) if self._queues_its_work else wall + costs.handover

    @functools.cached_property
    def _queues_its_work(self) -> bool:
        """Whether the step only queues work for a device: after waiting for a batch, it returns too soon to be done."""
        return any(
            measurement.step_seconds < _QUEUED * self.step(each)[0] for each, measurement in self._evidence.trials
        )

    def stall(self, batch_size: int | None) -> float:
        """Return how much longer than usual the slowest batches take to load, or 0 if loading is even."""
        usual, worst = self.costs(batch_size).usual, self.costs(batch_size).worst
        return worst - usual if worst > STALL * usual and worst > usual + _SHORTEST_STALL else 0.0

    def stall_noise(self, settings: Settings, seconds: float) -> float:
        """Estimate the relative error of a rate over `seconds` that comes from the luck of how many stalls it met."""
        if not (stall := self.stall(settings.batch_size)):
            return 0.0
        costs, rate = self.costs(settings.batch_size), self.predict(settings)
        stalls_per_sec = costs.stall_share * rate / costs.samples / self._evidence.workload.world
        lost = 1 - rate / self.bound(settings) if settings.num_workers else stall * stalls_per_sec
        return max(0.0, lost) / math.sqrt(max(1.0, stalls_per_sec * seconds))

    def bound(self, settings: Settings, costs: BatchCosts | None = None, cores: float | None = None) -> float:
        """Return the samples/s that no number of workers can pass, at this batch size and thread count."""
        costs = costs or self.costs(settings.batch_size)
        _, cpu = self.step(settings)
        period = max(
            self._fed_period(settings, costs),
            (cpu + costs.worker_cpu + costs.handover / 2) / (cores or self._evidence.cores),
            costs.samples / self.storage_rate,
            1e-7,
        )
        return self._evidence.workload.world * costs.samples / period

    def best_without_workers(self, settings: Settings) -> float:
        """Return the highest samples/s to hope for without workers, where loading can be much cheaper."""
        samples = self._evidence.workload.world * self.costs(settings.batch_size).samples
        step = self.step(settings)[0]
        return samples / (step + CHEAPER_IN_PLACE * (samples / self.predict(settings) - step))

    @functools.cached_property
    def start_costs(self) -> tuple[float, float]:
        """The seconds that starting an epoch's workers takes: once, and for each worker."""
        runs = [run for run in self._runs if restarts_workers(run.settings)]
        if not runs:
            return 0.0, 0.0
        waits = [m.epoch_start - m.spawn_seconds - statistics.median(np.add(e.cpu, e.blocked)) for _, m, e in runs]
        return max(0.0, min(waits)), statistics.median(m.spawn_seconds / s.num_workers for s, m, _ in runs)

    def _pad_loads(self, batch_size: int | None, headroom: float) -> tuple[tuple[float, ...], float]:
        """Return the load times with headroom added, and the longest of them."""
        costs = self.costs(batch_size)
        stalls = (1 + _STALL_WEIGHT * (headroom - 1)) if self.stall(batch_size) else 1
        loads = tuple(each * headroom * (stalls if each > STALL * costs.usual else 1) for each in costs.loads)
        return loads, max(loads)

    def _predict(self, settings: Settings, headroom: float = 1.0, even: bool = False) -> float:
        """Predict the job's samples/s over a whole epoch. Call it as `predict`, which caches.

        `headroom` multiplies the load times. `even` ignores their variation, which gives an upper limit quickly.
        """
        evidence, costs = self._evidence, self.costs(settings.batch_size)
        wall, cpu = self.step(settings)
        workers, cores, world = settings.num_workers, evidence.cores, evidence.workload.world
        if not workers:
            alone = costs.load
            if sample_costs := evidence.sample_costs:  # nothing is copied into shared memory
                alone = min(
                    alone, max(costs.samples * (sample_costs.cpu + sample_costs.blocked), alone - costs.collate)
                )
            return world * costs.samples / max(wall + alone, 1e-7)
        if headroom > 1 and self.storage_rate < math.inf:
            headroom *= _DISK_HEADROOM
        worker_cpu, fed_period = costs.worker_cpu, self._fed_period(settings, costs)
        # Headroom includes the hand-over, which a worker that is still loading answers late.
        load = (worker_cpu + costs.blocked) * headroom + (costs.handover if headroom > 1 else 0.0)
        threads = min(settings.intra_op_threads or 1, cores) if cpu > THREADED * wall else 0
        if threads:
            # A threaded step waits for its slowest thread, so loading that the idle cores cannot take stalls it.
            fed_period += _THREAD_STALL * max(0.0, worker_cpu - (cores - threads) * wall) / min(workers, cores)
        crowd = max(1.0, workers * worker_cpu / max(load, 1e-9) / cores)
        period = max(
            fed_period,
            load / workers,
            (cpu + worker_cpu + costs.handover / 2) / cores * (1 + _CROWDING * min(crowd - 1, _MAX_CROWDING)),
            costs.samples / self.storage_rate,
            1e-7,
        )
        burst = probe.burst if (probe := self._probe(settings.batch_size)) else 1
        if not even and (burst > 1 or costs.worst > (1 + EQUAL) * costs.load):
            loads, worst = self._padded_loads(settings.batch_size, headroom)
            depth = settings.prefetch_factor or DEFAULT_PREFETCH
            if worst / workers > fed_period or burst > workers * depth:  # else even the slowest batches keep up
                period = max(period, _queue_period(loads, workers, depth, fed_period, burst))
        if not evidence.epoch_samples:
            return world * costs.samples / period
        batches = max(1, math.ceil(evidence.epoch_samples / costs.samples))
        once, each = (0.0, _WAKING) if settings.persistent_workers else self.start_costs
        epoch = max(
            load * crowd + batches * fed_period,
            math.ceil(batches / workers) * load + ((batches - 1) % workers + 1) * fed_period,
            batches * period + fed_period,
        )
        return world * batches * costs.samples / (once + each * workers + epoch)

    def best(self, candidates: Iterable[Settings], allows: Callable[[Settings], bool]) -> Settings | None:
        """Return the first of the `candidates`, which come leanest first, that is allowed and about as fast as any."""
        rated, top = [], 0.0
        for settings in candidates:
            if self.predict(settings, _HEADROOM, True) > top * (1 + EQUAL / 10) and allows(settings):
                rated.append((self.predict(settings, _HEADROOM), settings))
                top = max(top, rated[-1][0])
        return next((settings for rate, settings in rated if rate >= top * (1 - EQUAL / 2)), None)
