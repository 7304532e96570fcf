"""Check whether a sampler's items may be drawn sooner than the script's own loader would draw them."""

import dataclasses
import itertools
import time
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler

from autotune.loading.batches import length_of
from autotune.loading.objects import walk_objects
from autotune.loading.torch_internals import index_sampler
from autotune.measure.heartbeat import Heartbeat
from autotune.safety.seeding import global_generators, held_generators, preserve_generators, state_digest

_SECONDS = 0.3


def _innermost(sampler: Any) -> Any:
    return sampler.sampler if type(sampler) is BatchSampler else sampler


def is_torch_sampler(sampler: Any) -> bool:
    """Whether it is one of torch's samplers, which take all that they need at an epoch's first draw."""
    return type(_innermost(sampler)).__module__.startswith("torch.utils.data.")


def epoch_length(loader: Any) -> int | None:
    """Return the batches in an epoch, or None. If the sampler draws an epoch to count them, that is undone."""
    sampler = index_sampler(loader)
    with preserve_generators([] if is_torch_sampler(sampler) else [*global_generators(), *sampler_generators(loader)]):
        return length_of(sampler)


def sampler_generators(loader: Any) -> list[Any]:
    """Return the generators that last from one epoch to the next, and that the sampler may draw from."""
    sampler = _innermost(index_sampler(loader))
    if is_torch_sampler(sampler):
        return [generator] if (generator := getattr(sampler, "generator", None)) else []
    of_dataset = set(map(id, held_generators(loader.dataset)))
    return [each for each in held_generators(sampler) if id(each) not in of_dataset]


@dataclasses.dataclass(frozen=True)
class LazySamplerJob:
    """A job that tells whether a sampler draws an epoch's later items from a source that outlasts the epoch."""

    sampler: Any

    def __call__(self, dataset: Any, heartbeat: Heartbeat) -> bool:
        of_dataset = {id(value) for _, value in walk_objects(dataset, code=False)}
        if any(
            isinstance(each, Iterator) and id(each) not in of_dataset
            for _, each in walk_objects(self.sampler, code=False)
        ):
            return True
        items = iter(self.sampler)
        next(items, None)
        before, until = list(map(state_digest, global_generators())), time.perf_counter() + _SECONDS
        for _ in itertools.takewhile(lambda _: time.perf_counter() < until, items):
            pass
        return before != list(map(state_digest, global_generators()))
