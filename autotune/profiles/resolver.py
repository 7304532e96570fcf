"""Decide which settings a loader gets from a config and its profiles.

`load_tuned_loader()`, `autotune run`, a live run and `autotune export` all ask `resolve`.
"""

import dataclasses
import math
import os
import shlex
import sys
import threading
from collections.abc import Mapping
from typing import Any

from autotune.config.choices import Combination, as_combination, describe_choices
from autotune.config.environment import TRIAL_VARIABLE, launch_info
from autotune.config.errors import ProfileError, warn_once
from autotune.config.files import display_path
from autotune.config.settings import Settings, TuningInfo, describe_knobs
from autotune.config.train_config import Config
from autotune.profiles import limits, machine
from autotune.profiles.identity import OWN_KNOBS, LoaderInfo, recognise
from autotune.profiles.limits import MB, SystemMemory
from autotune.profiles.machine import Machine
from autotune.profiles.storage import (
    Measured,
    Profile,
    all_profiles,
    allowed_boost,
    changed_by_user,
    chosen_profile,
    picked_choices,
    profile_loaders,
    recorded_baseline,
    stale_keys,
)

# Set once a script has asked for its settings during a search, which may then vary its batch size.
asked_in_search = threading.Event()


@dataclasses.dataclass(frozen=True)
class Resolution:
    """What a config and its profile say about one loader."""

    config: Config  # with the choices that this process runs with
    knobs: dict[str, Any]  # they replace the loader's own: the profile's, then those fixed under `search:`
    source: str  # where they come from, for messages
    profile: Profile | None = None
    recorded: LoaderInfo | None = None  # the loader's entry in the profile
    boost: dict[str, Any] = dataclasses.field(default_factory=dict)  # the profile's, if it may be used
    is_trusted: bool = False  # the profile is fresh and of this machine, so its data checks still hold

    @property
    def is_repair(self) -> bool:
        """Whether the search found the baseline's own data wrong, or its workers unable to run."""
        return self.profile is not None and self.profile.measured.verdict == "repaired"

    def tuning_info(self, baseline: Settings, plain: Settings) -> TuningInfo:
        """Say what is known of the safety of going from `baseline` to these settings."""
        recorded, measured = self.recorded, self.profile.measured if self.profile else Measured()
        rates = measured.samples_per_sec, measured.baseline_samples_per_sec
        checked = recorded.checked if recorded else None
        if not self.is_trusted or (recorded and checked and recorded.num_workers != baseline.num_workers):
            checked = False
        return TuningInfo(
            baseline,
            plain,
            dataset=recorded.id.dataset if recorded else "",
            checked=checked,
            reseed=bool(recorded and recorded.reseed),
            is_vouched_for="num_workers" in self.config.fixed,
            trusts_stream=self.config.trust_stream,
            listed=self.config.listed,
            is_repair=self.is_repair,
            gain=rates[0] / rates[1] if rates[0] and rates[1] and self.is_trusted else None,
            cache_limit=self.config.cache_limit,
        )


