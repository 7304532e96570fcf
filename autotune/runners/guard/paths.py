"""Small questions about absolute paths."""

import os
from collections.abc import Iterable


def within(path: str, folders: Iterable[str]) -> bool:
    """Whether `path` is one of `folders`, or lies in one."""
    return any(path == folder or path.startswith(os.path.join(folder, "")) for folder in folders)


def outermost(paths: Iterable[str]) -> list[str]:
    """The paths that lie in none of the others."""
    found: list[str] = []
    for path in sorted(paths, key=len):
        if not within(path, found):
            found.append(path)
    return found


def existing_folder(path: str) -> str:
    """`path` if it is a folder, else the nearest folder above it."""
    while not os.path.isdir(path) and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return path


def under(root: str, path: str) -> str:
    """Where `path` lies in a copy of the file system that starts at `root`."""
    drive, rest = os.path.splitdrive(path)
    return root + (os.sep + drive.strip("\\:") if drive else "") + rest.rstrip(os.sep)
