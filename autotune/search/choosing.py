"""Search the user's choices. Each combination needs a set-up of its own, so all its trials run together."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Mapping

from autotune import choices
from autotune.choices import Choice, Combination
from autotune.errors import WorkloadError
from autotune.records import Failure, Measurement, Request, Specimens, Workload
from autotune.search import sameness
from autotune.search.combinations import Standing, in_turn
from autotune.search.decision import Decision, Gain
from autotune.search.evidence import Evidence
from autotune.search.loop import Deadlines, first_trial, run_told
from autotune.search.plan import trial_request
from autotune.search.runner import ChoosingRunner, Progress
from autotune.search.study import Study
from autotune.settings import changed, knob_values

CLOSING = "confirm choices"
_BETWEEN_HOSTS = 0.04  # how far the rates of two starts of one workload differed on the benchmark
_CLOSING_SECONDS = 0.6
_PREDICTED = ("num_workers", "prefetch_factor")  # anew for each combination


@dataclasses.dataclass(frozen=True)
class Tried:
    """One combination, in words."""

    choices: str
    samples_per_sec: float | None = None
    excluded: str | None = None


@dataclasses.dataclass(frozen=True)
class Won:
    """The gain of the combination and its settings over today's baseline, which ran at `baseline`."""

    gain: Gain | None
    baseline: list[Measurement]


