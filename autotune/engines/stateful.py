"""The engine of torchdata's StatefulDataLoader, whose position can be saved and restored."""

import copy
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from autotune.engines.stock import Engine
from autotune.settings import Settings

MODULE = "torchdata.stateful_dataloader"


def stateful_class() -> Any:
    """None until the script has imported it."""
    return getattr(sys.modules.get(MODULE), "StatefulDataLoader", None)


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
