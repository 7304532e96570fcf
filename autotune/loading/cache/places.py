"""A place whose calls may be kept, and the rule by which it is given up."""

import dataclasses
import logging
from collections.abc import Callable
from time import perf_counter
from typing import Any

from autotune.loading.cache.encoding import Unkeepable
from autotune.loading.cache.patches import Patches
from autotune.loading.cache.state import CallState
from autotune.loading.cache.store import Entry, Store, Tally

# The wasted calls after which a place may be given up. One reader often reads both small labels and large samples.
PATIENCE, _READER_PATIENCE = 3, 24


class Place:
    """A function whose calls may be kept, with this process's view of its `tally`.

    A place is given up for good, in all processes, once it has lost half of what it has gained. The places inside it
    then get their turn.
    """

    def __init__(self, store: Store, dataset: bytes, name: str, *, is_reader: bool) -> None:
        self._store, self._dataset, self.name, self.is_reader = store, dataset, name, is_reader
        self.number: int | None = None  # in the store, from its first call on
        self.tally, self._shared = Tally(), Tally()  # with and without the counts that only this process has
        self.has_computed = False  # in this process

    def join(self) -> None:
        """Find the place in the store, and learn what other processes have counted."""
        self.number = self._store.place_number(self._dataset, self.name)
        self.share_counts()

    def share_counts(self) -> None:
        assert self.number is not None
        self._shared = self._store.add_to_tally(self.number, self.tally - self._shared)
        self.tally = dataclasses.replace(self._shared)

    def waste(self, seconds: float, calls: int = 1) -> None:
        """Count calls that the cache was of no use for, and the seconds that trying has cost."""
        tally = self.tally
        tally.wasted += calls
        tally.lost += seconds
        if tally.wasted >= (_READER_PATIENCE if self.is_reader else PATIENCE) and tally.lost > tally.gained / 2:
            self.reject()

    def reject(self) -> None:
        """Give the place up, and drop its results."""
        if self.number is not None and not self.tally.rejected:
            self.tally.rejected = 1
            self.share_counts()
            if self.tally.stored:
                self._store.drop(places={self.number})


class WatchedState(CallState):
    """The state that a place's calls depend on, for one owner, with the results that wait for it to be confirmed.

    A change deep inside a long list shows only when all of the state is read again. Until then, results stay
    unpublished.
    """

    def __init__(self, inputs: Callable[[], list[Any]], store: Store, place: Place, patches: Patches) -> None:
        super().__init__(inputs)
        self._store, self.place, self._patches = store, place, patches
        self.may_be_outdated = False  # the script has had its turn since the state was read
        self.unconfirmed: list[tuple[Entry, float]] = []  # each with the seconds that it would save
        self.read_at = self.seconds = 0.0  # when it was last read, and how long that took

    def confirm(self) -> None:
        """Read all of the state, and publish the waiting results unless it has changed."""
        before, began = self.digest, perf_counter()
        waiting, self.unconfirmed, self.digest = self.unconfirmed, [], b""
        try:
            with self._patches.lifted():
                self.read()
        except Unkeepable as reason:
            logging.getLogger("autotune").debug("%s is not cached: %s", self.place.name, reason)
            self.place.reject()
            return
        self.mark()
        self.read_at, self.may_be_outdated = perf_counter(), False
        self.seconds = self.read_at - began
        for entry, saving in waiting:
            if self.digest == before:
                self._store.publish(entry, self.digest)
            else:
                self.place.tally.gained -= saving
                self.place.waste(saving)

    def catch_up(self) -> None:
        """Confirm the state if it may have changed. A place for which that takes too long is given up."""
        if not self.digest:
            self.confirm()
        elif self.may_be_outdated or self.has_changed():
            self.confirm()
            self.place.waste(self.seconds)
