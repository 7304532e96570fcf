"""Name a script's loaders, so that `autotune run` knows those that the search took."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from autotune.loading.batches import length_of
from autotune.loading.building import settings_of
from autotune.loading.fingerprints import object_snapshot
from autotune.loading.torch_internals import index_sampler
from autotune.measure.records import LoaderInfo

WITHOUT_GRADIENTS = ", without gradients"


def shuffles(loader: Any) -> bool:
    """Looks through the samplers that frameworks wrap around the user's."""
    sampler = index_sampler(loader)
    for _ in range(6):
        is_random = isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
        own = getattr(sampler, "__dict__", {})
        if is_random or type(sampler).__name__ == "RandomSampler" or own.get("shuffle") is True:
            return True
        sampler = own.get("batch_sampler", own.get("sampler"))
    return False


class _Known:
    def __init__(self, signs: LoaderInfo, loader: Any) -> None:
        self.signs = signs
        self.meet(loader)

    def meet(self, loader: Any) -> None:
        self.loader = weakref.ref(loader)
        self._dataset: Callable[[], Any] = lambda: None
        with contextlib.suppress(TypeError):  # a list has no weak references
            self._dataset = weakref.ref(loader.dataset)

    def is_replaced_by(self, loader: Any) -> bool:
        """Scripts build loaders anew for each epoch. It is another only if the old one still lives, and differs."""

        def parts(each: Any) -> tuple[Any, ...]:
            return each.dataset, each.collate_fn, settings_of(each).batch_size

        if (old := self.loader()) is not None:
            return object_snapshot(parts(old)) == object_snapshot(parts(loader))
        dataset = self._dataset()
        return (
            dataset is None or dataset is loader.dataset or object_snapshot(dataset) == object_snapshot(loader.dataset)
        )


class LoaderRegistry:
    """A name is the dataset's class, whether it is shuffled and read with gradients, and which of that kind it is."""

    def __init__(self) -> None:
        self._known: dict[str, list[_Known]] = {}
        self.order: list[str] = []

    def of(self, loader: Any, in_use: Callable[[str], bool] = lambda name: False) -> LoaderInfo:
        """`in_use` tells the names whose loaders are being read, and so are not replaced by this one."""
        kind = f"{type(loader.dataset).__name__}, {'shuffled' if shuffles(loader) else 'in order'}"
        kind += "" if torch.is_grad_enabled() else WITHOUT_GRADIENTS
        of_kind, items = self._known.setdefault(kind, []), length_of(loader.dataset)
        twins = [known for known in of_kind if known.signs.items == items]
        same = [known for known in twins if known.loader() is loader]
        replaced = (known for known in twins if not in_use(known.signs.name) and known.is_replaced_by(loader))
        if known := same[0] if same else next(replaced, None):
            known.meet(loader)
        else:
            signs = LoaderInfo(f"{kind}, no. {len(of_kind) + 1}", items, len(twins), type(loader).__name__)
            of_kind.append(known := _Known(signs, loader))
            self.order.append(signs.name)
        own = settings_of(loader)
        return dataclasses.replace(known.signs, batch_size=own.batch_size, num_workers=own.num_workers)

    def matches(self, name: str, choice: str) -> bool:
        """`choice` is a whole name, a dataset's class, or a place in the order of first use."""
        if choice.isdigit():
            return self.order.index(name) + 1 == int(choice)
        return name == next((each for each in self.order if choice in (each, each.partition(",")[0])), None)
