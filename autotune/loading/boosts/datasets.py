"""What the boosts that stand in for a dataset must know of it."""

from typing import Any

from torch.utils.data import Subset


def reads_as(dataset: Any, kind: type) -> bool:
    """Whether it is of that class, and has no way of reading of its own."""
    names = ("__getitem__", "__getitems__")
    return isinstance(dataset, kind) and all(getattr(type(dataset), n, None) is getattr(kind, n, None) for n in names)


def is_checkpointed(dataset: Any) -> bool:
    """A stateful loader would ask the stand-in for its state."""
    return hasattr(dataset, "state_dict")


def unwrap_subsets(dataset: Any) -> tuple[list[Subset[Any]], Any]:
    """The subsets around a dataset, outermost first, and the dataset itself."""
    subsets = []
    while reads_as(dataset, Subset):
        subsets.append(dataset)
        dataset = dataset.dataset
    return subsets, dataset
