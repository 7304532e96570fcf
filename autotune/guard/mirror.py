"""The file system as the script should see it, where no overlay can show it so.

The first change to a file copies it into the mirror, a folder laid out like the file system. The mirror then owns that
path: whatever is there, or is missing there, is the truth for the path and all below it. So a delete or a rename really
happens, to the copy. All the script's processes share one mirror, and tell each other of changes in a journal.
"""

import contextlib
import errno
import mmap
import os
import shutil
import stat
import sys
import threading
from collections.abc import Iterator
from pathlib import Path, PurePath

from autotune.guard.plan import GuardPlan, is_device, is_within, path_under

if sys.platform != "win32":
    import fcntl

# An entry starts with what it says of its path.
OWNED, NAME, FOLDER_LINK = "o", "n", "l"


def create_journal(folder: str) -> None:
    Path(folder, "journal").touch()
    Path(folder, "journal-size").write_bytes(bytes(8))


class MirrorJournal:
    """One process's view of the list of changed paths.

    A path that ends in none of `names`, and passes through none of `folder_links`, is as it was.
    """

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
        """Append an entry. The caller must hold the lock."""
        if kind != NAME or os.path.basename(path) not in self.names:
            self._file.seek(self.size[0])
            self.size[0] += self._file.write(os.fsencode(f"{kind}{path}\0"))
            self.catch_up()


def _unwatched(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0))  # the supervisor does not hold up such a call


_MAX_LINKS = 40


def _os_error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


