"""Put off decoding an image until its pixels are used, so that a kept start of a chain of transforms can spare it.

`Image.open(path).convert("RGB")` then gives an image that knows its file. Any use of its pixels turns it into an
ordinary one. So an image that still knows its file has not been changed.
"""

import dataclasses
import functools
import io
import sys
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any

from autotune.loading.cache.calls import Call, CallCache
from autotune.loading.cache.pillow import unread_image_call

CONVERT = "PIL.Image:Image.convert"


@dataclasses.dataclass
class Origin:
    """Where a deferred image's pixels come from."""

    call: Call  # that converts its file
    seconds: float  # which that takes
    decode: Callable[[], Any]
    on_other_use: Callable[[], None]
    is_claimed: bool = False  # the image has been a part of a call's key


def origin_of(value: Any) -> Origin | None:
    """Return the origin of a deferred image, or None for any other object."""
    return value._origin if type(value).__name__ == "DeferredImage" else None


@functools.cache
def _deferred_class() -> Any:
    ordinary: Any = sys.modules["PIL.Image"].Image

    def decode(image: Any) -> Any:
        """Turn the image into an ordinary one, and return it."""
        origin = image._origin
        pixels = origin.decode().im
        del image._origin
        image.__class__ = ordinary
        image.im = pixels
        if not origin.is_claimed:
            origin.on_other_use()
        return image

    members = {
        "im": property(lambda image: decode(image).im, lambda image, value: setattr(decode(image), "im", value)),
        "load": lambda image: decode(image).load(),
        "__reduce_ex__": lambda image, protocol: decode(image).__reduce_ex__(protocol),
        "__eq__": lambda image, other: decode(image) == other,
    }
    return type("DeferredImage", (ordinary,), members)


def _reopener(image: Any) -> Callable[[], Any]:
    """Return a function that opens the image's file again, as the script may close it before the pixels are used."""
    source = image.fp.getvalue() if isinstance(image.fp, io.BytesIO) else image.fp.name
    opener = sys.modules["PIL.Image"].open
    return lambda: opener(io.BytesIO(source)) if isinstance(source, bytes) else opener(source)


def _leave_as_if_loaded(image: Any, reopen: Callable[[], Any]) -> None:
    """Close an image's file as `load` would have. Should the script use its pixels after all, they are read then."""
    reference = weakref.ref(image)

    def load() -> Any:
        (twin := reopen()).load()
        attributes = vars(reference())
        del attributes["load"]
        attributes.update(vars(twin), filename=attributes["filename"])
        return twin.load()

    if image._exclusive_fp:
        image.fp.close()
    image.load, image.tile = load, []  # with tiles left, it could still be drafted


def deferring_convert(cache: CallCache, convert: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap Pillow's `convert`. An image is decoded at once unless the store knows that its file is a good one."""

    @functools.wraps(convert)
    def wrapper(image: Any, *arguments: Any, **options: Any) -> Any:
        mode = arguments[0] if arguments else options.get("mode")
        can_defer = isinstance(getattr(type(image), "im", None), property)  # from Pillow 11 on
        is_unread = bool(getattr(image, "tile", None)) and not image.decoderconfig
        if not (can_defer and is_unread and mode in ("RGB", "L") and len(arguments) + len(options) == 1):
            return convert(image, *arguments, **options)
        # By the mode, as masks are often converted to another, and never reach a chain.
        place = cache.place(f"Pillow's headers for {mode}", is_reader=True)
        if place.tally.rejected or not cache.is_active():
            return convert(image, mode)
        call, decoded = unread_image_call("convert", image, (mode, repr(image.info))), list[Any]()
        if call.key is None:
            return convert(image, mode)
        reopen = _reopener(image)

        def compute() -> Any:
            began = perf_counter()
            decoded.append(convert(image, mode))
            return decoded[0].size, decoded[0].info, perf_counter() - began

        size, info, seconds = cache.answer(place, lambda: call, compute)
        if not decoded:
            _leave_as_if_loaded(image, reopen)

        def on_other_use() -> None:
            if cache.is_active() and not cache.is_inside_a_call:
                place.waste(seconds)

        deferred = _deferred_class()()
        deferred._mode, deferred._size, deferred.info = mode, size, info
        deferred._origin = Origin(call, seconds, lambda: (decoded or [convert(reopen(), mode)])[0], on_other_use)
        return deferred

    return wrapper
