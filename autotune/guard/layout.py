"""Choose the folders that get an overlay. Nothing is mounted here.

Opening a file through an overlay is slower, so folders with many files, which mostly hold data, are left out.
"""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator, Sequence

from autotune.guard.plan import existing_folder, is_within, outermost
from autotune.profiles import limits

# A list of the safe kinds, since an overlay on a network file system can crash the kernel.
_LOCAL = frozenset({"ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs", "tmpfs", "overlay"})
_MANY_FILES = 500


@dataclasses.dataclass(frozen=True)
class Layout:
    """The folders that get an overlay."""

    covered: list[str]
    left_out: list[str]  # inside covered folders: read directly, and not written


def mounts() -> dict[str, str]:
    """Return the kind of file system at each mount point."""
    found = {}
    table = limits.ROOT / "proc/self/mountinfo"
    for line in table.read_bytes().splitlines() if table.exists() else ():
        mount, _, source = line.partition(b" - ")
        point = re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), mount.split()[4])
        found[os.fsdecode(point)] = source.split()[0].decode()
    return found


def file_system(path: str) -> str:
    """Return the kind of file system that holds `path`."""
    table = mounts()
    return table.get(max((point for point in table if is_within(path, [point])), key=len, default=""), "")


def can_cover(folder: str) -> bool:
    """Whether an overlay can go on the folder: it must be local and writable, with nothing mounted inside it."""
    if any(point != folder and is_within(point, [folder]) for point in mounts()):
        return False
    return file_system(folder) in _LOCAL and os.access(folder, os.W_OK)


def cover_for(path: str) -> str | None:
    """Return the folder to cover for writing to `path`.

    The one above is preferred, as a mount point cannot be removed.
    """
    return next(filter(can_cover, (existing_folder(os.path.dirname(path)), existing_folder(path))), None)


def choose_layout(working: str, named: Sequence[str], written: Sequence[str], free: Sequence[str]) -> Layout:
    """Choose the overlays for a script in the `working` folder.

    `named` are the paths in its command, `written` those that it is known to write, and `free` those that need no help.
    """
    named = [path for path in named if not is_within(path, free) and not _read_directly(path)]
    wanted = [cover_for(path) for path in (*named, *written) if not is_within(os.path.dirname(path), [working])]
    inside = [path for path in written if is_within(path, [working])]
    if can_cover(working) and (inside or not _is_flat_data(working)):
        wanted.append(working)
    else:
        wanted += [cover_for(path) for path in (*named, *inside) if path != working]
    covered = outermost(folder for folder in wanted if folder and not is_within(folder, free))
    kept = [working, *named, *written]
    return Layout(covered, [path for folder in covered for path in _left_out(folder, kept, free)])


def _entries(folder: str) -> Iterator[os.DirEntry[str]]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        yield from entries


def _is_special(entry: os.DirEntry[str]) -> bool:
    """Whether it is a socket, a pipe or a device, which would not reach its other end through an overlay."""
    return not (entry.is_symlink() or entry.is_file() or entry.is_dir())


def _is_flat_data(folder: str) -> bool:
    """Whether the folder itself holds very many files."""
    return any(count >= _MANY_FILES for count, _ in enumerate(each for each in _entries(folder) if each.is_file()))


def _read_directly(folder: str) -> bool:
    """Whether the folder is better left out of an overlay: it has very many files, or a special one."""
    pending, count = [folder], 0
    while pending:
        for entry in _entries(pending.pop()):
            count += 1
            if count >= _MANY_FILES or _is_special(entry):
                return True
            if entry.is_dir(follow_symlinks=False):
                pending.append(entry.path)
    return False


def _left_out(folder: str, kept: Sequence[str], free: Sequence[str]) -> Iterator[str]:
    """Yield the entries of a covered folder that bypass its overlay, except those on the way to `kept` paths."""
    for entry in _entries(folder):
        if is_within(entry.path, free):
            continue
        if _is_special(entry):
            yield entry.path
        elif entry.is_dir(follow_symlinks=False):
            if any(is_within(path, [entry.path]) for path in kept):
                yield from _left_out(entry.path, kept, free)
            elif _read_directly(entry.path):
                yield entry.path
