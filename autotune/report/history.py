"""The record of a live or a watched run."""

import dataclasses

from autotune.profiles.machine import Machine
from autotune.report.findings import Finding

HISTORY_FILE, HISTORY_FORMAT = "course.json", 1


@dataclasses.dataclass(frozen=True)
class RatePoint:
    """Times are seconds, and `at` counts from the run's start."""

    at: float
    seconds: float
    samples: float
    wait: float

    def joined(self, later: "RatePoint") -> "RatePoint":
        return RatePoint(self.at, self.seconds + later.seconds, self.samples + later.samples, self.wait + later.wait)


@dataclasses.dataclass(frozen=True)
class HistoryEvent:
    at: float
    text: str


@dataclasses.dataclass(frozen=True)
class LoaderHistory:
    """Of one loader, on one rank."""

    name: str
    finding: Finding
    points: tuple[RatePoint, ...]
    marks: tuple[HistoryEvent, ...]


@dataclasses.dataclass(frozen=True)
class RunHistory:
    format: int
    machine: Machine
    headline: str
    has_ended: bool
    tracks: tuple[LoaderHistory, ...]
    notes: tuple[str, ...]
