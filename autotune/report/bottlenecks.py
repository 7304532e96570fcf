"""Findings on what limits the tuned run, as far as the machine and the settings are the cause."""

import dataclasses
import math
from collections.abc import Iterator

from autotune.config.settings import with_knobs
from autotune.measure.records import format_place
from autotune.report.analysis import RunAnalysis, batch_times, gain_from
from autotune.report.findings import Finding, describe_wait, format_bytes, format_seconds, format_workers
from autotune.report.time_breakdown import scaled_hotspots

_ENOUGH = 0.8  # of the cores
_UNEVEN = 1.5  # the mean load over the usual one
_ALREADY_NARROW = 0.6  # a batch as bytes, over its size
_NO_STEP = 1e-4  # seconds
_IDLE_CORES = {"memory": "Memory limits the workers", "serial": "Loading cannot spread over the cores"}


def bottleneck_findings(run: RunAnalysis, *, has_step: bool, is_explained: bool) -> Iterator[Finding]:
    """Yield a finding on the run's bottleneck, and one if memory grows.

    `is_explained` says that a finding on the user's code accounts for the bottleneck, and so carries the advice.
    """
    measurement = run.measurement
    stall = run.stall_evidence() if run.bottleneck in ("storage", "serial") else None
    usual = run.costs.usual
    if stall and run.costs.load > _UNEVEN * usual:
        even = dataclasses.replace(run.costs, worker_cpu=min(usual, run.costs.worker_cpu))
        gain = run.gain_at(run.model.bound(run.settings, even))
        yield Finding(
            "stalls",
            "tuned",
            "Stalls every few batches",
            stall,
            gain,
            "Find the slow samples, and shrink or drop them.",
        )
    elif run.bottleneck == "step" and run.may_crowd_the_step:
        evidence = (
            f"The workers take {measurement.cpu_cores - measurement.host_cores:.1f} of the {run.evidence.cores:g} "
            "cores that the step computes on. 'autotune search' times the step alone, and tries fewer threads."
        )
        yield Finding("step", "tuned", "The workers may slow the step", evidence, None, None)
    elif run.bottleneck == "step":
        gain = 1 / (1 - sum(run.losses))
        yield Finding(
            "step",
            "tuned",
            "The step is the limit",
            f"No loader, however fast, can gain more than {gain - 1:.0%}: {describe_wait(measurement.data_wait)}.",
            gain,
            None,
        )
    elif run.bottleneck == "unknown":
        evidence = (
            f"It took {format_seconds(measurement.step_seconds)}, and {format_seconds(run.step_wall)} at its best. "
            "Loading's CPU time does not explain that."
        )
        yield Finding("unknown", "tuned", "The step is slower than at its best", evidence, None, None)
    elif run.bottleneck == "cpu" and run.cores_taken and not run.loading_competes:
        evidence = f"They took {run.cores_taken:.1f} of {run.evidence.cores:g}."
        yield Finding("cpu", "tuned", "Other programs take the cores", evidence, run.gain_at(math.inf), "Free them.")
    elif run.bottleneck == "cpu":
        yield _cpu(run, has_step, is_explained)
    elif run.bottleneck == "storage":
        yield _storage(run)
    elif run.bottleneck == "transfer":
        yield _transfer(run)
    elif run.bottleneck in _IDLE_CORES:  # a slow start has a finding of its own, whatever else is the limit
        yield _idle_cores(run, is_explained)
    per_sample = run.ranking.policy.memory.grown
    grown = per_sample * (run.evidence.epoch_samples or 0)
    if run.ranking.policy.memory.is_leaking:
        source = run.evidence.sample_costs and run.evidence.sample_costs.growing
        yield Finding(
            "growth",
            "tuned",
            "Memory grows through the epoch",
            f"Loading keeps {format_bytes(per_sample)} for each sample: {format_bytes(grown)} by the epoch's "
            f"end, of {format_bytes(run.evidence.workload.resources.memory_free)} free.",
            None,
            f"The dataset's {source} gains an item with each sample: limit its size." if source else "",
        )


def _cpu(run: RunAnalysis, has_step: bool, is_explained: bool) -> Finding:
    """Say how much CPU time loading takes, and how many cores it would need."""
    costs, cores = run.costs, run.evidence.cores
    evidence = f"Loading takes {format_seconds(costs.worker_cpu / costs.samples)} of CPU per sample"
    more_cores = "More cores would help too." if is_explained else "Use more cores, or make loading cheaper."
    if not run.waits and not run.cores_taken:
        step = format_seconds(run.measurement.step_seconds)
        evidence += f", on cores that the step needs too. A step takes {step}"
        evidence += f" instead of {format_seconds(run.step_wall)}." if run.evidence.has_ceiling else "."
        gain = None if is_explained else run.gain_at(math.inf)
        return Finding("cpu", "tuned", "Loading slows the step", evidence, gain, more_cores)
    needed = math.inf
    if has_step and run.step_wall:
        needed = (costs.worker_cpu + run.step_cpu) / run.step_wall
        unit = "cores per rank" if run.evidence.workload.world > 1 else "cores"
        evidence += f"; feeding the step would take {needed:.1f} {unit}, and there are {cores:g}"
    gain = run.gain_at(run.model.bound(run.settings, cores=math.inf)) if has_step else None
    if run.cores_taken:
        evidence, advice = f"{evidence}. Other programs took {run.cores_taken:.1f} cores", "Free those cores first."
        gain = run.gain_at(run.rate * cores / max(1.0, cores - run.cores_taken))
    elif needed < _ENOUGH * cores:
        advice = "There are cores enough: let the search choose the workers and threads that share them."
    else:
        advice = more_cores
    title = "Loading and other programs fill the cores" if run.cores_taken else "Loading fills the cores"
    return Finding("cpu", "tuned", title, f"{evidence}.", None if is_explained else gain, advice)


