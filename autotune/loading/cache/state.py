"""What a call of the user's depends on beside its files: its arguments, its code, and the objects that this reads."""

import collections
import dis
import enum
import functools
import hashlib
import inspect
import io
import itertools
import operator
import pickle
import random
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from autotune.loading.batches import is_dense_tensor
from autotune.loading.cache.encoding import Unkeepable, is_image
from autotune.loading.generators import class_generators, is_generator
from autotune.loading.objects import is_user_code, names_in, parts_of, walk_objects
from autotune.loading.torch_internals import tensor_version

_STATE_BYTES = 2**28  # the most that is hashed, which takes about a second for Python objects
_ARGUMENT_BYTES = 2**12  # larger arguments come from other work, such as a crop, and would seldom come again
_SMALL_CONTAINER, _SMALL_ARRAY = 256, 1024  # members and bytes, up to which each call looks at the content
_MAX_WATCHED = 2000  # objects
_UNSEEN_NAMES = frozenset({"now", "today", "utcnow"})  # datetime's, which no wrapper can be put around
# By module, the attribute in which a library's objects note their last call, and which no later call reads.
_SCRATCH = {"monai.data.image_reader": "filenames"}
_MEMBERS_UNUSED_IN_LOADING = ("__init__", "_abc_impl")


class _ContentHash(pickle.Pickler):
    """Hashes objects by their content, alike in all processes. Raises `Unkeepable` if any of it is hidden."""

    def __init__(self, value: Any, most_bytes: int) -> None:
        super().__init__(self, protocol=5)
        self._hash, self._left = hashlib.sha256(), most_bytes
        self.generators: list[Any] = []
        self.has_shared_memory = False
        try:
            self.dump(value)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError, ValueError) as error:
            raise Unkeepable(str(error)) from error
        self.digest = self._hash.digest()[:16]

    def write(self, data: Any) -> None:
        self._spend(memoryview(data).nbytes)
        self._hash.update(data)

    def _spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise Unkeepable("It is too large to compare.")

    def persistent_id(self, value: Any) -> list[Any] | None:
        """Put a set's members in an order that does not depend on the process."""
        return sorted(value, key=repr) if type(value) in (set, frozenset) else None

    def reducer_override(self, value: Any) -> Any:
        """Pickle code, arrays and the user's objects as lists of their parts. A library's objects pickle themselves."""
        parts = None if value is list else self._parts(value)
        return NotImplemented if parts is None else (list, (), None, iter(parts))

    def _parts(self, value: Any) -> list[Any] | None:
        """Return what stands for an object, or None to leave that to pickle."""
        if isinstance(value, type):
            self.generators += class_generators(value)
            return _parts_of_class(value)
        if is_generator(value):  # its state does not matter to a call that draws nothing
            self.generators.append(value)
            return []
        if scratch := _SCRATCH.get(type(value).__module__):
            return [type(value), {name: part for name, part in vars(value).items() if name != scratch}]
        if isinstance(value, Iterator | io.IOBase) or is_image(value):
            raise Unkeepable(f"A {type(value).__name__} has a position that reading moves.")
        if isinstance(value, torch.Tensor) and is_dense_tensor(value) and value.is_cpu:
            self.has_shared_memory |= value.is_shared()
            self._spend(value.nbytes)
            content: Any = value.detach().as_subclass(torch.Tensor).contiguous().reshape(-1).view(torch.uint8).numpy()
            return [
                type(value),
                vars(value),
                value.dtype,
                value.shape,
                value.stride(),
                hashlib.sha256(content).digest(),
            ]
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._spend(value.nbytes)
            self.has_shared_memory |= _is_on_foreign_memory(value)
            content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            return [value.dtype.str, value.dtype.names, value.shape, value.strides, hashlib.sha256(content).digest()]
        return _parts_of_code(value) or (_parts_of_instance(value) if is_user_code(type(value)) else None)


def _is_on_foreign_memory(array: Any) -> bool:
    """Whether an array's memory is not NumPy's own, so that another process may write to it."""
    while isinstance(array, np.ndarray):
        array = array.base
    return array.is_shared() if isinstance(array, torch.Tensor) else not isinstance(array, bytes | bytearray | None)


def _parts_of_class(kind: type) -> list[Any]:
    """Return a class's name and, if it is the user's, its methods and data."""
    members = [
        (name, member)
        for name, member in (vars(kind).items() if is_user_code(kind) else ())
        if name not in _MEMBERS_UNUSED_IN_LOADING and (inspect.isfunction(member) or not name.startswith("__"))
    ]
    return [kind.__module__, kind.__qualname__, members, kind.__bases__ if members else ()]


