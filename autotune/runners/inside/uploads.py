"""Keep the trainers from uploading a search's checkpoints. The file guard does not reach over the network."""

import functools
from types import ModuleType
from typing import Any

from autotune.runners.inside.hooks import after_import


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


def install() -> None:
    after_import("transformers.trainer", _hugging_face)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        after_import(f"{package}.trainer.trainer", functools.partial(_lightning, "Trainer", "save_checkpoint"))
        removal = functools.partial(_lightning, "ModelCheckpoint", "_remove_checkpoint")
        after_import(f"{package}.callbacks.model_checkpoint", removal)
