"""Take a TensorDataset's batch with one indexing operation for each tensor, and not row by row."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from autotune.loading.batches import is_dense_tensor
from autotune.loading.objects import is_checkpointed, reads_as, unwrap_subsets
from autotune.loading.torch_internals import Fetcher


def fits(dataset: Any, collate: Any) -> bool:
    """Whether this is a plain TensorDataset with torch's collate function, so that indexing gives equal batches."""
    _, whole = unwrap_subsets(dataset)
    is_stock = collate is default_collate and reads_as(whole, TensorDataset) and not is_checkpointed(dataset)
    return is_stock and all(map(_stacks_alike, whole.tensors))


def _stacks_alike(tensor: Any) -> bool:
    """Whether indexing the tensor gives exactly what stacking its rows gives."""
    is_ordinary = type(tensor) is torch.Tensor and is_dense_tensor(tensor) and tensor.is_cpu
    if not is_ordinary or tensor.requires_grad or tensor.is_quantized:
        return False
    return bool(tensor.ndim <= 3 or tensor.is_contiguous())  # stacked images keep a channels-last layout


def adapt(fetcher: Fetcher, _: object, is_on: Callable[[], bool]) -> None:
    """Make the fetcher index the tensors with a whole batch at once."""
    if fetcher.auto_collation and fits(fetcher.dataset, fetcher.collate_fn):
        fetcher.dataset = _Rows(fetcher.dataset, is_on)
        fetcher.collate_fn = functools.partial(_collate, fetcher.collate_fn)


class _Columns(list[torch.Tensor]):
    """A batch that needs no collating."""


def _collate(collate: Callable[[Any], Any], fetched: Any) -> Any:
    return list(fetched) if isinstance(fetched, _Columns) else collate(fetched)


def _positions(subsets: list[Subset[Any]], indices: Any) -> Any:
    """Translate indices through nested subsets into rows of the innermost dataset."""
    for subset in subsets:
        held = subset.indices
        is_array = isinstance(held, torch.Tensor | np.ndarray)
        indices = np.asarray(held)[np.asarray(indices)] if is_array else [held[index] for index in indices]
    return np.asarray(indices)


class _Rows:
    """Stands in for a TensorDataset, and fetches a whole batch at once."""

    def __init__(self, dataset: Any, is_on: Callable[[], bool]) -> None:
        self._dataset, self._is_on = dataset, is_on

    def __getitems__(self, indices: Any) -> Any:
        # Looked at for each batch, as a script without workers may change the dataset at any time.
        subsets, whole = unwrap_subsets(self._dataset)
        with contextlib.suppress(IndexError, ValueError, TypeError, RuntimeError):  # odd indices go torch's way
            rows = _positions(subsets, indices)
            if self._is_on() and rows.ndim == 1 and rows.dtype.kind == "i" and fits(whole, default_collate):
                return _Columns(tensor.index_select(0, torch.from_numpy(rows)) for tensor in whole.tensors)
        return [self._dataset[index] for index in indices]
