"""Identify a script's loaders, so that a later run finds each one in the profile and notices what has changed."""

import dataclasses
import os
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from autotune.config.settings import Settings

OWN_KNOBS = ("num_workers", "prefetch_factor", "pin_memory", "persistent_workers")
_SIMILAR = 4 / 3  # a dataset that grew or shrank by less than this factor is still the same workload


class LoaderId(NamedTuple):
    """Tells a loader from the script's others, in the same way in every run."""

    dataset: str  # the name of its class
    is_shuffled: bool
    has_gradients: bool  # it is iterated with gradients enabled, as in training
    number: int = 1  # counts the loaders that agree in the fields above, in order of first use

    @classmethod
    def parse(cls, name: str) -> "LoaderId":
        """Read the name under which profiles and records store it, such as `ImageFolder, shuffled, no. 1`."""
        dataset, *words = name.split(", ")
        number = re.search(r"no\. (\d+)$", name)
        return cls(dataset, "shuffled" in words, "without gradients" not in words, int(number[1]) if number else 1)

    @property
    def name(self) -> str:
        """The text that `parse` reads."""
        order = "shuffled" if self.is_shuffled else "in order"
        return f"{self.dataset}, {order}{'' if self.has_gradients else ', without gradients'}, no. {self.number}"

    @property
    def label(self) -> str:
        """The name for messages. It does not say "in order", as a stream or a trainer may shuffle in its own way."""
        return self.name.removesuffix(", no. 1").replace(", in order", "")

    @property
    def kind(self) -> "LoaderId":
        """The id without its number."""
        return self._replace(number=0)

    @property
    def looks_like_training(self) -> bool:
        """Whether it is shuffled and read with gradients."""
        return self.is_shuffled and self.has_gradients


@dataclasses.dataclass(frozen=True)
class LoaderInfo:
    """A loader as a run sees it, or as a profile recorded it. A field that is None is unknown, and matches anything."""

    name: str  # of its `LoaderId`
    items: int | None = None  # the dataset's length
    twin: int | None = None  # how many earlier loaders had the same kind and length
    loader_class: str | None = None
    batch_size: int | None = None
    # These four are as the script has them.
    num_workers: int | None = None
    prefetch_factor: int | None = None
    pin_memory: bool | None = None
    persistent_workers: bool | None = None
    # Only a profile has the rest.
    intra_op_threads: int | None = None  # as the script has it
    shape: tuple[int, ...] | None = None  # of a sample's largest tensor
    samples_per_sec: float | None = None
    tuned: bool = False  # it gets the profile's `settings`
    settings: dict[str, Any] | None = None  # knobs of its own, as a validation loader has
    checked: bool | None = None  # its data passed the checks with those settings
    reseed: bool | None = None  # its workers repeat random numbers unless they are reseeded

    @property
    def id(self) -> LoaderId:
        return LoaderId.parse(self.name)

    def with_own(self, own: Settings, **more: Any) -> "LoaderInfo":
        """Return the same loader, with the script's `own` settings."""
        return dataclasses.replace(self, **{knob: getattr(own, knob) for knob in OWN_KNOBS}, **more)

    def changes(self, **now: Any) -> list[str]:
        """Describe each field whose value `now` differs from the recorded one."""
        changes = []
        for field, value in now.items():
            then = getattr(self, field)
            if None not in (then, value) and not (_is_similar(then, value) if field == "items" else then == value):
                changes.append(f"its {field.replace('_', ' ')} went from {then} to {value}")
        return changes


def _is_similar(one: int, other: int) -> bool:
    return max(one, other) < _SIMILAR * min(one, other)


def recognise(recorded: Sequence[LoaderInfo], loader: LoaderInfo) -> LoaderInfo | None:
    """Find `loader` among those that a profile recorded.

    Its length counts for more than its number, which changes when a run skips a validation.
    """
    same_kind = [each for each in recorded if each.id.kind == loader.id.kind]
    if same_length := [each for each in same_kind if loader.items and each.items == loader.items]:
        # A script that builds its loader anew may seem to have ever more of them.
        earlier = (each for each in same_length if (each.twin or 0) <= (loader.twin or 0))
        return max(earlier, key=lambda each: each.twin or 0, default=None)
    for each in same_kind:
        if each.name == loader.name and (loader.id.is_shuffled or not each.changes(items=loader.items or None)):
            return each
    return None


def command_terms(command: Sequence[str], sizes: Collection[int] | None = None) -> list[str]:
    """Return the parts of a command that define its workload: its scripts, and its integers with their options.

    With `sizes`, only those integers are taken. A profile stays fresh while its terms are still in the command.
    """
    terms, words = [], [part for word in command for part in word.split("=", 1)]
    for before, word in zip(["", *words], words, strict=False):
        if word.endswith(".py") or before == "-m":
            terms.append(os.path.basename(word))
        elif word.isdecimal() and (sizes is None or int(word) in sizes):
            terms.append(f"{before} {word}" if re.fullmatch(r"[-+\w.]+", before) and not before.isdecimal() else word)
    return terms


def without_none(record: Any) -> dict[str, Any]:
    """Convert a dataclass to a dict, without the fields that are None."""
    return dataclasses.asdict(record, dict_factory=lambda pairs: {k: v for k, v in pairs if v is not None})
