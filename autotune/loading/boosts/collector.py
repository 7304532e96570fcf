"""Keep a worker's garbage collector off the objects that it inherited. Visiting them would copy their pages."""

import gc
import os


def is_supported() -> bool:
    return hasattr(os, "fork")  # only a forked worker inherits any


def start(_: object) -> None:
    gc.freeze()
