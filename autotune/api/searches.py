"""Search from Python: for a config, or for a loader in this process."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

from autotune.config.settings import cache_argument
from autotune.config.train_config import Config, ConfigPath, load_config
from autotune.profiles.storage import Profile

if TYPE_CHECKING:
    from autotune.report.outcome import Outcome
    from autotune.search.run import SearchOptions
    from autotune.search.session import Progress

_Loader = TypeVar("_Loader")


def tune_loader(
    loader: _Loader,
    step: Callable[[Any], object] | float | None = None,
    *,
    budget: float | str | None = None,
    cache: str | bool | None = None,
) -> _Loader:
    """Search now, in this process, print the findings, and return a tuned copy of the DataLoader.

    `step` is the seconds that a step takes, or a function of a batch. A function is really called, hundreds of times
    and also on repeated batches, so give it a model that you can throw away. `budget` is seconds, or text such as "2m".
    `cache` is "files", "all" or False.
    """
    from autotune.report.outcome import conclude
    from autotune.report.terminal import TerminalProgress, print_in_process_outcome
    from autotune.search.in_process import search_in_process, tuned_copy

    with TerminalProgress(is_script=False).showing() as progress:
        result = search_in_process(loader, step, budget, progress, cache_argument(cache))
    copy, remark = tuned_copy(loader, result)
    print_in_process_outcome(conclude(result), copy.num_workers, remark)
    return cast(_Loader, copy)


def tune(
    config: ConfigPath = None, *, budget: float | str | None = None, seed: int = 0, ranks: int | None = None
) -> Profile:
    """Search for this machine's best settings, write its profile and return it.

    `budget` is seconds, or text such as "2m". Raises ConfigError for a bad config, and WorkloadError when no setting
    can run.
    """
    from autotune.search.run import SearchOptions
    from autotune.search.session import Progress

    return search_and_save(load_config(config), SearchOptions.parse(budget, seed, ranks), Progress()).profile


def search_and_save(config: Config, options: SearchOptions, progress: Progress) -> Outcome:
    """Run a search, diagnose its result, and write the profile and the record. `autotune search` calls it too."""
    from autotune.report.outcome import conclude
    from autotune.report.storage import save_outcome
    from autotune.search.run import run_search

    result, node = run_search(config, options, progress)
    return save_outcome(conclude(result), node)
