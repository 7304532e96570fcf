"""Analyse one set of settings: what a batch cost it, what limits it, and what it would gain if a cost were smaller."""

import dataclasses
import functools
import math
import statistics
from typing import NamedTuple

from autotune.config.settings import Settings, cache_scope, with_knobs
from autotune.measure.evidence import Evidence, estimated_probe
from autotune.measure.records import LoadingProfile, Measurement, grouped, mean_rate
from autotune.report.findings import NOTABLE, format_seconds
from autotune.search.cost_model import CHEAPER_IN_PLACE, STALL, WAITING_SHARE
from autotune.search.plan import MORE_WORKERS_FACTOR
from autotune.search.ranking import Ranking

_LARGE_BATCH = 4 * 2**20
# Set so that the benchmark's planted causes are named, and its healthy runs get no advice. Most are shares of the time.
_MOST_LOST = 0.2  # to all causes together, by a run that counts as limited by its step
_UNCONFIRMED_GAIN = 1.25  # of a single trial, which is more than its noise
_BUSY = 0.8  # of the cores
_COMPUTE_BOUND = 0.3  # of a load, spent waiting: at most this
_STORAGE_BOUND = 0.4  # and at least this
_FEW_CORES = 0.25  # too few to slow a step
_COMPETING = 0.25  # loading's CPU time over the step's
_SLOWED_STEP = 1.15
_MAX_MISFIT = 1.5  # the factor by which a run may be slower or faster than its costs explain


@dataclasses.dataclass(frozen=True)
class LoadingTimes:
    """The seconds that loading one batch takes."""

    cpu: float
    blocked: float
    collate: float | None = None  # a part of `cpu`, which only workers time apart
    sending: float = 0.0  # a worker's part of the hand-over


@dataclasses.dataclass(frozen=True)
class LoopTimes:
    """The training process's seconds for each batch. The step, `start` and the last three add up to `whole`."""

    whole: float
    collecting: float  # a part of the step
    start: float  # this batch's share of the epoch's
    sampler_start: float  # a part of that
    sampler: float
    handover: float
    waiting: float


class Losses(NamedTuple):
    """The shares of a run's time that the step alone would not take. They add up to the gap to the ceiling."""

    start: float  # of each epoch
    waiting: float  # for batches that are not loaded yet
    fetching: float  # the training process's own work: the sampler and the hand-over
    slowed_step: float  # beyond the step's best time

    @property
    def is_mostly_fetching(self) -> bool:
        """Whether taking batches that are ready costs more than waiting for those that are not."""
        return self.fetching > self.waiting


def _pooled(evidence: Evidence, settings: Settings, runs: list[Measurement]) -> Measurement:
    """Return the typical run with the mean rate and shares of all. A wait that a GPU worked through counts as step."""
    rate = mean_rate(runs)
    typical = min(runs, key=lambda each: abs(each.samples_per_sec - rate))
    lost = statistics.fmean(evidence.lost_share(each, settings.batch_size) for each in runs)
    start = min(lost, statistics.fmean(each.start_share for each in runs))
    return dataclasses.replace(
        typical,
        samples_per_sec=rate,
        steady_per_sec=rate / (1 - start),
        data_wait=lost,
        start_share=start,
        step_seconds=(1 - lost) * evidence.period(typical) * typical.samples_per_sec / rate,
    )


def _in_whole_batches(
    ranking: Ranking, settings: Settings, runs: list[Measurement]
) -> tuple[Ranking, list[Measurement]]:
    """Where a loader gives single samples that the script groups, return its figures for each such group."""
    probe, evidence = ranking.evidence.probe(settings.batch_size), ranking.evidence
    if not probe or probe.batch_samples != 1 or (count := probe.burst) == 1:
        return ranking, runs
    records = tuple(
        dataclasses.replace(each, measurement=each.measurement and grouped(each.measurement, count))
        for each in evidence.records
    )
    of_groups = Ranking(dataclasses.replace(evidence, records=records))
    of_groups.policy = ranking.policy  # the workers' queue still holds single samples
    return of_groups, [grouped(each, count) for each in runs]


def _profile_with_boosts(evidence: Evidence, settings: Settings) -> LoadingProfile | None:
    """Return a search's profile of plain loading, with the hotspots that these settings' boosts leave."""
    if not (profile := evidence.sample_costs and evidence.sample_costs.breakdown):
        return None
    if "indexing" in dict(settings.boosts):
        return dataclasses.replace(profile, hotspots=())
    if costs := evidence.cache_costs.get(cache_scope(settings) or ""):
        return dataclasses.replace(profile, hotspots=costs.later_hotspots(profile.hotspots))
    return profile


