"""Shared-memory buffers that a worker lends to the training process, and uses again once that has let go of them.

A buffer is a nameless file in memory, whose first byte says who is using it. Both sides keep it mapped, as mapping
costs about as much as copying. That goes through libc, since `mmap.mmap` holds a descriptor for each mapping.
"""

import mmap
import os
import resource
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from autotune.loading.memory_files import bytes_at, checked, create_file, libc, path_of, reopen
from autotune.loading.torch_internals import forget_freed_storages
from autotune.profiles import limits

_GET_DUMPABLE = 3  # from linux/prctl.h


def on_release(owner: object, function: Callable[..., Any], *arguments: Any) -> None:
    """Call `function` when `owner` is garbage collected, but not at exit."""
    weakref.finalize(owner, function, *arguments).atexit = False  # the script's exit handlers may still use a batch


def may_lend() -> bool:
    """Whether this process can lend buffers now. A script can change that at any time, so ask for each batch.

    After a change of user, others cannot open its descriptors. Under a limit on address space, the buffers' mappings
    could take what the script needs.
    """
    is_limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
    return not is_limited and bool(libc().prctl(_GET_DUMPABLE, 0, 0, 0, 0) == 1)


class _MemoryMap:
    """A mapping of a file. It may reach beyond the file's end, so that the file can grow and shrink beneath it."""

    def __init__(self, descriptor: int, length: int) -> None:
        address = checked(libc().mmap(None, length, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0))
        self.bytes = bytes_at(address, length)  # valid only while this object lives
        on_release(self, libc().munmap, address, length)


_HEADER = 64  # bytes, which keeps torch's alignment
_FREE, _LENT, _LOST = range(3)  # lost: never used again, as when a forked process may still be reading it
_GROWTH = 2  # a buffer serves sizes within this factor of its first
_TIGHT = 0.75  # it is cut to size for less than this share of it, as the loop may keep it
_MAX_IDLE_BATCHES = 32  # batches after which an unused buffer goes, as after a burst of kept ones
_MAX_LENT = 512  # by one worker
_FILES_SHARE = 0.25  # of a worker's descriptors, which its buffers may take
_MAX_MAPPED = 4096  # by the training process, of the 65,530 mappings that Linux allows


class BufferHandle(NamedTuple):
    """What the training process is sent in order to map a buffer."""

    path: str
    inode: int
    length: int  # of its mapping
    size: int


class Buffer:
    """One buffer, as the worker that owns it sees it."""

    def __init__(self, size: int) -> None:
        self._descriptor = descriptor = create_file("autotune")
        on_release(self, os.close, descriptor)
        self._inode, self._first_size = os.fstat(descriptor).st_ino, size
        self._mapping = _MemoryMap(descriptor, _HEADER + _GROWTH * size)
        self.size = self.capacity = 0
        self._is_viewed, self.idle = False, 0

    def serves(self, size: int) -> bool:
        """Whether its mapping suits a request of `size` bytes."""
        return self._first_size / _GROWTH <= size <= self._first_size * _GROWTH

    def resize(self, capacity: int) -> None:
        os.ftruncate(self._descriptor, _HEADER + capacity)
        self.capacity = capacity

    def use(self, size: int) -> memoryview:
        """Return `size` bytes of its memory. The buffer is busy for as long as the returned view lives."""
        if not _TIGHT * self.capacity <= size <= self.capacity:
            self.resize(size)
        view, self.size, self._is_viewed = self._mapping.bytes[_HEADER : _HEADER + size], size, True
        on_release(view, setattr, self, "_is_viewed", False)
        return view

    def give_up(self) -> None:
        """Free its memory, although the training process may still have it mapped, and tell that process so."""
        self.resize(0)
        self._mapping.bytes[0] = _LOST

    def lend(self) -> BufferHandle:
        """Mark the buffer as in use by the training process, and return its handle."""
        self._mapping.bytes[0] = _LENT
        return BufferHandle(path_of(self._descriptor), self._inode, len(self._mapping.bytes), self.size)

    @property
    def state(self) -> int:
        return _LENT if self._is_viewed else self._mapping.bytes[0]


