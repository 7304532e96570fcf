"""Answer a call from the store, or compute it and decide whether to keep the result."""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import numpy as np

from autotune.config.errors import warn_once
from autotune.config.knobs import FIRST_EPOCH_COST
from autotune.loading.batches import Detail, flatten
from autotune.loading.cache.effects import CallWatch
from autotune.loading.cache.encoding import Decoder, Encoded, Unkeepable
from autotune.loading.cache.files import UNSETTLED, Files, are_unchanged
from autotune.loading.cache.places import PATIENCE, Place, WatchedState
from autotune.loading.cache.store import Entry, Store
from autotune.loading.signal_handlers import is_from_signal_handler

# What a hit costs, as `python -m benchmarks cache_hits` measures it: for each call, and for each byte.
_HIT_SECONDS, _BYTE_SECONDS = 8e-5, 2e-10
_FREE_SECONDS = 0.02  # of storing, before `FIRST_EPOCH_COST` applies
_SLOWEST_LOOKUP = 0.001  # seconds that count as storing. A place's first lookup also reads its state
_FRUITLESS_CALLS = 64  # after so many calls that were not stored, most lookups are skipped
_CALLS_PER_LOOKUP = 8  # one call in so many is then still looked up
_SLACK = 2**15  # bytes that the store may need beside a result
_COMPARED_CALLS = 16  # a place's first, in which the places inside it are priced too
_CLEARLY_MORE = 1.25  # times its saving, which those must offer to take its place
_AUDITED = 100  # one in so many hits is computed again
_OF_A_READER = b"files".ljust(16)  # the version of a result that depends only on its arguments and files
_NOTHING = object()

_log = logging.getLogger("autotune")


@dataclasses.dataclass
class Call:
    """What identifies one call."""

    key: bytes | None  # None if its arguments cannot be compared
    files: Files  # that its arguments name
    state: WatchedState | None = None  # for the user's code
    # For the user's code: finds further files that its arguments may name.
    further_files: Callable[[], Files] = dict
    # For the user's code: whether the call has left its arguments unchanged.
    has_same_arguments: Callable[[], bool] = lambda: True
    # The seconds and bytes of decoding an image among its arguments, which a hit also spares.
    decoding: tuple[float, int] = (0.0, 0)


@dataclasses.dataclass
class _Computing:
    """A call that is being computed. The places inside it store nothing."""

    files: Files | None = None  # that it has read, if it is to be kept
    inner_saving: float | None = None  # what keeping the places inside it would save, if they are being priced


