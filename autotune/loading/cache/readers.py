"""The table of libraries' readers, whose results depend only on a file and their arguments.

None of these libraries is imported here. A row takes effect once the script has imported its module.
"""

import dataclasses
import enum
import functools
import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from autotune.loading.cache.calls import Call, CallCache
from autotune.loading.cache.files import Source, source_of_bytes, source_of_open_file, source_of_path

_PLAIN = (
    bool,
    int,
    float,
    str,
    type(None),
    type(...),
    enum.Enum,
    type,
    np.dtype,
    np.integer,
    torch.dtype,
    torch.device,
)


def _path_or_bytes(value: Any) -> Source | None:
    """Return the source for a decoder that takes a path, or an array or a tensor with a file's bytes."""
    if type(value) is torch.Tensor and value.is_cpu and value.dtype == torch.uint8:
        value = value.numpy()
    if type(value) is np.ndarray and value.dtype == np.uint8 and value.ndim == 1 and value.flags.contiguous:
        return source_of_bytes(value)
    return source_of_path(value)


def _archive(archive: Any) -> Source | None:
    return source_of_open_file(archive.zip.fp) if archive.zip else None


def _scan(proxy: Any) -> Source | None:
    """Return the source of nibabel's array proxy, which has the layout and the scaling from the file's header."""
    if not (source := source_of_path(proxy.file_like)):
        return None
    layout = proxy.shape, proxy.dtype, proxy.offset, proxy.slope, proxy.inter, proxy.order
    return source._replace(name=repr((source.name, layout)))


@dataclasses.dataclass(frozen=True)
class LibraryReader:
    """A function whose first argument says what to read."""

    name: str  # for the user
    addresses: tuple[str, ...]  # as `module:attribute`, for each module through which it is called
    keyword: str = ""  # of that argument
    source: Callable[[Any], Source | None] = source_of_path
    lazy_with: str = ""  # an option with which it maps the file, and reads nothing yet


def _in_torchvision(function: str, keyword: str) -> LibraryReader:
    addresses = f"torchvision.io:{function}", f"torchvision.io.image:{function}"
    return LibraryReader(f"torchvision.io.{function}", addresses, keyword, _path_or_bytes)


READERS = (
    LibraryReader("cv2.imread", ("cv2:imread",), "filename"),
    LibraryReader("cv2.imdecode", ("cv2:imdecode",), "buf", _path_or_bytes),
    _in_torchvision("read_image", "path"),
    _in_torchvision("decode_image", "input"),
    _in_torchvision("decode_jpeg", "input"),
    _in_torchvision("decode_png", "input"),
    LibraryReader("soundfile.read", ("soundfile:read",), "file"),
    LibraryReader("torchaudio.load", ("torchaudio:load",), "uri"),
    LibraryReader("librosa.load", ("librosa:load", "librosa.core:load", "librosa.core.audio:load"), "path"),
    LibraryReader("numpy.load", ("numpy:load",), "file"),
    LibraryReader("numpy.load of an .npz", ("numpy.lib._npyio_impl:NpzFile.__getitem__",), source=_archive),
    LibraryReader("numpy.load of an .npz", ("numpy.lib.npyio:NpzFile.__getitem__",), source=_archive),  # before NumPy 2
    LibraryReader(
        "nibabel",
        ("nibabel.arrayproxy:ArrayProxy.__array__", "nibabel.arrayproxy:ArrayProxy.__getitem__"),
        source=_scan,
    ),
    LibraryReader("torch.load", ("torch:load",), "f", lazy_with="mmap"),
)


def _is_plain(value: Any) -> bool:
    """Whether the value's `repr` says all about it."""
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    return all(map(_is_plain, value)) if isinstance(value, tuple | list) else isinstance(value, _PLAIN)


def reading_call(name: str, source: Source | None, details: Any) -> Call:
    """Identify the call of a reader. `details` are its other arguments."""
    if source is None:
        return Call(None, {})
    key = hashlib.sha256(ascii((name, source.name, details)).encode()).digest()[:16] if _is_plain(details) else None
    return Call(key, source.files)


def caching_reader(cache: CallCache, reader: LibraryReader, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the function of one of the `READERS`."""
    place = cache.place(reader.name, is_reader=True)

    def describe(arguments: tuple[Any, ...], options: dict[str, Any]) -> Call:
        options = dict(options)
        first = arguments[0] if arguments else options.pop(reader.keyword, None)
        details = function.__name__, arguments[1:], sorted(options.items())
        call = reading_call(reader.name, reader.source(first), details)
        return Call(None, call.files) if options.get(reader.lazy_with) else call

    @functools.wraps(function)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        return cache.answer(place, lambda: describe(arguments, options), lambda: function(*arguments, **options))

    return wrapper
