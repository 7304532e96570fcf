"""`autotune.watch()`: time a DataLoader, any other iterable, or a function that returns a batch."""

import contextlib
import copy
import functools
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import wrapt
from torch.utils.data import DataLoader

from autotune.config.errors import ConfigError
from autotune.config.settings import Settings
from autotune.live_run.run import LiveRun, current_run, started_runs
from autotune.live_run.watched_loader import WatchedLoader
from autotune.loading.boosts import install_boosts
from autotune.loading.hooks import Layer, in_training_process, register
from autotune.profiles.identity import LoaderId, LoaderInfo

_wrappers = weakref.WeakSet[Any]()
_NAMED = (types.FunctionType, types.MethodType, types.GeneratorType)


class WatchedSource(WatchedLoader):
    """Times the batches of one source. Those that are taken without gradients, as in validation, have their own."""

    is_loader = False

    def __init__(self, run: LiveRun, info: LoaderInfo) -> None:
        super().__init__(run, info, Settings(batch_size=None))
        self.timer.set_settings(self.current)

    def take_from(self, source: Any, fetch: Callable[[], Any]) -> Any:
        """Return `fetch()`, which gives the source's next batch."""
        assert self.timer.profiler
        if not self.timer.is_open:
            self.timer.begin(lambda: None)
        outer, self._run.is_in_source = self._run.is_in_source, True
        try:
            return self.timer.take(functools.partial(self.timer.profiler.load, source, fetch))
        finally:
            self._run.is_in_source = outer


def _entry_for(source: Any) -> WatchedSource | None:
    """Return what times this source now. Sources of one name share it, as a script may make a new one in each epoch."""
    if not (in_training_process() and (run := current_run())):
        return None
    named = source.func if isinstance(source, functools.partial) else source
    name = named.__name__ if isinstance(named, _NAMED) else type(named).__name__
    return run.source_entry(LoaderId(name, False, torch.is_grad_enabled()), WatchedSource)


def _take(source: Any, fetch: Callable[[], Any]) -> Any:
    entry = _entry_for(source)
    return entry.take_from(source, fetch) if entry else fetch()


class _Proxy(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Passes for the object that it wraps. A saved copy is of that object alone, and opens without autotune."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return next, (iter([self.__wrapped__]),)

    def __copy__(self) -> Any:
        return watched_source(copy.copy(self.__wrapped__))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return watched_source(copy.deepcopy(self.__wrapped__, memo))


class _Function(_Proxy):
    """Something that is called for each batch."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return _take(self.__wrapped__, functools.partial(self.__wrapped__, *arguments, **options))


def _watched_function(function: types.FunctionType) -> Any:
    """Wrap a plain function in another, which can be a method and be pickled by its name as well."""

    @functools.wraps(function)
    def watched(*arguments: Any, **options: Any) -> Any:
        return _take(function, functools.partial(function, *arguments, **options))

    _wrappers.add(watched)
    return watched


class _Iterator(_Proxy):
    """An iterator, whose batches count as those of `source`."""

    def __init__(self, iterator: Iterator[Any], source: Any) -> None:
        super().__init__(iterator)
        self._self_source, self._self_next = source, functools.partial(next, iterator)

    def __iter__(self) -> Iterator[Any]:
        iterator = iter(self.__wrapped__)  # which may rewind it
        return self if iterator is self.__wrapped__ else _Iterator(iterator, self._self_source)

    def __next__(self) -> Any:
        return _take(self._self_source, self._self_next)


class _Iterable(_Proxy):
    def __iter__(self) -> Iterator[Any]:
        source, entry = self.__wrapped__, _entry_for(self.__wrapped__)
        return _Iterator(entry.timer.begin(lambda: iter(source)) if entry else iter(source), source)


class _CallableIterable(_Iterable, _Function):
    pass


# Watched DataLoaders and their datasets, by id. A framework that builds a loader anew keeps its dataset.
_marked = weakref.WeakValueDictionary[int, Any]()


def _iterate(loader: Any, real: Callable[[], Any]) -> Any:
    """Handle `iter(loader)`: time a watched DataLoader, unless a live run does that already."""
    if id(loader) not in _marked and id(loader.dataset) not in _marked:
        return real()
    is_timed = any(run.is_starting(loader) for run in started_runs())
    return run.iterate(loader, real) if not is_timed and (run := current_run()) else real()


def _mark(loader: DataLoader[Any]) -> None:
    for each in (loader, loader.dataset):
        with contextlib.suppress(TypeError):  # a list has no weak references
            _marked[id(each)] = each
    install_boosts()
    register(Layer.WATCH, _iterate)


def watched_source(source: Any) -> Any:
    """Return what times the source: a DataLoader itself, or else a proxy. Raises ConfigError if it gives no batches."""
    if issubclass(type(source), _Proxy):
        return source
    if isinstance(source, types.FunctionType):
        return source if source in _wrappers else _watched_function(source)
    if isinstance(source, DataLoader):
        _mark(source)
        return source
    if isinstance(source, Iterator):
        return _Iterator(source, source)
    if isinstance(source, Iterable) or hasattr(type(source), "__getitem__"):
        return _CallableIterable(source) if callable(source) else _Iterable(source)
    if callable(source):
        return _Function(source)
    raise ConfigError(f"watch() needs an iterable, or a function that returns a batch, not {type(source).__name__}.")
