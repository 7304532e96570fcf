"""The record of a live or a watched run."""

import dataclasses

from autotune.explain.finding import Finding
from autotune.machine import Machine

FILE, FORMAT = "course.json", 1


@dataclasses.dataclass(frozen=True)
class Point:
    """Times are seconds, and `at` counts from the run's start."""

    at: float
    seconds: float
    samples: float
    wait: float

    def joined(self, later: "Point") -> "Point":
        return Point(self.at, self.seconds + later.seconds, self.samples + later.samples, self.wait + later.wait)


@dataclasses.dataclass(frozen=True)
class Mark:
    at: float
    text: str


@dataclasses.dataclass(frozen=True)
class Track:
    """Of one loader, on one rank."""

    name: str
    finding: Finding
    points: tuple[Point, ...]
    marks: tuple[Mark, ...]


@dataclasses.dataclass(frozen=True)
class Course:
    format: int
    machine: Machine
    headline: str
    has_ended: bool
    tracks: tuple[Track, ...]
    notes: tuple[str, ...]
