"""Read, hash and time samples in workers. What is read without workers is the reference for all other checks."""

import contextlib
import dataclasses
import functools
import itertools
import logging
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

from autotune.config.settings import WorkerInit
from autotune.loading.batches import batch_size_in_bytes, length_of, rows_of
from autotune.loading.building import settings_of
from autotune.loading.fingerprints import fingerprint, object_snapshot
from autotune.loading.generators import global_generators, state_digest
from autotune.loading.objects import CONTAINERS, as_written, walk_objects
from autotune.measure.heartbeat import Heartbeat
from autotune.measure.profiler import BatchRecipe, Stacks, main_hotspot, profile_loading, sample_stacks
from autotune.measure.records import LoadingProfile, SampleCosts
from autotune.measure.worker_timer import Stopwatch, bytes_read
from autotune.safety.checks.workers import Job, JobFailed, JobWorkers
from autotune.safety.comparison import Digest, digest
from autotune.safety.seeding import Reseeding

# After these, another worker could get in between: a shared file offset, scratch file or buffer.
_RACY_CALLS = frozenset({"seek", "lseek", "write", "flush", "close", "__exit__", "copy_", "fill_"})
_READ_AGAIN = 7  # samples
_SLOWEST_PROFILED = 2.0  # seconds for a sample
CACHED_SHARE = 0.5  # of its first reading; a sample that takes less the second time comes from a cache


@dataclasses.dataclass
class ReadResult:
    """What one process read. The totals leave out its first item, which pays for lazy set-up."""

    samples: list[Digest] = dataclasses.field(default_factory=list)
    positions: list[int] = dataclasses.field(default_factory=list)  # in the job's keys
    complete: bool = False  # the stream was read to its end
    seconds: float = 0.0
    timed: int = 0  # the samples that the next three are totals of
    cpu: float = 0.0
    blocked: float = 0.0
    read_bytes: int = 0
    sample_bytes: int = 0
    breakdown: LoadingProfile | None = None
    memoized: float | None = None
    memo_is_random: bool = False
    growing: str = ""


@dataclasses.dataclass(frozen=True)
class ReadJob:
    """A job that reads samples for about `seconds`, but at least `min_samples` and at most `max_samples`."""

    indices: list[Any] | None  # None for a stream
    seconds: float
    batched: bool  # the loader batches, so `__getitems__` is used if there is one
    max_samples: int = 100_000
    min_samples: int = 2
    backwards: bool = False
    same_seed: bool = False  # for a stream; a map dataset's samples are always seeded alike
    race: bool = False  # pause wherever other workers could interfere
    again: bool = False  # also see whether the dataset keeps what it has read
    recipe: BatchRecipe | None = None  # also profile some batches

    def __call__(self, dataset: Any, heartbeat: Heartbeat) -> ReadResult:
        read, stopwatch = ReadResult(), Stopwatch()
        items, began, first_bytes = self._items(dataset, read), time.perf_counter(), 0
        costs, before, starting, first_seconds = list[float](), None, Stacks(), 0.0
        draws, lengths = list[object](), dict[str, int]()
        for number in itertools.count():
            elapsed = time.perf_counter() - began
            if len(read.samples) >= self.max_samples or (elapsed > self.seconds and number >= self.min_samples):
                break
            if self.indices is not None or (self.same_seed and not number):
                seed_globals()
            try:
                with (
                    sample_stacks(starting)
                    if self.recipe and not number
                    else _widening_races(self.race and number < 64)
                ):
                    stopwatch.start()
                    item = next(items)
                    cpu, blocked = stopwatch.stop()
            except StopIteration:
                read.complete = True
                break
            except Exception:
                raise JobFailed(traceback.format_exc(), self.indices and [self.indices[read.positions[-1]]]) from None
            rows = [item] if self.batched or self.indices is not None else rows_of(item)
            read.samples += map(digest, rows)
            if number:
                costs.append(cpu + blocked)
                draws.append(_generator_states() if self.again and self.indices is not None else None)
                read.timed += len(rows)
                read.cpu += cpu
                read.blocked += blocked
            else:
                if self.again:
                    before, lengths = object_snapshot(dataset, code=True), _container_lengths(dataset)
                began, first_bytes, first_seconds = time.perf_counter(), bytes_read(), cpu + blocked
                read.sample_bytes = batch_size_in_bytes(item).batch_bytes // max(1, len(rows))
            heartbeat.beat()
        read.seconds, read.read_bytes = time.perf_counter() - began, bytes_read() - first_bytes
        if self.again and costs and before != object_snapshot(dataset, code=True) and not has_bounded_cache(dataset):
            grown = (
                path
                for path, now in _container_lengths(dataset).items()
                if now - lengths.get(path, now) > read.timed / 2
            )
            read.growing = as_written(next(grown, ""))
            share, later_draws = _read_again(self._items(dataset, ReadResult()), costs[:_READ_AGAIN])
            read.memo_is_random = later_draws != draws[:_READ_AGAIN]
            read.memoized = share * (read.cpu + read.blocked) / read.timed if share < CACHED_SHARE else None
        if self.recipe and costs and statistics.fmean(costs) < _SLOWEST_PROFILED:
            try:
                stream = self._items(dataset, ReadResult()) if read.complete else items
                profile = profile_loading(dataset, self.recipe, stream, statistics.fmean(costs))
                read.breakdown = dataclasses.replace(profile, first=main_hotspot(starting, dataset, first_seconds))
            except Exception:  # if the user's code is at fault, the trials will show that
                logging.getLogger("autotune").warning("Loading could not be profiled.", exc_info=True)
        return read

    def _items(self, dataset: Any, read: ReadResult) -> Iterator[Any]:
        """Yield the dataset's samples, and note in `read` which of the indices each is."""
        if self.indices is None:
            yield from dataset
            return
        order = list(range(len(self.indices)))[:: -1 if self.backwards else 1]
        if info := get_worker_info():  # side by side, workers read different samples
            start = len(order) * info.id // info.num_workers if len(order) >= info.num_workers else info.id
            order = order[start % len(order) :] + order[: start % len(order)]
        for position in itertools.cycle(order) if self.max_samples > len(order) else order:
            read.positions.append(position)
            yield fetch_one(dataset, self.indices[position], self.batched)


