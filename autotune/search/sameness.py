"""Say how the batches under one of the user's choices differ from today's."""

from typing import Any

import numpy as np

from autotune.records import Specimens, Workload


def difference(today: Specimens, other: Specimens, tolerance: float) -> str | None:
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
