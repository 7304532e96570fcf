"""Look inside a dataset: the objects that it holds, its wrappers, and which of its code is the user's."""

import argparse
import collections
import contextlib
import dis
import functools
import gc
import inspect
import io
import itertools
import logging
import multiprocessing.sharedctypes
import os
import re
import site
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, Sampler, Subset

from autotune.config.files import AUTOTUNE_FOLDER

# Values that cannot change. A path is not looked into, since it fills in its text and its hash only when they are used.
SCALARS = (int, float, str, bytes, type(None), np.generic, PurePath)
SHARED_VALUES = (multiprocessing.sharedctypes.SynchronizedBase,)
_LEAVES = (*SCALARS, *SHARED_VALUES, np.ndarray, torch.Tensor, types.ModuleType, logging.Logger, io.IOBase)
MAX_OBJECTS = 20_000
_MAX_DEPTH = 10
CONTAINERS = (dict, list, tuple, set, collections.deque)
WALKED_ITEMS = 48  # of a long list


def is_user_code(value: Any) -> bool:
    """Whether a module, a class or a function is the user's own, and not a library's."""
    module = value if isinstance(value, types.ModuleType) else sys.modules.get(getattr(value, "__module__", ""))
    file = getattr(module, "__file__", None)
    if not file:
        return getattr(module, "__name__", "") == "__main__"
    return not (is_autotune_file(str(file)) or package_of(str(file)))


def names_in(code: types.CodeType) -> list[str]:
    """Return the names of the globals and attributes that the code uses, also in its lambdas and comprehensions."""
    inner = (name for constant in code.co_consts if isinstance(constant, types.CodeType) for name in names_in(constant))
    return [*code.co_names, *inner]


