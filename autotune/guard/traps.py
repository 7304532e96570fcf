"""Show the supervisor each system call that is about to change a file, through a seccomp filter.

Landlock lets changes to a file's mode, owner, times and length through, so those are refused here. So are all changes
to data in /dev/shm, which Landlock must leave open for batches. The supervisor only watches the other calls, to learn
which paths Landlock refuses. Reading is never held up, and handing batches over only if /dev/shm holds data.
"""

import contextlib
import ctypes
import errno
import itertools
import os
import platform
import select
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from autotune.guard.landlock import libc_call, syscall
from autotune.guard.plan import is_within


class _Target(NamedTuple):
    """Which of a call's arguments name a file."""

    descriptor: int | None = None
    path: int | None = None
    flags: int | None = None
    follows: bool = True


class Rules(NamedTuple):
    """What the supervisor does with a trapped call."""

    may_change: Callable[[str], bool]
    on_refusal: Callable[[str], None]  # is told each path that may not be changed
    staged: Sequence[str] = ()  # the user's data in /dev/shm


_PATH, _PATH_AT, _OPEN_FILE = _Target(path=0), _Target(0, 1), _Target(descriptor=0)
_NAME, _NAME_AT = _Target(path=0, follows=False), _Target(0, 1, follows=False)
# A call's number on x86-64 and on Arm, and its targets.
_DECIDED = {
    "truncate": (76, 45, [_PATH]),
    "chmod": (90, None, [_PATH]),
    "fchmod": (91, 52, [_OPEN_FILE]),
    "fchmodat": (268, 53, [_PATH_AT]),
    "fchmodat2": (452, 452, [_Target(0, 1, flags=3)]),
    "chown": (92, None, [_PATH]),
    "lchown": (94, None, [_NAME]),
    "fchown": (93, 55, [_OPEN_FILE]),
    "fchownat": (260, 54, [_Target(0, 1, flags=4)]),
    "utime": (132, None, [_PATH]),
    "utimes": (235, None, [_PATH]),
    "futimesat": (261, None, [_PATH_AT]),
    "utimensat": (280, 88, [_Target(0, 1, flags=3)]),
    "setxattr": (188, 5, [_PATH]),
    "lsetxattr": (189, 6, [_NAME]),
    "fsetxattr": (190, 7, [_OPEN_FILE]),
    "setxattrat": (463, 463, [_Target(0, 1, flags=2)]),
    "removexattr": (197, 14, [_PATH]),
    "lremovexattr": (198, 15, [_NAME]),
    "fremovexattr": (199, 16, [_OPEN_FILE]),
    "removexattrat": (466, 466, [_Target(0, 1, flags=2)]),
}
_WATCHED = {
    "unlink": (87, None, [_NAME]),
    "open": (2, None, [_PATH]),
    "openat": (257, 56, [_PATH_AT]),
    "creat": (85, None, [_PATH]),
    "mkdir": (83, None, [_NAME]),
    "mkdirat": (258, 34, [_NAME_AT]),
    "rmdir": (84, None, [_NAME]),
    "unlinkat": (263, 35, [_NAME_AT]),
    "symlink": (88, None, [_Target(path=1, follows=False)]),
    "symlinkat": (266, 36, [_Target(1, 2, follows=False)]),
    "rename": (82, None, [_NAME, _Target(path=1, follows=False)]),
    "renameat": (264, 38, [_NAME_AT, _Target(2, 3, follows=False)]),
    "renameat2": (316, 276, [_NAME_AT, _Target(2, 3, follows=False)]),
}
_CALLS = _DECIDED | _WATCHED
# For each processor: its column above, its number in linux/audit.h, and its `seccomp` call.
_PROCESSORS = {"x86_64": (0, 0xC000003E, 317), "aarch64": (1, 0xC00000B7, 277)}

# From linux/filter.h, linux/seccomp.h and fcntl.h.
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER, _PROCESSOR, _SECOND_ARGUMENT, _THIRD_ARGUMENT = 0, 4, 24, 32
_ALLOW, _ASK, _FAIL = 0x7FFF0000, 0x7FC00000, 0x50000
_OPENAT2 = 437
_SET_FILTER, _KEEP_SPECULATION, _NEW_LISTENER, _CONTINUE = 1, 4, 8, 1
_RECEIVE, _ANSWER = 0xC0502100, 0xC0182101
_QUESTION = struct.Struct("=QIIiIQ6Q")
_WORKING_FOLDER, _NO_FOLLOW = -100, 0x100
_LONGEST_PATH = 4096
_MEMORY_FILE = "/memfd:"  # how Linux names a file from memfd_create, which is in no folder


def _names() -> dict[int, str]:
    """Return the names of the trapped calls, by their numbers on this processor."""
    column = _PROCESSORS[platform.machine()][0]
    return {number: name for name, row in _CALLS.items() if isinstance(number := row[column], int)}


