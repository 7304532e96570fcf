"""Check that workers give a map dataset's samples as they are without workers."""

import dataclasses
from typing import Any

from autotune.engines.kinds import engine_for
from autotune.measure.check.digests import Digest, named
from autotune.measure.check.reading import Read
from autotune.measure.check.reference import MAP_SECONDS, Reference
from autotune.records import DataCheck


def _by_position(read: Read) -> dict[int, Digest]:
    return dict(zip(read.positions, read.samples, strict=True))


def _differing(reads: list[Read], truth: dict[int, Digest]) -> set[str]:
    pairs = [(truth[at], got) for read in reads for at, got in zip(read.positions, read.samples, strict=True)]
    return {path for want, got in pairs for path in want | got if want.get(path) != got.get(path)}


def check_map(reference: Reference, keys: list[Any], workers: int) -> DataCheck:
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
    notes = [f"parts that stay random when seeded ({named(random_parts)})"] * bool(random_parts)
    if not engine_for(reference.loader).has_processes:
        notes.append("thread safety, as the workers were checked as processes")
    return DataCheck(unchecked=tuple(notes), checked=(f"{len(keys)} samples in workers",))
