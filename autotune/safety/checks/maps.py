"""Check that workers give a map dataset's samples unchanged, and that `set_epoch` reaches persistent workers."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from autotune.loading.engines import engine_for
from autotune.loading.fingerprints import epoch_owners, object_snapshot
from autotune.measure.heartbeat import Heartbeat
from autotune.measure.records import DataCheck
from autotune.safety.checks.reading import MAP_SECONDS, DatasetReader, ReadJob, ReadResult
from autotune.safety.comparison import Digest, describe_paths, differing_parts


def _by_position(read: ReadResult) -> Iterator[tuple[int, Digest]]:
    return zip(read.positions, read.samples, strict=True)


def _differing(reads: list[ReadResult], truth: dict[int, Digest]) -> set[str]:
    """Return the parts in which any sample of the reads differs from the true one at its position."""
    return differing_parts((truth[at], got) for read in reads for at, got in _by_position(read))


def check_map(reader: DatasetReader, indices: list[Any], workers: int) -> DataCheck:
    """Read the samples in several workers at once, and compare them with the reference."""
    expected = dict(_by_position(reader.reference.first))
    random_parts = _differing([reader.reference.second], expected)
    side_by_side = reader.in_workers(workers, reader.job(indices, MAP_SECONDS, race=True), 3)
    if wrong := _differing(side_by_side, expected) - random_parts:
        # Rare randomness, or a generator seeded for each worker, also shows in a worker on its own.
        job = reader.job(indices, 2 * MAP_SECONDS, min_samples=len(indices))
        lone = [*reader.in_workers(1, job, 4), *reader.in_workers(1, dataclasses.replace(job, backwards=True), 5)]
        random_parts |= _differing(lone, dict(_by_position(lone[0])))
        if always := _differing(lone, expected) - random_parts:
            return DataCheck(
                f"In a worker, {describe_paths(always)} differs from the same sample loaded without workers. "
                "Make __getitem__ depend on the index alone.",
                1,
            )
        if wrong := wrong - random_parts:
            return DataCheck(
                f"With {workers} workers side by side, {describe_paths(wrong)} comes out wrong. They share a file "
                "offset, a connection or a buffer: open it in each worker, on first use.",
                2,
            )
    notes = [f"parts that stay random when seeded ({describe_paths(random_parts)})"] if random_parts else []
    if not engine_for(reader.loader).has_processes:
        notes.append("thread safety, as the workers were checked as processes")
    return DataCheck(unchecked=tuple(notes), checked=(f"{len(indices)} samples in workers",))


_SAMPLES = 4


@dataclasses.dataclass(frozen=True)
class _StateAndSamples:
    """A job that returns the state of the objects with `set_epoch`, and a few samples."""

    read: ReadJob

    def __call__(self, dataset: Any, heartbeat: Heartbeat) -> tuple[object, list[Digest]]:
        return object_snapshot(epoch_owners(dataset)), self.read(dataset, heartbeat).samples


def check_epochs(reader: DatasetReader) -> DataCheck:
    """Check `set_epoch` by calling it while a worker already has its copy of the dataset, as a persistent one does."""
    if not (owners := epoch_owners(reader.loader.dataset)):
        return DataCheck()
    indices = reader.reference.indices
    job = _StateAndSamples(
        reader.job(indices and indices[:_SAMPLES], 0, max_samples=_SAMPLES, min_samples=_SAMPLES, same_seed=True)
    )
    epochs = [epoch if isinstance(epoch := getattr(owner, "epoch", 0), int) else 0 for owner in owners]
    _, before = reader.in_workers(1, job)[0]
    try:
        with reader.waiting_worker(job) as persistent:
            for owner, epoch in zip(owners, epochs, strict=True):
                owner.set_epoch(epoch + 1)
            kept_state, kept = persistent()
        fresh_state, fresh = reader.in_workers(1, job)[0]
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
