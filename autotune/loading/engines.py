"""Engines: each starts and stops the workers of one kind of loader, with settings other than its own.

To support a new kind of loader, subclass `Engine` and return it from `engine_for`.
"""

import contextlib
import dataclasses
import functools
import multiprocessing
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from autotune.config.knobs import LOADER_KNOBS
from autotune.config.settings import Settings, WorkerInit, with_knobs
from autotune.loading.building import inner_loader
from autotune.loading.isolation import freezing_garbage
from autotune.loading.torch_internals import end_workers_at_exit, index_sampler, kill_workers, workers_of

Build = Callable[[Settings], Any]
_SIGKILL = 9  # what the kernel sends when memory runs out


class _SamplerProxy:
    """Stands in for a loader's sampler, and yields whatever `indices` is set to."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.indices: Iterable[Any] = ()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        # Read anew for each index: some loaders keep one iterator for all their epochs.
        return next(iter(self.indices))


@functools.cache
def _without_finalizer(cls: type) -> type:
    return type(cls.__name__, (cls,), {"__del__": lambda self: None, "__module__": cls.__module__})


def copy_loader(loader: Any) -> Any:
    """Return a shallow copy of a loader. It does not run the class's `__del__`, which may delete the loader's data."""
    cls: Any = type(loader)
    clone: Any = object.__new__(_without_finalizer(cls) if hasattr(cls, "__del__") else cls)
    vars(clone).update(vars(loader))
    return clone


class Engine:
    """Runs a copy of a stock DataLoader with other settings, and leaves the user's loader alone.

    Without `settings`, the copy keeps the loader's own. With `build`, the loader is made anew by `build(settings)`. The
    static methods act on the user's loader itself.

    A subclass for a loader with an iterator of its own overrides the methods that know only torch's: `_iterate`,
    `workers`, `stop`, `kill`, `end_workers` and `detach_unfinished_iterator`. One for a loader that saves its position
    overrides `_copy`, `takes_indices` and `required_workers`.
    """

    fixed: tuple[str, ...] = ()  # the knobs that this kind of loader cannot change
    has_processes = True  # workers are processes, each with its own copy of the dataset
    freezes_garbage = True  # in its workers. That also makes them quicker, so the script's own go without

    def __init__(self, loader: Any, settings: Settings | None = None, build: Build | None = None) -> None:
        self._iterators: list[weakref.ref[Any]] = []
        self._iterator: Iterator[Any] = iter(())
        self._starting, self.is_built = False, build is not None
        # Is called with the loader, for a block in which its workers may start.
        self.around_start: Callable[[Any], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
        with self._starting_workers():
            self._outer = build(settings) if build and settings else self._copy(loader, settings)
        self.loader = inner_loader(self._outer)
        self.sampler = index_sampler(self.loader)
        self._sampler_proxy = _SamplerProxy(self.sampler)
        if self.takes_indices(self.loader):
            vars(self.loader)["sampler" if self.loader.batch_sampler is None else "batch_sampler"] = self._sampler_proxy

    @staticmethod
    def takes_indices(loader: Any) -> bool:
        """Whether the loader can be told which indices to load, and delivers their batches in that order."""
        return not isinstance(loader.dataset, IterableDataset) and getattr(loader, "in_order", True)

    @staticmethod
    def retune(loader: Any, settings: Settings) -> None:
        """Change the knobs of an existing loader in place. Its batch size stays."""
        init, settings = WorkerInit.of(loader), with_knobs(settings)
        timeout = loader.timeout or init.timeout
        init = dataclasses.replace(init, threads=settings.worker_threads, boosts=settings.boosts, timeout=timeout)
        # Written past `__setattr__`, which refuses persistence once a loader is constructed.
        vars(loader).update(
            {knob: getattr(settings, knob) for knob in LOADER_KNOBS if knob != "batch_size"},
            timeout=timeout if settings.num_workers else 0,
            worker_init_fn=init,
            _iterator=None,
        )
        if settings.num_workers and init.multiprocessing_context:
            loader.multiprocessing_context = init.multiprocessing_context

    @staticmethod
    def required_workers(loader: Any) -> int | None:
        """Return the worker count that the loader must keep for now, or None if any will do."""
        return None

    @staticmethod
    def end_workers(loader: Any) -> None:
        """End a loader's persistent workers, so that its next epoch starts new ones."""
        if loader._iterator is not None:
            loader._iterator._shutdown_workers()
        loader._iterator = None

    @staticmethod
    def detach_unfinished_iterator(loader: Any) -> None:
        """Let the next `iter()` start new workers if a loop still reads the present ones.

        A persistent loader has only one iterator, and a second `iter()` would rewind it.
        """
        is_open = loader._iterator is not None and loader._iterator._rcvd_idx < loader._iterator._send_idx
        if is_open and sys.getrefcount(loader._iterator) > 2:  # the loader's own, and this call's
            loader._iterator = None

    @staticmethod
    def draw_as_if_restarted(loader: Any) -> None:
        """Draw the random number that starting workers would have drawn as their seed.

        The sampler draws its order next. So persistent workers get the order that restarted ones would have had.
        """
        if loader._iterator is not None:
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)

    @staticmethod
    def set_start_method(loader: Any, method: str) -> None:
        """Set the loader's multiprocessing start method, which torch refuses while it has no workers."""
        loader._DataLoader__multiprocessing_context = multiprocessing.get_context(method)

    @staticmethod
    def multiprocessing_context(loader: Any) -> Any:
        """Return the context that the loader's workers are started in, or would be if it had any."""
        # By name, as asking for the default would fix it, and the script may still want to set it.
        method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
        wanted = loader.multiprocessing_context or WorkerInit.of(loader).multiprocessing_context or method
        return multiprocessing.get_context(wanted) if isinstance(wanted, str) else wanted

    def _copy(self, loader: Any, settings: Settings | None) -> Any:
        """Return a shallow copy of the loader, without its workers, and with `settings` if they are given."""
        clone = copy_loader(loader)
        clone._iterator = None
        if settings:
            self.retune(clone, settings)
        return clone

    def _iterate(self) -> Iterator[Any]:
        """Start a pass over the copy, and return its iterator."""
        # Bypass a subclass's own `__iter__`, as this is called from inside it.
        return DataLoader.__iter__(self._outer)

    def start(self, indices: Iterator[Any] | None = None) -> None:
        """Begin an epoch. A loader that takes indices loads `indices` in place of its sampler's."""
        self._sampler_proxy.indices = indices or ()
        with kill_workers_on_error(), self._starting_workers(), self.around_start(self.loader):
            self._iterator = iter(self._outer) if self.is_built else self._iterate()
        if not self.is_built:
            self._iterators = [weakref.ref(self._iterator)]
            end_workers_at_exit(self._iterator)
        self._starting = self.is_built

    def __next__(self) -> Any:
        try:
            return self._next()
        except RuntimeError as error:
            if dead := [worker for worker in self.workers() if worker.exitcode]:
                self.kill()  # torch has raised from a signal handler, and may now be unable to end the others
            # torch learns the signal only for its own children, and not for a forkserver's.
            if killed := [worker for worker in dead if worker.exitcode == -_SIGKILL]:
                raise RuntimeError(f"DataLoader worker (pid {killed[0].pid}) is killed by signal: Killed") from error
            raise

    def _next(self) -> Any:
        if not self._starting:
            return next(self._iterator)
        self._starting = False
        # A wrapper that is a generator starts its workers only now.
        with self._starting_workers(), self.around_start(self.loader):
            return next(self._iterator)

    @property
    def iterator(self) -> Any:
        return self._iterator

    def workers(self) -> list[Any]:
        """Return the `multiprocessing.Process` of each running worker."""
        return [worker for iterator in _running(self._iterators) for worker in workers_of(iterator)]

    def stop(self) -> None:
        """End the workers in torch's own way."""
        for iterator in _running(self._iterators):
            iterator._shutdown_workers()
        self._iterator = iter(())

    def kill(self) -> None:
        """Kill the workers, for when they would not stop if asked."""
        for iterator in _running(self._iterators):
            kill_workers(iterator)

    @contextlib.contextmanager
    def _starting_workers(self) -> Iterator[None]:
        """Fork safely in the block, and record the iterators that a built loader starts, as a wrapper may hide them."""
        with contextlib.ExitStack() as stack:
            if self.freezes_garbage:
                stack.enter_context(freezing_garbage())
            if self.is_built:
                stack.enter_context(_recording_iterators(self._iterators))
            yield


