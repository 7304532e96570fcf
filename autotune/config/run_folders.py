"""The folders under `.autotune/`: one for each search, live run or watched run."""

import shutil
import time
from pathlib import Path

from autotune.config.train_config import Config

_KEPT = 10  # and any from the last week


def _root(config: Config) -> Path:
    return config.folder / ".autotune" / config.name


def _newest_first(root: Path) -> list[Path]:
    return sorted(root.glob("2*"), reverse=True)


def run_folders(config: Config) -> list[Path]:
    return _newest_first(_root(config))


def new_run_path(config: Config) -> Path:
    return _root(config) / f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{time.time_ns() % 10**9:09}"


def create_run_folder(path: Path) -> None:
    """Make a run's folder, and remove old ones."""
    path.mkdir(parents=True)
    (path.parent.parent / ".gitignore").write_text("*\n")
    for old in _newest_first(path.parent)[_KEPT:]:
        if time.time() - old.stat().st_mtime > 7 * 86400:
            shutil.rmtree(old, ignore_errors=True)
