"""Say whose code a file is: the user's, a package's or autotune's."""

import inspect
import os
import site
import sys
import sysconfig
from pathlib import Path
from typing import Any

_OURS = f"{Path(__file__).parent.parent}{os.sep}"
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


def package_of(file: str) -> str | None:
    """None for the user's own code."""
    if file == "<string>":  # what namedtuple and dataclass generate
        return "builtins"
    if file.startswith("<frozen "):
        return file.removeprefix("<frozen ").rstrip(">").partition(".")[0]
    root = next((root for root in _INSTALLED if file.startswith(root + os.sep)), None)
    return root and Path(file).relative_to(root).parts[0].partition(".")[0]


def package_of_builtin(name: str) -> str:
    """A native function comes with only a name, such as `imdecode` or `ndarray.astype`."""
    head = name.partition(".")[0]
    for module in list(sys.modules.values()):
        found: Any = vars(module).get(head) if inspect.ismodule(module) else None
        is_of_its_kind = isinstance(found, type) if "." in name else inspect.isbuiltin(found)
        if is_of_its_kind and found.__name__ == head:
            return str(found.__module__ or module.__name__).partition(".")[0].lstrip("_")
    return ""


def place(file: str, line: int) -> str:
    """It goes into a committed profile, so it has no folder above the working one."""
    path = Path(file).absolute()
    return f"{path.relative_to(Path.cwd()).as_posix() if path.is_relative_to(Path.cwd()) else path.name}:{line}"


def place_in_stack() -> str:
    """The user's line that is being run, if any is."""
    frame = inspect.currentframe()
    while frame and (is_ours(file := frame.f_code.co_filename) or package_of(file)):
        frame = frame.f_back
    return place(frame.f_code.co_filename, frame.f_lineno) if frame else ""


def place_of(function: Any) -> str:
    """Where a function of the user's begins."""
    code = getattr(function, "__code__", None)
    is_users = code and not (is_ours(code.co_filename) or package_of(code.co_filename))
    return place(code.co_filename, code.co_firstlineno) if code and is_users else ""
