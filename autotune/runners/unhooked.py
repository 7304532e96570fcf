"""Find a process of the command that autotune did not get into."""

import contextlib
import os
import sys
import time
from pathlib import Path

import psutil

from autotune.runners.inside import hooks


def without_hooks(root: psutil.Process) -> str | None:
    """The command line of a process below `root` that has loaded torch, but not the hooks."""
    with contextlib.suppress(psutil.Error):
        for process in root.children(recursive=True) if sys.platform == "linux" else ():
            with contextlib.suppress(psutil.Error, OSError):
                if _lacks_hooks(process):
                    time.sleep(0.1)  # one that is ending, or between fork and exec, has closed its files too
                    if _lacks_hooks(process):
                        return " ".join(process.cmdline())[:200]
    return None


def _lacks_hooks(process: psutil.Process) -> bool:
    if any(file.path.endswith(os.sep + hooks.SIGN) for file in process.open_files()):
        return False
    return b"libtorch_python" in Path(f"/proc/{process.pid}/maps").read_bytes()