@functools.lru_cache(maxsize=4096)
def globals_in(code: types.CodeType) -> tuple[str, ...]:
    """Return the names of the globals that the code uses. Unlike `names_in`, it leaves out attributes."""
    own = (each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    inner = (name for each in code.co_consts if isinstance(each, types.CodeType) for name in globals_in(each))
    return tuple(dict.fromkeys((*own, *inner)))


def _used_by(function: types.FunctionType) -> list[tuple[Any, Any]]:
    """Return the globals, closure variables and defaults that a function uses, with their names."""
    # Only what it names: a script's module also holds the model and its counters.
    space, code = function.__globals__, function.__code__
    parts = [(name, space[name]) for name in globals_in(code) if name in space]
    modules = [vars(part) for _, part in parts if isinstance(part, types.ModuleType) and is_user_code(part)]
    parts += [(name, module[name]) for module in modules for name in names_in(code) if name in module]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # an empty cell
            parts.append((name, cell.cell_contents))
    return [*parts, *enumerate(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items()]


def is_part_of_loading(value: Any) -> bool:
    """Whether the user's code works with this object's attributes, which are not a library's own business."""
    kinds = (*CONTAINERS, Dataset, Sampler, types.SimpleNamespace, argparse.Namespace)
    return issubclass(type(value), kinds) or callable(value) or is_user_code(type(value))


def parts_of(value: Any, code: bool = True, items: int = WALKED_ITEMS) -> list[tuple[Any, Any]]:
    """Return the objects that `value` holds directly, with their names or positions."""
    if isinstance(value, _LEAVES):
        return []
    if isinstance(value, dict):
        pairs = enumerate(itertools.islice(value.items(), items))
        return [(key if isinstance(key, str) and key.isidentifier() else at, part) for at, (key, part) in pairs]
    if isinstance(value, list | tuple):
        return list(enumerate(value[:: max(1, len(value) // items)]))
    if isinstance(value, types.FunctionType):
        return _used_by(value) if code and is_user_code(value) else []
    if isinstance(value, type):
        members = [*vars(value).items(), ("bases", value.__bases__)] if code and is_user_code(value) else []
        return [(name, part) for name, part in members if name != "__slotnames__"]  # copying adds it
    if isinstance(value, types.GeneratorType):
        return list(value.gi_frame.f_locals.items()) if code and value.gi_frame else []
    own = getattr(value, "__dict__", {}) if type(value).__dictoffset__ else {}
    # What has no attributes of its own may still hold things: slots, a partial, a bound method, a C extension's object.
    hidden = gc.get_referents(value)[:items] if code and not own else ()
    return [*own.items(), *enumerate(hidden), ("class", type(value))]


def walk_objects(
    root: Any, *, code: bool, items: int = WALKED_ITEMS, libraries: bool = True, without: Any = None
) -> Iterator[tuple[str, Any]]:
    """Yield the objects that `root` holds with their paths, nearest first. Of a long list it takes about `items`.

    With `code`, it also enters the user's classes and functions, and the globals that those use. Without `libraries`,
    it enters only what `is_part_of_loading`. It never enters the object `without`.
    """
    pending, seen = collections.deque([("", root, 0)]), {id(without): without}
    for _ in range(MAX_OBJECTS):
        if not pending:
            return
        path, value, depth = pending.popleft()
        yield path, value
        if id(value) not in seen and depth < _MAX_DEPTH and (libraries or is_part_of_loading(value)):
            seen[id(value)] = value
            pending.extend((f"{path}.{name}", part, depth + 1) for name, part in parts_of(value, code, items))


def as_written(path: str) -> str:
    """Turn a path from `walk_objects` into the attributes that the user's code would name.

    It leaves out the steps to a class, and through the view that `borrowed.py` puts around a trainer's dataset.
    """
    return re.sub(r"\.class\b|\.bases\.\d+|\._viewed_\w+", "", path).removeprefix(".")


def user_functions(root: Any, **walk: Any) -> list[types.FunctionType]:
    """Return the user's functions and methods that `root` can reach. `walk` goes to `walk_objects`."""
    found = (value for _, value in walk_objects(root, code=True, **walk) if type(value) is types.FunctionType)
    return [each for each in dict.fromkeys(found) if is_user_code(each)]


def names_used_by(root: Any) -> set[str]:
    """Return the names of all attributes and variables that the user's code in `root` uses."""
    codes = [each.__code__ for each in user_functions(root)]
    return {name for code in codes for name in (*names_in(code), *code.co_freevars)}


_SITES = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
_INSTALLED = tuple(each for each in _SITES if each != sys.prefix)  # of libraries. Windows lists its whole prefix too


def is_autotune_file(file: str) -> bool:
    return file.startswith(AUTOTUNE_FOLDER)


@functools.cache
def _installed_in(folder: str) -> set[str]:
    """Return the top-level files and folders that pip has installed in a folder, as it does with --target."""
    records = Path(folder).glob("*.dist-info/RECORD")
    lines = (line for record in records for line in record.read_text("utf-8", "replace").splitlines())
    return {re.split("[/,]", line)[0] for line in lines}


@functools.cache
def package_of(file: str) -> str | None:
    """Return the installed package that a source file belongs to, or None for the user's own code."""
    if file == "<string>":  # what namedtuple and dataclass generate
        return "builtins"
    if file.startswith("<frozen "):
        return file.removeprefix("<frozen ").rstrip(">").partition(".")[0]
    for root in (*_INSTALLED, *filter(None, sys.path)):
        if file.startswith(f"{root}{os.sep}"):
            top = Path(file).relative_to(root).parts[0]
            if root in _INSTALLED or top in _installed_in(root):
                return top.partition(".")[0]
    return None


def package_of_builtin(name: str) -> str:
    """Find the package of a native function from its name alone, such as `imdecode` or `ndarray.astype`."""
    head, _, method = name.partition(".")
    for module in list(sys.modules.values()):
        found: Any = vars(module).get(head) if inspect.ismodule(module) else None
        is_of_its_kind = inspect.isbuiltin(found)
        if method:  # many packages have a class of one name, such as `Connection`
            member = getattr(found, method, None) if isinstance(found, type) else None
            is_of_its_kind = inspect.ismethoddescriptor(member) or inspect.isbuiltin(member)
        if is_of_its_kind and found.__name__ == head:
            return str(found.__module__ or module.__name__).partition(".")[0].lstrip("_")
    return ""


def source_line(file: str, line: int) -> str:
    """Format a place as `file:line`. It goes into committed profiles, so it names no folder above the working one."""
    path = Path(file).absolute()
    return f"{path.relative_to(Path.cwd()).as_posix() if path.is_relative_to(Path.cwd()) else path.name}:{line}"


def current_user_line() -> str:
    """Return the `file:line` of the innermost frame of the user's code on the stack, or ""."""
    frame = inspect.currentframe()
    while frame and (is_autotune_file(file := frame.f_code.co_filename) or package_of(file)):
        frame = frame.f_back
    return source_line(frame.f_code.co_filename, frame.f_lineno) if frame else ""


def definition_line(function: Any) -> str:
    """Return the `file:line` at which a function of the user's begins, or "" for a library's."""
    code = getattr(function, "__code__", None)
    is_users = code and not (is_autotune_file(code.co_filename) or package_of(code.co_filename))
    return source_line(code.co_filename, code.co_firstlineno) if code and is_users else ""


def reads_as(dataset: Any, kind: type) -> bool:
    """Whether the dataset is of the class `kind`, and does not override how that class reads samples."""
    names = ("__getitem__", "__getitems__")
    return isinstance(dataset, kind) and all(getattr(type(dataset), n, None) is getattr(kind, n, None) for n in names)


def is_checkpointed(dataset: Any) -> bool:
    """Whether a stateful loader would ask the dataset for its state, which a stand-in could not give."""
    return hasattr(dataset, "state_dict")


def unwrap_subsets(dataset: Any) -> tuple[list[Subset[Any]], Any]:
    """Return the `Subset` wrappers around a dataset, outermost first, and the dataset inside them."""
    subsets = []
    while reads_as(dataset, Subset):
        subsets.append(dataset)
        dataset = dataset.dataset
    return subsets, dataset
