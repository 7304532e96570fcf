"""The messages from a driver to its host, other than requests."""

import dataclasses
from typing import Any

from autotune.config.choices import Combination
from autotune.config.settings import Settings
from autotune.measure.records import LoaderGroup


@dataclasses.dataclass(frozen=True)
class SelectLoaders:
    """Selects the loaders of a script that the next requests are about. Passes over its others are cut short."""

    loader_group: LoaderGroup
    settled: dict[str, Settings] = dataclasses.field(default_factory=dict)  # for loaders that are tuned already
    spared: tuple[str, ...] = ()  # loaders that must run in full for these to be reached


@dataclasses.dataclass(frozen=True)
class HostSetup:
    """The first message to each rank: what the search knows from earlier hosts."""

    seed: int = 0
    samples_read: int = 0
    leads: bool | None = None  # whether this node's driver decides; None until the nodes have met
    selection: SelectLoaders | None = None
    may_shorten: bool = True  # passes that are not being measured may be ended early
    combination: Combination = ()


@dataclasses.dataclass(frozen=True)
class Relaunch:
    """Tells the other nodes' drivers to start their scripts again, with another batch size."""

    batch_size: int | None


@dataclasses.dataclass(frozen=True)
class Finish:
    """Gives the other nodes' drivers the search's result."""

    result: Any
