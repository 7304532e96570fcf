"""Notice that a script changes its dataset, which workers would see late or never."""

import time
import weakref
from typing import Any

from autotune.config.errors import warn_once
from autotune.loading.fingerprints import changed_paths, fingerprint, paths_read_by
from autotune.measure.feed_group import FeedGroup
from autotune.safety.holds import ANY_WORKERS, PERSISTENCE, Hold


class Changes:
    """Compares the datasets from one look to the next."""

    def __init__(self, group: FeedGroup) -> None:
        self._group, self.holds = group, dict[str, Hold]()
        self.forget()

    def _passes(self) -> list[tuple[int, bool]]:
        # A script changes its dataset for the next epoch once the last has ended, before it begins another.
        return [(feed.passes, feed.current is None) for feed in self._group.feeds]

    def forget(self) -> None:
        """Loading in this process has changed them, and not the script."""
        self._seen = self._passes(), [fingerprint(loader) for loader in self._group.loaders]

    def look(self) -> bool:
        """Returns whether the last look was in the same pass."""
        passes, before = self._seen
        self.forget()
        for loader, then, now in zip(self._group.loaders, before, self._seen[1], strict=False):
            paths = changed_paths(then, now)
            if paths and passes != self._seen[0]:
                reason = f"The script changes {paths[0]} between epochs, so workers must start again to see it."
                self.holds[PERSISTENCE] = Hold(PERSISTENCE, reason)
            elif paths := paths_read_by(loader, paths):
                reason = (
                    f"The script changes {paths[0]} during an epoch, which workers would not see until the next. "
                    "Keep it in shared memory, as in torch.tensor(0).share_memory_()."
                )
                self.holds[ANY_WORKERS] = Hold(ANY_WORKERS, reason)
        return passes == self._seen[0]


_PAUSE = 200  # times what a look costs, until the next


class Watch:
    """Is shown each batch, and compares the dataset now and then."""

    def __init__(self, loader: Any) -> None:
        self._loader, self.has_seen_a_change = weakref.ref(loader), False
        self._state, self._due = dict[str, object](), 0.0

    def begin(self, known: dict[str, object] | None) -> None:
        """Workers have just taken their copies. `fingerprint` is the loader's, if it is at hand."""
        self._state = known or fingerprint(self._loader())

    def __call__(self, batch: Any) -> None:
        if self.has_seen_a_change or (began := time.perf_counter()) < self._due or (loader := self._loader()) is None:
            return
        if paths := paths_read_by(loader, changed_paths(self._state, fingerprint(loader))):
            self.has_seen_a_change = True
            warn_once(
                f"{paths[0]} changed during an epoch, and the workers will not see that. From the next epoch on the "
                "loader has none, as it had untuned. To have none from the start, put 'num_workers: 0' under 'search:'."
            )
        self._due = began + _PAUSE * (time.perf_counter() - began)
