"""The engine of torch's own DataLoader, and of subclasses that iterate as it does."""

import contextlib
import copy
import dataclasses
import multiprocessing
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from autotune.config.settings import Settings
from autotune.config.threads import WorkerInit
from autotune.loading.building import inner_loader
from autotune.loading.torch_internals import index_sampler, kill_workers

Build = Callable[[Settings], Any]
_SIGKILL = 9  # what the kernel sends when memory runs out


class _SamplerProxy:
    """Stands in for a loader's sampler, and gives the indices that were lent to the engine."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.indices: Iterable[Any] = ()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        # Read anew for each index: some loaders keep one iterator for all their epochs.
        while True:
            try:
                yield next(iter(self.indices))
            except StopIteration:
                return


class Engine:
    """Runs a copy of the user's loader with other settings, or what `build` makes of them.

    Without `settings`, the copy has the loader's own.
    """

    fixed: tuple[str, ...] = ()  # the knobs that this kind cannot change
    has_processes = True  # each worker has its own copy of the dataset

    def __init__(self, loader: Any, settings: Settings | None = None, build: Build | None = None) -> None:
        self._pools: list[weakref.ref[Any]] = []
        self._iterator: Iterator[Any] = iter(())
        self._starting, self.built = False, build is not None
        with self._noting_pools():
            self._outer = build(settings) if build and settings else self._copy(loader, settings)
        self.loader = inner_loader(self._outer)
        self.sampler = index_sampler(self.loader)
        self._lent = _SamplerProxy(self.sampler)
        if self.lends(self.loader):
            vars(self.loader)["sampler" if self.loader.batch_sampler is None else "batch_sampler"] = self._lent

    @staticmethod
    def lends(loader: Any) -> bool:
        """Whether the loader can be given its indices, and delivers their batches in that order."""
        return not isinstance(loader.dataset, IterableDataset) and getattr(loader, "in_order", True)

    @staticmethod
    def retune(loader: Any, settings: Settings) -> None:
        """Change the knobs of a loader that a script built. Its batch size stays the script's."""
        init = loader.worker_init_fn
        init = init if isinstance(init, WorkerInit) else WorkerInit(None, init)
        workers = settings.num_workers
        # Written past `__setattr__`, which refuses persistence once a loader is constructed.
        vars(loader).update(
            num_workers=workers,
            prefetch_factor=(settings.prefetch_factor or 2) if workers else None,
            persistent_workers=bool(workers and settings.persistent_workers),
            pin_memory=settings.pin_memory,
            timeout=loader.timeout if workers else 0,
            worker_init_fn=dataclasses.replace(init, threads=settings.worker_threads, boosts=settings.boosts),
            _iterator=None,
        )

    @staticmethod
    def bound_workers(loader: Any) -> int | None:
        """The worker count that the loader must keep for now, if there is one."""
        return None

    @staticmethod
    def end_workers(loader: Any) -> None:
        """Make a persistent loader start new workers for its next pass."""
        if loader._iterator is not None:
            loader._iterator._shutdown_workers()
        loader._iterator = None

    @staticmethod
    def part_from_open_pass(loader: Any) -> None:
        """A persistent loader has one iterator, and a second `iter()` would rewind it under the loop that reads it."""
        is_open = loader._iterator is not None and loader._iterator._rcvd_idx < loader._iterator._send_idx
        if is_open and sys.getrefcount(loader._iterator) > 2:  # the loader's own, and this call's
            loader._iterator = None

    @staticmethod
    def draw_as_if_restarted(loader: Any) -> None:
        """New workers draw their seed before the sampler draws its order. So must a pass on persistent ones."""
        if loader._iterator is not None:
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)

    @staticmethod
    def start_workers_by(loader: Any, method: str) -> None:
        """Give a loader its start method, which torch refuses to one that has no workers yet."""
        loader._DataLoader__multiprocessing_context = multiprocessing.get_context(method)

    @staticmethod
    def processes(loader: Any) -> Any:
        """The multiprocessing context in which to read the loader's dataset apart from this process."""
        # By name, as asking for the default would fix it, and the script may still want to set it.
        method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
        return loader.multiprocessing_context or multiprocessing.get_context(method)

    def _copy(self, loader: Any, settings: Settings | None) -> Any:
        twin = copy.copy(loader)
        twin._iterator = None
        if settings:
            self.retune(twin, settings)
        return twin

    def _iterate(self) -> Iterator[Any]:
        # Past a subclass's own `__iter__`: the script is inside that already.
        return DataLoader.__iter__(self._outer)

    def start(self, indices: Iterator[Any] | None = None) -> None:
        """Begin a pass: over `indices`, if the loader takes any."""
        self._lent.indices = indices or ()
        with self._noting_pools():
            self._iterator = iter(self._outer) if self.built else self._iterate()
        if not self.built:
            self._pools = [weakref.ref(self._iterator)]
        self._starting = self.built

    def __next__(self) -> Any:
        try:
            return self._next()
        except RuntimeError as error:
            # torch learns the signal only for its own children, and not for a forkserver's.
            if killed := [worker for worker in self.workers() if worker.exitcode == -_SIGKILL]:
                raise RuntimeError(f"DataLoader worker (pid {killed[0].pid}) is killed by signal: Killed") from error
            raise

    def _next(self) -> Any:
        if not self._starting:
            return next(self._iterator)
        self._starting = False
        with self._noting_pools():  # a wrapper that is a generator starts its workers only now
            return next(self._iterator)

    @property
    def iterator(self) -> Any:
        return self._iterator

    def workers(self) -> list[Any]:
        """The worker processes, as multiprocessing has them."""
        return [worker for pool in _running(self._pools) for worker in pool._workers]

    def stop(self) -> None:
        for pool in _running(self._pools):
            pool._shutdown_workers()
        self._iterator = iter(())

    def kill(self) -> None:
        """End workers that would not stop when asked."""
        for pool in _running(self._pools):
            kill_workers(pool)

    def _noting_pools(self) -> contextlib.AbstractContextManager[None]:
        return _recording_iterators(self._pools) if self.built else contextlib.nullcontext()