def fetch_one(dataset: Any, key: Any, batched: bool) -> Any:
    """Read one sample as a loader would: through `__getitems__` if it batches and the dataset has that."""
    if not (fetch_many := batched and getattr(dataset, "__getitems__", None)):
        return dataset[key]
    samples = fetch_many([key])
    return samples[0] if isinstance(samples, list) and len(samples) == 1 else samples


def _read_again(items: Iterator[Any], costs: list[float]) -> tuple[float, list[list[bytes]]]:
    """Read the same samples again. Returns the median share of their first `costs`, and the generators after each."""
    next(items)  # it has no entry in `costs`
    shares, draws = [], []
    for cost in costs:
        seed_globals()
        began = time.perf_counter()
        next(items, None)
        shares.append((time.perf_counter() - began) / max(cost, 1e-9))
        draws.append(_generator_states())
    return statistics.median(shares), draws


def _generator_states() -> list[bytes]:
    """Hash the global generators. Two reads that were seeded alike agree here if they drew equally often."""
    return list(map(state_digest, global_generators()))


def _container_lengths(dataset: Any) -> dict[str, int]:
    """Return the length of each list, dict and the like that the dataset can reach, by its path."""
    return {path: len(value) for path, value in walk_objects(dataset, code=True) if issubclass(type(value), CONTAINERS)}


def has_bounded_cache(dataset: Any) -> bool:
    """Whether the dataset's cache says that it can hold less than half of the samples."""
    caches = (value for _, value in walk_objects(dataset, code=True) if hasattr(type(value), "cache_info"))
    sizes = [cache.cache_info().maxsize or math.inf for cache in caches]
    return max(sizes, default=math.inf) < (length_of(dataset) or 0) / 2


def seed_globals() -> None:
    """Seed the global generators, the same in every process."""
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)


@contextlib.contextmanager
def _widening_races(is_on: bool) -> Iterator[None]:
    """Pause after calls at which workers could disturb each other, so that a short check meets such races."""
    sys.setprofile(_pause_after_racy_call if is_on else None)
    try:
        yield
    finally:
        sys.setprofile(None)


def _pause_after_racy_call(frame: Any, event: str, function: Any) -> None:
    """The profile function of `_widening_races`."""
    if event == "c_return" and function.__name__ in _RACY_CALLS:
        time.sleep(0.0003)


MAP_SECONDS = 0.2  # for one read of a map dataset
_MAX_SAMPLES = 128
_UNKNOWN_BATCH = 16  # samples, where a batch sampler does not say
_STREAM_SECONDS = 2.5  # for the first read of a stream
_GLIMPSE_SECONDS = 0.7  # of a stream that was too long the first time


class ReferenceReads(NamedTuple):
    """Two reads of the same samples in separate processes. What differs between them is random."""

    indices: list[Any] | None  # None for a stream
    first: ReadResult
    second: ReadResult  # backwards over a map dataset, so that a generator of its own shows as random

    @property
    def may_be_random(self) -> bool:
        return self.indices is None or self.first.samples != self.second.samples[::-1]