def seeded_generator(seed: int) -> torch.Generator:
    """Return a generator for a DataLoader, which draws from it on the default device."""
    return torch.Generator(torch.get_default_device()).manual_seed(seed)


def template_of(build: Build, settings: Settings) -> Any:
    """Call `build`, and return the DataLoader in the result or None. Workers that it started are stopped."""
    iterators: list[weakref.ref[Any]] = []
    with _recording_iterators(iterators):
        loader = inner_loader(build(settings))
    for iterator in _running(iterators):
        iterator._shutdown_workers()
    return loader


@contextlib.contextmanager
def kill_workers_on_error() -> Iterator[None]:
    """If the block raises, kill the workers that it started. A kept traceback would keep them alive."""
    iterators: list[weakref.ref[Any]] = []
    try:
        with _recording_iterators(iterators):
            yield
    except BaseException:
        for iterator in _running(iterators):
            kill_workers(iterator)
        raise


def _running(iterators: list[weakref.ref[Any]]) -> list[Any]:
    return [iterator for reference in iterators if not getattr(iterator := reference(), "_shutdown", True)]


@contextlib.contextmanager
def _recording_iterators(iterators: list[weakref.ref[Any]]) -> Iterator[None]:
    """Add a weak reference to `iterators` for each DataLoader iterator that is created in the block."""
    base: Any = _BaseDataLoaderIter
    real = base.__init__

    def init(iterator: Any, *arguments: Any) -> None:
        real(iterator, *arguments)
        iterators[:] = [*(each for each in iterators if each() is not None), weakref.ref(iterator)]

    base.__init__ = init
    try:
        yield
    finally:
        base.__init__ = real


