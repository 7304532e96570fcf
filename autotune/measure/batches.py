"""Look inside a batch of any shape."""

import contextlib
import copy
import dataclasses
import math
import timeit
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from autotune.engines.internals import pinned, version


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def fields(value: Any) -> Mapping[Any, Any] | None:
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
    named = fields(value)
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
    inner = [length for part in (fields(value) or {}).values() for length in _lengths(part, depth - 1)]
    return [length for length in stated if isinstance(length, int)] + inner


def count_samples(batch: Any, batch_size: int | None) -> int:
    """Samples in a batch that came with no indices, as a stream's does."""
    if batch_size is None:
        return premade_length(batch) or 1
    lengths = _lengths(batch)
    if batch_size in lengths or any(_is_array(a) and a.shape[1:2] == (batch_size,) for a in leaves(batch)):
        return batch_size
    return next((length for length in lengths if length < batch_size), batch_size)


def column_length(column: Any) -> int | None:
    if isinstance(column, Mapping):
        return premade_length(column)
    return len(column) if _is_array(column) or isinstance(column, list | tuple) else None


def premade_length(item: Any) -> int | None:
    """The rows of an item that the dataset batched itself: all its columns have that length."""
    named = fields(item)
    columns = list(named.values()) if named else item if isinstance(item, list | tuple) else [item]
    if isinstance(item, list) and item and not any(_is_array(c) or isinstance(c, list) for c in columns):
        return len(item)  # a list of samples
    lengths = set(map(column_length, columns))
    if isinstance(item, list) and len(lengths) > 1 and None not in lengths:
        return len(item)  # samples of uneven size
    return lengths.pop() if len(lengths) == 1 else None


@dataclasses.dataclass(frozen=True)
class Size:
    total: int = 0
    shared: int = 0  # tensors, which travel through shared memory
    narrow: int = 0  # with one byte for each element
    tensors: int = 0


def size_of(batch: Any) -> Size:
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
    return Size(total, shared, narrow, tensors)


def sample_shape(batch: Any) -> tuple[int, ...] | None:
    """The shape of a batch's largest array, without its first dimension."""
    arrays = [leaf for leaf in leaves(batch) if _is_array(leaf) and not getattr(leaf, "is_nested", False)]
    return tuple(max(arrays, key=lambda array: math.prod(array.shape)).shape[1:]) if arrays else None


def rewrapped(batch: Any) -> Any:
    """The same tensors in new containers, for a step that pops or replaces fields."""
    if type(batch) is dict:
        return {key: rewrapped(value) for key, value in batch.items()}
    if type(batch) in (list, tuple):
        return type(batch)(map(rewrapped, batch)) if len(batch) <= 16 else type(batch)(batch)
    return batch if isinstance(batch, torch.Tensor | np.ndarray) else copy.copy(batch)


class Replay:
    """A cached batch that stays the same when a step changes it in place."""

    def __init__(self, batch: Any, samples: int, pin: bool) -> None:
        self.samples = samples
        self._original = copy.deepcopy(batch)  # also out of shared memory
        self._pin = pin
        self._renew()

    def _renew(self) -> None:
        self._batch = copy.deepcopy(self._original)
        if self._pin:
            self._batch = pinned(self._batch)
        self._tensors = [leaf for leaf in leaves(self._batch) if isinstance(leaf, torch.Tensor)][:16]
        self._versions = [version(tensor) for tensor in self._tensors]

    def pinning_seconds(self) -> float:
        """Its second time, when the allocator has the blocks, as it does in training."""
        return min(timeit.repeat(lambda: pinned(self._original), repeat=2, number=1)) if self._pin else 0.0

    def batch(self) -> Any:
        if self._versions != [version(tensor) for tensor in self._tensors]:
            self._renew()
        return rewrapped(self._batch)
