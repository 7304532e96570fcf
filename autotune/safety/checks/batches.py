"""Checks on whole batches: that boosts and the user's choices leave them equal, and whether their size varies."""

import contextlib
import copy
import dataclasses
import itertools
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from autotune.config.settings import Settings, WorkerInit, cache_scope, with_knobs
from autotune.loading.batches import flatten, leaves
from autotune.loading.boosts import install_boosts
from autotune.loading.engines import Engine, engine_for, seeded_generator
from autotune.loading.generators import held_generators
from autotune.loading.hooks import InternalLoader
from autotune.loading.isolation import collect_device_garbage
from autotune.loading.torch_internals import index_sampler
from autotune.measure.heartbeat import Heartbeat
from autotune.measure.records import Constraint, DataCheck, SampleBatches
from autotune.safety.checks.randomness import uses_randomness
from autotune.safety.checks.reading import DatasetReader, fetch_one, seed_globals
from autotune.safety.checks.workers import preserve_file_offsets
from autotune.safety.comparison import Digest, describe_paths, differing_parts, digest
from autotune.safety.policy import LARGER_BATCHES
from autotune.safety.seeding import seed_with

_BOOST_BATCHES = 5  # enough for a buffer to be used again
_BOOST_SECONDS = 0.15  # fewer batches are read if they would take longer


def _read_batches(reader: DatasetReader, settings: Settings, indices: list[Any] | None, most: int) -> list[Digest]:
    """Digest up to `most` batches of a real loader with at most one worker, seeded alike each time."""
    loader, workers = reader.loader, min(1, settings.num_workers)
    engine = Engine(
        InternalLoader(
            loader.dataset,
            batch_size=None if loader.batch_sampler is None else settings.batch_size or _BOOST_BATCHES,
            sampler=indices,
            num_workers=workers,
            prefetch_factor=workers or None,
            timeout=workers * reader.heartbeat.timeout,
            collate_fn=loader.collate_fn,
            worker_init_fn=WorkerInit(1, WorkerInit.of(loader).user_fn, boosts=settings.boosts),
            multiprocessing_context=engine_for(loader).multiprocessing_context(loader) if workers else None,
            generator=seeded_generator(0),
        )
    )
    batches, engine.freezes_garbage = list[Digest](), False  # that is one of the boosts
    with preserve_file_offsets():
        engine.start(itertools.islice(engine.sampler, most))
        try:
            while len(batches) < most and (batch := next(engine, engine)) is not engine:
                batches.append(digest(batch, "batch", strict=True))
                reader.heartbeat.beat()
        finally:
            engine.stop()
    return batches


def check_boosts(reader: DatasetReader, settings: Settings) -> DataCheck:
    """Compare a few seeded batches with and without the boosts of `settings`."""
    install_boosts()
    collect_device_garbage()
    if "fetch_threads" in dict(settings.boosts) and uses_randomness(reader):
        return DataCheck("The dataset draws random numbers, and threads would draw them in no fixed order")
    size, costs = settings.batch_size or _BOOST_BATCHES, reader.sample_costs()
    count = max(1, min(_BOOST_BATCHES, math.ceil(_BOOST_SECONDS / max(1e-9, size * (costs.cpu + costs.blocked)))))
    indices = None if reader.is_stream else reader.indices(count * size)
    if cache_scope(settings):  # where random samples are seeded, and loading leaves nothing in this process
        settings = with_knobs(settings, num_workers=1)
    plain = Settings(settings.num_workers, settings.batch_size)
    expected = _read_batches(reader, plain, indices, count)

    def differences(other: Settings) -> set[str]:
        batches = _read_batches(reader, other, indices, count)
        return differing_parts(itertools.zip_longest(expected, batches, fillvalue=Digest()))

    wrong = differences(settings)
    if cache_scope(settings):
        wrong |= differences(settings)  # now from the store
    random_parts = differences(plain) if wrong else set()
    if wrong := wrong - random_parts:
        return DataCheck(f"With these boosts a seeded batch differs, in {describe_paths(wrong)}")
    unchecked = ("boosted batches' parts that stay random when seeded",) if random_parts else ()
    return DataCheck(checked=("boosted batches against plain ones",), unchecked=unchecked)


_BATCHES, _SAMPLES = 8, 4  # a small part of each batch
_SECONDS, _MOST_BYTES = 0.2, 2**25  # after which no more are read


