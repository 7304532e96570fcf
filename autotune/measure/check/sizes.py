"""See whether some batches may be larger than those that a search meets."""

import contextlib
import copy
import dataclasses
import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from autotune.holds import LARGER_BATCHES, Hold
from autotune.measure.batches import leaves
from autotune.measure.check.reading import fetch_one
from autotune.measure.workspace import Workspace

UNEVEN = Hold(
    LARGER_BATCHES,
    "A batch grows with its samples, so a rare large one could run out of memory. Pad or crop to a fixed size, or list "
    "the batch sizes that are known to fit under 'search:'.",
)
_SAMPLES = 64
_SECONDS = 0.3


@dataclasses.dataclass(frozen=True)
class SizeJob:
    """Whether batches vary. A long sample may be too rare to meet, so the collate function is also given one."""

    keys: list[Any] | None
    collate: Any

    def __call__(self, dataset: Any, workspace: Workspace) -> bool:
        items = iter(dataset) if self.keys is None else (fetch_one(dataset, key, True) for key in self.keys)
        sample, deadline = next(items), time.perf_counter() + _SECONDS
        usual = self._elements(sample, sample)
        for axis, alone in itertools.product((0, -1), (False, True)):
            for longer in _each_longer(sample, axis) if alone else [_longer(sample, axis)]:
                with contextlib.suppress(Exception):  # as where samples are stacked: all must have one size
                    if self._elements(sample, longer) > usual:
                        return True
        others = itertools.takewhile(lambda _: time.perf_counter() < deadline, itertools.islice(items, _SAMPLES))
        return any(self._elements(other, other) != usual for other in others)

    def _elements(self, *samples: Any) -> int:
        batch = self.collate([copy.deepcopy(sample) for sample in samples])
        return sum(int(np.prod(leaf.shape)) for leaf in leaves(batch) if isinstance(leaf, torch.Tensor | np.ndarray))


def _fields(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    is_record = isinstance(value, tuple | list) and not all(isinstance(part, int | float) for part in value)
    return dict(enumerate(value)) if is_record else {}


def _rebuilt(like: Any, fields: dict[Any, Any]) -> Any:
    return fields if isinstance(like, Mapping) else getattr(like, "_make", type(like))(fields.values())


def _longer(value: Any, axis: int) -> Any:
    """With every sequence in it twice as long."""
    if fields := _fields(value):
        return _rebuilt(value, {name: _longer(part, axis) for name, part in fields.items()})
    if isinstance(value, torch.Tensor | np.ndarray) and value.ndim:
        return torch.cat([value, value], axis) if isinstance(value, torch.Tensor) else np.concatenate([value] * 2, axis)
    return value * 2 if isinstance(value, list | str) else value


def _each_longer(sample: Any, axis: int) -> Iterator[Any]:
    fields = _fields(sample)
    return (_rebuilt(sample, fields | {name: _longer(part, axis)}) for name, part in fields.items())
