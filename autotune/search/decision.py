"""The search over the knobs as a pure function: from the records to the next request, and at last to the verdict."""

import dataclasses
import functools

from autotune.config.settings import Settings
from autotune.measure.evidence import CONFIRM, REMATCH, Evidence
from autotune.measure.records import DataCheck, Measurement, Request
from autotune.search.comparison import Estimate
from autotune.search.confirmation import Confirmation
from autotune.search.cost_model import CostModel
from autotune.search.plan import Propose, TrialPlan, trial_request
from autotune.search.ranking import Ranking

_NEW_STALL = 0.1  # seconds by which confirmation must lengthen the known stall to reopen the search
_BEATEN = 1.15  # a trial whose step is this much faster than the probe's shows that the probe was disturbed
_REPROBE, _MAX_REPROBES = "beaten ceiling", 2


@dataclasses.dataclass(frozen=True)
class Recommendation:
    """The best settings so far, and the runs that show it. Each phase of a search starts from the last one's."""

    settings: Settings
    plain: Settings  # the best settings without boosts
    verdict: str  # faster | leaner | unchanged | repaired
    runs: list[Measurement]
    baseline_runs: list[Measurement]  # none if the baseline is at fault
    gain: Estimate | None = None  # over the baseline
    check: DataCheck | None = None  # of the data under `settings`
    plain_rate: float | None = None  # the samples/s of `plain`, if `settings` has boosts

    @property
    def is_checked(self) -> bool:
        """Whether the data is known to be right under `settings`. Without workers there is nothing to check."""
        return not self.settings.num_workers or bool(self.check and not self.check.problem)


def _choosing_evidence(evidence: Evidence) -> Evidence:
    """Return the records that choose the finalist. Confirmation counts only if it met a failure or a new stall."""
    records = list(evidence.records)
    while records and records[-1].request.purpose in (CONFIRM, REMATCH):
        if records.pop().failure:
            return evidence
    before = dataclasses.replace(evidence, records=tuple(records))
    if len(records) == len(evidence.records) or not before.probes:
        return evidence
    size = before.records[-1].settings.batch_size
    return evidence if CostModel(evidence).stall(size) > 2 * CostModel(before).stall(size) + _NEW_STALL else before


