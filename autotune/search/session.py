"""The search's loop: ask a phase what is next, have it run, and record the answer, until it is done or out of time."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from autotune.config.errors import workload_error
from autotune.config.settings import Settings
from autotune.measure.evidence import Evidence
from autotune.measure.records import Record, Request, Workload
from autotune.safety.policy import SafetyPolicy
from autotune.search.boosts import BoostSearch
from autotune.search.confirmation import confirmation_seconds, trial_seconds
from autotune.search.decision import Decision
from autotune.search.plan import trial_request

if TYPE_CHECKING:  # importing Optuna takes a while, which a search spends while its host starts
    from autotune.search.study import Study

_WORTH_STARTING = 0.6  # of a trial's expected time. One that cannot finish only delays the result
_SHORT_SECONDS = 45  # of budget, which checking samples that take seconds each could use up
_EARLY_LOADS = 12  # the probe, the predicted trial and the baseline's take as long as loading this many batches in turn
_BOOST_TRIALS = 6  # trying, checking and confirming boosts takes at least as long as this many trials


class Runner(Protocol):
    """Answers requests: in a host process, in this process, or in a simulator."""

    def run(self, request: Request, until: float | None = None) -> Record:
        """Answer a request. At the monotonic time `until`, the answer is a failure of the kind `budget`."""


class Progress:
    """Is told what a search does as it goes. This base class shows nothing."""

    def say(self, line: str) -> None: ...

    def ready(self, workload: Workload) -> None: ...

    def choosing(self, choices: str) -> None: ...

    def running(self, request: Request) -> None: ...

    def recorded(self, record: Record) -> None: ...


@dataclasses.dataclass(frozen=True)
class Session:
    """Runs the requests of one group of loaders. It plans to end by the time `aim`, and is ended at `limit`."""

    runner: Runner
    study: Study
    aim: float
    limit: float
    progress: Progress = dataclasses.field(default_factory=Progress)
    journal: Callable[[Record], None] = lambda record: None  # stores a record, for resuming
    clock: Callable[[], float] = time.monotonic
    new_study: Callable[[Evidence], Study] | None = None  # None keeps further studies in memory

    def run(self, request: Request, evidence: Evidence) -> Evidence | None:
        """Run a request, and return the evidence with its record. None if the budget ended it."""
        self.study.begin(request)
        self.progress.running(request)
        record = self.runner.run(request, self.limit)
        if record.failure and record.failure.kind == "budget":
            self.study.abandon()
            return None
        evidence = self._add(evidence, record)
        self.journal(dataclasses.replace(evidence.records[-1], sample_batches=None))
        self.progress.recorded(evidence.records[-1])
        return evidence

    def _add(self, evidence: Evidence, record: Record) -> Evidence:
        """Return the evidence with this record. The study is told a trial's score."""
        evidence = evidence.plus(record)
        if record.request.kind == "trial":
            measurement = evidence.records[-1].measurement
            self.study.tell(evidence.score(measurement) if measurement else None)
        return evidence

    def for_other_loaders(self, evidence: Evidence, share: float) -> Session:
        """Return a session for another group of loaders, which aims at `share` of the time that is left."""
        from autotune.search.study import Study

        study, now = self.new_study(evidence) if self.new_study else Study(evidence.space, 0), self.clock()
        return Session(
            self.runner, study, now + share * (self.limit - now), self.limit, self.progress, clock=self.clock
        )

    def resume(self, evidence: Evidence, records: Iterable[Record]) -> Evidence:
        """Take over the records of an interrupted search."""
        for record in records:
            self.study.begin(record.request)
            evidence = self._add(evidence, record)
        return evidence

    def search_knobs(self, evidence: Evidence, committed: Settings | None = None) -> Decision:
        """Search the knobs to a verdict. `committed` are the settings of a fresh profile, which must be beaten."""
        is_hurried, began = False, self.clock()
        while True:
            decision, now = Decision(evidence, committed, is_hurried), self.clock()
            has_rival = any(each.settings != evidence.baseline for each in decision.ranking.eligible)
            if not is_hurried and has_rival and (best := decision.ranking.best()) and not decision.is_confirming:
                is_hurried = self.aim - now < trial_seconds(evidence) + confirmation_seconds(evidence, best.settings)
                if is_hurried:
                    continue
            if not (request := self._overdue_baseline(decision, began) or decision.next(self.study.propose)):
                return decision
            is_late = self.limit - now < _WORTH_STARTING * trial_seconds(evidence, request.settings)
            if is_late and request.kind == "trial" and decision.out_of_time().settings:
                self.study.abandon()
                return decision.out_of_time()
            if not (later := self.run(request, evidence)):
                return decision.out_of_time()
            evidence, failure = later, later.records[-1].failure
            if failure and (fault := SafetyPolicy(evidence).data_fault):
                summary = "The data is at fault, whatever the settings, and training would stop there too"
                raise workload_error(summary, fault)
            if failure and failure.where == "setup":
                raise workload_error("The workload could not be set up again", failure)

    def _overdue_baseline(self, decision: Decision, began: float) -> Request | None:
        """Return the baseline's trial if the probes and checks ahead of it could use up the budget.

        A search that has measured only the baseline can still say why training is slow.
        """
        evidence, left = decision.evidence, self.limit - self.clock()
        if evidence.of_kind("trial") or not decision.ranking.policy.allows(evidence.baseline):
            return None
        costs = evidence.sample_costs
        load = (costs.cpu + costs.blocked) * (evidence.baseline.batch_size or 1) if costs else 0.0
        is_short = left < max(_SHORT_SECONDS, _EARLY_LOADS * load, self.clock() - began)
        return trial_request(decision.ranking, evidence.baseline, "baseline") if is_short else None

    def try_prediction(self, evidence: Evidence) -> Evidence:
        """Search only until the cost model's own settings have run. That is enough to rank one choice among others."""
        while request := Decision(evidence).next():
            if evidence.trials and request.purpose not in ("predicted", "persistent"):
                break
            if not (later := self.run(request, evidence)):
                break
            evidence, failure = later, later.records[-1].failure
            if failure and (failure.where != "load" or failure.kind == "data"):
                break
        return evidence

    def search_boosts(self, knobs: Decision, allowed: Mapping[str, tuple[Any, ...] | None]) -> BoostSearch:
        """Try the `allowed` boosts on the best plain settings, if there is time to confirm them."""
        boosts = BoostSearch(knobs, allowed)
        while request := boosts.next():
            deadline, trials = (self.limit, _WORTH_STARTING) if boosts.records else (self.aim, _BOOST_TRIALS)
            has_time = deadline - self.clock() >= trials * trial_seconds(boosts.evidence, request.settings)
            if not (has_time and (later := self.run(request, boosts.evidence))):
                return dataclasses.replace(boosts, is_cut_short=True)
            boosts = dataclasses.replace(boosts, records=later.records[len(knobs.evidence.records) :])
        return boosts
