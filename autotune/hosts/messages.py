"""What a driver tells its host, beside requests."""

import dataclasses
from typing import Any

from autotune.config.choices import Combination
from autotune.config.settings import Settings
from autotune.measure.records import LoaderGroup


@dataclasses.dataclass(frozen=True)
class SelectLoaders:
    """The stage of a script that the next requests are about. Passes over its other loaders are cut short."""

    stage: LoaderGroup
    settled: dict[str, Settings] = dataclasses.field(default_factory=dict)  # for loaders that are tuned already
    spared: tuple[str, ...] = ()  # loaders that must run in full for the stage to come round


@dataclasses.dataclass(frozen=True)
class HostSetup:
    """The first message to each rank: what the search knows from earlier hosts."""

    seed: int = 0
    drawn: int = 0
    leads: bool | None = None  # whether this node's driver decides; None until the nodes have met
    focus: SelectLoaders | None = None
    may_shorten: bool = True
    combination: Combination = ()


@dataclasses.dataclass(frozen=True)
class Relaunch:
    """Tells the other nodes' drivers to start their scripts with another batch size."""

    batch_size: int | None


@dataclasses.dataclass(frozen=True)
class Finish:
    """Gives the other nodes' drivers the result."""

    outcome: Any
