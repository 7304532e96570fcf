"""The cache of one loader in one process: it finds the places, and wraps them while a batch loads."""

import functools
import itertools
import os
import sys
import threading
import types
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import wrapt

from autotune.config.knobs import CACHE_ALL
from autotune.loading.batches import length_of
from autotune.loading.cache.calls import CallCache
from autotune.loading.cache.deferred import CONVERT, deferring_convert
from autotune.loading.cache.effects import UNREPEATABLE, noting_use
from autotune.loading.cache.files import note_mapped_files
from autotune.loading.cache.patches import Patch, Patches, patch_for
from autotune.loading.cache.pillow import LOADS, caching_load
from autotune.loading.cache.places import WatchedState
from autotune.loading.cache.readers import READERS, caching_reader
from autotune.loading.cache.state import has_attributes
from autotune.loading.cache.store import Store
from autotune.loading.cache.user_code import UserPlaces, is_plain_function
from autotune.loading.objects import is_user_code, package_of, parts_of, walk_objects

_LIST_ITEMS = 256  # of a list, such as a ConcatDataset's parts, in which places are looked for
_IDLE_BATCHES, _LOOKS_AGAIN = 8, 32  # after so many batches without a place, only one in so many is wrapped
_CONFIRMING_PAUSE = 30  # times the seconds that reading a state takes, before it is read again
_FREE_CONFIRMING = 0.001  # seconds, for which results do not wait beyond their batch
# A place whose results are so rarely asked for again has random arguments. It may take two epochs to store them.
_FEW_HITS, _ENOUGH_EPOCHS = 0.1, 2.5

# Wrappers belong to the whole process, so only one loader has them at a time.
_turn = threading.Lock()
_active: "LoaderCache | None" = None


