"""Let a loop keep tensors from its batches, as it could without workers.

A tensor from a worker holds a file descriptor and shared memory for as long as it lives.
"""

import math
import statistics
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from autotune import limits
from autotune.measure.batches import leaves

_MOST_KEPT = 256  # tensors
_SHARE = 4  # kept tensors may take one part in so many, of the descriptors and of the shared memory
_IN_USE = 2  # batches that any loop holds


class _Given(NamedTuple):
    storage: StorageWeakRef
    size: int
    batch: int


class Keeping:
    """Is shown each batch. Once many earlier tensors are still alive, it moves those of their size to the heap."""

    def __init__(self) -> None:
        self._most = min(_MOST_KEPT, (limits.open_files() or math.inf) / _SHARE)
        self._most_bytes = (limits.shared_memory_free() or math.inf) / _SHARE
        self._given: list[_Given] = []
        self._batches, self._moved_up_to = 0, 0.0

    def __call__(self, batch: Any) -> None:
        self._batches += 1
        self._given = [each for each in self._given if not each.storage.expired()]
        kept = [each.size for each in self._given if each.batch <= self._batches - _IN_USE]
        if len(kept) > self._most or sum(kept) > self._most_bytes:
            self._moved_up_to = 2 * statistics.median(kept)
            self._given = [each for each in self._given if each.size > self._moved_up_to]
        for tensor in filter(_is_shared, leaves(batch)):
            storage = tensor.untyped_storage()
            if storage.nbytes() > self._moved_up_to:
                self._given.append(_Given(StorageWeakRef(storage), storage.nbytes(), self._batches))
                continue
            with torch.no_grad():  # in place, so that the batch's containers stay as they are
                tensor.set_(storage.clone(), tensor.storage_offset(), tensor.shape, tensor.stride())


def _is_shared(leaf: Any) -> bool:
    is_plain = isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and leaf.is_cpu
    return is_plain and not leaf.is_nested and not leaf.is_quantized and leaf.is_shared()
