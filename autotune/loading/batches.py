"""Look inside a batch of any structure: its parts, its samples and its size."""

import contextlib
import copy
import dataclasses
import enum
import math
import os
import pickle
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from autotune.config.knobs import HELD_BATCHES
from autotune.loading.torch_internals import tensor_version
from autotune.profiles import limits


def length_of(sized: Any) -> int | None:
    """Return `len(sized)`, or None if it has no length."""
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def named_parts(value: Any) -> Mapping[Any, Any] | None:
    """Return the parts of a mapping, a dataclass or another object by name. None for a sequence or a scalar."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, torch.Tensor | np.ndarray | str | bytes | int | float | list | tuple | type):
        return None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    slots = [name for name in getattr(value, "__slots__", ()) if hasattr(value, name)]
    return getattr(value, "__dict__", None) or {name: getattr(value, name) for name in slots} or None


def leaves(value: Any, depth: int = 6) -> Iterator[Any]:
    """Yield the tensors, arrays and scalars in a batch, however they are nested."""
    named = named_parts(value)
    parts = value if isinstance(value, list | tuple) else named.values() if named else None
    if parts is None or not depth:
        yield value
        return
    for part in parts:
        yield from leaves(part, depth - 1)


def is_dense_tensor(value: Any) -> bool:
    """Whether it is a tensor that is neither sparse nor nested."""
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0


def _lengths(value: Any, depth: int = 4) -> list[int]:
    """Return the numbers in a batch that could be its size, the likeliest first."""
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
    """Count the samples in a batch whose indices are not known, as in a stream's."""
    if batch_size is None:
        return prebatched_length(batch) or 1
    lengths = _lengths(batch)
    if batch_size in lengths or any(_is_array(a) and a.shape[1:2] == (batch_size,) for a in leaves(batch)):
        return batch_size
    return next((length for length in lengths if length < batch_size), batch_size)


def column_length(column: Any) -> int | None:
    """Return the rows in one field of a batch, or None if it has none."""
    if isinstance(column, Mapping):
        return prebatched_length(column)
    return len(column) if _is_array(column) or isinstance(column, list | tuple) else None


def prebatched_length(item: Any) -> int | None:
    """Count the samples in an item that the dataset has batched itself. None if it looks like one sample."""
    named = named_parts(item)
    columns = list(named.values()) if named else item if isinstance(item, list | tuple) else [item]
    if isinstance(item, list) and item and not any(_is_array(c) or isinstance(c, list) for c in columns):
        return len(item)  # a list of samples
    lengths = set(map(column_length, columns))
    if isinstance(item, list) and len(lengths) > 1 and None not in lengths:
        return len(item)  # samples of uneven size
    return lengths.pop() if len(lengths) == 1 else None


class BatchSize(NamedTuple):
    """How much memory a batch takes. The fields are those of a `Measurement`."""

    batch_bytes: int = 0
    shared_bytes: int = 0  # the part in tensors, which travel through shared memory
    narrow_bytes: int = 0  # what it would take with one byte for each element
    batch_tensors: int = 0


def batch_size_in_bytes(batch: Any) -> BatchSize:
    """Add up the memory of a batch's leaves."""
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
    """Return the shape of a batch's largest array, without its first dimension."""
    arrays = [leaf for leaf in leaves(batch) if _is_array(leaf) and not getattr(leaf, "is_nested", False)]
    return tuple(max(arrays, key=lambda array: math.prod(array.shape)).shape[1:]) if arrays else None


def copy_containers(batch: Any) -> Any:
    """Return the same tensors in new containers, for a step that pops or replaces fields."""
    if type(batch) is dict:
        return {key: copy_containers(value) for key, value in batch.items()}
    if type(batch) in (list, tuple):
        return type(batch)(map(copy_containers, batch)) if len(batch) <= 16 else type(batch)(batch)
    return batch if isinstance(batch, torch.Tensor | np.ndarray) else copy.copy(batch)


class CachedBatch:
    """A batch that can be given to the step again and again, even if the step changes it in place."""

    def __init__(self, batch: Any, samples: int) -> None:
        self.samples = samples
        self._original = copy.deepcopy(batch)  # also out of shared memory
        self._pin: Callable[[Any], Any] | None = None
        self._renew()

    def pin_with(self, pin: Callable[[Any], Any] | None) -> None:
        """From now on, give the batch as `pin` returns it, or as it was loaded."""
        if pin != self._pin:
            self._pin = pin
            self._renew()

    def _renew(self) -> None:
        """Copy the original batch again, and note its tensors' versions, which show a change in place."""
        self._batch = copy.deepcopy(self._original)
        if self._pin:
            self._batch = self._pin(self._batch)
        self._tensors = [leaf for leaf in leaves(self._batch) if isinstance(leaf, torch.Tensor)][:16]
        self._versions = [tensor_version(tensor) for tensor in self._tensors]

    def pinning_seconds(self) -> float:
        """Time the pinning of the batch once the allocator has its blocks, as it does in training."""
        if not self._pin:
            return 0.0
        for _ in range(2):
            batch = copy.deepcopy(self._original)  # its own `pin_memory()` may change it in place
            began = time.perf_counter()
            self._pin(batch)
        return time.perf_counter() - began

    def batch(self) -> Any:
        """Return the batch as it was loaded."""
        if self._versions != [tensor_version(tensor) for tensor in self._tensors]:
            self._renew()
        return copy_containers(self._batch)


_MAX_KEPT_TENSORS = 256  # tensors
_KEPT_SHARE = 0.25  # of the descriptors and of the shared memory, which kept tensors may take
_SMALL_TENSOR = 2**18  # bytes, which take about as long to copy as to receive


class _Delivered(NamedTuple):
    storage: StorageWeakRef
    size: int
    batch: int