@dataclasses.dataclass(frozen=True)
class _FirstBatchesJob:
    """A job that reads a few samples of each of the first batches, with every generator seeded alike."""

    sampler: Any  # None for a stream
    collate: Any
    is_batched: bool
    most: int

    def __call__(self, dataset: Any, heartbeat: Heartbeat) -> list[dict[str, Any]]:
        seed_globals()
        for number, generator in enumerate(held_generators(dataset, self.sampler, self.collate)):
            seed_with(generator, number.to_bytes(8, "big"))
        items = iter(dataset if self.sampler is None else self.sampler)
        read, size, began = list[dict[str, Any]](), 0, 0.0
        while len(read) < self.most and (samples := self._samples(dataset, items)):
            batch = self.collate(samples if self.is_batched else samples[0])
            read.append({f"{path} ({number})": value for number, (path, value) in enumerate(flatten(batch, "batch"))})
            size, began = size + sum(np.asarray(each).nbytes for each in read[-1].values()), began or time.monotonic()
            heartbeat.beat()
            if size > _MOST_BYTES or time.monotonic() > began + _SECONDS:
                break
        return read

    def _samples(self, dataset: Any, items: Any) -> Any:
        """Fetch the first few samples as they are before collating."""
        if self.sampler is None:
            return list(itertools.islice(items, _SAMPLES if self.is_batched else 1))
        indices = [key for item in itertools.islice(items, 1) for key in (item if self.is_batched else [item])][
            :_SAMPLES
        ]
        fetch_many = self.is_batched and indices and getattr(dataset, "__getitems__", None)
        return fetch_many(indices) if fetch_many else [dataset[key] for key in indices]


def read_first_batches(reader: DatasetReader, *, twice: bool) -> SampleBatches:
    """Read the values of the first batches, alike in every host, so that the driver can compare choices.

    Reading them `twice` shows the parts that stay random when seeded.
    """
    loader = reader.loader
    sampler = None if reader.is_stream else index_sampler(loader)
    job = _FirstBatchesJob(sampler, loader.collate_fn, loader.batch_sampler is not None, _BATCHES)
    return tuple(reader.in_workers(1, job)[0] for _ in range(2 if twice else 1))


UNEVEN = Constraint(
    LARGER_BATCHES,
    "A batch grows with its samples, so a rare large one could run out of memory. Pad or crop to a fixed size, or list "
    "the batch sizes that are known to fit under 'search:'.",
)
_SIZE_SAMPLES = 64
_SIZE_SECONDS = 0.3


@dataclasses.dataclass(frozen=True)
class SizeJob:
    """A job that tells whether batches vary in size.

    A long sample may be too rare to meet, so the collate function is also given one that is made longer.
    """

    indices: list[Any] | None
    collate: Any

    def __call__(self, dataset: Any, heartbeat: Heartbeat) -> bool:
        items = iter(dataset) if self.indices is None else (fetch_one(dataset, key, True) for key in self.indices)
        sample, deadline = next(items), time.perf_counter() + _SIZE_SECONDS
        usual = self._elements(sample, sample)
        for axis, alone in itertools.product((0, -1), (False, True)):
            for longer in _each_longer(sample, axis) if alone else [_lengthened(sample, axis)]:
                with contextlib.suppress(Exception):  # as where samples are stacked: all must have one size
                    if self._elements(sample, longer) > usual:
                        return True
        others = itertools.takewhile(lambda _: time.perf_counter() < deadline, itertools.islice(items, _SIZE_SAMPLES))
        return any(self._elements(other, other) != usual for other in others)

    def _elements(self, *samples: Any) -> int:
        """Count the array elements in the batch of these samples."""
        batch = self.collate([copy.deepcopy(sample) for sample in samples])
        return sum(int(np.prod(leaf.shape)) for leaf in leaves(batch) if isinstance(leaf, torch.Tensor | np.ndarray))


def _fields(value: Any) -> dict[Any, Any]:
    """Return the fields of a sample that is a mapping or a record, or nothing for any other value."""
    if isinstance(value, Mapping):
        return dict(value)
    is_record = isinstance(value, tuple | list) and not all(isinstance(part, int | float) for part in value)
    return dict(enumerate(value)) if is_record else {}


def _rebuilt(like: Any, fields: dict[Any, Any]) -> Any:
    return fields if isinstance(like, Mapping) else getattr(like, "_make", type(like))(fields.values())


def _lengthened(value: Any, axis: int) -> Any:
    """Return a copy in which every sequence is twice as long."""
    if fields := _fields(value):
        return _rebuilt(value, {name: _lengthened(part, axis) for name, part in fields.items()})
    if isinstance(value, torch.Tensor | np.ndarray) and value.ndim:
        return torch.cat([value, value], axis) if isinstance(value, torch.Tensor) else np.concatenate([value] * 2, axis)
    return value * 2 if isinstance(value, list | str) else value


def _each_longer(sample: Any, axis: int) -> Iterator[Any]:
    """Yield copies of the sample, in each of which one field is lengthened."""
    fields = _fields(sample)
    return (_rebuilt(sample, fields | {name: _lengthened(part, axis)}) for name, part in fields.items())
