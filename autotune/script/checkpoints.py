"""Keep a search from overwriting, deleting or leaving checkpoints.

A checkpoint that the script writes goes to a stand-in file, which follows its copies and renames and
is what the script reads back. The trainers' own checkpoints are not written at all.
"""

import builtins
import functools
import io
import os
import pathlib
import shutil
from collections.abc import Callable
from types import ModuleType
from typing import Any

from autotune.script.hooks import after_import
from autotune.script.standins import StandIns, is_file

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

_open, _unlink, _copyfile = io.open, os.unlink, shutil.copyfile


def _caches() -> list[str]:
    """Downloaded weights are not the user's checkpoints. The homes around them may hold those too."""
    hugging_face = os.environ.get("HF_HOME", "~/.cache/huggingface")
    folders = [os.path.join(hugging_face, name) for name in ("hub", "datasets", "modules", "xet")]
    folders += [os.path.join(os.environ.get("TORCH_HOME", "~/.cache/torch"), "hub")]
    return [os.path.expanduser(each) for each in (*folders, os.environ.get("HF_HUB_CACHE")) if each]


def _full(path: Any) -> str | None:
    return os.path.abspath(os.fsdecode(path)) if isinstance(path, str | bytes | os.PathLike) else None


class _Guard:
    def __init__(self, scratch: str) -> None:
        self._stand_ins = StandIns(scratch)
        self._free = tuple(os.path.abspath(each) + os.sep for each in (scratch, "/proc", *_caches()))

    def _guarded(self, path: Any) -> str | None:
        full = _full(path)
        return None if not full or full.startswith(self._free) or full == os.devnull else full

    def is_checkpoint(self, path: Any) -> bool:
        """By its name, or else by how torch.save starts a file."""
        if not (full := _full(path)):
            return False
        if _SUFFIXES.intersection(os.path.basename(full).split(".")[1:]) or is_file(self._stand_ins.path(full)):
            return True
        if not is_file(full) or not os.access(full, os.R_OK):
            return False
        with _open(full, "rb") as file:
            start = file.read(400)
        return (start.startswith(b"PK") and b"/data.pkl" in start) or start[2:9] == b"\x8a\nl\xfc\x9cF\xf9"

    def _protected(self, path: Any) -> bool:
        return bool(self._guarded(path)) and self.is_checkpoint(path)

    def _holds_checkpoints(self, folder: Any) -> bool:
        return any(self.is_checkpoint(os.path.join(at, name)) for at, _, names in os.walk(folder) for name in names)

    def for_reading(self, path: Any) -> Any:
        full = self._guarded(path)
        return self._stand_ins.path(full) if full and is_file(self._stand_ins.path(full)) else path

    def for_writing(self, path: Any) -> Any:
        return self._stand_ins.new(full) if (full := self._guarded(path)) else path

    def open(self, real: Any, file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        if not set(mode) & set("wxa+"):
            file = self.for_reading(file)
        elif self._protected(file):
            source, file = self.for_reading(file), self.for_writing(file)
            if "w" not in mode and source != file and is_file(source):
                _copyfile(source, file)
        elif (full := self._guarded(file)) and self._stand_ins.was_made(os.path.dirname(full)):
            return self.make(real, file, mode, *arguments, **options)
        return real(file, mode, *arguments, **options)

    def make(self, real: Any, path: Any, *arguments: Any, **options: Any) -> Any:
        new = self._guarded(path) and options.get("dir_fd") is None and not os.path.lexists(path)
        result = real(path, *arguments, **options)
        if new and os.path.lexists(path):
            self._stand_ins.note_made(path)
        return result

    def open_descriptor(self, real: Any, path: Any, flags: int, *arguments: Any, **options: Any) -> Any:
        """This is how a temporary file comes to be."""
        return (functools.partial(self.make, real) if flags & os.O_EXCL else real)(path, flags, *arguments, **options)

    def read(self, real: Any, path: Any, *arguments: Any, **options: Any) -> Any:
        return real(path if options.get("dir_fd") else self.for_reading(path), *arguments, **options)

    def copy(self, real: Any, src: Any, dst: Any, *arguments: Any, **options: Any) -> Any:
        """Also for links: a stand-in is never linked to from outside."""
        beside = os.path.join(os.path.dirname(dst), src) if real.__name__ == "symlink" else src
        if not self._guarded(dst) or not (self.is_checkpoint(beside) or self.is_checkpoint(dst)):
            return real(self.for_reading(src), dst, *arguments, **options)
        if real.__name__ != "symlink" or is_file(self.for_reading(beside)):
            _copyfile(self.for_reading(beside), self.for_writing(dst))
        return dst

    def rename(self, real: Any, src: Any, dst: Any, **options: Any) -> None:
        if any(options.values()) or not (self._guarded(src) or self._guarded(dst)):
            real(src, dst, **options)
        elif os.path.isdir(src):
            self._rename_folder(real, os.path.abspath(os.fsdecode(src)), os.path.abspath(os.fsdecode(dst)))
        elif self.is_checkpoint(src) or self._protected(dst):
            _copyfile(self.for_reading(src), self.for_writing(dst))
            self.remove(_unlink, src)
        else:
            real(src, dst, **options)

    def _rename_folder(self, real: Any, src: str, dst: str) -> None:
        if self._holds_checkpoints(src):
            return
        if self._holds_checkpoints(dst):  # the script believes that it has removed them
            self._stand_ins.take_back(src)
        else:
            real(src, dst)
        self._stand_ins.move_folder(src, dst)

    def remove(self, real: Any, path: Any, **options: Any) -> None:
        if options.get("dir_fd") is not None or not self._protected(path):
            real(path, **options)
            return
        if (stand_in := self.for_reading(path)) != path:
            real(stand_in)
        if self._stand_ins.was_made(path):  # else it is one of the user's, and stays
            real(path)

    def remove_tree(self, real: Any, path: Any, *arguments: Any, **options: Any) -> None:
        full = self._guarded(path)
        if not (full and self._holds_checkpoints(path)):
            real(path, *arguments, **options)
        if full:
            self._stand_ins.drop_folder(full)

    def save(self, real: Any, obj: Any, f: Any, *arguments: Any, **options: Any) -> Any:
        if self._guarded(f):
            return real(obj, self.for_writing(f), *arguments, **options)
        result = real(obj, f, *arguments, **options)
        if (full := self._guarded(getattr(f, "name", None))) and is_file(full):
            # Opened under a name that did not look like a checkpoint's, so the file is new.
            f.flush()
            _copyfile(full, self._stand_ins.new(full))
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
    if getattr(accessor := getattr(pathlib, "_NormalAccessor", None), name, None) is real:
        setattr(accessor, name, staticmethod(guarded))  # Python 3.10 bound them on import


def _silence(class_name: str, methods: tuple[str, ...], module: ModuleType) -> None:
    for method in methods:
        setattr(getattr(module, class_name), method, staticmethod(lambda *arguments, **options: None))


def install() -> None:
    guard = _Guard(os.environ["_AUTOTUNE_SCRATCH"])
    for owner, names, method in (
        (io, ("open",), guard.open),
        (builtins, ("open",), guard.open),
        (os, ("open",), guard.open_descriptor),
        (os, ("mkdir",), guard.make),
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
