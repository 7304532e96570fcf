"""The phase that searches the user's choices. Each combination needs a new host, so all its trials run together."""

import dataclasses
import statistics
from collections.abc import Callable, Iterator, Mapping

from autotune.config.choices import Choice, Combination, as_combination, describe_choices
from autotune.config.errors import WorkloadError
from autotune.config.settings import Settings, changed_knobs, with_knobs
from autotune.hosts.runner import HostRunner
from autotune.measure.evidence import Evidence
from autotune.measure.records import Failure, Record, Request, Workload, mean_rate
from autotune.safety.comparison import describe_difference
from autotune.search.comparison import Estimate, compare, noisy_rates
from autotune.search.confirmation import CONFIRM_SECONDS
from autotune.search.decision import Decision, Recommendation
from autotune.search.plan import trial_request
from autotune.search.ranking import Ranking
from autotune.search.session import Session

_MAX_MISSES = 2  # sampled combinations in a row that gained nothing
_BETTER = 1.05  # a combination must gain this much to lead, as its trials lie a host's start apart from the leader's
_CLOSE = 0.8  # of the best score. A second that is this close may have lost to the machine's drift
_BETWEEN_HOSTS = 0.04  # how far the rates of two starts of one workload differed on the benchmark
_PREDICTED_KNOBS = ("num_workers", "prefetch_factor")  # they are predicted anew for each combination

# Takes a test of what may run, and returns the sampler's next combination.
ProposeChoices = Callable[[Callable[[Combination], bool]], Combination | None]


@dataclasses.dataclass
class ChoiceRanking:
    """The scores of the combinations so far. It starts with the baseline's, whose combination is `()`."""

    scores: dict[Combination, float]
    leader: Combination = ()
    excluded: dict[Combination, str] = dataclasses.field(default_factory=dict)  # with the reason
    ruled_out: set[tuple[str, int]] = dataclasses.field(default_factory=set)  # single values

    def add(self, combination: Combination, score: float) -> None:
        """Note a combination's score. It takes the lead only if it is clearly better."""
        self.scores[combination] = score
        if score > _BETTER * self.scores[self.leader]:
            self.leader = combination

    def exclude(self, combination: Combination, reason: str) -> None:
        """Exclude a combination. If just one of its values has never run well, rule that value out too."""
        self.excluded[combination] = f"{reason.rstrip('.')}."
        if len(untested := set(combination).difference(*self.scores)) == 1:
            self.ruled_out |= untested

    def may_run(self, combination: Combination) -> bool:
        """Whether this combination is untried, and has no value that is ruled out."""
        is_new = combination not in self.scores and combination not in self.excluded
        return is_new and not self.ruled_out.intersection(combination)

    def leader_with(self, name: str, index: int) -> Combination:
        """Return the leading combination with another value for one choice."""
        return as_combination(dict(self.leader) | {name: index})


def combinations_to_try(
    offered: Mapping[str, Choice], committed: Combination, ranking: ChoiceRanking, propose: ProposeChoices
) -> Iterator[Combination]:
    """Yield each value beside the best so far, then close seconds again, then the sampler's proposals.

    The caller enters each result in `ranking` before it takes the next.
    """
    runners_up = dict[str, int]()
    # The choices that must leave the data alone come first, while the leader still has the baseline's samples.
    for name, choice in sorted(offered.items(), key=lambda pair: pair[1].changes_data):
        tried = {0: ranking.leader}
        for index in sorted(range(1, len(choice.values)), key=lambda index: (name, index) not in committed):
            tried[index] = ranking.leader_with(name, index)
            yield tried[index]
        beaten = {index: ranking.scores.get(each, 0.0) for index, each in tried.items() if each != ranking.leader}
        if max(beaten.values(), default=0.0) > _CLOSE * ranking.scores[ranking.leader]:
            runners_up[name] = max(beaten, key=beaten.__getitem__)
    misses = 0
    for name, index in runners_up.items():
        if ranking.may_run(combination := ranking.leader_with(name, index)):
            yield combination
            misses = _MAX_MISSES - 1  # the sampler then has one try
    while misses < _MAX_MISSES and (proposed := propose(ranking.may_run)):
        yield proposed
        misses = 0 if ranking.leader == proposed else misses + 1


