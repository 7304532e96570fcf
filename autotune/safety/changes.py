"""Notice that a script changes its dataset. Workers have copies of it, and would see the change late or never."""

import time
from typing import Any

from autotune.loading.fingerprints import changed_paths, fingerprint, paths_read_by
from autotune.measure.batch_timer import PAUSE_FACTOR
from autotune.measure.feed_group import FeedGroup
from autotune.measure.records import Constraint
from autotune.safety.policy import ANY_WORKERS, PERSISTENCE


class ChangeDetector:
    """Compares a loader's dataset, collate function and `worker_init_fn` with how they were when last remembered.

    `more` names further objects to compare, such as the sampler.
    """

    def __init__(self, **more: Any) -> None:
        self._more = more
        self.known: dict[str, object] = {}  # the fingerprint that was remembered
        self._due = 0.0

    def remember(self, loader: Any) -> list[str]:
        """Remember how the loader is now. Returns the paths that have changed since the last time."""
        before, self.known = self.known, fingerprint(loader, **self._more)
        return changed_paths(before, self.known) if before else []

    def look(self, loader: Any) -> list[str]:
        """Return the paths that have changed and that loading reads. What is remembered stays."""
        began = time.perf_counter()
        paths = paths_read_by(loader, changed_paths(self.known, fingerprint(loader, **self._more)), **self._more)
        self._due = began + PAUSE_FACTOR * (time.perf_counter() - began)
        return paths

    @property
    def is_due(self) -> bool:
        """Whether enough time has passed since the last look for another to cost the run almost nothing."""
        return time.perf_counter() >= self._due


class ScriptChanges:
    """In a search: turns what the script does to the datasets of a feed group into constraints."""

    def __init__(self, group: FeedGroup) -> None:
        self._group, self._detectors = group, [ChangeDetector() for _ in group.feeds]
        self._passes: list[tuple[int, bool]] = []
        self.constraints: dict[str, Constraint] = {}
        self.look(is_scripts_doing=False)

    def look(self, *, is_scripts_doing: bool) -> bool:
        """Compare the datasets with the last look, and return whether that was in the same pass.

        Changes count only if they are the script's doing, and not that of loading in this process.
        """
        # A script changes its dataset for the next epoch once the last has ended, before it begins another.
        before, self._passes = self._passes, [(feed.passes, feed.current is None) for feed in self._group.feeds]
        for loader, detector in zip(self._group.loaders, self._detectors, strict=False):
            if not (paths := detector.remember(loader)) or not is_scripts_doing:
                continue
            if before != self._passes:
                reason = f"The script changes {paths[0]} between epochs, so workers must start again to see it."
                self.constraints[PERSISTENCE] = Constraint(PERSISTENCE, reason)
            elif paths := paths_read_by(loader, paths):
                reason = (
                    f"The script changes {paths[0]} during an epoch, which workers would not see until the next. "
                    "Keep it in shared memory, as in torch.tensor(0).share_memory_()."
                )
                self.constraints[ANY_WORKERS] = Constraint(ANY_WORKERS, reason)
        return before == self._passes
