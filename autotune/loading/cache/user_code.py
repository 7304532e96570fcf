"""The places of `cache: all`: `__getitem__`, the user's other functions, and the start of a chain of transforms."""

import functools
import hashlib
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import Dataset

from autotune.loading.cache.calls import Call, CallCache
from autotune.loading.cache.deferred import origin_of
from autotune.loading.cache.encoding import Unkeepable
from autotune.loading.cache.files import Files, as_path, stamp_of
from autotune.loading.cache.patches import Patch, Patches
from autotune.loading.cache.places import Place, WatchedState
from autotune.loading.cache.state import arguments_digest, has_attributes, inputs_of_method
from autotune.loading.objects import as_written, globals_in, is_user_code, names_in

_MAX_PATH = 4096
_CHAIN_BUILTINS = {"len", "isinstance", "tuple"}
_MAX_LINKS = 32


def _chain_attribute(kind: type) -> tuple[str, str] | None:
    """Return the method and the attribute of a class that only applies a list of transforms in turn, or None.

    Such a method names nothing but that list. It is tried on two transforms that do nothing but leave their marks.
    """
    if (kind.__module__, kind.__name__) == ("monai.transforms.compose", "Compose"):
        return "__call__", "transforms"
    name = "forward" if "forward" in vars(kind) else "__call__"
    if not inspect.isfunction(method := vars(kind).get(name)) or method.__closure__:
        return None
    names, of_globals = set(names_in(method.__code__)) - _CHAIN_BUILTINS, set(globals_in(method.__code__))
    if len(names) != 1 or names & of_globals or not of_globals.isdisjoint(method.__globals__):
        return None
    texts = ["" for _ in range(max(1, method.__code__.co_argcount - 1))]  # one for each of its arguments

    def marking(mark: str) -> Callable[..., Any]:
        return lambda *given: given[0] + mark if len(texts) == 1 else tuple(text + mark for text in given)

    try:
        result = method(types.SimpleNamespace(**dict.fromkeys(names, (marking("a"), marking("b")))), *texts)
    except Exception:
        return None
    return (name, names.pop()) if type(result) in (str, tuple) and result == marking("ab")(*texts) else None


def _with_links(chain: Any, attribute: str, links: list[Any]) -> Any:
    """Return a shallow copy of a chain that has other transforms."""
    clone = object.__new__(type(chain))
    vars(clone).update(vars(chain), **{attribute: links})
    return clone


