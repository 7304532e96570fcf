"""One thing that the diagnosis has to say."""

import dataclasses

from autotune.settings import Settings


@dataclasses.dataclass(frozen=True)
class Finding:
    kind: str
    about: str  # baseline | tuned | measurement
    title: str
    evidence: str
    gain: float | None  # the most that mending it could give, as a multiple of the rate
    next_step: str | None  # None: there is nothing to do


def milliseconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1000:.0f} ms" if seconds >= 0.01 else f"{seconds * 1000:.2g} ms"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.{int(seconds < 10)}f} s"
    return f"{seconds / 60:.{int(seconds < 600)}f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def workers(settings: Settings) -> str:
    return {0: "no workers", 1: "one worker"}.get(settings.num_workers, f"{settings.num_workers} workers")


def size(count: float) -> str:
    unit, scale = ("GB", 2**30) if count >= 2**30 else ("MB", 2**20) if count >= 2**20 else ("KB", 2**10)
    return f"{count / scale:,.{int(count < 10 * scale)}f} {unit}"