def _storage(run: RunAnalysis) -> Finding:
    """Say whether the latency or the bandwidth of storage is the limit, and what faster storage would gain."""
    costs, sample_costs, evidence = run.costs, run.evidence.sample_costs, run.evidence
    per_sample = sample_costs.read_bytes if sample_costs else 0.0
    flow = f" at {per_sample * run.rate / 1e6:,.1f} MB/s" if per_sample * run.rate > 1e5 else ""
    more = with_knobs(run.settings, num_workers=run.settings.num_workers + 1)
    may_have_more = more.num_workers <= max(evidence.space.options["num_workers"]) and run.ranking.policy.allows(more)
    lacks_workers = may_have_more and run.wants_more_workers and not run.has_ruled_out_more_workers
    if run.model.storage_rate < math.inf:
        title = "Storage bandwidth is the limit"
        text = f"Reads level off{flow}: more workers only made each wait longer, as a saturated disk or a lock does."
    else:
        title = "Storage latency is the limit"
        text = f"Loading waits {format_seconds(costs.blocked / costs.samples)} for each sample{flow}."
        if evidence.has_ceiling and not lacks_workers:
            text += f" More workers help with that, and {run.settings.num_workers} is as far as this search could go."
    now, spared = batch_times(run), 0.0
    cached = sample_costs is not None and sample_costs.cached_blocked < 0.5 * sample_costs.blocked
    if sample_costs and cached:
        again = format_seconds(sample_costs.cached_cpu + sample_costs.cached_blocked)
        first = format_seconds(sample_costs.cpu + sample_costs.blocked)
        text += f" Read again from cache, a sample takes {again} instead of {first}."
        spared = max(0.0, sample_costs.cpu - sample_costs.cached_cpu) * costs.samples
    elif sample_costs:
        text += " Reading the same samples again was no faster, so nothing caches them."
    advice = "Move the data to a local SSD."
    if lacks_workers:
        advice = "Give it more workers, whose waits overlap."
    elif flow and (total := per_sample * (evidence.epoch_samples or 0) * evidence.workload.world):
        fits = total < evidence.workload.resources.memory_free
        advice += f" Its {format_bytes(total)} would " + (
            "fit in memory: preload it, or use a RAM disk." if fits else "not fit in memory."
        )
    hotspot = max(scaled_hotspots(run), key=lambda each: each.blocked)
    if hotspot.place:
        text += f" The wait is{format_place(hotspot.place, hotspot.package).lstrip(',')}."
    gain = gain_from(run, dataclasses.replace(now, cpu=max(0.0, now.cpu - spared), blocked=0.0))
    return Finding("storage", "tuned", title, text, gain, advice, hotspot.place)


def _transfer(run: RunAnalysis) -> Finding:
    """Say what handing large batches over costs, and what smaller ones would gain."""
    measurement, costs = run.measurement, run.costs
    text = (
        f"A batch is {format_bytes(measurement.batch_bytes)}. Collating and handing it over take "
        f"{format_seconds(run.moving + costs.handover)}, and reading its samples "
        f"{format_seconds(costs.load - costs.collate)}."
    )
    shrink = measurement.narrow_bytes / measurement.batch_bytes
    if shrink > _ALREADY_NARROW:
        advice = "Crop or shrink the samples before they are collated."
        return Finding("transfer", "tuned", "Large batches are slow to hand over", text, run.gain_at(math.inf), advice)
    # What a batch costs beyond the step shrinks with its bytes.
    gain = run.gain_at(run.rate * run.period / (run.step_wall + (run.period - run.step_wall) * shrink))
    advice = (
        f"As uint8 it would be {format_bytes(measurement.narrow_bytes)}: convert to float in the step, on the device."
    )
    return Finding("transfer", "tuned", "Large batches are slow to hand over", text, gain, advice)


def _idle_cores(run: RunAnalysis, is_explained: bool) -> Finding:
    """Say why the loop waits for data although cores are idle."""
    count, title = run.settings.num_workers, _IDLE_CORES[run.bottleneck]
    text = (
        f"With {format_workers(run.settings)} {describe_wait(run.measurement.data_wait)}, while "
        f"{run.measurement.cpu_cores:.1f} of {run.evidence.cores:g} cores are busy."
    )
    gain: float | None = run.gain_at(run.model.bound(run.settings))
    if count and run.losses.is_mostly_fetching and not run.cores_taken:  # or it waited for a core
        seconds, title = run.loop.sampler + run.loop.handover, "Taking each batch costs the training process time"
        text = f"It spends {format_seconds(seconds)} on a batch that is ready, {run.losses.fetching:.0%} of its time."
        advice = "Use larger batches or fewer tensors in each, and keep the sampler cheap."
        gain = run.gain_at(run.rate / (1 - run.losses.fetching)) if not is_explained else None
    elif trainer := run.evidence.workload.trainer:
        advice = f"Only {trainer} itself can give it more workers."
    elif refusal := run.ranking.policy.refusal(with_knobs(run.settings, num_workers=count + 1)):
        advice = refusal.reason
    elif count >= max(run.evidence.space.options["num_workers"]):
        advice = "The config or the script fixes num_workers: allow more."
    elif (run.wants_more_workers or not count) and not run.has_ruled_out_more_workers:
        title, advice = "Too few workers", "Give it more."
    else:
        advice = ""
        text += " More workers were no faster." if run.has_ruled_out_more_workers else ""
        gain = run.gain_at(math.inf) if run.step_wall > _NO_STEP and not is_explained else None
    return Finding(run.bottleneck, "tuned", title, text, gain, advice)
