"""Name what a sampled call stack of loading was doing: its stage, the user's line and the package."""

import functools
import inspect
import linecache
import re
from typing import Any, NamedTuple

import torch

from autotune.measure.objects import walk
from autotune.measure.places import package_of, package_of_builtin, place
from autotune.records import COLLATE, DECODING, READING, TRANSFORM, Spot

BUILT_IN = "<built-in>"
# A function's name alone would take text and JSON for images, as they are decoded too.
_IMAGES = ("PIL", "cv2", "imageio", "simplejpeg", "skimage", "tifffile", "torchvision", "turbojpeg")
_MEDIA = (*_IMAGES, "av", "decord", "librosa", "nibabel", "pydicom", "soundfile", "torchaudio", "torchcodec")
_DECODES = re.compile(r"(^|[._])(im)?(decode|read|load|open|seek|grab|get_frames?|get_batch)($|_)")
_WAITING = frozenset({"io", "posix", "nt", "time", "socket", "ssl", "select", "thread", "mmap"})
_CYTHON = ("av",)  # the profiler sees no call into these
_FETCHING = ("__getitem__", "__getitems__", "__iter__", "__next__")


class Frame(NamedTuple):
    function: str
    file: str
    first_line: int
    line: int
    owner: str  # the class of its `self`

    @property
    def package(self) -> str | None:
        """None for the user's own code."""
        return _package(self.function if self.file == BUILT_IN else "", self.file)


@functools.cache
def _package(builtin: str, file: str) -> str | None:
    return package_of_builtin(builtin) if builtin else package_of(file)


def transforms_in(dataset: Any) -> set[str]:
    """The names of the links in its chains. Whatever the library, a chain is a list of things to call."""
    chains = (
        list(value.children()) if isinstance(value, torch.nn.Sequential | torch.nn.ModuleList) else value
        for _, value in walk(dataset, code=True)
        if issubclass(type(value), list | tuple | torch.nn.Sequential | torch.nn.ModuleList)
    )
    links = (getattr(link, "func", link) for chain in chains for link in chain[:64] if callable(link))
    return {link.__name__ if inspect.isroutine(link) else type(link).__name__ for link in links}


def waits(stack: list[Frame]) -> bool:
    return bool(stack) and stack[-1].file == BUILT_IN and stack[-1].package in _WAITING


def spot_of(stack: list[Frame], transforms: set[str], *, is_collate: bool) -> Spot:
    """`stack` begins below autotune's own frames."""
    last_own = max((at for at, frame in enumerate(stack) if frame.package is None), default=-1)
    own, below = stack[last_own] if last_own >= 0 else None, stack[last_own + 1 :]
    where = place(own.file, own.line) if own else ""
    # torch's wrappers, such as Subset and Module, only pass the call on to another package.
    wrappers = next((at for at, frame in enumerate(below) if frame.package != "torch" or frame.file == BUILT_IN), 0)
    called = below[wrappers if below and below[wrappers].package not in ("builtins", "") else 0 :]
    package = next((frame.package for frame in called if frame.package not in ("builtins", "")), None) or ""
    call = stack[-1].function.rpartition(".")[2] if stack and stack[-1].file == BUILT_IN else ""
    if is_collate:
        return Spot(COLLATE, "", where, package, call)
    if waits(stack):
        return Spot(READING, "", where, package, call)
    decoders = [frame.package for frame in below if frame.package in _MEDIA and _DECODES.search(frame.function)]
    if decoder := decoders[-1] if decoders else own and not package and _unseen_package(own):
        return Spot(DECODING, "", where, decoder, call)
    name = _transform(stack, transforms)
    return Spot(TRANSFORM if name else READING, name, where, package, call)


def _transform(stack: list[Frame], transforms: set[str]) -> str:
    """The innermost link of a chain, or else the outermost thing of its kind that the dataset calls."""
    names = [frame.owner if frame.function in ("__call__", "forward") else frame.function for frame in stack]
    if links := [name for name in names if name in transforms]:
        return links[-1]
    for frame, name in zip(stack, names, strict=True):
        is_helper = frame.package is None and not frame.owner and name not in _FETCHING and name.isidentifier()
        if is_helper or (name != frame.function and frame.package != "torch"):
            return name
    return ""


def _unseen_package(frame: Frame) -> str:
    """A package whose calls are hidden, if this function of the user's uses one."""
    source = "".join(inspect.getblock(linecache.getlines(frame.file)[frame.first_line - 1 :]))
    return next((name for name in _CYTHON if re.search(rf"\b{name}\.", source)), "")
