"""Summarise the state of a dataset, so that two summaries show whether and where it has changed."""

import collections
import contextlib
import functools
import itertools
import os
import sys
import types
import zlib
from typing import Any

import numpy as np
import psutil
import torch

from autotune.config.settings import WorkerInit
from autotune.loading.objects import SCALARS, SHARED_VALUES, is_user_code, names_in, walk_objects
from autotune.loading.torch_internals import tensor_version

_WHOLE_ARRAY = 2**24  # bytes; of a larger one some elements stand for all
_WHOLE_LIST = 2 * 10**6


def _token(value: Any) -> object:
    """Summarise one object cheaply, in a way that is equal for equal objects in any process."""
    if isinstance(value, SCALARS):
        return len(value) if isinstance(value, str | bytes) and len(value) > 200 else repr(value)
    if isinstance(value, torch.Tensor):
        with contextlib.suppress(TypeError, RuntimeError):  # not on the CPU, or no such type in NumPy
            value = value.detach().numpy()
    if isinstance(value, np.ndarray) and not isinstance(value, np.memmap) and value.dtype != object:
        return value.shape, zlib.crc32(value.flat[:: max(1, value.size // 4096)].tobytes())
    if isinstance(value, list) and len(value) <= 10**6:
        return len(value), sum(item is None for item in value)  # a cache with a slot for each sample
    if isinstance(value, list | tuple | dict | set | collections.deque):
        return len(value)
    if isinstance(value, functools._lru_cache_wrapper):
        return value.cache_info().currsize
    if isinstance(value, SHARED_VALUES):
        return bytes(value.get_obj())
    return value.__code__.co_firstlineno if isinstance(value, types.FunctionType) else type(value).__name__


def object_snapshot(root: Any, *, code: bool = False) -> dict[str, object]:
    """Summarise every object that `root` holds, by path. Equal datasets have equal snapshots."""
    return {path: _token(value) for path, value in walk_objects(root, code=code)}


def _exact_token(value: Any) -> object:
    """Summarise one object so that a change to any element shows. It can be compared only within this process."""
    if isinstance(value, SHARED_VALUES) or (isinstance(value, torch.Tensor) and value.is_cpu and value.is_shared()):
        return id(value)  # workers see what is written there
    if isinstance(value, torch.Tensor):
        return id(value), tensor_version(value), _token(value)
    if type(value) is np.ndarray and value.nbytes <= _WHOLE_ARRAY:
        return value.shape, zlib.crc32(value.tobytes())
    if isinstance(value, list | dict | set | collections.deque) and len(value) <= _WHOLE_LIST:
        items = itertools.chain(value, value.values()) if isinstance(value, dict) else value
        return hash(tuple(map(id, items)))
    if isinstance(value, SCALARS):
        return hash(value) if isinstance(value, str | bytes) else _token(value)
    # Not all of an object can be seen, so one that was put in its place may differ in any way.
    return id(value), _token(value)


def _loading_parts(loader: Any, **more: Any) -> dict[str, Any]:
    """Name the user's objects that a worker gets a copy of."""
    return {
        "dataset": loader.dataset,
        "collate_fn": loader.collate_fn,
        "worker_init_fn": WorkerInit.of(loader).user_fn,
        **more,
    }


def loader_description(loader: Any) -> tuple[object, ...]:
    """Return a hashable value that is equal for loaders whose datasets and functions were built alike."""
    return tuple(object_snapshot(_loading_parts(loader), code=True).items())


def fingerprint(loader: Any, **more: Any) -> dict[str, object]:
    """Summarise, by path, all that a worker copies when it starts, and the objects in `more`.

    Of the environment, it covers the variables that the user's functions name.
    """
    found: dict[str, object] = {}
    for path, value in itertools.islice(walk_objects(_loading_parts(loader, **more), code=True), 1, None):
        found[path[1:]] = _exact_token(value)
        if isinstance(value, types.FunctionType) and is_user_code(value):
            named = (word for word in value.__code__.co_consts if isinstance(word, str) and word.isidentifier())
            found |= {f"${word}": os.environ.get(word) for word in named}
    return found


def changed_paths(before: dict[str, object], after: dict[str, object]) -> list[str]:
    """Return the paths at which two fingerprints differ, nearest first."""
    return [path for path in after | before if before.get(path) != after.get(path)]


def paths_read_by(loader: Any, paths: list[str], **more: Any) -> list[str]:
    """Keep the `paths` that loading may read: the dataset's own attributes, and what its code names.

    A dataset may hold much that it never reads, such as the trainer.
    """
    if not paths:
        return []
    parts = (value for _, value in walk_objects(_loading_parts(loader, **more), code=True))
    functions = (each for each in parts if isinstance(each, types.FunctionType) and is_user_code(each))
    names = {name for each in functions for name in (*names_in(each.__code__), *each.__code__.co_freevars)}
    words = {path: [word for word in path.split(".") if not word.isdigit()] for path in paths}
    return [path for path in paths if len(words[path]) <= 2 or words[path][-1] in names]


def files_being_read() -> list[Any]:
    """Return psutil's entries for the files that this process has open for reading."""
    return [file for file in psutil.Process().open_files() if getattr(file, "mode", "r") in ("r", "r+")]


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
