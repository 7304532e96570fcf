"""The result of a search, or the error if it found no settings."""

import dataclasses

from autotune.config.errors import WorkloadError, workload_error
from autotune.config.train_config import Config
from autotune.measure.evidence import CONFIRM, REMATCH, Evidence
from autotune.measure.records import format_place, hotspots_by_stage, merge_hotspots
from autotune.profiles.storage import Profile
from autotune.search.boosts import BoostSearch
from autotune.search.choices import ChoiceSummary
from autotune.search.decision import Decision, Recommendation
from autotune.search.epoch import RestOfEpoch
from autotune.search.worker_counts import WorkerCounts

TRIALS_SECONDS = 45  # what the trials of a quick workload need


@dataclasses.dataclass(frozen=True)
class SearchResult:
    """What each phase of a search found. `report.outcome.conclude` makes the profile and the findings from it."""

    config: Config  # with the combination of choices that won
    boosts: BoostSearch  # it holds the search over the knobs too
    best: Recommendation
    rest: RestOfEpoch | None = None  # for a script
    choices: ChoiceSummary | None = None
    committed: Profile | None = None  # the profile that was there, if it is fresh
    notes: tuple[str, ...] = ()
    counts: WorkerCounts | None = None  # for a loader whose trainer starts its workers

    @property
    def knobs(self) -> Decision:
        """The search over the knobs, with the choices that won."""
        return self.boosts.knobs

    @property
    def first_knobs(self) -> Decision:
        """The search over the knobs, with the baseline's choices."""
        return self.choices.baseline if self.choices else self.knobs


def require_settings(decision: Decision, set_up_seconds: float, spent: float) -> None:
    """Raise a WorkloadError that says why, if the search over the knobs has no settings to recommend."""
    if decision.settings:
        return
    evidence = decision.evidence
    failures = [failure for request, failure in evidence.failures if request.kind != "inspect"]
    if decision.is_final and not failures:
        needed = set_up_seconds + max(TRIALS_SECONDS, 4 * spent)
        raise WorkloadError(
            f"The budget ended before the baseline was measured. Set-up took {set_up_seconds:.0f} s of it: "
            f"try --budget {needed:.0f}s.{_largest_cost(evidence)}"
        )
    if failures and not any(record.request.purpose in (CONFIRM, REMATCH) for record in evidence.records):
        errors = [failure for failure in failures if failure.kind == "error"]
        raise workload_error("Every trial failed", (errors or failures)[0])
    fault = decision.ranking.policy.baseline_fault
    raise WorkloadError(f"No setting in the search space is safe. {fault.reason if fault else ''}".strip())


def _largest_cost(evidence: Evidence) -> str:
    """Name the stage of loading that the profiler found slowest, if it has run."""
    profile = evidence.sample_costs and evidence.sample_costs.breakdown
    if not (profile and profile.hotspots):
        return ""
    worst = max(map(merge_hotspots, hotspots_by_stage(profile.hotspots).values()), key=lambda each: each.seconds)
    share = worst.seconds / sum(each.seconds for each in profile.hotspots)
    place = format_place(worst.place, worst.package)
    return f" So far, {share:.0%} of loading went to {worst.name or worst.stage}{place}."
