"""A script's whole epoch, before and after: where its time goes, and what the search gained for all of it."""

from __future__ import annotations

import dataclasses
import statistics
from typing import TYPE_CHECKING

from autotune.config.settings import Settings
from autotune.measure.records import LoaderGroup, LoaderInfo, Measurement
from autotune.search.decision import Decision

if TYPE_CHECKING:  # it brings Optuna with it
    from autotune.search.stages import OtherLoaders, RestOfEpoch


@dataclasses.dataclass(frozen=True)
class Times:
    """Seconds in one epoch."""

    total: float
    restarts: float = 0.0  # the part spent on starting and ending passes


@dataclasses.dataclass(frozen=True)
class EpochPart:
    """One stage of the epoch."""

    loaders: tuple[LoaderInfo, ...]
    trains: bool
    before: Times
    after: Times
    # The rest is None or empty for a stage that was not searched. Its times are then rough.
    verdict: str | None = None
    baseline: Settings | None = None
    settings: Settings | None = None
    searched: tuple[str, ...] = ()
    samples_per_sec: float | None = None
    ceiling: float | None = None
    interval: tuple[float, float] | None = None  # of its gain
    reseed: bool = False


@dataclasses.dataclass(frozen=True)
class WholeEpoch:
    parts: tuple[EpochPart, ...]  # the stage that the search began with is first
    rest: float

    def seconds(self, when: str) -> float:
        """`when` is `before` or `after`."""
        return sum(self.split(when).values())

    @property
    def speedup(self) -> float:
        return self.seconds("before") / self.seconds("after")

    def split(self, when: str) -> dict[str, float]:
        split = {"training": 0.0, "validation": 0.0, "restarts": 0.0, "other": self.rest}
        for part in self.parts:
            times = getattr(part, when)
            split["training" if part.trains else "validation"] += times.total - times.restarts
            split["restarts"] += times.restarts
        return split


def whole_epoch(main: Decision, rest: RestOfEpoch) -> WholeEpoch | None:
    """None if the epoch's length is not known, or its end was not seen."""
    stage, survey = main.evidence.workload.stage, rest.survey
    if not (stage and survey and (survey.complete or rest.stages)):
        return None
    if not (first := _searched(dataclasses.replace(stage, trains=True), main, None)):
        return None
    return WholeEpoch((first, *map(_other, rest.stages)), survey.rest)


def _other(other: OtherLoaders) -> EpochPart:
    stage = other.stage
    rough = Times(stage.seconds * stage.passes)
    searched = _searched(stage, other.decision, other.untuned) if other.decision else None
    return searched or EpochPart(stage.loaders, stage.trains, rough, rough)


def _times(runs: list[Measurement], passes: float) -> Times | None:
    if not (seconds := [run.epoch_seconds for run in runs if run.epoch_seconds]):
        return None
    total = statistics.geometric_mean(seconds) * passes
    return Times(total, total * statistics.fmean(run.start_share for run in runs))


def _searched(stage: LoaderGroup, decision: Decision, untuned: Measurement | None) -> EpochPart | None:
    settings, evidence = decision.settings, decision.evidence
    if not settings or not (after := _times(runs := decision.runs(settings), stage.passes)):
        return None
    before = _times([untuned] if untuned else decision.runs(evidence.baseline), stage.passes) or after
    probe = evidence.probe(settings.batch_size)
    return EpochPart(
        stage.loaders,
        stage.trains,
        before,
        after,
        decision.verdict,
        evidence.baseline,
        settings,
        evidence.space.searched,
        statistics.geometric_mean([run.samples_per_sec for run in runs]),
        probe.samples_per_sec if probe else None,
        decision.gain.interval if decision.gain else None,
        bool(decision.check and decision.check.reseed),
    )
