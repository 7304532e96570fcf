"""Check that workers together give a stream's samples exactly as one process does."""

import collections
import dataclasses
from collections.abc import Callable, Iterable

from autotune.config.settings import Settings
from autotune.loading.batches import EXACT, length_of
from autotune.loading.engines import engine_for
from autotune.measure.records import Constraint, DataCheck
from autotune.safety.checks.randomness import ACROSS_WORKERS, RandomnessCheck
from autotune.safety.checks.reading import DatasetReader, ReadJob, ReadResult, ReferenceReads
from autotune.safety.comparison import Digest, describe_paths
from autotune.safety.policy import OTHER_COUNTS, UNPROVEN_COUNTS
from autotune.safety.seeding import Reseeding

_FEW = 4  # samples of each worker, from which an overlap can be told
_AGREEMENTS = 3  # workers that draw their shards at random can agree by chance, so a repeat must show again
_SHARD = "Split the stream between workers with torch.utils.data.get_worker_info()."
_RACE = "Open files and connections inside __iter__, so that workers share none."
_TOO_LONG = Constraint(
    UNPROVEN_COUNTS,
    "The stream is too long to read whole, and its epoch may depend on the worker count, as with WebDataset's "
    "with_epoch(). If it does not, put 'trust_stream: true' under 'search:'.",
)


def _identities(samples: Iterable[Digest], paths: set[str]) -> list[tuple[bytes | None, ...]]:
    """Reduce each sample to the hashes of the parts at `paths`."""
    order = sorted(paths)
    return [tuple(sample.get(path) for path in order) for sample in samples]


def _count_samples(samples: Iterable[Digest], paths: set[str]) -> collections.Counter[tuple[bytes | None, ...]]:
    """Count how often each sample occurs, telling samples apart by the parts at `paths`."""
    return collections.Counter(_identities(samples, paths))


def _paths(read: ReadResult) -> set[str]:
    return {path for sample in read.samples for path in sample}


def fixed_parts(first: ReadResult, second: ReadResult) -> set[str]:
    """Return the parts of a sample that two differently seeded reads agree on."""
    fixed = set()
    for path in _paths(first):
        if first.complete and second.complete and len(first.samples) == len(second.samples):
            same = _count_samples(first.samples, {path}) == _count_samples(second.samples, {path})
        else:
            shorter = min(len(first.samples), len(second.samples))
            one, other = (_identities(read.samples[:shorter], {path}) for read in (first, second))
            # A shuffle buffer changes the order, but gives many of the same samples, each once.
            shuffled = shorter >= 30 and len(set(one)) == shorter and len(set(one) & set(other)) > shorter / 4
            same = one == other or shuffled
        if same:
            fixed.add(path)
    return fixed


def _compare_reads(
    first: ReadResult,
    second: ReadResult,
    workers: list[ReadResult],
    *,
    finite: bool,
    dropped_below: int | None,
    draw_alike: bool,
    again: Callable[[bool], list[ReadResult]],
) -> DataCheck:
    """Compare what the `workers` read with the two reference reads.

    `again(same_seed)` reads in the workers once more. `dropped_below` is the batch size under drop_last. If the workers
    `draw_alike`, their iterators have made equal generators, which is harmless for shuffling.
    """
    fixed, notes, constraints = fixed_parts(first, second), list[str](), list[Constraint]()
    if random_parts := _paths(first) - fixed:
        notes.append(f"the stream's random parts ({describe_paths(random_parts)})")
    delivered = [sample for read in workers for sample in read.samples]
    if first.complete and (all(read.complete for read in workers) or len(delivered) > 1.5 * len(first.samples)):
        problem, fails_from = _compare_whole(first, second, workers, fixed, notes, constraints, draw_alike, again)
        problem = problem or _dropped_batches(first, workers, None if constraints else dropped_below, notes)
        checked = f"all {len(first.samples):,} samples of the stream"
    else:
        problem, fails_from = _compare_start(first, workers, fixed, finite, again), 2
        checked = f"the stream's first {len(first.samples):,} samples, for repeats"
        notes.append("the length of an epoch, as the stream is too long to read whole")
        constraints.append(_TOO_LONG)
    idle = sum(read.complete and not read.samples for read in workers)
    shards = max(1, len(workers) - idle) if idle else None
    if problem:
        return DataCheck(problem, fails_from, shards)
    return DataCheck(None, None, shards, tuple(notes), (checked,), tuple(constraints))


