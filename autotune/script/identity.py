"""Name a script's loaders, so that `autotune run` finds the one that the search took."""

from typing import Any

import torch
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from autotune.trial.sampling import length_of


def shuffles(loader: Any) -> bool:
    """Looks through the samplers that frameworks wrap around the user's."""
    sampler = loader._index_sampler
    for _ in range(6):
        if isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler):
            return True
        own = getattr(sampler, "__dict__", {})
        if own.get("shuffle") is True:
            return True
        sampler = own.get("batch_sampler", own.get("sampler"))
    return False


class Names:
    """A name is the dataset's class, whether it is shuffled and read with gradients, and which of that kind it is."""

    def __init__(self) -> None:
        self._seen: dict[str, list[object]] = {}
        self.order: list[str] = []

    def of(self, loader: Any) -> str:
        shuffled = shuffles(loader)
        kind = f"{type(loader.dataset).__name__}, {'shuffled' if shuffled else 'in order'}"
        kind += "" if torch.is_grad_enabled() else ", without gradients"
        # By length where there is one: some scripts build their training set anew for each epoch.
        which = length_of(loader.dataset) or id(loader.dataset)
        seen = self._seen.setdefault(kind, [])
        if which not in seen:
            seen.append(which)
        name = f"{kind}, no. {seen.index(which) + 1}"
        if name not in self.order:
            self.order.append(name)
        return name

    def matches(self, name: str, choice: str) -> bool:
        """`choice` is a whole name, a dataset's class, or a place in the order of first use."""
        if choice.isdigit():
            return self.order.index(name) + 1 == int(choice)
        return name == next((each for each in self.order if choice in (each, each.partition(",")[0])), None)


def is_same(name: str, items: int | None, recorded: str, recorded_items: int | None) -> bool:
    """Whether a loader is the one that a search took. Its place alone changes when a run skips a validation."""
    if name.rpartition(",")[0] != recorded.rpartition(",")[0]:
        return False
    if not items or not recorded_items:
        return name == recorded
    grown = name == recorded and (", shuffled" in name or 0.75 < items / recorded_items < 1.33)
    return items == recorded_items or grown
