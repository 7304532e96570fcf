"""Compile the simulated accelerator against the installed torch."""

import fcntl
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

_SOURCES = Path(__file__).parent
DRIVER, BACKEND = "libnvidia-ml.so.1", "backend.so"
NEEDS = "Linux, a C++ compiler, and torch 2.11 or later"


def can_be_built() -> bool:
    version = tuple(map(int, importlib.metadata.version("torch").split(".")[:2]))
    return sys.platform == "linux" and bool(shutil.which("c++")) and version >= (2, 11)


@functools.cache
def built() -> Path:
    """Return the folder with both libraries. They are compiled once for each torch and each state of the sources."""
    torch = Path(importlib.util.find_spec("torch").origin).parent
    sources = [_SOURCES / "driver.c", _SOURCES / "backend.cpp"]
    state = repr((str(torch), importlib.metadata.version("torch"), *map(Path.read_text, sources)))
    folder = _SOURCES / ".built" / hashlib.sha256(state.encode()).hexdigest()[:12]
    if (folder / "done").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the tests run in several processes
        if not (folder / "done").exists():
            _compile(*sources, torch, folder)
            (folder / "done").touch()
    return folder


def _compile(driver: Path, backend: Path, torch: Path, folder: Path) -> None:
    shared = ["-shared", "-fPIC"]
    subprocess.run(["cc", *shared, "-O1", f"-Wl,-soname,{DRIVER}", "-o", folder / DRIVER, driver, "-lm"], check=True)
    has_new_abi = b"__cxx11" in (torch / "lib" / "libc10.so").read_bytes()
    options = ["-std=c++20", f"-D_GLIBCXX_USE_CXX11_ABI={int(has_new_abi)}", f"-I{torch / 'include'}"]
    libraries = [f"-L{torch / 'lib'}", "-lc10", "-ltorch_cpu", folder / DRIVER]
    subprocess.run(["c++", *shared, *options, "-o", folder / BACKEND, backend, *libraries], check=True)


def environment() -> dict[str, str]:
    """Return the variable under which pynvml finds the simulated driver, in processes that start after it is set."""
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(built()), os.environ.get("LD_LIBRARY_PATH")]))}