def resolve(
    config: Config,
    loader: LoaderInfo | None = None,
    *,
    passed: Mapping[str, Any] = {},
    train: bool = True,
    strict: bool = False,
    ranks: int | None = None,
    live: bool = False,
) -> Resolution:
    """Find the settings for one of a script's loaders, or for the profile's training loader if `loader` is None.

    `passed` has the arguments that the caller fixes. A missing or stale profile warns, or raises ProfileError if
    `strict`. A `live` run checks and times all that it is given. So it gets no warnings, and may borrow the profile
    of another machine.
    """
    started_with = _launched_choices(config)
    if os.environ.get(TRIAL_VARIABLE) == "1":  # the search decides, and not a profile
        if train:
            asked_in_search.set()
        size = launch_info().batch_size
        knobs = config.fixed | ({"batch_size": size} if size else {})
        return Resolution(config.with_choices(started_with or ()), knobs, "the search")

    known_as = machine.known_as(ranks)
    here, profile = known_as[0], chosen_profile(config, known_as)
    config = config.with_choices(running_choices(config, profile))
    borrowed = None
    if live and loader and not (profile and is_profile_for(profile, loader)):
        profile = borrowed = _nearest_profile(config, loader, here)

    def complain(problem: str, consequence: str) -> None:
        if strict:
            raise ProfileError(f"{problem} {_remedy(config, here)}")
        if not live:
            warn_once(f"{problem} {consequence} {_remedy(config, here)}")

    resolution = Resolution(config, config.fixed, f"the baseline in {config.display_path}")
    if profile is None:
        complain(f"There is no profile for this machine ({here}).", "Using the baseline.")
    else:
        entries = profile_loaders(profile) if train else []
        first = entries[0] if entries else None
        recorded = recognise(entries, loader) if loader else first
        stale = _why_stale(config, profile, recorded or first, loader, passed)
        if stale:
            problem = f"{display_path(profile.path)} is stale: {stale}."
            complain(problem, "Using it, except for batch size, persistence and boosts.")
        knobs, boost = {} if config.exact else _knobs_for(profile, recorded, bool(stale)), {}
        if not stale:
            boost = allowed_boost(profile, config)
        if not train or (recorded and not recorded.tuned):  # the cache weighs each call itself, so any loader gets it
            boost = {name: value for name, value in boost.items() if name == "cache"}
        left = _left_to_user(config, profile, recorded, loader, knobs, boost, is_borrowed=bool(borrowed))
        knobs, boost = ({name: value for name, value in each.items() if name not in left} for each in (knobs, boost))
        source, scale = display_path(profile.path), 1.0
        if borrowed:
            scale = here.cpus_per_rank / profile.machine.cpus_per_rank
            knobs, boost, source = _scaled(knobs, scale), _scaled(boost, scale), f"{source}, scaled to this machine"
            scale *= here.ranks_per_node / profile.machine.ranks_per_node
        if passed.get("num_workers") is None and (shortage := _shortage(profile, scale)):
            complain(shortage, "Workers may crash.")
            if live:
                return resolution
        is_trusted = train and not stale and not borrowed
        resolution = Resolution(config, knobs | config.fixed, source, profile, recorded, boost, is_trusted)
    if passed.get("batch_size") is None and passed.get("batch_sampler") is None and "batch_size" not in config.fixed:
        _require_one_batch_size(config, here, resolution.knobs)
    return resolution


def is_profile_for(profile: Profile, loader: LoaderInfo) -> bool:
    """Whether the profile recorded this loader. A profile that records none is for the training loader."""
    entries = profile_loaders(profile)
    return bool(recognise(entries, loader)) if entries else loader.id.looks_like_training


def _nearest_profile(config: Config, loader: LoaderInfo, here: Machine) -> Profile | None:
    """Return this loader's profile for the most similar machine: the same GPU first, then the nearest cores."""

    def distance(other: Profile) -> tuple[bool, float]:
        return other.machine.gpu != here.gpu, abs(math.log(other.machine.cpus_per_rank / here.cpus_per_rank))

    return min((each for each in all_profiles(config)[0] if is_profile_for(each, loader)), key=distance, default=None)


def _remedy(config: Config, here: Machine) -> str:
    """Name the command that would write a profile for this machine."""
    if not config.path.exists():
        return "Run: autotune run --live -- CMD"
    ranks = f" --ranks {here.ranks_per_node}" if here.ranks_per_node > 1 and not config.command else ""
    return f"Run: autotune search {shlex.quote(config.display_path)}{ranks}"


def _why_stale(
    config: Config, profile: Profile, recorded: LoaderInfo | None, loader: LoaderInfo | None, passed: Mapping[str, Any]
) -> str | None:
    """Name the first difference between the workload at hand and the one that the profile was measured on."""
    if keys := stale_keys(profile, config):
        return f"{', '.join(keys)} changed in {config.display_path}"
    if config.combination != (picked := picked_choices(profile, config) or ()):
        then, now = (describe_choices(config.choices, each) for each in (picked, config.combination))
        return f"it was tuned with {then}, and the command has {now}"
    facts: dict[str, Any] = {"batch_size": loader.batch_size if loader else passed.get("batch_size")}
    if loader and not config.dataset:  # a `dataset` config may name the same data through another loader
        facts |= {"loader_class": loader.loader_class, "items": loader.items}
    changes = recorded.changes(**facts) if recorded else []
    return f"for the loader, {changes[0]}" if changes else None


def _knobs_for(profile: Profile, recorded: LoaderInfo | None, is_stale: bool) -> dict[str, Any]:
    """Return the profile's knobs for one loader. A stale profile withholds the two that change what the model sees."""
    knobs = {knob: getattr(profile.settings, knob) for knob in profile.searched}
    if recorded and not recorded.tuned:
        knobs = recorded.settings or {}
    withheld = ("batch_size", "persistent_workers") if is_stale else ()
    return {knob: value for knob, value in knobs.items() if knob not in withheld}