@dataclasses.dataclass
class Chooser:
    """`today` is the finished search of today's choices. `evidence_for` starts that of a combination's workload."""

    runner: ChoosingRunner
    offered: Mapping[str, Choice]
    today: Decision
    evidence_for: Callable[[Workload], Evidence]
    study: Study
    deadlines: Deadlines
    progress: Progress

    def __post_init__(self) -> None:
        assert self.today.settings
        runs, evidence = self.today.runs(self.today.settings), self.today.evidence
        self.standing = Standing({(): statistics.geometric_mean(map(evidence.score, runs))})
        self.is_cut_short = False
        self.evidence: dict[Combination, Evidence] = {}
        self._rates: dict[Combination, float] = {(): _mean(runs)}
        self._specimens: Specimens = ()
        self._unread = ""  # why the last specimens did not come
        self._seconds = 0.0  # that the slowest combination took

    @property
    def tried(self) -> tuple[Tried, ...]:
        every = dict.fromkeys((*self._rates, *self.standing.excluded))
        return tuple(Tried(self.named(each), self._rates.get(each), self.standing.excluded.get(each)) for each in every)

    @property
    def untried(self) -> list[str]:
        """The values that no combination had."""
        had = {pick for each in (*self._rates, *self.standing.excluded) for pick in each}
        picks = ((name, number) for name, choice in self.offered.items() for number in range(1, len(choice.values)))
        return [self.named((pick,)) for pick in picks if pick not in had]

    def named(self, combination: Combination) -> str:
        return choices.describe(self.offered, combination)

    def explore(self, committed: Combination, reserve: float) -> None:
        """Find the leader. `reserve` are the seconds that searching and confirming it will take."""
        if not all(choice.changes_data for choice in self.offered.values()):
            self._specimens = self._read(twice=True) or ()
        for combination in in_turn(self.offered, committed, self.standing, self.study.propose_choices):
            if self.deadlines.aim - self.deadlines.clock() < self._seconds + reserve:
                self.is_cut_short = True
                return
            began = self.deadlines.clock()
            self._try(combination)
            self._seconds = max(self._seconds, self.deadlines.clock() - began)

    def _try(self, combination: Combination) -> None:
        self.progress.choosing(self.named(combination))
        try:
            problem = self._measure(combination)
        except WorkloadError as error:
            problem = str(error).splitlines()[0]
        if problem and not self.is_cut_short:
            self.standing.exclude(combination, problem)
            self.study.refuse(combination)

    def _measure(self, combination: Combination) -> str | None:
        """Returns what rules it out."""
        if isinstance(workload := self.enter(combination), Failure):
            return f"It fails: {_cause(workload)}"
        if problem := self._other_data(combination, workload):
            return problem
        evidence = first_trial(self.runner, self.evidence_for(workload), self.study, self.deadlines, self.progress)
        if not evidence.trials:
            self.is_cut_short |= self.deadlines.clock() >= self.deadlines.limit
            failures = [_cause(record.failure) for record in evidence.records if record.failure]
            return f"It fails: {failures[0] if failures else 'no trial ran'}"
        evidence = self._with_todays_lessons(evidence)
        best = max((found for _, found in evidence.trials), key=evidence.score)
        self.evidence[combination] = evidence
        self._rates[combination] = best.samples_per_sec
        self.standing.add(combination, evidence.score(best))
        return None

    def _with_todays_lessons(self, evidence: Evidence) -> Evidence:
        """Today's choices have had a whole search. What that changed besides the workers, a rival gets too."""
        assert self.today.settings
        before, after = knob_values(self.today.evidence.baseline), knob_values(self.today.settings)
        lessons = {knob: value for knob, value in after.items() if value != before[knob] and knob not in _PREDICTED}
        best, _ = max(evidence.trials, key=lambda trial: evidence.score(trial[1]))
        request = trial_request(ranking := Decision(evidence).ranking, changed(best, **lessons), "as today's")
        if evidence.asked(request) or not ranking.constraints.allows(request.settings):
            return evidence
        record = run_told(self.runner, request, evidence, self.study, self.deadlines, self.progress)
        return evidence.plus(record) if record else evidence

    def enter(self, combination: Combination) -> Workload | Failure:
        self.study.combination = combination
        found = self.runner.choose(combination, self.deadlines.limit)
        self.is_cut_short |= isinstance(found, Failure) and found.kind == "budget"
        return found

    def _read(self, *, twice: bool = False) -> Specimens | None:
        self.progress.running(request := Request("specimens", self.today.evidence.baseline, twice=twice))
        record = self.runner.run(request, self.deadlines.limit)
        self.is_cut_short |= bool(record.failure and record.failure.kind == "budget")
        self.progress.recorded(dataclasses.replace(record, specimens=None))
        self._unread = record.failure.message if record.failure else ""
        return record.specimens

    def _other_data(self, combination: Combination, workload: Workload) -> str | None:
        changed = [self.offered[name] for name, _ in combination]
        if any(choice.changes_data for choice in changed):
            return None  # its other values have passed already, each beside today's data
        remedy = "If that is fine, give the choice a 'tolerance' or 'changes_data: true'"
        if problem := sameness.other_epoch(self.today.evidence.workload, workload):
            return f"{problem}. If that is fine, give the choice 'changes_data: true'"
        if not (self._specimens and (specimens := self._read())):
            return f"Its samples could not be compared with today's: {self._unread}"
        problem = sameness.difference(self._specimens, specimens, max(choice.tolerance for choice in changed))
        return problem and f"Its batches are not today's: {problem}. {remedy}"

    def close(self, runs: list[Measurement], plain_rate: float) -> Won | None:
        """Run today's choices again, so that their runs lie around the leader's. None if the leader is no faster.

        `runs` are of what training would use, and `plain_rate` is theirs without boosts, which today's have not had.
        """
        assert self.today.settings
        baseline, tuned = self.today.evidence.baseline, self.today.settings
        sides = {tuned: self.today.runs(tuned)}
        if not self.today.ranking.constraints.baseline_fault:
            sides[baseline] = self.today.runs(baseline)
        self.progress.choosing(self.named(()))
        if isinstance(self.enter(()), Workload):
            for settings in (*sides, tuned):
                request = Request("trial", settings, CLOSING, _CLOSING_SECONDS)
                record = run_told(self.runner, request, self.today.evidence, self.study, self.deadlines, self.progress)
                if record and record.measurement:
                    sides[settings] = [*sides[settings], record.measurement]
        over_tuned = self._gain(runs, sides[tuned])
        if over_tuned.interval[0] * plain_rate / _mean(runs) <= 1:
            return None
        before = sides.get(baseline, [])
        return Won(self._gain(runs, before) if before else None, before)

    def _gain(self, ours: list[Measurement], theirs: list[Measurement]) -> Gain:
        def error(runs: list[Measurement]) -> float:
            logs = [math.log(each.samples_per_sec) for each in runs]
            spread = max(statistics.stdev(logs) if len(logs) > 1 else 0, *map(self.today.evidence.noise, runs))
            return spread / math.sqrt(len(runs))

        ratio, half = _mean(ours) / _mean(theirs), math.exp(2 * math.hypot(error(ours), error(theirs), _BETWEEN_HOSTS))
        return Gain(ratio, (ratio / half, ratio * half))


def _cause(failure: Failure) -> str:
    """A script that exits has usually said why in its last line."""
    last = failure.details.strip().rpartition("\n")[2] if failure.kind in ("crash", "ended") else ""
    return f"{failure.message}, after it printed: {last[:200]}" if last else failure.message


def _mean(runs: list[Measurement]) -> float:
    return statistics.geometric_mean(each.samples_per_sec for each in runs)
