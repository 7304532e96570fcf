"""The record of a live or a watched run over time, which `autotune report` draws."""

import dataclasses

from autotune.profiles.machine import Machine
from autotune.report.findings import Finding
from autotune.report.time_breakdown import TimeBreakdown

HISTORY_FILE, HISTORY_FORMAT = "course.json", 1


@dataclasses.dataclass(frozen=True)
class RatePoint:
    """The samples and the waiting of one loader over a span of the run. `at` is seconds since the run's start."""

    at: float
    seconds: float
    samples: float
    wait: float

    def joined(self, later: "RatePoint") -> "RatePoint":
        """Return one point for both spans."""
        return RatePoint(self.at, self.seconds + later.seconds, self.samples + later.samples, self.wait + later.wait)


@dataclasses.dataclass(frozen=True)
class HistoryEvent:
    """A change of settings, or another thing that happened `at` some seconds into the run."""

    at: float
    text: str


@dataclasses.dataclass(frozen=True)
class LoaderHistory:
    """One loader's diagnosis and rates, on one rank."""

    name: str
    finding: Finding
    points: tuple[RatePoint, ...]
    marks: tuple[HistoryEvent, ...]
    gpu_busy: float | None = None  # with its last settings, as are the next two
    stages: TimeBreakdown | None = None
    code_findings: tuple[Finding, ...] = ()  # on the user's own code


@dataclasses.dataclass(frozen=True)
class RunHistory:
    """The content of `course.json`."""

    format: int
    machine: Machine
    headline: str
    has_ended: bool
    tracks: tuple[LoaderHistory, ...]  # the training loader's first
    notes: tuple[str, ...]
