"""Keep a search from overwriting, deleting or leaving checkpoints.

A checkpoint that the script writes goes to a stand-in file, which follows its copies and renames and
is what the script reads back. The trainers' own checkpoints are not written at all.
"""

import builtins
import functools
import hashlib
import io
import os
import pathlib
import shutil
import stat
from collections.abc import Callable
from types import ModuleType
from typing import Any

from autotune.script.hooks import after_import

_SUFFIXES = frozenset({"pt", "pth", "ckpt", "safetensors"})
_TRAINER_METHODS = {
    "transformers.trainer": (
        "Trainer",
        ("_save_checkpoint", "save_model", "save_state", "_load_best_model", "push_to_hub", "init_hf_repo"),
    ),
    "transformers.modeling_utils": ("PreTrainedModel", ("save_pretrained",)),
}
for _package in ("lightning.pytorch", "pytorch_lightning"):
    _TRAINER_METHODS[f"{_package}.trainer.trainer"] = ("Trainer", ("save_checkpoint",))
    _TRAINER_METHODS[f"{_package}.callbacks.model_checkpoint"] = (
        "ModelCheckpoint",
        ("_remove_checkpoint", "_link_checkpoint"),
    )

_open, _stat, _unlink, _copyfile = io.open, os.stat, os.unlink, shutil.copyfile


def _is_file(path: str) -> bool:
    try:
        return stat.S_ISREG(_stat(path).st_mode)
    except (OSError, ValueError):
        return False


