"""What the driver, the keeper and the script's processes tell each other about the guard."""

import dataclasses
import os

from autotune.runners.guard.paths import within

VARIABLE = "_AUTOTUNE_GUARD"  # names the file that holds the plan
READY = "ready"  # a file that the driver puts in the host's folder when the script starts to train
SHARED_MEMORY = "/dev/shm"


@dataclasses.dataclass(frozen=True)
class Plan:
    """How one start of the script is guarded. Paths are absolute, with their links resolved."""

    scratch: str  # holds all that is thrown away
    folder: str  # the host's own small folder, which holds its TMPDIR
    free: list[str]  # really written
    later: list[str]  # `writable` paths that do not exist yet; they are moved into place when the script stops
    covered: list[str]  # by an overlay
    left_out: list[str]  # inside covered folders, but read directly and not written
    layers: list[str]  # of "landlock", "traps", "namespace" and "mirror"
    keeper: int = 0  # its process id

    @property
    def mirror(self) -> str:
        return os.path.join(self.scratch, "mirror")

    def may_change(self, path: str) -> bool:
        """Whether a change to `path` can go ahead as it is."""
        return within(path, self.free) or (within(path, self.covered) and not within(path, self.left_out))


@dataclasses.dataclass(frozen=True)
class Report:
    """What the keeper saw of one start of the script."""

    refused: dict[str, float] = dataclasses.field(default_factory=dict)  # seconds before the end, by path
    prepared: dict[str, int] = dataclasses.field(default_factory=dict)  # bytes written before training, by path
    mirrored: list[str] = dataclasses.field(default_factory=list)  # files that only Python could see
    exceeded: int | None = None  # the limit in bytes, if the script was stopped for writing more


def is_device(path: str) -> bool:
    """Whether `path` leads to a driver or to the kernel, not to a stored file."""
    return within(path, ("/dev", "/proc", "/sys", os.devnull)) and not within(path, [SHARED_MEMORY])
