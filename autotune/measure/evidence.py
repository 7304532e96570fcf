"""The values that each knob may take."""

from __future__ import annotations

import dataclasses
import functools
import math
import statistics
from collections.abc import Mapping
from typing import Any

from autotune.config.knobs import KNOBS, WORKER_KNOBS, KnobBounds
from autotune.config.settings import Settings, with_knobs
from autotune.measure.records import Measurement, Record, Request, SampleCosts, Workload, checked_workers
from autotune.safety.holds import restarts_workers


@dataclasses.dataclass(frozen=True)
class Space:
    options: dict[str, tuple[Any, ...]]
    searched: tuple[str, ...]
    open_ended: tuple[str, ...] = ()  # the knobs left on `auto`

    def nearest(self, knob: str, value: Any) -> Any:
        return min(self.options[knob], key=lambda option: abs((option or 0) - (value or 0)))

    def snap(self, settings: Settings) -> Settings:
        """The closest settings in the space."""
        return with_knobs(settings, **{knob: self.nearest(knob, getattr(settings, knob)) for knob in KNOBS})

    def holds(self, settings: Settings) -> bool:
        idle = () if settings.num_workers else WORKER_KNOBS
        return all(getattr(settings, knob) in self.options[knob] or knob in (*idle, *self.open_ended) for knob in KNOBS)


def build_space(candidates: Mapping[str, tuple[Any, ...] | None], workload: Workload) -> Space:
    baseline = workload.baseline
    options: dict[str, tuple[Any, ...]] = {}
    searched, open_ended = [], []
    for knob, row in KNOBS.items():
        listed, today = candidates.get(knob), getattr(baseline, knob)
        is_unasked = row.on_request and knob not in candidates
        if knob not in workload.tunable or is_unasked or (row.needs_accelerator and not workload.can_pin):
            options[knob] = (today,)
            continue
        automatic = row.values(KnobBounds(workload.resources.cpus_per_rank, workload.epoch_samples, today))
        options[knob] = listed or tuple(sorted(set(automatic) - {None}))
        if listed is None:
            open_ended.append(knob)
        if listed is None or len(listed) > 1:
            searched.append(knob)
    if options["prefetch_factor"] == (None,):
        options["prefetch_factor"] = (2,)
    if workload.has_worker_init and baseline.num_workers:
        # Without workers torch would skip the user's worker_init_fn.
        options["num_workers"] = tuple(filter(None, options["num_workers"])) or (baseline.num_workers,)
    return Space(options, tuple(searched), tuple(open_ended))


CONFIRM, REMATCH = "confirm", "rematch"  # against the baseline; against the committed profile
BOOSTED, BOOST_CONFIRM = "boosted", "confirm boosts"  # trials with boosts; those against the best plain settings
_FULL = 0.92  # of the cores; saturated runs of the benchmark read 0.93 and more
_BUSY_SHARE = 0.15  # of the cores, taken by other programs, and at least the next line's count
_BUSY_CORES = 0.4
# How far repeats of a run differed on the benchmark: one that only sleeps, and one that fills the cores.
_TIMER_NOISE = 0.005
_CPU_DRIFT = 0.035


@dataclasses.dataclass(frozen=True)
class Candidate:
    """All search trials of one set of settings."""

    settings: Settings
    score: float
    error: float
    last: Measurement