@dataclasses.dataclass(frozen=True)
class Decision:
    """What follows from the evidence about one group of loaders, without boosts."""

    evidence: Evidence
    profile: Settings | None = None  # those of a fresh profile that is already committed
    is_hurried: bool = False  # no more settings are tried: the time that is left goes to checks and confirmation
    is_final: bool = False  # the budget has ended the search

    @functools.cached_property
    def ranking(self) -> Ranking:
        return Ranking(self.evidence)

    @functools.cached_property
    def _choosing_ranking(self) -> Ranking:
        evidence = _choosing_evidence(self.evidence)
        return self.ranking if evidence is self.evidence else Ranking(evidence)

    @property
    def is_confirming(self) -> bool:
        return any(record.request.purpose in (CONFIRM, REMATCH) for record in self.evidence.records[-1:])

    def out_of_time(self) -> "Decision":
        """Return the decision that the records so far allow, if no more can come."""
        return dataclasses.replace(self, is_final=True)

    def next(self, sample: Propose = lambda around, may_run: None) -> Request | None:
        """Return the next request, or None once the search is over. `sample` asks Optuna's sampler for settings."""
        baseline, allows = self.evidence.baseline, self.ranking.policy.allows
        if request := self._probe_again():
            return request
        if not (self.is_hurried and self.ranking.eligible):
            if request := TrialPlan(self._choosing_ranking, sample).next():
                return request
        elif allows(baseline) and not self.evidence.runs(baseline):
            request = trial_request(self.ranking, baseline, "baseline")
            if self.evidence.times_asked(request) < 2:
                return request
        for settings in (self._choosing_ranking.finalist(lambda _: True), baseline, self.committed):
            if settings and self._needs_check(settings) and allows(settings):
                return Request("check", settings)
        if self.confirmation and (request := self.confirmation.next()):
            return request
        return self._rematch.next() if self._rematch else None

    def _probe_again(self) -> Request | None:
        """Return a new probe if a trial has just ended and the ceiling is beaten. All predictions rest on that."""
        evidence, probes = self.evidence, self.evidence.of_kind("probe")
        if not evidence.records or (last := evidence.records[-1].request).kind != "trial":
            return None
        size, count = last.settings.batch_size, sum(each.request.purpose == _REPROBE for each in probes)
        best = evidence.probe(size)
        if not best or count >= _MAX_REPROBES or evidence.ceiling(size) < _BEATEN * best.samples_per_sec:
            return None
        return dataclasses.replace(next(each.request for each in probes if each.measurement is best), purpose=_REPROBE)

    def runs(self, settings: Settings) -> list[Measurement]:
        """Return the runs to report for these settings: confirmation's, or the search's own if there are none."""
        return (self.confirmation.counted_runs(settings) if self.confirmation else []) or self.evidence.runs(settings)

    def _needs_check(self, settings: Settings) -> bool:
        """Whether these settings have workers whose data has not been checked yet."""
        can_check = self.evidence.sample_costs is not None
        return can_check and settings.num_workers > 0 and not self.evidence.times_asked(Request("check", settings))

    @functools.cached_property
    def finalist(self) -> Settings | None:
        """The best allowed settings. Unchecked ones may not win, but the baseline may stay."""

        def may_win(settings: Settings) -> bool:
            is_checked = settings == self.evidence.baseline or not self._needs_check(settings)
            return is_checked and self.ranking.policy.allows(settings)

        return self._choosing_ranking.finalist(may_win)

    @functools.cached_property
    def confirmation(self) -> Confirmation | None:
        """The finalist against the baseline."""
        if (finalist := self.finalist) is None:
            return None
        reference: Settings | None = self.evidence.baseline
        if self.ranking.policy.baseline_fault:  # added persistence must still show a gain
            other = self._choosing_ranking.best(
                lambda each: not each.persistent_workers and not self._needs_check(each)
            )
            reference = other.settings if other and finalist.persistent_workers else None
        return Confirmation(
            self.ranking, finalist, None if reference == finalist else reference, CONFIRM, self.is_final
        )

    @functools.cached_property
    def verdict(self) -> str:
        """`repaired`, `faster`, `leaner` or `unchanged`."""
        confirmation = self.confirmation
        if self.ranking.policy.baseline_fault:
            return "repaired"
        if confirmation and confirmation.is_faster:
            return "faster"
        return "leaner" if confirmation and confirmation.is_leaner and confirmation.is_as_fast else "unchanged"

    @functools.cached_property
    def settings(self) -> Settings | None:
        """The settings to recommend. None if nothing that is allowed has run."""
        confirmation = self.confirmation
        if self.verdict == "unchanged":
            return self.evidence.baseline if self.evidence.runs(self.evidence.baseline) else None
        if self.verdict == "repaired" and confirmation and confirmation.reference and not confirmation.is_faster:
            return confirmation.reference
        return self.finalist

    @property
    def gain(self) -> Estimate | None:
        """The gain of `settings` over the baseline, if they were confirmed against it."""
        return self.confirmation.gain if self.confirmation and self.verdict in ("faster", "leaner") else None

    @functools.cached_property
    def recommendation(self) -> Recommendation:
        """The result of this phase. It needs `settings`."""
        assert self.settings
        return self._recommend(self.settings, self.verdict, self.gain)

    def keeping_baseline(self) -> Recommendation:
        """Recommend the baseline, whatever was found."""
        return self._recommend(self.evidence.baseline, "unchanged", None)

    def _recommend(self, settings: Settings, verdict: str, gain: Estimate | None) -> Recommendation:
        checks = (record.check for record in self.evidence.answers(Request("check", settings)) if record.check)
        baseline_runs = [] if verdict == "repaired" else self.runs(self.evidence.baseline)
        return Recommendation(settings, settings, verdict, self.runs(settings), baseline_runs, gain, next(checks, None))

    @functools.cached_property
    def committed(self) -> Settings | None:
        """The committed profile's settings, if the config still offers them and they are still safe."""
        settings = self.profile
        is_offered = settings and (self.evidence.space.contains(settings) or settings == self.evidence.baseline)
        return settings if settings and is_offered and self.ranking.policy.allows(settings) else None

    @functools.cached_property
    def _rematch(self) -> Confirmation | None:
        """The recommended settings against the committed ones."""
        if not self.committed or not self.settings or self.committed == self.settings:
            return None
        if self.committed == self.evidence.baseline:
            return self.confirmation
        return Confirmation(self.ranking, self.settings, self.committed, REMATCH, self.is_final)

    @property
    def keeps_committed(self) -> bool:
        """Whether there is a committed profile that nothing has beaten."""
        return self.committed is not None and not (self._rematch and self._rematch.is_faster)
