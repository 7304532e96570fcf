"""A finding of the diagnosis, and the formats of the figures in it."""

import dataclasses
from collections.abc import Sequence

from autotune.config.settings import Settings

_MAX_STEPS = 3
NOTABLE = 1.05  # a smaller gain is not mentioned


@dataclasses.dataclass(frozen=True)
class Finding:
    """One reason why training is slow, or one doubt about the measurement."""

    kind: str  # a short stable name, for `--json`
    about: str  # baseline | tuned | option | measurement
    title: str
    evidence: str  # the measurement behind it, in words
    gain: float | None  # the most that fixing it could give, as a multiple of the rate
    next_step: str | None  # None if there is nothing to do, and empty if the measurement supports no particular fix
    place: str = ""  # the user's file and line


def next_steps(findings: Sequence[Finding]) -> list[Finding]:
    """Select what to show: the best few findings to act on, or else what limits the run; and all options and doubts."""
    left = [each for each in findings if each.about == "tuned"]
    steps = [each for each in left if each.next_step is not None][:_MAX_STEPS] or left[:1]
    return [*steps, *(each for each in findings if each.about in ("option", "measurement"))]


def describe_next_step(finding: Finding) -> str:
    """Return a finding's gain and next step. The baseline's findings have none, as the headline gives the gain."""
    if finding.about == "baseline" or finding.next_step is None:
        return ""
    gain = finding.gain or 0
    return f"Fixing this gains up to {gain:.1f}x. {finding.next_step}".strip() if gain >= NOTABLE else finding.next_step


def in_a_line(finding: Finding) -> str:
    """Return a finding as the one line that a profile stores."""
    return f"{finding.title}. {finding.evidence} {describe_next_step(finding)}".strip()


def describe_wait(share: float) -> str:
    return f"the loop waits for data {share:.0%} of the time"


def format_seconds(seconds: float) -> str:
    """Format a short time, in milliseconds if it is under a second."""
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1000:.0f} ms" if seconds >= 0.01 else f"{seconds * 1000:.2g} ms"


def format_duration(seconds: float) -> str:
    """Format a long time, in seconds, minutes or hours."""
    if seconds < 100:
        return f"{seconds:.{int(seconds < 10)}f} s"
    return f"{seconds / 60:.{int(seconds < 600)}f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def format_workers(settings: Settings) -> str:
    return {0: "no workers", 1: "one worker"}.get(settings.num_workers, f"{settings.num_workers} workers")


def format_bytes(count: float) -> str:
    unit, scale = ("GB", 2**30) if count >= 2**30 else ("MB", 2**20) if count >= 2**20 else ("KB", 2**10)
    return f"{count / scale:,.{int(count < 10 * scale)}f} {unit}"