class DatasetReader:
    """Runs the checks' jobs on one loader's dataset. `indices(count)` gives indices of a map dataset."""

    def __init__(self, loader: Callable[[], Any], heartbeat: Heartbeat, indices: Callable[[int], list[Any]]) -> None:
        self.is_guarded = False  # its reads must have no effects, as they are made beside real training
        self.stream_seconds = _STREAM_SECONDS
        self._get_loader, self.heartbeat, self.indices = loader, heartbeat, indices
        self.is_stream = isinstance(self.loader.dataset, IterableDataset)
        self.has_init = WorkerInit.of(self.loader).user_fn is not None
        # The reference is read without workers, or in one if the loader has a worker_init_fn, which needs one.
        self.reference_workers = int(self.has_init)
        self.is_profiled = False  # the second read also says where the time goes

    @property
    def loader(self) -> Any:
        return self._get_loader()

    @contextlib.contextmanager
    def waiting_worker(self, job: Job) -> Iterator[Callable[[], Any]]:
        """Start a worker that takes its copy of the dataset now. Provides a function that has it do the job."""
        with JobWorkers(self.loader, self.heartbeat, 1, job, is_guarded=self.is_guarded) as waiting:
            yield lambda: waiting.results()[0]

    def in_workers(self, workers: int, job: Job, seed: int = 0, reseed: Reseeding | None = None) -> list[Any]:
        """Run a job in each of `workers` workers, and return their results."""
        with JobWorkers(self.loader, self.heartbeat, workers, job, seed, reseed, is_guarded=self.is_guarded) as started:
            return started.results()

    def job(self, indices: list[Any] | None, seconds: float, **options: Any) -> ReadJob:
        """Make a `ReadJob` for this loader."""
        return ReadJob(indices, seconds, self.loader.batch_sampler is not None, **options)

    def read_alone(self, job: ReadJob, seed: int) -> ReadResult:
        """Run a job in one process, as the reference is read."""
        try:
            read: ReadResult = self.in_workers(self.reference_workers, job, seed)[0]
        except JobFailed:
            if self.reference_workers:
                raise
            read = self.in_workers(1, job, seed)[0]
            self.reference_workers = 1  # the dataset works only inside a worker
        return read

    @functools.cached_property
    def reference(self) -> ReferenceReads:
        """The samples as they are without workers. They are read on first use."""
        self._state = fingerprint(self.loader)
        if self.is_stream:
            first = self.read_alone(self.job(None, self.stream_seconds), 1)
            seconds = 2 * self.stream_seconds if first.complete else _GLIMPSE_SECONDS
            return ReferenceReads(
                None, first, self.read_alone(self.job(None, seconds, **self._second_read_options(None)), 2)
            )
        indices = self.indices(_MAX_SAMPLES)
        first = self.read_alone(self.job(indices, MAP_SECONDS, max_samples=len(indices), min_samples=3), 1)
        indices, unread = indices[: len(first.samples)], indices[len(first.samples) :]
        job = self.job(
            indices,
            0,
            max_samples=len(indices),
            min_samples=len(indices),
            backwards=True,
            **self._second_read_options(unread or indices),
        )
        return ReferenceReads(indices, first, self.read_alone(job, 2))

    def _second_read_options(self, indices: list[Any] | None) -> dict[str, Any]:
        """Return what the second read does besides. It is the same worker, as starting one can take seconds."""
        loader = self.loader
        size = None if loader.batch_sampler is None else settings_of(loader).batch_size or _UNKNOWN_BATCH
        return {"again": True, "recipe": BatchRecipe(loader.collate_fn, size, indices) if self.is_profiled else None}

    def forget_if_outdated(self) -> bool:
        """Drop the reference if the script has changed the dataset since it was read, and return whether it has."""
        if is_outdated := self._state != fingerprint(self.loader):
            del self.reference
        return is_outdated

    def sample_costs(self) -> SampleCosts:
        """Return what a sample took in the reference reads."""
        indices, first, second = self.reference
        count, again = max(1, first.timed), max(1, second.timed)
        return SampleCosts(
            first.cpu / count,
            first.blocked / count,
            second.cpu / again,
            second.blocked / again,
            first.read_bytes / count,
            first.sample_bytes,
            len(first.samples) if indices is None and first.complete else None,
            second.memoized,
            second.breakdown,
            second.memo_is_random or self.reference.may_be_random,
            second.growing,
        )
