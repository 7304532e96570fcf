"""From the records to the next request, and at last to the verdict."""

import dataclasses
import functools
from typing import NamedTuple

from autotune.config.settings import Settings
from autotune.measure.evidence import CONFIRM, REMATCH, Evidence
from autotune.measure.records import DataCheck, Measurement, Request
from autotune.search.confirmation import Confirmation
from autotune.search.cost_model import CostModel
from autotune.search.plan import Propose, propose, trial_request
from autotune.search.ranking import Ranking

_NEW_STALL = 0.1  # seconds


class Gain(NamedTuple):
    ratio: float
    interval: tuple[float, float]  # its 95% limits


def _settled(evidence: Evidence) -> Evidence:
    """The records that choose the finalist. Confirmation counts only if it met a failure or a new stall."""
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
    evidence: Evidence
    profile: Settings | None = None  # of a fresh profile that is already there
    hurried: bool = False  # no more settings are tried: the time that is left goes to checks and confirmation
    is_final: bool = False  # the budget has ended it
    overruled: bool = False  # the rest of the epoch lost more than this stage gained

    @functools.cached_property
    def ranking(self) -> Ranking:
        return Ranking(self.evidence)

    @functools.cached_property
    def _chooser(self) -> Ranking:
        settled = _settled(self.evidence)
        return self.ranking if settled is self.evidence else Ranking(settled)

    @property
    def confirms(self) -> bool:
        return any(record.request.purpose in (CONFIRM, REMATCH) for record in self.evidence.records[-1:])

    def out_of_time(self) -> "Decision":
        return dataclasses.replace(self, is_final=True)

    def next(self, sample: Propose = lambda around, may_run: None) -> Request | None:
        """`sample` asks the study's sampler for settings."""
        baseline, allows = self.evidence.baseline, self.ranking.constraints.allows
        if not (self.hurried and self.ranking.eligible):
            if request := propose(self._chooser, sample):
                return request
        elif allows(baseline) and not self._has_run(baseline):
            request = trial_request(self.ranking, baseline, "baseline")
            if self.evidence.asked(request) < 2:
                return request
        for settings in (self._chooser.finalist(lambda _: True), baseline, self.committed):
            if settings and self._unchecked(settings) and allows(settings):
                return Request("check", settings)
        if self.duel and (request := self.duel.next()):
            return request
        return self.rematch.next() if self.rematch else None

    def runs(self, settings: Settings) -> list[Measurement]:
        """Confirmation's runs. Those that chose the settings only if the budget left no others."""
        confirmed = self.duel.runs(settings) if self.duel else []
        return confirmed or [found for each, found in self.evidence.trials if each == settings]

    @property
    def check(self) -> DataCheck | None:
        """What the check of the recommended settings found."""
        answers = self.evidence.answers(Request("check", self.settings)) if self.settings else []
        return next((record.check for record in answers if record.check), None)

    def _has_run(self, settings: Settings) -> bool:
        return any(each == settings for each, _ in self.evidence.trials)

    def _unchecked(self, settings: Settings) -> bool:
        can_check = self.evidence.reading is not None
        return can_check and settings.num_workers > 0 and not self.evidence.asked(Request("check", settings))

    @functools.cached_property
    def finalist(self) -> Settings | None:
        """Unchecked settings may not win, but the baseline may stay."""
        return self._chooser.finalist(
            lambda each: (
                self.ranking.constraints.allows(each) and (each == self.evidence.baseline or not self._unchecked(each))
            )
        )

    @functools.cached_property
    def duel(self) -> Confirmation | None:
        finalist, baseline = self.finalist, self.evidence.baseline
        if finalist is None:
            return None
        rival: Settings | None = baseline
        if self.ranking.constraints.baseline_fault:
            # Persistence has to earn its place here too.
            fresh = self._chooser.best(lambda each: not each.persistent_workers and not self._unchecked(each))
            rival = fresh.settings if fresh and finalist.persistent_workers else None
        return Confirmation(self.ranking, finalist, None if rival == finalist else rival, CONFIRM, self.is_final)

    @functools.cached_property
    def verdict(self) -> str:
        duel = None if self.overruled else self.duel
        if self.ranking.constraints.baseline_fault:
            return "repaired"
        if duel and duel.faster:
            return "faster"
        return "leaner" if duel and duel.leaner and duel.as_fast else "unchanged"

    @functools.cached_property
    def settings(self) -> Settings | None:
        """What the search recommends. None if nothing ran."""
        if self.verdict == "unchanged":
            return self.evidence.baseline if self._has_run(self.evidence.baseline) else None
        if self.verdict == "repaired" and self.duel and self.duel.rival and not self.duel.faster:
            return self.duel.rival
        return self.finalist

    @property
    def gain(self) -> Gain | None:
        """Of the recommended settings over the baseline."""
        duel = self.duel if self.verdict in ("faster", "leaner") else None
        return Gain(duel.ratio, duel.interval) if duel and duel.ratio and duel.interval else None

    @functools.cached_property
    def committed(self) -> Settings | None:
        """The committed settings, if they are still valid here."""
        kept = self.profile
        usable = kept and (self.evidence.space.holds(kept) or kept == self.evidence.baseline)
        return kept if kept and usable and self.ranking.constraints.allows(kept) else None

    @functools.cached_property
    def rematch(self) -> Confirmation | None:
        if not self.committed or not self.settings or self.committed == self.settings:
            return None
        if self.committed == self.evidence.baseline:
            return self.duel
        return Confirmation(self.ranking, self.settings, self.committed, REMATCH, self.is_final)

    @property
    def keeps_committed(self) -> bool:
        return self.committed is not None and not (self.rematch and self.rematch.faster)
