"""The file system as the script should see it, where no overlay can show it so.

The first change to a file copies it into the mirror, a folder laid out like the file system. The mirror then
*owns* that path: whatever is there, or is missing there, is the truth for the path and all below it.
So a delete or a rename really happens, to the copy. All the script's processes share one mirror.
"""

import contextlib
import errno
import os
import shutil
import stat
from pathlib import PurePath

from autotune.runners.guard.journal import FOLDER_LINK, NAME, OWNED, Journal
from autotune.runners.guard.paths import under, within
from autotune.runners.guard.plan import Plan, is_device

_MOST_LINKS = 40


def failure(code: int) -> OSError:
    return OSError(code, os.strerror(code))


class Mirror:
    """Paths are as `resolve` gives them. The methods need the real `os`, and those that change need the journal's lock.

    A `for_...` method prepares for an operation, and returns the path on which to carry it out.
    """

    def __init__(self, plan: Plan, journal: Journal) -> None:
        self._plan, self._root, self._journal = plan, plan.mirror, journal
        self._searched_for_links: set[str] = set()

    def _owns(self, path: str) -> bool:
        while (name := os.path.basename(path)) and name not in self._journal.owned.get(os.path.dirname(path), ()):
            path = os.path.dirname(path)
        return bool(name)

    def _is_direct(self, path: str) -> bool:
        return self._plan.may_change(path) or is_device(path)

    def logical(self, path: str) -> str:
        """The script's name for a path that may lie in the mirror."""
        return path.removeprefix(self._root) or os.sep if within(path, [self._root]) else path

    def stored(self, path: str) -> str:
        """Where the content of `path` is."""
        return under(self._root, path) if self._owns(path) else path

    def _mode(self, path: str) -> int:
        """Zero for what does not exist."""
        try:
            return os.lstat(self.stored(path)).st_mode
        except FileNotFoundError:
            return 0

    def resolve(self, path: str, *, follow: bool) -> str:
        """Resolve an absolute path as the kernel would, if the mirror's changes were real."""
        pending, done, links = list(reversed(PurePath(self.logical(path)).parts)), "", 0
        while pending:
            if done and not stat.S_ISDIR(mode := self._mode(done)):
                raise failure(errno.ENOTDIR if mode else errno.ENOENT)
            part = pending.pop()
            done = os.path.dirname(done) if part == os.pardir else os.path.join(done, part)
            if done == "/proc":  # its links lead to open files, not to names
                return os.path.join(done, *reversed(pending))
            if (pending or follow) and stat.S_ISLNK(self._mode(done)):
                if (links := links + 1) > _MOST_LINKS:
                    raise failure(errno.ELOOP)
                pending += reversed(PurePath(self.logical(os.readlink(self.stored(done)))).parts)
                done = os.path.dirname(done)
        return done

    def is_changed(self, folder: str) -> bool:
        """Whether listing the real folder would mislead."""
        return folder in self._journal.owned or self._owns(folder) or folder == os.path.dirname(self._root)

    def listing(self, folder: str) -> list[str]:
        if self._owns(folder):
            return os.listdir(self.stored(folder))
        owned = self._journal.owned.get(folder, set())
        # The mirror is left out, or a script that copies its own folder would never finish.
        real = [name for name in os.listdir(folder) if name not in owned and os.path.join(folder, name) != self._root]
        return real + [name for name in sorted(owned) if self._mode(os.path.join(folder, name))]

    def for_opening(self, path: str, flags: int) -> str:
        mode = self._mode(path)
        if mode and flags & os.O_CREAT and flags & os.O_EXCL:
            raise failure(errno.EEXIST)
        if stat.S_ISDIR(mode) and flags & getattr(os, "O_DIRECTORY", 0) and not self._is_direct(path):
            return self._root  # O_TMPFILE: a file without a name
        if not stat.S_ISREG(mode) and (mode or not flags & os.O_CREAT):
            return self.stored(path)  # a pipe, a device, or an error that the kernel will give
        return self._own(path, needs=path if mode else os.path.dirname(path), content=not flags & os.O_TRUNC)

    def for_making(self, path: str) -> str:
        if self._mode(path):
            raise failure(errno.EEXIST)
        return self._own(path, needs=os.path.dirname(path))

    def for_linking(self, path: str) -> str:
        """For a new symbolic link, which may lead to a folder."""
        stored = self.for_making(path)
        self._journal.note(FOLDER_LINK, path)
        return stored

    def for_hard_linking(self, source: str, target: str) -> tuple[str, str]:
        mode = os.lstat(self.stored(source)).st_mode
        stored = self.for_making(target)
        if stat.S_ISDIR(mode):
            raise failure(errno.EPERM)
        return self._own(source, needs=os.path.dirname(target)), stored

    def for_altering(self, path: str) -> str:
        """For a change of mode, times or length. One of the user's folders would have to be copied whole."""
        if not (mode := self._mode(path)):
            raise failure(errno.ENOENT)
        if stat.S_ISDIR(mode) and not self._owns(path) and not self._is_direct(path):
            raise failure(errno.EACCES)
        return self._own(path, needs=os.path.dirname(path))

    def for_removing(self, path: str, *, folder: bool) -> str:
        self._check_removable(path, folder=folder)
        return self._own(path, needs=os.path.dirname(path), content=False)

    def _check_removable(self, path: str, *, folder: bool) -> None:
        if not (mode := self._mode(path)):
            raise failure(errno.ENOENT)
        if stat.S_ISDIR(mode) != folder:
            raise failure(errno.ENOTDIR if folder else errno.EISDIR)
        if folder and self.listing(path):
            raise failure(errno.ENOTEMPTY)

    def for_renaming(self, source: str, target: str) -> tuple[str, str]:
        """Call `note_names` on the target afterwards."""
        if not (mode := self._mode(source)):
            raise failure(errno.ENOENT)
        if source != target and within(target, [source]):
            raise failure(errno.EINVAL)
        if source != target and within(source, [target]):
            raise failure(errno.ENOTEMPTY)
        if source != target and self._mode(target):
            self._check_removable(target, folder=stat.S_ISDIR(mode))
        if not os.access(self.stored(os.path.dirname(target)), os.W_OK):
            raise failure(errno.EACCES)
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
                raise failure(errno.EACCES)
            if any(within(free, [path]) for free in (*self._plan.free, *self._plan.covered)):
                raise failure(errno.EACCES)  # it holds a folder that is really written
            os.makedirs(under(self._root, os.path.dirname(path)), exist_ok=True)
            self._copy(path, content)
            self._journal.note(OWNED, path)
            self._note_links_above(path)
            self.note_names(path)
        self._journal.note(NAME, path)
        return under(self._root, path)

    def _copy(self, path: str, content: bool) -> None:
        mode, copy = self._mode(path), under(self._root, path)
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
        """One of the user's links nearby, such as `latest.pt`, may lead to what has changed."""
        for folder in map(str, PurePath(path).parents):
            if folder not in self._searched_for_links:
                self._searched_for_links.add(folder)
                with contextlib.suppress(OSError), os.scandir(folder) as entries:
                    for entry in filter(os.DirEntry.is_symlink, entries):
                        self._journal.note(NAME, entry.path)
