"""How the processes that share a mirror tell each other which paths have changed."""

import contextlib
import mmap
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

if sys.platform != "win32":
    import fcntl

# An entry starts with what it says of its path.
OWNED, NAME, FOLDER_LINK = "o", "n", "l"


def prepare(folder: str) -> None:
    Path(folder, "journal").touch()
    Path(folder, "journal-size").write_bytes(bytes(8))


class Journal:
    """A path that ends in none of `names`, and passes through none of `folder_links`, is as it was."""

    def __init__(self, folder: str) -> None:
        self._path = os.path.join(folder, "journal")
        with open(f"{self._path}-size", "r+b") as file:
            # In shared memory, so that noticing another process's change takes no system call.
            self.size = memoryview(mmap.mmap(file.fileno(), 8)).cast("Q")
        self.read = 0
        self.owned: dict[str, set[str]] = {}  # names, by their folder
        self.names = {"", os.curdir, os.pardir}
        self.folder_links: set[str] = set()
        self._lock = threading.RLock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))

    def catch_up(self) -> None:
        """Learn what the other processes have changed."""
        start, end = self.read, self.size[0]
        if start == end:
            return
        with open(self._path, "rb") as file:
            file.seek(start)
            entries = os.fsdecode(file.read(end - start)).split("\0")[:-1]
        for entry in entries:
            folder, name = os.path.split(entry[1:])
            self.names.add(name)
            if entry[0] == OWNED:
                self.owned.setdefault(folder, set()).add(name)
            elif entry[0] == FOLDER_LINK:
                self.folder_links.add(name)
        self.read = end

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other threads and processes from changing the mirror."""
        with self._lock, open(self._path, "r+b", buffering=0, opener=_unwatched) as self._file:
            if sys.platform != "win32":
                fcntl.flock(self._file, fcntl.LOCK_EX)
            try:
                self.catch_up()
                yield
            finally:
                if sys.platform != "win32":
                    fcntl.flock(self._file, fcntl.LOCK_UN)  # closing is not enough, if another thread has forked

    def note(self, kind: str, path: str) -> None:
        """Needs the lock."""
        if kind != NAME or os.path.basename(path) not in self.names:
            self._file.seek(self.size[0])
            self.size[0] += self._file.write(os.fsencode(f"{kind}{path}\0"))
            self.catch_up()


def _unwatched(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0))  # the keeper does not hold up such a call