class LoaderCache:
    """Loads a dataset's batches with the cache. `scope` is `files` or `all`.

    In a worker, other threads are taken to be loading too. Elsewhere they are the script's, and it may change the
    dataset between any two batches.
    """

    def __init__(
        self, store: Store, dataset: Any, dataset_id: bytes, scope: str, *, in_worker: bool, audits: bool = True
    ) -> None:
        self._dataset, self._dataset_id, self._scope, self._in_worker = dataset, dataset_id, scope, in_worker
        self._length = length_of(dataset)
        self.calls = CallCache(store, dataset_id, self._length, audits=audits)
        self.calls.is_active, self.calls.loading_seconds = self._is_active, self._loading_seconds
        self._patches = Patches()
        self._users: UserPlaces | None = None
        self._thread = self._idle_batches = 0
        self._is_new_epoch = True
        self._modules = 0  # that had been imported when the places were found
        self._began = self._earlier_seconds = 0.0  # of this batch, and of all before it

    def _is_active(self) -> bool:
        """Whether the calling thread may use the cache. The states of the user's places are for one thread."""
        is_loading = threading.get_ident() == self._thread or (self._in_worker and not self._users)
        return _active is self and is_loading

    def _loading_seconds(self) -> float:
        return self._earlier_seconds + perf_counter() - self._began

    @functools.cached_property
    def _objects(self) -> list[tuple[str, Any]]:
        return list(walk_objects(self._dataset, code=True, items=_LIST_ITEMS))

    def find_places(self) -> None:
        """Make the patches for the places, as far as the script has imported their libraries."""
        with self._patches.lifted():
            if self._scope == CACHE_ALL and not self._users:
                self._users = UserPlaces(self.calls, self._patches, self._dataset_id, self._objects)
            own = list(self._users.patches()) if self._users else []
            libraries = list(filter(None, itertools.starmap(patch_for, self._wrappers())))
            libraries = [each for each in libraries if not _is_replaced_by_user(each.original)]
            self._patches.all = [*libraries, *own, *self._other_names(libraries)]

    def _wrappers(self) -> Iterator[tuple[str, Callable[[Any], Any]]]:
        """Yield the address of each library function to wrap, with the function that wraps it."""
        for reader in READERS:
            yield from ((each, functools.partial(caching_reader, self.calls, reader)) for each in reader.addresses)
        yield from ((each, functools.partial(caching_load, self.calls)) for each in LOADS)
        if self._users:
            yield from ((each, noting_use) for each in UNREPEATABLE)
        if self._users and self._users.has_chain:
            yield CONVERT, functools.partial(deferring_convert, self.calls)

    def _other_names(self, libraries: list[Patch]) -> Iterator[Patch]:
        """Yield patches for the globals and attributes that hold a library's wrapped function, or one of the user's."""
        wrappers = {id(each.original): each.wrapper for each in libraries}
        spaces: dict[int, tuple[dict[str, Any], set[str]]] = {}  # each with the names in it that loading uses
        for _, value in self._objects:
            if isinstance(value, types.FunctionType):
                is_own = is_user_code(value)
                names = {name for name, _ in parts_of(value)} if is_own else set(value.__code__.co_names)
                modules = (part for _, part in parts_of(value) if isinstance(part, types.ModuleType))
                for space in (value.__globals__, *map(vars, filter(is_user_code, modules))):
                    spaces.setdefault(id(space), (space, set()))[1].update(names)
            elif has_attributes(value):
                spaces[id(vars(value))] = vars(value), set(vars(value))
        for space, names in spaces.values():
            for name in names & space.keys():
                function = space[name]
                if self._users and id(function) not in wrappers and is_plain_function(function):
                    wrappers[id(function)] = self._users.caching_function(function) if is_user_code(function) else None
                if wrapper := wrappers.get(id(function)):
                    yield Patch(space, name, function, wrapper)

    def skips_batch(self) -> bool:
        """Count a batch, and return whether to load it without the cache, which has had nothing to do of late."""
        self._idle_batches += 1
        return self._idle_batches > _IDLE_BATCHES and self._idle_batches % _LOOKS_AGAIN > 0

    def load(self, fetch: Callable[[], Any], samples: int) -> Any:
        """Return what `fetch()` gives, with the cache in place. It loads so many `samples`."""
        global _active
        if self.calls.has_failed or not (turn := _turn).acquire(blocking=False):
            return fetch()
        try:
            with self.calls.surviving_errors():
                self._begin_batch()
                _active = self
                self._patches.apply()
            return fetch()
        finally:
            try:
                with self.calls.surviving_errors():
                    self._end_batch(samples)
            finally:
                self._patches.lift()
                _active = None
                turn.release()

    def _begin_batch(self) -> None:
        self._thread, self._began = threading.get_ident(), perf_counter()
        if self._is_new_epoch:
            self._is_new_epoch = False
            note_mapped_files()
        if self._modules != len(sys.modules):
            self._modules = len(sys.modules)
            _watch_imports()
            self.find_places()
        for state in self._live_states():
            state.may_be_outdated = state.has_shared_memory or not self._in_worker

    def _live_states(self) -> list[WatchedState]:
        states = self._users.states.values() if self._users else ()
        return [state for state in states if state.digest and not state.place.tally.rejected]

    def _end_batch(self, samples: int) -> None:
        """Confirm the states that are due, and share the counts with the other processes."""
        for state in self._live_states():
            is_free = bool(state.unconfirmed) and state.seconds < _FREE_CONFIRMING
            if is_free or perf_counter() - state.read_at > _CONFIRMING_PAUSE * state.seconds:
                state.confirm()
        for place in self.calls.called_places:
            self._idle_batches = 0
            place.tally.samples += samples
            place.share_counts()
            has_come_round = self._length and place.tally.samples > _ENOUGH_EPOCHS * self._length
            if has_come_round and not place.is_reader and place.tally.hits < _FEW_HITS * place.tally.stored:
                place.reject()
        self._earlier_seconds = self._loading_seconds()

    def end_epoch(self) -> None:
        """Publish the results that are still waiting."""
        self._is_new_epoch = True
        with self.calls.surviving_errors():
            for state in self._live_states():
                if state.unconfirmed:
                    state.confirm()


def _is_replaced_by_user(function: Any) -> bool:
    """Whether the script has put a function of its own in the library's place."""
    return isinstance(function, types.FunctionType) and not package_of(function.__code__.co_filename)


@functools.cache
def _watch_imports() -> None:
    """Wrap a library's readers at once if loading imports it. Pillow imports its formats when it first opens a file."""

    def on_import(module: types.ModuleType) -> None:
        if _active is not None:
            with _active.calls.surviving_errors():
                _active.find_places()

    addresses = (*(each for reader in READERS for each in reader.addresses), *LOADS, CONVERT)
    for module in {address.partition(":")[0] for address in addresses}:
        wrapt.register_post_import_hook(on_import, module)


def _leave_in_child() -> None:
    """Take the wrappers out of a process that was forked in the middle of a batch."""
    global _active, _turn
    if _active is not None:
        _active._patches.lift()
        _active.calls.has_failed = True
    _active, _turn = None, threading.Lock()


os.register_at_fork(after_in_child=_leave_in_child)
