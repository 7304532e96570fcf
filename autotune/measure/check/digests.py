"""Reduce a sample to one hash for each of its parts, so that random parts can be told from fixed ones."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from autotune.measure.batches import column_length, fields, premade_length

Digest = dict[str, bytes]
# Ends the path of an integer or a text: a label or an id, which seeded augmentation leaves alone.
EXACT = "#"


def _as_array(tensor: torch.Tensor) -> Any:
    dense = (tensor.dequantize() if tensor.is_quantized else tensor).to_dense()
    # NumPy lacks the small float types.
    return (dense.float() if dense.is_floating_point() and dense.itemsize < 4 else dense).numpy(force=True)


def parts(value: Any, path: str, depth: int = 6) -> Iterator[tuple[str, Any]]:
    """Its arrays, numbers and texts with their paths. The items of a long list share one."""
    if isinstance(value, torch.Tensor):
        value = [part.numpy(force=True) for part in value.unbind()] if value.is_nested else _as_array(value)
    elif hasattr(type(value), "__array_interface__") or isinstance(value, float):  # also Pillow's images
        value = np.asarray(value)
    if isinstance(value, np.ndarray) and value.dtype != object:
        yield path + EXACT * (value.size == 1 and value.dtype.kind in "biuSU"), value
    elif isinstance(value, bytes | str | int | None):
        yield path + EXACT, value if isinstance(value, bytes) else ascii(value)
    elif depth and isinstance(value, list | tuple | np.ndarray):
        if len(value) > 8 and isinstance(value[0], int | float):
            yield path, repr(list(value))
            return
        for index, part in enumerate(value):
            yield from parts(part, f"{path}[{index if len(value) <= 8 else ''}]", depth - 1)
    elif depth and (named := fields(value)):
        for name, part in named.items():
            yield from parts(part, f"{path}[{name!r}]", depth - 1)
    else:
        yield path, type(value).__name__


def digest(sample: Any) -> Digest:
    hashes: dict[str, Any] = {}
    for path, part in parts(sample, "sample"):
        content = repr(part.shape).encode() + part.tobytes() if isinstance(part, np.ndarray) else part
        hashes.setdefault(path, hashlib.blake2b(digest_size=8)).update(
            content.encode() if isinstance(content, str) else content
        )
    return {path: each.digest() for path, each in hashes.items()}


def rows_of(item: Any) -> list[Any]:
    """The samples in an item that the dataset batched itself."""
    length = premade_length(item)
    if length is None:
        return [item]
    if named := fields(item):
        return [_row(named, row) for row in range(length)]
    if isinstance(item, list | tuple) and all(column_length(column) == length for column in item):
        return [[_row(column, row) for column in item] for row in range(length)]
    return list(item)


def _row(column: Any, row: int) -> Any:
    return {name: _row(part, row) for name, part in column.items()} if isinstance(column, Mapping) else column[row]


def named(paths: set[str]) -> str:
    return ", ".join(sorted({path.removesuffix(EXACT) for path in paths})[:4])
