"""See whether the training process's memory grows from batch to batch, and what holds it."""

import gc
import itertools
import weakref
from typing import Any, NamedTuple

import psutil

from autotune.loading.batches import batch_size_in_bytes, is_dense_tensor, leaves
from autotune.measure.records import BATCHES, CYCLE, OTHER
from autotune.profiles.limits import MB

_FIRST_LOOK = 8  # batches
_NOTICEABLE = 64 * MB
_STEADY = 3  # the factor by which the growth for each batch may vary
_RECHECK = 1.25  # once there are this many times the batches of the last look, check that a growth continues


class Growth(NamedTuple):
    """Memory that the training process keeps."""

    each: float = 0.0  # bytes for each batch
    source: str = ""  # CYCLE, BATCHES or OTHER


class WeakBatch:
    """Tells later whether a batch is still in memory, without keeping it there."""

    def __init__(self, batch: Any) -> None:
        tensor = max(filter(is_dense_tensor, leaves(batch)), key=lambda each: each.nbytes, default=None)
        self._tensor = None if tensor is None else weakref.ref(tensor)
        self.size = batch_size_in_bytes(batch).batch_bytes

    @property
    def is_kept(self) -> bool:
        return self._tensor is not None and self._tensor() is not None

    def cycle_growth(self) -> Growth:
        """Return the growth if an `itertools.cycle` holds the batch. This looks through all of Python's objects."""
        if self._tensor is None or (tensor := self._tensor()) is None:
            return Growth()
        cycles = [each for each in gc.get_objects() if type(each) is itertools.cycle]
        saved = (batch for part in gc.get_referents(*cycles) if type(part) is list for batch in part)
        is_saved = any(leaf is tensor for batch in saved for leaf in leaves(batch))
        return Growth(self.size, CYCLE) if is_saved else Growth()


class _Look(NamedTuple):
    """The process's resident bytes after some batches."""

    batches: int
    whole: int
    private: int

    @classmethod
    def now(cls, batches: int) -> "_Look":
        memory = psutil.Process().memory_info()
        return cls(batches, memory.rss, memory.rss - getattr(memory, "shared", 0))

    def size(self, source: str) -> int:
        """Return the bytes that count for a source. Shared memory holds batches, but also the cache, which may grow."""
        return self.whole if source == BATCHES else self.private

    def growth_since(self, earlier: "_Look", source: str) -> float:
        """Return the bytes for each batch."""
        return (self.size(source) - earlier.size(source)) / (self.batches - earlier.batches)


class GrowthWatch:
    """Looks at the process's memory each time that the number of batches has doubled, which costs next to nothing.

    A growth that it has found is also checked between looks, since a buffer grows only until it is full.
    """

    def __init__(self) -> None:
        self.growth = Growth()
        self._steady = Growth()  # what the last look found. `growth` has it only while it continues
        self._looks: list[_Look] = []
        self._batch: WeakBatch | None = None

    def look(self, batch: Any, count: int) -> None:
        """Take a look if one is due. `batch` is the latest of `count`."""
        if self.growth.source == CYCLE:
            return
        last = self._looks[-1].batches if self._looks else 0
        if count < max(_FIRST_LOOK, 2 * last):
            if self._steady.source and count >= _RECHECK * last:
                self.growth = Growth() if self._has_levelled_off(count) else self._steady
            return
        earlier = self._batch
        self._looks.append(_Look.now(count))
        self._batch = WeakBatch(batch)
        if earlier and len(self._looks) == 2:
            self.growth = earlier.cycle_growth()
        elif earlier and len(self._looks) > 3:
            self.growth = self._steady = self._steady_growth(BATCHES if earlier.is_kept else OTHER)

    def _steady_growth(self, source: str) -> Growth:
        """Return the growth if the last three spans agree on it. What is allocated once shows in only one."""
        looks = self._looks[-4:]
        slopes = [later.growth_since(earlier, source) for earlier, later in itertools.pairwise(looks)]
        if looks[-1].size(source) - looks[0].size(source) < _NOTICEABLE or max(slopes) > _STEADY * min(slopes):
            return Growth()
        return Growth(slopes[-1], source)

    def _has_levelled_off(self, count: int) -> bool:
        """Whether the growth has stopped since the last look, as when a buffer has filled."""
        return _STEADY * _Look.now(count).growth_since(self._looks[-1], self._steady.source) < self._steady.each
