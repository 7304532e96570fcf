"""A live or a watched run, in one process: it follows each loader, and stands down if autotune itself fails."""

import contextlib
import dataclasses
import functools
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from autotune.config.environment import TRIAL_VARIABLE, WATCH, launch_info
from autotune.config.errors import ConfigError
from autotune.config.settings import Settings, with_knobs
from autotune.config.threads import WorkerInit
from autotune.config.train_config import Config, config_or_blank, optional_config
from autotune.live_run.faults import is_from_a_signal, warn_of_own_fault
from autotune.live_run.loaders import LiveLoader, WatchedLoader
from autotune.live_run.recording import Recording
from autotune.live_run.starting import apply_profile, new_follower, own_settings
from autotune.loading.building import inner_loader
from autotune.loading.hooks import replace_iterators
from autotune.loading.live_engine import IteratorStandIn, can_replace_workers, store_iterator, stored_iterator
from autotune.loading.registry import LoaderRegistry
from autotune.measure.batch_timer import ProcessTotals
from autotune.profiles import machine
from autotune.safety.safeguards import install_safeguards

_MOST_LOADERS = 64  # a script that makes ever new ones must not fill the memory with them


class LiveRun:
    def __init__(self, config: Config, command: str, *, is_watched: bool) -> None:
        self._config, self._is_watched = config, is_watched
        self.shared, self._names, self._lock = ProcessTotals(), LoaderRegistry(), threading.RLock()
        self._followers: dict[tuple[str, Settings, bool], WatchedLoader] = {}
        self._recording = Recording(config, command, self.shared.began, is_watched=is_watched)
        self._has_failed, self._reported, self._speaks = False, 0, machine.local_rank() == 0
        # Unlike `atexit`, this also runs in a rank that the script has spawned.
        multiprocessing.util.Finalize(None, self.report, exitpriority=100)

    @property
    def followers(self) -> list[WatchedLoader]:
        """The training loader's first."""
        read = [each for each in self._followers.values() if each.pace.batch_samples]
        most = max((each.pace.total.batches for each in read if each.trains), default=0)
        return sorted(read, key=lambda each: (not each.trains, each.pace.total.batches < most / 2))

    def iterate(self, loader: Any, real: Callable[[], Any]) -> Any:
        """What `iter(loader)` gives."""
        follower = None
        with self._lock, self._own_faults():
            follower = self._follower(loader)
        if not isinstance(follower, LiveLoader) and isinstance(stored_iterator(loader), IteratorStandIn):
            store_iterator(loader, None)  # torch takes the loader back
        return follower.begin(loader, real) if follower else real()

    @contextlib.contextmanager
    def _own_faults(self) -> Any:
        try:
            yield
        except Exception as error:
            if is_from_a_signal(error):
                raise
            self.give_up(error)

    def give_up(self, error: Exception) -> None:
        if not self._has_failed:
            self._has_failed = True
            for follower in self._followers.values():
                follower.stand_down()
            warn_of_own_fault(error)

    def _follower(self, loader: Any) -> WatchedLoader | None:
        known = next((each for each in self._followers.values() if each.is_of(loader)), None)
        if self._has_failed or len(self._followers) >= _MOST_LOADERS:
            return known
        signs, own = self._names.of(loader), own_settings(loader)
        if known and known.signs.name == signs.name and not isinstance(known, LiveLoader):
            return known  # its settings may now be the profile's
        if (key := (signs.name, own, can_replace_workers(loader))) not in self._followers:
            own = with_knobs(own, intra_op_threads=torch.get_num_threads())
            self._followers[key] = new_follower(self, self._config, loader, signs, own, is_watched=self._is_watched)
        elif not isinstance(self._followers[key], LiveLoader) and not self._is_watched:
            apply_profile(self, self._config, loader, signs, own)  # to a loader that has been built anew
        return self._followers[key]

    def say(self, line: str) -> None:
        if self._speaks:
            with contextlib.suppress(OSError, ValueError):  # the script may have closed it
                print(f"autotune: {line}", file=sys.stderr, flush=True)

    def keep_record(self, *, has_gained: bool = False) -> None:
        """Now and then, so that a job that is killed leaves its record, and at once its profile."""
        if (has_gained or self._recording.is_due) and self._speaks:
            self._recording.keep(self.followers, has_gained=has_gained)

    def report(self) -> None:
        """Say what came of it, if there have been batches since the last time."""
        if self.shared.batches == self._reported or self._has_failed or not self._speaks or not self.followers:
            return
        with self._own_faults():
            self._reported = self.shared.batches
            for follower in self.followers:
                follower.pace.cut()
                follower.catch_up(is_ending=True)
            for line in self._recording.close(self.followers):
                self.say(line)


@dataclasses.dataclass(frozen=True)
class _Marked(WorkerInit):
    """The mark of `live()` is on the `worker_init_fn`, which frameworks keep when they rebuild a loader."""

    config: str = ""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A loader may be sent to another process to train there."""
        vars(self).update(state)
        install_live_run()


def mark_as_live(loader: Any, config: str | os.PathLike[str] | None) -> None:
    if (inner := inner_loader(loader)) is None:
        raise ConfigError(f"live() needs a DataLoader or something that holds one, not {type(loader).__name__}.")
    path = optional_config(config).path
    if not os.environ.get(TRIAL_VARIABLE):  # there, the search decides
        init = inner.worker_init_fn
        init = init if isinstance(init, WorkerInit) else WorkerInit(None, init)
        inner.worker_init_fn = dataclasses.replace(_Marked(**vars(init)), config=str(path))
        install_live_run()


_orders = functools.cache(launch_info)


@functools.cache
def _run(config: str, pid: int) -> LiveRun | None:
    try:
        run = LiveRun(config_or_blank(Path(config)), _orders().command, is_watched=_orders().mode == WATCH)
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
def install_live_run() -> None:
    install_safeguards()  # first, so that they see only the loaders that are left to torch
    replace_iterators(_iterate)
    if _orders().mode:
        _warn_if_there_is_no_loader()
