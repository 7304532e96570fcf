"""Give a map dataset's loader the settings of a profile, once the run itself has shown that they are safe."""

import collections
from collections.abc import Callable
from typing import Any

import torch

from autotune.config.errors import warn_once
from autotune.config.knobs import KNOBS, LOADER_KNOBS
from autotune.config.settings import (
    Settings,
    TuningInfo,
    WorkerInit,
    changed_knobs,
    describe_knobs,
    of_workers,
    with_exact_boosts,
)
from autotune.loading.boosts import repairs_all
from autotune.loading.pinning import warn_of_no_pinning
from autotune.measure.batch_timer import BatchTimer, ProcessTotals
from autotune.measure.records import Resources, Workload
from autotune.profiles import machine
from autotune.safety.changes import warn_of_restart
from autotune.safety.run_evidence import CheckBudget
from autotune.training.feed import MAX_FAILURES, LiveFeed
from autotune.training.map_iterator import MapIterator
from autotune.training.permits import Permits

_recent: collections.deque["TunedFeed"] = collections.deque(maxlen=8)  # scripts build their loaders anew for each epoch


class TunedFeed:
    """A feed that starts on the script's own workers, and goes over to the tuned ones after its first batch."""

    def __init__(self, loader: Any, baseline: Settings, tuned: Settings, tuning: TuningInfo) -> None:
        self._tuned, self._tuning, self._name = tuned, tuning, type(loader.dataset).__name__
        self._trains, self._failures = _trains(loader), 0
        timer = BatchTimer(ProcessTotals(), lambda batch: self.feed.timer.closed.clear(), reads_gpu=False)
        self.feed = LiveFeed(
            loader,
            baseline,
            timer,
            CheckBudget(),
            offered=tuned.boosts,
            trains=self._trains,
            listed=tuning.listed,
            repairs=bool(tuned.boosts) or repairs_all(),
        )
        boosts = tuple(dict(tuned.boosts))
        workload = Workload(machine.detect(1), Resources(1), baseline, tuple(KNOBS), can_pin=True, boosts=boosts)
        # The tuned values are the only ones on offer. The profile's needs of memory were checked as it was read.
        offered = {knob: (getattr(tuned, knob),) for knob in KNOBS if getattr(tuned, knob) is not None}
        self._permits = Permits(self.feed, workload, offered, listed=tuning.listed)
        self._is_settled = self._has_warned = False
        self.feed.wanted, self.feed.on_batch = with_exact_boosts(baseline, tuned.boosts), self._on_batch

    @classmethod
    def of(cls, loader: Any, baseline: Settings, tuned: Settings, tuning: TuningInfo) -> "TunedFeed":
        """Return the feed of an earlier loader that this one replaces, with its evidence, or else a new one."""
        for each in _recent:
            is_alike = (each.feed.baseline, each._tuned, each._tuning) == (baseline, tuned, tuning)
            is_idle = each.feed.loader is None or not each.feed.timer.is_open
            if is_alike and is_idle and each._trains == _trains(loader) and each.feed.evidence.is_about(loader):
                return each
        _recent.append(made := cls(loader, baseline, tuned, tuning))
        return made

    def start(self, loader: Any, real: Callable[[], Any]) -> Any:
        """Return the iterator of the next epoch."""
        if not self.feed.bind(loader):
            self._is_settled = False
        elif self._has_warned:
            self._show(self.feed.wanted)
        return self.feed.timer.begin(lambda: MapIterator(self.feed, loader))

    def _take_failures(self) -> None:
        """Let the tuned settings be tried again after a failure, or tell the user that they will not be."""
        feed = self.feed
        while feed.failures:
            why, self._failures = feed.failures.pop(0)[1], self._failures + 1
            self._is_settled = bool(feed.stop_reason) or self._failures >= MAX_FAILURES
            if self._is_settled:
                self._warn(feed.baseline, why)

    def _on_batch(self) -> None:
        """Go over to the tuned settings as soon as the evidence is there, and tell the user if it is against them."""
        feed = self.feed
        self._take_failures()
        if feed.changed_between_epochs:
            warn_of_restart(feed.changed_between_epochs)
            feed.changed_between_epochs = ""
        if feed.pinning.refusal and feed.wanted.pin_memory and not feed.baseline.pin_memory:
            warn_of_no_pinning(self._name, feed.pinning.refusal)
        if feed.fixed_because and not self._has_warned:
            self._warn(feed.wanted, feed.fixed_because)
        if self._is_settled:
            return
        feed.wanted = self._permits.permit(self._tuned, feed.wanted) or feed.wanted
        reason = feed.stop_reason or " ".join(self._permits.reasons.values())
        self._is_settled = not self._permits.is_waiting
        if reason and of_workers(feed.wanted) != of_workers(self._tuned):
            self._warn(feed.wanted, reason)

    def _show(self, settings: Settings) -> None:
        """Make the loader's attributes say which settings it really has."""
        if (loader := self.feed.loader) is not None:
            vars(loader).update({knob: getattr(settings, knob) for knob in LOADER_KNOBS if knob != "batch_size"})

    def _warn(self, settings: Settings, reason: str) -> None:
        """Say that the loader does not have its tuned settings, why, and what that costs."""
        self._show(settings)
        gain, self._has_warned = self._tuning.gain, True
        cost = f" The tuned settings were {gain:.1f}x as fast as the script's own." if gain else ""
        warn_once(
            f"The loader over {self._name} runs with {describe_knobs(changed_knobs(self._tuned, settings))}, "
            f"and not as tuned: {reason.rstrip('.')}.{cost}"
        )


def _trains(loader: Any) -> bool:
    return WorkerInit.of(loader).train and torch.is_grad_enabled()
