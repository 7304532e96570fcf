"""Notice changes to a dataset's attributes, quickly enough to look at every batch."""

import functools
import inspect
import itertools
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from autotune.loading.fingerprints import changed_paths, is_shared_memory, member_ids, rough_token
from autotune.loading.objects import (
    CONTAINERS,
    SCALARS,
    as_written,
    is_part_of_loading,
    parts_of,
    walk_objects,
)
from autotune.loading.torch_internals import tensor_version

# For a look at every batch: the objects, and the most members of a container that are entered, or told apart.
_WATCHED_OBJECTS, _QUICK_MEMBERS, _QUICK_IDS = 96, 16, 1024


def _quick_token(value: Any, depth: int = 3) -> object:
    """Summarise one object in microseconds. Of a large one, it sees the size or some elements."""
    if isinstance(value, SCALARS):
        return value if isinstance(value, str | bytes) else repr(value)
    if isinstance(value, CONTAINERS):
        if depth and len(value) <= _QUICK_MEMBERS:
            return [_quick_token(each, depth - 1) for each in (value.items() if isinstance(value, dict) else value)]
        return member_ids(value) if len(value) <= _QUICK_IDS else len(value)
    if is_shared_memory(value) or isinstance(value, np.ndarray | functools._lru_cache_wrapper):
        return rough_token(value)
    return (id(value), tensor_version(value)) if isinstance(value, torch.Tensor) else id(value)


class AttributeWatch:
    """Notices changes to the nearest attributes and variables of loading, quickly enough to look at every batch.

    It covers those for which `is_watched(holder, name, value)` is true, and does not enter the object `without`.
    """

    def __init__(self, roots: dict[str, Any], is_watched: Callable[[Any, str, Any], bool], without: Any = None) -> None:
        self._is_watched, self._decided, self._without = is_watched, dict[str, bool](), without
        holders: dict[int, tuple[str, Any]] = {}
        for path, value in walk_objects(roots, code=True, libraries=False, without=without):
            if value is not without and not isinstance(value, CONTAINERS) and is_part_of_loading(value):
                holders.setdefault(id(value), (as_written(path), value))
        self._holders = list(itertools.islice(filter(_may_hold_data, holders.values()), _WATCHED_OBJECTS))
        self._known = {path: _quick_token(value) for path, value in self.values().items()}

    def values(self) -> dict[str, Any]:
        """Return the watched values by their paths."""
        values, decided = dict[str, Any](), self._decided
        for holder_path, holder in self._holders:
            for name, value in parts_of(holder):
                if (path := f"{holder_path}.{name}") not in decided:
                    decided[path] = not _is_code(name, value, holder) and self._is_watched(holder, str(name), value)
                if decided[path] and (value is None or value is not self._without):
                    values.setdefault(path, value)  # an instance's attribute hides its class's
        return values

    def changes(self) -> dict[str, Any]:
        """Return the values that have changed since the last call, by their paths."""
        values, before = self.values(), self._known
        self._known = {path: _quick_token(value) for path, value in values.items()}
        return {path: values.get(path) for path in changed_paths(before, self._known)}


def _is_code(name: object, value: Any, holder: Any) -> bool:
    """Whether a part is a module, a class or a method, as opposed to data that can change."""
    is_method = isinstance(holder, type | types.FunctionType) and inspect.isroutine(value)
    is_special = name == "bases" or (str(name).startswith("__") and str(name).endswith("__"))
    return isinstance(value, types.ModuleType | type) or is_special or (is_method and not hasattr(value, "cache_info"))


def _may_hold_data(named: tuple[str, Any]) -> bool:
    """Whether it is an instance, or else a class or a function that has any data. A constructor has run already."""
    holder = named[1]
    if inspect.isfunction(holder) and holder.__name__ == "__init__":
        return False
    if isinstance(holder, type) or inspect.isroutine(holder):
        return not all(_is_code(name, value, holder) for name, value in parts_of(holder))
    return True
