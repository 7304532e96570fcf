"""The outcome of a search in which one of the user's choices won."""

import dataclasses
from typing import TYPE_CHECKING, Any

from autotune.report.outcome import Outcome, rate_of, rounded
from autotune.search.epoch import WholeEpoch

if TYPE_CHECKING:  # it brings Optuna with it
    from autotune.search.choices import Won


def against_today(outcome: Outcome, today: Outcome, won: "Won", picked: dict[str, Any]) -> Outcome:
    """`outcome` is of the winner's own search, whose baseline already had the winning choices."""
    rates = {"baseline": rate_of(today.evidence, won.baseline)} if won.baseline else {}
    rates |= {name: rate for name, rate in outcome.rates.items() if name != "baseline"}
    low, high = won.gain.interval if won.gain else (0.0, 0.0)
    measured = dataclasses.replace(
        outcome.measured,
        verdict="faster" if won.gain else "repaired",
        baseline_samples_per_sec=rounded(rates["baseline"].value) if won.baseline else None,
        speedup_interval=(round(low, 2), round(high, 2)) if won.gain else None,
        baseline_epoch_seconds=None,
    )
    findings = [each for each in outcome.findings if each.about != "baseline"]
    findings += [each for each in today.findings if each.about == "baseline"]
    return dataclasses.replace(
        outcome,
        profile=dataclasses.replace(outcome.profile, measured=measured, choices=picked),
        measured=measured,
        rates=rates,
        speedup=won.gain.ratio if won.gain else None,
        baseline_fault=today.baseline_fault,
        findings=tuple(findings),
        epoch=outcome.epoch and _as_it_is_now(outcome.epoch),
    )


def _as_it_is_now(epoch: WholeEpoch) -> WholeEpoch:
    """The rest of today's epoch was not measured, so there is nothing to compare with."""
    return WholeEpoch(tuple(dataclasses.replace(part, before=part.after) for part in epoch.parts), epoch.rest)
