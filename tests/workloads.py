"""Datasets and steps for the tests, healthy and broken."""

import contextlib
import ctypes
import functools
import itertools
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, get_worker_info


def mark(name, *values):
    with open(name, "a") as file:
        file.write(" ".join(map(str, values)) + "\n")


def crowd():
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 0)


class Slow(Dataset):
    def __init__(self, length=100_000, ms=8, width=2):
        mark("builds", os.getpid()) if "AUTOTUNE_TRIAL" in os.environ else None
        self.length, self.ms, self.width = length, ms, width

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.ms / 1000)
        return torch.full((self.width,), float(index)), index


class Noting(Slow):
    def __getitem__(self, index):
        mark("reads", os.environ.get("RANK", 0), index)
        return super().__getitem__(index)


class ThreadCounts(Slow):
    def __init__(self, note=False):
        import cv2

        super().__init__(length=4000, ms=1)
        cv2.GaussianBlur(np.zeros((600, 600), np.float32), (9, 9), 0)  # so that its pool runs before the fork
        self.note = note

    def __getitem__(self, index):
        counts = thread_counts()
        if self.note:
            mark("counts", crowd()[1], *counts)
        return torch.tensor(counts)


def thread_counts():
    import cv2
    import threadpoolctl

    pools = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
    return torch.get_num_threads(), max(pool["num_threads"] for pool in pools), cv2.getNumThreads()


class Faulty(Slow):
    """Fails from `workers` workers up."""

    def __init__(self, fault, workers=3):
        super().__init__(ms=4)
        self.fault, self.workers = fault, workers

    def __getitem__(self, index):
        if crowd()[1] >= self.workers:
            misbehave(self.fault)
        return super().__getitem__(index)


class FaultyAsTold(Slow):
    """Fails with three workers or more, in the way that the file `fault` names."""

    def __getitem__(self, index):
        if crowd()[1] >= 3:
            misbehave(Path("fault").read_text())
        return super().__getitem__(index)


def misbehave(fault):
    if fault == "raise":
        raise ValueError("this sample is cursed")
    if fault == "segfault":
        ctypes.string_at(0)
    elif fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "deadlock":
        threading.Event().wait()
    elif fault == "exit":
        sys.exit(3)
    elif fault == "stdin":
        input()
    elif fault == "hog":
        hoard = []
        while len(hoard) < 100:
            hoard.append(bytearray(b"x") * 2**22)
            time.sleep(0.05)
    while fault == "babble":
        print("x" * 10_000)


def faulty_step(fault, after=0):
    calls = itertools.count()
    return lambda batch: misbehave(fault) if next(calls) >= after else time.sleep(0.005)


def endless_set_up():
    threading.Event().wait()


def slow_start_step(seconds):
    delays = [seconds]
    return lambda batch: time.sleep(delays.pop() if delays else 0.005)


def pausing_step(seconds, at):
    steps = itertools.count()

    def step(batch):
        if next(steps) == at:
            mark("paused")
            time.sleep(seconds)
        time.sleep(0.01)

    return step


def bounded_step(most):
    def step(batch):
        if len(batch[0]) > most:
            mark("too-large", len(batch[0]))
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        time.sleep(0.03)

    return step


def spoiling_step():
    def step(batch):
        images = batch.pop("x")
        assert float(images.max()) > 0
        images.zero_()

    return step


def reducing_step(failing_rank=None):
    def step(batch):
        if torch.distributed.get_rank() == failing_rank and len(batch[0]) > 4:
            raise RuntimeError("only this rank fails")
        torch.distributed.all_reduce(torch.ones(1))
        time.sleep(0.02)

    return step


class Unpicklable(Slow):
    def __init__(self):
        super().__init__(ms=1)
        self.transform = lambda sample: sample


class SharedHandle(Dataset):
    """Seeks and reads in one file, opened at once, on first use, or at once but under a lock."""

    def __init__(self, how):
        Path("records.bin").write_bytes(np.arange(200_000, dtype=np.int64).tobytes())
        self.file = None if how == "lazy" else open("records.bin", "rb", buffering=0)  # noqa: SIM115
        self.lock = torch.multiprocessing.Lock() if how == "locked" else threading.Lock()
        self.opened_in = None

    def __len__(self):
        return 50_000

    def __getitem__(self, index):
        if self.file is None:
            self.file, self.opened_in = open("records.bin", "rb", buffering=0), os.getpid()  # noqa: SIM115
        if self.opened_in not in (None, os.getpid()):
            mark("inherited", index)
        time.sleep(0.004)
        with self.lock:
            self.file.seek(32 * index)
            return torch.frombuffer(bytearray(self.file.read(32).ljust(32)), dtype=torch.int64)


@functools.cache
def _cached(index):
    return index


class GlobalCache(Slow):
    def __getitem__(self, index):
        return super().__getitem__(_cached(index))


class Memo(Slow):
    def __init__(self, is_random=False):
        super().__init__(4000, ms=4)
        self.is_random, self.kept = is_random, {}

    def __getitem__(self, index):
        if index not in self.kept:
            self.kept[index] = super().__getitem__(index)[0] + (torch.rand(2) if self.is_random else 0)
        return self.kept[index]


