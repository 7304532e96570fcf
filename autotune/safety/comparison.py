"""Reduce a sample to one hash for each of its parts, so that random parts can be told from fixed ones."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from autotune.loading.batches import column_length, named_parts, prebatched_length
from autotune.measure.records import SampleBatches, Workload

Digest = dict[str, bytes]
# Ends the path of an integer or a text: a label or an id, which seeded augmentation leaves alone.
EXACT = "#"


def _as_array(tensor: torch.Tensor) -> Any:
    dense = (tensor.dequantize() if tensor.is_quantized else tensor).to_dense()
    # NumPy lacks the small float types.
    return (dense.float() if dense.is_floating_point() and dense.itemsize < 4 else dense).numpy(force=True)


def flatten(value: Any, path: str, depth: int = 6) -> Iterator[tuple[str, Any]]:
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
            yield from flatten(part, f"{path}[{index if len(value) <= 8 else ''}]", depth - 1)
    elif depth and (named := named_parts(value)):
        for name, part in named.items():
            yield from flatten(part, f"{path}[{name!r}]", depth - 1)
    else:
        yield path, type(value).__name__


def digest(sample: Any) -> Digest:
    hashes: dict[str, Any] = {}
    for path, part in flatten(sample, "sample"):
        content = repr(part.shape).encode() + part.tobytes() if isinstance(part, np.ndarray) else part
        hashes.setdefault(path, hashlib.blake2b(digest_size=8)).update(
            content.encode() if isinstance(content, str) else content
        )
    return {path: each.digest() for path, each in hashes.items()}


def rows_of(item: Any) -> list[Any]:
    """The samples in an item that the dataset batched itself."""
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


def describe_paths(paths: set[str]) -> str:
    return ", ".join(sorted({path.removesuffix(EXACT) for path in paths})[:4])


def difference(today: SampleBatches, other: SampleBatches, tolerance: float) -> str | None:
    """None if they are the same. `today` was read twice."""
    if unstable := _difference(today[0], today[-1], 0.0):
        return f"Today's samples cannot be compared with it, as they stay random when seeded: {unstable}"
    return _difference(today[0], other[0], tolerance)


def other_epoch(today: Workload, other: Workload) -> str | None:
    if today.epoch_samples != other.epoch_samples:
        return f"An epoch has {other.epoch_samples} samples, and today {today.epoch_samples}"
    if today.baseline.batch_size != other.baseline.batch_size:
        return f"The batch size is {other.baseline.batch_size}, and today {today.baseline.batch_size}"
    return None


def _difference(today: list[dict[str, Any]], other: list[dict[str, Any]], tolerance: float) -> str | None:
    """A slower side may have read fewer batches."""
    if not (today and other):
        return "no batch could be read"
    worst = 0.0, ""
    for ours, theirs in zip(today, other, strict=False):
        if ours.keys() != theirs.keys():
            return f"only one of them has {_name(min(ours.keys() ^ theirs.keys()))}"
        for path, value in ours.items():
            one, two, name = np.asarray(value), np.asarray(theirs[path]), _name(path)
            if (one.shape, one.dtype.name) != (two.shape, two.dtype.name) and one.dtype.kind not in "SU":
                return f"{name} is {two.dtype} of shape {two.shape}, and today {one.dtype} of shape {one.shape}"
            if np.array_equal(one, two, equal_nan=one.dtype.kind in "fc"):
                continue
            if not _is_signal(one):
                return f"{name} is {_shown(two)}, and today {_shown(one)}"
            gaps = np.abs(one.astype(complex) - two)[(one != two) & ~(np.isnan(one) & np.isnan(two))]
            gap = float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max())
            worst = max(worst, (gap, f"{name} differs by up to {gap:.3g}, in {gaps.size / one.size:.1%} of its values"))
    return worst[1] if worst[0] > tolerance else None


def _is_signal(array: Any) -> bool:
    """Floats, and the small integers of images. A tolerance must not pass a label or a token that is off by one."""
    return bool(array.dtype.kind in "fc" or (array.dtype.kind in "iu" and array.itemsize <= 2 and array.ndim > 2))


def _name(path: str) -> str:
    return path.rpartition(" (")[0].removesuffix("#")


def _shown(array: Any) -> str:
    return str(array.reshape(-1)[:4].tolist())[:80]
