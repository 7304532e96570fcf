"""All that is known about one loader, as a value.

The safety policy, the search and the diagnosis are functions of it.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from autotune.config.knobs import DEFAULT_PREFETCH, KNOBS, WORKER_KNOBS, KnobBounds
from autotune.config.settings import Settings, has_other_workers, restarts_workers, with_knobs
from autotune.measure.records import (
    CacheCosts,
    Failure,
    Measurement,
    Record,
    Request,
    SampleCosts,
    Workload,
    checked_workers,
)

# The purposes of the trials that confirm a gain: over the baseline, the committed profile, and the plain settings.
CONFIRM, REMATCH, BOOST_CONFIRM = "confirm", "rematch", "confirm boosts"
BOOSTED = "boosted"  # the purpose of a first trial with boosts
COUNTED, COUNT_CONFIRM = "other count", "confirm count"  # of trials that only advise on a trainer's own workers
ESTIMATED = "estimated"  # the purpose of a probe that was not run, but derived from the step's time in another run
_FULL = 0.92  # of the cores. Saturated runs of the benchmark read 0.93 and more
_BUSY_SHARE, _BUSY_CORES = 0.15, 0.4  # other programs matter once they take this share of the cores, and this many
_QUIET_SHARE = 0.025  # of the cores. A program that runs all the time gets more, however many workers push it aside
# How far repeats of a run differed on the benchmark: one that only sleeps, and one that fills the cores.
_TIMER_NOISE, _CPU_DRIFT = 0.005, 0.035
_COMPUTES = 0.25  # cores. A step that computes on the CPU keeps this many busy even among other programs


@dataclasses.dataclass(frozen=True)
class Space:
    """The search space: the values that each knob may take."""

    options: dict[str, tuple[Any, ...]]
    searched: tuple[str, ...]  # the knobs that have more than one value
    open_ended: tuple[str, ...] = ()  # the knobs left on `auto`
    listed: tuple[str, ...] = ()  # the knobs whose values the user has given

    def nearest(self, knob: str, value: Any) -> Any:
        """Return the knob's option that is closest to `value`."""
        return min(self.options[knob], key=lambda option: abs((option or 0) - (value or 0)))

    def snap(self, settings: Settings) -> Settings:
        """Return the closest settings in the space."""
        return with_knobs(settings, **{knob: self.nearest(knob, getattr(settings, knob)) for knob in KNOBS})

    def contains(self, settings: Settings) -> bool:
        """Whether the config offers these settings. A knob on `auto` offers any value."""
        free = self.open_ended if settings.num_workers else (*self.open_ended, *WORKER_KNOBS)
        return all(knob in free or getattr(settings, knob) in self.options[knob] for knob in KNOBS)


def build_space(candidates: Mapping[str, tuple[Any, ...] | None], workload: Workload, *, exact: bool = False) -> Space:
    """Make the space from the config's `candidates`. A knob that cannot be tuned here keeps the baseline's value.

    If the run is to be `exact`, all do.
    """
    options: dict[str, tuple[Any, ...]] = {}
    searched, open_ended = [], []
    for knob, row in KNOBS.items():
        listed, baseline = candidates.get(knob), getattr(workload.baseline, knob)
        is_unasked = row.on_request and knob not in candidates
        if exact or knob not in workload.tunable or is_unasked or (row.needs_accelerator and not workload.can_pin):
            options[knob] = (baseline,)
            continue
        automatic = row.values(KnobBounds(workload.resources.cpus_per_rank, workload.epoch_samples, baseline))
        options[knob] = listed or tuple(sorted(set(automatic) - {None}))
        if listed is None:
            open_ended.append(knob)
        if listed is None or len(listed) > 1:
            searched.append(knob)
    if options["prefetch_factor"] == (None,):
        options["prefetch_factor"] = (DEFAULT_PREFETCH,)
    if workload.has_worker_init and workload.baseline.num_workers:
        # Without workers torch would skip the user's worker_init_fn.
        options["num_workers"] = tuple(filter(None, options["num_workers"])) or (workload.baseline.num_workers,)
    return Space(options, tuple(searched), tuple(open_ended), tuple(filter(candidates.get, candidates)))


@dataclasses.dataclass(frozen=True)
class Candidate:
    """Settings that the search has tried, with the result of all their trials before confirmation."""

    settings: Settings
    score: float
    error: float  # relative
    last: Measurement


