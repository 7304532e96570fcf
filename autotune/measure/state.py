"""See whether a dataset's state changed: after `set_epoch`, or after it was read in this process."""

import collections
import contextlib
import functools
import itertools
import multiprocessing.sharedctypes
import sys
import sysconfig
import types
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil
import torch

_MOST_OBJECTS = 20_000
_MOST_ITEMS = 48
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_SCALARS = (int, float, str, bytes, type(None), np.generic)
_SHARED_VALUES = (multiprocessing.sharedctypes.SynchronizedBase,)


def _is_users(value: Any) -> bool:
    file = getattr(sys.modules.get(getattr(value, "__module__", "")), "__file__", None)
    return bool(file) and not str(file).startswith(_LIBRARIES)


def _parts(value: Any, code: bool) -> list[tuple[Any, Any]]:
    if isinstance(value, (*_SCALARS, np.ndarray, torch.Tensor, types.ModuleType, *_SHARED_VALUES)):
        return []
    if isinstance(value, dict):
        return list(enumerate(itertools.islice(value.values(), _MOST_ITEMS)))
    if isinstance(value, list | tuple):
        return list(enumerate(value[:: max(1, len(value) // _MOST_ITEMS)]))
    if isinstance(value, types.FunctionType):
        if not (code and _is_users(value)):
            return []
        # Only the globals that it names: a script's module also holds the model and its counters.
        parts = [(name, value.__globals__[name]) for name in value.__code__.co_names if name in value.__globals__]
        for number, cell in enumerate(value.__closure__ or ()):
            with contextlib.suppress(ValueError):  # an empty cell
                parts.append((f"cell{number}", cell.cell_contents))
        return parts
    if isinstance(value, type):
        members = [*vars(value).items(), ("bases", value.__bases__)] if code and _is_users(value) else []
        return [(name, part) for name, part in members if name != "__slotnames__"]  # copying adds it
    own = getattr(value, "__dict__", {}) if type(value).__dictoffset__ else {}
    return [*own.items(), ("class", type(value))]


def walk(root: Any, *, code: bool) -> Iterator[tuple[str, Any]]:
    """Objects that `root` holds, nearest first. With `code`, also its classes and the globals they use."""
    pending, seen = collections.deque([("", root, 0)]), set()
    for _ in range(_MOST_OBJECTS):
        if not pending:
            return
        path, value, depth = pending.popleft()
        yield path, value
        if id(value) not in seen and depth < 8:
            seen.add(id(value))
            pending.extend((f"{path}.{name}", part, depth + 1) for name, part in _parts(value, code))


def _token(value: Any) -> object:
    if isinstance(value, _SCALARS):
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
    if isinstance(value, _SHARED_VALUES):
        return bytes(value.get_obj())
    return value.__code__.co_firstlineno if isinstance(value, types.FunctionType) else type(value).__name__


def snapshot(root: Any, *, code: bool = False) -> dict[str, object]:
    return {path: _token(value) for path, value in walk(root, code=code)}


def files_being_read() -> list[Any]:
    return [file for file in psutil.Process().open_files() if getattr(file, "mode", "r") in ("r", "r+")]


def trace(*loaders: Any) -> object:
    """A value that changes when loading here opens a file or fills a cache, which workers would inherit."""
    files = {file.path for file in files_being_read() if not file.path.startswith(("/proc/", "/dev/"))}
    return [snapshot((loader.dataset, loader.collate_fn), code=True) for loader in loaders], files


def epoch_owners(dataset: Any) -> list[Any]:
    """The dataset, and those that it wraps, where they have `set_epoch`."""
    found = {
        id(value): value
        for _, value in walk(dataset, code=False)
        if not isinstance(value, type) and callable(getattr(type(value), "set_epoch", None))
    }
    return list(found.values())


def object_bytes(dataset: Any) -> int:
    """About how much memory a forked worker can come to copy, just by counting references."""
    total = 0.0
    for value in {id(value): value for _, value in walk(dataset, code=False)}.values():
        boxed = isinstance(value, list | tuple | dict) or (isinstance(value, np.ndarray) and value.dtype == object)
        if boxed and getattr(value, "ndim", 1) and len(value) > 1000:
            some = list(itertools.islice(value.values() if isinstance(value, dict) else value, 8))
            # Only the page with an object's header is written to.
            sizes = [min(4096, sys.getsizeof(part)) for _, part in walk(some, code=False) if not isinstance(part, type)]
            total += len(value) * sum(sizes[1:]) / len(some)
    return int(max(total, 80 * sys.getallocatedblocks()))
