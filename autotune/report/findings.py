"""One thing that the diagnosis has to say."""

import dataclasses
from collections.abc import Sequence

from autotune.config.settings import Settings

_MOST_STEPS = 3


@dataclasses.dataclass(frozen=True)
class Finding:
    kind: str
    about: str  # baseline | tuned | measurement
    title: str
    evidence: str
    gain: float | None  # the most that mending it could give, as a multiple of the rate
    next_step: str | None  # None: there is nothing to do
    place: str = ""  # the user's file and line


def next_steps(findings: Sequence[Finding]) -> list[Finding]:
    """The few that come first, and the doubts. Without any to act on, what limits the run."""
    left = [each for each in findings if each.about == "tuned"]
    steps = [each for each in left if each.next_step][:_MOST_STEPS] or left[:1]
    return [*steps, *(each for each in findings if each.about == "measurement")]


def action(finding: Finding) -> str:
    """The gain and the next step, where the headline has not already given them."""
    if finding.about == "baseline" or not finding.next_step:
        return ""
    gain = finding.gain or 0
    return (f"Up to {gain:.1f}x to gain. " if gain >= 1.05 else "") + finding.next_step


def in_a_line(finding: Finding) -> str:
    return f"{finding.title}. {finding.evidence} {action(finding)}".strip()


def format_place(place: str, package: str = "") -> str:
    """To follow a statement."""
    return f", at {place}" * bool(place) + f", in {package}" * bool(package)


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1000:.0f} ms" if seconds >= 0.01 else f"{seconds * 1000:.2g} ms"


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.{int(seconds < 10)}f} s"
    return f"{seconds / 60:.{int(seconds < 600)}f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def format_workers(settings: Settings) -> str:
    return {0: "no workers", 1: "one worker"}.get(settings.num_workers, f"{settings.num_workers} workers")


def format_bytes(count: float) -> str:
    unit, scale = ("GB", 2**30) if count >= 2**30 else ("MB", 2**20) if count >= 2**20 else ("KB", 2**10)
    return f"{count / scale:,.{int(count < 10 * scale)}f} {unit}"
