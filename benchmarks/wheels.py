"""Carry what the GPU benchmark needs to an offline machine that has only Python 3.12 and torch."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import tomllib

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / ".wheels"
_PYTHON = "3.12"
_PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_27_x86_64", "manylinux_2_17_x86_64", "manylinux2014_x86_64")
_LEFT_OUT = ("torch", "matplotlib", "opencv")  # the last two serve only the HTML page and tests that do not run there


def gather() -> None:
    """Download the wheels of the package's and the tests' requirements."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    names = [*project["dependencies"], *project["optional-dependencies"]["test"]]
    options = ["--only-binary=:all:", f"--python-version={_PYTHON}", *(f"--platform={each}" for each in _PLATFORMS)]
    shutil.rmtree(FOLDER, ignore_errors=True)
    wanted = [name for name in names if not name.startswith(_LEFT_OUT)]
    subprocess.run([sys.executable, "-m", "pip", "download", "-qq", f"--dest={FOLDER}", *options, *wanted], check=True)
    sizes = [wheel.stat().st_size for wheel in FOLDER.iterdir()]
    print(f"{FOLDER.name} has {len(sizes)} wheels, of {sum(sizes) / 1e6:.0f} MB. Copy it along with the repository.")


@contextlib.contextmanager
def unpacked() -> Iterator[None]:
    """In the block, this process and its children import the checkout, and the wheels if they are for this Python."""
    with tempfile.TemporaryDirectory() as folder:
        for wheel in FOLDER.glob("*.whl") if sys.version.startswith(f"{_PYTHON}.") else ():
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder)
        # A search's script may not write bytecode, and each of its processes would compile the modules again.
        subprocess.run([sys.executable, "-m", "compileall", "-qq", "-j0", folder, ROOT / "autotune"], check=False)
        sys.path.insert(0, folder)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), folder, os.environ.get("PYTHONPATH")]))
        yield
