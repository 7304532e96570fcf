"""Let the training process have a core whenever it wants one. The workers have a queue to spare, and it has none."""

import os

_NICER = 10  # a ninth of the weight; at the lowest priority any other program would starve the workers


def is_supported() -> bool:
    return hasattr(os, "nice")


def start(_: object) -> None:
    os.nice(_NICER)
