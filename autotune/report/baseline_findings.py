"""Findings on what was wrong with the baseline, once better settings are known."""

import statistics

from autotune.config.settings import restarts_workers
from autotune.report.analysis import RunAnalysis
from autotune.report.findings import NOTABLE, Finding, format_seconds, format_workers
from autotune.search.cost_model import FIGHTING, THREADED

_NOTICEABLE = 0.05  # of the time
_CROWDED = 0.7  # of the cores


def baseline_findings(run: RunAnalysis, tuned: RunAnalysis, final_workers: int) -> list[Finding]:
    """Say what made the baseline's `run` slow, given that the best plain settings, `tuned`, do better.

    `final_workers` is the number in the search's result, as boosts may need fewer.
    """
    gain, measurement, baseline, better = tuned.rate / run.rate, run.measurement, run.settings, tuned.settings
    if gain < NOTABLE:
        return []
    cores, findings = run.evidence.cores, list[Finding]()

    def add(kind: str, title: str, evidence: str) -> None:
        findings.append(Finding(kind, "baseline", title, evidence, gain, "The tuned settings fix this."))

    fought = measurement.loads and statistics.fmean(measurement.loads.cpu) > FIGHTING * run.costs.worker_cpu
    pools = (baseline.worker_threads or round(cores)) if fought else 1
    handing = not better.num_workers and run.costs.handover + run.moving > run.costs.load / 2
    # A step that gains nothing from its threads is still slowed by them, where they spin beside the workers.
    has_threads = (
        run.step_cpu > THREADED * run.step_wall or measurement.step_seconds > FIGHTING * tuned.measurement.step_seconds
    )
    step_threads = (baseline.intra_op_threads or 1) if has_threads else 1
    fewer = better.num_workers < baseline.num_workers or (pools > 1 and (better.worker_threads or 1) < pools)
    fewer |= step_threads > (better.intra_op_threads or 1)
    is_full = measurement.cpu_cores + run.cores_taken > _CROWDED * cores
    is_crowded = fewer and baseline.num_workers * pools + step_threads > cores and is_full
    if is_crowded and not handing:
        others = " with other programs" if run.cores_taken else ""
        add(
            "oversubscribed",
            "Too many workers or threads",
            f"{baseline.num_workers * pools + step_threads} threads, of {format_workers(baseline)} and the step, "
            f"shared {cores:g} usable cores{others}. A batch cost {_cpu_cost(run)} (tuned: {_cpu_cost(tuned)}).",
        )
    if measurement.start_share - tuned.measurement.start_share > _NOTICEABLE:
        cause = "starting its workers again" if restarts_workers(baseline) else "its first batch"
        add(
            "startup",
            "A stall at every epoch's start",
            f"Each epoch waited {format_seconds(measurement.epoch_start)} for {cause}: "
            f"{measurement.start_share:.0%} of the epoch.",
        )
    waiting = run.evidence.starved_share(measurement)
    if (stall := run.stall_evidence()) and waiting > _NOTICEABLE:
        add("stalls", "Stalls every few batches", stall)
    elif min(better.num_workers, final_workers) > baseline.num_workers and waiting > _NOTICEABLE and not is_crowded:
        doing = "waiting for storage" if run.costs.blocked > run.costs.load / 2 else "computing"
        waiting = measurement.data_wait - measurement.start_share
        add(
            "starved",
            "Too few workers",
            f"With {format_workers(baseline)} the loop waited for data {waiting:.0%} of the time. A batch takes "
            f"{format_seconds(run.costs.load)} to load, mostly {doing}, and a step {format_seconds(run.step_wall)}.",
        )
    if baseline.batch_size != better.batch_size:
        add(
            "batch",
            "The batch size held the step back",
            f"The step alone runs {run.ceiling:,.0f} samples/s at batch size {baseline.batch_size}, and "
            f"{tuned.ceiling:,.0f} at {better.batch_size}.",
        )
    if handing:
        add(
            "handover",
            "Plain workers cost more than they saved",
            f"Handing a batch over from a worker took {format_seconds(run.costs.handover + run.moving)}, and "
            f"loading it in place takes {format_seconds(tuned.measurement.data_wait * tuned.period)}.",
        )
    if not findings:
        add(
            "settings",
            "The settings left speed unused",
            f"The loop waited for data {measurement.data_wait:.0%} of the time and a step took "
            f"{format_seconds(measurement.step_seconds)} (tuned: {tuned.measurement.data_wait:.0%} and "
            f"{format_seconds(tuned.measurement.step_seconds)}).",
        )
    return findings


def _cpu_cost(run: RunAnalysis) -> str:
    """Describe the CPU time and the context switches of one batch."""
    measurement, seconds = run.measurement, run.period
    return (
        f"{format_seconds(measurement.cpu_cores * seconds)} of CPU, "
        f"{measurement.kernel_share:.0%} of it in the kernel, "
        f"and {measurement.context_switches * seconds:,.0f} context switches"
    )
