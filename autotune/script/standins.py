"""Where a search's checkpoints go instead, and how the folders that were made for them are taken back."""

import contextlib
import os
import shutil
import stat
from typing import Any

# The real ones: the guard replaces these.
_stat, _mkdir, _unlink, _rename, _rmtree, _os_open = os.stat, os.mkdir, os.unlink, os.rename, shutil.rmtree, os.open


def is_file(path: Any) -> bool:
    try:
        return stat.S_ISREG(_stat(path).st_mode)
    except (OSError, ValueError):
        return False


class StandIns:
    """A mirror of the file system under `scratch`. All the ranks share it."""

    def __init__(self, scratch: str) -> None:
        self._mirror, self._made = os.path.join(scratch, "checkpoints"), os.path.join(scratch, "made")

    def path(self, full: str) -> str:
        drive, rest = os.path.splitdrive(full)
        return os.path.join(self._mirror, drive.replace(":", "").strip("\\") or "root", rest.lstrip(os.sep))

    def new(self, full: str) -> str:
        """The stand-in to write to."""
        os.makedirs(os.path.dirname(path := self.path(full)), exist_ok=True)
        return path

    def move_folder(self, source: str, target: str) -> None:
        if os.path.isdir(self.path(source)):
            self.drop_folder(target)
            _rename(self.path(source), self.new(target))

    def drop_folder(self, full: str) -> None:
        _rmtree(self.path(full), ignore_errors=True)

    def _marker(self, path: Any) -> str:
        found = os.lstat(path)  # by inode, which a rename keeps
        return os.path.join(self._made, f"{found.st_dev}-{found.st_ino}")

    def note_made(self, path: Any) -> None:
        with contextlib.suppress(FileExistsError):
            _mkdir(self._made)
        os.close(_os_open(self._marker(path), os.O_CREAT | os.O_WRONLY))

    def was_made(self, path: Any) -> bool:
        """Whether this run of the script created it."""
        return os.path.lexists(path) and is_file(self._marker(path))

    def take_back(self, folder: str, *, files: bool = True) -> None:
        """Remove a folder that the script made, with the files that it made in it. Anything else keeps it there."""
        if not self.was_made(folder):
            return
        with contextlib.suppress(OSError):
            for name in os.listdir(folder) if files else ():
                if is_file(path := os.path.join(folder, name)) and self.was_made(path):
                    _unlink(path)
            os.rmdir(folder)

    def tidy(self) -> None:
        """A later run could take `step-500/` for the one to resume from, even without its weights."""
        for mirrored, _, names in os.walk(self._mirror, topdown=False):
            drive, _, rest = os.path.relpath(mirrored, self._mirror).partition(os.sep)
            self.take_back(("" if drive == "root" else f"{drive}:") + os.sep + rest, files=bool(names))
