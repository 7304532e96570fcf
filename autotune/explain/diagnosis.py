"""Say why training is slow. Every finding rests on a measurement, and no clock or process is touched here."""

import dataclasses
import math
import re
import statistics
from collections.abc import Iterator

from autotune.explain.doubts import doubts, fewer_cpus
from autotune.explain.finding import Finding, milliseconds, size, workers
from autotune.records import Measurement
from autotune.search.prediction import FIGHTING, STALL, THREADED
from autotune.search.ranking import Ranking
from autotune.settings import Settings, changed

__all__ = ["Finding", "diagnose"]

_DECODERS = re.compile(r"decode|imread|jpeg|png|resize|Imaging|PIL", re.IGNORECASE)
_LARGE_BATCH = 4 * 2**20
_NOTABLE = 1.05
# Set so that the benchmark's planted causes are named, and its healthy run gets no advice. Most are shares of the time.
_NOTICEABLE = 0.05
_WAITING = 0.1
_HANDING_OVER = 0.35  # the most that a fed loop waits
_AT_CEILING = 0.9
_BUSY = 0.8  # of the cores
_CROWDED = 0.7  # of the cores
_COMPUTE_BOUND = 0.3  # of a load, spent waiting: at most this
_STORAGE_BOUND = 0.4  # and at least this
_COMPETING = 0.12  # loading's CPU time over the step's
_SLOWED_STEP = 1.15
_UNEVEN = 1.5  # the mean load over the usual one
_DECODING = 0.25  # of a load, from which a faster decoder is advised
_ALREADY_NARROW = 0.6  # a batch as bytes, over its size


def diagnose(
    ranking: Ranking, settings: Settings, tuned: list[Measurement], before: list[Measurement], step_kind: str
) -> tuple[str, list[Finding]]:
    """The tuned run's bottleneck, and the findings: first on the baseline, then on the tuned run."""
    run = _Run(ranking, settings, tuned)
    findings: list[Finding] = []
    if before and settings != ranking.evidence.baseline:
        findings += _Run(ranking, ranking.evidence.baseline, before).mistakes(run)
    findings += run.limits(step_kind)
    if run.bottleneck == "cpu":
        findings += fewer_cpus(ranking, settings, run.found)
    return run.bottleneck, [*findings, *doubts(ranking, settings, tuned)]