class RunAnalysis:
    """The one account of some settings' `runs`, from which the verdict, the table, the findings and the profile come.

    `measurement` stands for all the runs, and `bottleneck` is what limits it. `ceiling` is the highest rate that the
    step is known to allow, by these runs, the ranking's evidence or `seen_ceiling`.
    """

    def __init__(
        self, ranking: Ranking, settings: Settings, runs: list[Measurement], seen_ceiling: float = 0.0
    ) -> None:
        if not ranking.evidence.probe(settings.batch_size):
            ranking = Ranking(ranking.evidence.plus(estimated_probe(settings, runs[-1])))
        ranking, runs = _in_whole_batches(ranking, settings, runs)
        self.ranking, self.evidence, self.model = ranking, ranking.evidence, ranking.model
        self.settings, self._runs = settings, runs
        self.measurement = typical = _pooled(self.evidence, settings, runs)
        self.rate, self.costs = typical.samples_per_sec, ranking.model.costs(settings.batch_size)
        probe = self.evidence.probe(settings.batch_size)
        assert probe
        own = self.rate / max(1e-9, 1 - typical.data_wait)
        self.ceiling = max(own, seen_ceiling, self.evidence.ceiling(settings.batch_size))
        # The step at its best: threads that it gave up to the workers count against the loading.
        self.step_wall = self.evidence.period(typical) * self.rate / self.ceiling
        self.step_cpu = self.step_wall * probe.host_cores
        self._has_fewer_threads = self.model.step(settings)[0] > _SLOWED_STEP * probe.step_seconds
        self.period = self.evidence.workload.world * self.measurement.batch_samples / self.measurement.steady_per_sec
        # The part of a batch's cost that grows with its bytes rather than with the work on its samples.
        large = self.measurement.batch_bytes >= _LARGE_BATCH
        self.moving = self.costs.collate + self.costs.sending if large else 0.0
        self.cores_taken = self.evidence.cores_taken(self.measurement)
        # Loading that mostly waits would gain little from the cores that others took.
        missed = self.cores_taken if self.costs.blocked < (1 - _COMPUTE_BOUND) * self.costs.load else 0.0
        self.is_full = self.evidence.cores_full(dataclasses.replace(typical, cpu_cores=typical.cpu_cores + missed))
        self.waits = typical.data_wait - typical.start_share >= WAITING_SHARE  # in the middle of an epoch
        self.pinning = probe.pinning if settings.pin_memory else 0.0
        self.breakdown = typical.breakdown or _profile_with_boosts(self.evidence, settings)
        self.collector = runs[-1].collector  # the user's line that calls for garbage collections
        self.bottleneck = self._bottleneck()

    @functools.cached_property
    def loop(self) -> LoopTimes:
        """The loop's seconds for a batch, split by what it was doing."""
        measurement, samples = self.measurement, self.evidence.epoch_samples
        whole = self.evidence.period(measurement)
        start = min(whole * measurement.start_share, max(0.0, whole - measurement.step_seconds))
        wait = max(0.0, whole - start - measurement.step_seconds)
        sampler = min(wait, measurement.sampler.each if measurement.sampler else 0.0)
        sampler_start = (
            measurement.sampler.first * measurement.batch_samples / samples if measurement.sampler and samples else 0.0
        )
        handover = measurement.handover or 0.0
        if self.is_full:  # the rest of it waits for a core, and loading is the cause of that
            handover = min(handover, self.costs.handover)
        # torch draws the next indices while it hands a batch over.
        handover = min(wait - sampler, max(0.0, handover - sampler))
        # One full collection that Python started in a short run would pass for a habit.
        collecting = min(measurement.step_seconds, *(each.collecting for each in self._runs))
        return LoopTimes(
            whole, collecting, start, min(start, sampler_start), sampler, handover, wait - sampler - handover
        )

    @functools.cached_property
    def load(self) -> LoadingTimes:
        """The seconds of loading a batch: as the workers timed them, or else the loop's wait."""
        if loads := self.measurement.loads:
            cpu = statistics.fmean(loads.cpu)
            collate = min(cpu, loads.collate) if self.settings.num_workers else None
            return LoadingTimes(cpu, statistics.fmean(loads.blocked), collate, max(0.0, loads.total_cpu - cpu))
        sample_costs, seconds = self.evidence.sample_costs, self.loop.waiting
        blocked = (
            seconds * sample_costs.blocked / max(1e-9, sample_costs.cpu + sample_costs.blocked) if sample_costs else 0.0
        )
        return LoadingTimes(max(1e-9, seconds - blocked), blocked)

    @property
    def wants_more_workers(self) -> bool:
        """Whether cores are idle, and the cost model expects a gain from more workers."""
        more = with_knobs(self.settings, num_workers=math.ceil(MORE_WORKERS_FACTOR * self.settings.num_workers) or 1)
        return not self.is_full and self.model.predict(more) > NOTABLE * self.model.predict(self.settings)

    @property
    def has_ruled_out_more_workers(self) -> bool:
        """Whether higher counts were tried, and none that is allowed was clearly faster."""
        more = [(each, run) for each, run in self.evidence.trials if each.num_workers > self.settings.num_workers]
        return bool(more) and not any(
            run.samples_per_sec > _UNCONFIRMED_GAIN * self.rate and self.ranking.policy.allows(each)
            for each, run in more
        )

    @functools.cached_property
    def losses(self) -> Losses:
        """The gap to the ceiling, by its causes."""
        loop = self.loop
        slowed = max(0.0, self.measurement.step_seconds - self.step_wall)
        return Losses(*(each / loop.whole for each in (loop.start, loop.waiting, loop.sampler + loop.handover, slowed)))

    @property
    def loading_competes(self) -> bool:
        """Whether loading takes enough CPU time to matter beside the step."""
        return self.costs.worker_cpu > _COMPETING * max(self.step_cpu, self.step_wall)

    @property
    def may_crowd_the_step(self) -> bool:
        """Whether the workers and the step's threads want more cores than there are, and nothing shows the cost."""
        measurement = self.measurement
        workers = measurement.cpu_cores - measurement.host_cores
        threads = self.settings.intra_op_threads or self.evidence.cores  # torch's default, if they were not asked for
        is_crowded = workers + threads > self.evidence.cores + _FEW_CORES
        computes = not self.evidence.step_may_queue(self.settings.batch_size)
        return is_crowded and computes and workers > _FEW_CORES and not self.evidence.has_ceiling

    def _bottleneck(self) -> str:
        """Name the cause of the largest loss: startup, memory, serial, transfer, cpu, storage or unknown.

        If little is lost, that is `step`.
        """
        losses, costs, is_sharing = self.losses, self.costs, self.is_full or self._has_fewer_threads
        is_slowed_by_cpu = (is_sharing and self.loading_competes) or bool(self.cores_taken)
        explained = losses if is_slowed_by_cpu else losses._replace(slowed_step=0.0)
        if max(explained) < WAITING_SHARE and sum(losses) < _MOST_LOST:
            # Without a measured ceiling, it is not known how much workers on full cores slow the step.
            whole = max(costs.worker_cpu + self.step_cpu, self.step_wall)
            competes = self.is_full and costs.worker_cpu > _COMPETING * whole
            return "cpu" if competes and self.settings.num_workers and not self.evidence.has_ceiling else "step"
        if max(losses) == losses.start:
            return "startup"
        if max(losses) == losses.slowed_step:
            return "cpu" if is_slowed_by_cpu else "unknown"
        return self._cause_of_waiting(is_sharing=is_sharing)

    def _cause_of_waiting(self, *, is_sharing: bool) -> str:
        """Name what the loop waits for in the middle of an epoch. `is_sharing` says that the cores are too few."""
        costs, settings, cores = self.costs, self.settings, self.evidence.cores
        refusal = self.ranking.policy.refusal(with_knobs(settings, num_workers=settings.num_workers + 1))
        if refusal and self.wants_more_workers:
            return "memory" if refusal.is_memory else "serial"
        if self.moving and self.moving + costs.handover > 0.5 * (costs.load + costs.handover):
            return "transfer"
        computes = self.measurement.cpu_cores > _BUSY * cores and costs.blocked < _COMPUTE_BOUND * costs.load
        if (is_sharing or computes) and self.loading_competes:
            return "cpu"
        if self.losses.is_mostly_fetching:
            return "transfer" if self.moving else "serial"
        if costs.blocked > _STORAGE_BOUND * costs.load or self.model.storage_rate < math.inf:
            return "storage"
        return "cpu" if settings.num_workers >= cores else "serial"

    def gain_at(self, rate: float) -> float:
        """Return the gain of running at `rate`, or at the ceiling if that is lower."""
        return max(1.0, min(rate, self.ceiling) / self.rate)

    def stall_evidence(self) -> str | None:
        """Describe the occasional slow batches, or return None if none is much longer than a step."""
        if not (stall := self.model.stall(self.settings.batch_size)) or stall < STALL * self.step_wall:
            return None
        usual = self.costs.usual
        share = self.costs.stall_share
        lost = self.evidence.starved_share(self.measurement)
        epoch = (self.evidence.epoch_samples or 0) * self.evidence.workload.world / self.rate
        cost = f"{lost:.0%} of the time" + (f", {lost * epoch:,.1f} s an epoch" if epoch else "")
        return (
            f"About one batch in {1 / share:.0f} takes up to {format_seconds(stall + usual)} to load instead of "
            f"{format_seconds(usual)}, and holds up those behind it. The loop waited {cost}."
        )


