"""Datasets that tuned settings could spoil."""

import dataclasses
import os
import random
import time

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from tests.workloads import crowd

LENGTH = 48
GENERATORS = {
    "numpy": lambda: np.random.default_rng(0),
    "legacy": lambda: np.random.RandomState(0),
    "python": lambda: random.Random(0),
    "torch": lambda: torch.Generator().manual_seed(0),
}


@dataclasses.dataclass(frozen=True)
class Traits:
    split: str | None = None  # of a stream: sharded, unsharded or counted, where each worker counts a whole epoch
    generator: str | None = None  # or lazy, for one that is made on first use
    cache: bool = False
    handle: bool = False
    ms: float = 3


class _Samples:
    """A sample is its index, the epoch that the loop has set, its content, and a random draw."""

    def __init__(self, traits):
        self.traits, self.epoch, self.cache = traits, 0, {}
        self.generator = GENERATORS.get(traits.generator, lambda: None)()
        if traits.handle:
            np.arange(LENGTH * 4).tofile("rows.bin")
            self.file = open("rows.bin", "rb", buffering=0)  # noqa: SIM115

    def _content(self, index):
        if index in self.cache:
            return self.cache[index]
        content = index
        if self.traits.handle:
            self.file.seek(8 * index)
        time.sleep(self.traits.ms / 1000)
        if self.traits.handle:
            content = int.from_bytes(self.file.read(8), "little")
        return self.cache.setdefault(index, content) if self.traits.cache else content

    def _draw(self):
        if self.traits.generator == "lazy" and self.generator is None:
            self.generator = random.Random(0)
        if isinstance(self.generator, torch.Generator):
            return float(torch.rand((), dtype=torch.float64, generator=self.generator))
        return (self.generator or random).random()

    def sample(self, index):
        return np.array([index, self.epoch, self._content(index), self._draw()])


class Map(_Samples, Dataset):
    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return self.sample(index)


class Stream(_Samples, IterableDataset):
    def __iter__(self):
        worker, workers = crowd()[0], max(1, crowd()[1])
        indices = {
            "sharded": range(worker, LENGTH, workers),
            "unsharded": range(LENGTH),
            "counted": range(worker * LENGTH, (worker + 1) * LENGTH),
        }
        return map(self.sample, indices[self.traits.split])


def make(traits):
    return (Stream if traits.split else Map)(traits)


class Seeds(Dataset):
    """Each sample is what the global generators draw next."""

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.tensor([random.random(), np.random.rand(), float(torch.rand((), dtype=torch.float64))])


def seed_by_id(worker_id):
    np.random.seed(worker_id)


class Mixing:
    """A collate function with a generator of its own."""

    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __call__(self, samples):
        return self.generator.random()


class Ragged(Dataset):
    """One sequence in a thousand is long, so a short check meets none."""

    def __len__(self):
        return 20_000

    def __getitem__(self, index):
        return torch.zeros(400 if index % 1000 == 999 else 8), index


def padded(samples):
    return torch.nn.utils.rnn.pad_sequence([sample[0] for sample in samples], batch_first=True)


def cropped(samples):
    return torch.stack([sample[0][:8] for sample in samples])


class OneBad(Dataset):
    """Sample 317 raises. Or, if it is `flaky`, any may, though never at first."""

    def __init__(self, flaky=False):
        self.flaky, self.reads = flaky, 0

    def __len__(self):
        return 500

    def __getitem__(self, index):
        self.reads += 1
        time.sleep(0.002)
        if self.reads > 150 if self.flaky else index == 317:
            self.reads = 0
            decode_it()
        return index


def decode_it():
    raise OSError("image file is truncated")


STAGE = 0


class Options:
    __slots__ = ("stage",)


def adding(amount):
    return lambda value, amount=amount: value + amount


class Windows(Dataset):
    """Each visit to a document gives its next window."""

    def __init__(self):
        self.visits = [0] * 24

    def __len__(self):
        return len(self.visits)

    def __getitem__(self, index):
        time.sleep(0.01)
        self.visits[index] += 1
        return index, self.visits[index]


class Staged(Dataset):
    """Its samples show state that a script may change by any of these routes."""

    level = 0

    def __init__(self):
        self.epoch, self.options, self.order = 0, Options(), list(range(500))
        self.options.stage, self.weights, self.table = 0, torch.zeros(9000), np.zeros(9000)
        self.transform, self.builtin, self.rows = adding(0), min, [{"label": 0} for _ in range(500)]

    def __len__(self):
        return 4

    def __getitem__(self, index):
        own = self.epoch + self.options.stage + self.order[1] + int(self.weights[1] + self.table[1])
        own = self.transform(own) + self.builtin(0, 1) + self.rows[1]["label"]
        return own + self.level + STAGE + int(os.environ.get("CURRICULUM_STAGE", "0"))
