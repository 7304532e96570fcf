"""Hand a batch over without a new shared-memory file and a descriptor for each of its tensors.

The batch is pickled as torch pickles it, and only the memory behind its tensors takes another way. A large tensor is
lent in a buffer of its own, into which it is stacked at once where the collate function allows. All else is packed
together and copied out on arrival, so that a label that the loop keeps holds nothing but itself.
"""

import contextlib
import contextvars
import functools
import io
import itertools
import logging
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from autotune.loading.batches import is_dense_tensor
from autotune.loading.boosts.buffers import (
    Buffer,
    BufferHandle,
    BufferPool,
    BufferReceiver,
    lending_works,
    may_lend,
    on_release,
)
from autotune.loading.memory_files import bytes_at
from autotune.loading.torch_internals import Fetcher, can_share_through, exit_with_parent, sharing_through

_LARGE = 2**18  # bytes from which mapping a tensor is cheaper than copying it
_PIPE = 2**15  # bytes that go through the pipe without filling it
_VIEW = 4  # a tensor whose memory is this many times its size is a view of something that outlives the batch
_log = logging.getLogger("autotune")


def is_supported() -> bool:
    return can_share_through() and lending_works()


def attach(iterator: object) -> None:
    on_release(iterator, _receiver().forget)


def adapt(fetcher: Fetcher, _: object, is_on: Callable[[], bool]) -> None:
    """Make the fetcher pack each batch, while the boost is on and the worker can lend buffers."""
    fetch = fetcher.fetch
    fetcher.fetch = lambda indices: fetch_pooled(fetch, indices) if is_on() else fetch(indices)


def fetch_pooled(fetch: Callable[[Any], Any], indices: Any) -> Any:
    """Return `fetch(indices)` packed for sending, or as it is if this worker cannot lend buffers."""
    return _sender().fetch(fetch, indices) if may_lend() else fetch(indices)


def _bytes_of(storage: torch.UntypedStorage) -> memoryview:
    return bytes_at(storage.data_ptr(), storage.nbytes())


def _storage_over(memory: memoryview) -> torch.UntypedStorage:
    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


def _is_private(storage: torch.UntypedStorage) -> bool:
    return storage.device.type == "cpu" and storage.nbytes() > 0 and not storage.is_shared()


class _Pickler(ForkingPickler):
    """Pickles a batch without the memory of its ordinary tensors, which it lists in `storages`."""

    def __init__(self, file: io.BytesIO, is_own: Callable[[torch.UntypedStorage], bool]) -> None:
        super().__init__(file)
        self.storages, self._is_own, self._viewed = list[torch.UntypedStorage](), is_own, set[int]()

    def reducer_override(self, value: Any) -> Any:
        """Pickle a CPU tensor without its bytes, which are collected in `storages`. Leave all else to torch."""
        if is_dense_tensor(value):
            storage = value.untyped_storage()
            if storage.nbytes() > max(_LARGE, _VIEW * value.nbytes) and not self._is_own(storage):
                self._viewed.add(storage.data_ptr())  # torch shares it once, where this would copy it for each batch
            elif type(value) is torch.Tensor and value.is_cpu and not (value.requires_grad or value.is_quantized):
                # As torch would rebuild it, in half the calls.
                return _tensor, (value.dtype, storage, value.storage_offset(), tuple(value.shape), value.stride())
        elif type(value) is torch.UntypedStorage and _is_private(value) and value.data_ptr() not in self._viewed:
            self.storages.append(value)
            return _arrived, (len(self.storages) - 1,)
        return NotImplemented


class _PackedBatch:
    """What a worker sends in a batch's place. It unpickles as the batch itself."""

    def __init__(self, packed: bytes | BufferHandle, parts: list[int | BufferHandle]) -> None:
        self._contents = packed, parts

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, self._contents