@dataclasses.dataclass(frozen=True)
class BatchTimes:
    """The seconds of one batch. The last two are paid only with workers: in a worker, and in the training process."""

    step: float
    step_cpu: float
    sampler: float
    cpu: float
    blocked: float
    sending: float
    handover: float


def batch_times(run: RunAnalysis) -> BatchTimes:
    """Return a run's present times, which a finding then changes and passes to `gain_from`."""
    load, costs = run.load, run.costs
    sending, handover = load.sending, min(run.loop.handover, costs.handover)
    if not run.settings.num_workers:
        sending, handover = costs.sending, costs.handover
    return BatchTimes(run.step_wall, run.step_cpu, run.loop.sampler, load.cpu, load.blocked, sending, handover)


def _with_workers(run: RunAnalysis, batch: BatchTimes) -> float:
    """Return the seconds per batch with as many workers as are useful."""
    # Beside idle cores and a waiting loop, something else has kept the workers from being more.
    is_held = run.settings.num_workers and not run.is_full and run.waits
    cores, in_worker = max(1.0, run.evidence.cores - run.cores_taken), batch.cpu + batch.sending
    return max(
        batch.step + batch.sampler + batch.handover,
        (batch.step_cpu + batch.sampler + in_worker + batch.handover / 2) / cores,
        (in_worker + batch.blocked) / run.settings.num_workers if is_held else 0.0,
    )


