"""Seed augmentation by the batch, so that it does not matter which process loads it."""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

from autotune.measure.repairs.reseeding import global_generators, held_generators, kept_still, seed_with, state_of

Salts = tuple[bytes, ...]  # one for each global generator, and one for all that the dataset holds
UNSALTED: Salts = (b"",) * 4


class Ticket(NamedTuple):
    """An item of the sampler, with what its random numbers are made from."""

    item: Any
    salts: Salts
    number: int


def salts_here(dataset: Any, collate: Any = None) -> Salts:
    """How this process's generators stand. Ranks that were seeded alike go on drawing alike, and others do not."""
    return *map(state_of, global_generators()), b"".join(map(state_of, held_generators(dataset, collate)))


def salted(salts: Salts, *numbers: int) -> Salts:
    return tuple(hashlib.blake2b(salt + repr(numbers).encode(), digest_size=16).digest() for salt in salts)


class Seeder:
    """Of one process's copy of a dataset."""

    def __init__(self, dataset: Any, collate: Any) -> None:
        self._generators = [*global_generators(), *held_generators(dataset, collate)]

    def seed(self, ticket: Ticket) -> None:
        for place, generator in enumerate(self._generators):
            key = b"%b%d/%d" % (ticket.salts[min(place, len(UNSALTED) - 1)], place, ticket.number)
            seed_with(generator, hashlib.blake2b(key, digest_size=8).digest())

    def fetch_in_place(self, fetch: Callable[[Any], Any], ticket: Ticket) -> Any:
        """In the training process, whose own random numbers must not notice."""
        with kept_still(self._generators):
            self.seed(ticket)
            return fetch(ticket.item)
