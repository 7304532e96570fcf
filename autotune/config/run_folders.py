"""The folders under `.autotune/`: one for each search, live run or watched run."""

import shutil
import time
from pathlib import Path

from autotune.config.train_config import Config

_KEPT_RUNS = 10  # older ones are removed once they are a week old


def _root(config: Config) -> Path:
    return config.folder / ".autotune" / config.name


def run_folders(config: Config) -> list[Path]:
    """Return the config's run folders, newest first."""
    return sorted(_root(config).glob("2*"), reverse=True)


def create_run_folder(config: Config) -> Path:
    """Create a folder that is named after the present time, and remove old ones."""
    path = _root(config) / f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{time.time_ns() % 10**9:09}"
    path.mkdir(parents=True)
    (path.parent.parent / ".gitignore").write_text("*\n")
    for old in run_folders(config)[_KEPT_RUNS:]:
        if time.time() - old.stat().st_mtime > 7 * 86400:
            shutil.rmtree(old, ignore_errors=True)
    return path
