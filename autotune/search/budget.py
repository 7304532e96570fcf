"""What the rest of a search will cost, going by what its requests have cost so far."""

import statistics

from autotune.search.confirm import FEWEST_PAIRS, is_plain
from autotune.search.evidence import Evidence
from autotune.settings import Settings

_UNSEEN_TRIAL = 2.0  # seconds
# A confirming run is not abandoned as a hopeless trial is. Fitted to the benchmark's baselines.
_FULL_RUN = 1.5


def trial_seconds(evidence: Evidence, settings: Settings | None = None) -> float:
    """What a trial of `settings` will take. For ones that have not run, what the usual trial took."""
    timed = [record for record in evidence.records if record.request.kind == "trial" and record.measurement]
    same = [record.seconds for record in timed if record.settings == settings]
    return statistics.median(same or [record.seconds for record in timed] or [_UNSEEN_TRIAL])


def confirmation_seconds(evidence: Evidence, finalist: Settings | None) -> float:
    """What must be kept back to check `finalist` and the baseline, and to confirm one against the other."""
    ours, theirs = trial_seconds(evidence, finalist), trial_seconds(evidence, evidence.baseline)
    if is_plain(evidence, finalist, evidence.baseline):
        return ours  # for the check. The search's own trials can stand in for the pair
    unmeasured = theirs * (evidence.baseline not in evidence.candidates)
    return unmeasured + ours + FEWEST_PAIRS * (ours + _FULL_RUN * theirs)  # a check takes at most as long as a trial