class BufferPool:
    """One worker's buffers. It never waits for one: where none is free, it makes another."""

    def __init__(self) -> None:
        self._busy, self._free = list[Buffer](), list[Buffer]()
        self._max_buffers = min(_MAX_LENT, (limits.open_files() or 2**31) * _FILES_SHARE)

    def collect(self) -> None:
        """Take back the buffers that have been released, and drop idle ones. Call it once for each batch."""
        states = [(buffer, buffer.state) for buffer in self._busy]
        self._free += [buffer for buffer, state in states if state == _FREE]
        self._busy = [buffer for buffer, state in states if state == _LENT]
        for buffer in self._free:
            buffer.idle += 1
        self._drop([buffer for buffer in self._free if buffer.idle > _MAX_IDLE_BATCHES])

    def _drop(self, unused: list[Buffer]) -> None:
        """Give the memory of these buffers back to the system."""
        for buffer in unused:
            buffer.give_up()
            self._free.remove(buffer)

    @property
    def is_exhausted(self) -> bool:
        return len(self._busy) >= self._max_buffers

    def get(self, size: int) -> tuple[Buffer, memoryview]:
        """Return a buffer and `size` bytes of its memory."""
        serving = (each for each in reversed(self._free) if each.serves(size))  # the latest first, so that others idle
        if buffer := min(serving, key=lambda each: (each.capacity < size, abs(each.capacity - size)), default=None):
            self._free.remove(buffer)
        elif len(self._free) > len(self._busy) or len(self._free) + len(self._busy) >= self._max_buffers:
            self._drop(self._free[:1])  # sizes have moved on, and the pool must not grow with each new one
        buffer = buffer or Buffer(size)
        view, buffer.idle = buffer.use(size), 0
        self._busy.append(buffer)
        return buffer, view


class BufferReceiver:
    """The training process's side: maps the buffers that it is sent, and releases them after use."""

    def __init__(self) -> None:
        self._mappings: dict[tuple[str, int], _MemoryMap] = {}
        self._held: set[int] = set()  # the ids of the views that are in use
        self._forks = 0  # counts each fork as it begins and as it ends, so it is odd while one is under way
        os.register_at_fork(before=self._note_fork, after_in_parent=self._note_fork, after_in_child=self._note_fork)
        os.register_at_fork(after_in_child=self.forget)

    def _note_fork(self) -> None:
        self._forks += 1

    def forget(self) -> None:
        """Drop all mappings, so that the buffers of ended workers are freed. The others are mapped again on use."""
        self._mappings = {}

    @property
    def holds_many(self) -> bool:
        """Whether the loop keeps so many buffers that no more should be mapped."""
        return len(self._held) >= _MAX_MAPPED

    def take(self, handle: BufferHandle) -> memoryview:
        """Return a buffer's memory. The buffer goes back to its worker when the returned view is gone."""
        if len(self._mappings) >= _MAX_MAPPED:
            self.forget()
        if not (mapping := self._mappings.get(handle[:2])):
            forget_freed_storages()  # the worker may have needed a new buffer only because those hold the others
            self._mappings = {key: each for key, each in list(self._mappings.items()) if each.bytes[0] != _LOST}
            mapping = self._mappings[handle[:2]] = _mapped(handle)
        view = mapping.bytes[_HEADER : _HEADER + handle.size]
        self._held.add(id(view))
        on_release(view, self._give_back, mapping, handle, id(view), self._forks)
        return view

    def _give_back(self, mapping: _MemoryMap, handle: BufferHandle, view: int, forks: int) -> None:
        """Mark a buffer as free for its worker, or as lost if a forked process may still read it."""
        self._held.discard(view)
        if forks == self._forks and not forks % 2:
            mapping.bytes[0] = _FREE
        else:  # on either side of the fork
            mapping.bytes[0] = _LOST
            self._mappings.pop(handle[:2], None)


def _mapped(handle: BufferHandle) -> _MemoryMap:
    """Map a worker's buffer into this process."""
    gone = f"A DataLoader worker ended before its batch was taken from {handle.path}."
    try:
        descriptor = reopen(handle.path)
    except (FileNotFoundError, ProcessLookupError, PermissionError) as error:  # which one depends on how far it has got
        raise FileNotFoundError(gone) from error
    try:
        if os.fstat(descriptor).st_ino != handle.inode:  # another process has its id by now
            raise FileNotFoundError(gone)
        return _MemoryMap(descriptor, handle.length)
    finally:
        os.close(descriptor)


def lending_works() -> bool:
    """Try to lend a buffer within this process, as sandboxes differ in what their /proc allows."""
    (buffer := Buffer(1)).use(1)
    mapping = _mapped(buffer.lend())
    return mapping.bytes[0] == _LENT and may_lend()