def _read_the_same(workers: list[ReadResult], fixed: set[str], again: Callable[[bool], list[ReadResult]]) -> bool:
    """Whether the workers read the same samples, instead of a share each."""
    if len(workers) < 2:
        return False
    counts = _count_samples(workers[0].samples, fixed)
    if len(counts) <= len(workers[0].samples) / 2:  # nothing identifies a sample
        return len(counts) > 1 and _agree_when_seeded(again)  # if all of it is random, each may be a fresh one
    return counts == _count_samples(workers[1].samples, fixed) and counts == _count_samples(
        again(False)[1].samples, fixed
    )


def _agree_when_seeded(again: Callable[[bool], list[ReadResult]]) -> bool:
    """Whether workers that are seeded alike keep reading the same, as those that do not split the stream do."""
    reads = list[ReadResult]()
    for _ in range(_AGREEMENTS):
        reads += again(True)
        shortest = min(len(read.samples) for read in reads)
        if not shortest or any(read.samples[:shortest] != reads[0].samples[:shortest] for read in reads):
            return False
    return True


def _compare_whole(
    first: ReadResult,
    second: ReadResult,
    workers: list[ReadResult],
    fixed: set[str],
    notes: list[str],
    constraints: list[Constraint],
    draw_alike: bool,
    again: Callable[[bool], list[ReadResult]],
) -> tuple[str | None, int | None]:
    """Compare whole epochs. Returns the problem, and the worker count from which it occurs if that is known.

    It adds to `notes` and `constraints`.
    """
    delivered = [sample for read in workers for sample in read.samples]
    count, wanted, worker_count = len(delivered), len(first.samples), len(workers)
    slack = 0.25 * wanted + 3 * abs(wanted - len(second.samples)) if len(second.samples) != wanted else 0
    if count > wanted + slack:
        at_least = "" if all(read.complete for read in workers) else "at least "
        fact = f"With {worker_count} workers an epoch has {at_least}{count} samples, not {wanted}"
        if _read_the_same(workers, fixed, again):
            return f"{fact}: the stream repeats in every worker. {_SHARD}", 2
        constraints.append(
            Constraint(OTHER_COUNTS, f"{fact}: each worker counts its own, so the script sets the length with them.")
        )
        return None, None
    if abs(count - wanted) > slack:
        return (
            f"With {worker_count} workers an epoch has {count} samples, not {wanted}: its length depends on the worker "
            f"count. Give every sample to exactly one worker, the remainder included. {_RACE}"
        ), None
    expected, found = _count_samples(first.samples, fixed), _count_samples(delivered, fixed)
    if slack or expected == found:
        return None, None
    differing = {
        path for path in fixed if _count_samples(first.samples, {path}) != _count_samples(delivered, {path})
    } or fixed
    if len(found) < 0.98 * len(expected) and len(expected) > 0.9 * wanted:
        return (
            f"With {worker_count} workers some samples come twice and others never. Give each worker its own part, "
            f"of an order that they all share. {_RACE}",
            min(2, worker_count),
        )
    repeat = [sample for read in again(False) for sample in read.samples]
    if _count_samples(repeat, fixed) != found or any(path.endswith(EXACT) for path in differing):
        return f"With {worker_count} workers, {describe_paths(differing)} comes out different. {_RACE}", min(
            2, worker_count
        )
    notes.append(f"{describe_paths(differing)}, which follows each worker's own random generator")
    if draw_alike:
        constraints.append(ACROSS_WORKERS)
    return None, None


def _dropped_batches(
    first: ReadResult, workers: list[ReadResult], batch_size: int | None, notes: list[str]
) -> str | None:
    """Say so if drop_last loses many more samples with these workers than without."""
    if not batch_size:
        return None
    lost = sum(len(read.samples) % batch_size for read in workers) - len(first.samples) % batch_size
    if lost <= 0:
        return None
    fact = f"each of {len(workers)} workers drops its own last batch: {lost} more samples an epoch"
    if lost > 0.01 * len(first.samples):
        fix = "Set drop_last to false, or make the shards whole batches."
        return f"With drop_last, {fact}, of {len(first.samples)}. {fix}"
    notes.append(f"what drop_last leaves out ({fact})")
    return None


