"""The error of a search that found no settings."""

from autotune.config.errors import WorkloadError, workload_error
from autotune.measure.evidence import CONFIRM, REMATCH, Evidence
from autotune.report.findings import format_place
from autotune.report.time_breakdown import by_stage, main_spot
from autotune.search.decision import Decision
from autotune.search.hosting import TRIALS_SECONDS


def nothing_ran(decision: Decision, set_up_seconds: float, spent: float) -> WorkloadError:
    records = decision.evidence.records
    failures = [record.failure for record in records if record.failure and record.request.kind != "inspect"]
    if decision.is_final and not failures:
        needed = set_up_seconds + max(TRIALS_SECONDS, 4 * spent)
        return WorkloadError(
            f"The budget ended before the baseline was measured. Set-up took {set_up_seconds:.0f} s of it: "
            f"try --budget {needed:.0f}s.{_so_far(decision.evidence)}"
        )
    if failures and not any(record.request.purpose in (CONFIRM, REMATCH) for record in records):
        told = [failure for failure in failures if failure.kind == "error"]
        return workload_error("Every trial failed", (told or failures)[0])
    fault = decision.ranking.constraints.baseline_fault
    return WorkloadError(f"No setting in the search space is safe. {fault.reason if fault else ''}".strip())


def _so_far(evidence: Evidence) -> str:
    breakdown = evidence.reading and evidence.reading.breakdown
    if not (breakdown and breakdown.spots):
        return ""
    spot = max(map(main_spot, by_stage(list(breakdown.spots)).values()), key=lambda each: each.seconds)
    share = spot.seconds / sum(each.seconds for each in breakdown.spots)
    return f" So far, {share:.0%} of loading went to {spot.name or spot.stage}{format_place(spot.place, spot.package)}."
