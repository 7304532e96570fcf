"""`autotune report`."""

from pathlib import Path

from autotune.config.errors import AutotuneError
from autotune.config.files import write_atomically
from autotune.config.train_config import Config, display_path
from autotune.report.page import render
from autotune.search.journal import latest_result


def write_report(config: Config, output: Path | None) -> str:
    path = (output or config.folder / "autotune-report.html").absolute()
    try:
        write_atomically(path, render(latest_result(config)))
    except OSError as error:
        raise AutotuneError(f"{display_path(path)}: cannot be written: {error.strerror}.") from None
    return display_path(path)
