"""Seed the random generators that loading uses, so that other workers neither repeat nor change augmentations.

With a profile, `Reseeding` seeds each worker anew. In a live run, `BatchSeeder` seeds each batch.
"""

import contextlib
import dataclasses
import functools
import hashlib
import pickle
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from autotune.config.settings import Settings, WorkerInit, restarts_workers
from autotune.loading.objects import walk_objects
from autotune.loading.torch_internals import Fetcher, adapt_in_worker, in_worker
from autotune.measure.failures import as_internal_error
from autotune.profiles.machine import world_size

_KINDS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_LIST_ITEMS = 2000  # of a list, such as a ConcatDataset's parts


def global_generators() -> list[Any]:
    """Return the global generators of Python, NumPy and torch, which torch seeds in each worker."""
    functions: tuple[Any, ...] = (random.random, np.random.rand)
    return [*(function.__self__ for function in functions), torch.default_generator]


def held_generators(*roots: Any) -> list[Any]:
    """Return the other generators that these objects or their code can reach. A worker gets copies of them."""
    found = {
        id(value): value
        for _, value in walk_objects(roots, code=True, items=_LIST_ITEMS)
        if issubclass(type(value), _KINDS)
    }
    for generator in global_generators():
        found.pop(id(generator), None)
    on_cpu = (each for each in found.values() if not isinstance(each, torch.Generator) or each.device.type == "cpu")
    return [each for each in on_cpu if not isinstance(each, random.SystemRandom)]


def generator_state(generator: Any) -> Any:
    """Return a generator's state, for `restore_generator`."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state(legacy=False)


def restore_generator(generator: Any, state: Any) -> None:
    """Set a generator to a state that `generator_state` returned."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


@contextlib.contextmanager
def preserve_generators(generators: list[Any]) -> Iterator[None]:
    """Undo whatever the block draws from these generators."""
    states = list(map(generator_state, generators))
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            restore_generator(generator, state)


def state_digest(generator: Any) -> bytes:
    """Return a hash of a generator's state, which is equal for generators that will draw alike."""
    state = generator_state(generator)
    return hashlib.blake2b(pickle.dumps(state.numpy() if torch.is_tensor(state) else state), digest_size=8).digest()


def _reseed(generator: Any, *base_seeds: int) -> None:
    """Seed a generator from its own state and the given numbers."""
    words = np.random.SeedSequence([int.from_bytes(state_digest(generator), "big"), *base_seeds]).generate_state(2)
    seed_with(generator, words.tobytes())


def seed_with(generator: Any, eight_bytes: bytes) -> None:
    """Seed a generator of any supported kind."""
    seed = int.from_bytes(eight_bytes, "big")
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed if isinstance(generator, random.Random) else np.frombuffer(eight_bytes, np.uint32))


@dataclasses.dataclass(frozen=True)
class Reseeding:
    """Gives a worker random numbers of its own. It runs there after the user's `worker_init_fn`.

    A new seed is made from the generator's own state and the worker. So ranks that drew alike still do, and those that
    did not do not, whatever worker count their seeding function assumes.
    """

    each_epoch: bool  # the baseline's draws went on from one epoch to the next
    base_seeds: tuple[int, ...]  # one for each global generator
    held: bool  # the dataset's and the collate function's own generators are reseeded too
    collate: Any  # it travels to the worker with the loader's own, and so is the same object there

    def __call__(self) -> None:
        info = get_worker_info()
        assert info
        worker = info.seed if self.each_epoch else info.id
        for generator, base_seed in zip(global_generators(), self.base_seeds, strict=True):
            _reseed(generator, worker, base_seed)
        if self.held:
            for generator in held_generators(info.dataset, self.collate):
                _reseed(generator, worker)


def reseeding_for(loader: Any, baseline: Settings, *, repeats: bool) -> Reseeding | None:
    """Return the reseeding that the loader's workers need under other settings than `baseline`, or None.

    `repeats` says that a check has found its workers to repeat random numbers.
    """
    has_ranks, base_seeds = world_size() > 1, [0, 0, 0]
    if has_ranks and not baseline.num_workers:
        # torch seeds all of a worker's generators from one number, which ranks with different draws may share.
        base_seeds = [int.from_bytes(state_digest(each), "big") for each in global_generators()]
    elif not (repeats or (has_ranks and WorkerInit.of(loader).user_fn)):
        return None
    return Reseeding(not restarts_workers(baseline), tuple(base_seeds), repeats, loader.collate_fn)


BaseSeeds = tuple[bytes, ...]  # one for each global generator, and one for all those that the dataset holds
NO_BASE_SEEDS: BaseSeeds = (b"",) * 4


class SeededIndices(NamedTuple):
    """An item of the sampler, with what its batch's seeds are made from."""

    item: Any
    base_seeds: BaseSeeds
    number: int


def current_base_seeds(dataset: Any, collate: Any = None) -> BaseSeeds:
    """Return hashes of this process's generators. Seeds derived from them are equal only on ranks that drew alike."""
    return *map(state_digest, global_generators()), b"".join(map(state_digest, held_generators(dataset, collate)))


def derive_seeds(base_seeds: BaseSeeds, *numbers: int) -> BaseSeeds:
    """Mix numbers, such as the epoch's seed, into base seeds."""
    return tuple(
        hashlib.blake2b(base_seed + repr(numbers).encode(), digest_size=16).digest() for base_seed in base_seeds
    )


@dataclasses.dataclass(frozen=True)
class BaseSeedsJob:
    """A check's job that returns `current_base_seeds` as they are in a worker."""

    collate: Any

    def __call__(self, dataset: Any, heartbeat: object) -> BaseSeeds:
        return current_base_seeds(dataset, self.collate)


class BatchSeeder:
    """Makes a fetcher take `SeededIndices`, and seed all generators before each batch.

    A batch then gets the same augmentations whichever process loads it.
    """

    def __init__(self, fetcher: Fetcher) -> None:
        self._parts, self._fetch = (fetcher.dataset, fetcher.collate_fn), fetcher.fetch
        fetcher.fetch = self._fetch_seeded

    @functools.cached_property
    def _generators(self) -> list[Any]:
        return [*global_generators(), *held_generators(*self._parts)]

    def _fetch_seeded(self, seeded: SeededIndices) -> Any:
        """Seed each generator from its base seed and the batch's number, and then fetch the batch."""
        with as_internal_error():
            generators = self._generators
        with preserve_generators([] if in_worker() else generators):  # the training process's own must not notice
            with as_internal_error():
                for place, generator in enumerate(generators):
                    key = b"%b%d/%d" % (seeded.base_seeds[min(place, len(NO_BASE_SEEDS) - 1)], place, seeded.number)
                    seed_with(generator, hashlib.blake2b(key, digest_size=8).digest())
            return self._fetch(seeded.item)


def seed_each_batch() -> None:
    """Give the calling worker a `BatchSeeder` for each epoch."""
    adapt_in_worker(BatchSeeder)
