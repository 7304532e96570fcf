"""Decide which knob values training gets from a config and its profiles."""

import dataclasses
import os
import shlex
from collections.abc import Callable, Collection
from typing import Any

from autotune.config.choices import Combination, as_combination, describe_choices
from autotune.config.environment import TRIAL_VARIABLE, launch_info
from autotune.config.errors import ProfileError, warn_once
from autotune.config.settings import Settings
from autotune.config.threads import TuningInfo
from autotune.config.train_config import Config, display_path
from autotune.profiles import limits, machine
from autotune.profiles.identity import LoaderEntry
from autotune.profiles.limits import SystemMemory
from autotune.profiles.storage import Profile, all_profiles, allowed_boost, chosen_profile, picked_choices, stale_keys

MB = 2**20


@dataclasses.dataclass(frozen=True)
class Resolution:
    """`tuned` overrides the baseline: the profile's searched knobs, then those fixed under `search:`."""

    tuned: dict[str, Any]
    profile: Profile | None
    source: str
    is_stale: bool = False
    boost: dict[str, Any] = dataclasses.field(default_factory=dict)  # the profile's, if it may be used
    combination: Combination = ()  # of the user's choices

    def origin(
        self, config: Config, untuned: Settings, seen: LoaderEntry | None, *, is_searched: bool = True
    ) -> TuningInfo:
        """What the safeguards must know of a loader that had `untuned`, and that the search saw as `seen`."""
        searched = seen.name.partition(",")[0] if seen else ""
        origin = TuningInfo(
            untuned.num_workers, untuned.persistent_workers, trusts_stream=config.trust_stream, boosted_for=searched
        )
        if "num_workers" in config.fixed:  # the user's own choice
            return dataclasses.replace(origin, searched="", checked=True, reseed=bool(seen and seen.reseed))
        if not is_searched or self.is_stale or (seen and seen.checked and seen.num_workers != untuned.num_workers):
            return origin
        return dataclasses.replace(
            origin, searched=searched, checked=bool(seen and seen.checked), reseed=bool(seen and seen.reseed)
        )


def resolve(
    config: Config,
    *,
    strict: bool,
    passed: Collection[str] = (),
    ranks: int | None = None,
    changes: Callable[[Profile], list[str]] = lambda profile: [],
) -> Resolution:
    """`changes` tells how the loader at hand differs from the one that a profile was measured with."""
    started = _started_with(config)
    if os.environ.get(TRIAL_VARIABLE) == "1":  # the search decides, and not a profile
        size = launch_info().batch_size
        return Resolution(
            config.fixed | ({"batch_size": size} if size else {}), None, "the search", combination=started or ()
        )

    def complain(problem: str, consequence: str) -> None:
        if strict:
            raise ProfileError(f"{problem} {remedy}")
        warn_once(f"{problem} {consequence} {remedy}")

    here = (names := machine.known_as(ranks))[0]
    rank_flag = f" --ranks {here.ranks_per_node}" if here.ranks_per_node > 1 and not config.command else ""
    remedy = f"Run: autotune search {shlex.quote(config.shown)}{rank_flag}"
    remedy = remedy if config.path.exists() else "Run: autotune run --live -- CMD"
    profile = chosen_profile(config, names)
    tuned: dict[str, Any] = {}
    is_stale = False
    if profile is None:
        complain(f"There is no profile for this machine ({here}).", "Using the baseline.")
    else:
        keys, differences = stale_keys(profile, config), changes(profile)
        if not keys and started not in (None, picks := picked_choices(profile, config) or ()):
            then, now = (describe_choices(config.choices, each or ()) for each in (picks, started))
            differences = [f"it was tuned with {then}, and the command has {now}", *differences]
        tuned = _usable(profile, is_stale := bool(keys or differences))
        if is_stale:
            cause = f"{', '.join(keys)} changed in {config.shown}" if keys else f"for the loader, {differences[0]}"
            complain(
                f"{display_path(profile.path)} is stale: {cause}.",
                "Using it, except for batch size, persistence and boosts.",
            )
        if "num_workers" not in passed and (shortage := _shortage(profile)):
            complain(shortage, "Workers may crash.")
    if not {"batch_size", "batch_sampler"} & {*passed, *config.fixed}:
        _require_one_batch_size(config, here, tuned)
    source = display_path(profile.path) if profile else f"the baseline in {config.shown}"
    boost = allowed_boost(profile, config) if profile and not is_stale else {}
    return Resolution(tuned | config.fixed, profile, source, is_stale, boost, running_with(config, profile))


def running_with(config: Config, profile: Profile | None) -> Combination:
    """The choices of this process: those that autotune started it with, or else the profile's."""
    return picks_for(config, profile) if (started := _started_with(config)) is None else started


def picks_for(config: Config, profile: Profile | None) -> Combination:
    """A stale profile's were compared with other data, so today's stay."""
    return (profile and not stale_keys(profile, config) and picked_choices(profile, config)) or ()


def _started_with(config: Config) -> Combination | None:
    orders = launch_info()
    return None if orders.choices is None or orders.config != str(config.path) else as_combination(orders.choices)


def _usable(profile: Profile, is_stale: bool) -> dict[str, Any]:
    # These two can change what the model sees, so they hold only for the workload that was checked.
    withheld = ("batch_size", "persistent_workers") if is_stale else ()
    return {knob: getattr(profile.settings, knob) for knob in profile.searched if knob not in withheld}


def _shortage(profile: Profile) -> str | None:
    name = display_path(profile.path)
    needed, free = profile.requires.get("shared_memory_mb", 0), limits.shared_memory_free()
    if free is not None and needed * MB > free:
        return (
            f"{name} needs {needed:.0f} MB of shared memory, and /dev/shm has {free // MB} MB free. "
            "In Docker, raise --shm-size."
        )
    if (needed := profile.requires.get("memory_mb", 0)) and needed * MB > (total := SystemMemory().total):
        return f"{name} needs {needed:.0f} MB of memory, and this machine has {total // MB} MB."
    return None


def _require_one_batch_size(config: Config, here: machine.Machine, tuned: dict[str, Any]) -> None:
    if machine.world_size() <= here.ranks_per_node or os.environ.get("AUTOTUNE_PROFILE"):
        return
    baseline = config.baseline.get("batch_size", 1)
    sizes = {"this node": tuned.get("batch_size", baseline)}
    for other in all_profiles(config)[0]:
        if other.machine.ranks_per_node == here.ranks_per_node:
            sizes[other.path.name] = _usable(other, bool(stale_keys(other, config))).get("batch_size", baseline)
    if len(set(sizes.values())) > 1:
        listing = ", ".join(f"{where}: {size}" for where, size in sizes.items())
        raise ProfileError(
            f"The nodes of this job could get different batch sizes ({listing}), and would hang. "
            "Pass batch_size, fix it under 'search:', or search on all the nodes together."
        )


def is_for_this_machine(profile: Profile) -> bool:
    """Whether it fits this machine, with the profile's own number of ranks."""
    return profile.machine in machine.known_as(profile.machine.ranks_per_node)


def ranks_of_only_profile(config: Config) -> int | None:
    """Outside a launcher nothing says how many ranks there will be, unless this machine has only one profile."""
    own = list(filter(is_for_this_machine, all_profiles(config)[0]))
    return own[0].machine.ranks_per_node if len(own) == 1 and "AUTOTUNE_RANKS" not in os.environ else None
