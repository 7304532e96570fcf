"""Under `autotune run`: give the script's loaders the profile's settings, and say what that changed."""

import atexit
import functools
import itertools
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from autotune.config.environment import LaunchInfo
from autotune.config.errors import ProfileError, warn_once
from autotune.config.settings import WorkerInit
from autotune.config.train_config import Config, config_or_blank
from autotune.loading.batches import sample_shape
from autotune.loading.boosts import check_all_for_shortages
from autotune.loading.hooks import BACKWARD_HOOK, Layer, is_registered, register
from autotune.loading.registry import LoaderRegistry
from autotune.loading.torch_internals import on_batches
from autotune.profiles.identity import LoaderInfo, recognise
from autotune.profiles.resolver import Resolution, resolve
from autotune.profiles.storage import all_profiles, allowed_boost, profile_loaders
from autotune.training.safeguards import apply_resolution, install_safeguards

_STEPS_BEFORE_WARNING = 20


class _TunedRun:
    """Applies the profile in one process of the script."""

    def __init__(self, launch: LaunchInfo) -> None:
        self._launch, self._registry = launch, LoaderRegistry()
        self._said: set[str] = set()
        self._has_told = False  # the user knows what became of the training loader
        self.has_trained = False

    @functools.cached_property
    def _config(self) -> Config:
        return config_or_blank(Path(self._launch.config))

    @functools.cached_property
    def _recorded(self) -> list[list[LoaderInfo]]:
        """The loaders in each machine's profile. Which is this job's shows only once its ranks are known."""
        return list(filter(None, map(profile_loaders, all_profiles(self._config)[0])))

    @functools.cached_property
    def _has_cache(self) -> bool:
        return any("cache" in allowed_boost(each, self._config) for each in all_profiles(self._config)[0])

    def _say(self, line: str) -> None:
        """Print a line once, on the node's first rank."""
        if line not in self._said and os.environ.get("LOCAL_RANK", "0") == "0":
            self._said.add(line)
            print(f"autotune: {line}", file=sys.stderr)

    def _is_wanted(self, info: LoaderInfo) -> bool:
        """Whether a profile has settings for this loader. If none records loaders, it is for the training loader."""
        known = [entry for loaders in self._recorded if (entry := recognise(loaders, info))]
        if known or (self._recorded and self._config.command):
            return any(entry.tuned or entry.settings or self._has_cache for entry in known)
        if self._config.train_loader:
            return info.name == self._registry.find(self._config.train_loader)
        return info.id == next((each for each in self._registry.ids if each.looks_like_training), None)

    def start(self, loader: Any, real: Callable[[], Any]) -> Any:
        """Return the loader's iterator, after giving it its settings if this is its first epoch."""
        info, init = self._registry.identify(loader), loader.worker_init_fn
        check_all_for_shortages(repairs="handover" in self._config.allowed_boosts)
        if isinstance(init, WorkerInit):  # it has been here before, or comes from load_tuned_loader()
            if init.train and not self._has_told:
                self._has_told = True
                self._say("changed nothing: the script gets its settings from load_tuned_loader()")
            return real()
        if not self._is_wanted(info):
            return real()
        resolution = self._resolve(info)
        recorded = resolution.recorded
        self._has_told |= recorded is None or recorded.tuned
        self._say(apply_resolution(loader, info, resolution))
        if loader.num_workers != info.num_workers:  # torch would advise against a count that has been measured
            warnings.filterwarnings("ignore", f"This DataLoader will create {loader.num_workers} worker")
        iterator = real()
        if recorded and recorded.shape and resolution.is_trusted:
            on_batches(
                iterator, functools.partial(_compare_first_shape, recorded, resolution.source, itertools.count())
            )
        return iterator

    def _resolve(self, info: LoaderInfo) -> Resolution:
        """Find this loader's settings. Raise if the command's `{batch_size}` was filled from another profile."""
        filled = self._launch.batch_size
        resolution = resolve(self._config, info, passed={} if filled else {"batch_size": info.batch_size or 1})
        size = (self._config.baseline | resolution.knobs).get("batch_size")
        if (
            filled
            and resolution.is_trusted
            and (resolution.recorded is None or resolution.recorded.tuned)
            and filled != size
        ):
            raise ProfileError(
                f"{{batch_size}} was filled with {filled}, but {resolution.source} has {size} for this job. "
                "Set AUTOTUNE_RANKS to the number of ranks per node."
            )
        return resolution

    def note_training(self) -> None:
        self.has_trained = True

    def warn_if_nothing_was_tuned(self) -> None:
        """Warn if the script has built loaders or trained, and the profile was for none of its loaders."""
        is_live = is_registered(Layer.LIVE_RUN)  # the script has called live(), which takes its loader first
        if self._has_told or is_live or not (self._registry.ids or self.has_trained):
            return
        self._has_told = True
        wanted = self._recorded[0][0].id.label if self._recorded else "a shuffled one"
        has = "; ".join(each.label for each in self._registry.ids) or "no torch DataLoader"
        self._say(
            f"warning: changed nothing, as no loader was tuned. The profile is for '{wanted}', and the script has "
            f"{has}. Search again with this command."
        )


def _compare_first_shape(recorded: LoaderInfo, source: str, batch_numbers: Iterator[int], batch: Any) -> None:
    """Warn if the first batch's samples have another shape than those that the profile was made on."""
    if next(batch_numbers) == 0:
        for change in recorded.changes(shape=sample_shape(batch)):
            warn_once(f"{source} is stale: for the loader, {change}. Search again with this command.")


def install_tuned_run(launch: LaunchInfo) -> None:
    """Make this process's loaders take their settings from the profile."""
    run = _TunedRun(launch)
    install_safeguards()
    register(Layer.PROFILE, run.start)
    BACKWARD_HOOK.add_once(run.note_training)
    BACKWARD_HOOK.add_once(run.warn_if_nothing_was_tuned, after_calls=_STEPS_BEFORE_WARNING)
    atexit.register(run.warn_if_nothing_was_tuned)