def _without_workers(run: RunAnalysis, batch: BatchTimes) -> float:
    """Return the seconds per batch without workers."""
    cpu = batch.cpu * (CHEAPER_IN_PLACE if run.settings.num_workers else 1)
    return batch.step + batch.sampler + cpu + batch.blocked


def gain_from(run: RunAnalysis, fixed: BatchTimes) -> float:
    """Return the gain if a batch had the `fixed` times, with the better of workers and none if a search had both."""
    now, count = batch_times(run), run.settings.num_workers
    same, other = (_with_workers, _without_workers) if count else (_without_workers, _with_workers)
    before, after = same(run, now) - now.step, same(run, fixed) - fixed.step
    switched = with_knobs(run.settings, num_workers=int(not count))
    is_offered = switched.num_workers in run.evidence.space.options["num_workers"]
    if is_offered and run.evidence.has_ceiling and run.ranking.policy.allows(switched):
        # The search found the other way no faster, whatever its costs say.
        found_slower = max(1.0, before / max(other(run, now) - now.step, 1e-9))
        after = min(after, found_slower * (other(run, fixed) - fixed.step))
    # What lies beyond the step is scaled to what the run really lost.
    scale = min(_MAX_MISFIT, max(1 / _MAX_MISFIT, (run.period - now.step) / max(before, 1e-9)))
    steady = (now.step + scale * before) / max(fixed.step + scale * after, 1e-7)
    limit = run.gain_at(math.inf) * max(1.0, now.step / max(fixed.step, 1e-7))  # a quicker step raises the ceiling
    return max(1.0, min(limit, overall_gain(steady, 1 - run.measurement.start_share)))


def overall_gain(gain: float, share: float) -> float:
    """Return the gain of a whole run if the `share` of its time gains `gain`."""
    return 1 / (1 - share + share / gain)