def _left_to_user(
    config: Config,
    profile: Profile,
    recorded: LoaderInfo | None,
    loader: LoaderInfo | None,
    knobs: dict[str, Any],
    boost: dict[str, Any],
    *,
    is_borrowed: bool,
) -> set[str]:
    """Return the knobs that the profile must leave alone, and warn of those that it had found better.

    They are those that the user has changed since, in the script's `loader` or else in the config. A script also
    keeps those that the search left as they were.
    """
    then, tuned, left = recorded_baseline(profile, recorded), knobs | boost, set[str]()
    if loader and not config.dataset:
        now = {knob: getattr(loader, knob) for knob in OWN_KNOBS}
        left = {knob for knob, value in knobs.items() if (knob, value) in then.items() and knob not in boost}
        if "intra_op_threads" in tuned.keys() - left and not is_borrowed:
            now["intra_op_threads"] = sys.modules["torch"].get_num_threads()
    else:
        stale = stale_keys(profile, config)
        now = {knob: value for knob, value in config.baseline.items() if f"loader.{knob}" in stale}
    changed = changed_by_user(then, {knob: now[knob] for knob in now if knob not in config.fixed}, tuned)
    if overruled := {knob: value for knob, value in changed.items() if tuned[knob] != then[knob]}:
        warn_once(
            f"Keeping your {describe_knobs(overruled)}, which {display_path(profile.path)} was not measured against. "
            "To see what is faster now, search again."
        )
    # The step's threads were chosen to share the cores with the profile's workers.
    return left | changed.keys() | ({"intra_op_threads"} if "num_workers" in changed else set())


def _scaled(knobs: dict[str, Any], scale: float) -> dict[str, Any]:
    """Adapt another machine's knobs to one with `scale` times the cores. Pinning does not carry over."""
    counts = [name for name in ("num_workers", "intra_op_threads") if knobs.get(name)]
    kept = {name: value for name, value in knobs.items() if name != "pin_memory"}
    return kept | {name: max(1, round(knobs[name] * scale)) for name in counts}


def _shortage(profile: Profile, scale: float) -> str | None:
    """Say what this node lacks of `scale` times what the profile requires."""
    name = display_path(profile.path)
    needed, free = scale * profile.requires.get("shared_memory_mb", 0), limits.shared_memory_free()
    if free is not None and needed * MB > free:
        return (
            f"{name} needs {needed:.0f} MB of shared memory, and /dev/shm has {free // MB} MB free. "
            "In Docker, raise --shm-size."
        )
    needed = scale * profile.requires.get("memory_mb", 0)
    if needed and needed * MB > (total := SystemMemory().total):
        return f"{name} needs {needed:.0f} MB of memory, and this machine has {total // MB} MB."
    return None


def _require_one_batch_size(config: Config, here: Machine, knobs: dict[str, Any]) -> None:
    """Raise ProfileError if other nodes of this job could get another batch size from their own profiles."""
    if machine.world_size() <= here.ranks_per_node or os.environ.get("AUTOTUNE_PROFILE"):
        return
    baseline = config.baseline.get("batch_size", 1)
    sizes = {"this node": knobs.get("batch_size", baseline)}
    for other in all_profiles(config)[0]:
        if other.machine.ranks_per_node == here.ranks_per_node:
            theirs = _knobs_for(other, None, bool(stale_keys(other, config)))
            sizes[other.path.name] = theirs.get("batch_size", baseline)
    if len(set(sizes.values())) > 1:
        listing = ", ".join(f"{where}: {size}" for where, size in sizes.items())
        raise ProfileError(
            f"The nodes of this job could get different batch sizes ({listing}), and would hang. "
            "Pass batch_size, fix it under 'search:', or search on all the nodes together."
        )


def running_choices(config: Config, profile: Profile | None) -> Combination:
    """Return the choices of this process: those that autotune started it with, or else the profile's.

    A stale profile's choices were compared on other data, so the baseline's stay.
    """
    if (launched := _launched_choices(config)) is not None:
        return launched
    return (profile and not (config.exact or stale_keys(profile, config)) and picked_choices(profile, config)) or ()


def _launched_choices(config: Config) -> Combination | None:
    """Return the choices with which autotune started this script, or None if it did not for this config."""
    launch = launch_info()
    return None if launch.choices is None or launch.config != str(config.path) else as_combination(launch.choices)


def is_for_this_machine(profile: Profile) -> bool:
    """Whether the profile fits this machine, given the profile's own number of ranks."""
    return profile.machine in machine.known_as(profile.machine.ranks_per_node)


def ranks_of_only_profile(config: Config) -> int | None:
    """Return the ranks per node of this machine's profile, if it has just one.

    Outside a launcher, nothing else says how many ranks there will be.
    """
    own = list(filter(is_for_this_machine, all_profiles(config)[0]))
    return own[0].machine.ranks_per_node if len(own) == 1 and "AUTOTUNE_RANKS" not in os.environ else None
