"""Small uses of torch's private names. The others are in the engines, and each has a test."""

import atexit
import contextlib
import functools
import multiprocessing
import os
import signal
import sys
import threading
import time
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch.multiprocessing import reductions
from torch.utils.data import dataloader, get_worker_info
from torch.utils.data._utils import collate, pin_memory, signal_handling, worker


def index_sampler(loader: Any) -> Any:
    """Return the sampler that gives a loader the indices of each fetch: its batch sampler, if it batches."""
    return loader._index_sampler


ITERATOR_CLASSES = dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter


def iterates_dataset(loader: Any) -> bool:
    """Whether torch would iterate the loader's dataset, and not index it."""
    return bool(loader._dataset_kind == dataloader._DatasetKind.Iterable)


def copy_sampling(stand_in: Any, loader: Any, context: Any) -> None:
    """Make a loader draw and batch as an object does that only looks like one, and start its workers in `context`."""
    sampler = "batch_sampler" if stand_in._auto_collation else "sampler"
    vars(loader).update({sampler: stand_in._index_sampler, "_dataset_kind": stand_in._dataset_kind})
    loader._DataLoader__multiprocessing_context = context


def indices_of(loader: Any, item: Any) -> list[Any]:
    """Return the dataset indices in one item of the loader's `index_sampler`."""
    return [item] if loader.batch_sampler is None else list(item)


def forget_freed_storages() -> None:
    """Drop torch's weak references to storages that were sent to another process, and have been freed since.

    In older torch, each keeps the attributes of its storage alive.
    """
    with reductions.shared_cache.lock:
        reductions.shared_cache.free_dead_references()


def pin_batch(batch: Any) -> Any:
    """Pin a batch as a DataLoader with `pin_memory=True` does."""
    return pin_memory.pin_memory(batch)


@contextlib.contextmanager
def pinning_through(pin: Callable[[Any], Any]) -> Iterator[None]:
    """Make the pin threads that start in the block pass each batch to `pin`, and not to torch's own function."""
    module: Any = pin_memory
    loop = module._pin_memory_loop
    names = loop.__globals__ | {"pin_memory": lambda batch, device=None: pin(batch)}
    module._pin_memory_loop = types.FunctionType(loop.__code__, names, closure=loop.__closure__)
    try:
        yield
    finally:
        module._pin_memory_loop = loop


def end_workers_at_exit(iterator: Any) -> None:
    """End persistent workers with a pin thread when the script ends. Older torch waits 5 s for each of them."""
    if hasattr(iterator, "_pin_memory_thread") and iterator._persistent_workers and iterator not in _ended_at_exit:
        _ended_at_exit.add(iterator)
        atexit.unregister(_end_workers)
        atexit.register(_end_workers)  # the latest runs first, and so before torch's


_ended_at_exit = weakref.WeakSet[Any]()


def _end_workers() -> None:
    for iterator in list(_ended_at_exit):
        iterator._shutdown_workers()


def started_backend() -> Any:
    """Return the module of the accelerator that the script has begun to use, such as `torch.cuda`, or None.

    Unlike `torch.accelerator.is_available()`, it leaves a process that is forked later able to use the device.
    """
    if torch.backends.mps.is_available():
        return torch.mps
    modules = (getattr(torch, name, None) for name in (torch._C._get_privateuse1_backend_name(), "cuda", "xpu"))
    return next((module for module in modules if getattr(module, "is_initialized", bool)()), None)


def tensor_version(tensor: torch.Tensor) -> int:
    """Return a number that grows whenever the tensor is changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def hide_worker_info() -> None:
    """Make `get_worker_info()` answer in this worker as it does without workers."""
    adapt_in_worker(lambda fetcher: None)  # so that autotune itself still knows
    worker._worker_info = None
    multiprocessing.current_process().daemon = False  # so that the dataset may start workers of its own


def pose_as_worker(number: int, count: int) -> None:
    """Make `get_worker_info()` answer in this worker as it does in worker `number` of `count`."""
    info: Any = get_worker_info()
    worker._worker_info = worker.WorkerInfo(id=number, num_workers=count, seed=info.seed + number, dataset=info.dataset)


@contextlib.contextmanager
def preserve_child_handler() -> Iterator[None]:
    """Put the `SIGCHLD` handler back after the block. torch sets its own when it first starts workers."""
    handler = signal.getsignal(signal.SIGCHLD) if hasattr(signal, "SIGCHLD") else None
    was_set = signal_handling._SIGCHLD_handler_set
    try:
        yield
    finally:
        if handler is not None and signal_handling._SIGCHLD_handler_set != was_set:
            signal.signal(signal.SIGCHLD, handler)
            signal_handling._SIGCHLD_handler_set = was_set


def forkserver_id() -> int | None:
    """Return the process id of the forkserver, which is the workers' parent under that start method, or None."""
    server = sys.modules.get("multiprocessing.forkserver")
    return server._forkserver._forkserver_pid if server else None


