"""The cache's memory: one nameless file that any number of processes read and add to.

The file has a header, a `Tally` for each place, a hash table, a record for each key, and then the entries' bytes.
Those bytes are written once, at an offset that is never used again, and a record gets its version only after them. So
readers need no lock, and a writer may be killed at any moment.
"""

import contextlib
import dataclasses
import fcntl
import mmap
import multiprocessing.util
import os
import struct
import threading
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from autotune.loading.memory_files import create_file, free_range, path_of, reopen


@dataclasses.dataclass
class Tally:
    """What all processes have counted for one place in one dataset."""

    samples: float = 0  # loaded since the place was first called
    calls: float = 0  # that had a key
    hits: float = 0
    stored: float = 0
    size: float = 0  # bytes of the stored results
    postponed: float = 0  # results left for a later epoch, to spare the first
    file_bytes: float = 0  # of the files that the misses have read
    wasted: float = 0  # calls that could not be kept, or were kept in vain
    lost: float = 0  # seconds that those have cost
    gained: float = 0  # seconds that the hits have saved, and that each stored result will save once
    rejected: float = 0  # above zero once the place has been given up

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(value + getattr(other, name) for name, value in vars(self).items()))

    def __sub__(self, other: "Tally") -> "Tally":
        return Tally(*(value - getattr(other, name) for name, value in vars(self).items()))


class Entry(NamedTuple):
    """The record of one key."""

    key: bytes
    version: bytes  # of what the result depends on. `UNPUBLISHED` while it must not be used
    offset: int
    size: int
    place: int  # the number of its tally
    next: int  # the position of the next record with the same hash, or zero
    position: int  # of this record in the file. It is not stored


UNPUBLISHED = bytes(16)
_NUMBER, _RECORD = struct.Struct("q"), struct.Struct("16s16sqqqq")
_TALLY_NAME, _TALLY = struct.Struct("16s152s"), struct.Struct(f"{len(dataclasses.fields(Tally))}d")
_TALLY_ROW = _TALLY_NAME.size + _TALLY.size
# The positions of the header's numbers, and of the file's parts. What has not been written takes no memory.
_LIMIT, _AVAILABLE, _TALLY_COUNT, _RECORD_COUNT = 0, 8, 16, 24
_TALLIES, _BUCKETS, _RECORDS, _DATA = 2**12, 2**21, 2**26, 2**33
_BYTES_PER_BUCKET = 2**14  # of the limit. That leaves about one record in each
_OWN_PAGES = 8 * mmap.PAGESIZE  # an entry of this size begins on a page of its own, so that all of it can be freed
_DROPPED_AT_ONCE = 1024  # records, for which other writers wait


