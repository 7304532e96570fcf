"""Summarise the state of a dataset, so that two summaries show whether and where it has changed."""

import contextlib
import functools
import itertools
import os
import pickle
import sys
import types
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import psutil
import torch

from autotune.config.settings import WorkerInit
from autotune.loading.objects import (
    CONTAINERS,
    MAX_OBJECTS,
    SCALARS,
    SHARED_VALUES,
    WALKED_ITEMS,
    is_user_code,
    names_used_by,
    parts_of,
    walk_objects,
)
from autotune.loading.torch_internals import tensor_version

# The most that is compared in full, each of which takes about a tenth of a second: the bytes of an array, and the
# members of a container, and the objects among them that are not built-in.
_WHOLE_BYTES, _WHOLE_LIST, _WHOLE_OBJECTS = 2**26, 300_000, 60_000
_SOME_ELEMENTS = 4096  # of an array, which stand for all where it is not compared in full
_MOST_IDS = 2 * 10**6  # members of a larger container, of which only a replacement is seen
INCOMPLETE, _IN_PART = object(), ".__in_part__"


def rough_token(value: Any) -> object:
    """Summarise one object cheaply, in a way that is equal for equal objects in any process."""
    if isinstance(value, SCALARS):
        return len(value) if isinstance(value, str | bytes) and len(value) > 200 else repr(value)
    if isinstance(value, torch.Tensor):
        with contextlib.suppress(TypeError, RuntimeError):  # it has no strides, or no such type in NumPy
            if value.is_cpu:
                places = torch.arange(0, value.numel(), max(1, value.numel() // _SOME_ELEMENTS), device="cpu")
                return tuple(value.shape), zlib.crc32(value.detach().take(places).numpy().tobytes())
    if isinstance(value, np.ndarray) and not isinstance(value, np.memmap) and value.dtype != object:
        return value.shape, zlib.crc32(value.flat[:: max(1, value.size // _SOME_ELEMENTS)].tobytes())
    if isinstance(value, list) and len(value) <= 10**6:
        return len(value), sum(item is None for item in value)  # a cache with a slot for each sample
    if isinstance(value, CONTAINERS):
        return len(value)
    if isinstance(value, functools._lru_cache_wrapper):
        return value.cache_info().currsize
    if isinstance(value, SHARED_VALUES):
        return bytes(value.get_obj())
    return value.__code__.co_firstlineno if isinstance(value, types.FunctionType) else type(value).__name__


def object_snapshot(root: Any, *, code: bool = False) -> dict[str, object]:
    """Summarise every object that `root` holds, by path. Equal datasets have equal snapshots."""
    return {path: rough_token(value) for path, value in walk_objects(root, code=code)}


def is_shared_memory(value: Any) -> bool:
    """Whether forked workers and the training process see each other's writes to this object."""
    return isinstance(value, SHARED_VALUES) or (isinstance(value, torch.Tensor) and value.is_cpu and value.is_shared())


def member_ids(container: Any) -> int:
    """Hash the identities of a container's members."""
    members = itertools.chain(container, container.values()) if isinstance(container, dict) else container
    return hash((len(container), *itertools.islice(map(id, members), _MOST_IDS)))


class _TooLarge(Exception):
    """A container holds too much to be compared in full."""


class _DeepHash(pickle.Pickler):
    """Hashes all that a long container holds. Pickle walks the built-in types far faster than Python could."""

    def __init__(self, container: Any) -> None:
        super().__init__(self)
        self.value, self._bytes, self._objects = 0, 0, 0
        self.dump(container)

    def write(self, data: Any) -> None:
        self.value, self._bytes = zlib.crc32(data, self.value), self._bytes + len(data)
        if self._bytes > _WHOLE_BYTES:
            raise _TooLarge

    def reducer_override(self, value: Any) -> Any:
        """Pickle any other object as a list of its token and its parts, so that none of its own code runs."""
        if value is list:
            return NotImplemented
        self._objects += 1
        if self._objects > _WHOLE_OBJECTS or (token := _exact_token(value)) is INCOMPLETE:
            raise _TooLarge
        parts = [] if isinstance(value, type) else parts_of(value, code=False, items=_WHOLE_LIST)
        return list, (), None, iter([token, *parts])


def _exact_token(value: Any) -> object:
    """Summarise one object so that a change to any element shows. It can be compared only within this process."""
    if is_shared_memory(value):
        return id(value)  # workers see what is written there
    if isinstance(value, torch.Tensor):
        return id(value), tensor_version(value), rough_token(value)
    if type(value) is np.ndarray:
        return (value.shape, zlib.crc32(value.tobytes())) if value.nbytes <= _WHOLE_BYTES else INCOMPLETE
    if isinstance(value, CONTAINERS):
        return member_ids(value) if len(value) <= _WHOLE_LIST else INCOMPLETE
    if isinstance(value, SCALARS):
        return hash(value) if isinstance(value, str | bytes) else rough_token(value)
    # Not all of an object can be seen, so one that was put in its place may differ in any way.
    return id(value), rough_token(value)


def _whole_token(value: Any) -> object:
    """Like `_exact_token`, but also of the members of a long container, of which a walk takes only some."""
    token = _exact_token(value)
    if token is not INCOMPLETE and isinstance(value, CONTAINERS) and len(value) > WALKED_ITEMS:
        try:
            return _DeepHash(value).value
        except (_TooLarge, RecursionError):
            return INCOMPLETE
    return token


def loading_parts(loader: Any) -> dict[str, Any]:
    """Name the user's objects that a worker gets a copy of."""
    return {
        "dataset": loader.dataset,
        "collate_fn": loader.collate_fn,
        "worker_init_fn": WorkerInit.of(loader).user_fn,
    }


def loader_description(loader: Any) -> tuple[object, ...]:
    """Return a hashable value that is equal for loaders whose datasets and functions were built alike."""
    return tuple(object_snapshot(loading_parts(loader), code=True).items())


def fingerprint(loader: Any) -> dict[str, object]:
    """Summarise, by path, all that a worker copies when it starts.

    Of the environment, it covers the variables that the user's functions name. What is too large to be compared in
    full has a further entry, which `uncompared` finds.
    """
    found: dict[str, object] = {}
    tokens: dict[int, tuple[Any, object]] = {}  # with their objects, so that no id is used again
    for path, value in itertools.islice(walk_objects(loading_parts(loader), code=True), 1, None):
        if id(value) not in tokens:
            tokens[id(value)] = value, _whole_token(value)
        found[path[1:]] = token = tokens[id(value)][1]
        if token is INCOMPLETE:
            found[path[1:]] = member_ids(value) if isinstance(value, CONTAINERS) else rough_token(value)
            found[f"{path[1:]}{_IN_PART}"] = INCOMPLETE
        if isinstance(value, types.FunctionType) and is_user_code(value):
            named = (word for word in value.__code__.co_consts if isinstance(word, str) and word.isidentifier())
            found |= {f"${word}": os.environ.get(word) for word in named}
    if len(found) >= MAX_OBJECTS - 1:
        found[f"dataset{_IN_PART}"] = INCOMPLETE
    return found


def uncompared(state: dict[str, object]) -> str:
    """Return the path of something that a fingerprint covers only in part, or "" if it is complete."""
    return next((path.removesuffix(_IN_PART) for path, token in state.items() if token is INCOMPLETE), "")


def changed_paths(before: dict[str, object], after: dict[str, object]) -> list[str]:
    """Return the paths at which two fingerprints differ, nearest first."""
    return [path for path in after | before if before.get(path) != after.get(path)]


def paths_read_by(loader: Any, paths: list[str]) -> list[str]:
    """Keep the `paths` that loading may read: the dataset's own attributes, and what its code names.

    A dataset may hold much that it never reads, such as the trainer.
    """
    if not paths:
        return []
    names = names_used_by(loading_parts(loader))
    words = {path: [word for word in path.split(".") if not word.isdigit()] for path in paths}
    return [path for path in paths if len(words[path]) <= 2 or words[path][-1] in names]


def files_being_read() -> list[Any]:
    """Return psutil's entries for the files that this process has open for reading."""
    return [file for file in psutil.Process().open_files() if getattr(file, "mode", "r") in ("r", "r+")]


def file_stamps(paths: Iterable[str]) -> dict[str, object]:
    """Return each file's size and time of change, or None for one that is missing."""
    stamps: dict[str, object] = dict.fromkeys(paths)
    for path in stamps:
        with contextlib.suppress(OSError):
            stamps[path] = (status := os.stat(path)).st_size, status.st_mtime_ns
    return stamps


def loading_state(*loaders: Any) -> object:
    """Return a value that changes when loading in this process opens a file or fills a cache.

    Workers that are forked afterwards would inherit those, as they never would in training.
    """
    files = {file.path for file in files_being_read() if not file.path.startswith(("/proc/", "/dev/"))}
    return [object_snapshot((loader.dataset, loader.collate_fn), code=True) for loader in loaders], files


def epoch_owners(dataset: Any) -> list[Any]:
    """Return the dataset and the datasets that it wraps, as far as they have a `set_epoch` method."""
    found = {
        id(value): value
        for _, value in walk_objects(dataset, code=False)
        if not isinstance(value, type) and callable(getattr(type(value), "set_epoch", None))
    }
    return list(found.values())


def object_bytes(dataset: Any) -> int:
    """Estimate the memory that a forked worker can come to copy, just by changing reference counts."""
    total = 0.0
    for value in {id(value): value for _, value in walk_objects(dataset, code=False)}.values():
        boxed = isinstance(value, list | tuple | dict) or (isinstance(value, np.ndarray) and value.dtype == object)
        if boxed and getattr(value, "ndim", 1) and len(value) > 1000:
            some = list(itertools.islice(value.values() if isinstance(value, dict) else value, 8))
            # Only the page with an object's header is written to.
            sizes = [
                min(4096, sys.getsizeof(part))
                for _, part in walk_objects(some, code=False)
                if not isinstance(part, type)
            ]
            total += len(value) * sum(sizes[1:]) / len(some)
    return int(max(total, 80 * sys.getallocatedblocks()))
