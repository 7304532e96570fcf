"""Notice that a script changes its dataset. Workers have copies of it, and would see the change late or never."""

import time
from pathlib import Path
from typing import Any

from autotune.config.errors import warn_once
from autotune.config.files import display_path
from autotune.loading.fingerprints import changed_paths, file_stamps, fingerprint, paths_read_by
from autotune.loading.objects import as_written
from autotune.measure.batch_timer import PAUSE_FACTOR
from autotune.measure.feed_group import FeedGroup
from autotune.measure.records import Constraint
from autotune.safety.policy import ANY_WORKERS, PERSISTENCE


class ChangeDetector:
    """Compares a loader's dataset, collate function and `worker_init_fn` with how they were when last remembered.

    `files` has the files that loading reads as it sets itself up, with their stamps. It may be filled later.
    """

    def __init__(self, files: dict[str, object] | None = None) -> None:
        self._files = {} if files is None else files
        self.known: dict[str, object] = {}  # the fingerprint that was remembered
        self._stamps: dict[str, object] = {}
        self._due = 0.0

    def _changed_files(self) -> list[str]:
        return list(map(display_path, map(Path, changed_paths(self._files | self._stamps, file_stamps(self._files)))))

    def remember(self, loader: Any) -> list[str]:
        """Remember how the loader is now. Returns the paths that have changed since the last time."""
        before, self.known = self.known, fingerprint(loader)
        files, self._stamps = self._changed_files(), file_stamps(self._files)
        return [*map(as_written, changed_paths(before, self.known)), *files] if before else []

    def look(self, loader: Any) -> list[str]:
        """Return the paths that have changed and that loading reads. What is remembered stays."""
        began = time.perf_counter()
        paths = paths_read_by(loader, changed_paths(self.known, fingerprint(loader)))
        found = [*map(as_written, paths), *self._changed_files()]
        self._due = began + PAUSE_FACTOR * (time.perf_counter() - began)
        return found

    @property
    def is_due(self) -> bool:
        """Whether enough time has passed since the last look for another to cost the run almost nothing."""
        return time.perf_counter() >= self._due


def changed_in_epoch(path: str) -> str:
    """Say why a script that changes this during an epoch keeps its workers."""
    return (
        f"The script changes {path} during an epoch, which other workers would see too late. Change it between "
        "epochs, or apply it to the batch in the loop."
    )


def warn_of_restart(path: str) -> None:
    warn_once(f"{path} changed between epochs, so the persistent workers are started again to see it.")


def against_persistence(path: str) -> Constraint:
    """Make the constraint for a dataset of which this part cannot be compared in full."""
    reason = f"{path} is too large to compare between epochs, so persistent workers could miss a change to it."
    return Constraint(PERSISTENCE, reason)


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
                self.constraints[ANY_WORKERS] = Constraint(ANY_WORKERS, changed_in_epoch(paths[0]))
        return before == self._passes
