"""Finish the renames that only the guard makes fail.

An overlay cannot rename one of the user's folders, and the guard puts one disk's folders on several mounts.
"""

import errno
import os
import shutil
import tempfile
from typing import Any

from autotune.runners.guard.patching import Function


def rename_anywhere(real: Function, src: Any, dst: Any, **options: Any) -> None:
    try:
        real(src, dst, **options)
    except OSError as error:
        if error.errno != errno.EXDEV or any(folder is not None for folder in options.values()):
            raise
        source, target = os.fsdecode(src), os.fsdecode(dst).rstrip(os.sep)
        # Copied beside the target, so that the last step is a real rename, with its checks.
        draft = tempfile.mktemp(prefix=".autotune-", dir=os.path.dirname(target) or os.curdir)
        is_folder = os.path.isdir(source) and not os.path.islink(source)
        remove: Function = shutil.rmtree if is_folder else os.unlink
        try:
            if is_folder:
                shutil.copytree(source, draft, symlinks=True)
            else:
                shutil.copy2(source, draft, follow_symlinks=False)
            real(draft, target)
        except OSError as problem:
            if os.path.lexists(draft):
                remove(draft)
            raise OSError(problem.errno or errno.EXDEV, problem.strerror, source, None, target) from None
        remove(source)
