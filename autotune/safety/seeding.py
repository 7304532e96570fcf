"""Give each worker random numbers of its own, where copies or a seeding function would repeat them."""

import contextlib
import dataclasses
import hashlib
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from autotune.config.settings import Settings
from autotune.config.threads import user_init_fn
from autotune.loading.objects import walk_objects
from autotune.profiles.machine import world_size
from autotune.safety.holds import restarts_workers

_KINDS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_ITEMS = 2000  # of a list, such as a ConcatDataset's parts


def global_generators() -> list[Any]:
    """Those of Python, NumPy and torch, which torch seeds in each worker."""
    functions: tuple[Any, ...] = (random.random, np.random.rand)
    return [*(function.__self__ for function in functions), torch.default_generator]


def held_generators(*roots: Any) -> list[Any]:
    """The others that these objects or their code can reach. A worker gets them as copies."""
    found = {
        id(value): value for _, value in walk_objects(roots, code=True, items=_ITEMS) if issubclass(type(value), _KINDS)
    }
    for generator in global_generators():
        found.pop(id(generator), None)
    on_cpu = (each for each in found.values() if not isinstance(each, torch.Generator) or each.device.type == "cpu")
    return [each for each in on_cpu if not isinstance(each, random.SystemRandom)]


def generator_state(generator: Any) -> Any:
    """Its state, for `restore`."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state(legacy=False)


def restore_generator(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


@contextlib.contextmanager
def preserve_generators(generators: list[Any]) -> Iterator[None]:
    """Undo what the block draws from them."""
    states = list(map(generator_state, generators))
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            restore_generator(generator, state)


def state_digest(generator: Any) -> bytes:
    """A digest of what it will draw next."""
    state = generator_state(generator)
    return hashlib.blake2b(pickle.dumps(state.numpy() if torch.is_tensor(state) else state), digest_size=8).digest()


def _reseed(generator: Any, *salts: int) -> None:
    words = np.random.SeedSequence([int.from_bytes(state_digest(generator), "big"), *salts]).generate_state(2)
    seed_with(generator, words.tobytes())


def seed_with(generator: Any, eight_bytes: bytes) -> None:
    seed = int.from_bytes(eight_bytes, "big")
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed if isinstance(generator, random.Random) else np.frombuffer(eight_bytes, np.uint32))


@dataclasses.dataclass(frozen=True)
class Reseeding:
    """Runs in a worker, after the user's `worker_init_fn`.

    A new seed is made from the generator's own state and the worker. So ranks that drew alike still do, and those that
    did not do not, whatever worker count their seeding function believes in.
    """

    each_epoch: bool  # the baseline's draws went on from one epoch to the next
    salts: tuple[int, ...]  # one for each global generator
    held: bool
    collate: Any  # it travels to the worker with the loader's own, and so is the same object there

    def __call__(self) -> None:
        info = get_worker_info()
        assert info
        worker = info.seed if self.each_epoch else info.id
        for generator, salt in zip(global_generators(), self.salts, strict=True):
            _reseed(generator, worker, salt)
        for generator in held_generators(info.dataset, self.collate) if self.held else ():
            _reseed(generator, worker)


def reseeding_for(loader: Any, baseline: Settings, *, repeats: bool) -> Reseeding | None:
    """What the loader's workers need under other settings than `baseline`. A check has found whether it `repeats`."""
    has_ranks, salts = world_size() > 1, [0, 0, 0]
    if has_ranks and not baseline.num_workers:
        # torch seeds all of a worker's generators from one number, which ranks with different draws may share.
        salts = [int.from_bytes(state_digest(each), "big") for each in global_generators()]
    elif not (repeats or (has_ranks and user_init_fn(loader.worker_init_fn))):
        return None
    return Reseeding(not restarts_workers(baseline), tuple(salts), repeats, loader.collate_fn)


BaseSeeds = tuple[bytes, ...]  # one for each global generator, and one for all that the dataset holds
NO_BASE_SEEDS: BaseSeeds = (b"",) * 4


class SeededIndices(NamedTuple):
    """An item of the sampler, with what its random numbers are made from."""

    item: Any
    salts: BaseSeeds
    number: int


def current_base_seeds(dataset: Any, collate: Any = None) -> BaseSeeds:
    """How this process's generators stand. Ranks that were seeded alike go on drawing alike, and others do not."""
    return *map(state_digest, global_generators()), b"".join(map(state_digest, held_generators(dataset, collate)))


def derive_seeds(salts: BaseSeeds, *numbers: int) -> BaseSeeds:
    return tuple(hashlib.blake2b(salt + repr(numbers).encode(), digest_size=16).digest() for salt in salts)


class BatchSeeder:
    """Of one process's copy of a dataset."""

    def __init__(self, dataset: Any, collate: Any) -> None:
        self._generators = [*global_generators(), *held_generators(dataset, collate)]

    def seed(self, ticket: SeededIndices) -> None:
        for place, generator in enumerate(self._generators):
            key = b"%b%d/%d" % (ticket.salts[min(place, len(NO_BASE_SEEDS) - 1)], place, ticket.number)
            seed_with(generator, hashlib.blake2b(key, digest_size=8).digest())

    def fetch_in_place(self, fetch: Callable[[Any], Any], ticket: SeededIndices) -> Any:
        """In the training process, whose own random numbers must not notice."""
        with preserve_generators(self._generators):
            self.seed(ticket)
            return fetch(ticket.item)
