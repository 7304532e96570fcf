"""`autotune report`."""

from pathlib import Path

from autotune.config import Config, shown
from autotune.errors import AutotuneError
from autotune.explain.page import render
from autotune.files import write_atomically
from autotune.session.folder import latest_result


def write_report(config: Config, output: Path | None) -> str:
    path = (output or config.folder / "autotune-report.html").absolute()
    try:
        write_atomically(path, render(latest_result(config)))
    except OSError as error:
        raise AutotuneError(f"{shown(path)}: cannot be written: {error.strerror}.") from None
    return shown(path)
