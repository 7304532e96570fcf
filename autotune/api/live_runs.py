"""Tune or time a loader while the script trains with it."""

import os
import sys
from typing import TypeVar, cast

from autotune.config.environment import TRIAL_VARIABLE
from autotune.config.settings import cache_argument
from autotune.config.train_config import ConfigPath

_Loader = TypeVar("_Loader")


def live(
    loader: _Loader, *, config: ConfigPath = None, exact: bool = False, cache: str | bool | None = None
) -> _Loader:
    """Make a loader tune itself while it is used, and return it. Its samples and their order stay the same.

    It may be a DataLoader or something that holds one. No config is needed. With `exact`, every batch and every random
    number stays as it is, so that only boosts are tried. `cache` is "files", "all" or False, in place of the config's.
    """
    from autotune.live_run.run import mark_as_live

    mark_as_live(loader, config, exact=exact, cache=cache_argument(cache))
    return loader


def watch(source: _Loader) -> _Loader:
    """Time a source of batches, and say at the end why training was slow. Returns what to use in the source's place.

    It may be any iterable, or a function that returns a batch. Nothing about its batches changes.
    """
    from autotune.live_run.sources import watched_source

    return source if os.environ.get(TRIAL_VARIABLE) else cast(_Loader, watched_source(source))


def metrics() -> dict[str, float]:
    """Return figures of about the last ten seconds of training, for any logger. Empty where nothing is watched."""
    if not (live_runs := sys.modules.get("autotune.live_run.run")) or not (runs := live_runs.started_runs()):
        return {}
    from autotune.live_run.metrics import recent_metrics

    return recent_metrics(runs[0])