class _Sender:
    """The worker's side of the hand-over."""

    def __init__(self) -> None:
        exit_with_parent()  # small batches fill the pipe
        self._pool = BufferPool()
        self._stacked: dict[int, Buffer] = {}  # what this fetch has made in a buffer, by its address

    def fetch(self, fetch: Callable[[Any], Any], indices: Any) -> Any:
        """Fetch a batch with large tensors stacked straight into buffers, and pack it for sending."""
        self._pool.collect()
        self._stacked.clear()
        with sharing_through(self._allocate):
            batch = fetch(indices)
        try:
            return batch if type(batch) is _PackedBatch else self._pack(batch)
        except Exception:
            _log.warning("A batch could not be packed, so it is handed over in torch's way.", exc_info=True)
            return batch

    def _allocate(self, size: int) -> torch.UntypedStorage:
        """Return storage for a tensor that is being stacked: a pooled buffer if it is large, so it needs no copy."""
        if size >= _LARGE and not self._pool.is_exhausted:
            with contextlib.suppress(OSError):  # as under a limit on descriptors
                buffer, memory = self._pool.get(size)
                self._stacked[(storage := _storage_over(memory)).data_ptr()] = buffer
                return storage
        return torch.UntypedStorage(size)

    def _buffer_with(self, storage: torch.UntypedStorage) -> Buffer | None:
        """Return a buffer that holds the storage, or None if the storage is to be packed with the small ones."""
        if (buffer := self._stacked.pop(storage.data_ptr(), None)) and buffer.size == storage.nbytes():
            return buffer
        if storage.nbytes() < _LARGE or self._pool.is_exhausted:
            return None
        buffer, memory = self._pool.get(storage.nbytes())
        memory[:] = _bytes_of(storage)
        return buffer

    def _pack(self, batch: Any) -> _PackedBatch:
        """Pickle a batch, and put its tensors' bytes into pooled buffers, or into the pipe if they are few."""
        pickler = _Pickler(file := io.BytesIO(), lambda storage: storage.data_ptr() in self._stacked)
        pickler.dump(batch)
        places = [(storage, self._buffer_with(storage)) for storage in pickler.storages]
        pieces = [*(_bytes_of(storage) for storage, buffer in places if not buffer), file.getbuffer()]
        packed: bytes | BufferHandle
        if (size := sum(map(len, pieces))) <= _PIPE:
            packed = b"".join(pieces)
        else:
            whole, memory = self._pool.get(size)
            for piece, end in zip(pieces, itertools.accumulate(map(len, pieces)), strict=True):
                memory[end - len(piece) : end] = piece
            packed = whole.lend()
        return _PackedBatch(packed, [buffer.lend() if buffer else storage.nbytes() for storage, buffer in places])


_sender = functools.cache(_Sender)  # a persistent worker keeps its pool from one epoch to the next

_storages: contextvars.ContextVar[list[torch.UntypedStorage]] = contextvars.ContextVar("storages")
_receiver = functools.cache(BufferReceiver)


def _arrived(number: int) -> torch.UntypedStorage:
    """Return this storage of the batch that is being unpickled. Pickle calls it."""
    return _storages.get()[number]


def _tensor(dtype: torch.dtype, *layout: Any) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(*layout)


def _holding(storage: torch.UntypedStorage, owner: object) -> torch.UntypedStorage:
    """Keep `owner` alive for as long as the storage.

    torch moves a storage that is sent on to another process, while a NumPy view of it still reads the old memory.
    """
    vars(storage)["_autotune_owner"] = owner
    return storage


def _copied(memory: memoryview) -> torch.UntypedStorage:
    """Return a storage with a private copy of these bytes."""
    _bytes_of(owner := torch.UntypedStorage(len(memory)))[:] = memory
    return _holding(owner[:], owner)


def _borrow(handle: BufferHandle) -> torch.UntypedStorage:
    """Return a storage over a worker's buffer, or a copy of it if the loop holds many buffers already."""
    if _receiver().holds_many:  # the loop keeps its batches, and each would hold a mapping
        return _copied(_receiver().take(handle))
    return _holding(_storage_over(memory := _receiver().take(handle)), memory)


def _unpack(packed: bytes | BufferHandle, parts: list[int | BufferHandle]) -> Any:
    """Rebuild a batch in the training process.

    For each storage, `parts` has its handle or its size in `packed`. The pickle comes last in `packed`.
    """
    whole = _receiver().take(packed) if isinstance(packed, BufferHandle) else memoryview(packed)  # held to the end
    rest, storages = whole, []
    for part in parts:
        if isinstance(part, BufferHandle):
            storages.append(_borrow(part))
        else:
            storages.append(_copied(rest[:part]))
            rest = rest[part:]
    token = _storages.set(storages)
    try:
        return pickle.loads(rest)
    finally:
        _storages.reset(token)
