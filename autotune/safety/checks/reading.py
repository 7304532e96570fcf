"""The job that reads samples in a worker, hashes them and times them."""

import contextlib
import dataclasses
import functools
import itertools
import math
import random
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from autotune.config.threads import user_init_fn
from autotune.loading.batches import batch_size_in_bytes, length_of
from autotune.loading.building import settings_of
from autotune.loading.fingerprints import fingerprint, object_snapshot
from autotune.loading.objects import walk_objects
from autotune.measure.heartbeat import Heartbeat
from autotune.measure.profiler import BatchRecipe, Stacks, main_hotspot, profile_loading, sample_stacks
from autotune.measure.records import LoadingProfile, SampleCosts
from autotune.measure.worker_timer import Stopwatch, bytes_read
from autotune.safety.checks.workers import Job, JobFailed, start_job_workers
from autotune.safety.comparison import Digest, digest, rows_of
from autotune.safety.seeding import Reseeding

# After these, another worker could get in between: a shared file offset, scratch file or buffer.
_RACY_CALLS = frozenset({"seek", "lseek", "write", "flush", "close", "__exit__", "copy_", "fill_"})
_READ_AGAIN = 7  # samples
_SLOWEST_PROFILED = 2.0  # seconds for a sample
_CACHED_SHARE = 0.5  # of its first reading; a sample that takes less the second time comes from a cache


@dataclasses.dataclass
class ReadResult:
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
    breakdown: LoadingProfile | None = None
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
    batching: BatchRecipe | None = None  # also profile some batches

    def __call__(self, dataset: Any, workspace: Heartbeat) -> ReadResult:
        read, watch = ReadResult(), Stopwatch()
        items, began, first_bytes = self._items(dataset, read), time.perf_counter(), 0
        costs, before, starting, first_seconds = list[float](), None, Stacks(), 0.0
        for number in itertools.count():
            elapsed = time.perf_counter() - began
            if len(read.samples) >= self.most or (elapsed > self.seconds and number >= self.least):
                break
            if self.keys is not None or (self.same_seed and not number):
                seed_globals()
            try:
                with sample_stacks(starting) if self.batching and not number else _dawdling(self.race and number < 64):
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
                before = object_snapshot(dataset, code=True) if self.again else None
                began, first_bytes, first_seconds = time.perf_counter(), bytes_read(), cpu + blocked
                read.sample_bytes = batch_size_in_bytes(item).total // max(1, len(rows))
            workspace.pulse()
        read.seconds, read.read_bytes = time.perf_counter() - began, bytes_read() - first_bytes
        if self.again and costs and before != object_snapshot(dataset, code=True) and not _is_bounded(dataset):
            share = _share_when_read_again(self._items(dataset, ReadResult()), costs[:_READ_AGAIN])
            read.kept = share * (read.cpu + read.blocked) / read.timed if share < _CACHED_SHARE else None
        if self.batching and costs and statistics.fmean(costs) < _SLOWEST_PROFILED:
            with contextlib.suppress(Exception):  # if the user's code is at fault, the trials will show that
                stream = self._items(dataset, ReadResult()) if read.complete else items
                found = profile_loading(dataset, self.batching, stream, statistics.fmean(costs))
                read.breakdown = dataclasses.replace(found, first=main_hotspot(starting, dataset, first_seconds))
        return read

    def _items(self, dataset: Any, read: ReadResult) -> Iterator[Any]:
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
    caches = (value for _, value in walk_objects(dataset, code=True) if hasattr(type(value), "cache_info"))
    sizes = [cache.cache_info().maxsize or math.inf for cache in caches]
    return max(sizes, default=math.inf) < (length_of(dataset) or 0) / 2


def seed_globals() -> None:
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


MAP_SECONDS = 0.2
_KEYS = 128
_UNKNOWN_BATCH = 16  # samples, where a batch sampler does not say
_STREAM_SECONDS = 2.5
_GLIMPSE_SECONDS = 0.7  # of a stream that was too long the first time


