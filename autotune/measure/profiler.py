"""Profile loading in a worker, and name each sampled stack by its stage, the user's line and the package it calls."""

import collections
import contextlib
import dataclasses
import functools
import inspect
import itertools
import linecache
import os
import re
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from autotune.config.files import AUTOTUNE_FOLDER
from autotune.loading.batches import is_dense_tensor, leaves
from autotune.loading.objects import (
    definition_line,
    is_autotune_file,
    package_of,
    package_of_builtin,
    source_line,
    walk_objects,
)
from autotune.measure.records import CACHE, COLLATE, DECODING, READING, TRANSFORM, Hotspot, LoadingProfile
from autotune.measure.worker_timer import Stopwatch

BUILT_IN = "<built-in>"
# A function's name alone would take text and JSON for images, as they are decoded too.
_IMAGES = ("PIL", "cv2", "imageio", "simplejpeg", "skimage", "tifffile", "torchvision", "turbojpeg")
_MEDIA = (*_IMAGES, "av", "decord", "librosa", "nibabel", "pydicom", "soundfile", "torchaudio", "torchcodec")
_DECODES = re.compile(r"(^|[._])(im)?(decode|read|load|open|seek|grab|get_frames?|get_batch)($|_)")
_WAITING = frozenset({"io", "posix", "nt", "time", "socket", "ssl", "select", "thread", "mmap"})
_CYTHON = ("av",)  # the profiler sees no call into these
_FETCHING = ("__getitem__", "__getitems__", "__iter__", "__next__")


class Frame(NamedTuple):
    """One frame of a sampled call stack."""

    function: str
    file: str
    first_line: int
    line: int
    owner: str  # the class of its `self`

    @property
    def package(self) -> str | None:
        """The package that the frame's code is in, or None for the user's own."""
        return _package(self.function if self.file == BUILT_IN else "", self.file)


@functools.cache
def _package(builtin: str, file: str) -> str | None:
    return package_of_builtin(builtin) if builtin else package_of(file)


def transforms_in(dataset: Any) -> set[str]:
    """Return the names of the dataset's transforms. Whatever the library, a chain of them is a list of callables."""
    chains = (
        list(value.children()) if isinstance(value, torch.nn.Sequential | torch.nn.ModuleList) else value
        for _, value in walk_objects(dataset, code=True)
        if issubclass(type(value), list | tuple | torch.nn.Sequential | torch.nn.ModuleList)
    )
    links = (getattr(link, "func", link) for chain in chains for link in chain[:64] if callable(link))
    return {link.__name__ if inspect.isroutine(link) else type(link).__name__ for link in links}


def _is_waiting(stack: list[Frame]) -> bool:
    """Whether the stack ends in a native call that can block, such as a read."""
    return bool(stack) and stack[-1].file == BUILT_IN and stack[-1].package in _WAITING


def _is_media_call(frame: Frame) -> bool:
    return frame.file == BUILT_IN and frame.package in _MEDIA


def _hotspot_of(stack: list[Frame], transforms: set[str], *, is_collate: bool) -> Hotspot:
    """Name a stack, which begins below autotune's own frames, as a hotspot without times."""
    innermost = next((frame for frame in reversed(stack) if frame.file != BUILT_IN), None)
    is_cache = innermost is not None and _is_in_cache(innermost) and not _is_media_call(stack[-1])
    stack = [frame for frame in stack if not _is_in_cache(frame)]
    last_own = max((at for at, frame in enumerate(stack) if frame.package is None), default=-1)
    own, below = stack[last_own] if last_own >= 0 else None, stack[last_own + 1 :]
    where = source_line(own.file, own.line) if own else ""
    # torch's wrappers, such as Subset and Module, only pass the call on to another package.
    wrappers = next((at for at, frame in enumerate(below) if frame.package != "torch" or frame.file == BUILT_IN), 0)
    called = below[wrappers if below and below[wrappers].package not in ("builtins", "") else 0 :]
    package = next((frame.package for frame in called if frame.package not in ("builtins", "")), None) or ""
    call = stack[-1].function.rpartition(".")[2] if stack and stack[-1].file == BUILT_IN else ""
    if is_cache:
        return Hotspot(CACHE, "", where)
    if is_collate:
        return Hotspot(COLLATE, "", where, package, call)
    if _is_waiting(stack):
        return Hotspot(READING, "", where, package, call)
    decoders = [frame.package for frame in below if frame.package in _MEDIA and _DECODES.search(frame.function)]
    if decoders:
        return Hotspot(DECODING, "", where, decoders[-1], call)
    if own and not package and (hidden := _unseen_package(own)):
        return Hotspot(DECODING, "", where, hidden, call)
    name = _transform(stack, transforms)
    entry = next((frame.function.rpartition(".")[2] for frame in called if frame.package == package), "")
    return Hotspot(TRANSFORM if name else READING, name, where, package, call, entry=entry)


