"""The profile that a live run starts from, and the one that it writes."""

import dataclasses
import math
from typing import Any, NamedTuple

from autotune.config.choices import choice_values
from autotune.config.errors import ProfileError
from autotune.config.settings import Settings, changed_knobs, with_knobs
from autotune.config.train_config import HASH_VERSION, Config, display_path
from autotune.live_run.diagnosis import diagnose
from autotune.live_run.loaders import LiveLoader
from autotune.live_run.memory import memory_of
from autotune.live_run.tuner import Gain
from autotune.measure.records import LoaderInfo
from autotune.profiles import machine
from autotune.profiles.identity import LoaderEntry, command_terms, recognise, without_none
from autotune.profiles.limits import SystemMemory, shared_memory_free
from autotune.profiles.resolver import MB, Resolution, running_with
from autotune.profiles.storage import (
    Measured,
    Profile,
    all_profiles,
    allowed_boost,
    chosen_profile,
    free_path,
    picked_choices,
    profile_loaders,
    stale_keys,
    tuned_knobs,
    write_profile,
)
from autotune.safety import safeguards

_ALWAYS = ("num_workers", "prefetch_factor", "persistent_workers", "worker_threads")


class Start(NamedTuple):
    settings: Settings
    plain: Settings
    found: Resolution
    seen: LoaderEntry | None
    is_checked: bool = False  # its data, with these workers
    gain: Gain | None = None


def _entry(profile: Profile, signs: LoaderInfo) -> LoaderEntry | None:
    return recognise(profile_loaders(profile), signs.name, signs.items, signs.twin)


def _is_for(profile: Profile, signs: LoaderInfo) -> bool:
    """A profile that names no loaders is for the shuffled one."""
    return bool(_entry(profile, signs)) if profile_loaders(profile) else ", shuffled, no." in signs.name


def _is_replaced_by(profile: Profile, signs: LoaderInfo) -> bool:
    """Another script in the folder may read a dataset of the same class, and a search may have found a batch size."""
    seen = _entry(profile, signs)
    has_other_size = "batch_size" in profile.searched and profile.settings.batch_size != signs.batch_size
    return _is_for(profile, signs) and not (has_other_size or (seen and seen.changes(items=signs.items)))


def start_for(config: Config, signs: LoaderInfo, own: Settings) -> Start | None:
    """This machine's profile, or else the nearest machine's, scaled to these cores."""
    here = (names := machine.known_as())[0]

    def distance(other: Profile) -> tuple[bool, float]:
        return other.machine.gpu != here.gpu, abs(math.log(other.machine.cpus_per_rank / here.cpus_per_rank))

    profile = chosen_profile(config, names)
    if not (is_here := bool(profile and _is_for(profile, signs))):
        profile = min((each for each in all_profiles(config)[0] if _is_for(each, signs)), key=distance, default=None)
    if not profile:
        return None
    seen, scale = _entry(profile, signs), 1.0 if is_here else here.cpus_per_rank / profile.machine.cpus_per_rank
    is_first = not seen or seen.tuned
    is_fresh = not stale_keys(profile, config) and running_with(config, profile) == picked_choices(profile, config)
    is_fresh &= not (seen and seen.changes(items=signs.items, batch_size=signs.batch_size))
    if not _fits(profile, scale * here.ranks_per_node / profile.machine.ranks_per_node):
        return None
    knobs = dict(seen.settings or {}) if seen and not is_first else tuned_knobs(profile, config)
    source = display_path(profile.path) + ("" if is_here else ", scaled to this machine")
    found = Resolution(
        knobs, profile, source, not is_fresh, allowed_boost(profile, config) if is_first and is_fresh else {}
    )
    plain = with_knobs(own, **_scaled(knobs, scale, is_here))
    settings = with_knobs(plain, **_scaled(safeguards.usable_boost(found), scale, is_here))
    is_checked = bool(is_fresh and seen and seen.checked and seen.num_workers == own.num_workers)
    rates = profile.measured.samples_per_sec, profile.measured.baseline_samples_per_sec
    gain = (
        Gain(max(1.0, rates[0] / rates[1])) if is_here and is_first and is_checked and rates[0] and rates[1] else None
    )
    return Start(settings, plain, found, seen, is_checked, gain)


