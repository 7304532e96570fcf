"""Find out which of the guard's layers work here, by trying them. A version number does not tell.

Trying a layer cannot be undone, so this file is run as a program, which prints their names.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from autotune.guard import landlock
from autotune.guard.overlays import cover, enter_namespace, mount_tmpfs, show_again, stable_path
from autotune.guard.sandbox import restricted
from autotune.guard.traps import Rules


def _landlock(folder: str) -> bool:
    """Try to put this process under Landlock. Raises OSError if the kernel cannot."""
    landlock.restrict([])
    return True


def _traps(folder: str) -> bool:
    """Try the traps. The supervisor must also be allowed to read a child's memory."""
    allowed = os.path.join(folder, "allowed")
    Path(allowed).touch()
    refusal = threading.Event()
    script = "import os, sys; os.utime(sys.argv[1]); os.utime(sys.argv[2])"
    with restricted([], Rules(lambda path: path in (allowed, os.devnull), lambda path: refusal.set())) as thread:
        status = thread.submit(subprocess.call, [sys.executable, "-IS", "-c", script, allowed, folder]).result()
    return bool(status) and refusal.is_set()


def _namespace(folder: str) -> bool:
    """Try a namespace with an overlay. Ubuntu 24.04 grants the namespace, and then refuses the mounts."""
    enter_namespace()
    mount_tmpfs(folder, 2**20)
    os.makedirs(inner := os.path.join(folder, "lower", "inner"))
    source = stable_path(inner)
    cover(os.path.dirname(inner), folder)
    show_again(source, inner, writable=False)
    return True


def _works(attempt: Callable[[str], bool], folder: str) -> bool:
    """Run an attempt in a forked process, and return whether it succeeded."""
    if not (child := os.fork()):
        try:
            os._exit(not attempt(folder))
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def working_layers(folder: str) -> list[str]:
    """Return the names of the layers that work. `folder` is empty, and may be written to."""
    attempts = {"landlock": _landlock, "traps": _traps, "namespace": _namespace}
    return [name for name, attempt in attempts.items() if _works(attempt, folder)]


if __name__ == "__main__":
    print(*working_layers(sys.argv[1]))