def _compare_start(
    first: ReadResult,
    workers: list[ReadResult],
    fixed: set[str],
    finite: bool,
    again: Callable[[bool], list[ReadResult]],
) -> str | None:
    """Say so if the start of a stream that is too long to read whole comes from more than one worker."""
    if len(workers) < 2:
        return None
    repeats = f"With {len(workers)} workers the same samples come from more than one worker. {_SHARD}"
    distinct, count = len(set(_identities(first.samples, fixed))), len(first.samples)
    if fixed and count >= 2 * _FEW and distinct > 0.9 * count:
        chance = 1 - distinct / count  # data has real duplicates too

        def overlap(reads: list[ReadResult]) -> bool:
            # Only as far as the reference has shown no repeats. An endless stream comes round again.
            seen = [set(_identities(read.samples[: max(_FEW, count // len(reads))], fixed)) for read in reads]
            shared = sum(map(len, seen)) - len(set().union(*seen))
            return shared > max(1, (0.05 + 2 * chance * len(reads)) * sum(map(len, seen)))

        return repeats if overlap(workers) and overlap(again(False)) else None
    if not finite and distinct < 2:
        return None  # it may be drawing at random, without end
    return repeats if _agree_when_seeded(again) else None


_MAX_SAMPLES = 200_000


class StreamCheck:
    """Checks a stream under some settings. It is read whole if one process needs under `longest` seconds for that."""

    def __init__(self, reader: DatasetReader, randomness: RandomnessCheck, longest: float) -> None:
        self._reader, self._randomness, self._longest = reader, randomness, longest
        self._is_too_long = False

    def __call__(self, settings: Settings, reseed: Reseeding | None = None) -> DataCheck:
        reader, workers = self._reader, settings.num_workers
        job, was_whole = self._job(workers), reader.reference.first.complete

        def read(same_seed: bool = False) -> list[ReadResult]:
            seconds = 1.0 if same_seed and not reader.reference.first.complete else job.seconds
            again = dataclasses.replace(job, same_seed=same_seed, seconds=seconds)
            return reader.in_workers(workers, again, 3, reseed)

        reads = read()
        if not was_whole and all(each.complete for each in reads):
            self._read_whole()  # the workers reached the end, so one process can too
        (_, first, second), loader = reader.reference, reader.loader
        self._is_too_long |= not first.complete and workers > 1
        return _compare_reads(
            first,
            second,
            reads,
            finite=first.complete or length_of(loader.dataset) is not None,
            dropped_below=settings.batch_size if loader.drop_last else None,
            draw_alike=engine_for(loader).has_processes and self._randomness.unrepaired.iterators_alike,
            again=read,
        )

    def _job(self, workers: int) -> ReadJob:
        """Plan how long this many workers read the stream: to its end if that is in reach, or else a second."""
        reader, first = self._reader, self._reader.reference.first
        if first.complete:
            return reader.job(None, 2 * first.seconds + 1, max_samples=2 * len(first.samples) + 2, race=True)
        projected = (length_of(reader.loader.dataset) or 0) * first.seconds / max(1, len(first.samples))
        may_end = not self._is_too_long and projected < self._longest and workers > 1
        seconds = max(1.0, self._longest / workers) if may_end else 1.0
        return reader.job(None, seconds, max_samples=_MAX_SAMPLES // workers, race=True)

    def _read_whole(self) -> None:
        """Replace the reference with reads of the whole stream."""
        reader, start = self._reader, self._reader.reference.second
        job = reader.job(None, 1.5 * self._longest, max_samples=_MAX_SAMPLES + 1)
        first = reader.read_alone(job, 1)
        second = reader.read_alone(job, 2) if _is_random(first, start) else first
        reader.reference = ReferenceReads(None, first, dataclasses.replace(second, memoized=start.memoized))


def _is_random(whole: ReadResult, start: ReadResult) -> bool:
    """Whether the start of another read has samples that a whole one had not."""
    known = {tuple(sample.items()) for sample in whole.samples}
    return any(tuple(sample.items()) not in known for sample in start.samples)
