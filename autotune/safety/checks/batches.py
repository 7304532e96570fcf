"""Check on the user's own data that boosts leave a loader's batches as they are."""

import contextlib
import copy
import dataclasses
import io
import itertools
import math
import pickle
import time
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from autotune.config.settings import Settings
from autotune.config.threads import WorkerInit, user_init_fn
from autotune.loading.batches import leaves
from autotune.loading.boosts import install_boosts
from autotune.loading.engines import Engine
from autotune.loading.hooks import InternalLoader, engine_for
from autotune.loading.torch_internals import index_sampler
from autotune.measure.heartbeat import Heartbeat
from autotune.measure.records import DataCheck, SampleBatches
from autotune.safety.checks.randomness import uses_randomness
from autotune.safety.checks.reading import DatasetReader, fetch_one, seed_globals
from autotune.safety.checks.workers import preserve_file_offsets
from autotune.safety.comparison import flatten
from autotune.safety.holds import LARGER_BATCHES, Hold
from autotune.safety.seeding import held_generators, seed_with

_BOOST_BATCHES = 5  # enough for a buffer to be used again
_BOOST_SECONDS = 0.15  # fewer batches are read if they would take longer

Parts = dict[str, object]


class _Describer(pickle.Pickler):
    """Pickling reaches every part of any batch. Its tensors are taken out, and described one by one."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.parts: Parts = {}

    def reducer_override(self, value: Any) -> Any:
        if not (isinstance(value, torch.Tensor) and value.layout == torch.strided) or value.is_nested:
            return NotImplemented
        name = f"tensor {len(self.parts) // 2 + 1}"
        plain = value.detach().as_subclass(torch.Tensor)
        flat = (plain.int_repr() if plain.is_quantized else plain).cpu().resolve_conj().reshape(-1)
        raw = flat.new_empty(flat.shape).copy_(flat).view(torch.uint8)
        self.parts[f"the layout of {name}"] = type(value), value.dtype, value.shape, value.stride(), value.requires_grad
        self.parts[f"the values of {name}"] = zlib.crc32(raw.numpy().data)
        return dict, (vars(value),)


def parts_of(batch: Any) -> Parts:
    """All that a loop could tell two batches apart by."""
    (describer := _Describer(file := io.BytesIO())).dump(batch)
    return describer.parts | {"what is not a tensor": file.getvalue()}


def _read(reference: DatasetReader, settings: Settings, keys: list[Any] | None, most: int) -> list[Parts]:
    """Through one worker, seeded alike each time. Only indexing works without any, and runs no user code."""
    loader, workers = reference.loader, min(1, settings.num_workers)
    engine = Engine(
        InternalLoader(
            loader.dataset,
            batch_size=None if loader.batch_sampler is None else settings.batch_size or _BOOST_BATCHES,
            sampler=keys,
            num_workers=workers,
            prefetch_factor=workers or None,
            timeout=workers * reference.workspace.patience,
            collate_fn=loader.collate_fn,
            worker_init_fn=WorkerInit(1, user_init_fn(loader.worker_init_fn), boosts=settings.boosts),
            multiprocessing_context=engine_for(loader).processes(loader) if workers else None,
            generator=torch.Generator().manual_seed(0),
        )
    )
    batches = list[Parts]()
    with preserve_file_offsets():
        engine.start(itertools.islice(engine.sampler, most))
        try:
            while len(batches) < most and (batch := next(engine, engine)) is not engine:
                batches.append(parts_of(batch))
                reference.workspace.pulse()
        finally:
            engine.stop()
    return batches


def _differing(some: list[Parts], others: list[Parts]) -> set[str]:
    pairs = itertools.zip_longest(some, others, fillvalue=Parts())
    return {part for one, other in pairs for part in one | other if one.get(part) != other.get(part)}


def check_boosts(reference: DatasetReader, settings: Settings) -> DataCheck:
    install_boosts()
    if "fetch_threads" in dict(settings.boosts) and uses_randomness(reference):
        return DataCheck("The dataset draws random numbers, and threads would draw them in no fixed order")
    size, reading = settings.batch_size or _BOOST_BATCHES, reference.reading()
    most = max(1, min(_BOOST_BATCHES, math.ceil(_BOOST_SECONDS / max(1e-9, size * (reading.cpu + reading.blocked)))))
    keys = None if reference.is_stream else reference.keys(most * size)
    plain = Settings(settings.num_workers, settings.batch_size)
    expected = _read(reference, plain, keys, most)
    wrong, random_parts = _differing(expected, _read(reference, settings, keys, most)), set[str]()
    if wrong:
        random_parts = _differing(expected, _read(reference, plain, keys, most))
    if wrong := wrong - random_parts:
        return DataCheck(f"With these boosts a seeded batch differs, in {min(wrong)}")
    unchecked = ("boosted batches' parts that stay random when seeded",) * bool(random_parts)
    return DataCheck(checked=("boosted batches against plain ones",), unchecked=unchecked)


_BATCHES, _SAMPLES = 8, 4  # a small part of each batch
_SECONDS, _MOST_BYTES = 0.2, 2**25  # after which no more are read


@dataclasses.dataclass(frozen=True)
class _Job:
    sampler: Any  # None for a stream
    collate: Any
    is_batched: bool
    most: int

    def __call__(self, dataset: Any, workspace: Heartbeat) -> list[dict[str, Any]]:
        seed_globals()
        for number, generator in enumerate(held_generators(dataset, self.sampler, self.collate)):
            seed_with(generator, number.to_bytes(8, "big"))
        items = iter(dataset if self.sampler is None else self.sampler)
        read, size, began = list[dict[str, Any]](), 0, 0.0
        while len(read) < self.most and (samples := self._samples(dataset, items)):
            batch = self.collate(samples if self.is_batched else samples[0])
            read.append({f"{path} ({number})": value for number, (path, value) in enumerate(flatten(batch, "batch"))})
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


def specimens_of(reference: DatasetReader, *, twice: bool) -> SampleBatches:
    """A second reading shows the parts that stay random when all is seeded."""
    loader = reference.loader
    sampler = None if reference.is_stream else index_sampler(loader)
    job = _Job(sampler, loader.collate_fn, loader.batch_sampler is not None, _BATCHES)
    return tuple(reference.in_workers(1, job)[0] for _ in range(1 + twice))


UNEVEN = Hold(
    LARGER_BATCHES,
    "A batch grows with its samples, so a rare large one could run out of memory. Pad or crop to a fixed size, or list "
    "the batch sizes that are known to fit under 'search:'.",
)
_SIZE_SAMPLES = 64
_SIZE_SECONDS = 0.3


@dataclasses.dataclass(frozen=True)
class SizeJob:
    """Whether batches vary. A long sample may be too rare to meet, so the collate function is also given one."""

    keys: list[Any] | None
    collate: Any

    def __call__(self, dataset: Any, workspace: Heartbeat) -> bool:
        items = iter(dataset) if self.keys is None else (fetch_one(dataset, key, True) for key in self.keys)
        sample, deadline = next(items), time.perf_counter() + _SIZE_SECONDS
        usual = self._elements(sample, sample)
        for axis, alone in itertools.product((0, -1), (False, True)):
            for longer in _each_longer(sample, axis) if alone else [_longer(sample, axis)]:
                with contextlib.suppress(Exception):  # as where samples are stacked: all must have one size
                    if self._elements(sample, longer) > usual:
                        return True
        others = itertools.takewhile(lambda _: time.perf_counter() < deadline, itertools.islice(items, _SIZE_SAMPLES))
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