def _filter(spares_batches: bool) -> bytes:
    """Assemble the program that the kernel runs for each system call. It may let the calls for batches pass unseen."""
    numbers = {name: number for number, name in _names().items()}
    if spares_batches:
        del numbers["unlink" if "unlink" in numbers else "unlinkat"]  # it removes a batch's shared memory
    unwatched = "allow" if spares_batches else "ask"
    # Each row is: operation, value, and the part to go to if true and if false. None is the next row.
    parts: dict[str, list[tuple[int, int, str | None, str | None]]] = {
        "start": [
            (_LOAD, _PROCESSOR, None, None),
            (_IF_EQUAL, _PROCESSORS[platform.machine()][1], None, "allow"),
            (_LOAD, _NUMBER, None, None),
            *((_IF_EQUAL, numbers.pop(name), name, None) for name in ("openat", "open") if name in numbers),
            *((_IF_EQUAL, number, "ask", None) for number in numbers.values()),
            (_IF_EQUAL, _OPENAT2, "missing", "allow"),  # a filter cannot read its flags; callers then use `openat`
        ],
        "open": [(_LOAD, _SECOND_ARGUMENT, None, None), (_IF_ANY_BIT, 0, "flags", "flags")],
        "openat": [(_LOAD, _THIRD_ARGUMENT, None, None)],
        "flags": [
            (_IF_ANY_BIT, os.O_WRONLY | os.O_RDWR, "writing", None),
            (_IF_ANY_BIT, os.O_TRUNC, "refuse", None),  # Linux would empty a file that is opened for reading
            (_IF_ANY_BIT, os.O_CREAT, "ask", "allow"),
        ],
        # Shared memory is opened with O_NOFOLLOW, or a boost's with O_NOCTTY, and is new or not to be created.
        "writing": [
            (_IF_ANY_BIT, os.O_NOFOLLOW | os.O_NOCTTY, None, "ask"),
            (_IF_ANY_BIT, os.O_EXCL, unwatched, None),
            (_IF_ANY_BIT, os.O_CREAT, "ask", unwatched),
        ],
        "allow": [(_RETURN, _ALLOW, None, None)],
        "ask": [(_RETURN, _ASK, None, None)],
        "refuse": [(_RETURN, _FAIL | errno.EACCES, None, None)],
        "missing": [(_RETURN, _FAIL | errno.ENOSYS, None, None)],
    }
    starts = dict(zip(parts, itertools.accumulate(map(len, parts.values()), initial=0), strict=False))
    return b"".join(
        struct.pack("=HBBI", operation, *(starts[to] - place - 1 if to else 0 for to in jumps), value)
        for place, (operation, value, *jumps) in enumerate(itertools.chain(*parts.values()))
    )


def intercept(rules: Rules) -> int:
    """Trap the calls of this thread and of the processes that it starts. Returns the descriptor for `serve`."""
    program = ctypes.create_string_buffer(rows := _filter(spares_batches=not rules.staged))
    header = struct.pack("HP", len(rows) // 8, ctypes.addressof(program))
    return syscall(_PROCESSORS[platform.machine()][2], _SET_FILTER, _NEW_LISTENER | _KEEP_SPECULATION, header)


def serve(listener: int, rules: Rules) -> None:
    """Answer the calls until the last process that could make one has gone."""
    names, waiting = _names(), select.poll()
    waiting.register(listener, select.POLLIN)
    while waiting.poll()[0][1] & select.POLLIN:
        question = ctypes.create_string_buffer(_QUESTION.size)
        with contextlib.suppress(FileNotFoundError, InterruptedError):  # the caller has gone, or will ask again
            libc_call("ioctl", listener, _RECEIVE, ctypes.addressof(question))
            ticket, pid, _, number, _, _, *arguments = _QUESTION.unpack(question.raw)
            error = errno.EACCES if _is_refused(names[number], pid, arguments, rules) else 0
            libc_call("ioctl", listener, _ANSWER, struct.pack("=QqiI", ticket, 0, -error, 0 if error else _CONTINUE))


def _is_refused(name: str, pid: int, arguments: list[int], rules: Rules) -> bool:
    """Report the paths that a call may not change, and return whether it is for the supervisor to refuse the call."""
    try:
        paths = [_path_of(pid, target, arguments) for target in _CALLS[name][2]]
    except OSError:
        return name in _DECIDED
    files = [path for path in paths if os.path.isabs(path) and not path.startswith(_MEMORY_FILE)]
    barred = [path for path in files if not rules.may_change(path)]
    if name.startswith("mkdir") and any(map(os.path.lexists, barred)):
        return False  # it fails anyway, with the error that `makedirs` expects
    for path in barred:
        rules.on_refusal(path)
    return any(name in _DECIDED or is_within(path, rules.staged) for path in barred)


def _path_of(pid: int, target: _Target, arguments: list[int]) -> str:
    """Return the real path of the file that a call is about. That of a pipe or a socket is not absolute."""
    descriptor = _WORKING_FOLDER if target.descriptor is None else ctypes.c_int(arguments[target.descriptor]).value
    start = f"/proc/{pid}/cwd" if descriptor == _WORKING_FOLDER else f"/proc/{pid}/fd/{descriptor}"
    name = ""
    if target.path is not None and arguments[target.path]:
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            text = os.pread(memory.fileno(), _LONGEST_PATH, arguments[target.path]).partition(b"\0")[0]
        name = os.fsdecode(text)
    if not name:
        return os.readlink(start)
    for own in ("/proc/self/fd/", "/dev/fd/"):
        name = name.replace(own, f"/proc/{pid}/fd/")
    folder, last = os.path.split(path := os.path.join(start, name))
    follows = target.follows and (target.flags is None or not arguments[target.flags] & _NO_FOLLOW)
    if follows or last in ("", os.curdir, os.pardir):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(folder), last)
