"""Mount overlays in a private namespace, so that every write succeeds and none reaches the real folder."""

import contextlib
import os
import shutil
import struct
from pathlib import Path

from autotune.guard.landlock import libc_call, syscall
from autotune.guard.plan import SHARED_MEMORY, path_under

# From sched.h and linux/mount.h.
_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_RECEIVE_ONLY = 0x80000 | 0x4000  # later mounts, as by autofs, still arrive, and ours do not leave
_OPEN_TREE, _MOVE_MOUNT, _FS_OPEN, _FS_CONFIG, _FS_MOUNT, _SET_ATTRIBUTES = 428, 429, 430, 431, 432, 442
_SET_FLAG, _SET_TEXT, _CREATE = 0, 1, 6
_HERE, _EMPTY_PATH, _RECURSIVE, _FROM_DESCRIPTOR = -100, 0x1000, 0x8000, 4
_CLONE = _CLOSE_ON_EXEC = _READ_ONLY = 1
_DETACH = 2


def stable_path(path: str) -> str:
    """Return a path that goes on leading to what `path` is now, whatever is mounted over it later."""
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"


def enter_namespace() -> None:
    """Give this process mounts of its own. It must have one thread."""
    user, group = os.geteuid(), os.getegid()
    try:
        # Tried first for root, who in a user namespace could no longer read other users' files.
        libc_call("unshare", _NEW_MOUNTS)
    except PermissionError:
        libc_call("unshare", _NEW_MOUNTS | _NEW_USER)
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            Path("/proc/self", name).write_text(text)
    libc_call("mount", None, "/", None, _RECEIVE_ONLY, None)


def _new(kind: str, **options: str | None) -> int:
    """Create a file system that is not attached anywhere yet, and return its descriptor."""
    context = syscall(_FS_OPEN, kind, _CLOSE_ON_EXEC)
    for name, value in options.items():
        syscall(_FS_CONFIG, context, _SET_FLAG if value is None else _SET_TEXT, name, value, 0)
    syscall(_FS_CONFIG, context, _CREATE, None, None, 0)
    mount = syscall(_FS_MOUNT, context, _CLOSE_ON_EXEC, 0)
    os.close(context)
    return mount


def _attach(mount: int, path: str) -> None:
    """Mount a detached mount at `path`, and close its descriptor."""
    try:
        syscall(_MOVE_MOUNT, mount, "", _HERE, path, _FROM_DESCRIPTOR)
    finally:
        os.close(mount)


def show_again(source: str, path: str, *, writable: bool) -> None:
    """Put the real file or folder `source` at `path`, which a mount has covered."""
    mount = syscall(_OPEN_TREE, _HERE, source, _CLONE | os.O_CLOEXEC | _RECURSIVE)
    if not writable:
        attributes = struct.pack("=4Q", _READ_ONLY, 0, 0, 0)
        syscall(_SET_ATTRIBUTES, mount, "", _EMPTY_PATH | _RECURSIVE, attributes, len(attributes))
    _attach(mount, path)


def hide(folder: str) -> None:
    """Mount an empty file system over the folder."""
    _attach(_new("tmpfs", size="4096"), folder)


def mount_tmpfs(folder: str, size: int) -> None:
    """Mount a file system in memory, of at most `size` bytes, on the folder."""
    _attach(_new("tmpfs", size=str(size)), folder)


def detach(path: str) -> None:
    libc_call("umount2", path, _DETACH)


def cover(folder: str, layers: str) -> None:
    """Mount an overlay on `folder`. What is written to it goes to the same path under `layers`/upper."""
    upper, work = (path_under(os.path.join(layers, part), folder) for part in ("upper", "work"))
    for each in (upper, work):
        os.makedirs(each, exist_ok=True)
    shutil.copystat(folder, upper)  # the overlay's top folder shows the upper one's mode and times
    parts = {"lowerdir": stable_path(folder), "upperdir": stable_path(upper), "workdir": stable_path(work)}
    _attach(_new("overlay", **parts, userxattr=None), folder)


def replace_shared_memory() -> None:
    """Mount a /dev/shm that ends with the namespace. What the real one holds, such as data, can still be read."""
    real, names = stable_path(SHARED_MEMORY), os.listdir(SHARED_MEMORY)
    mount_tmpfs(SHARED_MEMORY, max(1, shutil.disk_usage(SHARED_MEMORY).free))
    for name in names:
        source, path = os.path.join(real, name), os.path.join(SHARED_MEMORY, name)
        with contextlib.suppress(OSError):  # other programs' files come and go
            if os.path.islink(source):
                os.symlink(os.readlink(source), path)
                continue
            if os.path.isdir(source):
                os.mkdir(path)
            else:
                Path(path).touch()
            show_again(source, path, writable=False)
