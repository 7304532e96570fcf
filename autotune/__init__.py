"""Tune PyTorch data loading for a machine, and train with the result."""

from autotune.api.live_runs import live, metrics, watch
from autotune.api.loaders import load_tuned_loader, tuned_settings
from autotune.api.searches import tune, tune_loader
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
    "metrics",
    "tune",
    "tune_loader",
    "tuned_settings",
    "watch",
]
