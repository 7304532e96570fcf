"""Loaders with the cache, and what their store has counted."""

import math
import random
import sys
import time

import numpy as np
import pytest
import torch

from autotune.loading.boosts import cache_limit
from autotune.loading.cache import calls, places
from autotune.loading.cache.node import dataset_id, node_store
from autotune.safety.comparison import digest
from tests.loading.boosts.batches import boosted

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*"]


class Clock:
    """Stands in for the cache's clock. It moves on a little at each reading, and otherwise only when it is told to."""

    now = 0.0

    def __call__(self):
        self.now += 1e-7
        return self.now


CLOCK = Clock()


def take_long():
    CLOCK.now += 0.01


take_long.__module__ = "time"  # as a library's function, the cache does not take its clock for the dataset's state


def make_eager(monkeypatch):
    """Let the cache keep all that it may, however quick or slow this machine is."""
    monkeypatch.setattr(calls, "perf_counter", CLOCK)
    monkeypatch.setattr(places, "perf_counter", CLOCK)
    monkeypatch.setattr(calls, "FIRST_EPOCH_COST", math.inf)
    monkeypatch.setattr(calls, "_HIT_SECONDS", 0.0)
    monkeypatch.setattr(calls, "_BYTE_SECONDS", 0.0)


@pytest.fixture
def eager(monkeypatch, forking):
    make_eager(monkeypatch)


def settle():
    """Wait until files that were just written are old enough to be cached."""
    time.sleep(0.07)


def store():
    return node_store(cache_limit())


def tallies(dataset):
    return store().tallies(dataset_id(dataset))


def hits(dataset):
    """The hits of each place that has had any and is still in use."""
    return {name: int(tally.hits) for name, tally in tallies(dataset).items() if tally.hits}


def as_digests(samples):
    return [digest(sample, strict=True) for sample in samples]


def epochs(dataset, scope, count=3, workers=0, between=lambda epoch: None, **arguments):
    """What a seeded loop gets in each epoch, and a random number that it draws afterwards."""
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    arguments = {"collate_fn": as_digests, "size": 4} | arguments
    loader, seen = boosted(dataset, workers, boosts={"cache": scope} if scope else {}, **arguments), []
    for epoch in range(count):
        between(epoch)
        seen.append((list(loader), random.random(), np.random.rand(), float(torch.rand(()))))
    return seen
