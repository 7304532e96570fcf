"""Read a loader's first samples alike in every host, so that the driver can compare the user's alternatives."""

import dataclasses
import itertools
import time
from typing import Any

import numpy as np

from autotune.engines.internals import index_sampler
from autotune.measure.check.digests import parts
from autotune.measure.check.reading import seed_alike
from autotune.measure.check.reference import Reference
from autotune.measure.repairs.reseeding import held_generators, seed_with
from autotune.measure.workspace import Workspace
from autotune.records import Specimens

_BATCHES, _SAMPLES = 8, 4  # a small part of each batch
_SECONDS, _MOST_BYTES = 0.2, 2**25  # after which no more are read


@dataclasses.dataclass(frozen=True)
class _Job:
    sampler: Any  # None for a stream
    collate: Any
    is_batched: bool
    most: int

    def __call__(self, dataset: Any, workspace: Workspace) -> list[dict[str, Any]]:
        seed_alike()
        for number, generator in enumerate(held_generators(dataset, self.sampler, self.collate)):
            seed_with(generator, number.to_bytes(8, "big"))
        items = iter(dataset if self.sampler is None else self.sampler)
        read, size, began = list[dict[str, Any]](), 0, 0.0
        while len(read) < self.most and (samples := self._samples(dataset, items)):
            batch = self.collate(samples if self.is_batched else samples[0])
            read.append({f"{path} ({number})": value for number, (path, value) in enumerate(parts(batch, "batch"))})
            size, began = size + sum(np.asarray(each).nbytes for each in read[-1].values()), began or time.monotonic()
            workspace.pulse()
            if size > _MOST_BYTES or time.monotonic() > began + _SECONDS:
                break
        return read

    def _samples(self, dataset: Any, items: Any) -> Any:
        if self.sampler is None:
            return list(itertools.islice(items, _SAMPLES if self.is_batched else 1))
        keys = [key for item in itertools.islice(items, 1) for key in (item if self.is_batched else [item])][:_SAMPLES]
        fetch_many = self.is_batched and keys and getattr(dataset, "__getitems__", None)
        return fetch_many(keys) if fetch_many else [dataset[key] for key in keys]


def specimens_of(reference: Reference, *, twice: bool) -> Specimens:
    """A second reading shows the parts that stay random when all is seeded."""
    loader = reference.loader
    sampler = None if reference.is_stream else index_sampler(loader)
    job = _Job(sampler, loader.collate_fn, loader.batch_sampler is not None, _BATCHES)
    return tuple(reference.in_workers(1, job)[0] for _ in range(1 + twice))
