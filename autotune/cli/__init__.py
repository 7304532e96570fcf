"""The command line: `app.py` has the arguments, and each command a module, which is imported only when it runs."""

from autotune.cli.app import main

__all__ = ["main"]
