"""Put wrappers in the place of functions for the time of a batch, so that the script never meets them."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

_ABSENT = object()


class Patch(NamedTuple):
    """One name and its wrapper. The `owner` is a class, or the dict of a module or of another object."""

    owner: Any
    name: str
    original: Any  # `_ABSENT` if the owner gets it from its class
    wrapper: Any

    def swap(self, old: Any, new: Any) -> None:
        """Replace `old` with `new`, unless the script has put something else there."""
        is_class = isinstance(self.owner, type)
        if (vars(self.owner) if is_class else self.owner).get(self.name, _ABSENT) is not old:
            return
        if is_class:
            setattr(self.owner, self.name, new)
        elif new is _ABSENT:
            del self.owner[self.name]
        else:
            self.owner[self.name] = new


def patch_for(address: str, wrap: Callable[[Any], Any]) -> Patch | None:
    """Make the patch for a function such as `numpy:load` or `PIL.Image:Image.convert`. None if it is not imported."""
    module, _, path = address.partition(":")
    *owners, name = path.split(".")
    owner: Any = sys.modules.get(module)
    for part in owners:
        owner = getattr(owner, "__dict__", {}).get(part)
    if not hasattr(owner, "__dict__"):
        return None
    original = vars(owner).get(name, _ABSENT)
    # A module is not asked, as it may import on demand.
    function = (
        getattr(owner, name, None) if original is _ABSENT and owners and not isinstance(owner, type) else original
    )
    if not callable(function):
        return None
    return Patch(owner if isinstance(owner, type) else vars(owner), name, original, wrap(function))


class Patches:
    """A set of patches that are applied and lifted together."""

    def __init__(self) -> None:
        self.all: list[Patch] = []
        self.are_applied = False

    def apply(self) -> None:
        self.are_applied = True
        for patch in self.all:
            patch.swap(patch.original, patch.wrapper)

    def lift(self) -> None:
        for patch in reversed(self.all):
            patch.swap(patch.wrapper, patch.original)
        self.are_applied = False

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """Have the original functions in place in the block, in which `all` may be changed."""
        were_applied = self.are_applied
        self.lift()
        try:
            yield
        finally:
            if were_applied:
                self.apply()
