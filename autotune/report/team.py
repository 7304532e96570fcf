"""A config's profiles taken together: `autotune show` and `autotune check`."""

import dataclasses
import fnmatch
import os
from collections.abc import Sequence
from typing import Any

from autotune.config import Config, shown
from autotune.machine import detect
from autotune.profile import Profile, all_profiles, as_document, profile_folder, stale_keys


@dataclasses.dataclass
class Verdicts:
    problems: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    passed: list[str] = dataclasses.field(default_factory=list)


def is_for_here(profile: Profile) -> bool:
    """Whether it fits this machine, with the profile's own number of ranks."""
    return profile.machine == detect(profile.machine.ranks_per_node)


def check_profiles(config: Config, machines: Sequence[str] = ()) -> Verdicts:
    """Needs neither the data nor a GPU. `machines` limits which profiles must be fresh."""
    profiles, broken = all_profiles(config)
    verdicts = Verdicts(problems=[str(error) for error in broken.values()])
    remedy = f"Run: autotune search {config.shown}"
    if not profiles and not broken:
        verdicts.problems.append(f"There is no profile in {shown(profile_folder(config))}. {remedy}")

    def named(profile: Profile, pattern: str) -> bool:
        return fnmatch.fnmatch(profile.path.stem, f"*{pattern.lower().removesuffix('.yaml')}*")

    for pattern in machines:
        if profiles and not any(named(profile, pattern) for profile in profiles):
            known = ", ".join(profile.path.stem for profile in profiles)
            verdicts.problems.append(f"There is no profile for the machine '{pattern}'. There are: {known}.")
    for profile in profiles:
        if keys := stale_keys(profile, config):
            required = not machines or any(named(profile, pattern) for pattern in machines)
            message = f"{shown(profile.path)} is stale: {', '.join(keys)} changed. {remedy}"
            (verdicts.problems if required else verdicts.warnings).append(message)
        else:
            verdicts.passed.append(f"{shown(profile.path)} is fresh.")
    if len({profile.settings.batch_size for profile in profiles}) > 1:
        sizes = ", ".join(f"{profile.path.stem}: {profile.settings.batch_size}" for profile in profiles)
        verdicts.warnings.append(f"The machines disagree on the batch size, and so train differently ({sizes}).")
    return verdicts


def profile_document(profile: Profile, config: Config) -> dict[str, Any]:
    extra = {
        "path": str(profile.path),
        "stale": stale_keys(profile, config),
        "this_machine": is_for_here(profile),
    }
    return as_document(profile) | extra


def own_ranks(config: Config) -> int | None:
    """Outside a launcher nothing says how many ranks there will be, unless this machine has only one profile."""
    own = list(filter(is_for_here, all_profiles(config)[0]))
    return own[0].machine.ranks_per_node if len(own) == 1 and "AUTOTUNE_RANKS" not in os.environ else None
