"""Shared memory that a worker lends to the training process, and uses again once that has let go of it.

A buffer is a nameless file in memory, so it needs no room in /dev/shm and ends with the last process that has it.
The borrower opens it through /proc, which needs no answer from a busy worker, and locks it. The kernel keeps that lock
for as long as any process has the borrower's mapping, a forked one included.
"""

import ctypes
import fcntl
import functools
import mmap
import os
import weakref
from collections.abc import Callable
from typing import NamedTuple

from autotune import limits

_HEADER = 64  # bytes, which keeps torch's alignment. The first is set while the buffer is on its way
_TIGHT = 0.9  # a buffer is cut to size for less than this share of it, as the loop may keep it
_MOST = 256  # buffers that a process has open
_FILES_SHARE = 8  # and they are at most one part in so many of its descriptors
_CLOSE_ON_EXEC, _GET_DUMPABLE = 1, 3  # from linux/memfd.h and linux/prctl.h

_libc = functools.cache(lambda: ctypes.CDLL(None, use_errno=True))


def _checked(descriptor: int) -> int:
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"A batch's buffer cannot be opened: {os.strerror(ctypes.get_errno())}")
    return descriptor


def most_open() -> int:
    return min(_MOST, (limits.open_files() or _MOST * _FILES_SHARE) // _FILES_SHARE)


class Loan(NamedTuple):
    """What travels to the training process in a buffer's place."""

    path: str
    inode: int
    size: int

    def take(self) -> memoryview:
        # Past a search's file guard, which would take it for a write: O_NOCTTY has no effect but to tell it that.
        descriptor = _checked(_libc().open(self.path.encode(), os.O_RDWR | os.O_CLOEXEC | os.O_NOCTTY))
        try:
            if os.fstat(descriptor).st_ino != self.inode:
                raise FileNotFoundError(f"The worker that had {self.path} is gone.")
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            memory = mmap.mmap(descriptor, _HEADER + self.size)
        finally:
            os.close(descriptor)
        memory[0] = 0
        return memoryview(memory)[_HEADER:]


class Buffer:
    def __init__(self, size: int) -> None:
        # Through libc, as conda's Python is built without os.memfd_create.
        descriptor = _checked(_libc().memfd_create(b"autotune", _CLOSE_ON_EXEC))
        self._descriptor, self._inode, self.size = descriptor, os.fstat(descriptor).st_ino, size
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, _HEADER + size)
        self._memory = mmap.mmap(descriptor, 0)
        self._view: Callable[[], memoryview | None] = lambda: None

    @property
    def capacity(self) -> int:
        return len(self._memory) - _HEADER

    def use(self, size: int) -> memoryview:
        """Its memory. The buffer is busy for as long as this view lives."""
        if not _TIGHT * self.capacity <= size <= self.capacity:
            self._memory.resize(_HEADER + size)
        view = memoryview(self._memory)[_HEADER : _HEADER + size]
        self.size, self._view = size, weakref.ref(view)
        return view

    def lend(self) -> Loan:
        self._memory[0] = 1
        return Loan(f"/proc/{os.getpid()}/fd/{self._descriptor}", self._inode, self.size)

    def is_free(self) -> bool:
        if self._memory[0] or self._view() is not None:
            return False
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        return True


class Pool:
    """One worker's buffers. It never waits for one: where none is free, it makes another."""

    def __init__(self) -> None:
        self._busy, self._free, self._most = list[Buffer](), list[Buffer](), most_open()

    def collect(self) -> None:
        """Take back what has been let go. Call it once for each batch."""
        busy, self._busy = self._busy, []
        for buffer in busy:
            (self._free if buffer.is_free() else self._busy).append(buffer)

    @property
    def is_spent(self) -> bool:
        return len(self._busy) >= self._most

    def get(self, size: int) -> tuple[Buffer, memoryview]:
        # One of another magnitude would lose its pages, and is probably wanted for this batch's other tensors.
        alike = (each for each in self._free if size / 2 <= each.capacity <= 2 * size)
        buffer = min(alike, key=lambda each: (each.capacity < size, abs(each.capacity - size)), default=None)
        if buffer:
            self._free.remove(buffer)
        elif len(self._free) > len(self._busy):
            del self._free[0]  # sizes have moved on, and the pool must not grow with each new one
        self._busy.append(buffer := buffer or Buffer(size))
        return buffer, buffer.use(size)


def lending_works() -> bool:
    """Tries it, as sandboxes differ in what they have of /proc and of locks."""
    buffer = Buffer(1)
    borrowed = buffer.lend().take()
    is_held = not buffer.is_free()
    del borrowed
    is_open_to_others = _libc().prctl(_GET_DUMPABLE, 0, 0, 0, 0) == 1  # a change of user ends that
    return is_held and buffer.is_free() and is_open_to_others
