"""Look inside a batch of any shape."""

import contextlib
import copy
import dataclasses
import math
import statistics
import timeit
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from autotune.loading.torch_internals import pin_batch, tensor_version
from autotune.profiles import limits


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def named_parts(value: Any) -> Mapping[Any, Any] | None:
    """The named parts of a mapping or an object."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, torch.Tensor | np.ndarray | str | bytes | int | float | list | tuple | type):
        return None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    slots = [name for name in getattr(value, "__slots__", ()) if hasattr(value, name)]
    return getattr(value, "__dict__", None) or {name: getattr(value, name) for name in slots} or None


def leaves(value: Any, depth: int = 6) -> Iterator[Any]:
    named = named_parts(value)
    parts = value if isinstance(value, list | tuple) else named.values() if named else None
    if parts is None or not depth:
        yield value
        return
    for part in parts:
        yield from leaves(part, depth - 1)


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0


def _lengths(value: Any, depth: int = 4) -> list[int]:
    """The numbers that could be a batch's size, the likeliest first."""
    if _is_array(value):
        return [len(value)]
    if not depth or isinstance(value, str | bytes):
        return []
    if isinstance(value, list | tuple):
        inner = [length for part in value[:8] for length in _lengths(part, depth - 1)]
        return [*inner, len(value)]
    stated = [getattr(value, name, None) for name in ("num_graphs", "batch_size")]
    if hasattr(type(value), "__len__") and not isinstance(value, Mapping):
        with contextlib.suppress(TypeError):
            stated.append(len(value))
    inner = [length for part in (named_parts(value) or {}).values() for length in _lengths(part, depth - 1)]
    return [length for length in stated if isinstance(length, int)] + inner


def count_samples(batch: Any, batch_size: int | None) -> int:
    """Samples in a batch that came with no indices, as a stream's does."""
    if batch_size is None:
        return prebatched_length(batch) or 1
    lengths = _lengths(batch)
    if batch_size in lengths or any(_is_array(a) and a.shape[1:2] == (batch_size,) for a in leaves(batch)):
        return batch_size
    return next((length for length in lengths if length < batch_size), batch_size)


def column_length(column: Any) -> int | None:
    if isinstance(column, Mapping):
        return prebatched_length(column)
    return len(column) if _is_array(column) or isinstance(column, list | tuple) else None


def prebatched_length(item: Any) -> int | None:
    """The rows of an item that the dataset batched itself: all its columns have that length."""
    named = named_parts(item)
    columns = list(named.values()) if named else item if isinstance(item, list | tuple) else [item]
    if isinstance(item, list) and item and not any(_is_array(c) or isinstance(c, list) for c in columns):
        return len(item)  # a list of samples
    lengths = set(map(column_length, columns))
    if isinstance(item, list) and len(lengths) > 1 and None not in lengths:
        return len(item)  # samples of uneven size
    return lengths.pop() if len(lengths) == 1 else None


@dataclasses.dataclass(frozen=True)
class BatchSize:
    total: int = 0
    shared: int = 0  # tensors, which travel through shared memory
    narrow: int = 0  # with one byte for each element
    tensors: int = 0


def batch_size_in_bytes(batch: Any) -> BatchSize:
    total = shared = narrow = tensors = 0
    for leaf in leaves(batch):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            size, elements = leaf.nbytes, leaf.numel()
            shared, tensors = shared + size, tensors + 1
        elif isinstance(leaf, np.ndarray):
            size, elements = leaf.nbytes, leaf.size
        else:
            size = elements = len(leaf) if isinstance(leaf, str | bytes) else 8
        total, narrow = total + size, narrow + elements
    return BatchSize(total, shared, narrow, tensors)


def sample_shape(batch: Any) -> tuple[int, ...] | None:
    """The shape of a batch's largest array, without its first dimension."""
    arrays = [leaf for leaf in leaves(batch) if _is_array(leaf) and not getattr(leaf, "is_nested", False)]
    return tuple(max(arrays, key=lambda array: math.prod(array.shape)).shape[1:]) if arrays else None


def copy_containers(batch: Any) -> Any:
    """The same tensors in new containers, for a step that pops or replaces fields."""
    if type(batch) is dict:
        return {key: copy_containers(value) for key, value in batch.items()}
    if type(batch) in (list, tuple):
        return type(batch)(map(copy_containers, batch)) if len(batch) <= 16 else type(batch)(batch)
    return batch if isinstance(batch, torch.Tensor | np.ndarray) else copy.copy(batch)


class CachedBatch:
    """A cached batch that stays the same when a step changes it in place."""

    def __init__(self, batch: Any, samples: int, pin: bool) -> None:
        self.samples = samples
        self._original = copy.deepcopy(batch)  # also out of shared memory
        self._pin = pin
        self._renew()

    def _renew(self) -> None:
        self._batch = copy.deepcopy(self._original)
        if self._pin:
            self._batch = pin_batch(self._batch)
        self._tensors = [leaf for leaf in leaves(self._batch) if isinstance(leaf, torch.Tensor)][:16]
        self._versions = [tensor_version(tensor) for tensor in self._tensors]

    def pinning_seconds(self) -> float:
        """Its second time, when the allocator has the blocks, as it does in training."""
        return min(timeit.repeat(lambda: pin_batch(self._original), repeat=2, number=1)) if self._pin else 0.0

    def batch(self) -> Any:
        if self._versions != [tensor_version(tensor) for tensor in self._tensors]:
            self._renew()
        return copy_containers(self._batch)


_MOST_KEPT = 256  # tensors
_SHARE = 4  # kept tensors may take one part in so many, of the descriptors and of the shared memory
_IN_USE = 2  # batches that any loop holds


class _Given(NamedTuple):
    storage: StorageWeakRef
    size: int
    batch: int


class SharedTensorLimiter:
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