@dataclasses.dataclass(frozen=True)
class Evidence:
    workload: Workload
    space: Space
    records: tuple[Record, ...] = ()
    gpu_busy_weight: float = 0.1
    script: bool = False
    trusts_stream: bool = False

    def plus(self, record: Record) -> Evidence:
        found = record.measurement
        ceilings = [probe for _, probe in self.probes] + ([found] if found and record.request.kind == "probe" else [])
        if found and found.gpu_busy is not None and not any(ceiling.gpu_busy for ceiling in ceilings):
            # A GPU that reads idle even at the ceiling is not the step's, or its driver cannot tell.
            record = dataclasses.replace(record, measurement=dataclasses.replace(found, gpu_busy=None))
        if record.measurement and record.request.kind == "trial" and self.keeps_cache(record.settings):
            record = dataclasses.replace(record, measurement=self._once_cached(record.settings, record.measurement))
        return dataclasses.replace(self, records=(*self.records, record))

    def keeps_cache(self, settings: Settings) -> bool:
        """Whether later epochs come from the dataset's own cache. Only the baseline's workers are trusted with that."""
        reading, today = self.reading, self.baseline
        if not reading or reading.kept is None or restarts_workers(today):
            return False
        fits = reading.sample_bytes * (self.epoch_samples or 0) < self.workload.resources.memory_free
        return fits and settings.num_workers == today.num_workers and not restarts_workers(settings)

    def _once_cached(self, settings: Settings, found: Measurement) -> Measurement:
        """The run as it will be in later epochs, which are most of training."""
        assert self.reading and self.reading.kept is not None
        world, share = self.workload.world, found.batch_samples / max(1, settings.num_workers)
        period = world * found.batch_samples / found.samples_per_sec
        cold, warm = share * (self.reading.cpu + self.reading.blocked), share * self.reading.kept
        wait = found.data_wait * period
        left = min(wait, max(wait - (cold - warm), warm, found.handover or 0))
        probe = self.probe(settings.batch_size)
        later = min(period, max(period - wait + left, probe.step_seconds if probe else 0))
        rate = found.samples_per_sec * period / later
        return dataclasses.replace(
            found,
            samples_per_sec=rate,
            steady_per_sec=max(rate, found.steady_per_sec),
            data_wait=left / later,
            start_share=min(found.start_share, left / later),
            epoch_seconds=found.epoch_seconds and found.epoch_seconds * later / period,
        )

    @property
    def baseline(self) -> Settings:
        return self.workload.baseline

    @property
    def cores(self) -> float:
        return self.workload.resources.cpus_per_rank

    def measured(self, kind: str) -> list[tuple[Settings, Measurement]]:
        return [(r.settings, r.measurement) for r in self.records if r.measurement and r.request.kind == kind]

    @functools.cached_property
    def probes(self) -> list[tuple[Settings, Measurement]]:
        return self.measured("probe")

    @functools.cached_property
    def trials(self) -> list[tuple[Settings, Measurement]]:
        return self.measured("trial")

    @functools.cached_property
    def reading(self) -> SampleCosts | None:
        return next((record.reading for record in self.records if record.reading), None)

    @functools.cached_property
    def epoch_samples(self) -> int | None:
        return (self.reading and self.reading.epoch_samples) or self.workload.epoch_samples

    @functools.cached_property
    def search_records(self) -> list[Record]:
        duels = CONFIRM, REMATCH, BOOST_CONFIRM
        return [r for r in self.records if r.request.kind == "trial" and r.request.purpose not in duels]

    @functools.cached_property
    def candidates(self) -> dict[Settings, Candidate]:
        runs: dict[Settings, list[Measurement]] = {}
        for record in self.search_records:
            if record.measurement:
                runs.setdefault(record.settings, []).append(record.measurement)
        return {
            settings: Candidate(
                settings,
                statistics.fmean(map(self.score, each)),
                math.hypot(*map(self.noise, each)) / len(each),
                each[-1],
            )
            for settings, each in runs.items()
        }

    def score(self, found: Measurement) -> float:
        if found.gpu_busy is None:
            return found.samples_per_sec
        # NVML reads whole percents, and zero would erase the rate.
        return float(found.samples_per_sec * max(0.01, found.gpu_busy) ** self.gpu_busy_weight)

    def _neighbours(self, found: Measurement) -> float:
        """The cores that other programs took from this rank. Under a quota, they first use the CPUs beyond it."""
        has = self.workload.resources
        spare = max(0.0, has.allowed_cpus - has.cpu_quota) / has.ranks if has.cpu_quota else 0.0
        return max(0.0, found.other_cores - spare)

    def cores_full(self, found: Measurement) -> bool:
        return found.cpu_cores + min(self._neighbours(found), self.cores / 2) >= _FULL * self.cores

    def taken(self, found: Measurement) -> float:
        """The cores that other programs took, if enough to matter."""
        others = self._neighbours(found)
        return others * (others > max(_BUSY_CORES, _BUSY_SHARE * self.cores))

    def lost(self, found: Measurement, batch_size: int | None) -> float:
        """The share of the time that waiting for batches cost. A device works on while the loop waits."""
        probe = self.probe(batch_size)
        if probe is None or found.step_seconds > probe.step_seconds * _FULL:
            return found.data_wait
        return min(found.data_wait, max(0.0, 1 - found.samples_per_sec / probe.samples_per_sec))

    def starved(self, found: Measurement) -> float:
        """The share of the time spent waiting for batches that were not loaded yet, the epoch's start aside."""
        batches_per_sec = found.samples_per_sec / self.workload.world / found.batch_samples
        return max(0.0, found.data_wait - found.start_share - (found.handover or 0) * batches_per_sec)

    def noise(self, found: Measurement) -> float:
        """How far a repeat of this run would differ. A run's own spread misses the machine's drift."""
        computing = min(1.0, max(found.host_cores * (not found.on_gpu), found.cpu_cores / self.cores))
        return math.hypot(found.error, _TIMER_NOISE, _CPU_DRIFT * computing**2)

    def _key(self, request: Request) -> object:
        """Requests with the same key have the same answer."""
        settings = request.settings
        if request.kind != "check":
            return (request.kind, settings) if request.kind in ("probe", "trial", "boosts") else request.kind
        stream = self.workload.stream
        return request.kind, checked_workers(settings, stream), stream and settings.batch_size

    def answers(self, request: Request) -> list[Record]:
        """The records of the same thing."""
        return [record for record in self.records if self._key(record.request) == self._key(request)]

    def asked(self, request: Request) -> int:
        return len(self.answers(request))

    def probe(self, batch_size: int | None, threads: int | None = None) -> Measurement | None:
        """The ceiling at a batch size: with the nearest thread count, or else the best."""
        found = [(s, m) for s, m in self.probes if s.batch_size == batch_size]
        if threads is None:
            return max((m for _, m in found), key=lambda m: m.samples_per_sec, default=None)
        found.sort(key=lambda pair: abs(math.log((pair[0].intra_op_threads or 1) / threads)))
        return found[0][1] if found else None