class _Run:
    """One set of settings, at its typical measurement."""

    def __init__(self, ranking: Ranking, settings: Settings, runs: list[Measurement]) -> None:
        self._ranking, self._evidence, self._model = ranking, ranking.evidence, ranking.model
        self.settings = settings
        self.rate = statistics.geometric_mean([each.samples_per_sec for each in runs])
        typical = min(runs, key=lambda each: abs(each.samples_per_sec - self.rate))
        self.found = dataclasses.replace(typical, data_wait=self._evidence.lost(typical, settings.batch_size))
        self.costs = ranking.model.costs(settings.batch_size)
        probe = self._evidence.probe(settings.batch_size)
        self.ceiling = probe.samples_per_sec if probe else math.inf
        # The step at its best: threads that it gave up to the workers count against the loading.
        self.step_wall = probe.step_seconds if probe else 0.0
        self.step_cpu = self.step_wall * (probe.host_cores if probe else 0.0)
        self.period = self._evidence.workload.world * self.found.batch_samples / self.found.steady_per_sec
        # The part of a batch's cost that grows with its bytes rather than with the work on its samples.
        large = self.found.batch_bytes >= _LARGE_BATCH
        self.moving = (self.costs.collate + self.costs.worker_cpu - (self.costs.load - self.costs.blocked)) * large
        self.taken = self._evidence.taken(self.found)
        self.bottleneck = self._bottleneck()

    def _bottleneck(self) -> str:
        found, costs, settings = self.found, self.costs, self.settings
        waiting = found.data_wait - found.start_share
        slowed_step = max(0.0, found.step_seconds - self.step_wall) / self.period * (1 - found.start_share)
        starved = self._evidence.starved(found)
        # Taking a batch from a worker always costs a little, so a fed step still waits.
        full = self._evidence.cores_full(dataclasses.replace(found, cpu_cores=found.cpu_cores + self.taken))
        sharing = full or self._model.step(settings)[0] > _SLOWED_STEP * self.step_wall
        contended = slowed_step * sharing
        fed = max(starved + contended, found.start_share) < _WAITING and found.data_wait < _HANDING_OVER
        if self.rate >= _AT_CEILING * self.ceiling or (fed and not (self.moving and found.data_wait > _WAITING)):
            return "step"
        if found.start_share > waiting + slowed_step:
            return "startup"
        more = changed(settings, num_workers=settings.num_workers + 1)
        refusal = self._ranking.constraints.refusal(more)
        if refusal and not full and self._model.predict(more) > _NOTABLE * self._model.predict(settings):
            return "memory" if refusal.cause == "memory" else "serial"
        if self.moving and self.moving + costs.handover > 0.5 * (costs.load + costs.handover):
            return "transfer"
        if sharing or (found.cpu_cores > _BUSY * self._evidence.cores and costs.blocked < _COMPUTE_BOUND * costs.load):
            return "cpu" if costs.worker_cpu > _COMPETING * self.step_cpu else "step"
        if found.data_wait < _WAITING:
            return "step"
        if starved > waiting / 2 and (
            costs.blocked > _STORAGE_BOUND * costs.load or self._model.storage_rate < math.inf
        ):
            return "storage"
        if starved <= waiting / 2:
            return "transfer" if self.moving else "serial"
        return "cpu" if settings.num_workers >= self._evidence.cores else "serial"

    def _gain(self, rate: float) -> float:
        return max(1.0, min(rate, self.ceiling) / self.rate)

    def mistakes(self, tuned: "_Run") -> Iterator[Finding]:
        """What was wrong with these settings, given that `tuned` does better."""
        gain, found, mine, better = tuned.rate / self.rate, self.found, self.settings, tuned.settings
        if gain < _NOTABLE:
            return
        cores, count = self._evidence.cores, 0

        def finding(kind: str, title: str, evidence: str) -> Finding:
            nonlocal count
            count += 1
            return Finding(kind, "baseline", title, evidence, gain, "The tuned settings mend this.")

        fought = found.loads and statistics.fmean(found.loads.cpu) > FIGHTING * self.costs.worker_cpu
        pools = (mine.worker_threads or round(cores)) if fought else 1
        handing = not better.num_workers and self.costs.handover + self.moving > self.costs.load / 2
        step_threads = (mine.intra_op_threads or 1) if self.step_cpu > THREADED * self.step_wall else 1
        fewer = better.num_workers < mine.num_workers or (pools > 1 and (better.worker_threads or 1) < pools)
        fewer |= step_threads > (better.intra_op_threads or 1)
        if (
            fewer
            and not handing
            and mine.num_workers * pools + step_threads > cores
            and found.cpu_cores > _CROWDED * cores
        ):
            yield finding(
                "oversubscribed",
                "Too many workers or threads",
                f"{mine.num_workers * pools + step_threads} threads, of {workers(mine)} and the step, shared "
                f"{cores:g} usable cores. A batch cost {self._upkeep()} (tuned: {tuned._upkeep()}).",
            )
        if found.start_share - tuned.found.start_share > _NOTICEABLE:
            cause = "starting its workers again" if mine.num_workers else "its first batch"
            yield finding(
                "startup",
                "A stall at every epoch's start",
                f"Each epoch waited {milliseconds(found.epoch_start)} for {cause}: {found.start_share:.0%} of the "
                "epoch.",
            )
        waiting = self._evidence.starved(found)
        if (stall := self._stall_evidence()) and waiting > _NOTICEABLE:
            yield finding("stalls", "Stalls every few batches", stall)
        elif better.num_workers > mine.num_workers and waiting > _NOTICEABLE:
            doing = "waiting for storage" if self.costs.blocked > self.costs.load / 2 else "computing"
            yield finding(
                "starved",
                "Too few workers",
                f"With {workers(mine)} the loop waited for data {waiting:.0%} of the time. A batch takes "
                f"{milliseconds(self.costs.load)} to load, mostly {doing}, and a step {milliseconds(self.step_wall)}.",
            )
        if mine.batch_size != better.batch_size:
            yield finding(
                "batch",
                "The batch size held the step back",
                f"The step alone runs {self.ceiling:,.0f} samples/s at batch size {mine.batch_size}, and "
                f"{tuned.ceiling:,.0f} at {better.batch_size}.",
            )
        if handing:
            yield finding(
                "handover",
                "Workers cost more than they saved",
                f"Handing a batch over from a worker took {milliseconds(self.costs.handover + self.moving)}, and "
                f"loading it in place takes {milliseconds(tuned.found.data_wait * tuned.period)}.",
            )
        if not count:
            yield finding(
                "settings",
                "The settings left speed unused",
                f"The loop waited for data {found.data_wait:.0%} of the time and a step took "
                f"{milliseconds(found.step_seconds)} (tuned: {tuned.found.data_wait:.0%} and "
                f"{milliseconds(tuned.found.step_seconds)}).",
            )

    def _upkeep(self) -> str:
        found, seconds = self.found, self.period
        return (
            f"{milliseconds(found.cpu_cores * seconds)} of CPU, {found.kernel_share:.0%} of it in the kernel, "
            f"and {found.context_switches * seconds:,.0f} context switches"
        )

    def _stall_evidence(self) -> str | None:
        if not (stall := self._model.stall(self.settings.batch_size)) or stall < STALL * self.step_wall:
            return None
        usual = self.costs.usual
        share = sum(load > STALL * usual for load in self.costs.loads) / len(self.costs.loads)
        lost = self._evidence.starved(self.found)
        epoch = (self._evidence.epoch_samples or 0) * self._evidence.workload.world / self.rate
        cost = f"{lost:.0%} of the time" + (f", {lost * epoch:,.1f} s an epoch" if epoch else "")
        return (
            f"About one batch in {1 / share:.0f} takes up to {milliseconds(stall + usual)} to load instead of "
            f"{milliseconds(usual)}, and holds up those behind it. The loop waited {cost}."
        )

    def limits(self, step_kind: str) -> Iterator[Finding]:
        """What stops these settings from going faster."""
        found = self.found
        stall = self._stall_evidence() if self.bottleneck in ("storage", "serial") else None
        usual = self.costs.usual
        if stall and self.costs.load > _UNEVEN * usual:
            even = dataclasses.replace(self.costs, worker_cpu=min(usual, self.costs.worker_cpu))
            gain = self._gain(self._model.bound(self.settings, even))
            yield Finding(
                "stalls",
                "tuned",
                "Stalls every few batches",
                stall,
                gain,
                "Find the slow samples, and shrink or drop them.",
            )
        elif self.bottleneck == "step":
            # The ceiling was measured at another moment, and may read below this run.
            gain = max(self._gain(math.inf) if self.ceiling < math.inf else 1, 1 / (1 - found.data_wait))
            yield Finding(
                "step",
                "tuned",
                "The step is the limit",
                f"No loader, however fast, can gain more than {gain - 1:.0%}: the loop waits for data "
                f"{found.data_wait:.0%} of the time.",
                gain,
                None,
            )
        else:
            yield getattr(self, f"_{self.bottleneck}")(step_kind)
        per_sample = self._ranking.constraints.memory.grown
        grown = per_sample * (self._evidence.epoch_samples or 0)
        if grown > self._evidence.workload.resources.memory_free / 2:
            yield Finding(
                "growth",
                "tuned",
                "Memory grows through the epoch",
                f"Loading keeps {size(per_sample)} for each sample: {size(grown)} by the epoch's "
                f"end, of {size(self._evidence.workload.resources.memory_free)} free.",
                None,
                "Look for a cache or a list in the dataset that is never emptied.",
            )

    def _cpu(self, step_kind: str) -> Finding:
        costs, reading, cores = self.costs, self._evidence.reading, self._evidence.cores
        functions = reading.functions if reading else ()
        evidence = f"Loading takes {milliseconds(costs.worker_cpu / costs.samples)} of CPU per sample"
        needed = math.inf
        if step_kind != "none" and self.step_wall:
            needed = (costs.worker_cpu + self.step_cpu) / self.step_wall
            evidence += f"; feeding the step would take {needed:.1f} cores per rank, and there are {cores:g}"
        if self.taken:
            evidence += f". Other programs took {self.taken:.1f} cores"
        if functions:
            evidence += ". The time goes to " + ", ".join(f"{name} ({share:.0%})" for name, share in functions)
        decoding = min(0.95, sum(share for name, share in functions if _DECODERS.search(name)))
        advice = "Use more cores, or do this work once, ahead of training."
        if self.taken:
            advice = "Free those cores first."
        elif needed < _BUSY * cores:
            advice = "There are cores enough: let the search choose the workers and threads that share them."
        cheaper = dataclasses.replace(costs, worker_cpu=costs.worker_cpu * (1 - decoding))
        most = self._gain(self.rate * self._model.bound(self.settings, cheaper) / self._model.bound(self.settings))
        if decoding > _DECODING and most >= _NOTABLE:
            advice += f" A faster decoder (Pillow-SIMD, FFCV, DALI) could give up to {most:.1f}x."
        elif functions:
            advice += " A faster image decoder would not help."
        gain = self._gain(self._model.bound(self.settings, cores=math.inf)) if step_kind != "none" else None
        return Finding("cpu", "tuned", "Loading fills the cores", evidence + ".", gain, advice)

    def _storage(self, step_kind: str) -> Finding:
        costs, reading, evidence = self.costs, self._evidence.reading, self._evidence
        per_sample = reading.read_bytes if reading else 0.0
        flow = f" at {per_sample * self.rate / 1e6:,.1f} MB/s" if per_sample * self.rate > 1e5 else ""
        if self._model.storage_rate < math.inf:
            title = "Storage bandwidth is the limit"
            text = (
                f"Reads level off{flow}: more workers only made each wait longer, as a saturated disk or a lock does."
            )
        else:
            title = "Storage latency is the limit"
            text = (
                f"Workers wait {milliseconds(costs.blocked / costs.samples)} for each sample{flow}. More workers "
                f"help with that, and {self.settings.num_workers} is as far as this search could go."
            )
        # Without its wait, loading is bounded by the step and the cores.
        period = max(self.step_wall + costs.handover, (self.step_cpu + costs.worker_cpu) / evidence.cores)
        cached = reading is not None and reading.cached_blocked < 0.5 * reading.blocked
        if reading and cached:
            text += (
                f" Read again from cache, a sample takes {milliseconds(reading.cached_cpu + reading.cached_blocked)}"
                f" instead of {milliseconds(reading.cpu + reading.blocked)}."
            )
            spared = max(0.0, reading.cpu - reading.cached_cpu) * costs.samples
            period = max(self.step_wall + costs.handover, period - spared / evidence.cores)
        elif reading:
            text += " Reading the same samples again was no faster, so nothing caches them."
        advice = "Move the data to a local SSD."
        if total := per_sample * (evidence.epoch_samples or 0) * evidence.workload.world * bool(flow):
            fits = total < evidence.workload.resources.memory_free
            advice += f" Its {size(total)} would " + (
                "fit in memory: preload it, or use a RAM disk." if fits else "not fit in memory."
            )
        return Finding(
            "storage",
            "tuned",
            title,
            text,
            self._gain(evidence.workload.world * costs.samples / period),
            advice,
        )

    def _startup(self, step_kind: str) -> Finding:
        found, settings = self.found, self.settings
        refusal = self._ranking.constraints.refusal(changed(settings, persistent_workers=True))
        if settings.persistent_workers or not settings.num_workers:
            cause, advice = (
                "its first batch to load",
                "Make epochs longer, for example by repeating the sampler.",
            )
        else:
            cause = "its workers to start"
            advice = refusal.reason if refusal else "Allow persistent_workers, or make the workers' start cheaper."
        text = f"Each epoch waits {milliseconds(found.epoch_start)} for {cause}: {found.start_share:.0%} of the epoch."
        return Finding(
            "startup",
            "tuned",
            "A stall at every epoch's start",
            text,
            self._gain(found.steady_per_sec),
            advice,
        )

    def _transfer(self, step_kind: str) -> Finding:
        found, costs = self.found, self.costs
        text = (
            f"A batch is {size(found.batch_bytes)}. Collating and handing it over take "
            f"{milliseconds(self.moving + costs.handover)}, and reading its samples "
            f"{milliseconds(costs.load - costs.collate)}."
        )
        shrink = found.narrow_bytes / found.batch_bytes
        if shrink > _ALREADY_NARROW:
            advice = "Crop or shrink the samples before they are collated."
            return Finding(
                "transfer", "tuned", "Large batches are slow to hand over", text, self._gain(math.inf), advice
            )
        # What a batch costs beyond the step shrinks with its bytes.
        gain = self._gain(self.rate * self.period / (self.step_wall + (self.period - self.step_wall) * shrink))
        advice = f"As uint8 it would be {size(found.narrow_bytes)}: convert to float in the step, on the device."
        return Finding("transfer", "tuned", "Large batches are slow to hand over", text, gain, advice)

    def _refused(self, kind: str, title: str) -> Finding:
        count = self.settings.num_workers
        refusal = self._ranking.constraints.refusal(changed(self.settings, num_workers=count + 1))
        text = (
            f"With {workers(self.settings)} the loop waits for data {self.found.data_wait:.0%} of the time, while only "
            f"{self.found.cpu_cores:.1f} of {self._evidence.cores:g} cores are busy."
        )
        if refusal:
            return Finding(kind, "tuned", title, text, self._gain(self._model.bound(self.settings)), refusal.reason)
        if count >= max(self._evidence.space.options["num_workers"]):
            advice = "The config or the script fixes num_workers: allow more."
            return Finding(kind, "tuned", title, text, self._gain(self._model.bound(self.settings)), advice)
        text += (
            " The training process itself spends "
            f"{milliseconds(self.costs.handover if count else self.found.data_wait * self.period)} on getting "
            "each batch."
        )
        advice = "Use larger batches or fewer tensors in each, and keep the sampler cheap."
        return Finding(kind, "tuned", title, text, self._gain(math.inf) if self.step_wall > 1e-4 else None, advice)

    def _memory(self, step_kind: str) -> Finding:
        return self._refused("memory", "Memory limits the workers")

    def _serial(self, step_kind: str) -> Finding:
        return self._refused("serial", "Loading cannot spread over the cores")
