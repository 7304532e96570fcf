"""Choose a loader's engine, and get in where loaders of every kind start iterating."""

import functools
import multiprocessing
from collections.abc import Callable
from typing import Any

import wrapt
from torch.utils.data import DataLoader

from autotune.loading.engines import (
    STATEFUL_MODULE,
    Engine,
    StatefulEngine,
    ThreadedEngine,
    has_thread_workers,
    stateful_class,
)
from autotune.loading.torch_internals import in_worker

# Takes the loader, and a function that starts its real iterator. Returns the iterator to use.
Hook = Callable[[Any, Callable[[], Any]], Any]


class InternalLoader(DataLoader[Any]):
    """A loader of autotune's, which no hook sees."""


def engine_for(loader: Any) -> type[Engine]:
    if isinstance(loader, stateful_class() or ()):
        return StatefulEngine
    return ThreadedEngine if has_thread_workers(loader) else Engine


def in_training_process() -> bool:
    # `get_worker_info()` cannot tell: with thread workers it answers in every thread.
    return not multiprocessing.current_process().daemon and not in_worker()


def _patch(cls: Any, name: str, hook: Hook, *, users_only: bool = True) -> None:
    real = getattr(cls, name)

    @functools.wraps(real)
    def method(loader: Any) -> Any:
        is_seen = not users_only or (in_training_process() and not isinstance(loader, InternalLoader))
        return hook(loader, lambda: real(loader)) if is_seen else real(loader)

    setattr(cls, name, method)


def as_iterators_are_made(hook: Hook) -> None:
    """Let `hook` make the iterator of every loader, once its settings are final. It runs beneath all other hooks."""
    _patch(DataLoader, "_get_iterator", hook, users_only=False)
    wrapt.register_post_import_hook(
        lambda module: _patch(module.StatefulDataLoader, "_get_iterator", hook, users_only=False), STATEFUL_MODULE
    )


def replace_iterators(hook: Hook) -> None:
    """Let `hook` answer `iter(loader)`, for every loader of the training process."""
    _patch(DataLoader, "__iter__", hook)
    wrapt.register_post_import_hook(lambda module: _patch(module.StatefulDataLoader, "__iter__", hook), STATEFUL_MODULE)


def before_workers_start(hook: Hook) -> None:
    """Call `hook` while a loader's settings can still change. A stateful loader also starts in `state_dict()`."""
    replace_iterators(hook)
    wrapt.register_post_import_hook(
        lambda module: _patch(module.StatefulDataLoader, "_get_iterator", hook), STATEFUL_MODULE
    )
