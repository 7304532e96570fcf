"""Compare what workers read from a stream with what one process reads. No loading happens here."""

import collections
from collections.abc import Callable, Iterable

from autotune.measure.check.digests import EXACT, Digest, named
from autotune.measure.check.reading import Read
from autotune.records import DataCheck

_SHARD = "Split the stream between workers with torch.utils.data.get_worker_info()."
_RACE = "Open files and connections inside __iter__, so that workers share none."


def _identities(samples: Iterable[Digest], paths: set[str]) -> list[tuple[bytes | None, ...]]:
    order = sorted(paths)
    return [tuple(sample.get(path) for path in order) for sample in samples]


def _tally(samples: Iterable[Digest], paths: set[str]) -> collections.Counter[tuple[bytes | None, ...]]:
    return collections.Counter(_identities(samples, paths))


def _paths(read: Read) -> set[str]:
    return {path for sample in read.samples for path in sample}


def fixed_parts(first: Read, second: Read) -> set[str]:
    """The parts of a sample that two differently seeded passes agree on."""
    fixed = set()
    for path in _paths(first):
        if first.complete and second.complete and len(first.samples) == len(second.samples):
            same = _tally(first.samples, {path}) == _tally(second.samples, {path})
        else:
            shorter = min(len(first.samples), len(second.samples))
            one, other = (_identities(read.samples[:shorter], {path}) for read in (first, second))
            # A shuffle buffer changes the order, but gives many of the same samples, each once.
            shuffled = shorter >= 30 and len(set(one)) == shorter and len(set(one) & set(other)) > shorter / 4
            same = one == other or shuffled
        if same:
            fixed.add(path)
    return fixed


def compare(
    first: Read,
    second: Read,
    workers: list[Read],
    *,
    finite: bool,
    dropped_below: int | None,
    again: Callable[[bool], list[Read]],
) -> DataCheck:
    """`again(same_seed)` reads in the workers once more. `dropped_below` is the batch size under drop_last."""
    fixed = fixed_parts(first, second)
    notes = []
    if random_parts := _paths(first) - fixed:
        notes.append(f"Random parts of the stream's samples were not compared: {named(random_parts)}.")
    delivered = [sample for read in workers for sample in read.samples]
    if first.complete and (all(read.complete for read in workers) or len(delivered) > 1.5 * len(first.samples)):
        problem, fails_from = _whole(first, second, workers, fixed, notes, again)
        problem = problem or _dropped(first, workers, dropped_below, notes)
    else:
        problem, fails_from = _partial(first, workers, fixed, finite, again), 2
        notes.append(
            f"The stream is too long to read whole: only its first {len(first.samples)} samples were checked, "
            "for repeats. The epoch's length was not."
        )
    idle = sum(read.complete and not read.samples for read in workers)
    shards = max(1, len(workers) - idle) if idle else None
    return DataCheck(problem, fails_from if problem else None, shards, () if problem else tuple(notes))


def _whole(
    first: Read,
    second: Read,
    workers: list[Read],
    fixed: set[str],
    notes: list[str],
    again: Callable[[bool], list[Read]],
) -> tuple[str | None, int | None]:
    delivered = [sample for read in workers for sample in read.samples]
    count, wanted, crowd = len(delivered), len(first.samples), len(workers)
    slack = 0.25 * wanted + 3 * abs(wanted - len(second.samples)) if len(second.samples) != wanted else 0
    if count > max(1.5 * wanted, wanted + slack):
        at_least = "" if all(read.complete for read in workers) else "at least "
        return (
            f"With {crowd} workers an epoch has {at_least}{count} samples, not {wanted}: the stream repeats in "
            f"every worker. {_SHARD}",
            min(2, crowd),
        )
    if abs(count - wanted) > slack:
        return (
            f"With {crowd} workers an epoch has {count} samples, not {wanted}: its length depends on the worker "
            f"count. Give every sample to exactly one worker, the remainder included. {_RACE}"
        ), None
    expected, found = _tally(first.samples, fixed), _tally(delivered, fixed)
    if slack or expected == found:
        return None, None
    differing = {path for path in fixed if _tally(first.samples, {path}) != _tally(delivered, {path})} or fixed
    if len(found) < 0.98 * len(expected) and len(expected) > 0.9 * wanted:
        return (
            f"With {crowd} workers some samples come twice and others never. Give each worker its own part, of an "
            f"order that they all share. {_RACE}",
            min(2, crowd),
        )
    repeat = [sample for read in again(False) for sample in read.samples]
    if _tally(repeat, fixed) != found or any(path.endswith(EXACT) for path in differing):
        return f"With {crowd} workers, {named(differing)} comes out different. {_RACE}", min(2, crowd)
    notes.append(f"{named(differing)} follows each worker's own random generator, and was not compared.")
    return None, None


def _dropped(first: Read, workers: list[Read], batch_size: int | None, notes: list[str]) -> str | None:
    if not batch_size:
        return None
    lost = sum(len(read.samples) % batch_size for read in workers) - len(first.samples) % batch_size
    if lost <= 0:
        return None
    fact = f"With drop_last, each of {len(workers)} workers drops its own last batch: {lost} more samples an epoch"
    if lost > 0.01 * len(first.samples):
        return f"{fact}, of {len(first.samples)}. Set drop_last to false, or make the shards whole batches."
    notes.append(f"{fact}.")
    return None


def _partial(
    first: Read, workers: list[Read], fixed: set[str], finite: bool, again: Callable[[bool], list[Read]]
) -> str | None:
    if len(workers) < 2:
        return None
    repeats = f"With {len(workers)} workers the same samples come from more than one worker. {_SHARD}"
    reference = _identities(first.samples, fixed)
    if fixed and len(reference) >= 8 and len(set(reference)) > 0.9 * len(reference):
        seen = [set(_identities(read.samples, fixed)) for read in workers]
        shared = sum(map(len, seen)) - len(set().union(*seen))
        chance = 1 - len(set(reference)) / len(reference)  # data has real duplicates too
        return repeats if shared > max(1, (0.05 + 2 * chance * len(workers)) * sum(map(len, seen))) else None
    # Nothing identifies a sample. But seeded alike, workers that do not split the stream read the same.
    if not finite and len(set(reference)) < 2:
        return None  # it may be drawing at random, without end
    reads = again(True)
    shortest = min(len(read.samples) for read in reads)
    return repeats if shortest and all(r.samples[:shortest] == reads[0].samples[:shortest] for r in reads) else None
