"""Python imports this at start-up in every process of a command that autotune launches."""

import importlib.machinery
import importlib.util
import os
import sys


def _install_live_run(torch: object) -> None:
    from autotune.live_run.run import install_live_run

    install_live_run()


def _boot() -> None:
    """Run the environment's own sitecustomize, and then install autotune's hooks in this process."""
    here = os.path.dirname(os.path.abspath(__file__))
    # This file hides the environment's own sitecustomize, if it has one.
    others = [entry for entry in sys.path if os.path.abspath(entry) != here]
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if hidden and hidden.loader:
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
    if importlib.util.find_spec("autotune") is None:
        print(f"autotune is not installed for {sys.executable}, so it cannot tune there.", file=sys.stderr)
        return
    from autotune.hosts.startup import install

    install(_install_live_run)


_boot()
