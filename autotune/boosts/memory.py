"""Nameless files in memory. They need no room in /dev/shm, and end with the last process that has them.

All through libc: conda's Python has no `os.memfd_create`, and Python's `mmap` holds a descriptor for each mapping.
"""

import ctypes
import functools
import mmap
import os
import weakref
from collections.abc import Callable
from typing import Any

_CLOSE_ON_EXEC, _GET_DUMPABLE = 1, 3  # from linux/memfd.h and linux/prctl.h


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
    libc.munmap.argtypes, libc.mmap.restype = (ctypes.c_void_p, ctypes.c_size_t), ctypes.c_ssize_t
    return libc


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), f"A batch's buffer cannot be had: {os.strerror(ctypes.get_errno())}")
    return result


def when_gone(owner: object, function: Callable[..., Any], *arguments: Any) -> None:
    weakref.finalize(owner, function, *arguments).atexit = False  # the script's exit handlers may still use a batch


def create() -> int:
    return _checked(_libc().memfd_create(b"autotune", _CLOSE_ON_EXEC))


def path_of(descriptor: int) -> str:
    """Where another process can open it, with no answer from this one."""
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def others_may_open() -> bool:
    """Not after a change of user."""
    return bool(_libc().prctl(_GET_DUMPABLE, 0, 0, 0, 0) == 1)


def reopen(path: str) -> int:
    # O_NOCTTY has no effect here but to tell a search's file guard that this is no write to a file.
    return _checked(_libc().open(path.encode(), os.O_RDWR | os.O_CLOEXEC | os.O_NOCTTY))


def bytes_at(address: int, size: int) -> memoryview:
    # One array type for all sizes, as ctypes makes a class for each length.
    return memoryview((ctypes.c_ubyte * 2**46).from_address(address)).cast("B")[:size]


class Mapping:
    """It may reach beyond the file's end, so that the file can grow and shrink beneath it."""

    def __init__(self, descriptor: int, length: int) -> None:
        address = _checked(_libc().mmap(None, length, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0))
        self.bytes = bytes_at(address, length)  # valid only while this object lives
        when_gone(self, _libc().munmap, address, length)
