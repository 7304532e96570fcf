"""Datasets and samplers for live runs, and a feed whose settings a test changes by hand."""

import array
import os
import random
import time

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from autotune.config.knobs import WORKER_BOOSTS
from autotune.config.settings import with_knobs
from autotune.loading.building import settings_of
from autotune.measure.batch_timer import BatchTimer, ProcessTotals
from autotune.safety.checks.samplers import LAST_ITEMS, SamplerCheck
from autotune.safety.observer import FirstBatch
from autotune.safety.run_evidence import CheckBudget
from autotune.training.feed import LiveFeed
from autotune.training.map_iterator import MapIterator
from autotune.training.stream_iterator import StreamIterator
from tests.workloads import crowd


class ByHand:
    """A live loader without a tuner, which is taken to have passed every check."""

    def __init__(self, loader):
        timer, offered = BatchTimer(ProcessTotals(), id), tuple(WORKER_BOOSTS.items())
        self.loader = loader
        self.feed = LiveFeed(loader, settings_of(loader), timer, CheckBudget(), offered=offered, trains=True, listed=())
        self.feed.is_seeded, evidence = not self.feed.is_stream, self.feed.evidence
        evidence.first_batch, evidence.sampler = FirstBatch(), SamplerCheck(LAST_ITEMS)
        evidence.is_gathered, evidence.may_read_again = True, False

    def __iter__(self):
        self.feed.bind(self.loader)
        kind = StreamIterator if self.feed.is_stream else MapIterator
        return self.feed.timer.begin(lambda: kind(self.feed, self.loader))

    def want(self, **knobs):
        self.feed.wanted = with_knobs(self.feed.baseline, **knobs)

    def workers(self):
        iterator = self.loader._iterator.iterator()
        return [worker for pool in iterator._pools for worker in pool.engine.workers()]


def seed_all(seed=0):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)


def draws():
    return [random.random(), np.random.rand(), float(torch.rand((), dtype=torch.float64))]


class Numbered(Dataset):
    """A sample is its index, the dataset's `level`, the worker count, and what it has drawn."""

    def __init__(self, length=64, ms=0, is_random=False):
        self.length, self.ms, self.level = length, ms, 0
        self.generator = np.random.default_rng(0) if is_random else None

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.ms / 1000)
        return np.array([index, self.level, *([*draws(), self.generator.random()] if self.generator else [])])


class Tracing(Numbered):
    """A sample is its index, and how many workers there are."""

    def __getitem__(self, index):
        return super().__getitem__(index)[0], crowd()[1]


def _with_workers(samples):
    return [torch.tensor([int(sample[0]) for sample in samples]), array.array("i", [crowd()[1]])]


def telling(dataset, *arguments, **options):
    """A loader whose batches are their indices and the worker count. The checks do not look inside that count."""
    return DataLoader(dataset, *arguments, collate_fn=_with_workers, **options)


class Fragile(Tracing):
    """Goes wrong from three workers up."""

    def __init__(self, fault, **options):
        super().__init__(**options)
        self.fault = fault

    def __getitem__(self, index):
        if crowd()[1] >= 3:
            {"raise": lambda: 1 / 0, "crash": lambda: os._exit(3), "hang": lambda: time.sleep(600)}[self.fault]()
        return super().__getitem__(index)


class Shuffling(IterableDataset):
    """A sharded stream that shuffles with the seed that torch gives each worker."""

    def __iter__(self):
        worker, workers = crowd()[0], max(1, crowd()[1])
        return iter(random.sample(shard := range(worker, 40, workers), len(shard)))


class Episodes:
    """A batch sampler that draws from Python's global generator all through an epoch."""

    def __len__(self):
        return 150

    def __iter__(self):
        return (random.sample(range(64), 4) for _ in range(len(self)))
