"""Datasets and batches for the boosts' tests. They are here so that spawned workers can import them."""

import collections
import dataclasses
import gc
import os
import random
import signal

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from autotune.config.settings import Settings, with_knobs
from autotune.loading.boosts import install_boosts

WORKER_BOOSTS = {"handover": "pooled", "heap": "kept", "collector": "frozen"}
LARGE = 2**17  # floats that get a buffer of their own
Pair = collections.namedtuple("Pair", ["left", "right"])


@dataclasses.dataclass
class Box:
    content: object


class Tagged(torch.Tensor):
    pass


def boosted(dataset, workers=1, size=2, boosts=WORKER_BOOSTS, loader=DataLoader, **arguments):
    install_boosts()
    return loader(dataset, **with_knobs(Settings(workers, size), **boosts).loader_kwargs(**arguments))


def first(samples):
    return samples[0]


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        assert (ours.dtype, ours.layout, ours.requires_grad) == (theirs.dtype, theirs.layout, theirs.requires_grad)
        assert ours.shape == theirs.shape and torch.equal(ours.to_dense(), theirs.to_dense())
        if ours.layout == torch.strided:
            assert (ours.stride(), ours.storage_offset()) == (theirs.stride(), theirs.storage_offset())
    elif isinstance(ours, np.ndarray):
        assert (ours.dtype, ours.strides, ours.tolist()) == (theirs.dtype, theirs.strides, theirs.tolist())
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif hasattr(ours, "keys"):
        assert list(ours.keys()) == list(theirs.keys())
        assert_same([ours[key] for key in ours.keys()], [theirs[key] for key in ours.keys()])  # noqa: SIM118
    elif isinstance(ours, Box):
        assert_same(ours.content, theirs.content)
    else:
        assert ours == theirs


class Images(Dataset):
    """An image that is filled with its index, and that index. Sample `kills` ends its worker."""

    def __init__(self, length=40, width=LARGE, kills=None):
        self.length, self.width, self.kills = length, width, kills

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index == self.kills:
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.full((self.width,), float(index)), index


class Growing(Images):
    def __getitem__(self, index):
        return torch.full((int(self.width * 1.15**index),), float(index)), index


class Augmented(Images):
    def __getitem__(self, index):
        return torch.rand(self.width), np.random.rand(3), random.random(), index


class Nosy(Images):
    """Its batches show whether they are boosted."""

    def __getitem__(self, index):
        return bool(gc.get_freeze_count()) if get_worker_info() else 0


class Nested(Images):
    def __getitem__(self, index):
        return next(iter(DataLoader(Images(width=self.width), 2)))[0] + index
