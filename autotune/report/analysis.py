"""One set of settings at its typical measurement: what a batch cost it, and what limits it."""

import dataclasses
import functools
import math
import statistics

from autotune.config.settings import Settings, with_knobs
from autotune.measure.records import Measurement
from autotune.report.findings import format_seconds
from autotune.search.cost_model import STALL
from autotune.search.ranking import Ranking

_LARGE_BATCH = 4 * 2**20
NOTABLE = 1.05
# Set so that the benchmark's planted causes are named, and its healthy runs get no advice. Most are shares of the time.
_WAITING = 0.1
_HANDING_OVER = 0.35  # the most that a fed loop waits
_AT_CEILING = 0.9
_BUSY = 0.8  # of the cores
_COMPUTE_BOUND = 0.3  # of a load, spent waiting: at most this
_STORAGE_BOUND = 0.4  # and at least this
_COMPETING = 0.25  # loading's CPU time over the step's
_SLOWED_STEP = 1.15


@dataclasses.dataclass(frozen=True)
class Load:
    """Seconds that loading one batch takes."""

    cpu: float
    blocked: float
    collate: float | None = None  # a part of `cpu`, which only workers time apart
    sending: float = 0.0  # a worker's part of the hand-over


@dataclasses.dataclass(frozen=True)
class Loop:
    """The training process's seconds for each batch. With the step, `start` and the last three add up to `whole`."""

    whole: float
    collecting: float  # a part of the step
    start: float  # this batch's share of the epoch's
    sampler_start: float  # a part of that
    sampler: float
    handover: float
    waiting: float


class RunAnalysis:
    def __init__(self, ranking: Ranking, settings: Settings, runs: list[Measurement]) -> None:
        self.ranking, self.evidence, self.model = ranking, ranking.evidence, ranking.model
        self.settings, self._runs = settings, runs
        self.rate = statistics.geometric_mean([each.samples_per_sec for each in runs])
        typical = min(runs, key=lambda each: abs(each.samples_per_sec - self.rate))
        self.found = dataclasses.replace(typical, data_wait=self.evidence.lost(typical, settings.batch_size))
        self.costs = ranking.model.costs(settings.batch_size)
        probe = self.evidence.probe(settings.batch_size)
        self.ceiling = probe.samples_per_sec if probe else math.inf
        # The step at its best: threads that it gave up to the workers count against the loading.
        self.step_wall = probe.step_seconds if probe else 0.0
        self.step_cpu = self.step_wall * (probe.host_cores if probe else 0.0)
        self.period = self.evidence.workload.world * self.found.batch_samples / self.found.steady_per_sec
        # The part of a batch's cost that grows with its bytes rather than with the work on its samples.
        large = self.found.batch_bytes >= _LARGE_BATCH
        self.moving = (self.costs.collate + self.costs.worker_cpu - (self.costs.load - self.costs.blocked)) * large
        self.taken = self.evidence.taken(self.found)
        # Loading that mostly waits would gain little from the cores that others took.
        missed = self.taken * (self.costs.blocked < (1 - _COMPUTE_BOUND) * self.costs.load)
        self.is_full = self.evidence.cores_full(dataclasses.replace(typical, cpu_cores=typical.cpu_cores + missed))
        self.waits = self.found.data_wait - self.found.start_share >= _WAITING
        self.pinning = probe.pinning if probe and settings.pin_memory else 0.0
        self.collector = runs[-1].collector
        self.bottleneck = self._bottleneck()

    @functools.cached_property
    def loop(self) -> Loop:
        found, samples = self.found, self.evidence.epoch_samples
        whole = self.evidence.workload.world * found.batch_samples / found.samples_per_sec
        start = min(whole * found.start_share, max(0.0, whole - found.step_seconds))
        wait = max(0.0, whole - start - found.step_seconds)
        sampler = min(wait, found.sampler.each if found.sampler else 0.0)
        sampler_start = found.sampler.first * found.batch_samples / samples if found.sampler and samples else 0.0
        # torch draws the next indices while it hands a batch over.
        handover = min(wait - sampler, max(0.0, (found.handover or 0) - sampler))
        # One full collection that Python started in a short run would pass for a habit.
        collecting = min(found.step_seconds, *(each.collecting for each in self._runs))
        return Loop(whole, collecting, start, min(start, sampler_start), sampler, handover, wait - sampler - handover)

    @functools.cached_property
    def load(self) -> Load:
        if loads := self.found.loads:
            cpu = statistics.fmean(loads.cpu)
            return Load(cpu, statistics.fmean(loads.blocked), min(cpu, loads.collate), max(0.0, loads.total_cpu - cpu))
        reading, seconds = self.evidence.reading, self.loop.waiting
        blocked = seconds * reading.blocked / max(1e-9, reading.cpu + reading.blocked) if reading else 0.0
        return Load(max(1e-9, seconds - blocked), blocked)

    def _bottleneck(self) -> str:
        found, costs, settings = self.found, self.costs, self.settings
        waiting = found.data_wait - found.start_share
        slowed_step = max(0.0, found.step_seconds - self.step_wall) / self.period * (1 - found.start_share)
        starved = self.evidence.starved(found)
        # Taking a batch from a worker always costs a little, so a fed step still waits.
        sharing = self.is_full or self.model.step(settings)[0] > _SLOWED_STEP * self.step_wall
        contended = slowed_step * sharing
        fed = max(starved + contended, found.start_share) < _WAITING and found.data_wait < _HANDING_OVER
        if self.rate >= _AT_CEILING * self.ceiling or (fed and not (self.moving and found.data_wait > _WAITING)):
            return "step"
        if found.start_share > waiting + slowed_step:
            return "startup"
        more = with_knobs(settings, num_workers=settings.num_workers + 1)
        refusal = self.ranking.constraints.refusal(more)
        if refusal and not self.is_full and self.model.predict(more) > NOTABLE * self.model.predict(settings):
            return "memory" if refusal.cause == "memory" else "serial"
        if self.moving and self.moving + costs.handover > 0.5 * (costs.load + costs.handover):
            return "transfer"
        if sharing or (found.cpu_cores > _BUSY * self.evidence.cores and costs.blocked < _COMPUTE_BOUND * costs.load):
            return "cpu" if costs.worker_cpu > _COMPETING * self.step_cpu else "step"
        if found.data_wait < _WAITING:
            return "step"
        if starved > waiting / 2 and (
            costs.blocked > _STORAGE_BOUND * costs.load or self.model.storage_rate < math.inf
        ):
            return "storage"
        if starved <= waiting / 2:
            return "transfer" if self.moving else "serial"
        return "cpu" if settings.num_workers >= self.evidence.cores else "serial"

    def gain_at(self, rate: float) -> float:
        return max(1.0, min(rate, self.ceiling) / self.rate)

    def stall_evidence(self) -> str | None:
        if not (stall := self.model.stall(self.settings.batch_size)) or stall < STALL * self.step_wall:
            return None
        usual = self.costs.usual
        share = sum(load > STALL * usual for load in self.costs.loads) / len(self.costs.loads)
        lost = self.evidence.starved(self.found)
        epoch = (self.evidence.epoch_samples or 0) * self.evidence.workload.world / self.rate
        cost = f"{lost:.0%} of the time" + (f", {lost * epoch:,.1f} s an epoch" if epoch else "")
        return (
            f"About one batch in {1 / share:.0f} takes up to {format_seconds(stall + usual)} to load instead of "
            f"{format_seconds(usual)}, and holds up those behind it. The loop waited {cost}."
        )
