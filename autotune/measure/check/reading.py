"""The job that reads samples in a worker, hashes them and times them."""

import cProfile
import dataclasses
import itertools
import math
import pstats
import random
import re
import statistics
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from autotune.measure import state
from autotune.measure.batches import length_of, size_of
from autotune.measure.check.digests import Digest, digest, rows_of
from autotune.measure.check.sandbox import JobFailed
from autotune.measure.loads import Stopwatch, bytes_read
from autotune.measure.objects import walk
from autotune.measure.workspace import Workspace

# After these, another worker could get in between: a shared file offset, scratch file or buffer.
_RACY_CALLS = frozenset({"seek", "lseek", "write", "flush", "close", "__exit__", "copy_", "fill_"})
_READ_AGAIN = 7  # samples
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
    functions: tuple[tuple[str, float], ...] = ()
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
    profile: bool = False

    def __call__(self, dataset: Any, workspace: Workspace) -> Read:
        read, watch = Read(), Stopwatch()
        items, began, first_bytes = self._items(dataset, read), time.perf_counter(), 0
        costs, before = list[float](), None
        for number in itertools.count():
            elapsed = time.perf_counter() - began
            if len(read.samples) >= self.most or (elapsed > self.seconds and number >= self.least):
                break
            if self.keys is not None or (self.same_seed and not number):
                seed_alike()
            watch.start()
            sys.setprofile(_dawdle if self.race and number < 64 else None)
            try:
                item = next(items)
            except StopIteration:
                read.complete = True
                break
            except Exception:
                raise JobFailed(traceback.format_exc(), self.keys and [self.keys[read.positions[-1]]]) from None
            finally:
                sys.setprofile(None)
            cpu, blocked = watch.stop()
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
                before = state.snapshot(dataset, code=True) if self.profile else None
                began, first_bytes = time.perf_counter(), bytes_read()
                read.sample_bytes = size_of(item).total // max(1, len(rows))
            workspace.pulse()
        read.seconds, read.read_bytes = time.perf_counter() - began, bytes_read() - first_bytes
        if self.profile and costs and before != state.snapshot(dataset, code=True) and not _is_bounded(dataset):
            share = _share_when_read_again(self._items(dataset, Read()), costs[:_READ_AGAIN])
            read.kept = share * (read.cpu + read.blocked) / read.timed if share < _KEPT else None
        if self.profile and read.timed and read.cpu / read.timed < 1:
            read.functions = _dearest(self._items(dataset, Read()))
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


def _dawdle(frame: Any, event: str, function: Any) -> None:
    """Widen the gaps in which workers could disturb each other, so that a short check meets them."""
    if event == "c_return" and function.__name__ in _RACY_CALLS:
        time.sleep(0.0003)


def _dearest(items: Iterator[Any]) -> tuple[tuple[str, float], ...]:
    profiler, deadline = cProfile.Profile(time.process_time), time.perf_counter() + 0.1
    with profiler:
        for _ in itertools.islice(items, 200):
            if time.perf_counter() > deadline:
                break
    stats: dict[Any, Any] = vars(pstats.Stats(profiler))["stats"]
    own = {_function_name(*key): row[2] for key, row in stats.items() if key[0] != __file__}
    total = sum(own.values()) or 1.0
    top = sorted(own.items(), key=lambda pair: -pair[1])[:4]
    return tuple((name, round(seconds / total, 2)) for name, seconds in top if seconds > 0.05 * total)


def _function_name(file: str, line: int, name: str) -> str:
    if method := re.fullmatch(r"<method '(\w+)' of '([\w.]+)' objects>", name):
        return f"{method[2]}.{method[1]}"
    return name.removeprefix("<built-in method ").strip("<>") if file == "~" else f"{name} ({Path(file).name}:{line})"
