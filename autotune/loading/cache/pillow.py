"""Keep the pixels that Pillow decodes.

`Image.open` stays Pillow's own, so the image has its real class, metadata, drafts and frames. Only `load` is wrapped.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from autotune.loading.cache.calls import Call, CallCache
from autotune.loading.cache.files import source_of_open_file
from autotune.loading.cache.readers import reading_call

LOADS = ("PIL.ImageFile:ImageFile.load", "PIL.TiffImagePlugin:TiffImageFile.load")
_FORMATS = ("JpegImageFile", "PngImageFile", "TiffImageFile")  # whose `load` leaves the image as `_restore` does
_ORIENTATION = 274  # a TIFF's tag, by which `load` turns the pixels


def unread_image_call(name: str, image: Any, details: Any = ()) -> Call:
    """Identify a call on an image whose pixels have not been decoded yet."""
    kind = type(image)
    is_known = kind.__name__ in _FORMATS and kind.__module__.startswith("PIL.") and bool(image.tile)
    if not is_known or getattr(image, "is_animated", False) or getattr(image, "tag_v2", {}).get(_ORIENTATION, 1) != 1:
        return Call(None, {})
    allows_truncated = sys.modules["PIL.ImageFile"].LOAD_TRUNCATED_IMAGES
    layout = image.mode, image.size, repr(image.tile), image.decoderconfig, image._exclusive_fp, allows_truncated
    return reading_call(name, source_of_open_file(image.fp), (layout, details))


def _restore(image: Any, pixels: Any, position: int | None) -> None:
    """Do what `load` does, with these pixels in place of the decoder's. `position` is where it left an open file."""
    file, decoded = image.fp, sys.modules["PIL.Image"].new(image.mode, image.size, None)
    decoded.frombytes(pixels)
    image.im, image.map = decoded.im, None
    image.load_prepare()
    file.seek(image.tile[0][2])
    image.tile, image.readonly = [], 0
    image.load_end()  # a PNG reads the metadata behind its pixels here
    if position is None:
        file.close()
    else:
        file.seek(position)
    image.fp = None


def caching_load(cache: CallCache, load: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap one of the `LOADS`."""
    place = cache.place("Pillow", is_reader=True)

    @functools.wraps(load)
    def wrapper(image: Any) -> Any:
        if not getattr(image, "tile", None):
            return load(image)
        file = image.fp

        def stored_form(_: Any) -> Any:
            if getattr(image, "map", None):
                return iter(())  # which is refused: the pixels are the file's own, mapped
            return np.frombuffer(image.tobytes(), np.uint8), None if file.closed else file.tell()

        result = cache.answer(place, lambda: unread_image_call("load", image), lambda: load(image), stored_form)
        if not isinstance(result, tuple):
            return result
        _restore(image, *result)
        return sys.modules["PIL.Image"].Image.load(image)

    return wrapper