STATEFUL_MODULE = "torchdata.stateful_dataloader"


def _stateful_class() -> Any:
    """Return torchdata's StatefulDataLoader, or None if the script has not imported it."""
    return getattr(sys.modules.get(STATEFUL_MODULE), "StatefulDataLoader", None)


class StatefulEngine(Engine):
    """The engine of torchdata's StatefulDataLoader, whose position can be saved and restored."""

    @staticmethod
    def takes_indices(loader: Any) -> bool:
        return False  # its state includes that of its own sampler

    @staticmethod
    def required_workers(loader: Any) -> int | None:
        """Return the worker count of a loaded checkpoint, which restores only with that count."""
        if not (state := loader.next_iter_state):
            return None
        return len(state.get("_snapshot", {}).get("_worker_snapshots", ()))

    @staticmethod
    def end_workers(loader: Any) -> None:
        loader._initial_iter_for_state_dict = False
        Engine.end_workers(loader)

    @staticmethod
    def draw_as_if_restarted(loader: Any) -> None:
        """Do nothing, as this loader's sampler has a generator of its own."""

    def _copy(self, loader: Any, settings: Settings | None) -> Any:
        """Copy the loader. Without new settings, the copy takes over a loaded checkpoint and a started iterator."""
        clone, self._original = copy_loader(loader), weakref.ref(loader)
        # A loaded checkpoint, and the iterator that `state_dict()` made, serve one pass with its own workers.
        for each in (loader, clone) if settings else (loader,):
            each.next_iter_state, each._initial_iter_for_state_dict = None, False
        if not clone._initial_iter_for_state_dict:
            clone._iterator = None
        if settings:
            self.retune(clone, settings)
        return clone

    def _iterate(self) -> Iterator[Any]:
        iterator: Iterator[Any] = _stateful_class().__iter__(self._outer)
        if (original := self._original()) is not None:
            original._iterator = iterator  # which the script's `state_dict()` asks
        return iterator


class ThreadedEngine(Engine):
    """The engine of a loader whose workers are threads, as MONAI's can be."""

    fixed = ("persistent_workers", "worker_threads")
    has_processes = False

    @staticmethod
    def retune(loader: Any, settings: Settings) -> None:
        # The workers share this process's thread pools, and must leave them alone.
        Engine.retune(loader, dataclasses.replace(settings, worker_threads=None, persistent_workers=False))

    @staticmethod
    def multiprocessing_context(loader: Any) -> Any:
        """Return the default context for processes, in place of the loader's own, which makes threads."""
        return multiprocessing.get_context()

    def workers(self) -> list[Any]:
        return []


def engine_for(loader: Any) -> type[Engine]:
    """Return the engine class for this kind of loader."""
    if isinstance(loader, _stateful_class() or ()):
        return StatefulEngine
    worker = getattr(loader.multiprocessing_context, "Process", None)
    return ThreadedEngine if isinstance(worker, type) and issubclass(worker, threading.Thread) else Engine


def spawns_workers(loader: Any) -> bool:
    """Whether each of the loader's workers is a new Python process, which first imports torch and the script."""
    engine = engine_for(loader)
    return engine.has_processes and bool(engine.multiprocessing_context(loader).get_start_method() == "spawn")
