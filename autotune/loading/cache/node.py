"""The one store of a job on a node: how its ranks find it, and how it gives memory back."""

import contextlib
import functools
import hashlib
import itertools
import logging
import os
import socket
import struct
import sys
import threading
import time
import weakref
from pathlib import Path
from typing import Any

from autotune.loading.batches import length_of
from autotune.loading.cache.store import Store
from autotune.loading.memory_files import reopen
from autotune.loading.objects import walk_objects
from autotune.profiles import machine
from autotune.profiles.limits import MB, SystemMemory

_POLL_SECONDS = 0.1
# In the node's reserves of free memory. Added workers are given up at one, so the cache goes before they do.
_STOPS_GROWING, _SHRINKS = 3, 2
_CREDENTIALS = struct.Struct("iII")  # of a socket's other end: process, user and group
_IDENTIFYING_OBJECTS = 300

_log = logging.getLogger("autotune")
_listeners: list[socket.socket] = []
_dataset_ids: dict[int, bytes] = {}  # of the datasets that are alive
_idle_ids: dict[bytes, int] = {}  # each id so far, with the new datasets that have come since one of its own was alive


def node_store(limit: float) -> Store:
    """Return this job's store on this node, and create it if no other rank has. `limit` is the config's."""
    return _store_for(os.getpid(), limit)


@functools.cache
def _store_for(pid: int, limit: float) -> Store:
    memory = SystemMemory()
    size = int(limit * memory.free() if limit <= 1 else limit)
    store = _shared_store(_job_label(limit), size) if machine.world_size() > 1 else Store.create(size)
    fit_into(store, memory)
    threading.Thread(
        target=_keep_fitting, args=(weakref.ref(store), memory), name="autotune-cache", daemon=True
    ).start()
    return store


def _job_label(limit: float) -> str:
    """Return a name that the ranks of this job agree on, and that other jobs do not have."""
    variables = ("MASTER_ADDR", "MASTER_PORT") if "MASTER_PORT" in os.environ else ("SLURM_JOB_ID", "SLURM_STEP_ID")
    job = [os.environ[name] for name in variables if name in os.environ] or os.getppid()
    return f"autotune-cache-{hashlib.sha256(repr((job, os.getuid(), sys.prefix, limit)).encode()).hexdigest()[:16]}"


def _shared_store(label: str, size: int) -> Store:
    """Return the store of the first rank that came here. A rank that cannot reach it gets its own part of `size`.

    The first rank listens on a socket that has no file. Nothing is sent: connecting tells the others its process id.
    """
    own, listener = Store.create(size, label), socket.socket(socket.AF_UNIX)
    with contextlib.suppress(OSError):
        listener.bind(f"\0{label}")
        listener.listen(socket.SOMAXCONN)
        _listeners.append(listener)
        return own
    listener.close()
    for _ in range(3):  # it may not be listening yet
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.setblocking(False)
            connection.connect(f"\0{label}")
            owner = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            pid, user, _ = _CREDENTIALS.unpack(owner)
            for path in Path(f"/proc/{pid}/fd").iterdir() if user == os.getuid() else ():
                with contextlib.suppress(FileNotFoundError):  # it has closed this one meanwhile
                    if os.readlink(path).startswith(f"/memfd:{label}"):
                        return Store(reopen(str(path)))
        time.sleep(_POLL_SECONDS)
    return Store.create(size // machine.ranks_per_node())


def fit_into(store: Store, memory: SystemMemory) -> None:
    """Tell the store how far it may grow, and drop entries if the node has run short."""
    used, free = store.used, memory.free()
    store.set_available(available := used + free - _STOPS_GROWING * memory.reserve)
    if free < _SHRINKS * memory.reserve:
        store.drop(down_to=available)


def _keep_fitting(reference: weakref.ref[Store], memory: SystemMemory) -> None:
    """Call `fit_into` for as long as the store lives, and only rarely while it is empty."""
    try:
        for turn in itertools.count(1):
            time.sleep(_POLL_SECONDS)
            if (store := reference()) is None:
                return
            if store.used > MB or turn % 50 == 0:
                fit_into(store, memory)
            del store
    except OSError:
        _log.debug("The cache's memory is no longer watched.", exc_info=True)


def forget_replaced_datasets(store: Store, new: bytes) -> None:
    """Note that a dataset is in use, and drop the results of those that the script has replaced, as for each fold.

    One that is gone may be built again after validation, so it is given up only after two others have come.
    """
    if new not in _idle_ids:
        for known in _idle_ids.keys() - set(_dataset_ids.values()):
            _idle_ids[known] += 1
            if _idle_ids[known] == 2:
                store.forget(known)
    _idle_ids[new] = 0


def dataset_id(dataset: Any) -> bytes:
    """Return an id that tells a script's datasets apart, and is the same on all ranks and in all epochs.

    It is made of the length, and the first classes and texts inside. Numbers are left out, as one may be the rank. Two
    datasets with one id take each other's room, but never each other's results.
    """
    if (known := _dataset_ids.get(id(dataset))) is not None:
        return known
    objects = (value for _, value in itertools.islice(walk_objects(dataset, code=False, items=4), _IDENTIFYING_OBJECTS))
    texts = [str(each) if isinstance(each, str | Path) else type(each).__name__ for each in objects]
    made = hashlib.sha256(ascii((length_of(dataset), texts)).encode()).digest()[:16]
    with contextlib.suppress(TypeError):  # a list has no weak references
        weakref.finalize(dataset, _dataset_ids.pop, id(dataset))
        _dataset_ids[id(dataset)] = made
    return made
