"""Find the random generators that loading can draw from, and read and restore their states."""

import contextlib
import functools
import hashlib
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from autotune.loading.objects import is_user_code, walk_objects

_KINDS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_LIST_ITEMS = 2000  # of a list, such as a ConcatDataset's parts


def global_generators() -> list[Any]:
    """Return the global generators of Python, NumPy and torch, which torch seeds in each worker."""
    functions: tuple[Any, ...] = (random.random, np.random.rand)
    return [*(function.__self__ for function in functions), torch.default_generator]


def is_generator(value: Any) -> bool:
    return issubclass(type(value), _KINDS)


@functools.lru_cache(maxsize=1024)
def class_generators(cls: type) -> list[Any]:
    """Return the generators that a library's class keeps for all its instances, as MONAI's transforms do."""
    bases = () if is_user_code(cls) else cls.__mro__
    return [each for base in bases for each in vars(base).values() if is_generator(each)]


def held_generators(*roots: Any, without: Any = None) -> list[Any]:
    """Return the other generators that these objects or their code can reach. A worker gets copies of them."""
    found = {}
    for _, value in walk_objects(roots, code=True, items=_LIST_ITEMS, without=without):
        for each in class_generators(value) if isinstance(value, type) else [value]:
            if is_generator(each):
                found[id(each)] = each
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
