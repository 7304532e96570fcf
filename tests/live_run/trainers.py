"""Trainers that create torch's iterators themselves: `trainers.py KIND FOLDER EPOCHS [--workers N]`."""

import argparse
import hashlib
import itertools
import pickle
import random
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, dataloader, get_worker_info


class Mosaics(Dataset):
    """Mixes each picture with one that this process has loaded lately, until `mosaic` is turned off."""

    def __init__(self, folder, latency):
        self.files, self.buffer, self.mosaic, self.latency = sorted(Path(folder).glob("*.png")), [], True, latency

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        time.sleep(self.latency)
        self.buffer = [*self.buffer[-3:], picture := np.asarray(Image.open(self.files[index]))[::16, ::16] / 255]
        return torch.tensor(picture + (random.choice(self.buffer) if self.mosaic else 0), dtype=torch.float)


class Repeating:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        return itertools.chain.from_iterable(itertools.repeat(self.sampler))


class Endless(DataLoader):
    """Starts its workers as it is built, on a sampler that never ends."""

    def __init__(self, dataset, workers):
        super().__init__(dataset, 4, shuffle=True, num_workers=workers)
        object.__setattr__(self, "batch_sampler", Repeating(self.batch_sampler))
        self.reset()

    def reset(self):
        self.iterator = self._get_iterator()

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        return itertools.islice(self.iterator, len(self))


def _take_share(number):
    info = get_worker_info()
    info.dataset.dealer.share = number, info.num_workers
    random.seed(info.seed)


def _unchanged(batch):
    return batch


class StandIn:
    """Has only what torch's iterators read from a DataLoader."""

    _dataset_kind, _index_sampler = dataloader._DatasetKind.Iterable, dataloader._InfiniteConstantSampler()
    _IterableDataset_len_called = generator = multiprocessing_context = None
    _auto_collation = drop_last = pin_memory = persistent_workers = False
    timeout, prefetch_factor, in_order, pin_memory_device = 0, 2, True, ""
    collate_fn, worker_init_fn = staticmethod(_unchanged), staticmethod(_take_share)

    def __init__(self, dealer, workers):
        self.dealer, self.dataset, self.num_workers = dealer, self, workers

    def __iter__(self):
        number, count = self.dealer.share
        for indices in self.dealer.batches[number::count]:
            yield torch.stack([self.dealer.dataset[index] for index in indices])


class Dealer:
    """Is no DataLoader, and deals its batches to the workers itself."""

    def __init__(self, dataset, workers):
        self.dataset, self.share, self.stand_in = dataset, (0, 1), StandIn(self, workers)

    def reset(self):
        pass

    def __len__(self):
        return len(self.dataset) // 4

    def __iter__(self):
        self.batches = torch.randperm(len(self.dataset)).reshape(-1, 4).tolist()
        many = self.stand_in.num_workers
        yield from (dataloader._MultiProcessingDataLoaderIter if many else dataloader._SingleProcessDataLoaderIter)(
            self.stand_in
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name, kind in (("kind", str), ("folder", str), ("epochs", int), ("--workers", int), ("--latency", float)):
        parser.add_argument(name, type=kind, default=0)
    arguments = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    dataset = Mosaics(arguments.folder, arguments.latency)
    loader = globals()[arguments.kind](dataset, arguments.workers)
    weight, seen = torch.ones(1, requires_grad=True), hashlib.sha256()
    for epoch in range(arguments.epochs):
        if epoch == arguments.epochs - 1:
            dataset.mosaic = False
            loader.reset()
        for batch in loader:
            (weight * batch).sum().backward()
            time.sleep(0.004)
            seen.update(batch.numpy().tobytes())
    assert isinstance(loader, DataLoader) or b"autotune." not in pickle.dumps(loader)
    print(seen.hexdigest(), random.random(), torch.rand(1).item())
