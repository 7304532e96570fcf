"""The search of one stage: ask what is next, have it run, and learn from it, until it is decided or out of time."""

import dataclasses
import time
from collections.abc import Callable, Iterable

from autotune.config.errors import workload_error
from autotune.config.settings import Settings
from autotune.measure.evidence import Evidence
from autotune.measure.records import Record, Request
from autotune.safety.policy import SafetyPolicy
from autotune.search.boosts import Boosting
from autotune.search.confirmation import confirmation_seconds, trial_seconds
from autotune.search.decision import Decision
from autotune.search.runner import Progress, Runner
from autotune.search.study import Study

_WORTH_STARTING = 0.6  # of a trial's expected time: one that cannot finish only delays the result
_MODELS_OWN = ("predicted", "persistent")
_BOOST_TRIALS = 6  # as long as trying, checking and confirming boosts takes at the least


@dataclasses.dataclass(frozen=True)
class Deadlines:
    """Times on `clock`. The search is planned to end by `aim`, and is ended at `limit`."""

    aim: float
    limit: float
    clock: Callable[[], float] = time.monotonic


def search_stage(
    runner: Runner,
    evidence: Evidence,
    study: Study,
    deadlines: Deadlines,
    progress: Progress,
    committed: Settings | None = None,
    earlier: Iterable[Record] = (),
) -> Decision:
    """`earlier` are the records of an interrupted search, and `committed` the settings of a fresh profile."""
    for record in earlier:
        study.begin(record.request)
        evidence = _told(study, evidence.plus(record))
    hurried = False
    while True:
        decision, now = Decision(evidence, committed, hurried=hurried), deadlines.clock()
        if not hurried and decision.ranking.eligible and not decision.confirms:
            best = decision.ranking.best()
            needed = trial_seconds(evidence) + confirmation_seconds(evidence, best.settings if best else None)
            if hurried := deadlines.aim - now < needed:
                continue
        if not (request := decision.next(study.propose)):
            return decision
        is_late = deadlines.limit - now < _WORTH_STARTING * trial_seconds(evidence, request.settings)
        if is_late and request.kind == "trial" and decision.out_of_time().settings:
            study.abandon()
            return decision.out_of_time()
        if not (answer := _run(runner, request, study, deadlines, progress)):
            return decision.out_of_time()
        evidence = _told(study, evidence.plus(record := answer))
        progress.recorded(evidence.records[-1])
        if record.failure and (fault := SafetyPolicy(evidence).data_fault):
            raise workload_error(
                "The data is at fault, whatever the settings, and training would stop there too", fault
            )
        if record.failure and record.failure.where == "setup":
            raise workload_error("The workload could not be set up again", record.failure)


def first_trial(runner: Runner, evidence: Evidence, study: Study, deadlines: Deadlines, progress: Progress) -> Evidence:
    """Search only until the model's own settings have run: enough to rank the workload among others."""
    while request := Decision(evidence).next():
        if evidence.trials and request.purpose not in _MODELS_OWN:
            break
        if not (record := run_told(runner, request, evidence, study, deadlines, progress)):
            break
        evidence = evidence.plus(record)
        if record.failure and (record.failure.where != "load" or record.failure.kind == "data"):
            break
    return evidence


def run_told(
    runner: Runner, request: Request, evidence: Evidence, study: Study, deadlines: Deadlines, progress: Progress
) -> Record | None:
    """None if the budget ended it."""
    if record := _run(runner, request, study, deadlines, progress):
        progress.recorded(_told(study, evidence.plus(record)).records[-1])
    return record


def search_boosts(
    runner: Runner, decision: Boosting, study: Study, deadlines: Deadlines, progress: Progress
) -> Boosting:
    while request := decision.next_boost():
        # They are begun only with time to confirm them, and before the rest of a script's epoch needs it.
        left = (deadlines.limit if decision.records else deadlines.aim) - deadlines.clock()
        trials = _WORTH_STARTING if decision.records else _BOOST_TRIALS
        if left < trials * trial_seconds(decision.all_evidence, request.settings):
            return dataclasses.replace(decision, is_cut_short=True)
        if not (record := _run(runner, request, study, deadlines, progress)):
            return dataclasses.replace(decision, is_cut_short=True)
        decision = dataclasses.replace(decision, records=(*decision.records, record))
        progress.recorded(_told(study, decision.all_evidence).records[-1])
    return decision


def _run(runner: Runner, request: Request, study: Study, deadlines: Deadlines, progress: Progress) -> Record | None:
    """None if the budget ended it."""
    study.begin(request)
    progress.running(request)
    record = runner.run(request, deadlines.limit)
    if record.failure and record.failure.kind == "budget":
        study.abandon()
        return None
    return record


def _told(study: Study, evidence: Evidence) -> Evidence:
    """Tell the study of the last record."""
    if (record := evidence.records[-1]).request.kind == "trial":
        study.tell(evidence.score(record.measurement) if record.measurement else None)
    return evidence
