"""Find out which of the guard's layers work here, by trying them. A version number does not tell."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from autotune.guard import landlock
from autotune.guard.overlays import cover, enter_namespace, mount_tmpfs, show_again, stable_path
from autotune.guard.sandbox import restricted


def _landlock(folder: str) -> bool:
    landlock.restrict([])
    return True


def _traps(folder: str) -> bool:
    """The keeper must also be allowed to read a child's memory."""
    allowed = os.path.join(folder, "allowed")
    Path(allowed).touch()
    refusal = threading.Event()
    script = "import os, sys; os.utime(sys.argv[1]); os.utime(sys.argv[2])"
    with restricted([], lambda path: path in (allowed, os.devnull), lambda path: refusal.set()) as thread:
        status = thread.submit(subprocess.call, [sys.executable, "-IS", "-c", script, allowed, folder]).result()
    return bool(status) and refusal.is_set()


def _namespace(folder: str) -> bool:
    """Ubuntu 24.04 grants the namespace, and then refuses the mounts."""
    enter_namespace()
    mount_tmpfs(folder, 2**20)
    os.makedirs(inner := os.path.join(folder, "lower", "inner"))
    source = stable_path(inner)
    cover(os.path.dirname(inner), folder)
    show_again(source, inner, writable=False)
    return True


def _works(attempt: Callable[[str], bool], folder: str) -> bool:
    if not (child := os.fork()):
        try:
            os._exit(not attempt(folder))
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def working_layers(folder: str) -> list[str]:
    """`folder` is empty, and may be written to."""
    attempts = {"landlock": _landlock, "traps": _traps, "namespace": _namespace}
    return [name for name, attempt in attempts.items() if _works(attempt, folder)]


if __name__ == "__main__":
    print(*working_layers(sys.argv[1]))
