"""Keep a worker's garbage collector off the objects that it inherited. Visiting them would copy their pages."""

import gc


def start(_: object) -> None:
    gc.freeze()