class Store:
    """One process's handle on the file. It can be inherited by a fork, or pickled for another process."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._inode = descriptor, os.fstat(descriptor).st_ino
        self._thread_locks: dict[int, threading.Lock] = {}  # by process, as a fork may inherit one that is held
        self.limit = self._number(_LIMIT)
        self._buckets = max(2**9, min(self.limit // _BYTES_PER_BUCKET, (_RECORDS - _BUCKETS) // _NUMBER.size))
        self.close = weakref.finalize(self, os.close, descriptor)
        self.close.atexit = False
        multiprocessing.util.register_after_fork(self, Store._close_at_exit)

    @classmethod
    def create(cls, limit: int, label: str = "autotune-cache") -> "Store":
        """Make an empty store that never takes more than `limit` bytes."""
        descriptor = create_file(label)
        os.pwrite(descriptor, 2 * _NUMBER.pack(limit), _LIMIT)
        return cls(descriptor)

    def _close_at_exit(self) -> None:
        """Let go of the memory before a worker waits for its queue, which an orphan may do for ever."""
        multiprocessing.util.Finalize(None, self.close, exitpriority=0)

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_in_worker, (path_of(self._descriptor),)

    def _number(self, position: int) -> int:
        return int.from_bytes(os.pread(self._descriptor, _NUMBER.size, position), "little")

    def _set_number(self, position: int, value: int) -> None:
        os.pwrite(self._descriptor, value.to_bytes(_NUMBER.size, "little"), position)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Be the only writer in the block. The kernel lifts the lock of a process that dies."""
        if os.fstat(self._descriptor).st_ino != self._inode:
            raise OSError("The script has closed the cache's descriptor.")
        with self._thread_locks.setdefault(os.getpid(), threading.Lock()):
            try:
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
                yield
            finally:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    @property
    def used(self) -> int:
        """The bytes of memory that the store takes, as the kernel counts them."""
        return 512 * os.fstat(self._descriptor).st_blocks

    def set_available(self, size: int) -> None:
        """Say how many bytes the node can spare for the store and the page cache together."""
        with self._locked():
            self._set_number(_AVAILABLE, max(0, size))

    def room(self, file_bytes: float = 0) -> float:
        """Return the bytes that the store may grow to. Files of `file_bytes` keep the page cache, if they fit in it."""
        available = self._number(_AVAILABLE)
        return min(self.limit, available - file_bytes if file_bytes < available else available)

    def _bucket(self, key: bytes) -> int:
        return _BUCKETS + _NUMBER.size * (int.from_bytes(key[:8], "little") % self._buckets)

    def _record(self, position: int) -> Entry:
        fields = _RECORD.unpack(os.pread(self._descriptor, _RECORD.size, position))
        return Entry._make((*fields, position))

    def _set_record(self, entry: Entry) -> None:
        os.pwrite(self._descriptor, _RECORD.pack(*entry[:-1]), entry.position)

    def find(self, key: bytes) -> Entry | None:
        """Return the record of a key of 16 bytes, or None."""
        position = self._number(self._bucket(key))
        while position:
            if (entry := self._record(position)).key == key:
                return entry
            position = entry.next
        return None

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fill the buffer from the file. The bytes count only if the entry `is_current` afterwards."""
        while len(buffer) and (count := os.preadv(self._descriptor, [buffer], offset)):
            buffer, offset = buffer[count:], offset + count

    def is_current(self, entry: Entry) -> bool:
        """Whether the entry has been neither replaced nor dropped."""
        return self._record(entry.position) == entry

    def write(self, key: bytes, place: int, parts: Sequence[Any], room: float) -> Entry | None:
        """Add an unpublished entry, in place of any with that key. Returns None if the store would outgrow `room`."""
        size = sum(map(len, parts))
        with self._locked():
            if old := self.find(key):
                self._empty([old])
            # Its ends, its record and its bucket may each need another page.
            if self.used + size + 4 * mmap.PAGESIZE > room:
                return None
            count, offset = self._number(_RECORD_COUNT), max(_DATA, os.fstat(self._descriptor).st_size)
            if size >= _OWN_PAGES:
                offset, size = offset + -offset % mmap.PAGESIZE, size + -size % mmap.PAGESIZE
            if old:
                entry = Entry(key, UNPUBLISHED, offset, size, place, old.next, old.position)
            elif (position := _RECORDS + count * _RECORD.size) < _DATA:
                entry = Entry(key, UNPUBLISHED, offset, size, place, self._number(self._bucket(key)), position)
                self._set_number(_RECORD_COUNT, count + 1)
            else:
                return None
            os.ftruncate(self._descriptor, offset + size)  # first, so that no other entry can get these bytes
            self._set_record(entry)
            if not old:
                self._set_number(self._bucket(key), entry.position)
            for part in parts:
                while len(part):
                    written = os.pwrite(self._descriptor, part, offset)
                    part, offset = memoryview(part)[written:], offset + written
        return entry

    def publish(self, entry: Entry, version: bytes) -> None:
        """Let readers have an entry that `write` has returned."""
        with self._locked():
            if self.is_current(entry):
                self._set_record(entry._replace(version=version))

    def _empty(self, entries: list[Entry]) -> None:
        """Free the entries' memory. Their records stay, for the next result with the same key."""
        spans: list[list[int]] = []  # neighbours are freed together, as small ones share pages
        for entry in sorted((each for each in entries if each.size), key=lambda each: each.offset):
            self._set_record(entry._replace(version=UNPUBLISHED, size=0))
            if spans and spans[-1][1] == entry.offset:
                spans[-1][1] += entry.size
            else:
                spans.append([entry.offset, entry.offset + entry.size])
        for start, end in spans:
            free_range(self._descriptor, start, end - start)

    def drop(self, *, places: Collection[int] | None = None, down_to: float = 0) -> None:
        """Drop the entries of these places or of all, the newest first, until the store takes `down_to` bytes."""
        for last in range(self._number(_RECORD_COUNT), 0, -_DROPPED_AT_ONCE):
            with self._locked():
                chosen, excess = [], self.used - down_to
                for number in reversed(range(max(0, last - _DROPPED_AT_ONCE), last)):
                    entry = self._record(_RECORDS + number * _RECORD.size)
                    if excess > 0 and (places is None or entry.place in places):
                        chosen.append(entry)
                        excess -= entry.size
                self._empty(chosen)
            if self.used <= down_to:
                return

    def _tally_rows(self) -> list[bytes]:
        table = os.pread(self._descriptor, self._number(_TALLY_COUNT) * _TALLY_ROW, _TALLIES)
        return [table[start : start + _TALLY_ROW] for start in range(0, len(table), _TALLY_ROW)]

    def place_number(self, dataset: bytes, name: str) -> int:
        """Return the number of a place's tally, and start one if there is none."""
        heading = _TALLY_NAME.pack(dataset, name.encode(errors="replace"))
        with self._locked():
            headings = [row[: _TALLY_NAME.size] for row in self._tally_rows()]
            if heading in headings:
                return headings.index(heading)
            if (position := _TALLIES + len(headings) * _TALLY_ROW) + _TALLY_ROW > _BUCKETS:
                raise OSError("The cache has no room for another dataset.")
            os.pwrite(self._descriptor, heading + bytes(_TALLY.size), position)
            self._set_number(_TALLY_COUNT, len(headings) + 1)
        return len(headings)

    def add_to_tally(self, place: int, more: Tally) -> Tally:
        """Add one process's new counts to a place's tally, and return the sum."""
        position = _TALLIES + place * _TALLY_ROW + _TALLY_NAME.size
        with self._locked():
            total = Tally(*_TALLY.unpack(os.pread(self._descriptor, _TALLY.size, position))) + more
            os.pwrite(self._descriptor, _TALLY.pack(*vars(total).values()), position)
        return total

    def tallies(self, dataset: bytes) -> dict[str, Tally]:
        """Return the tallies of a dataset's places that have not been given up, by their names."""
        found = {}
        for row in self._tally_rows():
            owner, name = _TALLY_NAME.unpack_from(row)
            if owner == dataset and not (tally := Tally(*_TALLY.unpack_from(row, _TALLY_NAME.size))).rejected:
                found[name.rstrip(b"\0").decode(errors="ignore")] = tally
        return found

    def forget(self, dataset: bytes) -> None:
        """Drop all that a dataset's places have stored."""
        places = {self.place_number(dataset, name): tally for name, tally in self.tallies(dataset).items()}
        self.drop(places=places)
        for place, tally in places.items():
            self.add_to_tally(place, Tally() - tally)


def _open_in_worker(path: str) -> Store | None:
    """Open the training process's store in a worker that was not forked. None if the system does not allow that."""
    try:
        store = Store(reopen(path))
    except OSError:
        return None
    store._close_at_exit()
    return store
