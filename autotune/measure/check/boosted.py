"""Check on the user's own data that boosts leave a loader's batches as they are."""

import io
import itertools
import math
import pickle
import zlib
from typing import Any

import torch

from autotune.boosts import applying
from autotune.engines.kinds import OwnLoader, engine_for
from autotune.engines.stock import Engine
from autotune.measure.check.draws import draws_at_all
from autotune.measure.check.reference import Reference
from autotune.measure.check.sandbox import offsets_kept
from autotune.records import DataCheck
from autotune.settings import Settings
from autotune.threads import WorkerInit, own_init

_BATCHES = 5  # enough for a buffer to be used again
_SECONDS = 0.15  # fewer batches are read if they would take longer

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


def _read(reference: Reference, settings: Settings, keys: list[Any] | None, most: int) -> list[Parts]:
    """Through one worker, seeded alike each time. Only indexing works without any, and runs no user code."""
    loader, workers = reference.loader, min(1, settings.num_workers)
    engine = Engine(
        OwnLoader(
            loader.dataset,
            batch_size=None if loader.batch_sampler is None else settings.batch_size or _BATCHES,
            sampler=keys,
            num_workers=workers,
            prefetch_factor=workers or None,
            timeout=workers * reference.workspace.patience,
            collate_fn=loader.collate_fn,
            worker_init_fn=WorkerInit(1, own_init(loader.worker_init_fn), boosts=settings.boosts),
            multiprocessing_context=engine_for(loader).processes(loader) if workers else None,
            generator=torch.Generator().manual_seed(0),
        )
    )
    batches = list[Parts]()
    with offsets_kept():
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


def check_boosts(reference: Reference, settings: Settings) -> DataCheck:
    applying.install()
    if "fetch_threads" in dict(settings.boosts) and draws_at_all(reference):
        return DataCheck("The dataset draws random numbers, and threads would draw them in no fixed order")
    size, reading = settings.batch_size or _BATCHES, reference.reading()
    most = max(1, min(_BATCHES, math.ceil(_SECONDS / max(1e-9, size * (reading.cpu + reading.blocked)))))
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
