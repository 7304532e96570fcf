"""What of the baseline must stay, where a change could alter the data and no repair is known."""

import dataclasses
from collections.abc import Callable

from autotune.config.settings import Settings

# Each names the settings that it rules out.
OTHER_COUNTS = "other worker counts"
UNPROVEN_COUNTS = "other worker counts, for want of proof"
MORE_WORKERS = "more workers"
ANY_WORKERS = "any workers"
NO_WORKERS = "no workers"
RESTARTS = "workers that restart"
PERSISTENCE = "persistent workers"
LARGER_BATCHES = "larger batches"


def restarts_workers(settings: Settings) -> bool:
    """Whether each epoch is read from new copies of the dataset."""
    return bool(settings.num_workers) and not settings.persistent_workers


def has_other_workers(old: Settings, new: Settings) -> bool:
    """Whether other copies of the dataset read it. No other change of settings can alter its samples."""
    return (old.num_workers, restarts_workers(old)) != (new.num_workers, restarts_workers(new))


def _readers(settings: Settings) -> int:
    return max(1, settings.num_workers)


_RULES_OUT: dict[str, Callable[[Settings, Settings], bool]] = {
    OTHER_COUNTS: lambda old, new: _readers(new) != _readers(old),
    UNPROVEN_COUNTS: lambda old, new: _readers(new) != _readers(old),
    MORE_WORKERS: lambda old, new: _readers(new) > _readers(old),
    ANY_WORKERS: lambda old, new: new.num_workers > 0 == old.num_workers,
    NO_WORKERS: lambda old, new: old.num_workers > 0 == new.num_workers,
    RESTARTS: lambda old, new: restarts_workers(new) > restarts_workers(old),
    PERSISTENCE: lambda old, new: new.persistent_workers > old.persistent_workers,
    LARGER_BATCHES: lambda old, new: (new.batch_size or 0) > (old.batch_size or 0),
}


@dataclasses.dataclass(frozen=True)
class Hold:
    """Unlike a fault, it never counts against the baseline itself."""

    against: str
    reason: str  # with the fix

    def covers(self, baseline: Settings, settings: Settings) -> bool:
        return _RULES_OUT[self.against](baseline, settings)
