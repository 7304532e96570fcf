"""What the driver, the supervisor and the script's processes tell each other about the guard."""

import dataclasses
import os
from collections.abc import Iterable


def is_within(path: str, folders: Iterable[str]) -> bool:
    """Whether `path` is one of `folders`, or lies in one."""
    return any(path == folder or path.startswith(os.path.join(folder, "")) for folder in folders)


def outermost(paths: Iterable[str]) -> list[str]:
    """Return the paths that lie in none of the others."""
    found: list[str] = []
    for path in sorted(paths, key=len):
        if not is_within(path, found):
            found.append(path)
    return found


def existing_folder(path: str) -> str:
    """Return `path` if it is a folder, or else the nearest folder above it."""
    while not os.path.isdir(path) and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return path


def path_under(root: str, path: str) -> str:
    """Return where `path` lies in a copy of the file system that starts at `root`."""
    drive, rest = os.path.splitdrive(path)
    return root + (os.sep + drive.strip("\\:") if drive else "") + rest.rstrip(os.sep)


PLAN_VARIABLE = "_AUTOTUNE_GUARD"  # names the file that holds the plan
READY = "ready"  # a file that the driver puts in the host's folder when the script starts to train
SHARED_MEMORY = "/dev/shm"


@dataclasses.dataclass(frozen=True)
class GuardPlan:
    """How one start of the script is guarded. Paths are absolute, with their links resolved."""

    scratch: str  # holds all that is thrown away
    folder: str  # the host's own small folder, which holds its TMPDIR
    writable: list[str]  # what is written here stays
    writable_later: list[str]  # those of `search.writable` that do not exist yet. They are moved into place at the end
    overlaid: list[str]  # folders under an overlay, whose changes are thrown away
    bypassed: list[str]  # inside overlaid folders, but read directly and not written
    layers: list[str]  # of "landlock", "traps", "namespace" and "mirror"
    shares_memory: bool = False  # /dev/shm stays the node's own, as processes outside the guard must meet the script's
    supervisor: int = 0  # its process id

    @property
    def mirror(self) -> str:
        return os.path.join(self.scratch, "mirror")

    def may_change(self, path: str) -> bool:
        """Whether `path` may be written directly, because it is really writable or lies under an overlay."""
        return is_within(path, self.writable) or (is_within(path, self.overlaid) and not is_within(path, self.bypassed))


@dataclasses.dataclass(frozen=True)
class GuardReport:
    """What the supervisor saw of one start of the script."""

    refused: dict[str, float] = dataclasses.field(default_factory=dict)  # seconds before the end, by path
    prepared: dict[str, int] = dataclasses.field(default_factory=dict)  # bytes written before training, by path
    mirrored: list[str] = dataclasses.field(default_factory=list)  # files that only Python could see
    exceeded: int | None = None  # the limit in bytes, if the script was stopped for writing more


def is_device(path: str) -> bool:
    """Whether `path` leads to a driver or to the kernel, not to a stored file."""
    return is_within(path, ("/dev", "/proc", "/sys", os.devnull)) and not is_within(path, [SHARED_MEMORY])
