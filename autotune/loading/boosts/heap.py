"""Make a worker keep the memory that it frees. Otherwise glibc returns it, and each batch faults its pages in again."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's names for them
_KEPT = 2**30  # bytes; the heap never grows beyond what a batch has needed
_LARGEST = 2**25  # glibc takes no larger block from the heap


def is_supported() -> bool:
    return platform.libc_ver()[0] == "glibc"


def start(_: object) -> None:
    """Tell glibc's malloc to keep freed memory, so that each batch does not fault its pages in again."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MMAP_THRESHOLD, _LARGEST)
    mallopt(_TRIM_THRESHOLD, _KEPT)
