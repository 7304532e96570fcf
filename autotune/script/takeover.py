"""In a search: find the script's training loader, and put the feed in its place."""

import atexit
import collections
import functools
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from autotune import loader as training
from autotune.config import load_config
from autotune.errors import ConfigError
from autotune.script.identity import Names, shuffles
from autotune.settings import KNOBS
from autotune.threads import WorkerInit
from autotune.trial import state
from autotune.trial.feed import Feed
from autotune.trial.host import sample_counter
from autotune.trial.link import Link, failure_from, orders, pulse
from autotune.trial.messages import Failure
from autotune.trial.sampling import length_of
from autotune.trial.source import Source

_real_iter = DataLoader.__iter__
_PATIENCE = 5.0  # seconds of training with no loader in sight, or of a shuffled loader with no training


class _Script:
    """What is known of the script that this process runs."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.config = load_config(orders().config)
        self.link = Link()
        self.names = Names()
        self.choice = orders().loader or self.config.train_loader
        self.backwards = 0
        self.unfed_since: tuple[float, int] | None = None
        self.delivered: collections.Counter[str] = collections.Counter()
        self.taken: str | None = None
        self.feed: Feed | None = None
        self.inside = False
        self.epoch_batches: int | None = None
        self._previous_hook = sys.excepthook
        sys.excepthook = self._on_exception
        atexit.register(self._on_exit)

    def take(self, name: str, loader: Any, traced: bool) -> None:
        tunable = set(KNOBS) - getattr(loader.worker_init_fn, "fixed", set())
        if not (self.config.has_placeholder("batch_size") or training.consulted):
            tunable.discard("batch_size")
        length, self.epoch_batches = length_of(loader.dataset), length_of(loader)
        description = f"{type(loader).__name__} over {name.rpartition(',')[0]}" + (
            f", {length} items" if length else ""
        )
        description += f" (loader {self.names.order.index(name) + 1} in order of use)"
        source = Source.copying(loader, _real_iter, sample_counter(self.config))
        self.feed = Feed(self.config, self.link, source, tunable, traced, loader=name, loader_description=description)
        self._batches, self.taken = self.feed.batches(), name

    def next_batch(self, resumed: bool) -> Any:
        assert self.feed
        self.feed.timer.interrupted |= resumed
        self.inside = True
        try:
            return next(self._batches)
        except BaseException as error:
            self.stop(failure_from(error, self.link.where))
        finally:
            self.inside = False

    def stop(self, failure: Failure) -> None:
        """Report, and wait to be ended: raising would run the script's handlers, which may save."""
        self.link.send("failure", failure)
        time.sleep(60)
        os._exit(1)

    def on_backward(self) -> None:
        self.backwards += 1
        if self.feed:
            return
        pulse()
        since, count = self.unfed_since = self.unfed_since or (time.monotonic(), self.backwards)
        if self.choice and self.names.order and self.backwards > 50 and not orders().loader:
            self.stop(self._no_such_loader())
        if time.monotonic() - since > _PATIENCE and self.backwards - count >= 10:
            self.stop(Failure("error", "the script trains without iterating a torch DataLoader", where="setup"))

    def _no_such_loader(self) -> Failure:
        listing = "; ".join(f"{number}: {name}" for number, name in enumerate(self.names.order, 1))
        problem = f"{self.config.shown}: train_loader: the script has no loader '{self.choice}'. It has {listing}."
        return failure_from(ConfigError(problem), "setup")

    def _on_exception(self, kind: Any, error: BaseException, trace: Any) -> None:
        self._previous_hook(kind, error, trace)
        failure = failure_from(error, self.link.where)
        if self.feed:
            self.link.send("fed", self.feed.timer.fed)
            # The feed's epoch has no end, and a schedule such as OneCycleLR refuses to go past its own.
            if failure.kind == "error" and self.epoch_batches and self.feed.timer.fed >= self.epoch_batches:
                failure = Failure("ended", failure.message, failure.details, failure.where)
        self.stop(failure)

    def _on_exit(self) -> None:
        if self.feed:
            self.link.send("fed", self.feed.timer.fed)
        elif self.choice and self.names.order:
            self.link.send("failure", self._no_such_loader())
        elif self.delivered:
            self.link.send("candidate", self.delivered.most_common(1)[0][0])


@functools.cache
def _script() -> _Script:
    return _Script()


def _is_rank() -> bool:
    return get_worker_info() is None and not multiprocessing.current_process().daemon


class _Watched:
    """The script's own iterator, until it proves to be the one that training reads."""

    def __init__(self, script: _Script, loader: Any) -> None:
        self._script, self._loader, self._name = script, loader, script.names.of(loader)
        self._real: Any = None
        self._count, self._backwards, self._began = 0, 0, 0.0
        self._trace: object = None

    def __iter__(self) -> Iterator[Any]:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._start(), name)

    def _start(self) -> Any:
        if self._real is None:
            if not self._loader.num_workers and self._script.taken is None:
                self._trace = state.trace(self._loader)
            self._real, self._began = _real_iter(self._loader), time.monotonic()
        return self._real

    def _trains(self) -> bool:
        script, init = self._script, self._loader.worker_init_fn
        if isinstance(init, WorkerInit) and not init.train:
            return False
        if script.choice:
            # A script may look at a batch before it trains, unless it is known never to train.
            return script.names.matches(self._name, script.choice) and (self._count > 0 or bool(orders().loader))
        if not self._count:
            return False
        if script.backwards > self._backwards:
            return True
        waited = time.monotonic() - self._began > _PATIENCE and torch.is_grad_enabled()
        return waited and (isinstance(init, WorkerInit) or shuffles(self._loader))

    def __next__(self) -> Any:
        script = self._script
        if script.taken is None and self._trains():
            traced = self._trace is not None and state.trace(self._loader) != self._trace
            if hasattr(self._real, "_shutdown_workers"):
                self._real._shutdown_workers()
            try:
                script.take(self._name, self._loader, traced)
            except Exception as error:
                script.stop(failure_from(error, "setup"))
        self._count += 1
        if script.taken == self._name:
            return script.next_batch(resumed=self._count == 1)
        batch = next(self._start())
        self._backwards, script.unfed_since = script.backwards, None
        script.delivered[self._name] += 1 + 100 * torch.is_grad_enabled()
        if script.feed:
            script.feed.timer.interrupted = True
        pulse()
        return batch


def install() -> None:
    def watched_iter(loader: Any) -> Any:
        if not _is_rank() or _script().inside:
            return _real_iter(loader)
        return _Watched(_script(), loader)

    real_backward = torch.autograd.backward

    @functools.wraps(real_backward)
    def backward(*arguments: Any, **options: Any) -> None:
        if _is_rank():
            _script().on_backward()
        real_backward(*arguments, **options)

    DataLoader.__iter__ = watched_iter  # type: ignore[method-assign]
    torch.autograd.backward = backward
