"""Check that workers give a map dataset's samples as they are without workers."""

import dataclasses
from typing import Any

from autotune.loading.fingerprints import epoch_owners, object_snapshot
from autotune.loading.hooks import engine_for
from autotune.measure.heartbeat import Heartbeat
from autotune.measure.records import DataCheck
from autotune.safety.checks.reading import MAP_SECONDS, DatasetReader, ReadJob, ReadResult
from autotune.safety.comparison import Digest, describe_paths


def _by_position(read: ReadResult) -> dict[int, Digest]:
    return dict(zip(read.positions, read.samples, strict=True))


def _differing(reads: list[ReadResult], truth: dict[int, Digest]) -> set[str]:
    pairs = [(truth[at], got) for read in reads for at, got in zip(read.positions, read.samples, strict=True)]
    return {path for want, got in pairs for path in want | got if want.get(path) != got.get(path)}


def check_map(reference: DatasetReader, keys: list[Any], workers: int) -> DataCheck:
    expected = _by_position(reference.passes.first)
    random_parts = _differing([reference.passes.second], expected)
    side_by_side = reference.in_workers(workers, reference.job(keys, MAP_SECONDS, race=True), 3)
    if wrong := _differing(side_by_side, expected) - random_parts:
        # Rare randomness, or a generator seeded for each worker, also shows in a worker on its own.
        job = reference.job(keys, 2 * MAP_SECONDS, least=len(keys))
        lone = [*reference.in_workers(1, job, 4), *reference.in_workers(1, dataclasses.replace(job, backwards=True), 5)]
        random_parts |= _differing(lone, _by_position(lone[0]))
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
    notes = [f"parts that stay random when seeded ({describe_paths(random_parts)})"] * bool(random_parts)
    if not engine_for(reference.loader).has_processes:
        notes.append("thread safety, as the workers were checked as processes")
    return DataCheck(unchecked=tuple(notes), checked=(f"{len(keys)} samples in workers",))


_SAMPLES = 4


@dataclasses.dataclass(frozen=True)
class _StateAndSamples:
    read: ReadJob

    def __call__(self, dataset: Any, workspace: Heartbeat) -> tuple[object, list[Digest]]:
        return object_snapshot(epoch_owners(dataset)), self.read(dataset, workspace).samples


def check_epochs(reference: DatasetReader) -> DataCheck:
    """Call `set_epoch` while a worker already has its copy of the dataset, as a persistent one does."""
    if not (owners := epoch_owners(reference.loader.dataset)):
        return DataCheck()
    keys = reference.passes.keys
    job = _StateAndSamples(reference.job(keys and keys[:_SAMPLES], 0, most=_SAMPLES, least=_SAMPLES, same_seed=True))
    epochs = [epoch if isinstance(epoch := getattr(owner, "epoch", 0), int) else 0 for owner in owners]
    _, before = reference.in_workers(1, job)[0]
    try:
        with reference.waiting_worker(job) as persistent:
            for owner, epoch in zip(owners, epochs, strict=True):
                owner.set_epoch(epoch + 1)
            kept_state, kept = persistent()
        fresh_state, fresh = reference.in_workers(1, job)[0]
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
