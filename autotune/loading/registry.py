"""Give each of a script's loaders its `LoaderId` as it starts iterating."""

import contextlib
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import IterableDataset, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from autotune.loading.batches import length_of
from autotune.loading.borrowed import class_name
from autotune.loading.building import settings_of
from autotune.loading.fingerprints import object_snapshot
from autotune.loading.torch_internals import index_sampler
from autotune.profiles.identity import LoaderId, LoaderInfo


def shuffles(loader: Any) -> bool:
    """Whether the loader's order is random. It looks inside the samplers that frameworks wrap around the user's."""
    sampler = index_sampler(loader)
    for _ in range(6):
        is_random = isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
        attributes = getattr(sampler, "__dict__", {})
        if is_random or type(sampler).__name__ == "RandomSampler" or attributes.get("shuffle") is True:
            return True
        sampler = attributes.get("batch_sampler", attributes.get("sampler"))
    return False


def endless_epoch_length(loader: Any) -> int | None:
    """Count an epoch's batches if the loader's sampler never ends, and the loader itself cuts it into epochs."""
    is_endless = not isinstance(loader.dataset, IterableDataset) and length_of(index_sampler(loader)) is None
    return length_of(loader) if is_endless else None


class _Entry:
    """A known loader. It is held weakly, as the script decides how long its loaders live."""

    def __init__(self, info: LoaderInfo, loader: Any) -> None:
        self.info = info
        self.bind(loader)

    def bind(self, loader: Any) -> None:
        """Point this entry at a loader and its dataset, without keeping either alive."""
        self.loader = weakref.ref(loader)
        self._dataset: Callable[[], Any] = lambda: None
        with contextlib.suppress(TypeError):  # a list has no weak references
            self._dataset = weakref.ref(loader.dataset)

    def is_replaced_by(self, loader: Any) -> bool:
        """Whether `loader` is this one built anew, as for each epoch. It is, unless the old one lives and differs."""

        def parts(each: Any) -> tuple[Any, ...]:
            return each.dataset, each.collate_fn, settings_of(each).batch_size

        if (old := self.loader()) is not None:
            return object_snapshot(parts(old)) == object_snapshot(parts(loader))
        dataset = self._dataset()
        return (
            dataset is None or dataset is loader.dataset or object_snapshot(dataset) == object_snapshot(loader.dataset)
        )


class LoaderRegistry:
    """The loaders that a process has iterated so far."""

    def __init__(self) -> None:
        self._entries: dict[LoaderId, list[_Entry]] = {}  # by kind
        self.ids: list[LoaderId] = []  # in order of first use

    def identify(self, loader: Any, in_use: Callable[[str], bool] = lambda name: False) -> LoaderInfo:
        """Describe a loader. `in_use(name)` says that a known loader is being read, and so is not replaced by it."""
        kind = LoaderId(type(loader.dataset).__name__, shuffles(loader), torch.is_grad_enabled()).kind
        same_kind, items = self._entries.setdefault(kind, []), length_of(loader.dataset)
        twins = [entry for entry in same_kind if entry.info.items == items]
        same = (entry for entry in twins if entry.loader() is loader)
        replaced = (entry for entry in twins if not in_use(entry.info.name) and entry.is_replaced_by(loader))
        if entry := next(itertools.chain(same, replaced), None):
            entry.bind(loader)
        else:
            self.ids.append(kind._replace(number=len(same_kind) + 1))
            entry = _Entry(LoaderInfo(self.ids[-1].name, items, len(twins), class_name(loader)), loader)
            same_kind.append(entry)
        own = settings_of(loader)
        return entry.info.with_own(own, batch_size=own.batch_size)

    def find(self, train_loader: str) -> str | None:
        """Return the name of the loader that the config's `train_loader` means: by name, dataset class or number."""
        for number, each in enumerate(self.ids, 1):
            if train_loader in (each.name, each.label, each.dataset, str(number)):
                return each.name
        return None
