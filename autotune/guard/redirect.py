"""Send the file operations that Python makes to the mirror."""

import contextlib
import functools
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from autotune.guard.mirror import Mirror, MirrorJournal
from autotune.guard.patching import Function, rename_anywhere, replace_everywhere
from autotune.guard.plan import GuardPlan


class _DirEntry:
    """An `os.DirEntry` for a folder that the mirror has changed. A real one would have the mirror's path."""

    def __init__(self, folder: str, prefix: Any, name: Any) -> None:
        self.name, self.path = name, os.path.join(prefix, name)
        self._full = os.path.join(folder, os.fsdecode(name))

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._full, follow_symlinks=follow_symlinks)

    def _mode(self, follow: bool) -> int:
        try:
            return self.stat(follow_symlinks=follow).st_mode
        except FileNotFoundError:
            return 0

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISDIR(self._mode(follow_symlinks))

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISREG(self._mode(follow_symlinks))

    def is_symlink(self) -> bool:
        return stat.S_ISLNK(self._mode(False))

    def is_junction(self) -> bool:
        return False


class _ScandirIterator:
    """What `os.scandir` returns for such a folder."""

    def __init__(self, entries: list[_DirEntry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[_DirEntry]:
        return self

    def __next__(self) -> _DirEntry:
        return next(self._entries)

    def __enter__(self) -> "_ScandirIterator":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_READ_MODES = frozenset({"r", "rb", "rt", "br"})
_getcwd = os.getcwd  # the real one


class Redirect:
    """Wraps `open` and the file functions of `os`, so that they change the mirror and not the user's files."""

    def __init__(self, plan: GuardPlan) -> None:
        self._journal = MirrorJournal(plan.folder)
        self._mirror = Mirror(plan, self._journal)
        self._thread = threading.local()
        self._note_working_folder()

    def _note_working_folder(self) -> None:
        self._works_in_mirror = self._mirror.logical(_getcwd()) != _getcwd()

    def is_untouched(self, path: Any) -> bool:
        """Whether `path` can be read as it is. This is all that reading the data costs, so it makes no system call."""
        journal = self._journal
        if type(path) is not str:
            if isinstance(path, int):
                return True
            path = os.fsdecode(path)
        if os.altsep:
            path = path.replace(os.altsep, os.sep)
        if path.rpartition(os.sep)[2] in journal.names or journal.read != journal.size[0] or self._works_in_mirror:
            return False
        if journal.folder_links and not journal.folder_links.isdisjoint(path.split(os.sep)):
            return False
        # `new/../data` passes through a folder that may be only in the mirror. `../data` does not.
        return os.pardir not in path or os.pardir not in path.lstrip("./\\").split(os.sep)

    def _busy(self) -> bool:
        """Whether this thread is inside a wrapper already, and so needs the real functions."""
        return getattr(self._thread, "busy", False)

    @contextlib.contextmanager
    def _working(self, *named: Any, changes: bool = False) -> Iterator[None]:
        """Make the wrappers pass calls through in the block, and make its errors name the script's own paths."""
        self._thread.busy = True
        try:
            self._journal.catch_up()
            with self._journal.locked() if changes else contextlib.nullcontext():
                yield
        except OSError as error:
            shown = [path if isinstance(path, int) else os.fspath(path) for path in named]
            raise OSError(error.errno, error.strerror, *shown[:1], None, *shown[1:]) from None
        finally:
            self._thread.busy = False

    def _resolve(self, path: Any, folder: int | None = None, follow: bool = True) -> str:
        """Return the real, absolute path of a path or descriptor, which may be relative to the descriptor `folder`."""
        path = _path_of(path) if isinstance(path, int) else os.fsdecode(path)
        if not path:
            os.stat(path)  # raises
        if not os.path.isabs(path):
            path = os.path.join(_getcwd() if folder is None else _path_of(folder), path)
        return self._mirror.resolve(path, follow=follow)

    def for_reading(self, path: Any) -> Any:
        """Return the path to give native code that reads a file."""
        if self._busy() or self.is_untouched(path):
            return path
        with self._working(path):
            return self._mirror.stored(self._resolve(path))

    def for_writing(self, path: Any) -> Any:
        """Return the path to give native code that writes a whole file."""
        if self._busy():
            return path
        with self._working(path, changes=True):
            return self._mirror.for_opening(self._resolve(path), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)

    def _wrap_reader(self, real: Function, follows: bool = True) -> Function:
        """Wrap a function that only reads a path, such as `os.stat`, so that it sees the mirror's copy."""

        def read(path: Any, *arguments: Any, **options: Any) -> Any:
            if self.is_untouched(path) or self._busy():
                return real(path, *arguments, **options)
            with self._working(path):
                found = self._resolve(path, options.pop("dir_fd", None), options.get("follow_symlinks", follows))
                stored = self._mirror.stored(found) + (os.sep if os.fsdecode(path).endswith(os.sep) else "")
                return real(os.fsencode(stored) if isinstance(path, bytes) else stored, *arguments, **options)

        return read

    def _wrap_access(self, real: Function) -> Function:
        """Wrap `os.access`, which returns False where other readers raise."""
        read = self._wrap_reader(real)

        def access(path: Any, *arguments: Any, **options: Any) -> Any:
            with contextlib.suppress(OSError):
                return read(path, *arguments, **options)
            return False

        return access

    def _wrap_changer(self, real: Function, prepare: Callable[[str], str], follows: bool = False) -> Function:
        """Wrap a function that changes one path, so that it acts on the copy that `prepare` returns."""

        def change(path: Any, *arguments: Any, **options: Any) -> Any:
            if isinstance(path, int) or self._busy():
                return real(path, *arguments, **options)
            with self._working(path, changes=True):
                follow = follows and options.get("follow_symlinks", True)
                return real(prepare(self._resolve(path, options.pop("dir_fd", None), follow)), *arguments, **options)

        return change

    def _wrap_os_open(self, real: Function) -> Function:
        """Wrap `os.open`, so that it writes to the mirror and reads what was written there."""

        def open_descriptor(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
            writes = bool(flags & _WRITING)
            if self._busy() or (not writes and self.is_untouched(path)):
                return real(path, flags, mode, dir_fd=dir_fd)
            with self._working(path, changes=writes):
                found = self._resolve(path, dir_fd, not flags & (os.O_EXCL | getattr(os, "O_NOFOLLOW", 0)))
                stored = self._mirror.for_opening(found, flags) if writes else self._mirror.stored(found)
            with self._working(path):  # without the lock: opening a pipe waits for its other end
                return real(stored, flags, mode)

        return open_descriptor

    def _wrap_open(self, real: Function) -> Function:
        """Wrap `open`, so that it goes through the wrapped `os.open` unless it reads an untouched file."""
        is_untouched = self.is_untouched

        def opener(path: Any, flags: int) -> int:
            return os.open(path, flags, 0o666)

        def open_file(file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
            if mode in _READ_MODES and is_untouched(file):
                return real(file, mode, *arguments, **options) if arguments or options else real(file, mode)
            if len(arguments) < 6 and not options.get("opener"):  # the script's own opener calls `os.open`
                options["opener"] = opener
            return real(file, mode, *arguments, **options)

        return open_file

    def _wrap_symlink(self, real: Function) -> Function:
        """Wrap `os.symlink`, so that the link is made in the mirror."""

        def symlink(src: Any, dst: Any, *arguments: Any, **options: Any) -> Any:
            def make(path: Any, **rest: Any) -> Any:
                return real(src, path, *arguments, **rest)

            return self._wrap_changer(make, self._mirror.for_linking)(dst, **options)

        return symlink

    def _wrap_pair(self, real: Function, carry_out: Callable[[Function, str, str], None]) -> Function:
        """Wrap a function of a source and a target, such as `os.rename`, which `carry_out` does in the mirror."""

        def change(src: Any, dst: Any, **options: Any) -> Any:
            if self._busy():
                return real(src, dst, **options)
            with self._working(src, dst, changes=True):
                source = self._resolve(src, options.get("src_dir_fd"), follow=False)
                target = self._resolve(dst, options.get("dst_dir_fd"), follow=False)
                carry_out(real, source, target)
                return self._mirror.note_names(target)

        return change

    def _rename(self, real: Function, source: str, target: str) -> None:
        rename_anywhere(real, *self._mirror.for_renaming(source, target))

    def _link(self, real: Function, source: str, target: str) -> None:
        real(*self._mirror.for_hard_linking(source, target), follow_symlinks=False)

    def _wrap_lister(self, real: Function, scans: bool) -> Function:
        """Wrap `os.listdir`, or with `scans` `os.scandir`, so that it lists the mirror's changes too."""

        def list_folder(path: Any = None) -> Any:
            if self._busy():
                return real(path)
            with self._working(given := os.curdir if path is None else path):
                folder = self._resolve(given)
                if not self._mirror.is_changed(folder) and (isinstance(given, int) or self.is_untouched(given)):
                    return real(path)
                names = self._mirror.listing(folder)
            prefix: Any = "" if isinstance(given, int) else os.fspath(given)
            typed = [os.fsencode(name) if isinstance(prefix, bytes) else name for name in names]
            return _ScandirIterator([_DirEntry(folder, prefix, name) for name in typed]) if scans else typed

        return list_folder

    def _wrap_chdir(self, real: Function) -> Function:
        """Wrap `os.chdir`, so that it can enter a folder that exists only in the mirror."""
        read = self._wrap_reader(real)

        def chdir(path: Any) -> None:
            read(path)
            self._note_working_folder()

        return chdir

    def install(self) -> None:
        """Put the wrappers in place of the real functions."""
        mirror, partial = self._mirror, functools.partial
        wrappers: dict[tuple[str, ...], Callable[[Function], Function]] = {
            ("stat", "statvfs", "getxattr", "listxattr"): self._wrap_reader,
            ("lstat", "readlink"): partial(self._wrap_reader, follows=False),
            ("access",): self._wrap_access,
            ("open",): self._wrap_os_open,
            ("listdir",): partial(self._wrap_lister, scans=False),
            ("scandir",): partial(self._wrap_lister, scans=True),
            ("chdir",): self._wrap_chdir,
            ("getcwd",): lambda real: lambda: mirror.logical(real()),
            ("mkdir", "mkfifo"): partial(self._wrap_changer, prepare=mirror.for_making),
            ("symlink",): self._wrap_symlink,
            ("link",): partial(self._wrap_pair, carry_out=self._link),
            ("rename", "replace"): partial(self._wrap_pair, carry_out=self._rename),
            ("unlink", "remove"): partial(self._wrap_changer, prepare=partial(mirror.for_removing, folder=False)),
            ("rmdir",): partial(self._wrap_changer, prepare=partial(mirror.for_removing, folder=True)),
            ("chmod", "chown", "utime", "truncate", "setxattr", "removexattr", "chflags"): partial(
                self._wrap_changer, prepare=mirror.for_altering, follows=True
            ),
        }
        reals = {getattr(os, name): wrap for names, wrap in wrappers.items() for name in names if hasattr(os, name)}
        replace_everywhere({real: wrap(real) for real, wrap in (reals | {open: self._wrap_open}).items()})


def _path_of(descriptor: int) -> str:
    """Return the path of an open descriptor."""
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).partition(b"\0")[0])
    return os.readlink(f"/proc/self/fd/{descriptor}")