def template_of(build: Build, settings: Settings) -> Any:
    """The DataLoader in what `build` makes, or None. Workers that its constructor started are stopped."""
    pools: list[weakref.ref[Any]] = []
    with _recording_iterators(pools):
        loader = inner_loader(build(settings))
    for pool in _running(pools):
        pool._shutdown_workers()
    return loader


@contextlib.contextmanager
def kill_workers_on_error() -> Iterator[None]:
    """If the block raises, kill the workers that it started. A traceback would keep them, as a notebook's does."""
    pools: list[weakref.ref[Any]] = []
    try:
        with _recording_iterators(pools):
            yield
    except BaseException:
        for pool in _running(pools):
            kill_workers(pool)
        raise


def _running(pools: list[weakref.ref[Any]]) -> list[Any]:
    return [pool for reference in pools if not getattr(pool := reference(), "_shutdown", True)]


@contextlib.contextmanager
def _recording_iterators(pools: list[weakref.ref[Any]]) -> Iterator[None]:
    """Note the iterators that start in the block, however deep in a wrapper."""
    base: Any = _BaseDataLoaderIter
    real = base.__init__

    def init(iterator: Any, *arguments: Any) -> None:
        real(iterator, *arguments)
        pools[:] = [*(each for each in pools if each() is not None), weakref.ref(iterator)]

    base.__init__ = init
    try:
        yield
    finally:
        base.__init__ = real


STATEFUL_MODULE = "torchdata.stateful_dataloader"


def stateful_class() -> Any:
    """None until the script has imported it."""
    return getattr(sys.modules.get(STATEFUL_MODULE), "StatefulDataLoader", None)


class StatefulEngine(Engine):
    @staticmethod
    def lends(loader: Any) -> bool:
        return False  # its state includes that of its own sampler

    @staticmethod
    def bound_workers(loader: Any) -> int | None:
        """A checkpoint restores only at the worker count that it was saved with."""
        if not (state := loader.next_iter_state):
            return None
        return len(state.get("_snapshot", {}).get("_worker_snapshots", ()))

    @staticmethod
    def end_workers(loader: Any) -> None:
        loader._initial_iter_for_state_dict = False
        Engine.end_workers(loader)

    @staticmethod
    def draw_as_if_restarted(loader: Any) -> None:
        """Its sampler has a generator of its own."""

    def _copy(self, loader: Any, settings: Settings | None) -> Any:
        twin, self._original = copy.copy(loader), weakref.ref(loader)
        # A loaded checkpoint, and the iterator that `state_dict()` made, serve one pass with its own workers.
        for each in (loader, twin) if settings else (loader,):
            each.next_iter_state, each._initial_iter_for_state_dict = None, False
        if not twin._initial_iter_for_state_dict:
            twin._iterator = None
        if settings:
            self.retune(twin, settings)
        return twin

    def _iterate(self) -> Iterator[Any]:
        iterator: Iterator[Any] = stateful_class().__iter__(self._outer)
        if (original := self._original()) is not None:
            original._iterator = iterator  # which the script's `state_dict()` asks
        return iterator


def has_thread_workers(loader: Any) -> bool:
    worker = getattr(loader.multiprocessing_context, "Process", None)
    return isinstance(worker, type) and issubclass(worker, threading.Thread)


class ThreadedEngine(Engine):
    fixed = ("persistent_workers", "worker_threads")
    has_processes = False

    @staticmethod
    def retune(loader: Any, settings: Settings) -> None:
        # The workers share this process's thread pools, and must leave them alone.
        Engine.retune(loader, dataclasses.replace(settings, worker_threads=None, persistent_workers=False))

    @staticmethod
    def processes(loader: Any) -> Any:
        return multiprocessing.get_context()

    def workers(self) -> list[Any]:
        return []
