"""Which combination of the user's choices runs next. Nothing here has a clock or a process."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Iterator, Mapping

from autotune.config.choices import Choice, Combination, as_combination, describe_choices
from autotune.config.errors import WorkloadError
from autotune.config.settings import knob_values, with_knobs
from autotune.measure.evidence import Evidence
from autotune.measure.records import Failure, Measurement, Request, SampleBatches, Workload
from autotune.safety.comparison import difference, other_epoch
from autotune.search.decision import Decision, Gain
from autotune.search.loop import Deadlines, first_trial, run_told
from autotune.search.plan import trial_request
from autotune.search.runner import ChoosingRunner, Progress
from autotune.search.study import Study

_MOST_MISSES = 2  # sampled combinations in a row that gained nothing
_BETTER = 1.05  # a combination must gain this much, as its trials lie a set-up apart from its rival's
_CLOSE = 0.8  # of the best score. A second that close may have lost to the machine's drift

ProposeChoices = Callable[[Callable[[Combination], bool]], Combination | None]


@dataclasses.dataclass
class ChoiceRanking:
    """What is known so far. It starts with the score of today's choices."""

    scores: dict[Combination, float]
    leader: Combination = ()
    excluded: dict[Combination, str] = dataclasses.field(default_factory=dict)  # with the reason
    ruled_out: set[tuple[str, int]] = dataclasses.field(default_factory=set)

    def add(self, combination: Combination, score: float) -> None:
        self.scores[combination] = score
        if score > _BETTER * self.scores[self.leader]:
            self.leader = combination

    def exclude(self, combination: Combination, reason: str) -> None:
        self.excluded[combination] = f"{reason.rstrip('.')}."
        # Blame a value only if it is the one that no combination that ran has had.
        if len(fresh := set(combination).difference(*self.scores)) == 1:
            self.ruled_out |= fresh

    def may_run(self, combination: Combination) -> bool:
        is_new = combination not in self.scores and combination not in self.excluded
        return is_new and not self.ruled_out.intersection(combination)

    def leader_with(self, name: str, number: int) -> Combination:
        return as_combination(dict(self.leader) | {name: number})


def in_turn(
    offered: Mapping[str, Choice], committed: Combination, standing: ChoiceRanking, propose: ProposeChoices
) -> Iterator[Combination]:
    """Each value beside the best so far, close seconds again, then the sampler's. Enter each result in `standing`."""
    seconds = dict[str, int]()
    # Those that must leave the data alone come first, while there are today's samples to compare with.
    for name, choice in sorted(offered.items(), key=lambda pair: pair[1].changes_data):
        rivals = {0: standing.leader}
        for number in sorted(range(1, len(choice.values)), key=lambda number: (name, number) not in committed):
            rivals[number] = standing.leader_with(name, number)
            yield rivals[number]
        beaten = {number: standing.scores.get(each, 0.0) for number, each in rivals.items() if each != standing.leader}
        if max(beaten.values(), default=0.0) > _CLOSE * standing.scores[standing.leader]:
            seconds[name] = max(beaten, key=beaten.__getitem__)
    misses = 0
    for name, number in seconds.items():
        if standing.may_run(combination := standing.leader_with(name, number)):
            yield combination
            misses = _MOST_MISSES - 1  # the sampler then has one try
    while misses < _MOST_MISSES and (proposed := propose(standing.may_run)):
        yield proposed
        misses = 0 if standing.leader == proposed else misses + 1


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
class ChoiceSearch:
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
        self.standing = ChoiceRanking({(): statistics.geometric_mean(map(evidence.score, runs))})
        self.is_cut_short = False
        self.evidence: dict[Combination, Evidence] = {}
        self._rates: dict[Combination, float] = {(): _mean(runs)}
        self._specimens: SampleBatches = ()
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
        return describe_choices(self.offered, combination)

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
        request = trial_request(ranking := Decision(evidence).ranking, with_knobs(best, **lessons), "as today's")
        if evidence.asked(request) or not ranking.constraints.allows(request.settings):
            return evidence
        record = run_told(self.runner, request, evidence, self.study, self.deadlines, self.progress)
        return evidence.plus(record) if record else evidence

    def enter(self, combination: Combination) -> Workload | Failure:
        self.study.combination = combination
        found = self.runner.choose(combination, self.deadlines.limit)
        self.is_cut_short |= isinstance(found, Failure) and found.kind == "budget"
        return found

    def _read(self, *, twice: bool = False) -> SampleBatches | None:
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
        if problem := other_epoch(self.today.evidence.workload, workload):
            return f"{problem}. If that is fine, give the choice 'changes_data: true'"
        if not (self._specimens and (specimens := self._read())):
            return f"Its samples could not be compared with today's: {self._unread}"
        problem = difference(self._specimens, specimens, max(choice.tolerance for choice in changed))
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
