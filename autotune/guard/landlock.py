"""Have the kernel refuse to write, create, rename or delete anything outside some folders."""

import contextlib
import ctypes
import functools
import os
import stat
import struct
from collections.abc import Iterable
from typing import Any


@functools.cache
def _libc() -> Any:
    return ctypes.CDLL(None, use_errno=True)


def libc_call(function: str, *arguments: int | str | bytes | None) -> int:
    """Call a function of the C library, and raise OSError if it fails."""
    converted = [
        ctypes.c_long(each) if isinstance(each, int) else os.fsencode(each) if isinstance(each, str) else each
        for each in arguments
    ]
    result: int = getattr(_libc(), function)(*converted)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def syscall(number: int, *arguments: int | str | bytes | None) -> int:
    """Make a Linux system call that Python has no function for."""
    return libc_call("syscall", number, *arguments)


# From linux/landlock.h and linux/prctl.h.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_NO_NEW_PRIVILEGES = 38
_WRITE_FILE, _REMOVE_FILE, _MAKE_FILE, _REFER, _TRUNCATE = (1 << bit for bit in (1, 5, 8, 13, 14))
_MAKE_OR_REMOVE_ANYTHING = sum(1 << bit for bit in range(4, 13))

# GPU drivers write to /dev and /proc, and workers hand batches over in /dev/shm.
_SYSTEM = {"/dev": _WRITE_FILE | _TRUNCATE, "/proc": _WRITE_FILE | _TRUNCATE, "/dev/shm": _MAKE_FILE | _REMOVE_FILE}


def restrict(writable: Iterable[str], *, truncation: bool = True) -> None:
    """Restrict this thread, and every process that it starts, for good. Reading is not restricted.

    Guarding `truncation` slows every open, also for reading, so it is left to the traps where they work.
    """
    version = syscall(_CREATE_RULESET, None, 0, _ASK_VERSION)
    handled = _WRITE_FILE | _MAKE_OR_REMOVE_ANYTHING
    if version >= 2:
        handled |= _REFER
    if version >= 3 and truncation:
        handled |= _TRUNCATE
    ruleset = syscall(_CREATE_RULESET, struct.pack("=Q", handled), 8, 0)
    for path, rights in (_SYSTEM | dict.fromkeys(writable, handled)).items():
        with contextlib.suppress(FileNotFoundError, PermissionError):
            _allow(ruleset, path, rights & handled)
    libc_call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    syscall(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _allow(ruleset: int, path: str, rights: int) -> None:
    """Add a rule that grants `rights` at and below `path`."""
    descriptor = os.open(path, os.O_PATH)
    if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
        rights &= _WRITE_FILE | _TRUNCATE
    syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
    os.close(descriptor)
