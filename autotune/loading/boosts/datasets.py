"""Questions about a dataset, for the boosts that put another object in its place."""

from typing import Any

from torch.utils.data import Subset


def reads_as(dataset: Any, kind: type) -> bool:
    """Whether the dataset is of the class `kind`, and does not override how that class reads samples."""
    names = ("__getitem__", "__getitems__")
    return isinstance(dataset, kind) and all(getattr(type(dataset), n, None) is getattr(kind, n, None) for n in names)


def is_checkpointed(dataset: Any) -> bool:
    """Whether a stateful loader would ask the dataset for its state, which a stand-in could not give."""
    return hasattr(dataset, "state_dict")


def unwrap_subsets(dataset: Any) -> tuple[list[Subset[Any]], Any]:
    """Return the `Subset` wrappers around a dataset, outermost first, and the dataset inside them."""
    subsets = []
    while reads_as(dataset, Subset):
        subsets.append(dataset)
        dataset = dataset.dataset
    return subsets, dataset
