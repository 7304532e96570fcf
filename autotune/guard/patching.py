"""Replace file functions of the standard library, so that not even its own code notices."""

import errno
import functools
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any

Function = Callable[..., Any]


class _Unbound(functools.partial[Any]):
    """A wrapper that behaves like a built-in function: it is pickled by name, and never becomes a method."""

    def __get__(self, instance: object, owner: object = None) -> "_Unbound":
        return self

    def __reduce__(self) -> str:
        return str(vars(self)["__name__"])


def replace_everywhere(wrappers: Mapping[Function, Function]) -> None:
    """Replace built-in functions, also where the modules imported so far have kept them, as `tempfile` and `bz2` do."""
    by_id = {id(real): functools.update_wrapper(_Unbound(wrapper), real) for real, wrapper in wrappers.items()}
    for real in wrappers:
        by_id[id(real)].__module__ = "os" if getattr(os, real.__name__, None) is real else "io"
    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        supported.update([by_id[id(real)] for real in supported if id(real) in by_id])
    for name, module in list(sys.modules.items()):
        # The import system calls the native modules directly, and must not be slowed.
        if name not in (os.name, "_io") and not name.startswith(__package__ or "") and isinstance(module, ModuleType):
            _replace_in(module, by_id)
            for value in list(vars(module).values()):
                if isinstance(value, type) and vars(value).get("__module__") == name:
                    _replace_in(value, by_id)


def _replace_in(owner: object, by_id: Mapping[int, Function]) -> None:
    """Replace the functions in a module's or a class's attributes, and in its functions' defaults."""
    for name, value in list(vars(owner).items()):
        if type(value) is staticmethod:
            value = value.__func__
        if id(value) in by_id:
            setattr(owner, name, by_id[id(value)])
        elif type(value) is FunctionType and value.__defaults__:
            value.__defaults__ = tuple(by_id.get(id(each), each) for each in value.__defaults__)


def rename_anywhere(real: Function, src: Any, dst: Any, **options: Any) -> None:
    """Rename with the `real` function, or copy and delete if only the guard makes that fail.

    An overlay cannot rename one of the user's folders, and the guard puts one disk's folders on several mounts.
    """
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
