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


class GrowthWatch:
    """Looks at the process each time that the number of batches has doubled, so that it costs next to nothing."""

    def __init__(self) -> None:
        self.growth = Growth()
        self._looks: list[tuple[int, int, int]] = []  # the batches so far, all resident bytes, and the private ones
        self._batch: WeakBatch | None = None

    def look(self, batch: Any, count: int) -> None:
        """Take a look if one is due. `batch` is the latest of `count`."""
        is_due = count >= (2 * self._looks[-1][0] if self._looks else _FIRST_LOOK)
        if not is_due or self.growth.source == CYCLE:
            return
        memory, earlier = psutil.Process().memory_info(), self._batch
        self._looks.append((count, memory.rss, memory.rss - getattr(memory, "shared", 0)))
        self._batch = WeakBatch(batch)
        if earlier and len(self._looks) == 2:
            self.growth = earlier.cycle_growth()
        elif earlier and len(self._looks) > 3:
            self.growth = self._steady_growth(are_batches_kept=earlier.is_kept)

    def _steady_growth(self, *, are_batches_kept: bool) -> Growth:
        """Return the growth if the last three spans agree on it. What is allocated once shows in only one."""
        # Shared memory holds the workers' batches, but also the cache, which is meant to grow.
        sizes = [(count, whole if are_batches_kept else private) for count, whole, private in self._looks[-4:]]
        slopes = [(size - before) / (count - then) for (then, before), (count, size) in itertools.pairwise(sizes)]
        if sizes[-1][1] - sizes[0][1] < _NOTICEABLE or max(slopes) > _STEADY * min(slopes):
            return Growth()
        return Growth(slopes[-1], BATCHES if are_batches_kept else OTHER)
