"""Set autotune up in each Python process of the user's command, without importing any library earlier than it would."""

import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from autotune.config.environment import SEARCH_MARK, launch_info

HOOKS_MARKER = (
    "autotune-hooks"  # a file that each process with the hooks holds open: a fork keeps it, and an exec does not
)


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    """Call `action` with the module once the script has imported it, or now if it already has."""
    wrapt.register_post_import_hook(action, name)


def _install_search(torch: ModuleType) -> None:
    from autotune.hosts.script import install_search

    install_search()


def _install_tuned_run(torch: ModuleType) -> None:
    from autotune.hosts.tuned_run import install_tuned_run

    install_tuned_run(launch_info())


def _refuse_other_nodes() -> None:
    """Exit if a search's command started this process on another node, where it would really train, unguarded."""
    for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep):
        if os.path.basename(entry) == SEARCH_MARK and not os.path.isdir(os.path.dirname(entry)):
            message = "autotune: the command started a rank on another node. Run the search on every node instead."
            print(message, file=sys.stderr, flush=True)
            os._exit(1)


def install(install_live_run: Callable[[ModuleType], None]) -> None:
    """Prepare for a search, a tuned run or a live run, whichever this process was started for.

    `install_live_run` is passed in, as `live_run/` lies above this package.
    """
    _refuse_other_nodes()
    launch = launch_info()
    if launch.address:
        from autotune.guard.inside import install_guard
        from autotune.guard.plan import PLAN_VARIABLE

        if PLAN_VARIABLE in os.environ:
            install_guard(after_import)
        os.open(os.path.join(launch.folder, HOOKS_MARKER), os.O_RDONLY | os.O_CREAT)
        _block_uploads()
        after_import("torch", _install_search)
    elif launch.config:
        after_import("torch", install_live_run if launch.mode else _install_tuned_run)


def _disable(owner: Any, name: str, only_for_urls: bool = False) -> None:
    """Replace a method with one that does nothing, or that does nothing when it is given a URL."""
    real = getattr(owner, name, None)

    def method(*arguments: Any, **options: Any) -> Any:
        paths = (each for each in (*arguments, *options.values()) if isinstance(each, str))
        if real and only_for_urls and not any("://" in path and not path.startswith("file:") for path in paths):
            return real(*arguments, **options)
        return None

    setattr(owner, name, method)


def _hugging_face(module: ModuleType) -> None:
    """Turn off the Trainer's uploads to the Hub."""
    for name in ("push_to_hub", "init_hf_repo", "_push_from_checkpoint", "_finish_current_push"):
        _disable(module.Trainer, name)


def _lightning(class_name: str, name: str, module: ModuleType) -> None:
    _disable(getattr(module, class_name), name, only_for_urls=True)


def _block_uploads() -> None:
    """Keep trainers from uploading a search's checkpoints. The file guard does not reach over the network."""
    after_import("transformers.trainer", _hugging_face)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        after_import(f"{package}.trainer.trainer", functools.partial(_lightning, "Trainer", "save_checkpoint"))
        removal = functools.partial(_lightning, "ModelCheckpoint", "_remove_checkpoint")
        after_import(f"{package}.callbacks.model_checkpoint", removal)
