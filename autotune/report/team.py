"""A config's profiles taken together: `autotune show` and `autotune check`."""

import dataclasses
import fnmatch
from collections.abc import Sequence
from typing import Any

from autotune.config.settings import Settings, describe_knobs, knob_values, with_knobs
from autotune.config.train_config import Config, display_path
from autotune.profiles.resolver import is_for_this_machine
from autotune.profiles.storage import Profile, all_profiles, as_document, profile_folder, stale_keys, tuned_knobs


@dataclasses.dataclass
class Verdicts:
    problems: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    passed: list[str] = dataclasses.field(default_factory=list)


def check_profiles(config: Config, machines: Sequence[str] = ()) -> Verdicts:
    """Needs neither the data nor a GPU. `machines` limits which profiles must be fresh."""
    profiles, broken = all_profiles(config)
    verdicts = Verdicts(problems=[str(error) for error in broken.values()])
    remedy = f"Run: autotune search {config.shown}"
    if not profiles and not broken:
        verdicts.problems.append(f"There is no profile in {display_path(profile_folder(config))}. {remedy}")

    def named(profile: Profile, pattern: str) -> bool:
        return fnmatch.fnmatch(profile.path.stem, f"*{pattern.lower().removesuffix('.yaml')}*")

    for pattern in machines:
        if profiles and not any(named(profile, pattern) for profile in profiles):
            known = ", ".join(profile.path.stem for profile in profiles)
            verdicts.problems.append(f"There is no profile for the machine '{pattern}'. There are: {known}.")
    for profile in profiles:
        if keys := stale_keys(profile, config):
            required = not machines or any(named(profile, pattern) for pattern in machines)
            message = f"{display_path(profile.path)} is stale: {', '.join(keys)} changed. {remedy}"
            (verdicts.problems if required else verdicts.warnings).append(message)
        else:
            verdicts.passed.append(f"{display_path(profile.path)} is fresh.")
        if not keys and profile.workload["hashes"] != config.hashes:
            verdicts.warnings.append(
                f"{display_path(profile.path)} is from another command. 'autotune run' will tell if that changed the loader."
            )
        if profile.measured.cut_short:
            verdicts.warnings.append(f"{display_path(profile.path)} is from a search that ran out of budget. {remedy}")
        if unasked := _unasked(profile, config):
            verdicts.warnings.append(
                f"{display_path(profile.path)} sets {unasked}, which 'search:' does not offer. {remedy}"
            )
    if len({profile.settings.batch_size for profile in profiles}) > 1:
        sizes = ", ".join(f"{profile.path.stem}: {profile.settings.batch_size}" for profile in profiles)
        verdicts.warnings.append(f"The machines disagree on the batch size, and so train differently ({sizes}).")
    for name in (name for name, choice in config.choices.items() if choice.changes_data):
        if len({profile.choices.get(name, config.choices[name].values[0]) for profile in profiles}) > 1:
            verdicts.warnings.append(f"The machines disagree on the choice '{name}', and so train on different data.")
    return verdicts


def _unasked(profile: Profile, config: Config) -> str:
    """A list under `search:` guides the next search. It does not bind a profile that is already there."""
    today = knob_values(with_knobs(Settings(), **config.baseline))
    offered = {"batch_size": (today["batch_size"],)} | config.candidates
    tuned = tuned_knobs(profile, config)
    return describe_knobs({k: v for k, v in tuned.items() if v not in (None, today[k], *(offered.get(k) or (v,)))})


def profile_document(profile: Profile, config: Config) -> dict[str, Any]:
    extra = {
        "path": str(profile.path),
        "stale": stale_keys(profile, config),
        "this_machine": is_for_this_machine(profile),
    }
    return as_document(profile) | extra
