"""Tell whether a file is still the one that a result was read from."""

import contextlib
import hashlib
import io
import os
import re
import stat
import sys
from time import time_ns
from typing import Any, NamedTuple

# A file that is changed twice within one tick of its file system's clock keeps its stamp. So it must be older.
_TICK_NS, _COARSE_TICK_NS = 50 * 10**6, 2 * 10**9
_LIVE_FOLDERS = ("/proc/", "/sys/")


class Stamp(NamedTuple):
    """The part of a file's status that changes with its content."""

    device: int = 0
    inode: int = 0
    size: int = 0
    modified: int = 0
    changed: int = 0  # unlike `modified`, a program cannot set it back


MISSING = Stamp()
UNSETTLED = Stamp(size=-1)  # of a pipe, a device, or a file that is being written
Files = dict[str, Stamp]  # by path


_mapped_inodes: set[int] = set()


def note_mapped_files() -> None:
    """Find the files that this process or its parent can write through a mapping, which leaves their stamps alone."""
    _mapped_inodes.clear()
    for process in (os.getpid(), os.getppid()):
        with contextlib.suppress(OSError), open(f"/proc/{process}/maps", "rb") as mappings:
            _mapped_inodes.update(map(int, re.findall(rb" rw.s \S+ \S+ (\d+)", mappings.read())))


def stamp_of(file: str | int) -> Stamp:
    """Return the stamp of a path or a descriptor."""
    try:
        status = os.stat(file)
    except (OSError, ValueError):
        return MISSING
    changed, is_stored = status.st_ctime_ns, stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)
    is_new = abs(time_ns() - changed) < (_TICK_NS if changed % 10**9 else _COARSE_TICK_NS)
    is_live = status.st_ino in _mapped_inodes or (isinstance(file, str) and file.startswith(_LIVE_FOLDERS))
    if is_new or is_live or not is_stored:
        return UNSETTLED
    return Stamp(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, changed)


def are_unchanged(then: Files, known: Files) -> bool:
    """Whether these files still have their stamps. `known` has stamps that were just taken."""
    if any((known.get(path) or stamp_of(path)) != stamp for path, stamp in then.items()):
        return False
    for path, stamp in then.items():
        if stamp != MISSING:  # the safety checks must still learn which files loading depends on
            sys.audit("open", path, "r", os.O_RDONLY)
    return True


def as_path(value: Any) -> str | None:
    return os.fsdecode(value) if isinstance(value, str | os.PathLike) else None


class Source(NamedTuple):
    """What a reader reads: a file, or bytes in memory, which are known by their hash."""

    name: str | bytes
    files: Files


def source_of_path(value: Any) -> Source | None:
    return None if (path := as_path(value)) is None else Source(path, {path: stamp_of(path)})


def source_of_bytes(content: Any) -> Source:
    return Source(hashlib.sha256(content).digest(), {})


def source_of_open_file(file: Any) -> Source | None:
    """Return the source behind a file object, or None unless it is a whole file on disk or in memory."""
    if type(file) is io.BytesIO:
        return source_of_bytes(file.getvalue())
    raw = file.raw if type(file) is io.BufferedReader else file
    if type(raw) is io.FileIO and not raw.closed and not isinstance(raw.name, int):
        return Source(path := os.fsdecode(raw.name), {path: stamp_of(raw.fileno())})
    return None
