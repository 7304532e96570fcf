"""Notice that a script changes its dataset, which workers would see late or never."""

from autotune.holds import ANY_WORKERS, PERSISTENCE, Hold
from autotune.measure import state
from autotune.measure.group import Group


class Changes:
    """Compares the datasets from one look to the next."""

    def __init__(self, group: Group) -> None:
        self._group, self.holds = group, dict[str, Hold]()
        self.forget()

    def _passes(self) -> list[tuple[int, bool]]:
        # A script changes its dataset for the next epoch once the last has ended, before it begins another.
        return [(feed.passes, feed.current is None) for feed in self._group.feeds]

    def forget(self) -> None:
        """Loading in this process has changed them, and not the script."""
        self._seen = self._passes(), [state.fingerprint(loader) for loader in self._group.loaders]

    def look(self) -> bool:
        """Returns whether the last look was in the same pass."""
        passes, before = self._seen
        self.forget()
        for loader, then, now in zip(self._group.loaders, before, self._seen[1], strict=False):
            paths = state.differences(then, now)
            if paths and passes != self._seen[0]:
                reason = f"The script changes {paths[0]} between epochs, so workers must start again to see it."
                self.holds[PERSISTENCE] = Hold(PERSISTENCE, reason)
            elif paths := state.read_by(loader, paths):
                reason = (
                    f"The script changes {paths[0]} during an epoch, which workers would not see until the next. "
                    "Keep it in shared memory, as in torch.tensor(0).share_memory_()."
                )
                self.holds[ANY_WORKERS] = Hold(ANY_WORKERS, reason)
        return passes == self._seen[0]
