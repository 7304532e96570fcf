"""Small things that torch has no public name for."""

import contextlib
import functools
import multiprocessing
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch
from torch.utils.data import Subset, dataloader, get_worker_info
from torch.utils.data._utils import fetch, pin_memory, signal_handling, worker


def index_sampler(loader: Any) -> Any:
    """What gives a loader the indices of each fetch."""
    return loader._index_sampler


def pin_batch(batch: Any) -> Any:
    return pin_memory.pin_memory(batch)


def tensor_version(tensor: torch.Tensor) -> int:
    """A number that grows when the tensor is changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def hide_worker_info() -> None:
    """Make `get_worker_info()` answer in this worker as it does without workers."""
    worker._worker_info = None


def forkserver_id() -> int | None:
    """The process that is the workers' parent under that start method, once it runs."""
    server = sys.modules.get("multiprocessing.forkserver")
    return server._forkserver._forkserver_pid if server else None


def job_store() -> Any:
    """The key-value store that the ranks of this job met through."""
    return torch.distributed.distributed_c10d._get_default_store()


def empty_pinned_cache() -> None:
    if empty := getattr(torch.accelerator, "empty_host_cache", None) or getattr(torch._C, "_host_emptyCache", None):
        empty()


def can_share_through() -> bool:
    return callable(getattr(torch.UntypedStorage, "_new_shared", None))


@contextlib.contextmanager
def sharing_through(allocate: Callable[[int], torch.UntypedStorage]) -> Iterator[None]:
    """In the block, `allocate` gives the shared memory that collate functions stack into, as torch's and PyG's do."""
    kind: Any = torch.UntypedStorage
    real, thread = kind._new_shared, threading.get_ident()

    def new_shared(size: int, *, device: Any = "cpu") -> Any:
        is_ours = threading.get_ident() == thread and torch.device(device).type == "cpu"
        return allocate(size) if is_ours else real(size, device=device)

    kind._new_shared = staticmethod(new_shared)
    try:
        yield
    finally:
        kind._new_shared = real


def around_batches(iterator: Any, take: Callable[[Callable[[], Any]], Any]) -> None:
    """Have one of torch's iterators get each batch through `take`, which is given what really fetches it."""
    reference = weakref.ref(iterator)  # a cycle would keep an abandoned iterator's workers alive
    earlier, own = vars(iterator).get("_next_data"), type(iterator)._next_data
    iterator._next_data = functools.partial(take, earlier or (lambda: own(reference())))


def on_batches(iterator: Any, look: Callable[[Any], None]) -> None:
    """Show `look` each batch of one of torch's iterators, before the loop has it."""

    def take(fetch: Callable[[], Any]) -> Any:
        look(batch := fetch())
        return batch

    around_batches(iterator, take)


def workers_of(iterator: Any) -> list[Any]:
    return list(getattr(iterator, "_workers", ()))


def ignore_worker_deaths(iterator: Any) -> None:
    """torch raises from a signal handler when a worker dies, wherever the script then is. Not for these any more."""
    if getattr(iterator, "_worker_pids_set", False):
        iterator._worker_pids_set = False
        torch._C._remove_worker_pids(id(iterator))


def kill_workers(iterator: Any) -> None:
    """Kill an iterator's workers. torch's own way needs locks that a dead or a hung one may hold."""
    iterator._shutdown = True
    ignore_worker_deaths(iterator)
    for process in (workers := workers_of(iterator)):
        process.kill()
    for process in workers:
        process.join()
    if thread := getattr(iterator, "_pin_memory_thread", None):
        iterator._pin_memory_thread_done_event.set()
        wake_reader(iterator, thread.is_alive)
    for queue in getattr(iterator, "_index_queues", ()):
        queue.close()


def wake_reader(iterator: Any, is_reading: Callable[[], bool]) -> None:
    """A killed worker may leave half a message, for whose rest the reader would wait for ever. Send it zeros."""
    with contextlib.suppress(OSError):  # on Windows a message comes whole or not at all
        os.set_blocking(pipe := iterator._worker_result_queue._writer.fileno(), False)
        while is_reading():
            try:
                os.write(pipe, bytes(2**16))
            except BlockingIOError:
                time.sleep(0.001)


def is_torch_signal_handler(frame: Any) -> bool:
    return frame.f_globals is vars(signal_handling)


_worker = threading.local()  # a worker may be a thread


class Fetcher(Protocol):
    """torch's own object, which reads the samples of a batch and collates them."""

    dataset: Any
    auto_collation: bool  # it is given a batch's indices, and not one index
    collate_fn: Callable[[Any], Any]
    fetch: Callable[[Any], Any]


def can_adapt() -> bool:
    made = dataloader._DatasetKind.create_fetcher(dataloader._DatasetKind.Map, (), True, list, False)
    return all(hasattr(made, name) for name in Fetcher.__annotations__)


def fetcher_of(iterator: Any) -> Fetcher:
    """Of an iterator without workers."""
    fetcher: Fetcher = iterator._dataset_fetcher
    return fetcher


def adapt_in_worker(adapt: Callable[[Fetcher], None]) -> None:
    """Show `adapt` the fetcher of each of this worker's passes, and not that of a loader inside the dataset."""
    kinds: Any = dataloader._DatasetKind
    real, info = kinds.create_fetcher, get_worker_info()

    def create_fetcher(*arguments: Any, **options: Any) -> Fetcher:
        fetcher: Fetcher = real(*arguments, **options)
        if info and fetcher.dataset is info.dataset:
            adapt(fetcher)
        return fetcher

    kinds.create_fetcher = staticmethod(create_fetcher)


class Watcher(Protocol):
    def fetch(self, load: Callable[[], Any]) -> Any: ...

    def collate(self, collate: Callable[[Any], Any], samples: Any) -> Any: ...

    def each(self, samples: Iterable[Any]) -> Iterator[Any]:
        """Wraps a stream, or a batch's indices where they are read one by one."""


def watch_fetches(watcher: Watcher) -> None:
    """Send every later fetch of the calling worker through `watcher`."""
    _worker.watcher = watcher
    _patch()


def in_worker() -> bool:
    return hasattr(_worker, "watcher")


@functools.cache
def _patch() -> None:
    fetcher: Any
    for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
        fetcher.fetch = functools.partialmethod(_fetch, fetcher.fetch)


def _fetch(fetcher: Any, real: Callable[[Any, Any], Any], indices: Any) -> Any:
    watcher: Watcher | None = getattr(_worker, "watcher", None)
    if watcher is None:
        return real(fetcher, indices)
    if not hasattr(fetcher, "by_sample"):
        _prepare(fetcher, watcher)
    _worker.watcher = None  # a loader inside the dataset is part of this fetch
    try:
        return watcher.fetch(lambda: real(fetcher, watcher.each(indices) if fetcher.by_sample else indices))
    finally:
        _worker.watcher = watcher


def _prepare(fetcher: Any, watcher: Watcher) -> None:
    fetcher.collate_fn, fetcher.by_sample = functools.partial(watcher.collate, fetcher.collate_fn), False
    if hasattr(fetcher, "dataset_iter"):
        fetcher.dataset_iter = watcher.each(fetcher.dataset_iter)
    elif fetcher.auto_collation:
        # A Subset passes the indices on one by one, unless what it holds takes them as a list.
        dataset = fetcher.dataset.dataset if type(fetcher.dataset) is Subset else fetcher.dataset
        fetcher.by_sample = not getattr(dataset, "__getitems__", None)


def exit_with_parent() -> None:
    """torch looks for its parent only between batches, and then waits for ever to write into a full pipe."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
