"""Get in where loaders start iterating: for all of them under `autotune run`, or for those given to `live()`."""

import dataclasses
import functools
import multiprocessing.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from autotune import safeguards
from autotune.building import inner_loader
from autotune.config import config_or_blank, optional_config
from autotune.engines.kinds import replace_iterators
from autotune.errors import ConfigError
from autotune.orders import TRIAL, WATCH, own_orders
from autotune.steering.faults import warn_of_own_fault
from autotune.steering.run import Run
from autotune.threads import WorkerInit


@dataclasses.dataclass(frozen=True)
class _Marked(WorkerInit):
    """The mark of `live()` is on the `worker_init_fn`, which frameworks keep when they rebuild a loader."""

    config: str = ""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A loader may be sent to another process to train there."""
        vars(self).update(state)
        install()


def mark(loader: Any, config: str | os.PathLike[str] | None) -> None:
    if (inner := inner_loader(loader)) is None:
        raise ConfigError(f"live() needs a DataLoader or something that holds one, not {type(loader).__name__}.")
    path = optional_config(config).path
    if not os.environ.get(TRIAL):  # there, the search decides
        init = inner.worker_init_fn
        init = init if isinstance(init, WorkerInit) else WorkerInit(None, init)
        inner.worker_init_fn = dataclasses.replace(_Marked(**vars(init)), config=str(path))
        install()


_orders = functools.cache(own_orders)


@functools.cache
def _run(config: str, pid: int) -> Run | None:
    try:
        run = Run(config_or_blank(Path(config)), _orders().command, is_watched=_orders().mode == WATCH)
    except Exception as error:
        warn_of_own_fault(error)
        return None
    if shell := getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)():
        shell.events.register("post_run_cell", lambda _: run.report())  # a notebook's process never ends in sight
    return run


def _iterate(loader: Any, real: Callable[[], Any]) -> Any:
    init, orders = loader.worker_init_fn, _orders()
    config = orders.config if orders.mode else init.config if isinstance(init, _Marked) else None
    return run.iterate(loader, real) if config and (run := _run(config, os.getpid())) else real()


def _warn_if_there_is_no_loader() -> None:
    """A launcher also imports torch, and has no loader. It does not train, either."""
    real = torch.autograd.backward

    def warn() -> None:
        if not _run.cache_info().currsize:
            print(
                "autotune: warning: the script trained without a torch DataLoader, so nothing was seen.",
                file=sys.stderr,
            )

    @functools.wraps(real)
    def backward(*arguments: Any, **options: Any) -> None:
        if torch.autograd.backward is backward:
            torch.autograd.backward = real
            multiprocessing.util.Finalize(None, warn, exitpriority=100)
        real(*arguments, **options)

    torch.autograd.backward = backward


@functools.cache
def install() -> None:
    safeguards.install()  # first, so that they see only the loaders that are left to torch
    replace_iterators(_iterate)
    if _orders().mode:
        _warn_if_there_is_no_loader()
