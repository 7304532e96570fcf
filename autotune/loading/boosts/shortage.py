"""Notice in a worker that its batches may use up /dev/shm or the open files, and hand them over in pooled buffers.

Those need neither. It must happen before the first batch is sent: torch kills a worker or loses a batch otherwise.
"""

import contextlib
import ctypes
import dataclasses
import functools
import itertools
import math
import multiprocessing
import sys
from collections.abc import Callable
from typing import Any

import psutil
import torch

from autotune.config.errors import CURES
from autotune.config.knobs import HELD_BATCHES
from autotune.loading.batches import BatchSize, batch_size_in_bytes
from autotune.loading.torch_internals import Fetcher, sharing_through
from autotune.profiles import limits, machine
from autotune.profiles.limits import MB

_UNREPAIRED = "warning: "


@functools.cache
def _shared_text() -> Any:
    """Return the memory in which this process's workers describe the first shortage that they find."""
    return multiprocessing.RawArray(ctypes.c_char, 512)


def repaired_shortage() -> str:
    """Say what this process's workers would have run out of without the pooled hand-over, or return ""."""
    text: str = _shared_text().value.decode()
    return "" if text.startswith(_UNREPAIRED) else text


@dataclasses.dataclass(frozen=True)
class ShortageCheck:
    """What a loader has to hand its batches over with, as its workers start. Without `repairs`, it only warns."""

    batches: int  # that can be on their way at once
    shared_memory: float  # bytes, for this rank
    open_files: float
    repairs: bool
    speaks: bool
    text: Any

    @classmethod
    def of(cls, loader: Any, *, repairs: bool) -> "ShortageCheck | None":
        """Read the limits for a loader that is about to start workers. None where there is no /dev/shm."""
        if (free := limits.shared_memory_free()) is None:
            return None
        files = limits.open_files() if torch.multiprocessing.get_sharing_strategy() == "file_descriptor" else None
        return cls(
            loader.num_workers * loader.prefetch_factor + HELD_BATCHES,
            free / machine.stated_ranks_per_node(),
            files - psutil.Process().num_fds() if files else math.inf,
            repairs,
            machine.local_rank() == 0,
            _shared_text(),
        )

    def is_short(self, shared_bytes: int, tensors: int) -> bool:
        """Whether batches of this size may not fit. The first worker to find that says so."""
        if (needed := self.batches * shared_bytes) > self.shared_memory:
            lack = f"{needed / MB:,.0f} MB of shared memory, and /dev/shm has {self.shared_memory / MB:,.0f} MB free"
            cure = CURES["shared_memory"]
        elif (needed := self.batches * tensors) > self.open_files:
            lack, cure = f"{needed:,} open files, and {self.open_files:,.0f} are left", CURES["open_files"]
        else:
            return False
        if not self.text.value:
            text = f"The workers' batches can take {lack}."
            self.text.value = (text if self.repairs else _UNREPAIRED + text).encode()
            outcome = "They are handed over in pooled buffers, which need none of that." if self.repairs else cure
            if self.speaks:
                print(f"autotune: {self.text.value.decode()} {outcome}", file=sys.stderr, flush=True)
        return True

    def adapt(self, fetcher: Fetcher) -> None:
        """Make a worker's fetcher look at its batches 1, 2, 4 and so on, and pool them all once one is too large."""
        fetch, numbers, is_short = fetcher.fetch, itertools.count(1), False

        def checked_fetch(indices: Any) -> Any:
            nonlocal is_short
            # An earlier worker's finding counts too: this one sees no size while a live run tries the hand-over.
            if self.repairs and (is_short or self.text.value):
                return _handover().fetch_pooled(fetch, indices)
            if is_short or next(numbers).bit_count() > 1:
                return fetch(indices)
            batch, is_short = self._fetch_and_check(fetch, indices)
            return _handover().fetch_pooled(lambda _: batch, indices) if is_short and self.repairs else batch

        fetcher.fetch = checked_fetch

    def _fetch_and_check(self, fetch: Callable[[Any], Any], indices: Any) -> tuple[Any, bool]:
        """Return a batch, and whether it is too large. If so, it is not collated into shared memory."""
        shared_bytes = tensors = 0

        def allocate(size: int) -> torch.UntypedStorage | None:
            nonlocal shared_bytes, tensors
            shared_bytes, tensors = shared_bytes + size, tensors + 1
            return torch.UntypedStorage(size) if self.is_short(shared_bytes, tensors) and self.repairs else None

        with sharing_through(allocate):
            batch = fetch(indices)
        size = BatchSize()
        with contextlib.suppress(Exception):  # a batch can be of any class
            size = batch_size_in_bytes(batch)
        return batch, self.is_short(max(shared_bytes, size.shared_bytes), max(tensors, size.batch_tensors))


def _handover() -> Any:
    from autotune.loading.boosts import handover  # not at the top, as it exists only on Linux

    return handover
