"""The job that reads samples in a worker, hashes them and times them."""

import contextlib
import dataclasses
import itertools
import math
import random
import statistics
import sys
import time
import traceback
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from autotune.measure import state
from autotune.measure.batches import length_of, size_of
from autotune.measure.breakdown import Batching, Stacks, break_down, dearest, sampled
from autotune.measure.check.digests import Digest, digest, rows_of
from autotune.measure.check.sandbox import JobFailed
from autotune.measure.loads import Stopwatch, bytes_read
from autotune.measure.objects import walk
from autotune.measure.workspace import Workspace
from autotune.records import Breakdown

# After these, another worker could get in between: a shared file offset, scratch file or buffer.
_RACY_CALLS = frozenset({"seek", "lseek", "write", "flush", "close", "__exit__", "copy_", "fill_"})
_READ_AGAIN = 7  # samples
_SLOWEST_PROFILED = 2.0  # seconds for a sample
_KEPT = 0.5  # of its first reading; a sample that takes less the second time comes from a cache


@dataclasses.dataclass
class Read:
    """What one process read. Totals leave out its first item, which pays for lazy set-up."""

    samples: list[Digest] = dataclasses.field(default_factory=list)
    positions: list[int] = dataclasses.field(default_factory=list)  # in the job's keys
    complete: bool = False
    seconds: float = 0.0
    timed: int = 0
    cpu: float = 0.0
    blocked: float = 0.0
    read_bytes: int = 0
    sample_bytes: int = 0
    breakdown: Breakdown | None = None
    kept: float | None = None


@dataclasses.dataclass(frozen=True)
class ReadJob:
    keys: list[Any] | None  # None for a stream
    seconds: float
    batched: bool
    most: int = 100_000
    least: int = 2
    backwards: bool = False
    same_seed: bool = False  # for a stream; a map dataset's samples are always seeded alike
    race: bool = False
    again: bool = False  # also see whether the dataset keeps what it has read
    batching: Batching | None = None  # also profile some batches

    def __call__(self, dataset: Any, workspace: Workspace) -> Read:
        read, watch = Read(), Stopwatch()
        items, began, first_bytes = self._items(dataset, read), time.perf_counter(), 0
        costs, before, starting, first_seconds = list[float](), None, Stacks(), 0.0
        for number in itertools.count():
            elapsed = time.perf_counter() - began
            if len(read.samples) >= self.most or (elapsed > self.seconds and number >= self.least):
                break
            if self.keys is not None or (self.same_seed and not number):
                seed_alike()
            try:
                with sampled(starting) if self.batching and not number else _dawdling(self.race and number < 64):
                    watch.start()
                    item = next(items)
                    cpu, blocked = watch.stop()
            except StopIteration:
                read.complete = True
                break
            except Exception:
                raise JobFailed(traceback.format_exc(), self.keys and [self.keys[read.positions[-1]]]) from None
            rows = [item] if self.batched or self.keys is not None else rows_of(item)
            read.samples += map(digest, rows)
            if number:
                costs.append(cpu + blocked)
                read.timed, read.cpu, read.blocked = (
                    read.timed + len(rows),
                    read.cpu + cpu,
                    read.blocked + blocked,
                )
            else:
                before = state.snapshot(dataset, code=True) if self.again else None
                began, first_bytes, first_seconds = time.perf_counter(), bytes_read(), cpu + blocked
                read.sample_bytes = size_of(item).total // max(1, len(rows))
            workspace.pulse()
        read.seconds, read.read_bytes = time.perf_counter() - began, bytes_read() - first_bytes
        if self.again and costs and before != state.snapshot(dataset, code=True) and not _is_bounded(dataset):
            share = _share_when_read_again(self._items(dataset, Read()), costs[:_READ_AGAIN])
            read.kept = share * (read.cpu + read.blocked) / read.timed if share < _KEPT else None
        if self.batching and costs and statistics.fmean(costs) < _SLOWEST_PROFILED:
            with contextlib.suppress(Exception):  # if the user's code is at fault, the trials will show that
                stream = self._items(dataset, Read()) if read.complete else items
                found = break_down(dataset, self.batching, stream, statistics.fmean(costs))
                read.breakdown = dataclasses.replace(found, first=dearest(starting, dataset, first_seconds))
        return read

    def _items(self, dataset: Any, read: Read) -> Iterator[Any]:
        if self.keys is None:
            yield from dataset
            return
        order = list(range(len(self.keys)))[:: -1 if self.backwards else 1]
        if info := get_worker_info():  # side by side, workers read different samples
            start = len(order) * info.id // info.num_workers if len(order) >= info.num_workers else info.id
            order = order[start % len(order) :] + order[: start % len(order)]
        for position in itertools.cycle(order) if self.most > len(order) else order:
            read.positions.append(position)
            yield fetch_one(dataset, self.keys[position], self.batched)


def fetch_one(dataset: Any, key: Any, batched: bool) -> Any:
    """As a loader would."""
    if not (fetch_many := batched and getattr(dataset, "__getitems__", None)):
        return dataset[key]
    samples = fetch_many([key])
    return samples[0] if isinstance(samples, list) and len(samples) == 1 else samples


def _share_when_read_again(items: Iterator[Any], costs: list[float]) -> float:
    next(items)  # it has no entry in `costs`
    shares = []
    for cost in costs:
        began = time.perf_counter()
        next(items, None)
        shares.append((time.perf_counter() - began) / max(cost, 1e-9))
    return statistics.median(shares)


def _is_bounded(dataset: Any) -> bool:
    """Whether its cache says that it holds less than half of the samples."""
    caches = (value for _, value in walk(dataset, code=True) if hasattr(type(value), "cache_info"))
    sizes = [cache.cache_info().maxsize or math.inf for cache in caches]
    return max(sizes, default=math.inf) < (length_of(dataset) or 0) / 2


def seed_alike() -> None:
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)


@contextlib.contextmanager
def _dawdling(is_on: bool) -> Iterator[None]:
    sys.setprofile(_dawdle if is_on else None)
    try:
        yield
    finally:
        sys.setprofile(None)


def _dawdle(frame: Any, event: str, function: Any) -> None:
    """Widen the gaps in which workers could disturb each other, so that a short check meets them."""
    if event == "c_return" and function.__name__ in _RACY_CALLS:
        time.sleep(0.0003)