class UserPlaces:
    """Finds the places among `objects`, which are all that the dataset holds, with their paths."""

    def __init__(self, cache: CallCache, patches: Patches, dataset_id: bytes, objects: list[tuple[str, Any]]) -> None:
        self._cache, self._patches, self._dataset_id, self._dataset = cache, patches, dataset_id, objects[0][1]
        self._objects = {id(value): (as_written(path), value) for path, value in reversed(objects)}  # nearest paths
        self.states: dict[tuple[str, int], WatchedState] = {}  # by place and owner
        self.has_chain = False

    def _call(
        self,
        place: Place,
        owner: Any,
        inputs: Callable[[], Any],
        arguments: Any,
        options: Any,
        *,
        is_chain: bool = False,
    ) -> Call:
        """Identify a call. `inputs()` returns the function that lists what it reads.

        Only a chain may be given a deferred image. Any other function may be there to draw on it.
        """
        files: Files = {}
        parts, images, decoding = [], [], (0.0, 0)
        for each in (*arguments, *options.values()):
            if is_chain and (origin := origin_of(each)):
                images.append((each, each.mode, each.size))
                origin.is_claimed, decoding = True, (origin.seconds, len(each.mode) * each.width * each.height)
                files |= origin.call.files
                each = origin.call.key, repr(each.info)
            parts.append(hashlib.sha256(each).digest() if type(each) is bytes else each)
        named = self._dataset_id, place.name, self._objects[id(owner)][0], parts, list(options)

        def key() -> bytes | None:
            try:
                return arguments_digest(named)
            except Unkeepable:
                return None

        def further_files() -> Files:
            """Stamp the arguments that may be paths, as native code reads without being seen."""
            return {path: stamp_of(path) for path in map(as_path, parts) if path and len(path) < _MAX_PATH}

        if (state := self.states.get((place.name, id(owner)))) is None:
            state = self.states[place.name, id(owner)] = WatchedState(inputs(), self._cache.store, place, self._patches)
        before = key()

        def has_same_arguments() -> bool:
            return key() == before and all((image.mode, image.size) == (mode, size) for image, mode, size in images)

        return Call(before, files, state, further_files, has_same_arguments, decoding)

    def caching_function(self, function: types.FunctionType) -> Callable[..., Any]:
        """Wrap a function of the user's, or a static method."""
        place = self._cache.place(function.__qualname__, is_reader=False)
        self._objects.setdefault(id(function), (function.__qualname__, function))

        @functools.wraps(function)
        def wrapper(*arguments: Any, **options: Any) -> Any:
            def describe() -> Call:
                return self._call(place, function, lambda: lambda: [function], arguments, options)

            return self._cache.answer(place, describe, lambda: function(*arguments, **options))

        return wrapper

    def _caching_method(self, method: types.FunctionType) -> Callable[..., Any]:
        """Wrap a method. Its calls are kept for the objects that the dataset held from the start."""
        place = self._cache.place(method.__qualname__, is_reader=False)

        @functools.wraps(method)
        def wrapper(owner: Any, /, *arguments: Any, **options: Any) -> Any:
            if id(owner) not in self._objects:
                return method(owner, *arguments, **options)

            def inputs() -> Any:
                with self._patches.lifted():
                    return inputs_of_method(method, owner)

            def describe() -> Call:
                return self._call(place, owner, inputs, arguments, options)

            return self._cache.answer(place, describe, lambda: method(owner, *arguments, **options))

        return wrapper

    def _caching_chain(self, method: types.FunctionType, attribute: str) -> Callable[..., Any]:
        """Wrap the method of a chain. Each start of it is a place, inside the next longer one."""

        def apply(chain: Any, count: int, longest: int, arguments: Any) -> Any:
            """Apply the first `count` transforms, of which up to `longest` may come from the store."""
            links = list(vars(chain)[attribute][:count])
            places = ((length, self._start_of(chain, links, length)) for length in range(longest, 0, -1))
            length, place = next(((length, each) for length, each in places if not each.tally.rejected), (0, None))

            def kept_links() -> list[Any]:
                return list(vars(chain)[attribute][:length])

            def start(*given: Any) -> Any:
                def describe() -> Call:
                    assert place
                    return self._call(place, chain, lambda: kept_links, given, {}, is_chain=True)

                assert place
                return self._cache.answer(place, describe, lambda: apply(chain, length, length - 1, given))

            return method(_with_links(chain, attribute, [start, *links[length:]] if place else links), *arguments)

        @functools.wraps(method)
        def wrapper(chain: Any, /, *arguments: Any, **options: Any) -> Any:
            links = vars(chain).get(attribute)
            is_unusual = options or vars(chain).get("_lazy", False) is not False or vars(chain).get("unpack_items")
            if is_unusual or id(chain) not in self._objects or not isinstance(links, list | tuple):
                return method(chain, *arguments, **options)
            return apply(chain, len(links), min(len(links), _MAX_LINKS), arguments)

        return wrapper

    def _start_of(self, chain: Any, links: list[Any], length: int) -> Place:
        """Return the place for the first `length` transforms of a chain."""
        last = getattr(links[length - 1], "__name__", type(links[length - 1]).__name__)
        return self._cache.place(f"{self._objects[id(chain)][0]}[:{length}], up to {last}", is_reader=False)

    def patches(self) -> Iterator[Patch]:
        """Yield a patch for each method of the dataset's objects that is a place."""
        instances = [value for _, value in self._objects.values() if has_attributes(value)]
        kinds = dict.fromkeys(base for each in instances for base in type(each).__mro__[:-1])
        datasets = {type(each) for each in instances if isinstance(each, Dataset) or each is self._dataset}
        getters = [inspect.getattr_static(kind, "__getitem__", None) for kind in datasets]
        for kind in kinds:
            chain = _chain_attribute(kind)
            for name, member in list(vars(kind).items()):
                is_users = is_user_code(kind) and (name == "__call__" or not name.startswith("__"))
                if chain and name == chain[0]:
                    self.has_chain = True
                    yield Patch(kind, name, member, self._caching_chain(member, chain[1]))
                elif is_users and isinstance(member, staticmethod) and is_plain_function(member.__func__):
                    function: Any = member.__func__
                    yield Patch(kind, name, member, staticmethod(self.caching_function(function)))
                elif is_plain_function(member) and (is_users or _is_own_getter(kind, member, getters)):
                    yield Patch(kind, name, member, self._caching_method(member))


def _is_own_getter(kind: type, member: Any, getters: list[Any]) -> bool:
    """Whether it is the `__getitem__` of a dataset, and not of one of torch's wrappers around others."""
    return any(member is each for each in getters) and not kind.__module__.startswith("torch.")


def is_plain_function(value: Any) -> bool:
    """Whether it is a Python function that gives its result when it is called."""
    return inspect.isfunction(value) and not (inspect.isgeneratorfunction(value) or inspect.iscoroutinefunction(value))
