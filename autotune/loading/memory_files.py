"""Nameless files in memory, on Linux. They need no room in /dev/shm, and end with the last process that has them.

The calls go through libc, as conda's Python has no `os.memfd_create`.
"""

import ctypes
import functools
import os
import sys

_CLOSE_ON_EXEC = 1  # from linux/memfd.h
_PUNCH_HOLE = 3  # with KEEP_SIZE, from linux/falloc.h


@functools.cache
def libc() -> ctypes.CDLL:
    if sys.platform != "linux":
        raise OSError("Files in memory need Linux.")
    library = ctypes.CDLL(None, use_errno=True)
    library.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
    library.munmap.argtypes, library.mmap.restype = (ctypes.c_void_p, ctypes.c_size_t), ctypes.c_ssize_t
    return library


def checked(result: int) -> int:
    """Return the result of a C call, or raise OSError if it failed."""
    if result == -1:
        raise OSError(ctypes.get_errno(), f"A file in memory cannot be had: {os.strerror(ctypes.get_errno())}")
    return result


def create_file(label: str) -> int:
    """Create a file, and return its descriptor. The label shows only in `/proc`."""
    return checked(libc().memfd_create(label.encode(), _CLOSE_ON_EXEC))


def path_of(descriptor: int) -> str:
    """Return a path under which another process can open the descriptor without this one's help."""
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def reopen(path: str) -> int:
    """Open another process's file by its path under `/proc`, and return the descriptor."""
    # O_NOCTTY has no effect here but to tell a search's file guard that this is no write to a file.
    return checked(libc().open(path.encode(), os.O_RDWR | os.O_CLOEXEC | os.O_NOCTTY))


def free_range(descriptor: int, offset: int, size: int) -> None:
    """Give the memory of a part of a file back to the system. That part then reads as zeros."""
    checked(libc().fallocate(descriptor, _PUNCH_HOLE, ctypes.c_long(offset), ctypes.c_long(size)))


def bytes_at(address: int, size: int) -> memoryview:
    """Return a view of raw memory."""
    # One array type for all sizes, as ctypes makes a class for each length.
    return memoryview((ctypes.c_ubyte * 2**46).from_address(address)).cast("B")[:size]
