"""Compare samples or batches: for equality through hashes of their parts, or within a tolerance through their values.

Every data check uses it. Importing it does not import torch, as the driver compares the batches of two hosts.
"""

import hashlib
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from autotune.measure.records import SampleBatches

_KEPT_FLOATS = 4096  # of one array
_ROUNDING_STEPS = 32  # of its largest value, by which the order of a sum may change an array
Digest = dict[str, bytes]  # a hash for each part of a sample or a batch, by its path


def digest(value: Any, path: str = "sample", *, strict: bool = False) -> Digest:
    """Hash each leaf of `value`, by its path. `strict` also hashes container types and tensor layouts."""
    from autotune.loading.batches import Detail, flatten

    return _hashes(flatten(value, path, Detail.LAYOUT if strict else Detail.VALUES))


def _hashes(parts: Iterable[tuple[str, Any]]) -> Digest:
    """Hash the parts that `flatten` yields. Those that share a path share a hash."""
    hashes: dict[str, Any] = {}
    for part_path, part in parts:
        content = repr(part.shape).encode() + part.tobytes() if isinstance(part, np.ndarray) else part
        hasher = hashes.setdefault(part_path, hashlib.blake2b(digest_size=8))
        hasher.update(content.encode() if isinstance(content, str) else content)
    return {part_path: hasher.digest() for part_path, hasher in hashes.items()}


class BatchSummary:
    """What is kept of a batch, to tell later whether another process has loaded the same.

    Floats may differ in their last bits, as sums depend on the number of threads. So a large array of them is kept as
    some of its elements and the means of its blocks, and all else as a hash.
    """

    def __init__(self, batch: Any) -> None:
        from autotune.loading.batches import Detail, flatten

        self._floats: dict[str, list[Any]] = {}
        exact = []
        for path, part in flatten(batch, "batch", Detail.TYPES):
            if isinstance(part, np.ndarray) and part.dtype.kind == "f" and part.size:
                self._floats.setdefault(path, []).append(_thinned(part))
                exact.append((path, repr(part.shape)))
            else:
                exact.append((path, part))
        self._hashes = _hashes(exact)

    def differences(self, other: "BatchSummary") -> str:
        """Name a few parts in which the batches differ, or return "" if they are equal."""
        paths = differing_parts([(self._hashes, other._hashes)])
        for path in self._floats.keys() - paths:
            if not all(map(_are_close, self._floats[path], other._floats.get(path, ()))):
                paths.add(path)
        return describe_paths(paths)


def _thinned(array: Any) -> Any:
    """Return evenly spread elements of an array, and the mean of the block that each begins."""
    flat, step = array.reshape(-1), math.ceil(array.size / _KEPT_FLOATS)
    with np.errstate(all="ignore"):
        means = np.add.reduceat(flat, np.arange(0, flat.size, step), dtype=np.float64) / step
    return np.concatenate([flat[::step], means.astype(flat.dtype)])


def _are_close(one: Any, other: Any) -> bool:
    largest = np.abs(one[np.isfinite(one)]).max(initial=0)
    rounding = _ROUNDING_STEPS * min(np.finfo(one.dtype).eps, np.finfo(np.float32).eps)
    return bool(np.allclose(one, other, rtol=0, atol=rounding * float(largest), equal_nan=True))


def differing_parts(pairs: Iterable[tuple[Digest, Digest]]) -> set[str]:
    """Return the paths at which any pair of digests differs."""
    return {path for one, other in pairs for path in one | other if one.get(path) != other.get(path)}


def describe_paths(paths: Iterable[str]) -> str:
    """Name a few parts of a sample, for a message."""
    return ", ".join(sorted({path.removesuffix("#") for path in paths})[:4])


def describe_difference(baseline: SampleBatches, other: SampleBatches, tolerance: float) -> str | None:
    """Say how the batches under another choice differ from two reads of the baseline's, or None if they agree."""
    if unstable := _difference(baseline[0], baseline[-1], 0.0):
        return f"The baseline's samples cannot be compared with it, as they stay random when seeded: {unstable}"
    return _difference(baseline[0], other[0], tolerance)


def _difference(baseline: list[dict[str, Any]], other: list[dict[str, Any]], tolerance: float) -> str | None:
    """Describe the largest difference between two lists of batches. The slower side may have read fewer."""
    if not (baseline and other):
        return "no batch could be read"
    worst = 0.0, ""
    for ours, theirs in zip(baseline, other, strict=False):
        if ours.keys() != theirs.keys():
            return f"only one of them has {_name(min(ours.keys() ^ theirs.keys()))}"
        for path, value in ours.items():
            old, new, name = np.asarray(value), np.asarray(theirs[path]), _name(path)
            if (old.shape, old.dtype.name) != (new.shape, new.dtype.name) and old.dtype.kind not in "SU":
                return f"{name} is {new.dtype} of shape {new.shape}, and was {old.dtype} of shape {old.shape}"
            if np.array_equal(old, new, equal_nan=old.dtype.kind in "fc"):
                continue
            if not _is_signal(old):
                return f"{name} is {_first_values(new)}, and was {_first_values(old)}"
            gaps = np.abs(old.astype(complex) - new)[(old != new) & ~(np.isnan(old) & np.isnan(new))]
            gap = float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max())
            worst = max(worst, (gap, f"{name} differs by up to {gap:.3g}, in {gaps.size / old.size:.1%} of its values"))
    return worst[1] if worst[0] > tolerance else None


def _is_signal(array: Any) -> bool:
    """Whether a tolerance applies: to floats and to images of small integers, but never to labels or tokens."""
    return bool(array.dtype.kind in "fc" or (array.dtype.kind in "iu" and array.itemsize <= 2 and array.ndim > 2))


def _name(numbered_path: str) -> str:
    return describe_paths([numbered_path.rpartition(" (")[0]])


def _first_values(array: Any) -> str:
    return str(array.reshape(-1)[:4].tolist())[:80]
