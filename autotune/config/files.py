"""Write, name and remove autotune's own files and folders."""

import contextlib
import os
import shutil
import stat
import sys
import tempfile
from pathlib import Path

from autotune.config.errors import WorkloadError


def write_atomically(path: Path, content: str | bytes) -> None:
    """Write a file so that a reader sees the old content or the new, never a part of either."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


# A socket's path holds about 104 bytes, and torch and multiprocessing make theirs up to 58 below this.
_MAX_PATH_LENGTH = 45
_MIN_FREE_MB = 16


def make_temporary_folder() -> Path:
    """Create a folder in TMPDIR, or in /tmp if TMPDIR is full or its path is too long for a socket."""
    with contextlib.suppress(OSError):
        for base in map(os.path.realpath, (tempfile.gettempdir(), "/tmp")):
            is_short = sys.platform == "win32" or len(os.fsencode(base)) <= _MAX_PATH_LENGTH
            if is_short and shutil.disk_usage(base).free >= _MIN_FREE_MB * 2**20:
                return Path(tempfile.mkdtemp(prefix="autotune-", dir=base))
    raise WorkloadError(
        f"There is no temporary folder with {_MIN_FREE_MB} MB free and a path of at most {_MAX_PATH_LENGTH} "
        "characters. Set TMPDIR to one."
    )


def remove_folder(folder: str | Path) -> None:
    """Remove a folder of autotune's, even if the script made parts of it read-only. Links are not followed."""
    for at, inner, _ in os.walk(folder):
        for path in (os.path.join(at, name) for name in inner):
            with contextlib.suppress(OSError):
                if not os.path.islink(path):
                    os.chmod(path, stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)


def display_path(path: Path) -> str:
    """Return the path relative to the working folder if it lies inside it, for use in messages."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


AUTOTUNE_FOLDER = f"{Path(__file__).parent.parent}{os.sep}"