def _transform(stack: list[Frame], transforms: set[str]) -> str:
    """Return the name of the innermost known transform on the stack, or else of the outermost helper that it has."""
    names = [frame.owner if frame.function in ("__call__", "forward") else frame.function for frame in stack]
    if links := [name for name in names if name in transforms]:
        return links[-1]
    for frame, name in zip(stack[1:], names[1:], strict=True):  # the first is what gives the samples
        is_helper = frame.package is None and not frame.owner and name not in _FETCHING and name.isidentifier()
        if is_helper or (name != frame.function and frame.package != "torch"):
            return name
    return ""


def _unseen_package(frame: Frame) -> str:
    """Return the package that this function of the user's calls, if it is one whose calls the profiler cannot see."""
    source = "".join(inspect.getblock(linecache.getlines(frame.file)[frame.first_line - 1 :]))
    return next((name for name in _CYTHON if re.search(rf"\b{name}\.", source)), "")


PROFILE_SECONDS = 0.25
SAMPLING_INTERVAL = 0.0005  # seconds between samples
_MAX_HOTSPOTS = 24

Stacks = list[tuple[list[Frame], bool, float]]  # each with whether it is of collating, and its seconds


@dataclasses.dataclass(frozen=True)
class BatchRecipe:
    """How the loader makes a batch. Without a `size`, each item of the dataset is one."""

    collate: Callable[[Any], Any]
    size: int | None
    indices: list[Any] | None  # ones that have not been read, or None for a stream


def _collated(collate: Callable[[Any], Any], samples: Any) -> Any:
    """Call the collate function. This frame marks a stack as collating."""
    return collate(samples)


@functools.lru_cache(maxsize=4096)
def _parse_frame(text: str) -> Frame:
    """Read a frame as pyinstrument records it."""
    from pyinstrument.frame_info import parse_frame_info

    identifier, attributes = parse_frame_info(text)
    function, file, first = identifier.split("\0")
    marked = {each[0]: each[1:] for each in attributes}
    return Frame(function, file, int(first), int(marked.get("l", first)), marked.get("c", "").rpartition(".")[2])


def _is_in_cache(frame: Frame) -> bool:
    return frame.file.startswith(os.path.join(AUTOTUNE_FOLDER, "loading", "cache", ""))


def _calls_collate(frame: Frame) -> bool:
    """Whether a frame of autotune's, or of torch's fetcher, is calling the collate function."""
    if is_autotune_file(frame.file):
        return "collate" in frame.function
    return frame.package == "torch" and "self.collate_fn(" in linecache.getline(frame.file, frame.line)


_sampled_threads: set[int] = set()


def _stop_in_child() -> None:
    """Stop sampling in a worker that loading has forked meanwhile. Nothing else ever would."""
    if threading.get_ident() in _sampled_threads:
        sys.setprofile(None)
    _sampled_threads.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)


class StackSampler:
    """Samples the calling thread's stack from its creation until `stop`."""

    def __init__(self) -> None:
        import pyinstrument  # here, as training imports this module for its checks

        self._profiler = pyinstrument.Profiler(SAMPLING_INTERVAL, async_mode="disabled")
        self._profiler.start()
        _sampled_threads.add(threading.get_ident())

    def stop(self) -> Stacks:
        """Return the stacks, each from below autotune's last frame on. The cache's frames do not count as that."""
        stacks = Stacks()
        _sampled_threads.discard(threading.get_ident())
        for texts, seconds in self._profiler.stop().frame_records:
            frames = list(map(_parse_frame, texts))
            ours = [at for at, frame in enumerate(frames) if is_autotune_file(frame.file) and not _is_in_cache(frame)]
            below = frames[ours[-1] + 1 :] if ours else []
            # What autotune itself calls is left out, unless that is the user's object.
            is_its_own = bool(below) and below[0].file == BUILT_IN and below[0].function != "next"
            if below and not is_its_own and below[0].package not in ("pyinstrument", "contextlib"):
                stacks.append((below, any(map(_calls_collate, frames[ours[-1] :])), seconds))
        return stacks


@contextlib.contextmanager
def sample_stacks(stacks: Stacks) -> Iterator[None]:
    """Profile the block, and add its call stacks to `stacks`."""
    sampler = StackSampler()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # showing one would hide the native function that gave it
            yield
    finally:
        stacks += sampler.stop()


def _batches(dataset: Any, recipe: BatchRecipe, stream: Iterator[Any], size: int) -> Iterator[tuple[Any, int]]:
    """Yield batches of `size` samples as the loader would make them, each with that size."""
    indices, fetch_many = itertools.cycle(recipe.indices or ()), getattr(dataset, "__getitems__", None)
    while True:
        if recipe.indices is None:
            samples = list(itertools.islice(stream, size))
        elif fetch_many and recipe.size:
            samples = fetch_many(list(itertools.islice(indices, size)))
        else:
            samples = [dataset[key] for key in itertools.islice(indices, size)]
        if recipe.indices is None and not samples:
            return
        yield _collated(recipe.collate, samples if recipe.size else samples[0]), size


