"""Seed the random generators that loading uses, so that other workers neither repeat nor change augmentations.

`BatchSeeder` seeds each batch. For a loader that keeps torch's own iterator, `Reseeding` seeds each worker.
"""

import collections
import dataclasses
import functools
import hashlib
import random
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from autotune.config.settings import Settings, WorkerInit, restarts_workers
from autotune.loading.generators import global_generators, held_generators, preserve_generators, state_digest
from autotune.loading.torch_internals import Fetcher, adapt_in_worker, in_worker
from autotune.measure.failures import as_internal_error
from autotune.profiles.machine import world_size
from autotune.safety.comparison import digest

_MAX_SEEN = 2**18  # batches of an epoch that are remembered
_CHOSEN_SEED = 2**32  # torch's own seeds are far larger than those that people choose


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
    """An item of the sampler, with the seeds of its batch."""

    item: Any
    seeds: BaseSeeds


def current_base_seeds(dataset: Any, collate: Any = None) -> BaseSeeds:
    """Return hashes of this process's generators. Seeds derived from them are equal only on ranks that drew alike."""
    return *map(state_digest, global_generators()), b"".join(map(state_digest, held_generators(dataset, collate)))


def derive_seeds(base_seeds: BaseSeeds, *values: object) -> BaseSeeds:
    """Mix values, such as the epoch's seed, into base seeds."""
    mixed = repr(values).encode()
    return tuple(hashlib.blake2b(base_seed + mixed, digest_size=16).digest() for base_seed in base_seeds)


class EpochSeeds:
    """Gives each batch of an epoch seeds that are made of the epoch's and the batch's indices.

    Unlike a batch's number, its indices stay the same when a script resumes in the middle of the epoch.
    """

    def __init__(self, seeds: BaseSeeds) -> None:
        self._seeds, self._seen = seeds, collections.Counter[bytes]()

    def of(self, item: Any) -> SeededIndices:
        """Return the epoch's next item with its seeds. An item that comes again gets others."""
        if len(self._seen) >= _MAX_SEEN:  # an epoch may have no end
            self._seeds, self._seen = derive_seeds(self._seeds), collections.Counter()
        is_plain = type(item) is int or (type(item) is list and all(type(index) is int for index in item))
        key = hashlib.blake2b(repr(item if is_plain else digest(item)).encode(), digest_size=8).digest()
        self._seen[key] += 1
        return SeededIndices(item, derive_seeds(self._seeds, key, self._seen[key]))


class RepeatedSeeds:
    """Tells apart epochs with one seed, where the script's own loading would draw in the training process.

    Its draws would go on from one epoch to the next, unless the script sets the generators back.
    """

    def __init__(self) -> None:
        self.drawn: list[Any] = []  # the generators that loading draws from
        self._first_states: dict[int, list[bytes]] = {}  # by the epoch's seed

    def tell_apart(self, seed: int) -> list[bytes]:
        """Return what makes this epoch differ from the first with its seed. One draw stands in for all of loading's."""
        if len(self._first_states) >= _MAX_SEEN:
            self._first_states.clear()
        states = list(map(state_digest, self.drawn))
        for each in self.drawn:
            torch.rand(1, generator=each, device="cpu") if isinstance(each, torch.Generator) else each.random()
        return [] if self._first_states.setdefault(seed, states) == states else states


def chosen_seed() -> int | None:
    """Return the seed that the script has given torch, or None if it has given none."""
    return seed if (seed := torch.initial_seed()) < _CHOSEN_SEED else None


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
        """Seed each generator from the batch's seeds, and then fetch the batch."""
        with as_internal_error():
            generators = self._generators
        with preserve_generators([] if in_worker() else generators):  # the training process's own must not notice
            with as_internal_error():
                for place, generator in enumerate(generators):
                    key = b"%b%d" % (seeded.seeds[min(place, len(NO_BASE_SEEDS) - 1)], place)
                    seed_with(generator, hashlib.blake2b(key, digest_size=8).digest())
            return self._fetch(seeded.item)


def seed_each_batch() -> None:
    """Give the calling worker a `BatchSeeder` for each epoch."""
    adapt_in_worker(BatchSeeder)
