"""Give each worker random numbers of its own, where copies or a seeding function would repeat them."""

import contextlib
import dataclasses
import hashlib
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from autotune.holds import restarts
from autotune.machine import world_size
from autotune.measure.objects import walk
from autotune.settings import Settings
from autotune.threads import own_init

_KINDS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_ITEMS = 2000  # of a list, such as a ConcatDataset's parts


def global_generators() -> list[Any]:
    """Those of Python, NumPy and torch, which torch seeds in each worker."""
    functions: tuple[Any, ...] = (random.random, np.random.rand)
    return [*(function.__self__ for function in functions), torch.default_generator]


def held_generators(*roots: Any) -> list[Any]:
    """The others that these objects or their code can reach. A worker gets them as copies."""
    found = {id(value): value for _, value in walk(roots, code=True, items=_ITEMS) if issubclass(type(value), _KINDS)}
    for generator in global_generators():
        found.pop(id(generator), None)
    on_cpu = (each for each in found.values() if not isinstance(each, torch.Generator) or each.device.type == "cpu")
    return [each for each in on_cpu if not isinstance(each, random.SystemRandom)]


def saved(generator: Any) -> Any:
    """Its state, for `restore`."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state(legacy=False)


def restore(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


@contextlib.contextmanager
def kept_still(generators: list[Any]) -> Iterator[None]:
    """Undo what the block draws from them."""
    states = list(map(saved, generators))
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            restore(generator, state)


def state_of(generator: Any) -> bytes:
    """A digest of what it will draw next."""
    state = saved(generator)
    return hashlib.blake2b(pickle.dumps(state.numpy() if torch.is_tensor(state) else state), digest_size=8).digest()


def _reseed(generator: Any, *salts: int) -> None:
    words = np.random.SeedSequence([int.from_bytes(state_of(generator), "big"), *salts]).generate_state(2)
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
        salts = [int.from_bytes(state_of(each), "big") for each in global_generators()]
    elif not (repeats or (has_ranks and own_init(loader.worker_init_fn))):
        return None
    return Reseeding(not restarts(baseline), tuple(salts), repeats, loader.collate_fn)