class CallCache:
    """One process's use of the store for one dataset. `length` is that dataset's, if it has one."""

    def __init__(self, store: Store, dataset: bytes, length: int | None, *, audits: bool = True) -> None:
        self.store, self._dataset, self._length, self._audits = store, dataset, length, audits
        self._fruitless = 0  # calls that were neither a hit nor stored
        self._places: dict[str, Place] = {}
        self._thread = threading.local()
        self.is_active: Callable[[], bool] = lambda: False  # whether the calling thread is loading a batch
        self.has_failed = False
        self.loading_seconds: Callable[[], float] = float
        self.storing_seconds = self.saved_seconds = 0.0  # what misses have cost beside computing, and hits have spared
        self._full_at = 0.0  # the free bytes under which the store counts as full, once a result has not fitted

    def place(self, name: str, *, is_reader: bool) -> Place:
        if name not in self._places:
            self._places[name] = Place(self.store, self._dataset, name, is_reader=is_reader)
        return self._places[name]

    @property
    def called_places(self) -> list[Place]:
        """The places that this process has called, and that have not been given up."""
        return [place for place in self._places.values() if place.number is not None and not place.tally.rejected]

    @property
    def is_inside_a_call(self) -> bool:
        return getattr(self._thread, "computing", None) is not None

    @contextlib.contextmanager
    def surviving_errors(self) -> Iterator[None]:
        """If the cache's own code in the block raises, let this process load without the cache."""
        try:
            yield
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            self.has_failed = True
            warn_once(f"The cache has failed, and loading goes on without it ({type(error).__name__}: {error}).")
            _log.debug("The cache has failed.", exc_info=True)

    def answer(
        self,
        place: Place,
        describe: Callable[[], Call],
        compute: Callable[[], Any],
        stored_form: Callable[[Any], Any] = lambda value: value,
    ) -> Any:
        """Return a call's result: that of `compute()`, or a copy of the `stored_form` of an earlier one."""
        if self.has_failed or not self.is_active():
            return compute()
        if outer := getattr(self._thread, "computing", None):
            return self._compute_inside(outer, place, describe, compute, stored_form)
        if place.tally.rejected:
            return compute()
        if self._skips_lookup(place):
            return self._compute(_Computing(), compute)
        began, call, entry, kept = perf_counter(), None, None, _NOTHING
        with self.surviving_errors():
            if call := self._identify(place, describe):
                assert call.key
                entry = self.store.find(call.key)
                kept = self._read(place, call, entry) if entry else _NOTHING
        if call is None or self.has_failed:
            return compute()
        if kept is not _NOTHING:
            self.saved_seconds -= perf_counter() - began
            is_audited = self._audits and not place.is_reader and _is_due_for_audit(int(place.tally.hits))
            return self._audit(place, kept, compute) if is_audited else kept
        self.storing_seconds += min(perf_counter() - began, _SLOWEST_LOOKUP)
        if not self._may_store(place):
            self._fruitless += 1
            return self._compute(_Computing(), compute)
        return self._compute_and_keep(place, call, entry, compute, stored_form)

    def _skips_lookup(self, place: Place) -> bool:
        """Whether to spare a call its lookup, as most are while nothing can be stored and no sample has come again."""
        if self._fruitless < _FRUITLESS_CALLS or place.number is None or place.tally.hits:
            return False
        with self.surviving_errors():
            if self._fruitless % _CALLS_PER_LOOKUP and not self._may_store(place):
                self._fruitless += 1
                place.tally.calls += 1
                return True
        return False

    def _identify(self, place: Place, describe: Callable[[], Call]) -> Call | None:
        """Return the call with its key and its present state, or None if it cannot be kept."""
        if place.number is None:
            place.join()
        if place.tally.rejected:
            return None
        began = perf_counter()
        if (call := describe()).key is None:
            place.waste(perf_counter() - began)
            return None
        if call.state:
            call.state.catch_up()
        place.tally.calls += 1
        return None if place.tally.rejected or UNSETTLED in call.files.values() else call

    def _read(self, place: Place, call: Call, entry: Entry) -> Any:
        """Return a copy of the entry's result, or `_NOTHING` if that is outdated."""
        if entry.version != (call.state.digest if call.state else _OF_A_READER):
            return _NOTHING
        try:
            decoder = Decoder(self.store.read_into, entry.offset)
            files, saving = decoder.heading
            value = decoder.load() if are_unchanged(files, call.files) else _NOTHING
        except Exception as error:
            if is_from_signal_handler(error) or self.store.is_current(entry):
                raise
            return _NOTHING  # it was dropped meanwhile
        if value is _NOTHING or not self.store.is_current(entry):
            return _NOTHING
        place.tally.hits += 1
        place.tally.gained += saving + call.decoding[0]
        self.saved_seconds += saving
        return value

    def _audit(self, place: Place, kept: Any, compute: Callable[[], Any]) -> Any:
        """Compute a hit again and return that. If it differs, give the place up."""
        value = self._compute(_Computing(), compute)
        with self.surviving_errors():
            if not _are_equal(kept, value):
                place.reject()
                warn_once(
                    f"{place.name} gave another result for the same arguments, so it is no longer cached. Some "
                    "samples since the first epoch may have been outdated. With 'cache: files' that cannot happen."
                )
        return value

    def _room(self, place: Place) -> float:
        """Return the bytes that the store may take, beside the files that an epoch still has to read."""
        tally = place.tally
        return self.store.room(tally.file_bytes / tally.samples * self._length if tally.samples and self._length else 0)

    def _may_store(self, place: Place) -> bool:
        """Whether there is room and time for another result.

        Until a sample has come again, the run may never repeat one, and so there is little time. After that, the sooner
        the cache is full the sooner it has paid.
        """
        if self._full_at and self._room(place) - self.store.used < self._full_at:
            return False
        is_in_time = self.storing_seconds < _FREE_SECONDS + FIRST_EPOCH_COST * self.loading_seconds()
        if is_in_time or any(each.tally.hits for each in self._places.values()):
            return True
        place.tally.postponed += 1
        return False

    def _compute(self, computing: _Computing, compute: Callable[[], Any]) -> Any:
        self._thread.computing = computing
        try:
            return compute()
        finally:
            self._thread.computing = None

    def _compute_and_keep(
        self,
        place: Place,
        call: Call,
        old: Entry | None,
        compute: Callable[[], Any],
        stored_form: Callable[[Any], Any],
    ) -> Any:
        """Compute a call while watching it, and store the result if it can be repeated and is worth its memory."""
        began, files = perf_counter(), call.further_files() | call.files
        is_priced = not place.is_reader and place.tally.stored < _COMPARED_CALLS
        computing = _Computing(files, self._saving(*call.decoding) if is_priced else None)
        watch = CallWatch(call.state.generators, files) if call.state else None
        with watch or contextlib.nullcontext():
            started = perf_counter()
            value = self._compute(computing, compute)
            seconds = perf_counter() - started
        is_first, place.has_computed = not place.has_computed, True
        with self.surviving_errors():
            if watch and watch.has_drawn:
                place.waste(seconds, PATIENCE)
            elif watch and call.state and (watch.has_effect or call.state.has_changed()):
                if not is_first:  # which may have imported a module, or filled in an attribute
                    place.waste(seconds)
            elif not call.has_same_arguments():
                place.waste(seconds)
            elif UNSETTLED not in files.values():
                self._keep(place, call, old, computing, stored_form(value), seconds)
        self.storing_seconds += perf_counter() - began - seconds
        return value

    def _keep(self, place: Place, call: Call, old: Entry | None, seen: _Computing, value: Any, seconds: float) -> None:
        """Store a result that took `seconds`, unless a hit would save too little, or the places inside more."""
        assert call.key and place.number is not None and seen.files is not None
        began, tally, heading = perf_counter(), place.tally, (seen.files, seconds)
        seconds += call.decoding[0]
        try:
            if seconds < 2 * _HIT_SECONDS:
                raise Unkeepable("A hit would be no quicker.")
            encoded = Encoded(heading, value, only_plain=place.is_reader)
            if seconds < 2 * _hit_seconds(encoded.size):
                raise Unkeepable("A hit would be no quicker.")
            if (seen.inner_saving or 0) > _CLEARLY_MORE * self._saving(seconds, encoded.size):
                raise Unkeepable("The places inside it save more for their memory.")
        except Unkeepable as reason:
            _log.debug("A call of %s is not cached: %s", place.name, reason)
            place.waste(perf_counter() - began + (_HIT_SECONDS if place.is_reader else seconds))
            return
        entry = self.store.write(call.key, place.number, encoded.parts, self._room(place))
        self._full_at = 0 if entry else 2 * encoded.size + _SLACK
        if not entry:
            return
        if old and any(old.version):  # it was outdated before it was of use
            place.waste(seconds)
        else:
            tally.gained += seconds
            tally.file_bytes += sum(stamp.size for stamp in seen.files.values())
        if not (old and old.size):
            tally.stored += 1
            tally.size += entry.size
        if call.state:
            call.state.unconfirmed.append((entry, seconds))
        else:
            self.store.publish(entry, _OF_A_READER)

    def _saving(self, seconds: float, size: int) -> float:
        """Return the seconds that keeping such results saves for each call, given the share of them that fits."""
        share = min(1.0, self.store.limit / max(1, size * (self._length or 0)))
        return share * max(0.0, seconds - _hit_seconds(size))

    def _compute_inside(
        self,
        outer: _Computing,
        place: Place,
        describe: Callable[[], Call],
        compute: Callable[[], Any],
        stored_form: Callable[[Any], Any],
    ) -> Any:
        """Compute a call that is a part of another. Tell that one of its files, and of what keeping it would save."""
        call = None
        if outer.files is not None and (place.is_reader or outer.inner_saving is not None):
            with self.surviving_errors():
                call = describe()
                outer.files.update(call.files | outer.files)
        if call is None or call.key is None or outer.inner_saving is None or place.tally.rejected:
            return compute()
        earlier, outer.inner_saving, began = outer.inner_saving, 0.0, perf_counter()
        value = compute()
        seconds = perf_counter() - began
        with self.surviving_errors(), contextlib.suppress(Unkeepable):
            outer.inner_saving = max(outer.inner_saving, self._saving(seconds, Encoded((), stored_form(value)).size))
        outer.inner_saving += earlier
        return value


def _hit_seconds(size: int) -> float:
    return _HIT_SECONDS + _BYTE_SECONDS * size


def _is_due_for_audit(hits: int) -> bool:
    """Whether to compute this hit again. The first ones show a function that never repeats, before any is served."""
    return hits % _AUDITED == 0 or (hits < _AUDITED and hits.bit_count() == 1)


def _are_equal(one: Any, other: Any) -> bool:
    """Whether two results have the same types and content."""

    def content(value: Any) -> list[Any]:
        parts = flatten(value, "result", Detail.TYPES)
        return [(path, (part.shape, part.tobytes()) if isinstance(part, np.ndarray) else part) for path, part in parts]

    return content(one) == content(other)
