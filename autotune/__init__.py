"""Tune PyTorch data loading for a machine, and train with the result."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, TypeVar

from autotune.api import load_tuned_loader, tuned_settings
from autotune.config.errors import AutotuneError, AutotuneWarning, ConfigError, ProfileError, WorkloadError
from autotune.config.settings import Settings
from autotune.profiles.storage import Profile

__all__ = [
    "AutotuneError",
    "AutotuneWarning",
    "ConfigError",
    "Profile",
    "ProfileError",
    "Settings",
    "WorkloadError",
    "live",
    "load_tuned_loader",
    "tune",
    "tune_loader",
    "tuned_settings",
]

_Loader = TypeVar("_Loader")


def live(loader: _Loader, *, config: str | os.PathLike[str] | None = None) -> _Loader:
    """The same loader, which now tunes itself while it is used. Its samples and their order stay the same.

    It may be a DataLoader or something that holds one. No config is needed.
    """
    from autotune.live_run.run import mark_as_live

    mark_as_live(loader, config)
    return loader


def tune_loader(
    loader: _Loader, step: Callable[[Any], object] | float | None = None, *, budget: float | str | None = None
) -> _Loader:
    """Search now, in this process, print the findings, and return a tuned copy of the DataLoader.

    `step` is the seconds that a step takes, or a function of a batch. A function is really called, hundreds of times
    and also on repeated batches, so give it a model that you can throw away. `budget` is seconds, or text such as "2m".
    """
    from autotune.search.in_process import tuned_copy

    copy: _Loader = tuned_copy(loader, step, budget)
    return copy


def tune(
    config: str | os.PathLike[str] | None = None,
    *,
    budget: float | str | None = None,
    seed: int = 0,
    ranks: int | None = None,
) -> Profile:
    """Search for this machine's best settings, write its profile and return it.

    `budget` is seconds, or text such as "2m". Raises ConfigError for a bad config and
    WorkloadError when no setting can run.
    """
    # Imported here so that training never pays for the search.
    from autotune.config.train_config import load_config
    from autotune.search.hosting import SearchOptions
    from autotune.search.run import search

    return search(load_config(config), SearchOptions.given(budget, seed, ranks)).profile
