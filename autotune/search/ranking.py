"""Rank the settings that have been tried, allowing for noise, and pick the finalist."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

from autotune.config.knobs import KNOBS
from autotune.config.settings import Settings, family_of, with_knobs
from autotune.measure.evidence import Candidate, Evidence
from autotune.safety.policy import SafetyPolicy
from autotune.search.cost_model import EQUAL, CostModel

# Batch size changes the optimisation, and persistence can hide changes to a dataset: they must earn more.
WORTHWHILE = 0.03
# Standard errors within which a rate may be the same as another: to tie with it, and to be worth confirming.
_TIE = 1.5
CHANCE = 2.5
_WIDEST_TIE = 0.3
_BY_RANK = sorted(KNOBS.values(), key=lambda row: row.rank)


class Ranking:
    """The tried settings in their order, with the cost model and the safety policy of the same evidence."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence, self.model, self.policy = evidence, CostModel(evidence), SafetyPolicy(evidence)

    def __reduce__(self) -> tuple[Any, ...]:
        return Ranking, (self.evidence,)  # a search's result is sent to the other nodes

    def prediction(self, start: Settings, allows: Callable[[Settings], bool] | None = None) -> Settings | None:
        """Return `start` with the workers and the prefetch that the cost model finds best among the allowed ones."""
        options = self.evidence.space.options
        queues = _queues(start, options["num_workers"], options["prefetch_factor"], self.evidence.baseline)
        return self.model.best(queues, allows or self.policy.allows)

    def leanness(self, settings: Settings) -> tuple[float, ...]:
        """Return a sort key for equally fast settings. The lowest uses the least, and wins."""
        baseline = self.evidence.baseline
        smallest = "batch_size" in self.evidence.space.open_ended
        return (not smallest and settings.batch_size != baseline.batch_size, *_knob_costs(settings, baseline))

    @functools.cached_property
    def eligible(self) -> list[Candidate]:
        """The candidates that the safety policy allows."""
        return [candidate for candidate in self.evidence.candidates.values() if self.policy.allows(candidate.settings)]

    def family_winners(self, where: Callable[[Settings], bool] = lambda _: True) -> list[Candidate]:
        """Return the best of each family, best first. Settings without workers are a family of their own."""
        families = collections.defaultdict(list)
        for candidate in self.eligible:
            settings = candidate.settings
            if where(settings):
                families[settings.num_workers > 0, family_of(settings)].append(candidate)
        return sorted(map(self._family_winner, families.values()), key=lambda candidate: -candidate.score)

    def _family_winner(self, family: list[Candidate]) -> Candidate:
        """Pick a family's best. The cost model breaks ties, as following noise leads to too many workers."""
        top = max(family, key=lambda candidate: candidate.score * (1 - candidate.error))
        close = [
            each
            for each in family
            if each.score >= top.score * (1 - min(_WIDEST_TIE, EQUAL + _TIE * math.hypot(each.error, top.error)))
        ]
        close.sort(key=lambda candidate: self.leanness(candidate.settings))
        by_settings = {candidate.settings: candidate for candidate in close}
        return by_settings[self.model.best(by_settings, lambda _: True) or top.settings]

    def best(self, where: Callable[[Settings], bool] = lambda _: True) -> Candidate | None:
        """Return the leanest of the fastest candidates whose settings pass `where`."""
        return self._leanest_of_equals(self.family_winners(where))

    def finalist(self, where: Callable[[Settings], bool]) -> Settings | None:
        """Return the settings to confirm against the baseline, or the baseline itself if nothing else has a chance."""
        baseline = self.evidence.baseline
        other = self.best(lambda each: each != baseline and where(each))
        current = self.evidence.candidates.get(baseline) if where(baseline) and self.policy.allows(baseline) else None
        if not other or not current:
            return other.settings if other else baseline if current else None
        ratio, noise = other.score / current.score, math.hypot(other.error, current.error)
        if self.is_leaner(other.settings, baseline):
            return other.settings if ratio > 1 - EQUAL - CHANCE * noise else baseline
        expected = self.model.predict(other.settings) / self.model.predict(baseline)
        return other.settings if ratio > 1 + EQUAL or (expected > 1 + EQUAL and ratio > 1 - 2 * noise) else baseline

    def is_leaner(self, ours: Settings, theirs: Settings) -> bool:
        """Whether `ours` uses so much less that it is worth a change even at the same rate."""
        if ours.persistent_workers > theirs.persistent_workers:
            return False
        if ours.batch_size != theirs.batch_size:
            return self.leanness(ours)[:2] < self.leanness(theirs)[:2]
        return ours.num_workers < theirs.num_workers

    def _leanest_of_equals(self, results: Iterable[Candidate]) -> Candidate | None:
        """Return the candidate that needs the least, of those about as fast as the first."""
        ranked = list(results)
        if not ranked:
            return None
        top = ranked[0]

        def equal(candidate: Candidate) -> bool:
            ours, theirs = candidate.settings, top.settings
            must_earn_more = ours.batch_size != theirs.batch_size or theirs.persistent_workers > ours.persistent_workers
            return candidate.score >= top.score * (1 - (WORTHWHILE if must_earn_more else EQUAL))

        def order(candidate: Candidate) -> tuple[float, ...]:  # here persistence counts before the workers
            lean = self.leanness(candidate.settings)
            return (*lean[:2], candidate.settings.persistent_workers, *lean[2:])

        return min(filter(equal, ranked), key=order)


def _knob_costs(settings: Settings, baseline: Settings) -> list[float]:
    return [row.cost(getattr(settings, row.name), getattr(baseline, row.name)) for row in _BY_RANK]


@functools.lru_cache(maxsize=64)
def _queues(start: Settings, counts: tuple[int, ...], depths: tuple[int, ...], baseline: Settings) -> list[Settings]:
    """Return `start` with every combination of worker count and prefetch, the leanest first."""
    pairs = itertools.product(filter(None, counts), depths)
    queues = (with_knobs(start, num_workers=count, prefetch_factor=depth) for count, depth in pairs)
    return sorted(queues, key=lambda each: _knob_costs(each, baseline))