class Augmented(Slow):
    def __init__(self, how):
        super().__init__(ms=0)
        self.how, self.generator = how, np.random.default_rng(0)

    def __getitem__(self, index):
        info = get_worker_info()
        noise = {
            "global": lambda: random.random() + np.random.rand() + float(torch.rand(())),
            "own": self.generator.random,
            "unseeded": lambda: np.random.default_rng().random(),
            "rare": lambda: float(np.random.default_rng().random() < 0.004),
            "worker": lambda: np.random.default_rng([info.seed if info else 0, index]).random(),
            "wrong": lambda: float(info is not None),
        }[self.how]()
        return {"x": torch.full((4,), index + noise), "y": index}


class Stream(IterableDataset):
    def __init__(self, split, length=240, ms=0, noise=None, ids=True, batch=None):
        self.split, self.length, self.ms, self.noise, self.ids, self.batch = split, length, ms, noise, ids, batch

    def indices(self):
        worker, workers = crowd()[0], max(1, crowd()[1])
        everything = range(self.length or 2**62)
        if self.split == "floor":
            return everything[worker * (self.length // workers) :][: self.length // workers]
        if self.split == "two shards":
            return (index for index in everything if index % 2 % workers == worker)
        if self.split == "own shuffle":
            return random.sample(everything, self.length)[worker::workers]
        return everything[worker::workers] if self.split == "good" else everything

    def samples(self):
        generator = np.random.default_rng(0)
        for index in self.indices():
            time.sleep(self.ms / 1000)
            noise = {None: lambda: 0, "global": random.random, "own": generator.random}[self.noise]()
            yield torch.full((3,), index + noise, dtype=torch.float64), index if self.ids else index * index % 7

    def __iter__(self):
        samples = self.samples()
        while self.batch and (chunk := list(itertools.islice(samples, self.batch))):
            yield torch.utils.data.default_collate(chunk)
        yield from samples


class SizedStream(Stream):
    def __len__(self):
        return self.length


class Draws(IterableDataset):
    def __iter__(self):
        while True:
            yield torch.randn(3), random.randrange(10)


class SplitByInit(IterableDataset):
    part = slice(None)

    def __iter__(self):
        return iter(range(100)[self.part])


def split_by_init(worker_id):
    info = get_worker_info()
    info.dataset.part = slice(worker_id, None, info.num_workers)


def note_worker(worker_id):
    mark("inits", worker_id)


class Epochal(Slow):
    def __init__(self, shared=False, visible=True, start_ms=0, length=64):
        super().__init__(length, ms=1)
        self.now = torch.tensor(0).share_memory_() if shared else np.array(0)
        self.visible, self.start, self.pid = visible, start_ms / 1000, None

    def set_epoch(self, epoch):
        self.now[...] = epoch

    def __getitem__(self, index):
        if self.pid != os.getpid() and get_worker_info():
            self.pid = os.getpid()
            time.sleep(self.start)
        return super().__getitem__(index + int(self.now) * self.visible)


def wrapped_epochal():
    return Subset(ConcatDataset([Epochal()]), range(32))


class Listed(Dataset):
    def __init__(self, array=False):
        names = [f"images/train/{index:040}.jpg" for index in range(1_500_000)]
        self.names = np.array(names, dtype="S") if array else names

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return len(self.names[index])


def as_mapping(samples):
    return {"x": torch.stack([sample[0] + 1 for sample in samples])}


def labels(samples):
    return torch.tensor([sample[1] for sample in samples])


def time_major(samples):
    return torch.zeros(50, len(samples))


def count_tokens(batch):
    return batch.numel()


class OwnLoader(DataLoader):
    pass


class Wrapper:
    def __init__(self, dataset, batch_size=1, num_workers=0):
        self.loader = DataLoader(dataset, batch_size, num_workers=num_workers)

    def __iter__(self):
        yield from self.loader


def hugging_face_stream():
    import datasets

    rows = datasets.Dataset.from_dict({"id": range(200)})
    return rows.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=20)


class Repeating(Dataset):
    """Each epoch repeats the slow part of its loading, which gives 8 KB. Only the noise that follows is random."""

    def __init__(self, length=1000, ms=8):
        self.length, self.ms = length, ms

    def __len__(self):
        return self.length

    def load(self, index):
        time.sleep(self.ms / 1000)
        return torch.full((2000,), float(index))

    def __getitem__(self, index):
        return self.load(index) + torch.rand(()), index


class SlowlyAugmented(Repeating):
    """What the cache cannot keep is slow too."""

    def __getitem__(self, index):
        noise = np.random.normal(size=200_000).mean()  # the slow augmentation
        return self.load(index) + noise, index


@contextlib.contextmanager
def one_disk():
    """Read from a disk that serves one read at a time, so that more workers gain nothing. It needs a file `disk`."""
    import fcntl  # which Windows lacks

    with open("disk", "rb") as disk:
        fcntl.flock(disk, fcntl.LOCK_EX)
        yield
