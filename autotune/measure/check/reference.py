"""Read the dataset without workers: what every check compares with, and the way in which it runs its jobs."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from autotune.building import settings_of
from autotune.measure import state
from autotune.measure.breakdown import Batching
from autotune.measure.check.reading import Read, ReadJob
from autotune.measure.check.sandbox import Job, JobFailed, started
from autotune.measure.repairs.reseeding import Reseeding
from autotune.measure.workspace import Workspace
from autotune.records import Reading
from autotune.threads import own_init

MAP_SECONDS = 0.2
_KEYS = 128
_UNKNOWN_BATCH = 16  # samples, where a batch sampler does not say
_STREAM_SECONDS = 2.5
_GLIMPSE_SECONDS = 0.7  # of a stream that was too long the first time


class Passes(NamedTuple):
    """Two passes in separate processes. What differs between them is random."""

    keys: list[Any] | None  # None for a stream
    first: Read
    second: Read  # backwards over a map dataset, so that a generator of its own shows as random

    @property
    def may_be_random(self) -> bool:
        return self.keys is None or self.first.samples != self.second.samples[::-1]


class Reference:
    """`keys(count)` gives keys of a map dataset."""

    def __init__(self, loader: Callable[[], Any], workspace: Workspace, keys: Callable[[int], list[Any]]) -> None:
        self._get_loader, self.workspace, self.keys = loader, workspace, keys
        self.is_stream = isinstance(self.loader.dataset, IterableDataset)
        self.has_init = own_init(self.loader.worker_init_fn) is not None
        # The workers that read alone. torch skips the user's worker_init_fn without any, so then there is one.
        self.alone = int(self.has_init)
        self.is_profiled = False  # the passes also say where the time goes

    @property
    def loader(self) -> Any:
        return self._get_loader()

    @contextlib.contextmanager
    def waiting_worker(self, job: Job) -> Iterator[Callable[[], Any]]:
        """A worker that has its copy of the dataset. Gives a function that has it do the job."""
        with started(self.loader, self.workspace, 1, job, 0) as results:
            yield lambda: results()[0]

    def in_workers(self, workers: int, job: Job, seed: int = 0, repair: Reseeding | None = None) -> list[Any]:
        with started(self.loader, self.workspace, workers, job, seed, repair) as results:
            return results()

    def job(self, keys: list[Any] | None, seconds: float, **options: Any) -> ReadJob:
        return ReadJob(keys, seconds, self.loader.batch_sampler is not None, **options)

    def read_alone(self, job: ReadJob, seed: int) -> Read:
        try:
            read: Read = self.in_workers(self.alone, job, seed)[0]
        except JobFailed:
            if self.alone:
                raise
            read = self.in_workers(1, job, seed)[0]
            self.alone = 1  # the dataset works only inside a worker
        return read

    @functools.cached_property
    def passes(self) -> Passes:
        self._state = state.fingerprint(self.loader)
        if self.is_stream:
            first = self.read_alone(self.job(None, _STREAM_SECONDS), 1)
            seconds = 2 * _STREAM_SECONDS if first.complete else _GLIMPSE_SECONDS
            return Passes(None, first, self.read_alone(self.job(None, seconds, **self._second(None)), 2))
        keys = self.keys(_KEYS)
        first = self.read_alone(self.job(keys, MAP_SECONDS, most=len(keys), least=3), 1)
        keys, unread = keys[: len(first.samples)], keys[len(first.samples) :]
        job = self.job(keys, 0, most=len(keys), least=len(keys), backwards=True, **self._second(unread or keys))
        return Passes(keys, first, self.read_alone(job, 2))

    def _second(self, keys: list[Any] | None) -> dict[str, Any]:
        """What the second pass does beside reading. It is the same worker, as starting one can take seconds."""
        loader = self.loader
        size = None if loader.batch_sampler is None else settings_of(loader).batch_size or _UNKNOWN_BATCH
        return {"again": True, "batching": Batching(loader.collate_fn, size, keys) if self.is_profiled else None}

    def forget_if_outdated(self) -> bool:
        """Whether the script has changed the dataset since the passes. They are then read anew."""
        if is_outdated := self._state != state.fingerprint(self.loader):
            del self.passes
        return is_outdated

    def reading(self) -> Reading:
        keys, first, second = self.passes
        count, again = max(1, first.timed), max(1, second.timed)
        return Reading(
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
