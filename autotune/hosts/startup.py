"""Get into a process of the user's command, without importing any library earlier than it would."""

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
    wrapt.register_post_import_hook(action, name)


def _search(torch: ModuleType) -> None:
    from autotune.hosts.script import install_search

    install_search()


def _apply(torch: ModuleType) -> None:
    from autotune.hosts.tuned_run import install_tuned_run

    install_tuned_run(launch_info())


def _refuse_other_nodes() -> None:
    """What a search's command starts on another node is out of the search's reach, and would really train."""
    for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep):
        if os.path.basename(entry) == SEARCH_MARK and not os.path.isdir(os.path.dirname(entry)):
            message = "autotune: the command started a rank on another node. Run the search on every node instead."
            print(message, file=sys.stderr, flush=True)
            os._exit(1)


def install(follow: Callable[[ModuleType], None]) -> None:
    """`follow` begins a live or a watched run."""
    _refuse_other_nodes()
    orders = launch_info()
    if orders.address:
        from autotune.guard.inside import install_guard
        from autotune.guard.plan import PLAN_VARIABLE

        if PLAN_VARIABLE in os.environ:
            install_guard(after_import)
        os.open(os.path.join(orders.folder, HOOKS_MARKER), os.O_RDONLY | os.O_CREAT)
        _block_uploads()
        after_import("torch", _search)
    elif orders.config:
        after_import("torch", follow if orders.mode else _apply)


def _skip(owner: Any, name: str, only_for_urls: bool = False) -> None:
    real = getattr(owner, name, None)

    def method(*arguments: Any, **options: Any) -> Any:
        paths = (each for each in (*arguments, *options.values()) if isinstance(each, str))
        if real and only_for_urls and not any("://" in path and not path.startswith("file:") for path in paths):
            return real(*arguments, **options)
        return None

    setattr(owner, name, method)


def _hugging_face(module: ModuleType) -> None:
    for name in ("push_to_hub", "init_hf_repo", "_push_from_checkpoint", "_finish_current_push"):
        _skip(module.Trainer, name)


def _lightning(class_name: str, name: str, module: ModuleType) -> None:
    _skip(getattr(module, class_name), name, only_for_urls=True)


def _block_uploads() -> None:
    after_import("transformers.trainer", _hugging_face)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        after_import(f"{package}.trainer.trainer", functools.partial(_lightning, "Trainer", "save_checkpoint"))
        removal = functools.partial(_lightning, "ModelCheckpoint", "_remove_checkpoint")
        after_import(f"{package}.callbacks.model_checkpoint", removal)
