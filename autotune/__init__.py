"""Tune PyTorch data loading for a machine, and train with the result."""

from __future__ import annotations

import os

from autotune.errors import AutotuneError, AutotuneWarning, ConfigError, ProfileError, WorkloadError
from autotune.loader import load_tuned_loader, tuned_settings
from autotune.profile import Profile
from autotune.settings import Settings

__all__ = [
    "AutotuneError",
    "AutotuneWarning",
    "ConfigError",
    "Profile",
    "ProfileError",
    "Settings",
    "WorkloadError",
    "load_tuned_loader",
    "tune",
    "tuned_settings",
]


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
    from autotune.config import load_config
    from autotune.session.hosting import Options
    from autotune.session.search import search

    return search(load_config(config), Options.given(budget, seed, ranks)).profile
