"""Linux system calls that Python has no function for."""

import ctypes
import functools
import os
from typing import Any


@functools.cache
def _libc() -> Any:
    return ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: int | str | bytes | None) -> int:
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
    return call("syscall", number, *arguments)