def job_store() -> Any:
    """Return the key-value store through which the ranks of this job met."""
    return torch.distributed.distributed_c10d._get_default_store()


def empty_pinned_cache() -> None:
    """Release the pinned blocks that torch's allocator keeps for reuse."""
    if empty := getattr(torch.accelerator, "empty_host_cache", None) or getattr(torch._C, "_host_emptyCache", None):
        empty()


def can_share_through() -> bool:
    """Whether this torch has the function that `sharing_through` replaces."""
    return callable(getattr(torch.UntypedStorage, "_new_shared", None))


@contextlib.contextmanager
def sharing_through(allocate: Callable[[int], torch.UntypedStorage | None]) -> Iterator[None]:
    """In the block, let `allocate` provide the shared memory that collate functions stack a batch into, if it will.

    New shared memory is all zeros, which a function that pads may rely on. Only torch's own is known to fill it.
    """
    kind: Any = torch.UntypedStorage
    real, thread = kind._new_shared, threading.get_ident()

    def new_shared(size: int, *, device: Any = "cpu") -> Any:
        is_ours = threading.get_ident() == thread and torch.device(device).type == "cpu"
        storage: Any = allocate(size) if is_ours else None
        if storage is None:
            return real(size, device=device)
        if sys._getframe(2).f_code is not collate.collate_tensor_fn.__code__:  # it calls through a typed storage
            storage.fill_(0)
        return storage

    kind._new_shared = staticmethod(new_shared)
    try:
        yield
    finally:
        kind._new_shared = real


def around_batches(iterator: Any, take: Callable[[Callable[[], Any]], Any]) -> None:
    """Wrap the fetching of each batch of one of torch's iterators. `take` is given a function that fetches it."""
    reference = weakref.ref(iterator)  # a cycle would keep an abandoned iterator's workers alive
    earlier, own = vars(iterator).get("_next_data"), type(iterator)._next_data
    iterator._next_data = functools.partial(take, earlier or (lambda: own(reference())))


def on_batches(iterator: Any, look: Callable[[Any], None]) -> None:
    """Call `look` with each batch of one of torch's iterators, before the loop gets it."""

    def take(fetch: Callable[[], Any]) -> Any:
        look(batch := fetch())
        return batch

    around_batches(iterator, take)


def workers_of(iterator: Any) -> list[Any]:
    return list(getattr(iterator, "_workers", ()))


def process_ids(iterator: Any) -> list[int]:
    """Return the ids of an iterator's workers, unless they are threads."""
    return [each.pid for each in workers_of(iterator) if hasattr(each, "pid")]


def ignore_worker_deaths(iterator: Any) -> None:
    """Stop torch's signal handler from raising, at any line of the script, when one of these workers dies."""
    if getattr(iterator, "_worker_pids_set", False):
        iterator._worker_pids_set = False
        torch._C._remove_worker_pids(id(iterator))


_STUCK_LOCK_SECONDS = 2.0  # a queue's own thread holds its lock only to look at its buffer


def send_kill_signals(iterator: Any) -> None:
    """Kill an iterator's workers without waiting for them, and silence the error that its pin thread then gets."""
    if thread := getattr(iterator, "_pin_memory_thread", None):
        thread._invoke_excepthook = lambda thread: None
    for process in workers_of(iterator):
        process.kill()


