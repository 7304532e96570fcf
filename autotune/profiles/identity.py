"""The workload that a search saw, and whether a run still has it."""

import dataclasses
import os
import re
from collections.abc import Collection, Sequence
from typing import Any

_SIMILAR = 4 / 3  # a dataset that grew or shrank by less is the same workload


@dataclasses.dataclass(frozen=True)
class LoaderEntry:
    """A loader in a profile. What is None was not recorded, and matches anything."""

    name: str
    items: int | None = None
    twin: int | None = None
    loader_class: str | None = None
    batch_size: int | None = None
    num_workers: int | None = None  # as the script had it
    shape: tuple[int, ...] | None = None
    samples_per_sec: float | None = None
    tuned: bool = False  # it gets the profile's settings
    settings: dict[str, Any] | None = None  # or these
    checked: bool | None = None  # its data was checked under those settings
    reseed: bool | None = None  # its workers would repeat random numbers, and are reseeded

    def changes(self, **now: Any) -> list[str]:
        """How a loader with these signs differs from this one, in words."""
        changes = []
        for sign, value in now.items():
            then = getattr(self, sign)
            if None not in (then, value) and not (_is_similar(then, value) if sign == "items" else then == value):
                changes.append(f"its {sign.replace('_', ' ')} went from {then} to {value}")
        return changes


def _is_similar(one: int, other: int) -> bool:
    return max(one, other) < _SIMILAR * min(one, other)


def recognise(loaders: Sequence[LoaderEntry], name: str, items: int | None, twin: int) -> LoaderEntry | None:
    """The recorded loader that this one is. Its place alone changes when a run skips a validation."""
    of_kind = [each for each in loaders if each.name.rpartition(",")[0] == name.rpartition(",")[0]]
    if twins := [each for each in of_kind if items and each.items == items]:
        # A script that builds a loader anew may seem to have ever more of them.
        return max((each for each in twins if (each.twin or 0) <= twin), key=lambda each: each.twin or 0, default=None)
    for each in of_kind:
        if each.name == name and (
            not items or not each.items or ", shuffled" in name or _is_similar(items, each.items)
        ):
            return each
    return None


def command_terms(command: Sequence[str], sizes: Collection[int] | None = None) -> list[str]:
    """The scripts in a command, and its whole numbers with their options. With `sizes`, only those numbers."""
    terms, words = [], [part for word in command for part in word.split("=", 1)]
    for before, word in zip(["", *words], words, strict=False):
        if word.endswith(".py") or before == "-m":
            terms.append(os.path.basename(word))
        elif word.isdecimal() and (sizes is None or int(word) in sizes):
            terms.append(f"{before} {word}" if re.fullmatch(r"[-+\w.]+", before) and not before.isdecimal() else word)
    return terms


def without_none(record: Any) -> dict[str, Any]:
    """A dataclass as a mapping, without the fields that are None."""
    return dataclasses.asdict(record, dict_factory=lambda pairs: {k: v for k, v in pairs if v is not None})
