"""Watch what the script's own loading does up to its first batch, in the process that it runs in."""

import contextlib
import copy
import ctypes
import dataclasses
import functools
import itertools
import multiprocessing
import operator
import pickle
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from autotune.loading.attribute_watch import AttributeWatch
from autotune.loading.fingerprints import file_stamps, files_being_read, is_shared_memory
from autotune.loading.generators import generator_state, global_generators, held_generators, is_generator, state_digest
from autotune.loading.objects import is_user_code, walk_objects
from autotune.loading.torch_internals import Fetcher, adapt_in_worker
from autotune.safety.effects import MAX_FILES, EffectWatch
from autotune.safety.sharing import is_data

_REPORT_BYTES = 2**16
_MAX_COUNTED = 10**6  # slots of a list


@dataclasses.dataclass
class FirstBatch:
    """What the script's own loading did up to the end of its first batch, beside giving it."""

    effect: str = ""  # as `EffectWatch` found it
    shared_writes: tuple[str, ...] = ()  # the paths of what it changed in shared memory
    draws: bool = False  # from any generator that outlasts the batch
    files: dict[str, object] = dataclasses.field(default_factory=dict)  # that it read, with their `file_stamps`
    growths: tuple[int, ...] = ()  # the entries that each of its lists, dicts and caches gained
    seconds: float = 0.0


def _entries(value: Any) -> int | None:
    """Count the entries of a dict or a cache, or the filled slots of a list. None for any other object."""
    if isinstance(value, functools._lru_cache_wrapper):
        return value.cache_info().currsize
    if isinstance(value, list) and len(value) <= _MAX_COUNTED:
        return sum(map(operator.is_not, value, itertools.repeat(None)))
    return len(value) if isinstance(value, dict) else None


_MISSING, _SET = object(), object()  # an attribute that an object does not have, and one that has a value


def _is_unset(value: Any) -> bool:
    return value is None or (type(value) in (dict, list) and not value)


def _holds_a_handle(value: Any) -> bool:
    """Whether it is an object such as an open file or a client, or a container of those."""
    members = value.values() if type(value) is dict else value if type(value) is list else [value]
    return any(not is_data(each) and not is_generator(each) for each in itertools.islice(members, 1))


@dataclasses.dataclass(frozen=True)
class LateHandle:
    """An attribute with what loading has opened on first use, which it does for each worker to have its own."""

    attributes: dict[str, Any]  # of the object that has it
    name: str
    unset: Any  # its value before

    @contextlib.contextmanager
    def unopened(self) -> Iterator[None]:
        """Put the attribute back in the block, so that workers that start there open their own."""
        opened = self.attributes.pop(self.name, _MISSING)
        if self.unset is not _MISSING:
            self.attributes[self.name] = copy.copy(self.unset)
        try:
            yield
        finally:
            if opened is not _MISSING:
                self.attributes[self.name] = opened


class FirstBatchWatch:
    """Fills in a `FirstBatch` from the blocks in which the script's loading runs, in the process that runs it."""

    def __init__(self, parts: dict[str, Any]) -> None:
        self._parts, self.found = parts, FirstBatch()
        self._effects = EffectWatch(blocks=False, connections=isinstance(parts["dataset"], IterableDataset))
        self.drawn: list[tuple[Any, Any]] = []  # the generators that it drew from, with their states before
        self.grown: list[tuple[Any, int]] = []  # the lists and dicts that it added to, with their lengths before
        self.handles: list[LateHandle] = []

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """Watch a block for effects and for the files that it reads."""
        were_open = {file.path for file in files_being_read()}
        try:
            with self._effects:
                yield
        finally:
            opened = {file.path for file in files_being_read()} - were_open  # also by native code
            opened = set(sorted(opened)[:MAX_FILES])
            self.found.effect = self._effects.found
            self.found.files = file_stamps(self._effects.files | opened) | self.found.files

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Watch a block for those, and also for its random draws and what it changes."""
        found, held = self.found, held_generators(*self._parts.values())
        states = [(each, generator_state(each), state_digest(each)) for each in (*global_generators(), *held)]
        shared = AttributeWatch(self._parts, lambda holder, name, value: is_shared_memory(value))
        objects = {id(value): value for _, value in walk_objects(self._parts, code=True, libraries=False)}
        sizes = [(each, count) for each in objects.values() if (count := _entries(each)) is not None]
        lengths = [(each, len(each)) for each, _ in sizes if isinstance(each, list | dict)]
        owners = [vars(each) for each in objects.values() if is_user_code(type(each)) and hasattr(each, "__dict__")]
        before = [
            {name: copy.copy(value) if _is_unset(value) else _SET for name, value in each.items()} for each in owners
        ]
        try:
            with self.setting_up():
                began = time.perf_counter()
                yield
                found.seconds = time.perf_counter() - began
        finally:
            self.drawn += [(each, state) for each, state, digest in states if state_digest(each) != digest]
            self.grown += [(each, length) for each, length in lengths if len(each) > length]
            for attributes, earlier in zip(owners, before, strict=True):
                for name, value in attributes.items():
                    if (unset := earlier.get(name, _MISSING)) is not _SET and _holds_a_handle(value):
                        self.handles.append(LateHandle(attributes, name, unset))
            found.draws |= bool(self.drawn) or len(held_generators(*self._parts.values())) > len(held)
            found.shared_writes += tuple(shared.changes())
            found.growths += tuple(filter(None, ((_entries(each) or 0) - count for each, count in sizes)))


def worker_parts(collate_fn: Any) -> dict[str, Any]:
    info = get_worker_info()
    assert info
    return {"dataset": info.dataset, "collate_fn": collate_fn}


class ObservedInit:
    """A `worker_init_fn` for the script's own workers, the first of which reports its `FirstBatch`."""

    def __init__(self, init: Callable[[int], None], collate_fn: Any) -> None:
        self._init, self._collate_fn = init, collate_fn
        self._report = multiprocessing.RawArray(ctypes.c_char, _REPORT_BYTES)

    def __call__(self, worker_id: int) -> None:
        if worker_id:
            self._init(worker_id)
            return
        watch = FirstBatchWatch(worker_parts(self._collate_fn))
        with watch.setting_up():
            self._init(worker_id)
        # From here on, as torch calls a stream's `__iter__` before it shows the fetcher.
        (watching := contextlib.ExitStack()).callback(self._send, watch.found)
        watching.enter_context(watch.loading())

        def adapt(fetcher: Fetcher) -> None:
            fetcher.fetch = functools.partial(_fetch_and_close, fetcher.fetch, watching)

        adapt_in_worker(adapt)

    def _send(self, found: FirstBatch) -> None:
        if len(report := pickle.dumps(found)) <= _REPORT_BYTES:
            self._report.raw = report

    def first_batch(self) -> FirstBatch | None:
        """Return the first worker's report, or None if it has made none."""
        return pickle.loads(self._report.raw) if self._report[0] != b"\0" else None


def _fetch_and_close(fetch: Callable[[Any], Any], watching: contextlib.ExitStack, indices: Any) -> Any:
    try:
        return fetch(indices)
    finally:
        watching.close()