def _parts_of_code(value: Any) -> list[Any] | None:
    """Return the parts of a function, a module or the like. None for any other object."""
    if isinstance(value, types.FunctionType):
        if is_user_code(value):
            return [value.__code__, parts_of(value), vars(value)]
        closure = [cell.cell_contents for cell in value.__closure__ or ()] if "<locals>" in value.__qualname__ else []
        return [value.__module__, value.__qualname__, closure]
    if isinstance(value, types.CodeType):
        if not _UNSEEN_NAMES.isdisjoint(value.co_names):
            raise Unkeepable("It reads the clock.")
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.ModuleType):
        return [value.__name__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(value, staticmethod | classmethod) or hasattr(type(value), "cache_info"):
        return [value.__wrapped__]
    return None


def _parts_of_instance(value: Any) -> list[Any]:
    """Return all that one of the user's objects holds. Its own `__getstate__` might leave some out."""
    if isinstance(value, enum.Enum):
        return [type(value).__qualname__, value.name, value.value]
    members = inspect.getmembers(type(value), inspect.ismemberdescriptor)
    slots = [getattr(value, name, None) for name, _ in members if not name.startswith("__")]
    kinds: tuple[Any, ...] = (dict, list, tuple, set, str, int, float)
    content = next((kind(value) for kind in kinds if isinstance(value, kind)), None)
    return [type(value), getattr(value, "__dict__", None), slots, content]


def arguments_digest(arguments: Any) -> bytes:
    """Hash a call's arguments. Raises `Unkeepable` if they are large, or cannot be compared."""
    hashed = _ContentHash(arguments, _ARGUMENT_BYTES)
    if hashed.generators:
        raise Unkeepable("It is given a random generator.")
    return hashed.digest


def _only_takes_attributes(code: types.CodeType, name: str) -> bool:
    """Whether the code does nothing with the variable `name` but get and set its attributes."""
    for one, following in itertools.pairwise(dis.get_instructions(code)):
        loaded = one.argval if isinstance(one.argval, tuple) else (one.argval,)
        is_attribute = name not in loaded[:-1] and following.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")
        if ("LOAD_FAST" in one.opname or one.opname == "LOAD_DEREF") and name in loaded and not is_attribute:
            return False
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return "super" not in code.co_names and all(_only_takes_attributes(each, name) for each in inner)


def _attributes_read_by(method: types.FunctionType, kind: type) -> list[str] | None:
    """Return the names that a method and those that it calls may look up on `self`. None if that could be any."""
    names, pending = dict[str, None](), list[Any]([method])
    while pending:
        function = pending.pop()
        if hasattr(kind, "__getattr__") or not (inspect.isfunction(function) and function.__code__.co_argcount):
            return None
        if not _only_takes_attributes(code := function.__code__, code.co_varnames[0]):
            return None
        for name in names_in(code):
            member = inspect.getattr_static(kind, name, None)
            if name not in names and hasattr(member, "__get__") and not isinstance(member, staticmethod):
                pending.append(member.fget if isinstance(member, property) else member)
            names[name] = None
    return list(names)


def inputs_of_method(method: types.FunctionType, owner: Any) -> Callable[[], list[Any]]:
    """Return a function that lists what a method reads. So a dataset may count its samples, and still keep a method."""
    if (names := _attributes_read_by(method, type(owner))) is None:
        return lambda: [method, owner]
    classes = [vars(each) for each in type(owner).__mro__]
    homes = {name: next((each for each in classes if name in each), classes[0]) for name in names}
    return lambda: [method, *(vars(owner).get(name, home.get(name)) for name, home in homes.items())]


class CallState:
    """The objects that `inputs()` lists, and all that they hold.

    `read` hashes all of it into `digest`. `has_changed` is quick enough for each call, but sees only the length of what
    is large.
    """

    def __init__(self, inputs: Callable[[], list[Any]]) -> None:
        self._inputs = inputs
        self.digest = b""
        self.generators: list[Any] = []  # that the call could draw from, beside the global ones
        self.has_shared_memory = False

    def read(self) -> None:
        """Hash the state, and find the parts to watch. Call `mark` afterwards."""
        hashed = _ContentHash(inputs := self._inputs(), _STATE_BYTES)
        self.digest, self.has_shared_memory = hashed.digest, hashed.has_shared_memory
        self._views: list[Any] = []  # of small containers and of objects' attributes
        self._large: list[Any] = []
        self._arrays: list[Any] = []
        self._functions: list[Any] = []
        # What a library's object holds is left to `read`: pandas, for one, changes its insides at each access.
        walk = itertools.islice(walk_objects(inputs, code=True, libraries=False), 1, _MAX_WATCHED)
        objects = {id(value): value for value in (*(value for _, value in walk), *hashed.generators)}.values()
        self.generators = [each for each in objects if is_generator(each) and not isinstance(each, random.SystemRandom)]
        for value in objects:
            self._watch(value)

    def _watch(self, value: Any) -> None:
        if isinstance(value, dict | list | set | collections.deque | bytearray):
            if len(value) > _SMALL_CONTAINER:
                self._large.append(value)
            else:
                self._views.append(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.nbytes <= _SMALL_ARRAY):
            self._arrays.append(value)
        elif isinstance(value, types.FunctionType | type):
            if is_user_code(value):
                self._functions.append(value)
        elif has_attributes(value) and type(value).__module__ not in _SCRATCH:
            self._views.append(vars(value).values())

    def _look(self) -> tuple[list[Any], list[Any]]:
        """Return the objects that must stay the same ones, and the values that must stay equal."""
        used = [part for each in self._functions for name, part in parts_of(each) if name != "bases"]
        objects = [*self._inputs(), *used, *itertools.chain.from_iterable(self._views)]
        return objects, [*map(len, self._large), *map(_array_token, self._arrays)]

    def mark(self) -> None:
        """Note how the state is now, for `has_changed`."""
        self._objects, self._values = self._look()

    def has_changed(self) -> bool:
        objects, values = self._look()
        is_same = len(objects) == len(self._objects) and all(map(operator.is_, objects, self._objects))
        return not is_same or values != self._values


def has_attributes(value: Any) -> bool:
    """Whether it is an instance with a `__dict__`, as opposed to a class, a function or a module."""
    return bool(type(value).__dictoffset__) and not isinstance(value, type | types.FunctionType | types.ModuleType)


def _array_token(array: Any) -> object:
    if isinstance(array, np.ndarray):
        return array.tobytes()
    # What another process writes leaves the version as it is.
    is_small_and_shared = is_dense_tensor(array) and array.nbytes <= _SMALL_ARRAY and array.is_shared()
    return array.tolist() if is_small_and_shared else tensor_version(array)
