"""The job that reads samples in a worker, hashes them and times them."""

import cProfile
import dataclasses
import itertools
import pstats
import random
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from autotune.measure.batches import size_of
from autotune.measure.check.digests import Digest, digest, rows_of
from autotune.measure.loads import Stopwatch, bytes_read
from autotune.measure.workspace import Workspace

# After these, another worker could get in between: a shared file offset, scratch file or buffer.
_RACY_CALLS = frozenset({"seek", "lseek", "write", "flush", "close", "__exit__", "copy_", "fill_"})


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
        for number in itertools.count():
            elapsed = time.perf_counter() - began
            if len(read.samples) >= self.most or (elapsed > self.seconds and number >= self.least):
                break
            if self.keys is not None or (self.same_seed and not number):
                _seed()
            watch.start()
            sys.setprofile(_dawdle if self.race and number < 64 else None)
            try:
                item = next(items)
            except StopIteration:
                read.complete = True
                break
            finally:
                sys.setprofile(None)
            cpu, blocked = watch.stop()
            rows = [item] if self.batched or self.keys is not None else rows_of(item)
            read.samples += map(digest, rows)
            if number:
                read.timed, read.cpu, read.blocked = (
                    read.timed + len(rows),
                    read.cpu + cpu,
                    read.blocked + blocked,
                )
            else:
                began, first_bytes = time.perf_counter(), bytes_read()
                read.sample_bytes = size_of(item).total // max(1, len(rows))
            workspace.pulse()
        read.seconds, read.read_bytes = time.perf_counter() - began, bytes_read() - first_bytes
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
        fetch_many = getattr(dataset, "__getitems__", None) if self.batched else None
        for position in itertools.cycle(order) if self.most > len(order) else order:
            read.positions.append(position)
            yield fetch_many([self.keys[position]]) if fetch_many else dataset[self.keys[position]]


def _seed() -> None:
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
