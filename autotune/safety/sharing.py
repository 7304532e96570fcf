"""Find what a script and its loading share. Without workers they have it in common, and with workers they do not."""

import dis
import functools
import gc
import inspect
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from autotune.loading.attribute_watch import AttributeWatch
from autotune.loading.batches import is_dense_tensor, leaves
from autotune.loading.objects import (
    CONTAINERS,
    SCALARS,
    SHARED_VALUES,
    as_written,
    is_autotune_file,
    is_user_code,
    names_used_by,
    package_of,
    user_functions,
    walk_objects,
)

MUTABLE_DATA = (*CONTAINERS, *SHARED_VALUES, np.ndarray, torch.Tensor)


def is_data(value: Any) -> bool:
    """Whether it is a value that a script might read, as opposed to a handle such as an open file."""
    return issubclass(type(value), (*SCALARS, *MUTABLE_DATA))


@functools.lru_cache(maxsize=4096)
def _loads(code: types.CodeType, *, of_self: bool) -> tuple[frozenset[str], frozenset[str]]:
    """Return the attributes and the variables that code reads. `of_self` includes the attributes of `self`."""
    attributes, variables, previous = set[str](), set[str](), None
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if of_self or previous != "self":
                attributes.add(instruction.argval)
        elif instruction.opname.startswith("LOAD_") and instruction.opname != "LOAD_CONST":
            variables.update(instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval])
        previous = instruction.argval
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType) and inner.co_name.startswith("<"):  # a lambda or a comprehension
            more = _loads(inner, of_self=of_self)
            attributes, variables = attributes | more[0], variables | more[1]
    return frozenset(attributes), frozenset(variables)


def _running_frames() -> Iterator[types.FrameType]:
    """Yield the frames of the user's code on all threads' stacks."""
    was_enabled = gc.isenabled()
    gc.disable()  # before Python 3.12, a collection inside this call can deadlock
    try:
        tops = sys._current_frames()
    finally:
        if was_enabled:
            gc.enable()
    for top in tops.values():
        for frame, _ in traceback.walk_stack(top):
            if not (is_autotune_file(file := frame.f_code.co_filename) or package_of(file)):
                yield frame


def _locals_of(frame: types.FrameType) -> dict[str, Any]:
    """Return a frame's variables. Before Python 3.13, the frame would go on holding their present values."""
    found = dict(held := frame.f_locals)
    if type(held) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and not frame.f_trace:
        for name in frame.f_code.co_varnames:
            held.pop(name, None)
    return found


def names_read_by_script(parts: dict[str, Any]) -> frozenset[str]:
    """Return the names of loading's attributes and variables that the rest of the script can read.

    The script is the user's code that is running, all that it can reach, and the methods of loading that it calls. It
    reads an attribute if it names it, or if it has the same list, dict or array in a variable of its own.
    """
    attributes, variables = set[str](), dict[tuple[int, str], Any]()
    for frame in _running_frames():
        own, named = _loads(frame.f_code, of_self=False)
        attributes |= own
        space = frame.f_globals | _locals_of(frame)
        variables |= {(id(frame), name): space[name] for name in named if name in space}
    of_loading = set(user_functions(parts))
    reached = user_functions(list(variables.values()), items=len(variables) + 1, libraries=False)
    for function in set(reached) - of_loading:
        own, named = _loads(function.__code__, of_self=False)
        attributes |= own
        variables |= {(id(function), name): function.__globals__[name] for name in named & function.__globals__.keys()}
    while called := {each for each in of_loading if each.__name__ in attributes and not each.__name__.startswith("__")}:
        of_loading -= called
        attributes = attributes.union(*(_loads(each.__code__, of_self=True)[0] for each in called))
    held = {id(value) for value in variables.values() if issubclass(type(value), MUTABLE_DATA)}
    names, used = {name for _, name in variables}, names_used_by(parts)

    def is_read(holder: Any, name: str, value: Any) -> bool:
        return id(value) in held or (inspect.isfunction(holder) and name in names and is_data(value))

    shared = {path.rpartition(".")[2] for path in AttributeWatch(parts, is_read).values()}
    return frozenset((attributes | shared) & used)


def is_read_by_loading(parts: dict[str, Any]) -> Callable[[Any, str, Any], bool]:
    """Return a test for `AttributeWatch`: the user's loading code names it, or a dataset or a transform holds it."""
    names = names_used_by(parts)

    def test(holder: Any, name: str, value: Any) -> bool:
        is_of_library = not is_user_code(type(holder)) and (callable(holder) or isinstance(holder, Dataset))
        return name in names or is_of_library

    return test


def _addresses(value: Any) -> range:
    """Return the addresses of the memory behind a tensor or an array that can be written to."""
    if is_dense_tensor(value) and value.is_cpu:
        return range(start := value.untyped_storage().data_ptr(), start + value.untyped_storage().nbytes())
    if isinstance(value, np.ndarray) and value.flags.writeable:
        return range(value.ctypes.data, value.ctypes.data + value.nbytes)
    return range(0)


def memory_kept_in(batch: Any, parts: dict[str, Any]) -> str:
    """Return the path of a tensor or an array that loading keeps and that the batch is made of, or ""."""
    starts = [each.start for each in map(_addresses, leaves(batch)) if each]
    for path, value in walk_objects(parts, code=True):
        if issubclass(type(value), torch.Tensor | np.ndarray) and any(map(_addresses(value).__contains__, starts)):
            return as_written(path)
    return ""