def _scaled(knobs: dict[str, Any], scale: float, is_here: bool) -> dict[str, Any]:
    knobs = {name: value for name, value in knobs.items() if name != "batch_size" and (is_here or name != "pin_memory")}
    counts = (name for name in ("num_workers", "intra_op_threads") if knobs.get(name))
    return knobs | {name: max(1, round(knobs[name] * scale)) for name in counts}


def _fits(profile: Profile, scale: float) -> bool:
    """No batch has been seen yet, so the budget is the profile's own."""
    shared, memory = (scale * MB * profile.requires.get(name, 0) for name in ("shared_memory_mb", "memory_mb"))
    free = shared_memory_free()
    return (free is None or shared <= free) and memory <= SystemMemory().free()


def write(config: Config, followers: list[LiveLoader]) -> Profile:
    """The first follower is the training loader's. Raises ProfileError where a profile must stay as it is."""
    first, here = followers[0], machine.detect()
    profiles, broken = all_profiles(config)
    earlier = next((each for each in profiles if each.machine == here), None)
    path = earlier.path if earlier else free_path(config, here)
    if path in broken:
        raise broken[path]
    if earlier and not any(_is_replaced_by(earlier, each.signs) for each in followers if each.trains):
        raise ProfileError(
            f"{display_path(path)} is for another workload. Delete it, or give this script a config of its own."
        )
    tuner = first.tuner
    plain = with_knobs(tuner.plain, **dict.fromkeys(dict(tuner.plain.boosts)))
    searched = list(_knobs(first, plain))
    if earlier and "batch_size" in earlier.searched:
        searched.append("batch_size")
    loaders = [_seen(first, tuned=True)]
    loaders += [
        _seen(each, settings=_knobs(each, each.tuner.plain)) for each in followers[1:] if each.tuner.gain.ratio > 1
    ]
    names = {each.name for each in loaders}
    loaders += [each for each in (profile_loaders(earlier)[1:] if earlier else ()) if each.name not in names]
    workload: dict[str, Any] = {"hash_version": HASH_VERSION, "hashes": config.hashes}
    if config.command:
        workload["command_terms"] = command_terms(config.command, {plain.batch_size or 0})
    memory = memory_of(first.feed, tuner.best, first.clearance.size)
    needs = [memory.needs(each, spare=False) for each in (plain, tuner.best)]
    profile = Profile(
        path,
        plain,
        tuple(searched),
        _measured(first),
        here,
        workload | {"loaders": list(map(without_none, loaders))},
        {
            "shared_memory_mb": math.ceil(max(each.shared_memory for each in needs) / MB),
            "memory_mb": math.ceil(max(each.memory for each in needs) / MB),
        },
        changed_knobs(plain, tuner.best) if tuner.best.boosts else {},
        choice_values(config.choices, running_with(config, earlier)),
    )
    write_profile(profile)
    return profile


def _knobs(follower: LiveLoader, settings: Settings) -> dict[str, Any]:
    differing = changed_knobs(follower.own, dataclasses.replace(settings, boosts=()))
    return {knob: getattr(settings, knob) for knob in _ALWAYS} | differing


def _seen(follower: LiveLoader, **more: Any) -> LoaderEntry:
    found = follower.clearance.found
    signs = vars(dataclasses.replace(follower.signs, num_workers=follower.own.num_workers))
    return LoaderEntry(**signs, checked=bool(found) or None, reseed=(found and found.reseed) or None, **more)


def _measured(follower: LiveLoader) -> Measured:
    tuner = follower.tuner
    gain, window = tuner.gain, tuner.reference

    def rate(period: float) -> float | None:
        return float(f"{machine.world_size() * follower.pace.batch_samples / period:.3g}") if period else None

    period = window.period if window else 0.0
    return Measured(
        "faster",
        samples_per_sec=rate(period),
        baseline_samples_per_sec=rate(period * gain.ratio),
        speedup_interval=(round(gain.ratio / gain.margin, 2), round(gain.ratio * gain.margin, 2)),
        data_wait=round(window.waiting / period, 2) if window else None,
        bottleneck=diagnose(tuner.best, window.seen, follower.room()).kind if window else None,
        step="real",
        plain_samples_per_sec=rate(tuner.plain_period),
        live=True,
    )
