"""Keep the writes that are thrown away from filling the disk or the memory."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping

from autotune.limits import Memory

_SHARE = 4  # a quarter of what is free
_MOST = 100 * 10**9


def stored_files(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    for at, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                yield os.path.join(at, name), os.lstat(os.path.join(at, name))


class _Store:
    def __init__(self, folder: str, limit: int) -> None:
        self.limit, self._folder = limit, folder
        self._free_when_counted, self._counted = shutil.disk_usage(folder).free, 0

    def is_over(self) -> bool:
        """Files are counted only when the disk has lost enough space, which others may have taken."""
        free = shutil.disk_usage(self._folder).free
        self._free_when_counted = max(free, self._free_when_counted)
        # What is left must also exceed what we hold, however much the others take.
        if self._counted + self._free_when_counted - free > min(self.limit, free):
            sizes = (found.st_size for _, found in stored_files(self._folder))
            self._free_when_counted, self._counted = free, sum(sizes)
        return self._counted > min(self.limit, free)


class Allowance:
    """Watches the folders that take the script's writes. Each comes with whether it lies in memory."""

    def __init__(self, folders: Mapping[str, bool]) -> None:
        self._stores = []
        for folder, in_memory in folders.items():
            room = min(shutil.disk_usage(folder).free, Memory().free() if in_memory else _SHARE * _MOST)
            self._stores.append(_Store(folder, min(room // _SHARE, _MOST)))
        self.broken: int | None = None  # the limit that was exceeded

    def exceeded(self) -> bool:
        self.broken = self.broken or next((store.limit or 1 for store in self._stores if store.is_over()), None)
        return self.broken is not None