def profile_loading(dataset: Any, recipe: BatchRecipe, stream: Iterator[Any], seconds_each: float) -> LoadingProfile:
    """Load batches under the profiler for a moment, and return where the time went.

    Batches are made smaller if a whole one would take too long. `stream` is the dataset's iterator, already under way.
    """
    size = min(recipe.size or 1, max(2, int(PROFILE_SECONDS / 2 / max(seconds_each, 1e-9))))
    stacks, stopwatch, kept, count = Stacks(), Stopwatch(), list[Any](), 0
    with sample_stacks(stacks):
        stopwatch.start()
        own_cpu = time.thread_time()
        for batch, samples in _batches(dataset, recipe, stream, size):
            kept, count = [*kept[:1], batch], count + samples
            if time.perf_counter() > stopwatch.started + PROFILE_SECONDS:
                break
        (cpu, blocked), own_cpu = stopwatch.stop(), time.thread_time() - own_cpu
    hotspots = sum_by_hotspot(stacks, transforms_in(dataset), cpu / max(1, count), blocked / max(1, count))
    in_threads = max(0.0, 1 - (own_cpu + stopwatch.in_subprocesses) / cpu) if cpu else 0.0
    source = definition_line(getattr(type(dataset), "__iter__" if recipe.indices is None else "__getitem__", None))
    return LoadingProfile(hotspots, None, in_threads, _hidden_bytes(kept) / size, source)


def main_hotspot(stacks: Stacks, dataset: Any, seconds: float) -> Hotspot | None:
    """Return the hotspot that has most of the stacks' time, with all `seconds` as its own."""
    hotspots = sum_by_hotspot(stacks, transforms_in(dataset), seconds, 0.0)
    return dataclasses.replace(hotspots[0], cpu=seconds) if hotspots else None


def sum_by_hotspot(stacks: Stacks, transforms: set[str], cpu: float, blocked: float) -> tuple[Hotspot, ...]:
    """Sum stacks by hotspot, and share the measured `cpu` and `blocked` seconds out among those.

    The profiler has only a wall clock. So blocked time goes to the calls that can wait, as far as they took that long.
    """
    seconds, waiting = collections.defaultdict[Hotspot, float](float), collections.defaultdict[Hotspot, float](float)
    named = [_hotspot_of(stack, transforms, is_collate=is_collate) for stack, is_collate, _ in stacks]
    decoders = {(hotspot.place, hotspot.package) for hotspot in named if hotspot.stage == DECODING}
    for hotspot, (stack, _, spent) in zip(named, stacks, strict=True):
        # What else a decoder's package does in the same line, such as handing out the pixels, is decoding too.
        if hotspot.stage == READING and (hotspot.place, hotspot.package) in decoders and not _is_waiting(stack):
            hotspot = dataclasses.replace(hotspot, stage=DECODING)
        seconds[hotspot] += spent
        if _is_waiting(stack):
            waiting[hotspot] += spent
    scale = (cpu + blocked) / (sum(seconds.values()) or 1)
    in_calls = min(blocked, scale * sum(waiting.values()))
    of_calls = in_calls / (scale * sum(waiting.values()) or 1)
    of_rest = (blocked - in_calls) / (cpu + blocked - in_calls or 1)
    hotspots = []
    for hotspot in sorted(seconds, key=seconds.__getitem__, reverse=True):
        whole, waited = scale * seconds[hotspot], scale * waiting[hotspot] * of_calls
        waited += (whole - waited) * of_rest
        hotspots.append(dataclasses.replace(hotspot, cpu=whole - waited, blocked=waited))
    return _fold_small_hotspots(hotspots)


def _fold_small_hotspots(hotspots: list[Hotspot]) -> tuple[Hotspot, ...]:
    """Keep the largest hotspots, and of the others only each stage's sum."""
    rest: dict[tuple[str, str], Hotspot] = {}
    for hotspot in hotspots[_MAX_HOTSPOTS:]:
        known = rest.get(key := (hotspot.stage, hotspot.name), Hotspot(*key))
        rest[key] = dataclasses.replace(known, cpu=known.cpu + hotspot.cpu, blocked=known.blocked + hotspot.blocked)
    return (*hotspots[:_MAX_HOTSPOTS], *rest.values())


def _hidden_bytes(batches: list[Any]) -> int:
    """Count the bytes behind the last batch's tensors that they do not show, as when they are views.

    Memory that the first batch has too is left out, as it is handed over only once.
    """

    def tensors(batch: Any) -> list[torch.Tensor]:
        return list(filter(is_dense_tensor, leaves(batch)))

    if len(batches) < 2:
        return 0
    lasting = {each.untyped_storage().data_ptr() for each in tensors(batches[0])}
    fresh = [each for each in tensors(batches[1]) if each.untyped_storage().data_ptr() not in lasting]
    behind = {
        each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in fresh if not each.is_shared()
    }
    return max(0, sum(behind.values()) - sum(each.nbytes for each in fresh))
