"""Under `autotune run`: give the script's training loader the profile's settings."""

import atexit
import functools
import itertools
import os
import sys
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from autotune.building import retune, settings_of
from autotune.config import Config, load_config
from autotune.errors import ProfileError
from autotune.lookup import look_up
from autotune.profile import all_profiles
from autotune.script.hooks import FILLED_BATCH_SIZE
from autotune.script.identity import Names, is_same
from autotune.settings import changed, describe, knob_values
from autotune.threads import WorkerInit
from autotune.trial.sampling import length_of

_STEPS_BEFORE_WARNING = 20


class _Applier:
    def __init__(self, config_path: str) -> None:
        self._config_path, self._names = config_path, Names()
        self._settled = False  # a loader has its settings, or the user was told that none has

    @functools.cached_property
    def _config(self) -> Config:
        return load_config(self._config_path)

    @functools.cached_property
    def _recorded(self) -> dict[str, Any]:
        return next((each.workload for each in all_profiles(self._config)[0] if "loader" in each.workload), {})

    def _trains(self, loader: Any) -> bool:
        name, config, recorded = self._names.of(loader), self._config, self._recorded
        if recorded and is_same(name, length_of(loader.dataset), recorded["loader"], recorded.get("loader_items")):
            return True
        if recorded and config.command:
            return False
        if config.train_loader:
            return self._names.matches(name, config.train_loader)
        return name == next((each for each in self._names.order if ", shuffled, no." in each), None)

    def offer(self, loader: Any) -> None:
        if isinstance(init := loader.worker_init_fn, WorkerInit):  # from load_tuned_loader(), or it came by before
            self._names.of(loader)
            self._settled |= init.train
        elif self._trains(loader):
            self._apply(loader)
            self._settled = True

    def _apply(self, loader: Any) -> None:
        # Looked up only now, when a launcher such as Lightning's has said how many ranks there are.
        config, filled = self._config, os.environ.get(FILLED_BATCH_SIZE)
        found = look_up(config, strict=False, passed=() if filled else ("batch_size",))
        if filled and int(filled) != (size := (config.baseline | found.tuned)["batch_size"]):
            raise ProfileError(
                f"{{batch_size}} was filled with {filled}, but {found.source} has {size} for this job. "
                "Set AUTOTUNE_RANKS to the number of ranks per node."
            )
        threads = {knob: value for knob, value in config.baseline.items() if "threads" in knob}
        tuned = {knob: value for knob, value in found.tuned.items() if knob != "batch_size"}
        settings = changed(settings_of(loader), **threads | tuned)
        retune(loader, settings)
        settings.apply_threads()
        print(f"autotune: {describe(knob_values(settings))} (from {found.source})", file=sys.stderr)

    def warn_if_idle(self) -> None:
        if self._names.order and not self._settled:
            self._settled = True
            wanted = self._recorded.get("loader", "a shuffled one")
            print(
                f"autotune: warning: no loader was tuned. The profile is for '{wanted}', and the script has "
                f"{'; '.join(self._names.order)}. Search again with this command.",
                file=sys.stderr,
            )


def install(config_path: str) -> None:
    applier, steps = _Applier(config_path), itertools.count(1)
    real_iter, real_backward = DataLoader.__iter__, torch.autograd.backward

    def tuned_iter(loader: Any) -> Any:
        if get_worker_info() is None:
            applier.offer(loader)
        return real_iter(loader)

    @functools.wraps(real_backward)
    def backward(*arguments: Any, **options: Any) -> None:
        if next(steps) == _STEPS_BEFORE_WARNING:
            if torch.autograd.backward is backward:
                torch.autograd.backward = real_backward  # so that the rest of training pays nothing
            applier.warn_if_idle()
        real_backward(*arguments, **options)

    DataLoader.__iter__ = tuned_iter  # type: ignore[method-assign]
    torch.autograd.backward = backward
    atexit.register(applier.warn_if_idle)
