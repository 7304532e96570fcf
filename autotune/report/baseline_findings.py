"""What was wrong with the baseline."""

import statistics
from collections.abc import Iterator

from autotune.report.analysis import NOTABLE, RunAnalysis
from autotune.report.findings import Finding, format_seconds, format_workers
from autotune.search.cost_model import FIGHTING, THREADED

_NOTICEABLE = 0.05  # of the time
_CROWDED = 0.7  # of the cores


def mistakes(run: RunAnalysis, tuned: RunAnalysis) -> Iterator[Finding]:
    """What was wrong with these settings, given that `tuned` does better."""
    gain, found, mine, better = tuned.rate / run.rate, run.found, run.settings, tuned.settings
    if gain < NOTABLE:
        return
    cores, count = run.evidence.cores, 0

    def finding(kind: str, title: str, evidence: str) -> Finding:
        nonlocal count
        count += 1
        return Finding(kind, "baseline", title, evidence, gain, "The tuned settings mend this.")

    fought = found.loads and statistics.fmean(found.loads.cpu) > FIGHTING * run.costs.worker_cpu
    pools = (mine.worker_threads or round(cores)) if fought else 1
    handing = not better.num_workers and run.costs.handover + run.moving > run.costs.load / 2
    # A step that gains nothing from its threads is still slowed by them, where they spin beside the workers.
    has_threads = run.step_cpu > THREADED * run.step_wall or found.step_seconds > FIGHTING * tuned.found.step_seconds
    step_threads = (mine.intra_op_threads or 1) if has_threads else 1
    fewer = better.num_workers < mine.num_workers or (pools > 1 and (better.worker_threads or 1) < pools)
    fewer |= step_threads > (better.intra_op_threads or 1)
    is_crowded = fewer and mine.num_workers * pools + step_threads > cores and found.cpu_cores > _CROWDED * cores
    if is_crowded and not handing:
        yield finding(
            "oversubscribed",
            "Too many workers or threads",
            f"{mine.num_workers * pools + step_threads} threads, of {format_workers(mine)} and the step, shared "
            f"{cores:g} usable cores. A batch cost {_upkeep(run)} (tuned: {_upkeep(tuned)}).",
        )
    if found.start_share - tuned.found.start_share > _NOTICEABLE:
        cause = "starting its workers again" if mine.num_workers and not mine.persistent_workers else "its first batch"
        yield finding(
            "startup",
            "A stall at every epoch's start",
            f"Each epoch waited {format_seconds(found.epoch_start)} for {cause}: {found.start_share:.0%} of the epoch.",
        )
    waiting = run.evidence.starved(found)
    if (stall := run.stall_evidence()) and waiting > _NOTICEABLE:
        yield finding("stalls", "Stalls every few batches", stall)
    elif better.num_workers > mine.num_workers and waiting > _NOTICEABLE and not is_crowded:
        doing = "waiting for storage" if run.costs.blocked > run.costs.load / 2 else "computing"
        yield finding(
            "starved",
            "Too few workers",
            f"With {format_workers(mine)} the loop waited for data {waiting:.0%} of the time. A batch takes "
            f"{format_seconds(run.costs.load)} to load, mostly {doing}, and a step {format_seconds(run.step_wall)}.",
        )
    if mine.batch_size != better.batch_size:
        yield finding(
            "batch",
            "The batch size held the step back",
            f"The step alone runs {run.ceiling:,.0f} samples/s at batch size {mine.batch_size}, and "
            f"{tuned.ceiling:,.0f} at {better.batch_size}.",
        )
    if handing:
        yield finding(
            "handover",
            "Plain workers cost more than they saved",
            f"Handing a batch over from a worker took {format_seconds(run.costs.handover + run.moving)}, and "
            f"loading it in place takes {format_seconds(tuned.found.data_wait * tuned.period)}.",
        )
    if not count:
        yield finding(
            "settings",
            "The settings left speed unused",
            f"The loop waited for data {found.data_wait:.0%} of the time and a step took "
            f"{format_seconds(found.step_seconds)} (tuned: {tuned.found.data_wait:.0%} and "
            f"{format_seconds(tuned.found.step_seconds)}).",
        )


def _upkeep(run: RunAnalysis) -> str:
    found, seconds = run.found, run.period
    return (
        f"{format_seconds(found.cpu_cores * seconds)} of CPU, {found.kernel_share:.0%} of it in the kernel, "
        f"and {found.context_switches * seconds:,.0f} context switches"
    )
