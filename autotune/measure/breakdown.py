"""In a worker: load some batches under a sampling profiler, and sum its samples by spot."""

import collections
import contextlib
import dataclasses
import itertools
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from autotune.measure.batches import leaves
from autotune.measure.loads import Stopwatch
from autotune.measure.places import is_ours, place_of
from autotune.measure.spots import BUILT_IN, Frame, spot_of, transforms_in, waits
from autotune.records import DECODING, READING, Breakdown, Spot

_SECONDS = 0.25
_INTERVAL = 0.0005  # seconds between samples
_MOST_SPOTS = 24

Stacks = list[tuple[list[Frame], bool, float]]  # each with whether it is of collating, and its seconds


@dataclasses.dataclass(frozen=True)
class Batching:
    """How the loader makes a batch. Without a `size`, each item is one."""

    collate: Callable[[Any], Any]
    size: int | None
    keys: list[Any] | None  # ones that have not been read, or None for a stream


def _collated(collate: Callable[[Any], Any], samples: Any) -> Any:
    """Its frame marks the stacks of collating."""
    return collate(samples)


@contextlib.contextmanager
def sampled(stacks: Stacks) -> Iterator[None]:
    """Add the block's call stacks, without autotune's frames and all above them."""
    import pyinstrument  # here, as training imports this module for its checks
    from pyinstrument.frame_info import parse_frame_info

    def parsed(text: str) -> Frame:
        identifier, attributes = parse_frame_info(text)
        function, file, first = identifier.split("\0")
        marked = {each[0]: each[1:] for each in attributes}
        return Frame(function, file, int(first), int(marked.get("l", first)), marked.get("c", "").rpartition(".")[2])

    (profiler := pyinstrument.Profiler(_INTERVAL, async_mode="disabled")).start()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # showing one would hide the native function that gave it
            yield
    finally:
        session = profiler.stop()
    for texts, seconds in session.frame_records:
        frames = list(map(parsed, texts))
        if ours := [at for at, frame in enumerate(frames) if is_ours(frame.file)]:
            below = frames[ours[-1] + 1 :]
            # What autotune itself calls is left out, unless that is the user's object.
            is_its_own = bool(below) and below[0].file == BUILT_IN and below[0].function != "next"
            if below and not is_its_own and below[0].package not in ("pyinstrument", "contextlib"):
                stacks.append((below, frames[ours[-1]].function == _collated.__name__, seconds))


def _batches(dataset: Any, batching: Batching, stream: Iterator[Any], size: int) -> Iterator[tuple[Any, int]]:
    keys, fetch_many = itertools.cycle(batching.keys or ()), getattr(dataset, "__getitems__", None)
    while True:
        if batching.keys is None:
            samples = list(itertools.islice(stream, size))
        elif fetch_many and batching.size:
            samples = fetch_many(list(itertools.islice(keys, size)))
        else:
            samples = [dataset[key] for key in itertools.islice(keys, size)]
        if batching.keys is None and not samples:
            return
        yield _collated(batching.collate, samples if batching.size else samples[0]), size


def break_down(dataset: Any, batching: Batching, stream: Iterator[Any], seconds_each: float) -> Breakdown:
    """Where a batch would take too long, it is a smaller one. `stream` is the dataset's, already under way."""
    size = min(batching.size or 1, max(2, int(_SECONDS / 2 / max(seconds_each, 1e-9))))
    stacks, watch, kept, count = Stacks(), Stopwatch(), list[Any](), 0
    with sampled(stacks):
        watch.start()
        own_cpu = time.thread_time()
        for batch, samples in _batches(dataset, batching, stream, size):
            kept, count = [*kept[:1], batch], count + samples
            if time.perf_counter() > watch.started + _SECONDS:
                break
        (cpu, blocked), own_cpu = watch.stop(), time.thread_time() - own_cpu
    spots = _spots(stacks, transforms_in(dataset), cpu / max(1, count), blocked / max(1, count))
    in_threads = max(0.0, 1 - own_cpu / cpu) if cpu else 0.0
    source = place_of(getattr(type(dataset), "__iter__" if batching.keys is None else "__getitem__", None))
    return Breakdown(spots, None, in_threads, _hidden_bytes(kept) / size, source)


def dearest(stacks: Stacks, dataset: Any, seconds: float) -> Spot | None:
    """The spot with most of the time, given all `seconds` of it."""
    spots = _spots(stacks, transforms_in(dataset), seconds, 0.0)
    return dataclasses.replace(spots[0], cpu=seconds) if spots else None


def _spots(stacks: Stacks, transforms: set[str], cpu: float, blocked: float) -> tuple[Spot, ...]:
    """The profiler has one clock. The time that was `blocked` goes to calls that can wait, as far as they took it."""
    seconds, waiting = collections.defaultdict[Spot, float](float), collections.defaultdict[Spot, float](float)
    named = [spot_of(stack, transforms, is_collate=is_collate) for stack, is_collate, _ in stacks]
    decoders = {(spot.place, spot.package) for spot in named if spot.stage == DECODING}
    for spot, (stack, _, spent) in zip(named, stacks, strict=True):
        # What else a decoder's package does in the same line, such as handing out the pixels, is decoding too.
        if spot.stage == READING and (spot.place, spot.package) in decoders and not waits(stack):
            spot = dataclasses.replace(spot, stage=DECODING)
        seconds[spot] += spent
        waiting[spot] += spent * waits(stack)
    scale = (cpu + blocked) / (sum(seconds.values()) or 1)
    in_calls = min(blocked, scale * sum(waiting.values()))
    of_calls = in_calls / (scale * sum(waiting.values()) or 1)
    of_rest = (blocked - in_calls) / (cpu + blocked - in_calls or 1)
    spots = []
    for spot in sorted(seconds, key=seconds.__getitem__, reverse=True):
        whole, waited = scale * seconds[spot], scale * waiting[spot] * of_calls
        waited += (whole - waited) * of_rest
        spots.append(dataclasses.replace(spot, cpu=whole - waited, blocked=waited))
    return _shortened(spots)


def _shortened(spots: list[Spot]) -> tuple[Spot, ...]:
    """Beyond the dearest, only each stage's sum is kept."""
    rest: dict[tuple[str, str], Spot] = {}
    for spot in spots[_MOST_SPOTS:]:
        known = rest.get(key := (spot.stage, spot.name), Spot(*key))
        rest[key] = dataclasses.replace(known, cpu=known.cpu + spot.cpu, blocked=known.blocked + spot.blocked)
    return (*spots[:_MOST_SPOTS], *rest.values())


def _hidden_bytes(batches: list[Any]) -> int:
    """The memory behind the last batch's tensors that they do not show. What the first one has too is shared once."""

    def tensors(batch: Any) -> list[torch.Tensor]:
        dense = (each for each in leaves(batch) if isinstance(each, torch.Tensor) and each.layout == torch.strided)
        return [each for each in dense if not each.is_nested]

    if len(batches) < 2:
        return 0
    lasting = {each.untyped_storage().data_ptr() for each in tensors(batches[0])}
    fresh = [each for each in tensors(batches[1]) if each.untyped_storage().data_ptr() not in lasting]
    behind = {
        each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in fresh if not each.is_shared()
    }
    return max(0, sum(behind.values()) - sum(each.nbytes for each in fresh))
