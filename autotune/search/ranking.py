"""Pick the finalist from noisy trials."""

import collections
import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from autotune.config.knobs import KNOBS
from autotune.config.settings import Settings
from autotune.measure.evidence import Candidate, Evidence
from autotune.safety.policy import SafetyPolicy
from autotune.search.cost_model import EQUAL, CostModel

# Batch size changes the optimisation, and persistence can hide changes to a dataset: they must earn more.
WORTHWHILE = 0.03
# Standard errors within which a rate may be the same as another: to tie with it, and to be worth confirming.
_TIE = 1.5
_CHANCE = 2.5
_WIDEST_TIE = 0.3
_BY_RANK = sorted(KNOBS.values(), key=lambda row: row.rank)


class Ranking:
    """The candidates in their order, with the model and the constraints that decide it."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence, self.model, self.constraints = evidence, CostModel(evidence), SafetyPolicy(evidence)

    def leanness(self, settings: Settings) -> tuple[float, ...]:
        """Among equals the least of these wins."""
        baseline = self.evidence.baseline
        smallest = "batch_size" in self.evidence.space.open_ended
        costs = (row.cost(getattr(settings, row.name), getattr(baseline, row.name)) for row in _BY_RANK)
        return (not smallest and settings.batch_size != baseline.batch_size, *costs)

    @functools.cached_property
    def eligible(self) -> list[Candidate]:
        return [
            candidate for candidate in self.evidence.candidates.values() if self.constraints.allows(candidate.settings)
        ]

    def champions(self, where: Callable[[Settings], bool] = lambda _: True) -> list[Candidate]:
        """The best of each family, best first. Within a family only the queue differs, which the model knows."""
        families = collections.defaultdict(list)
        for candidate in self.eligible:
            s = candidate.settings
            if where(s):
                key = s.batch_size, s.num_workers > 0, s.intra_op_threads, s.pin_memory, s.persistent_workers
                families[key].append(candidate)
        champions = [self._champion(family) for family in families.values()]
        if any(candidate.settings.pin_memory and candidate.last.on_gpu for candidate in champions):
            # Pinning seldom hurts a GPU, so going without must win by more than luck.
            champions = [
                candidate
                if candidate.settings.pin_memory
                else replace(candidate, score=candidate.score * (1 - 2 * candidate.error))
                for candidate in champions
            ]
        return sorted(champions, key=lambda candidate: -candidate.score)

    def _champion(self, family: list[Candidate]) -> Candidate:
        top = max(family, key=lambda candidate: candidate.score * (1 - candidate.error))
        # Following differences that are only noise leads to too many workers: the prediction breaks such ties.
        close = [
            r
            for r in family
            if r.score >= top.score * (1 - min(_WIDEST_TIE, EQUAL + _TIE * math.hypot(r.error, top.error)))
        ]
        close.sort(key=lambda candidate: self.leanness(candidate.settings))
        by_settings = {candidate.settings: candidate for candidate in close}
        return by_settings[self.model.best(by_settings, lambda _: True) or top.settings]

    def best(self, where: Callable[[Settings], bool] = lambda _: True) -> Candidate | None:
        return self._leanest_of_equals(self.champions(where))

    def finalist(self, where: Callable[[Settings], bool]) -> Settings | None:
        """What to put against the baseline: the baseline itself if nothing else has a chance."""
        baseline = self.evidence.baseline
        other = self.best(lambda each: each != baseline and where(each))
        today = (
            self.evidence.candidates.get(baseline) if where(baseline) and self.constraints.allows(baseline) else None
        )
        if not other or not today:
            return other.settings if other else baseline if today else None
        ratio, noise = other.score / today.score, math.hypot(other.error, today.error)
        if self.leaner(other.settings, baseline):
            return other.settings if ratio > 1 - EQUAL - _CHANCE * noise else baseline
        expected = self.model.predict(other.settings) / self.model.predict(baseline)
        return other.settings if ratio > 1 + EQUAL or (expected > 1 + EQUAL and ratio > 1 - 2 * noise) else baseline

    def leaner(self, ours: Settings, theirs: Settings) -> bool:
        """Whether `ours` is worth a change even at the same rate."""
        if ours.persistent_workers > theirs.persistent_workers:
            return False
        if ours.batch_size != theirs.batch_size:
            return self.leanness(ours)[:2] < self.leanness(theirs)[:2]
        return ours.num_workers < theirs.num_workers

    def _leanest_of_equals(self, results: Iterable[Candidate]) -> Candidate | None:
        ranked = list(results)
        if not ranked:
            return None
        top = ranked[0]

        def equal(candidate: Candidate) -> bool:
            ours, theirs = candidate.settings, top.settings
            weighty = ours.batch_size != theirs.batch_size or theirs.persistent_workers > ours.persistent_workers
            return candidate.score >= top.score * (1 - (WORTHWHILE if weighty else EQUAL))

        def order(candidate: Candidate) -> tuple[float, ...]:
            lean = self.leanness(candidate.settings)
            return (*lean[:2], candidate.settings.persistent_workers, *lean[2:])

        return min(filter(equal, ranked), key=order)
