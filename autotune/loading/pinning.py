"""Pin the batches of a script that did not ask for it, for as long as that is seen to be harmless."""

import collections
import contextlib
import copy
import functools
import itertools
import threading
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from autotune.config.errors import warn_once
from autotune.config.settings import Settings
from autotune.loading.batches import Detail, flatten, is_dense_tensor, leaves
from autotune.loading.building import settings_of
from autotune.loading.hooks import BACKWARD_HOOK, CallHook
from autotune.loading.signal_handlers import is_from_signal_handler
from autotune.loading.torch_internals import pin_batch, pinning_through, started_backend, tensor_version

_WATCHED_TENSORS = 16  # of a batch
_FIRST_BATCHES = 8  # that are not pinned. Some scripts fetch a few ahead
_WATCHED_BATCHES = 64  # the most that a loop is expected to fetch before it steps through them
_CHANGES = "The script changes its batches in place, which could spoil a copy to the device from pinned memory."
_LATE = " The batch that it has just changed may have reached the device changed."
_UNCOUNTED = "Its batches are made in inference mode, where torch does not tell whether the script changes them."
_CAPTURES = "The script captures a CUDA graph, which pinning on another thread would break."

_pinning = threading.Lock()  # a capture waits for the batch that is being pinned
_has_captured = threading.Event()


def _before_capture() -> None:
    with _pinning:
        _has_captured.set()


@functools.cache
def _watch_for_captures() -> None:
    CallHook(torch.cuda.CUDAGraph, "capture_begin", is_before=True).add(_before_capture)


def _contents(batch: Any) -> set[tuple[str, Any]]:
    """Describe the types, attributes and values in a batch, each with its path."""
    parts = flatten(batch, "batch", Detail.TYPES)
    return {(path, zlib.crc32(part.tobytes()) if isinstance(part, np.ndarray) else part) for path, part in parts}


def _version_of(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Return a tensor that shares this one's count of changes and none of its memory, with that count."""
    with torch.inference_mode(False):
        counter = tensor.as_subclass(torch.Tensor).detach()
        counter.data = counter.new_empty(0)
    return counter, tensor_version(counter)


class PinningGuard:
    """Stands between one loader's batches and pinned memory, wherever the script's own loader has no pin thread.

    Added pinning begins once the loop has stepped through some batches and left them unchanged. It ends for good,
    without an error, when `refusal` has a reason. A script that pins without workers gets pinned batches in any case.
    """

    def __init__(self, baseline: Settings) -> None:
        self._script_pins, self._script_has_workers = baseline.pin_memory, baseline.num_workers > 0
        self._refusal = ""
        self._is_checked = self._has_stepped = self._has_evidence = False
        self._versions: collections.deque[list[tuple[torch.Tensor, int]]] = collections.deque(maxlen=_WATCHED_BATCHES)
        self._first: tuple[list[torch.Tensor], set[tuple[str, Any]]] | None = None
        self._watched = 0
        _watch_for_captures()

    @property
    def refusal(self) -> str:
        """Why the loader must keep the script's own `pin_memory`, or "" if nothing speaks against the other."""
        return self._refusal or (_CAPTURES if _has_captured.is_set() and not self._script_pins else "")

    def covers(self, settings: Settings) -> bool:
        """Whether a loader with these settings pins, or has a pin thread, only because of autotune."""
        has_added_thread = settings.num_workers > 0 and not self._script_has_workers
        return settings.pin_memory and (has_added_thread or not self._script_pins)

    def check(self, batch: Any) -> None:
        """Find out, once, whether a batch that is not pinned can be, and stays the same."""
        if self._is_checked:
            return
        self._is_checked = True
        with self._refusing_on_error():
            if lost := _contents(batch) ^ _contents(pin_batch(copy.deepcopy(batch))):
                self._refusal = f"Pinning changes a batch ({min(path for path, _ in lost).removesuffix('#')})."

    @contextlib.contextmanager
    def _refusing_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            self._refusal = f"A batch cannot be pinned ({(str(error) or repr(error)).splitlines()[0][:200]})."

    def pin(self, batch: Any) -> Any:
        """Return the batch pinned, or as it is if it may not be. A pin thread calls it in the place of torch's own."""
        with _pinning:
            if self._script_pins:
                return batch if _has_captured.is_set() else pin_batch(batch)
            if self._has_evidence and not self.refusal and started_backend():
                self.check(batch)
                with self._refusing_on_error():
                    return batch if self.refusal else pin_batch(batch)
        return batch

    @contextlib.contextmanager
    def starting(self, loader: Any) -> Iterator[None]:
        """Make an iterator of this loader that starts in the block leave its pinning to the guard."""
        if not self.covers(settings_of(loader)):
            yield
        elif loader.num_workers and (self._script_pins or started_backend()):  # a pin thread would start the device
            torch.get_num_threads()  # a pin thread would otherwise set this thread's count to one too
            with pinning_through(self.pin):
                yield
        else:
            loader.pin_memory = False
            try:
                yield
            finally:
                loader.pin_memory = True

    def deliver(self, batch: Any, settings: Settings) -> Any:
        """Return what the loop is to get in the place of a batch that was loaded with these settings."""
        if not self.covers(settings):
            return batch
        if self._script_pins:  # after a capture, on the loop's own thread as without workers
            return pin_batch(batch) if _has_captured.is_set() else batch
        if not self.refusal and self._watched >= (_FIRST_BATCHES if self._has_stepped else _WATCHED_BATCHES):
            self.review()
        if self._refusal.startswith(_CHANGES) and any(each.is_pinned() for each in _tensors_in(batch)):
            return copy.deepcopy(batch)  # it was pinned before the change was seen
        if not settings.num_workers:
            batch = self.pin(batch)
        self.watch(batch)
        return batch

    def watch(self, batch: Any) -> None:
        """Note how a batch is as the loop gets it."""
        if self._script_pins or self.refusal:
            return
        tensors = _tensors_in(batch)
        if any(tensor.is_inference() for tensor in tensors):
            self._refusal = _UNCOUNTED
            return
        self._versions.append(list(map(_version_of, tensors)))
        if not self._watched:  # a change through NumPy or `.data` shows only in the values
            self._first = tensors, _contents(tensors)
            BACKWARD_HOOK.add_once(self._note_step)
        self._watched += 1

    def _note_step(self) -> None:
        self._has_stepped = True

    def review(self) -> None:
        """Look whether the loop has changed a batch that was watched. Call it once the loop has stepped."""
        first, self._first = self._first, None
        recent = list(self._versions)
        if len(recent) == _WATCHED_BATCHES:  # only the latest few, and each once more as it is forgotten
            del recent[1:-_FIRST_BATCHES]
        is_changed = any(tensor_version(counter) != version for batch in recent for counter, version in batch)
        if not self.refusal and (is_changed or (first and _contents(first[0]) != first[1])):
            self._refusal = _CHANGES + (_LATE if self._has_evidence else "")
        self._has_evidence = True


def warn_of_no_pinning(dataset: str, refusal: str) -> None:
    warn_once(f"The loader over {dataset} runs without pinning, and not as tuned. {refusal}")


def _tensors_in(batch: Any) -> list[torch.Tensor]:
    tensors = (leaf for leaf in leaves(batch) if is_dense_tensor(leaf) and leaf.is_cpu)
    return list(itertools.islice(tensors, _WATCHED_TENSORS))
