"""Small things that torch has no public name for."""

import contextlib
import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data._utils import pin_memory, signal_handling, worker


def index_sampler(loader: Any) -> Any:
    """What gives a loader the indices of each fetch."""
    return loader._index_sampler


def pinned(batch: Any) -> Any:
    return pin_memory.pin_memory(batch)


def version(tensor: torch.Tensor) -> int:
    """A number that grows when the tensor is changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def hide_worker() -> None:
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


def ignore_deaths(iterator: Any) -> None:
    """torch raises from a signal handler when a worker dies, wherever the script then is. Not for these any more."""
    if getattr(iterator, "_worker_pids_set", False):
        iterator._worker_pids_set = False
        torch._C._remove_worker_pids(id(iterator))


def halt(iterator: Any) -> None:
    """Kill an iterator's workers. torch's own way needs locks that a dead or a hung one may hold."""
    iterator._shutdown = True
    ignore_deaths(iterator)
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


def is_torchs_handler(frame: Any) -> bool:
    return frame.f_globals is vars(signal_handling)