def kill_workers(iterator: Any) -> None:
    """Kill an iterator's workers. torch's own shutdown needs locks that a dead or a hung worker may hold."""
    iterator._shutdown = True
    ignore_worker_deaths(iterator)
    send_kill_signals(iterator)
    for process in workers_of(iterator):
        process.join()
    if thread := getattr(iterator, "_pin_memory_thread", None):
        iterator._pin_memory_thread_done_event.set()
        wake_reader(iterator, thread.is_alive)
    for queue in getattr(iterator, "_index_queues", ()):
        # A signal handler that raised inside `put()`, as torch's does when a worker dies, can leave this lock held.
        queue._notempty.acquire(timeout=_STUCK_LOCK_SECONDS)
        queue._notempty.release()
        queue.close()


def wake_reader(iterator: Any, is_reading: Callable[[], bool]) -> None:
    """Write zeros to the result pipe until its reader returns. A killed worker may have left half a message."""
    if sys.platform == "win32":  # where a message comes whole or not at all
        return
    with contextlib.suppress(OSError):
        os.set_blocking(pipe := iterator._worker_result_queue._writer.fileno(), False)
        while is_reading():
            try:
                os.write(pipe, bytes(2**16))
            except BlockingIOError:
                time.sleep(0.001)


def is_torch_signal_handler(frame: Any) -> bool:
    """Whether a stack frame is that of torch's handler for dead workers."""
    return frame.f_globals is vars(signal_handling)


_worker = threading.local()  # a worker may be a thread


class Fetcher(Protocol):
    """The attributes of torch's fetcher, the object that reads the samples of a batch and collates them."""

    dataset: Any
    auto_collation: bool  # it is given a batch's indices, and not one index
    collate_fn: Callable[[Any], Any]
    fetch: Callable[[Any], Any]


def can_adapt() -> bool:
    """Whether this torch's fetchers have the attributes of `Fetcher`."""
    return all(hasattr(new_fetcher((), list, True), name) for name in Fetcher.__annotations__)


def new_fetcher(dataset: Any, collate_fn: Callable[[Any], Any], auto_collation: bool) -> Fetcher:
    """Return torch's fetcher for a map dataset."""
    kinds = dataloader._DatasetKind
    fetcher: Fetcher = kinds.create_fetcher(kinds.Map, dataset, auto_collation, collate_fn, False)
    return fetcher


def fetcher_of(iterator: Any) -> Fetcher:
    """Return the fetcher of an iterator that has no workers, with a `fetch` that may be wrapped.

    A wrapper around the bound method would make a cycle, which keeps a stream open after the loop has left it.
    """
    fetcher: Fetcher = iterator._dataset_fetcher
    if "fetch" not in vars(fetcher):
        fetcher.fetch = functools.partial(getattr(type(fetcher), "fetch"), weakref.proxy(fetcher))  # noqa: B009
    return fetcher


def has_fetcher(iterator: Any) -> bool:
    return hasattr(iterator, "_dataset_fetcher")


def adapt_in_worker(adapt: Callable[[Fetcher], object], *, is_first: bool = False) -> None:
    """Call `adapt` on the fetcher of each of the calling worker's epochs. Call this from a `worker_init_fn`.

    Adapters run in the order in which they were added, unless one `is_first`. The fetcher of a loader inside the
    dataset is left alone.
    """
    info = get_worker_info()
    assert info
    if getattr(_worker, "pid", None) != os.getpid():
        _worker.pid, _worker.dataset, _worker.adapters = os.getpid(), info.dataset, []
    _worker.adapters.insert(0 if is_first else len(_worker.adapters), adapt)
    _wrap_create_fetcher()


@functools.cache
def _wrap_create_fetcher() -> None:
    """Make torch show each fetcher that it creates in this worker to the worker's adapters."""
    kinds: Any = dataloader._DatasetKind
    real = kinds.create_fetcher

    def create_fetcher(*arguments: Any, **options: Any) -> Fetcher:
        fetcher: Fetcher = real(*arguments, **options)
        if in_worker() and fetcher.dataset is _worker.dataset:
            for adapt in _worker.adapters:
                adapt(fetcher)
        return fetcher

    kinds.create_fetcher = staticmethod(create_fetcher)


def in_worker() -> bool:
    """Whether the calling thread is a worker that `adapt_in_worker` has been called in."""
    return hasattr(_worker, "adapters")


def exit_with_parent() -> None:
    """End this worker as soon as the training process dies.

    torch checks for that only between batches, and may wait for ever to write into a full pipe.
    """

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
