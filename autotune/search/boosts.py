"""Once the best plain settings are known: try boosts on them, and keep those only for a confirmed gain."""

import dataclasses
import functools
import math
import statistics

from autotune.config.settings import Settings
from autotune.measure.evidence import BOOST_CONFIRM, BOOSTED, Evidence
from autotune.measure.records import DataCheck, Measurement, Record, Request
from autotune.search.boost_plan import Allowed, BoostPlan
from autotune.search.confirmation import Confirmation
from autotune.search.cost_model import EQUAL
from autotune.search.decision import Decision, Gain
from autotune.search.plan import trial_request
from autotune.search.ranking import Ranking

# So that boosts add at most half to a search's time.
_MOST_TRIALS = 4
_MOST_PAIRS = 3
_CHANCE = 3  # standard errors by which a much leaner trial may lag, and still be confirmed


@dataclasses.dataclass(frozen=True)
class Boosting(Decision):
    """A decision that goes on to the boosts. `evidence` stays that of the plain settings, which the model rests on."""

    allowed: Allowed = dataclasses.field(default_factory=dict)
    records: tuple[Record, ...] = ()
    is_cut_short: bool = False

    @classmethod
    def after(cls, plain: Decision, allowed: Allowed) -> "Boosting":
        usable = {name: values for name, values in allowed.items() if name in plain.evidence.workload.boosts}
        return cls(plain.evidence, plain.profile, plain.hurried, plain.is_final, allowed=usable)

    @functools.cached_property
    def plain(self) -> Decision:
        return Decision(self.evidence, self.profile, self.hurried, self.is_final, self.overruled)

    @functools.cached_property
    def all_evidence(self) -> Evidence:
        return functools.reduce(Evidence.plus, self.records, self.evidence)

    @functools.cached_property
    def _ranking(self) -> Ranking:
        return Ranking(self.all_evidence)

    @functools.cached_property
    def plan(self) -> BoostPlan:
        return BoostPlan(self.plain, self._ranking, self.allowed)

    def _spares_memory(self, settings: Settings) -> bool:
        return "fetch_threads" in dict(settings.boosts) and settings.num_workers <= self.plan.rival.num_workers / 2

    @functools.cached_property
    def _boost_duel(self) -> Confirmation | None:
        if not (leader := self.plan.leader):
            return None
        evidence, found = self.evidence, self.plan.rival_run
        ratio, noise = leader.score / evidence.score(found), math.hypot(leader.error, evidence.noise(found))
        if ratio < (1 - EQUAL - _CHANCE * noise if self._spares_memory(leader.settings) else 1 + EQUAL):
            return None
        return Confirmation(
            self._ranking, leader.settings, self.plan.rival, BOOST_CONFIRM, self.is_cut_short, _MOST_PAIRS
        )

    def _checks(self, settings: Settings) -> list[Request]:
        return [*[Request("check", settings)] * (settings.num_workers > 0), Request("boosts", settings)]

    def next_boost(self) -> Request | None:
        evidence = self.all_evidence
        if self.is_final or not evidence.reading:
            return None
        is_open = all(record.request.purpose == BOOSTED for record in self.records) and len(self.records) < _MOST_TRIALS
        if is_open and (settings := self.plan.untried()):
            return trial_request(self.ranking, settings, BOOSTED)
        if not (duel := self._boost_duel):
            return None
        return next((each for each in self._checks(duel.challenger) if not evidence.asked(each)), None) or duel.next()

    @functools.cached_property
    def won(self) -> Confirmation | None:
        """The confirmation of the boosts that are kept."""
        duel = self._boost_duel if self.records and not self.overruled else None
        if not duel or not all(map(self.all_evidence.asked, self._checks(duel.challenger))):
            return None
        return duel if duel.faster or (self._spares_memory(duel.challenger) and duel.as_fast) else None

    @functools.cached_property
    def settings(self) -> Settings | None:
        return self.won.challenger if self.won else self.plain.settings

    @functools.cached_property
    def verdict(self) -> str:
        if not self.won or self.plain.verdict in ("repaired", "faster"):
            return self.plain.verdict
        return "faster" if self.gain and self.won.faster and self.gain.interval[0] > 1 else "leaner"

    def runs(self, settings: Settings) -> list[Measurement]:
        if not settings.boosts:
            return self.plain.runs(settings)
        confirmed = self.won.runs(settings) if self.won else []
        return confirmed or [found for each, found in self.all_evidence.trials if each == settings]

    @property
    def gain(self) -> Gain | None:
        """The two confirmations' gains multiplied, as the machine may have drifted between them."""
        before = self.plain.gain
        if not (self.won and self.won.ratio and self.won.interval) or self.plain.verdict == "repaired":
            return before
        gains = [*filter(None, [before]), Gain(self.won.ratio, self.won.interval)]
        ratio = math.prod(each.ratio for each in gains)
        spread = math.exp(math.hypot(*(math.log(each.interval[1] / each.ratio) for each in gains)))
        return Gain(ratio, (ratio / spread, ratio * spread))

    @property
    def plain_rate(self) -> float | None:
        """Samples/s of the plain settings beside the boosted ones, if those won."""
        if not (self.won and self.won.ratio):
            return None
        rates = [run.samples_per_sec for run in self.runs(self.won.challenger)]
        return statistics.geometric_mean(rates) / self.won.ratio

    @property
    def check(self) -> DataCheck | None:
        if not self.won:
            return self.plain.check
        answers = (record for each in self._checks(self.won.challenger) for record in self.all_evidence.answers(each))
        checks = [record.check for record in answers if record.check]
        checked, unchecked = (tuple(p for each in checks for p in getattr(each, n)) for n in ("checked", "unchecked"))
        return dataclasses.replace(checks[0], checked=checked, unchecked=unchecked)

    @property
    def keeps_committed(self) -> bool:
        return self.plain.keeps_committed

    @functools.cached_property
    def ranking_as_trained(self) -> Ranking:
        """Its model knows only the boosted trials, so that a diagnosis speaks of their costs."""
        if not self.won:
            return self.ranking
        kept = [r for r in self.all_evidence.records if r.request.kind != "trial" or r.settings == self.settings]
        return Ranking(dataclasses.replace(self.evidence, records=tuple(kept)))
