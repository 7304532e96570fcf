"""Pick the finalist from noisy trials."""

import collections
import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from autotune.search.evidence import Evidence, Result
from autotune.search.model import EQUAL, Model
from autotune.search.rules import Rules
from autotune.settings import Settings

# Batch size changes the optimisation, and persistence can hide changes to a dataset: they must earn more.
WORTHWHILE = 0.03


class Judge:
    """The evidence, with what follows from it."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence, self.model, self.rules = evidence, Model(evidence), Rules(evidence)

    def leanness(self, settings: Settings) -> tuple[float, ...]:
        """Among equals the least of these wins."""
        baseline = self.evidence.baseline
        smallest = "batch_size" in self.evidence.space.open_ended
        return (
            not smallest and settings.batch_size != baseline.batch_size,
            settings.batch_size or 0,
            settings.num_workers,
            settings.persistent_workers,
            # One batch for each worker leaves nothing for a hiccup, so it is only for tight memory.
            2.5 if settings.prefetch_factor == 1 else settings.prefetch_factor or 0,
            settings.pin_memory != baseline.pin_memory,
            settings.worker_threads or math.inf,
            settings.intra_op_threads or math.inf,
        )

    @functools.cached_property
    def eligible(self) -> list[Result]:
        return [result for result in self.evidence.results.values() if self.rules.allows(result.settings)]

    def champions(self, where: Callable[[Settings], bool] = lambda _: True) -> list[Result]:
        """The best of each family, best first. Within a family only the queue differs, which the model knows."""
        families = collections.defaultdict(list)
        for result in self.eligible:
            s = result.settings
            if where(s):
                key = s.batch_size, s.num_workers > 0, s.intra_op_threads, s.pin_memory, s.persistent_workers
                families[key].append(result)
        champions = [self._champion(family) for family in families.values()]
        if any(result.settings.pin_memory and result.last.on_gpu for result in champions):
            # Pinning seldom hurts a GPU, so going without must win by more than luck.
            champions = [
                result if result.settings.pin_memory else replace(result, score=result.score * (1 - 2 * result.error))
                for result in champions
            ]
        return sorted(champions, key=lambda result: -result.score)

    def _champion(self, family: list[Result]) -> Result:
        top = max(family, key=lambda result: result.score * (1 - result.error))
        # Following differences that are only noise leads to too many workers: the prediction breaks such ties.
        close = [
            r for r in family if r.score >= top.score * (1 - min(0.3, EQUAL + 1.5 * math.hypot(r.error, top.error)))
        ]
        close.sort(key=lambda result: self.leanness(result.settings))
        by_settings = {result.settings: result for result in close}
        return by_settings[self.model.best(by_settings, lambda _: True) or top.settings]

    def best(self, where: Callable[[Settings], bool] = lambda _: True) -> Result | None:
        return self._leanest_of_equals(self.champions(where))

    def finalist(self, where: Callable[[Settings], bool]) -> Settings | None:
        """What to put against the baseline: the baseline itself if nothing else has a chance."""
        baseline = self.evidence.baseline
        other = self.best(lambda each: each != baseline and where(each))
        today = self.evidence.results.get(baseline) if where(baseline) and self.rules.allows(baseline) else None
        if not other or not today:
            return other.settings if other else baseline if today else None
        ratio, noise = other.score / today.score, math.hypot(other.error, today.error)
        if self.leaner(other.settings, baseline):
            return other.settings if ratio > 1 - EQUAL - 2.5 * noise else baseline
        expected = self.model.predict(other.settings) / self.model.predict(baseline)
        return other.settings if ratio > 1 + EQUAL or (expected > 1 + EQUAL and ratio > 1 - 2 * noise) else baseline

    def leaner(self, ours: Settings, theirs: Settings) -> bool:
        """Whether `ours` is worth a change even at the same rate."""
        if ours.persistent_workers > theirs.persistent_workers:
            return False
        if ours.batch_size != theirs.batch_size:
            return self.leanness(ours)[:2] < self.leanness(theirs)[:2]
        return ours.num_workers < theirs.num_workers

    def _leanest_of_equals(self, results: Iterable[Result]) -> Result | None:
        ranked = list(results)
        if not ranked:
            return None
        top = ranked[0]

        def equal(result: Result) -> bool:
            ours, theirs = result.settings, top.settings
            weighty = ours.batch_size != theirs.batch_size or theirs.persistent_workers > ours.persistent_workers
            return result.score >= top.score * (1 - (WORTHWHILE if weighty else EQUAL))

        def order(result: Result) -> tuple[float, ...]:
            lean = self.leanness(result.settings)
            return (*lean[:2], result.settings.persistent_workers, *lean[2:])

        return min(filter(equal, ranked), key=order)