class ReferenceReads(NamedTuple):
    """Two passes in separate processes. What differs between them is random."""

    keys: list[Any] | None  # None for a stream
    first: ReadResult
    second: ReadResult  # backwards over a map dataset, so that a generator of its own shows as random

    @property
    def may_be_random(self) -> bool:
        return self.keys is None or self.first.samples != self.second.samples[::-1]


class DatasetReader:
    """`keys(count)` gives keys of a map dataset."""

    def __init__(self, loader: Callable[[], Any], workspace: Heartbeat, keys: Callable[[int], list[Any]]) -> None:
        self._get_loader, self.workspace, self.keys = loader, workspace, keys
        self.is_stream = isinstance(self.loader.dataset, IterableDataset)
        self.has_init = user_init_fn(self.loader.worker_init_fn) is not None
        # The workers that read alone. torch skips the user's worker_init_fn without any, so then there is one.
        self.alone = int(self.has_init)
        self.is_profiled = False  # the passes also say where the time goes

    @property
    def loader(self) -> Any:
        return self._get_loader()

    @contextlib.contextmanager
    def waiting_worker(self, job: Job) -> Iterator[Callable[[], Any]]:
        """A worker that has its copy of the dataset. Gives a function that has it do the job."""
        with start_job_workers(self.loader, self.workspace, 1, job, 0) as results:
            yield lambda: results()[0]

    def in_workers(self, workers: int, job: Job, seed: int = 0, repair: Reseeding | None = None) -> list[Any]:
        with start_job_workers(self.loader, self.workspace, workers, job, seed, repair) as results:
            return results()

    def job(self, keys: list[Any] | None, seconds: float, **options: Any) -> ReadJob:
        return ReadJob(keys, seconds, self.loader.batch_sampler is not None, **options)

    def read_alone(self, job: ReadJob, seed: int) -> ReadResult:
        try:
            read: ReadResult = self.in_workers(self.alone, job, seed)[0]
        except JobFailed:
            if self.alone:
                raise
            read = self.in_workers(1, job, seed)[0]
            self.alone = 1  # the dataset works only inside a worker
        return read

    @functools.cached_property
    def passes(self) -> ReferenceReads:
        self._state = fingerprint(self.loader)
        if self.is_stream:
            first = self.read_alone(self.job(None, _STREAM_SECONDS), 1)
            seconds = 2 * _STREAM_SECONDS if first.complete else _GLIMPSE_SECONDS
            return ReferenceReads(None, first, self.read_alone(self.job(None, seconds, **self._second(None)), 2))
        keys = self.keys(_KEYS)
        first = self.read_alone(self.job(keys, MAP_SECONDS, most=len(keys), least=3), 1)
        keys, unread = keys[: len(first.samples)], keys[len(first.samples) :]
        job = self.job(keys, 0, most=len(keys), least=len(keys), backwards=True, **self._second(unread or keys))
        return ReferenceReads(keys, first, self.read_alone(job, 2))

    def _second(self, keys: list[Any] | None) -> dict[str, Any]:
        """What the second pass does beside reading. It is the same worker, as starting one can take seconds."""
        loader = self.loader
        size = None if loader.batch_sampler is None else settings_of(loader).batch_size or _UNKNOWN_BATCH
        return {"again": True, "batching": BatchRecipe(loader.collate_fn, size, keys) if self.is_profiled else None}

    def forget_if_outdated(self) -> bool:
        """Whether the script has changed the dataset since the passes. They are then read anew."""
        if is_outdated := self._state != fingerprint(self.loader):
            del self.passes
        return is_outdated

    def reading(self) -> SampleCosts:
        keys, first, second = self.passes
        count, again = max(1, first.timed), max(1, second.timed)
        return SampleCosts(
            first.cpu / count,
            first.blocked / count,
            second.cpu / again,
            second.blocked / again,
            first.read_bytes / count,
            first.sample_bytes,
            len(first.samples) if keys is None and first.complete else None,
            second.kept,
            second.breakdown,
        )
