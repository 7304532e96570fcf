"""Read the dataset with and without workers, and say whether the samples stay the same."""

import dataclasses
import functools
from typing import Any

from autotune.engines.threaded import has_thread_workers
from autotune.measure import state
from autotune.measure.batches import length_of
from autotune.measure.check import streams
from autotune.measure.check.digests import Digest, named
from autotune.measure.check.reading import Read, ReadJob
from autotune.measure.check.sandbox import Job, JobFailed, started
from autotune.measure.feed import Feed
from autotune.measure.workspace import Workspace
from autotune.records import DataCheck, Reading
from autotune.settings import Settings
from autotune.threads import own_init

_KEYS = 128
_SIDE_BY_SIDE = 2  # workers over a map dataset; more would show nothing new
_MAP_SECONDS = 0.2
_STREAM_SECONDS = 2.5
_LONGEST_STREAM = 8.0


class Checker:
    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        # torch skips the user's worker_init_fn without workers, so then one worker is the reference.
        self._alone = 0 if own_init(self._loader.worker_init_fn) is None else 1

    @property
    def _loader(self) -> Any:
        return self._feed.loader

    def _in_workers(self, workers: int, job: Job, seed: int = 0) -> list[Any]:
        with started(self._loader, self._feed.workspace, workers, job, seed) as results:
            return results()

    def _job(self, keys: list[Any] | None, seconds: float, **options: Any) -> ReadJob:
        return ReadJob(keys, seconds, self._loader.batch_sampler is not None, **options)

    def _read_alone(self, job: ReadJob, seed: int) -> Read:
        try:
            read: Read = self._in_workers(self._alone, job, seed)[0]
        except JobFailed:
            if self._alone:
                raise
            read = self._in_workers(1, job, seed)[0]
            self._alone = 1  # the dataset works only inside a worker
        return read

    @functools.cached_property
    def _reference(self) -> tuple[list[Any] | None, Read, Read]:
        """Two passes in separate processes. What differs between them is random."""
        if self._feed.stream:
            first = self._read_alone(self._job(None, _STREAM_SECONDS), 1)
            seconds = 2 * _STREAM_SECONDS if first.complete else 0.7
            return None, first, self._read_alone(self._job(None, seconds, profile=True), 2)
        keys = self._feed.unread_keys(_KEYS)
        first = self._read_alone(self._job(keys, _MAP_SECONDS, most=len(keys), least=3), 1)
        keys = keys[: len(first.samples)]
        # Backwards, so that a generator of the dataset's own shows as random.
        job = self._job(keys, 0, most=len(keys), least=len(keys), backwards=True, profile=True)
        return keys, first, self._read_alone(job, 2)

    def inspect(self) -> Reading:
        keys, first, second = self._reference
        count, again = max(1, first.timed), max(1, second.timed)
        return Reading(
            first.cpu / count,
            first.blocked / count,
            second.cpu / again,
            second.blocked / again,
            first.read_bytes / count,
            first.sample_bytes,
            second.functions,
            len(first.samples) if keys is None and first.complete else None,
        )

    def check(self, settings: Settings) -> DataCheck:
        keys, _, _ = self._reference
        workers = settings.num_workers if keys is None else min(settings.num_workers, _SIDE_BY_SIDE)
        try:
            return self._check_stream(settings) if keys is None else self._check_map(keys, workers)
        except JobFailed as error:
            self._in_workers(1, self._job(keys, _MAP_SECONDS))  # raises if one worker fails too
            return DataCheck(
                f"With {workers} workers the dataset raises {str(error).splitlines()[-1][:200]}; with one it "
                "does not. Open files and connections in each worker, and let a worker go without a shard.",
                None if keys is None else workers,
            )

    def _check_map(self, keys: list[Any], workers: int) -> DataCheck:
        _, first, second = self._reference
        expected = dict(zip(first.positions, first.samples, strict=True))

        def differing(reads: list[Read], truth: dict[int, Digest]) -> set[str]:
            pairs = [(truth[at], got) for read in reads for at, got in zip(read.positions, read.samples, strict=True)]
            return {path for want, got in pairs for path in want | got if want.get(path) != got.get(path)}

        random_parts = differing([second], expected)
        job = self._job(keys, _MAP_SECONDS, race=True)
        wrong = differing(self._in_workers(workers, job, 3), expected) - random_parts
        if wrong:
            # Rare randomness, or a generator seeded for each worker, also shows in a worker on its own.
            job = self._job(keys, 2 * _MAP_SECONDS, least=len(keys))
            lone = [self._in_workers(1, dataclasses.replace(job, backwards=bool(seed % 2)), seed)[0] for seed in (4, 5)]
            random_parts |= differing(lone, dict(zip(lone[0].positions, lone[0].samples, strict=True)))
            if always := differing(lone, expected) - random_parts:
                return DataCheck(
                    f"In a worker, {named(always)} differs from the same sample loaded without workers. "
                    "Make __getitem__ depend on the index alone.",
                    1,
                )
            if wrong := wrong - random_parts:
                return DataCheck(
                    f"With {workers} workers side by side, {named(wrong)} comes out wrong. They share a file "
                    "offset, a connection or a buffer: open it in each worker, on first use.",
                    2,
                )
        notes = [f"Parts that stay random when seeded were not compared: {named(random_parts)}."] * bool(random_parts)
        if has_thread_workers(self._loader):
            notes.append("The workers are threads, and were checked as processes: thread safety was not checked.")
        return DataCheck(unchecked=tuple(notes))

    def _check_stream(self, settings: Settings) -> DataCheck:
        _, first, second = self._reference
        seconds = 2 * first.seconds + 1 if first.complete else 1.0
        job = self._job(None, seconds, most=2 * len(first.samples) + 2 if first.complete else 20_000, race=True)

        def read(same_seed: bool = False) -> list[Read]:
            return self._in_workers(settings.num_workers, dataclasses.replace(job, same_seed=same_seed), 3)

        reads = read()
        total = sum(each.seconds for each in reads)
        if not first.complete and all(each.complete for each in reads) and total < _LONGEST_STREAM:
            # The workers reached the end, so one process can too.
            longer = self._job(None, _LONGEST_STREAM, most=10**6)
            first, second = self._read_alone(longer, 1), self._read_alone(longer, 2)
            self._reference = None, first, second
        return streams.compare(
            first,
            second,
            reads,
            finite=first.complete or length_of(self._loader.dataset) is not None,
            dropped_below=settings.batch_size if self._loader.drop_last else None,
            again=read,
        )

    def check_epochs(self) -> DataCheck:
        """Call `set_epoch` while a worker already has its copy of the dataset, as a persistent one does."""
        if not (owners := state.epoch_owners(self._loader.dataset)):
            return DataCheck()
        keys, _, _ = self._reference
        job = _StateAndSamples(self._job(keys and keys[:4], 0, most=4, least=4, same_seed=True))
        epochs = [epoch if isinstance(epoch := getattr(owner, "epoch", 0), int) else 0 for owner in owners]
        _, before = self._in_workers(1, job)[0]
        try:
            with started(self._loader, self._feed.workspace, 1, job, 0) as persistent:
                for owner, epoch in zip(owners, epochs, strict=True):
                    owner.set_epoch(epoch + 1)
                kept_state, kept = persistent()[0]
            fresh_state, fresh = self._in_workers(1, job)[0]
        finally:
            for owner, epoch in zip(owners, epochs, strict=True):
                owner.set_epoch(epoch)
        reaches = kept == fresh if before != fresh and kept in (before, fresh) else kept_state == fresh_state
        if reaches:
            return DataCheck()
        return DataCheck(
            f"{type(owners[0]).__name__}.set_epoch() does not reach persistent workers, so every epoch would "
            "be the first. Keep the epoch in shared memory, as in torch.tensor(0).share_memory_()."
        )


@dataclasses.dataclass(frozen=True)
class _StateAndSamples:
    read: ReadJob

    def __call__(self, dataset: Any, workspace: Workspace) -> tuple[object, list[Digest]]:
        return state.snapshot(state.epoch_owners(dataset)), self.read(dataset, workspace).samples