class SharedTensorLimiter:
    """Lets a loop keep and resize tensors from its batches, as it could without workers. Call it with each batch.

    A tensor from a worker cannot grow, and holds a file descriptor and shared memory for as long as it lives. So small
    ones are moved to ordinary memory, and those of a short batch, which a loop may pad. Once many earlier tensors are
    still alive, new ones of their size are moved too.
    """

    def __init__(self) -> None:
        self._max_tensors = min(_MAX_KEPT_TENSORS, (limits.open_files() or math.inf) * _KEPT_SHARE)
        self._max_bytes = (limits.shared_memory_free() or math.inf) * _KEPT_SHARE
        self._delivered: list[_Delivered] = []
        self._batches, self._moved_up_to = 0, float(_SMALL_TENSOR)

    def __call__(self, batch: Any, *, is_short: bool = False) -> None:
        self._batches += 1
        self._delivered = [each for each in self._delivered if not each.storage.expired()]
        kept = [each.size for each in self._delivered if each.batch <= self._batches - HELD_BATCHES]
        if len(kept) > self._max_tensors or sum(kept) > self._max_bytes:
            self._moved_up_to = 2 * statistics.median(kept)
            self._delivered = [each for each in self._delivered if each.size > self._moved_up_to]
        copies: dict[int, torch.UntypedStorage] = {}  # views of one tensor stay so
        for tensor in list(filter(_is_borrowed, leaves(batch))):
            storage = tensor.untyped_storage()
            if is_short or storage.nbytes() <= self._moved_up_to:
                if storage.data_ptr() not in copies:
                    copies[storage.data_ptr()] = storage.clone()
                with torch.no_grad():  # in place, so that the batch's containers stay as they are
                    tensor.set_(copies[storage.data_ptr()], tensor.storage_offset(), tensor.shape, tensor.stride())
            elif tensor.is_shared():
                self._delivered.append(_Delivered(StorageWeakRef(storage), storage.nbytes(), self._batches))


def _is_borrowed(leaf: Any) -> bool:
    """Whether it is a tensor in memory that came from a worker. Pinning has made a copy already."""
    is_plain = is_dense_tensor(leaf) and leaf.is_cpu and not leaf.is_quantized
    return is_plain and not leaf.untyped_storage().resizable() and not leaf.is_pinned()


# Ends the path of an integer or a text: a label or an id, which seeded augmentation leaves alone.
EXACT = "#"


def _as_array(tensor: torch.Tensor) -> Any:
    dense = (tensor.dequantize() if tensor.is_quantized else tensor).to_dense()
    # NumPy lacks the small float types. And a tensor that NumPy has seen can no longer be resized.
    return (dense.float() if dense.is_floating_point() and dense.itemsize < 4 else dense.clone()).numpy(force=True)


class Detail(enum.IntEnum):
    """How much of a batch `flatten` describes."""

    VALUES = enum.auto()
    TYPES = enum.auto()  # also the types of its containers, and the dtypes and attributes of its tensors
    LAYOUT = enum.auto()  # all that a loop could notice: also strides, and the pickles of objects without parts


def flatten(value: Any, path: str, detail: Detail = Detail.VALUES, depth: int = 8) -> Iterator[tuple[str, Any]]:
    """Yield a batch's or a sample's content as NumPy arrays, texts and bytes, each with its path.

    The items of a long list share one path.
    """
    if detail >= Detail.TYPES:
        layout = (value.dtype, value.requires_grad) if is_dense_tensor(value) else ()
        strides = value.stride() if layout and detail is Detail.LAYOUT else ()
        yield f"the type or layout of {path}", repr((type(value).__name__, layout, strides))
    if isinstance(value, torch.Tensor):
        if detail >= Detail.TYPES:
            public = {name: part for name, part in vars(value).items() if not name.startswith("_")}
            yield from flatten(public, f"{path}.__dict__", depth=depth - 1)
        value = [part.numpy(force=True) for part in value.unbind()] if value.is_nested else _as_array(value)
    elif hasattr(type(value), "__array_interface__") or isinstance(value, float):  # also Pillow's images
        value = np.asarray(value)
    elif isinstance(value, os.PathLike | set | frozenset):  # equal ones may differ inside
        value = os.fspath(value) if isinstance(value, os.PathLike) else sorted(map(repr, value))
    if isinstance(value, np.ndarray) and value.dtype != object:
        yield path + EXACT if value.size == 1 and value.dtype.kind in "biuSU" else path, value
    elif isinstance(value, bytes | str | int | None):
        yield path + EXACT, value if isinstance(value, bytes) else ascii(value)
    elif depth > 0 and isinstance(value, list | tuple | np.ndarray):
        is_long = len(value) > 8
        if is_long and isinstance(value[0], int | float):
            yield path, repr(list(value))
            return
        for index, part in enumerate(value):
            yield from flatten(part, f"{path}[{'' if is_long else index}]", detail, depth - 1)
    elif depth > 0 and (named := named_parts(value)):
        for name, part in named.items():
            yield from flatten(part, f"{path}[{name!r}]", detail, depth - 1)
    else:
        yield path, pickle.dumps(value) if detail is Detail.LAYOUT else type(value).__name__


def rows_of(item: Any) -> list[Any]:
    """Split an item that the dataset has batched itself into its samples. Any other item is one sample."""
    length = prebatched_length(item)
    if length is None:
        return [item]
    if named := named_parts(item):
        return [_row(named, row) for row in range(length)]
    if isinstance(item, list | tuple) and all(column_length(column) == length for column in item):
        return [[_row(column, row) for column in item] for row in range(length)]
    return list(item)


def _row(column: Any, row: int) -> Any:
    return {name: _row(part, row) for name, part in column.items()} if isinstance(column, Mapping) else column[row]
