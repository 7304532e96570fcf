"""The only place where autotune wraps torch's functions to see a script's loaders and its training steps."""

import enum
import functools
import itertools
import multiprocessing
import threading
from collections.abc import Callable
from typing import Any

import torch
import wrapt
from torch.utils.data import DataLoader

from autotune.config.settings import Settings
from autotune.loading.engines import STATEFUL_MODULE
from autotune.loading.torch_internals import in_worker

# Takes a loader and a function that makes its real iterator, and returns the iterator to use.
Hook = Callable[[Any, Callable[[], Any]], Any]


class Layer(enum.IntEnum):
    """The hooks that `iter(loader)` passes through, outermost first, whatever order they were registered in."""

    SEARCH = enum.auto()  # puts a search's feed in the loader's place
    LIVE_RUN = enum.auto()  # times the loader, and may put its own iterator in place
    PROFILE = enum.auto()  # gives the loader its profile's settings, under `autotune run`
    SAFEGUARDS = enum.auto()  # takes back the settings that are not safe
    BOOSTS = enum.auto()  # starts the workers with their boosts


class InternalLoader(DataLoader[Any]):
    """A loader that autotune makes for its own checks. Only the boosts' hook sees it."""


_hooks: dict[Layer, Hook] = {}


def register(layer: Layer, hook: Hook) -> None:
    """Call `hook` whenever a loader starts iterating."""
    _hooks[layer] = hook
    _wrap_loaders()


def is_registered(layer: Layer) -> bool:
    return layer in _hooks


def in_training_process() -> bool:
    """Whether the caller is not a DataLoader worker. `get_worker_info()` cannot tell that if workers are threads."""
    return not multiprocessing.current_process().daemon and not in_worker()


@functools.cache
def _wrap_loaders() -> None:
    """Send the methods that start a pass through the dispatcher, for DataLoader and StatefulDataLoader."""

    def wrap_class(cls: Any, first_layer: Layer) -> None:
        _wrap(cls, "__iter__", Layer.SEARCH, Layer.SAFEGUARDS)
        _wrap(cls, "_get_iterator", first_layer, Layer.BOOSTS)

    wrap_class(DataLoader, Layer.BOOSTS)
    # A stateful loader also starts its workers in `state_dict()`, so its settings must be final by then.
    wrapt.register_post_import_hook(
        lambda module: wrap_class(module.StatefulDataLoader, Layer.PROFILE), STATEFUL_MODULE
    )


def _wrap(cls: Any, name: str, first: Layer, last: Layer) -> None:
    """Send a method of a loader class through the hooks from `first` to `last`."""
    real = getattr(cls, name)

    @functools.wraps(real)
    def method(loader: Any) -> Any:
        is_users = in_training_process() and not isinstance(loader, InternalLoader)
        call = functools.partial(real, loader)
        for layer in sorted(_hooks, reverse=True):
            if first <= layer <= last and (is_users or layer is Layer.BOOSTS):
                call = functools.partial(_hooks[layer], loader, call)
        return call()

    setattr(cls, name, method)


class CallHook:
    """Calls listeners after each call of one of torch's functions, or with `is_before` just before it.

    The function is wrapped only while there are listeners, so that the rest of training pays nothing.
    """

    def __init__(self, owner: Any, name: str, *, is_before: bool = False) -> None:
        self._owner, self._name, self._is_before = owner, name, is_before
        self._listeners: list[Callable[[], None]] = []
        self._wrapper: Any = None

    def add(self, listener: Callable[[], None]) -> None:
        """Call `listener` at each call of the function, which is wrapped when the first listener is added."""
        self._listeners.append(listener)
        if self._wrapper:
            return
        real = getattr(self._owner, self._name)

        @functools.wraps(real)
        def wrapper(*arguments: Any, **options: Any) -> Any:
            if self._is_before:
                self._tell_listeners()
                return real(*arguments, **options)
            result = real(*arguments, **options)
            self._tell_listeners()
            return result

        self._wrapper = wrapper
        setattr(self._owner, self._name, wrapper)

    def _tell_listeners(self) -> None:
        if not torch.compiler.is_compiling():
            for each in list(self._listeners):
                each()

    def remove(self, listener: Callable[[], None]) -> None:
        """Stop calling `listener`. With the last one the function is unwrapped, unless others have wrapped it."""
        self._listeners.remove(listener)
        if not self._listeners and getattr(self._owner, self._name) is self._wrapper:
            setattr(self._owner, self._name, self._wrapper.__wrapped__)
            self._wrapper = None

    def add_once(self, listener: Callable[[], None], after_calls: int = 1) -> None:
        """Call `listener` one time, when the function has been called `after_calls` times."""
        calls = itertools.count(1)

        def count() -> None:
            if next(calls) == after_calls:
                self.remove(count)
                listener()

        self.add(count)


BACKWARD_HOOK = CallHook(torch.autograd, "backward")
GRAD_HOOK = CallHook(torch.autograd, "grad")
OPTIMIZER_HOOK = CallHook(torch.optim.Optimizer, "__init__")


def apply_step_threads(settings: Settings) -> None:
    """Set the training process's threads from inside a loader.

    torch keeps that count for each Python thread. If a prefetching thread reads the loader, the count is set again in
    the thread that next calls `backward()`.
    """
    settings.apply_threads()
    if threading.current_thread() is not threading.main_thread():
        BACKWARD_HOOK.add_once(settings.apply_threads)