class _Guard:
    def __init__(self, scratch: str) -> None:
        self._stand_ins = os.path.join(scratch, "checkpoints")
        os.makedirs(self._stand_ins, exist_ok=True)
        # Downloaded weights and compiler caches are not the user's checkpoints.
        caches = [os.environ.get(name) for name in ("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME")]
        caches += [os.path.expanduser(f"~/.cache/{name}") for name in ("huggingface", "torch")]
        self._free = tuple(os.path.abspath(each) + os.sep for each in (scratch, "/proc", *caches) if each)

    def _guarded(self, path: Any) -> str | None:
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        full = os.path.abspath(os.fsdecode(path))
        return None if full.startswith(self._free) or full == os.devnull else full

    def _stand_in(self, full: str) -> str:
        digest = hashlib.sha1(os.fsencode(full), usedforsecurity=False).hexdigest()[:16]
        return os.path.join(self._stand_ins, f"{digest}-{os.path.basename(full)[-100:]}")

    def is_checkpoint(self, path: Any) -> bool:
        if not (full := self._guarded(path)):
            return False
        if _SUFFIXES.intersection(os.path.basename(full).split(".")[1:]) or _is_file(self._stand_in(full)):
            return True
        if not _is_file(full) or not os.access(full, os.R_OK):
            return False
        with _open(full, "rb") as file:
            start = file.read(400)
        return (start.startswith(b"PK") and b"/data.pkl" in start) or start[2:9] == b"\x8a\nl\xfc\x9cF\xf9"

    def for_reading(self, path: Any) -> Any:
        full = self._guarded(path)
        return self._stand_in(full) if full and _is_file(self._stand_in(full)) else path

    def for_writing(self, path: Any) -> Any:
        return self._stand_in(full) if (full := self._guarded(path)) else path

    def open(self, real: Any, file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        if not set(mode) & set("wxa+"):
            file = self.for_reading(file)
        elif self.is_checkpoint(file):
            source, file = self.for_reading(file), self.for_writing(file)
            if "w" not in mode and source != file and _is_file(source):
                _copyfile(source, file)
        return real(file, mode, *arguments, **options)

    def read(self, real: Any, path: Any, *arguments: Any, **options: Any) -> Any:
        return real(path if options.get("dir_fd") else self.for_reading(path), *arguments, **options)

    def copy(self, real: Any, src: Any, dst: Any, *arguments: Any, **options: Any) -> Any:
        """Also for links: a stand-in is never linked to from outside."""
        beside = os.path.join(os.path.dirname(dst), src) if real.__name__ == "symlink" else src
        if not (self.is_checkpoint(beside) or self.is_checkpoint(dst)) or not self._guarded(dst):
            return real(self.for_reading(src), dst, *arguments, **options)
        if real.__name__ != "symlink" or _is_file(self.for_reading(beside)):
            _copyfile(self.for_reading(beside), self.for_writing(dst))
        return dst

    def rename(self, real: Any, src: Any, dst: Any, **options: Any) -> None:
        if os.path.isdir(src) and self._guarded(dst) and self._holds_checkpoints(src):
            return
        if any(options.values()) or os.path.isdir(src) or not (self.is_checkpoint(src) or self.is_checkpoint(dst)):
            real(src, dst, **options)
            return
        source = self.for_reading(src)
        _copyfile(source, self.for_writing(dst))
        if source != src or not self.is_checkpoint(src):  # else it is one of the user's, and stays
            self.remove(_unlink, src)

    def remove(self, real: Any, path: Any, **options: Any) -> None:
        if options.get("dir_fd") is not None or not self.is_checkpoint(path):
            real(path, **options)
        elif (stand_in := self.for_reading(path)) != path:
            real(stand_in)

    def _holds_checkpoints(self, folder: Any) -> bool:
        return any(self.is_checkpoint(os.path.join(at, name)) for at, _, names in os.walk(folder) for name in names)

    def remove_tree(self, real: Any, path: Any, *arguments: Any, **options: Any) -> None:
        if not self._holds_checkpoints(path):
            real(path, *arguments, **options)

    def save(self, real: Any, obj: Any, f: Any, *arguments: Any, **options: Any) -> Any:
        if self._guarded(f):
            return real(obj, self.for_writing(f), *arguments, **options)
        result = real(obj, f, *arguments, **options)
        if (full := self._guarded(getattr(f, "name", None))) and _is_file(full):
            # Opened under a name that did not look like a checkpoint's, so the file is new.
            f.flush()
            _copyfile(full, self._stand_in(full))
            _unlink(full)
        return result


def _wrap(owner: Any, name: str, guard: Callable[..., Any]) -> None:
    real = getattr(owner, name)

    @functools.wraps(real)
    def guarded(*arguments: Any, **options: Any) -> Any:
        return guard(real, *arguments, **options)

    setattr(owner, name, guarded)
    # shutil picks its code paths by looking functions up in these.
    for supported in (os.supports_follow_symlinks, os.supports_dir_fd, os.supports_fd):
        if real in supported:
            supported.add(guarded)
    if owner in (os, io) and hasattr(accessor := getattr(pathlib, "_NormalAccessor", None), name):
        setattr(accessor, name, staticmethod(guarded))  # Python 3.10 bound them on import


def _silence(class_name: str, methods: tuple[str, ...], module: ModuleType) -> None:
    for method in methods:
        setattr(getattr(module, class_name), method, staticmethod(lambda *arguments, **options: None))


def install() -> None:
    guard = _Guard(os.environ["_AUTOTUNE_SCRATCH"])
    for owner, names, method in (
        (io, ("open",), guard.open),
        (builtins, ("open",), guard.open),
        (os, ("stat", "chmod", "utime", "listxattr", "getxattr", "setxattr"), guard.read),
        (os, ("link", "symlink"), guard.copy),
        (shutil, ("copyfile",), guard.copy),
        (os, ("rename", "replace"), guard.rename),
        (os, ("remove", "unlink"), guard.remove),
        (shutil, ("rmtree",), guard.remove_tree),
    ):
        for name in names:
            if hasattr(owner, name):
                _wrap(owner, name, method)

    def guard_torch(torch: Any) -> None:
        _wrap(torch, "save", guard.save)
        torch.serialization.save = torch.save

    after_import("torch", guard_torch)
    for module, (class_name, methods) in _TRAINER_METHODS.items():
        after_import(module, functools.partial(_silence, class_name, methods))
