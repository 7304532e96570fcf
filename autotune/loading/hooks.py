"""The only place where autotune wraps torch's functions to see a script's loaders and its training steps."""

import contextlib
import enum
import functools
import itertools
import multiprocessing
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import wrapt
from torch.utils.data import DataLoader

from autotune.config.settings import Settings
from autotune.loading.borrowed import ForwardingIterator, as_borrowed_loader
from autotune.loading.engines import STATEFUL_MODULE
from autotune.loading.torch_internals import ITERATOR_CLASSES, in_worker

# Takes a loader and a function that makes its real iterator, and returns the iterator to use.
Hook = Callable[[Any, Callable[[], Any]], Any]


class Layer(enum.IntEnum):
    """The hooks that `iter(loader)` passes through, outermost first, whatever order they were registered in."""

    SEARCH = enum.auto()  # puts a search's feed in the loader's place
    LIVE_RUN = enum.auto()  # times the loader, and may put its own iterator in place
    PROFILE = enum.auto()  # gives the loader its profile's settings, under `autotune run`
    WATCH = enum.auto()  # times a loader that was given to `watch()`, if no live run does
    SAFEGUARDS = enum.auto()  # takes back the settings that are not safe
    BOOSTS = enum.auto()  # starts the workers with their boosts


class InternalLoader(DataLoader[Any]):
    """A loader that autotune makes for its own checks. Only the boosts' hook sees it."""


_hooks: dict[Layer, Hook] = {}
_thread = threading.local()  # `loader`: the one that this thread is starting


def register(layer: Layer, hook: Hook) -> None:
    """Call `hook` whenever a loader starts iterating."""
    _hooks[layer] = hook
    _wrap_loaders()


def is_registered(layer: Layer) -> bool:
    return layer in _hooks


def in_training_process() -> bool:
    """Whether the caller is not a DataLoader worker. `get_worker_info()` cannot tell that if workers are threads."""
    return not multiprocessing.current_process().daemon and not in_worker()


@contextlib.contextmanager
def starting(loader: Any) -> Iterator[None]:
    """Say that `iter(loader)` is under way in the block, so that an iterator for it is not taken to be borrowed."""
    outer, _thread.loader = getattr(_thread, "loader", None), loader
    try:
        yield
    finally:
        _thread.loader = outer


@functools.cache
def _wrap_loaders() -> None:
    """Send all that starts a pass through the hooks: `iter(loader)`, and the creation of torch's iterators."""

    def wrap_stateful(module: Any) -> None:
        _wrap_method(module.StatefulDataLoader, "__iter__", Layer.SEARCH, Layer.SAFEGUARDS)
        # It has iterators of its own. `state_dict()` creates one too, so its settings must be final by then.
        _wrap_method(module.StatefulDataLoader, "_get_iterator", Layer.PROFILE, Layer.BOOSTS)

    _wrap_method(DataLoader, "__iter__", Layer.SEARCH, Layer.SAFEGUARDS)
    for cls in ITERATOR_CLASSES:
        _wrap_iterator(cls)
    wrapt.register_post_import_hook(wrap_stateful, STATEFUL_MODULE)


def _through_hooks(loader: Any, real: Callable[[], Any], first: Layer, last: Layer) -> Any:
    """Return the iterator that the hooks from `first` to `last` make of the one that `real` creates."""
    is_users = in_training_process() and not isinstance(loader, InternalLoader)
    for layer in sorted(_hooks, reverse=True):
        if first <= layer <= last and (is_users or layer is Layer.BOOSTS):
            real = functools.partial(_hooks[layer], loader, real)
    with starting(loader):
        return real()


def _wrap_method(cls: Any, name: str, first: Layer, last: Layer) -> None:
    """Send a method of a loader class through the hooks from `first` to `last`."""
    real = getattr(cls, name)

    @functools.wraps(real)
    def method(loader: Any) -> Any:
        return _through_hooks(loader, functools.partial(real, loader), first, last)

    setattr(cls, name, method)


def _wrap_iterator(cls: Any) -> None:
    """Send the creation of one of torch's iterators through the hooks that its loader has not passed yet."""
    real = cls.__init__

    @functools.wraps(real)
    def init(iterator: Any, loader: Any) -> None:
        owner, is_borrowed = loader, loader is not getattr(_thread, "loader", None)
        if is_borrowed and (not in_training_process() or (loader := as_borrowed_loader(owner)) is None):
            real(iterator, owner)
            return

        def create() -> Any:
            real(iterator, loader)
            return iterator

        made = _through_hooks(loader, create, Layer.SEARCH if is_borrowed else Layer.BOOSTS, Layer.BOOSTS)
        if made is not iterator:
            ForwardingIterator.turn(iterator, made)

    cls.__init__ = init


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