class Mirror:
    """Redirects changes to copies. Paths are as `resolve` returns them.

    A `for_...` method prepares for an operation, and returns the path on which to carry it out. All methods need the
    real `os` functions, and those that change the mirror need the journal's lock.
    """

    def __init__(self, plan: GuardPlan, journal: MirrorJournal) -> None:
        self._plan, self._root, self._journal = plan, plan.mirror, journal
        self._searched_for_links: set[str] = set()

    def _owns(self, path: str) -> bool:
        """Whether `path`, or a folder above it, has been changed and so lives in the mirror."""
        while (name := os.path.basename(path)) and name not in self._journal.owned.get(os.path.dirname(path), ()):
            path = os.path.dirname(path)
        return bool(name)

    def _is_direct(self, path: str) -> bool:
        """Whether the path may really be changed."""
        return self._plan.may_change(path) or is_device(path)

    def logical(self, path: str) -> str:
        """Return the script's name for a path that may lie in the mirror."""
        return path.removeprefix(self._root) or os.sep if is_within(path, [self._root]) else path

    def stored(self, path: str) -> str:
        """Return where the content of `path` really is."""
        return path_under(self._root, path) if self._owns(path) else path

    def _mode(self, path: str) -> int:
        """Return the path's `st_mode`, or zero if it does not exist."""
        try:
            return os.lstat(self.stored(path)).st_mode
        except FileNotFoundError:
            return 0

    def resolve(self, path: str, *, follow: bool) -> str:
        """Resolve an absolute path as the kernel would, if the mirror's changes were real."""
        pending, done, links = list(reversed(PurePath(self.logical(path)).parts)), "", 0
        while pending:
            if done and not stat.S_ISDIR(mode := self._mode(done)):
                raise _os_error(errno.ENOTDIR if mode else errno.ENOENT)
            part = pending.pop()
            done = os.path.dirname(done) if part == os.pardir else os.path.join(done, part)
            if done == "/proc":  # its links lead to open files, not to names
                return os.path.join(done, *reversed(pending))
            if (pending or follow) and stat.S_ISLNK(self._mode(done)):
                if (links := links + 1) > _MAX_LINKS:
                    raise _os_error(errno.ELOOP)
                pending += reversed(PurePath(self.logical(os.readlink(self.stored(done)))).parts)
                done = os.path.dirname(done)
        return done

    def is_changed(self, folder: str) -> bool:
        """Whether listing the real folder would mislead."""
        return folder in self._journal.owned or self._owns(folder) or folder == os.path.dirname(self._root)

    def listing(self, folder: str) -> list[str]:
        """List a folder as the script should see it."""
        if self._owns(folder):
            return os.listdir(self.stored(folder))
        owned = self._journal.owned.get(folder, set())
        # The mirror is left out, or a script that copies its own folder would never finish.
        real = [name for name in os.listdir(folder) if name not in owned and os.path.join(folder, name) != self._root]
        return real + [name for name in sorted(owned) if self._mode(os.path.join(folder, name))]

    def for_opening(self, path: str, flags: int) -> str:
        """Return the path to open in place of `path` for writing with these flags, copying the file if need be."""
        mode = self._mode(path)
        if mode and flags & os.O_CREAT and flags & os.O_EXCL:
            raise _os_error(errno.EEXIST)
        if stat.S_ISDIR(mode) and flags & getattr(os, "O_DIRECTORY", 0) and not self._is_direct(path):
            return self._root  # O_TMPFILE: a file without a name
        if not stat.S_ISREG(mode) and (mode or not flags & os.O_CREAT):
            return self.stored(path)  # a pipe, a device, or an error that the kernel will give
        return self._own(path, needs=path if mode else os.path.dirname(path), content=not flags & os.O_TRUNC)

    def for_making(self, path: str) -> str:
        """Return where in the mirror to create `path`, which must not exist yet."""
        if self._mode(path):
            raise _os_error(errno.EEXIST)
        return self._own(path, needs=os.path.dirname(path))

    def for_linking(self, path: str) -> str:
        """Prepare for a new symbolic link, which may lead to a folder."""
        stored = self.for_making(path)
        self._journal.note(FOLDER_LINK, path)
        return stored

    def for_hard_linking(self, source: str, target: str) -> tuple[str, str]:
        """Return the source and the target to give to `os.link`, both in the mirror."""
        mode = os.lstat(self.stored(source)).st_mode
        stored = self.for_making(target)
        if stat.S_ISDIR(mode):
            raise _os_error(errno.EPERM)
        return self._own(source, needs=os.path.dirname(target)), stored

    def for_altering(self, path: str) -> str:
        """Prepare for a change of mode, times or length.

        It is refused for a real folder, which would be copied whole.
        """
        if not (mode := self._mode(path)):
            raise _os_error(errno.ENOENT)
        if stat.S_ISDIR(mode) and not self._owns(path) and not self._is_direct(path):
            raise _os_error(errno.EACCES)
        return self._own(path, needs=os.path.dirname(path))

    def for_removing(self, path: str, *, folder: bool) -> str:
        """Return the mirror's copy of `path`, which the caller then removes."""
        self._check_removable(path, folder=folder)
        return self._own(path, needs=os.path.dirname(path), content=False)

    def _check_removable(self, path: str, *, folder: bool) -> None:
        """Raise the error that the kernel would, if this file or folder could not be removed."""
        if not (mode := self._mode(path)):
            raise _os_error(errno.ENOENT)
        if stat.S_ISDIR(mode) != folder:
            raise _os_error(errno.ENOTDIR if folder else errno.EISDIR)
        if folder and self.listing(path):
            raise _os_error(errno.ENOTEMPTY)

    def for_renaming(self, source: str, target: str) -> tuple[str, str]:
        """Prepare for a rename. Call `note_names` on the target afterwards."""
        if not (mode := self._mode(source)):
            raise _os_error(errno.ENOENT)
        if source != target and is_within(target, [source]):
            raise _os_error(errno.EINVAL)
        if source != target and is_within(source, [target]):
            raise _os_error(errno.ENOTEMPTY)
        if source != target and self._mode(target):
            self._check_removable(target, folder=stat.S_ISDIR(mode))
        if not os.access(self.stored(os.path.dirname(target)), os.W_OK):
            raise _os_error(errno.EACCES)
        stored = self._own(source, needs=os.path.dirname(source))
        return stored, self._own(target, needs=os.path.dirname(target), content=False)

    def note_names(self, path: str) -> None:
        """Have every process look in the mirror for `path`, and for all that it holds."""
        mode = self._mode(path)
        self._journal.note(FOLDER_LINK if stat.S_ISLNK(mode) else NAME, path)
        for name in self.listing(path) if stat.S_ISDIR(mode) else ():
            self.note_names(os.path.join(path, name))

    def _own(self, path: str, *, needs: str, content: bool = True) -> str:
        """Take `path` into the mirror, if the user could write to `needs`. Without `content`, a file is left empty."""
        if self._is_direct(path) and not self._owns(path):
            return path
        if not self._owns(path):
            if not os.access(self.stored(needs), os.W_OK):
                raise _os_error(errno.EACCES)
            if any(is_within(writable, [path]) for writable in (*self._plan.writable, *self._plan.overlaid)):
                raise _os_error(errno.EACCES)  # it holds a folder that is really written
            os.makedirs(path_under(self._root, os.path.dirname(path)), exist_ok=True)
            self._copy(path, content)
            self._journal.note(OWNED, path)
            self._note_links_above(path)
            self.note_names(path)
        self._journal.note(NAME, path)
        return path_under(self._root, path)

    def _copy(self, path: str, content: bool) -> None:
        """Copy a file, link or folder into the mirror. Without `content`, files are left empty."""
        mode, copy = self._mode(path), path_under(self._root, path)
        if not mode or self._owns(path):
            return
        if stat.S_ISDIR(mode):
            os.makedirs(copy, exist_ok=True)
            for name in os.listdir(path):
                self._copy(os.path.join(path, name), content)
        elif stat.S_ISLNK(mode) or (content and stat.S_ISREG(mode)):
            shutil.copyfile(path, copy, follow_symlinks=False)
        else:
            open(copy, "wb").close()
        shutil.copystat(path, copy, follow_symlinks=False)

    def _note_links_above(self, path: str) -> None:
        """Note the user's links in the folders above `path`, as one such as `latest.pt` may lead to it."""
        for folder in map(str, PurePath(path).parents):
            if folder not in self._searched_for_links:
                self._searched_for_links.add(folder)
                with contextlib.suppress(OSError), os.scandir(folder) as entries:
                    for entry in filter(os.DirEntry.is_symlink, entries):
                        self._journal.note(NAME, entry.path)
