"""Keep a worker's garbage collector off what it inherited. A full collection would walk it, and copy its pages."""

import gc


def start(_: object) -> None:
    gc.freeze()
