"""Import a Python file whose own name is taken or invalid, as a submodule of this one that is named after its path.

A worker that is not forked imports a class by its module's name. That imports this module first, which finds the file.
"""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path

__path__: list[str] = []  # makes this a package


def module_name(path: Path) -> str:
    """Return the name by which any process can import the file."""
    return f"{__name__}.{bytes(path).hex()}"


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Return the spec of the file that a name from `module_name` stands for, and None for any other name."""
        package, _, encoded = name.rpartition(".")
        if package != __name__:
            return None
        return importlib.util.spec_from_file_location(name, os.fsdecode(bytes.fromhex(encoded)))


sys.meta_path.append(_Finder())