@dataclasses.dataclass(frozen=True)
class Evidence:
    """A workload, its search space, and the records of all that has been measured or checked on it."""

    workload: Workload
    space: Space
    records: tuple[Record, ...] = ()
    gpu_busy_weight: float = 0.1
    script: bool = False  # the workload is the user's own script, and not a `dataset` config
    trusts_stream: bool = False
    is_exact: bool = False  # nothing may change that could change a batch or a random number

    def plus(self, record: Record) -> Evidence:
        """Return the evidence with one more record, corrected for what is known already."""
        if measurement := record.measurement:
            ceilings = [probe for _, probe in self.probes]
            if record.request.kind == "probe" or not ceilings:
                ceilings.append(measurement)
            if not any(ceiling.gpu_busy for ceiling in ceilings):
                # A GPU that reads idle even at the ceiling is not the step's, or its driver cannot tell.
                measurement = dataclasses.replace(measurement, gpu_busy=None)
            record = self._in_later_epochs(dataclasses.replace(record, measurement=measurement))
        evidence = dataclasses.replace(self, records=(*self.records, record))
        if record.sample_costs and not self.sample_costs:  # only now is it known whether earlier trials have a memo
            return dataclasses.replace(self, records=tuple(map(evidence._in_later_epochs, evidence.records)))
        return evidence

    def _in_later_epochs(self, record: Record) -> Record:
        """Return the record as it is, or projected if it is of a trial that the dataset's own cache will speed up."""
        if not (record.measurement and record.request.kind == "trial" and self.keeps_memo(record.settings)):
            return record
        return dataclasses.replace(record, measurement=self._once_memoized(record.settings, record.measurement))

    def keeps_memo(self, settings: Settings) -> bool:
        """Whether later epochs come from the dataset's own cache: without workers, or in the baseline's own."""
        costs = self.sample_costs
        # A trainer's workers stay anyway, and what it keeps may be only a buffer of recent samples.
        if not costs or costs.memoized is None or self.workload.trainer or restarts_workers(settings):
            return False
        fits = costs.sample_bytes * (self.epoch_samples or 0) < self.workload.resources.memory_free
        return fits and not (
            has_other_workers(self.baseline, settings) and (settings.num_workers or costs.memo_is_random)
        )

    def _once_memoized(self, settings: Settings, measurement: Measurement) -> Measurement:
        """Project a run of the first epoch to later ones, in which the dataset's own cache is full."""
        costs = self.sample_costs
        assert costs and costs.memoized is not None
        samples = measurement.batch_samples / max(1, settings.num_workers)
        period = self.period(measurement)
        cold, warm = samples * (costs.cpu + costs.blocked), samples * costs.memoized
        wait = measurement.data_wait * period
        later_wait = min(wait, max(wait - (cold - warm), warm, measurement.handover or 0))
        probe = self.probe(settings.batch_size)
        later = min(period, max(period - wait + later_wait, probe.step_seconds if probe else 0))
        rate = measurement.samples_per_sec * period / later
        return dataclasses.replace(
            measurement,
            samples_per_sec=rate,
            first_epoch_per_sec=measurement.samples_per_sec,
            steady_per_sec=max(rate, measurement.steady_per_sec),
            data_wait=later_wait / later,
            start_share=min(measurement.start_share, later_wait / later),
            epoch_seconds=measurement.epoch_seconds and measurement.epoch_seconds * later / period,
        )

    @property
    def baseline(self) -> Settings:
        return self.workload.baseline

    @property
    def cores(self) -> float:
        """The usable cores of one rank."""
        return self.workload.resources.cpus_per_rank

    def of_kind(self, *kinds: str) -> list[Record]:
        """Return the records whose request is of one of these kinds."""
        return [record for record in self.records if record.request.kind in kinds]

    @functools.cached_property
    def probes(self) -> list[tuple[Settings, Measurement]]:
        return [(record.settings, record.measurement) for record in self.of_kind("probe") if record.measurement]

    @functools.cached_property
    def trials(self) -> list[tuple[Settings, Measurement]]:
        return [(record.settings, record.measurement) for record in self.of_kind("trial") if record.measurement]

    def runs(self, settings: Settings | None) -> list[Measurement]:
        """Return the measurements of all trials of these settings."""
        return [measurement for each, measurement in self.trials if each == settings]

    @functools.cached_property
    def failures(self) -> list[tuple[Request, Failure]]:
        return [(record.request, record.failure) for record in self.records if record.failure]

    @functools.cached_property
    def sample_costs(self) -> SampleCosts | None:
        return next((record.sample_costs for record in self.records if record.sample_costs), None)

    @functools.cached_property
    def cache_costs(self) -> dict[str, CacheCosts]:
        """What each scope of the cache would save, if that has been looked at."""
        return {costs.scope: costs for record in self.records for costs in record.cache_costs}

    @functools.cached_property
    def epoch_samples(self) -> int | None:
        return (self.sample_costs and self.sample_costs.epoch_samples) or self.workload.epoch_samples

    @property
    def has_ceiling(self) -> bool:
        """Whether the step was timed alone. A live run cannot do that, nor a search that ends too soon."""
        return not any(record.request.purpose == ESTIMATED for record in self.records)

    @property
    def has_loading_state(self) -> bool:
        """Whether loading without workers has opened a file or filled a cache in the host."""
        return any(record.has_loading_state for record in self.records)

    @functools.cached_property
    def search_records(self) -> list[Record]:
        """The trials that looked for good settings, as opposed to those that confirm a gain."""
        others = CONFIRM, REMATCH, BOOST_CONFIRM, COUNTED, COUNT_CONFIRM
        return [each for each in self.of_kind("trial") if each.request.purpose not in others]

    @functools.cached_property
    def candidates(self) -> dict[Settings, Candidate]:
        """Each setting that the search has measured, with the mean score of its trials and the noise of that."""
        runs: dict[Settings, list[Measurement]] = {}
        for record in self.search_records:
            if record.measurement:
                runs.setdefault(record.settings, []).append(record.measurement)
        return {
            settings: Candidate(
                settings,
                statistics.fmean(self.usual_score(settings, run) for run in each),
                math.hypot(*map(self.noise, each)) / len(each),
                each[-1],
            )
            for settings, each in runs.items()
        }

    def score(self, measurement: Measurement) -> float:
        """Return the objective of the search: samples/s, weighted a little by the GPU's busy ratio."""
        if measurement.gpu_busy is None:
            return measurement.samples_per_sec
        # NVML reads whole percents, and zero would erase the rate.
        return float(measurement.samples_per_sec * max(0.01, measurement.gpu_busy) ** self.gpu_busy_weight)

    def usual_score(self, settings: Settings, run: Measurement) -> float:
        """Return a run's score as if it had met the machine's usual load.

        Where other programs come and go, a trial that fell into their pause would otherwise beat better settings.
        """
        if not self._bursts:
            return self.score(run)
        limit, ours = self._room_to_speed_up(settings, run) if self.lacked_cores(run) else 1.0, settings.num_workers + 1
        # Cores that are too few are shared out by process.
        left = (max(self.cores - theirs, self.cores * ours / (ours + theirs)) for theirs in self._bursts)
        return self.score(run) * statistics.fmean(min(limit, cores / max(run.cpu_cores, 1e-9)) for cores in left)

    @functools.cached_property
    def _bursts(self) -> list[float]:
        """The cores that other programs wanted in each of the search's trials, if they ran in some and not in all."""
        trials = [(record.settings, record.measurement) for record in self.search_records if record.measurement]
        if not self.met_bursts([run for _, run in trials]):
            return []
        return [
            self.other_cores(run)
            * ((settings.num_workers + 1) / max(run.cpu_cores, 1) if self.lacked_cores(run) else 1)
            for settings, run in trials
        ]

    def _room_to_speed_up(self, settings: Settings, run: Measurement) -> float:
        """Return how many times as fast a run could be with cores to spare, until its step or workers limit it."""
        # Without confirmation's runs, which must not change the settings that they are to confirm.
        searched = dataclasses.replace(self, records=(*self.of_kind("probe"), *self.search_records))
        by_step = max(run.samples_per_sec, searched.ceiling(settings.batch_size)) / run.samples_per_sec
        if settings.num_workers and run.loads:
            load = run.loads.total_cpu + statistics.fmean(run.loads.blocked)
            by_loading = settings.num_workers * self.period(run) / max(load, 1e-9)
        else:
            by_loading = (settings.intra_op_threads or 1) / max(run.cpu_cores, 1e-9)
        return max(1.0, min(by_step, by_loading))

    def period(self, measurement: Measurement) -> float:
        """Return one rank's seconds per batch, including each batch's share of the epoch's start."""
        return self.workload.world * measurement.batch_samples / measurement.samples_per_sec

    def other_cores(self, measurement: Measurement) -> float:
        """Count the cores that other programs took from this rank. Under a quota, they first use those beyond it."""
        node = self.workload.resources
        spare = max(0.0, node.allowed_cpus - node.cpu_quota) / node.ranks if node.cpu_quota else 0.0
        return max(0.0, measurement.other_cores - spare)

    def cores_full(self, measurement: Measurement) -> bool:
        """Whether the run left no core idle. Other programs count for at most half, as they would yield the rest."""
        return measurement.cpu_cores + min(self.other_cores(measurement), self.cores / 2) >= _FULL * self.cores

    def cores_taken(self, measurement: Measurement) -> float:
        """Count the cores that other programs took, or return 0 if they are too few to matter."""
        others = self.other_cores(measurement)
        return others if others > max(_BUSY_CORES, _BUSY_SHARE * self.cores) else 0.0

    def lacked_cores(self, measurement: Measurement) -> bool:
        """Whether the run and other programs together left no core idle, so that its rate depends on theirs."""
        return measurement.cpu_cores + self.other_cores(measurement) >= _FULL * self.cores

    def is_undisturbed(self, measurement: Measurement) -> bool:
        return self.other_cores(measurement) < _QUIET_SHARE * self.cores

    def met_bursts(self, runs: Sequence[Measurement]) -> bool:
        """Whether other programs took cores in some of these runs, and rested in others."""
        return any(map(self.cores_taken, runs)) and any(map(self.is_undisturbed, runs))

    def step_may_queue(self, batch_size: int | None) -> bool:
        """Whether the step may leave work to a device. One that computes on the CPU stops while the loop waits."""
        probe = self.probe(batch_size)
        return probe is not None and (probe.on_gpu or probe.host_cores < _COMPUTES)

    def lost_share(self, measurement: Measurement, batch_size: int | None) -> float:
        """Return the share of the time that waiting for batches cost. A wait in which a GPU worked costs nothing."""
        probe = self.probe(batch_size)
        if not (probe and self.step_may_queue(batch_size)) or measurement.step_seconds > probe.step_seconds * _FULL:
            return measurement.data_wait
        return min(measurement.data_wait, max(0.0, 1 - measurement.samples_per_sec / probe.samples_per_sec))

    def ceiling(self, batch_size: int | None) -> float:
        """Return the highest samples/s that the step was seen to allow: in a probe, or in a trial less its waiting."""
        rates = [probe.samples_per_sec for each, probe in self.probes if each.batch_size == batch_size]
        rates += [
            run.samples_per_sec / max(1e-9, 1 - self.lost_share(run, batch_size))
            for each, run in self.trials
            if each.batch_size == batch_size
        ]
        return max(rates)

    def starved_share(self, measurement: Measurement) -> float:
        """Return the share of the time spent waiting for batches that were not loaded yet, the epoch's start aside."""
        return max(
            0.0,
            measurement.data_wait - measurement.start_share - (measurement.handover or 0) / self.period(measurement),
        )

    @functools.cached_property
    def other_cores_stdev(self) -> float:
        """The standard deviation of the cores that other programs took, between runs of the same settings.

        Runs of different settings do not count, as more workers push other programs aside.
        """
        if not any(self.cores_taken(run) for _, run in self.trials):
            return 0.0
        repeats = ([self.other_cores(run) for run in self.runs(settings)] for settings in dict(self.trials))
        variances = [statistics.variance(each) for each in repeats if len(each) > 1 for _ in each[1:]]
        return math.sqrt(statistics.fmean(variances or [0]))

    def noise(self, measurement: Measurement) -> float:
        """Estimate the relative difference to a repeat of this run.

        Its own spread misses the machine's drift, and other programs that come and go.
        """
        computing = min(
            1.0, max(0.0 if measurement.on_gpu else measurement.host_cores, measurement.cpu_cores / self.cores)
        )
        crowding = computing * self.other_cores_stdev / self.cores
        return math.hypot(measurement.error, _TIMER_NOISE, _CPU_DRIFT * computing**2, crowding)

    def _key(self, request: Request) -> object:
        """Return a value that is equal for requests that ask the same thing."""
        settings = request.settings
        if request.kind != "check":
            return (request.kind, settings) if request.kind in ("probe", "trial", "boosts") else request.kind
        stream = self.workload.stream
        return request.kind, checked_workers(settings, stream), stream and settings.batch_size

    def answers(self, request: Request) -> list[Record]:
        """Return the records of the requests that asked the same as this one."""
        return [record for record in self.records if self._key(record.request) == self._key(request)]

    def times_asked(self, request: Request) -> int:
        return len(self.answers(request))

    def probe(self, batch_size: int | None, threads: int | None = None) -> Measurement | None:
        """Return the fastest probe at a batch size, among those nearest to `threads` if that is given."""

        def order(probe: tuple[Settings, Measurement]) -> tuple[float, float]:
            distance = abs(math.log((probe[0].intra_op_threads or 1) / threads)) if threads else 0.0
            return distance, -probe[1].samples_per_sec

        found = [pair for pair in self.probes if pair[0].batch_size == batch_size]
        return min(found, key=order)[1] if found else None


def estimated_probe(settings: Settings, run: Measurement, burst: int = 1) -> Record:
    """Estimate the ceiling where no batches were replayed: the time outside `next()` stands in for the step."""
    step = max(run.step_seconds, 1e-7)
    in_next = run.loads.total_cpu if run.loads and run.handover is None else run.handover or 0.0
    cpu = max(0.0, run.host_cores * run.batch_samples / run.steady_per_sec - in_next)
    rate = run.batch_samples / step
    alone = Measurement(rate, rate, run.error, run.batch_samples, step, host_cores=cpu / step, on_gpu=run.on_gpu)
    return Record(Request("probe", settings, ESTIMATED), dataclasses.replace(alone, burst=burst))