@dataclasses.dataclass(frozen=True)
class ChoiceSummary:
    """What became of the user's choices. Combinations and values are named in words."""

    baseline: Decision  # the search over the knobs with the baseline's choices
    rates: dict[str, float | None]  # each combination's first samples/s. None if it never had one
    excluded: dict[str, str]  # with the reason
    untried: list[str]  # the values that no combination had
    is_cut_short: bool


class ChoiceSearch:
    """Ranks combinations against `baseline`, the finished search over the knobs with the baseline's choices.

    `new_evidence` starts the evidence for a combination's workload.
    """

    def __init__(
        self,
        session: Session,
        runner: HostRunner,
        offered: Mapping[str, Choice],
        baseline: Decision,
        new_evidence: Callable[[Workload], Evidence],
    ) -> None:
        self._session, self._runner, self._offered = session, runner, offered
        self._baseline, self._new_evidence = baseline, new_evidence
        runs = baseline.recommendation.runs
        self.ranking = ChoiceRanking({(): statistics.geometric_mean(map(baseline.evidence.score, runs))})
        self.evidence: dict[Combination, Evidence] = {}
        self._rates: dict[Combination, float] = {(): mean_rate(runs)}
        self._baseline_batches: Record | None = None
        self._is_cut_short = False

    def _describe(self, combination: Combination) -> str:
        return describe_choices(self._offered, combination)

    def summary(self) -> ChoiceSummary:
        """List the combinations that were measured or excluded, and the values that were not tried."""
        tried = dict.fromkeys((*self._rates, *self.ranking.excluded))
        values = ((name, index) for name, choice in self._offered.items() for index in range(1, len(choice.values)))
        return ChoiceSummary(
            self._baseline,
            {self._describe(each): self._rates.get(each) for each in tried},
            {self._describe(each): reason for each, reason in self.ranking.excluded.items()},
            [self._describe((value,)) for value in values if not any(value in each for each in tried)],
            self._is_cut_short,
        )

    def explore(self, committed: Combination, reserve: float) -> None:
        """Find the leading combination. `reserve` are the seconds that searching and confirming it will take."""
        session, longest = self._session, 0.0
        if not all(choice.changes_data for choice in self._offered.values()):
            self._baseline_batches = self._read_batches(twice=True)
        for combination in combinations_to_try(self._offered, committed, self.ranking, session.study.propose_choices):
            began = session.clock()
            if session.aim - began < longest + reserve:
                self._is_cut_short = True
                return
            try:
                problem = self._measure(combination)
            except WorkloadError as error:
                problem = str(error).splitlines()[0]
            self._is_cut_short |= session.clock() >= session.limit
            if problem and not self._is_cut_short:
                self.ranking.exclude(combination, problem)
                session.study.refuse(combination)
            longest = max(longest, session.clock() - began)

    def enter(self, combination: Combination) -> Workload | Failure:
        """Make later requests run with this combination."""
        self._session.progress.choosing(self._describe(combination))
        self._session.study.combination = combination
        return self._runner.choose(combination, self._session.limit)

    def _measure(self, combination: Combination) -> str | None:
        """Check a combination's data and give it a score. Returns what rules it out, if anything does."""
        if isinstance(workload := self.enter(combination), Failure):
            return f"It fails: {_cause(workload)}"
        if problem := self._data_difference(combination, workload):
            return problem
        evidence = self._session.try_prediction(self._new_evidence(workload))
        if not evidence.trials:
            return f"It fails: {_cause(evidence.failures[0][1]) if evidence.failures else 'no trial ran'}"
        self.evidence[combination] = evidence = self._try_baselines_knobs(evidence)
        best = max((measurement for _, measurement in evidence.trials), key=evidence.score)
        self._rates[combination] = best.samples_per_sec
        self.ranking.add(combination, evidence.score(best))
        return None

    def _try_baselines_knobs(self, evidence: Evidence) -> Evidence:
        """Give a combination a trial with the other knobs that the baseline's whole search found better."""
        found = changed_knobs(self._baseline.evidence.baseline, self._baseline.recommendation.settings)
        knobs = {knob: value for knob, value in found.items() if knob not in _PREDICTED_KNOBS}
        best, _ = max(evidence.trials, key=lambda trial: evidence.score(trial[1]))
        ranking = Ranking(evidence)
        request = trial_request(ranking, with_knobs(best, **knobs), "as for the baseline")
        if evidence.times_asked(request) or not ranking.policy.allows(request.settings):
            return evidence
        return self._session.run(request, evidence) or evidence

    def _read_batches(self, *, twice: bool = False) -> Record | None:
        """Have the host read the first batches, to compare choices by. Returns None if no time is left."""
        evidence = self._baseline.evidence
        later = self._session.run(Request("batches", evidence.baseline, twice=twice), evidence)
        return later.records[-1] if later else None

    def _data_difference(self, combination: Combination, workload: Workload) -> str | None:
        """Say how the data differs from the baseline's, beyond what the changed choices allow."""
        changed, before = [self._offered[name] for name, _ in combination], self._baseline.evidence.workload
        if any(choice.changes_data for choice in changed):
            return None  # its other values have passed already, each beside the baseline's data
        accept = "If that is fine, give the choice 'changes_data: true'"
        if before.epoch_samples != workload.epoch_samples:
            return f"An epoch has {workload.epoch_samples} samples, and had {before.epoch_samples}. {accept}"
        if before.baseline.batch_size != workload.baseline.batch_size:
            return f"The batch size is {workload.baseline.batch_size}, and was {before.baseline.batch_size}. {accept}"
        ours = self._baseline_batches
        theirs = self._read_batches() if ours and ours.sample_batches else ours
        if not (ours and ours.sample_batches and theirs and theirs.sample_batches):
            why = theirs.failure.message if theirs and theirs.failure else "the budget ran out"
            return f"Its samples could not be compared with the baseline's: {why}"
        tolerance = max(choice.tolerance for choice in changed)
        if problem := describe_difference(ours.sample_batches, theirs.sample_batches, tolerance):
            return f"Its batches are not the baseline's: {problem}. {accept} or a 'tolerance'"
        return None

    def confirm(self, leader: Recommendation) -> Recommendation | None:
        """Run the baseline's choices again, so that their runs lie before and after the leader's.

        Returns the leader with its gain over the baseline, or None if it is no faster than the baseline's choices
        with their own best settings.
        """
        evidence, before = self._baseline.evidence, self._baseline.recommendation
        runs = {before.settings: list(before.runs)}
        if before.baseline_runs:
            runs[evidence.baseline] = list(before.baseline_runs)
        if isinstance(self.enter(()), Workload):
            for settings in (*runs, before.settings):
                later = self._session.run(Request("trial", settings, "confirm choices", CONFIRM_SECONDS), evidence)
                if later and (measurement := later.records[-1].measurement):
                    runs[settings].append(measurement)

        def gain_over(settings: Settings) -> Estimate:
            return compare(noisy_rates(evidence, leader.runs), noisy_rates(evidence, runs[settings]), _BETWEEN_HOSTS)

        # The baseline's choices have had no boosts, so the leader must win without its own.
        without_boosts = leader.plain_rate / mean_rate(leader.runs) if leader.plain_rate else 1.0
        if gain_over(before.settings).low * without_boosts <= 1:
            return None
        if not before.baseline_runs:
            return dataclasses.replace(leader, verdict="repaired", baseline_runs=[], gain=None)
        gain = gain_over(evidence.baseline)
        return dataclasses.replace(leader, verdict="faster", baseline_runs=runs[evidence.baseline], gain=gain)


def _cause(failure: Failure) -> str:
    """Return a failure's message. A script that exited has usually said why in its last line, so that is added."""
    last = failure.details.strip().rpartition("\n")[2] if failure.kind in ("crash", "ended") else ""
    return f"{failure.message}, after it printed: {last[:200]}" if last else failure.message
