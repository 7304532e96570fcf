"""Small things that torch has no public name for."""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data._utils import pin_memory, worker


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


def on_batches(iterator: Any, look: Callable[[Any], None]) -> None:
    """Show `look` each batch of one of torch's iterators, before the loop has it."""
    reference = weakref.ref(iterator)  # a cycle would keep an abandoned iterator's workers alive
    earlier, own = vars(iterator).get("_next_data"), type(iterator)._next_data

    def next_data() -> Any:
        look(batch := earlier() if earlier else own(reference()))
        return batch

    iterator._next_data = next_data
