"""From the records to the next request, and at last to the verdict."""

import dataclasses
import functools

from autotune.search.choice import Judge
from autotune.search.confirm import Duel
from autotune.search.evidence import CONFIRM, REMATCH, Evidence
from autotune.search.plan import Explore, propose, trial_request
from autotune.settings import Settings
from autotune.trial.messages import Request


def _settled(evidence: Evidence) -> Evidence:
    """The records that choose the finalist. Confirmation counts only if it met a failure or a new stall."""
    records = list(evidence.records)
    while records and records[-1].request.purpose in (CONFIRM, REMATCH):
        if records.pop().failure:
            return evidence
    before = dataclasses.replace(evidence, records=tuple(records))
    if len(records) == len(evidence.records) or not before.probes:
        return evidence
    size, known = before.records[-1].settings.batch_size, Judge(before)
    return evidence if Judge(evidence).model.stall(size) > 2 * known.model.stall(size) + 0.1 else before


class Decision:
    """`committed` is the settings of a fresh profile that is already there."""

    def __init__(self, evidence: Evidence, committed: Settings | None = None) -> None:
        self.evidence, self._committed = evidence, committed
        self.judge, self._chooser = Judge(evidence), Judge(_settled(evidence))

    def next(self, explore: Explore = lambda promising: None, *, hurry: bool = False) -> Request | None:
        """In a `hurry`, no more settings are tried: what is left goes to checks and confirmation."""
        request = None if hurry and self.judge.eligible else propose(self._chooser, explore)
        if request:
            return request
        for settings in (self._chooser.finalist(lambda _: True), self.evidence.baseline, self.committed):
            if settings and self._unchecked(settings) and self.judge.rules.allows(settings):
                return Request("check", settings)
        if self.duel and (request := self.duel.next()):
            return request
        return self.rematch.next() if self.rematch else None

    def last_resort(self) -> Request | None:
        """What must still run when the budget is spent, for there to be any result."""
        baseline = self.evidence.baseline
        if any(settings == baseline for settings, _ in self.evidence.trials) and self.settings:
            return None
        request = trial_request(self.judge, baseline, "baseline")
        if self.judge.rules.allows(baseline) and self.evidence.asked(request) < 2:
            return request
        return None if self.settings else self.next(hurry=True)

    def _unchecked(self, settings: Settings) -> bool:
        can_check = self.evidence.reading is not None
        return can_check and settings.num_workers > 0 and not self.evidence.asked(Request("check", settings))

    @functools.cached_property
    def finalist(self) -> Settings | None:
        """Unchecked settings may not win, but the baseline may stay."""
        return self._chooser.finalist(
            lambda each: self.judge.rules.allows(each) and (each == self.evidence.baseline or not self._unchecked(each))
        )

    @functools.cached_property
    def duel(self) -> Duel | None:
        finalist, baseline = self.finalist, self.evidence.baseline
        if finalist is None:
            return None
        rival: Settings | None = baseline
        if self.judge.rules.baseline_fault:
            # Persistence has to earn its place here too.
            fresh = self._chooser.best(lambda each: not each.persistent_workers and not self._unchecked(each))
            rival = fresh.settings if fresh and finalist.persistent_workers else None
        return Duel(self.judge, finalist, None if rival == finalist else rival, CONFIRM)

    @functools.cached_property
    def verdict(self) -> str:
        duel = self.duel
        if self.judge.rules.baseline_fault:
            return "repaired"
        if duel and duel.faster:
            return "faster"
        return "leaner" if duel and duel.leaner and duel.as_fast else "unchanged"

    @functools.cached_property
    def settings(self) -> Settings | None:
        """What the search recommends. None if nothing ran."""
        if self.verdict == "unchanged":
            baseline = self.evidence.baseline
            return baseline if any(settings == baseline for settings, _ in self.evidence.trials) else None
        if self.verdict == "repaired" and self.duel and self.duel.rival and not self.duel.faster:
            return self.duel.rival
        return self.finalist

    @functools.cached_property
    def committed(self) -> Settings | None:
        """The committed settings, if they are still valid here."""
        kept = self._committed
        usable = kept and (self.evidence.space.holds(kept) or kept == self.evidence.baseline)
        return kept if kept and usable and self.judge.rules.allows(kept) else None

    @functools.cached_property
    def rematch(self) -> Duel | None:
        if not self.committed or not self.settings or self.committed == self.settings:
            return None
        if self.committed == self.evidence.baseline:
            return self.duel
        return Duel(self.judge, self.settings, self.committed, REMATCH)

    @property
    def keeps_committed(self) -> bool:
        return self.committed is not None and not (self.rematch and self.rematch.faster)
