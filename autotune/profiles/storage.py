"""The profile's file format, and finding the file that belongs to this machine."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from autotune.config import values
from autotune.config.choices import Combination, combination_of
from autotune.config.errors import ProfileError, warn_once
from autotune.config.files import display_path, write_atomically
from autotune.config.knobs import BOOSTS, CACHE_FILES, CACHE_OFF, DEFAULT_PREFETCH, KNOBS
from autotune.config.settings import Settings, knob_values, parse_knob
from autotune.config.train_config import HASH_VERSION, Config, ConfigPath, load_config, optional_config
from autotune.config.values import Invalid, under
from autotune.config.yaml_files import EXPONENT, read_yaml
from autotune.profiles.identity import OWN_KNOBS, LoaderInfo, command_terms, without_none
from autotune.profiles.machine import Machine

FORMAT = 3  # it adds the cache, and the script's own value of each knob
_SECTIONS = (
    "format",
    "settings",
    "searched",
    "boost",
    "choices",
    "measured",
    "findings",
    "requires",
    "machine",
    "workload",
)
_MAX_INLINE = 40  # characters in an item of a list that is written on one line
_HEADER = "# Written by {}. Commit it. Training uses the settings named under `searched`.\n"


@dataclasses.dataclass(frozen=True)
class Measured:
    """The `measured` section of a profile. Rates are samples/s of the whole job; None means not measured."""

    verdict: str | None = None  # faster | leaner | unchanged | repaired
    samples_per_sec: float | None = None
    baseline_samples_per_sec: float | None = None
    ceiling_samples_per_sec: float | None = None
    speedup_interval: tuple[float, float] | None = None
    gpu_busy: float | None = None
    data_wait: float | None = None
    bottleneck: str | None = None
    step: str | None = None  # real | sleep | none
    cut_short: bool = False  # the budget ended before confirmation did
    # Of a script's whole epoch, with its validation and all that lies between.
    epoch_seconds: float | None = None
    baseline_epoch_seconds: float | None = None
    plain_samples_per_sec: float | None = None  # without the boosts, where the other figures are with them
    live: bool = False  # found while training, and not by a search
    # Where later epochs come from memory. The other rates are then those of later epochs.
    first_epoch_samples_per_sec: float | None = None
    cached: tuple[str, ...] | None = None  # the functions whose results the cache keeps
    cache_mb: float | None = None
    cache_share: float | None = None  # of those results, that fit


_ONLY_IF_KNOWN = ("first_epoch_samples_per_sec", "cached", "cache_mb", "cache_share")


@dataclasses.dataclass(frozen=True)
class _Requires:
    shared_memory_mb: float | None = None
    memory_mb: float | None = None


@dataclasses.dataclass(frozen=True)
class _Workload:
    hash_version: int | None = None
    hashes: dict[str, str] | None = None
    command_terms: tuple[str, ...] | None = None
    loader: str | None = None
    loader_items: int | None = None
    loaders: tuple[LoaderInfo, ...] | None = None


@dataclasses.dataclass(frozen=True)
class Profile:
    """The tuned settings for one config on one kind of machine."""

    path: Path
    settings: Settings
    searched: tuple[str, ...]
    measured: Measured
    machine: Machine
    workload: dict[str, Any]
    requires: dict[str, float]  # shared_memory_mb and memory_mb, for the node
    boost: dict[str, Any] = dataclasses.field(default_factory=dict)  # the boosts, and the knobs that differ with them
    choices: dict[str, Any] = dataclasses.field(default_factory=dict)  # the value picked for each
    findings: tuple[str, ...] = ()  # the best next steps, in words


def tuned_knobs(profile: Profile, config: Config) -> dict[str, Any]:
    """Return the knobs that training takes from a fresh profile."""
    searched = () if config.exact else profile.searched
    return {knob: getattr(profile.settings, knob) for knob in searched if knob not in config.fixed}


def allowed_boost(profile: Profile, config: Config) -> dict[str, Any]:
    """Return the profile's `boost` section, or nothing if the config forbids any boost in it.

    The knobs in that section were chosen for all its boosts together. But they also feed the first epoch, and so can do
    without the cache.
    """
    allowed, boost = config.allowed_boosts, dict(profile.boost)
    if "cache" in boost and config.cache == CACHE_OFF:
        del boost["cache"]
    elif "cache" in boost and config.cache == CACHE_FILES:
        boost["cache"] = CACHE_FILES
    if boost.keys().isdisjoint(BOOSTS) or any(name in BOOSTS and name not in allowed for name in boost):
        return {}
    if config.exact:
        return {name: value for name, value in boost.items() if name in BOOSTS}
    return {name: value for name, value in boost.items() if name not in config.fixed}


def picked_choices(profile: Profile, config: Config) -> Combination | None:
    """Return the profile's combination of choices, or None if the config does not offer one of its values."""
    return combination_of(config.choices, profile.choices)


def profile_loaders(profile: Profile) -> list[LoaderInfo]:
    """Return the loaders that the profile recorded, the training loader first."""
    recorded = profile.workload
    if "loaders" in recorded:
        return [LoaderInfo(**each) for each in recorded["loaders"]]
    return [LoaderInfo(recorded["loader"], recorded.get("loader_items"), tuned=True)] if "loader" in recorded else []


def recorded_baseline(profile: Profile, recorded: LoaderInfo | None) -> dict[str, Any]:
    """Return the knobs that the user had for a loader when the profile was measured, as far as they are known.

    Formats 1 and 2 record at most the workers. The rest are taken for torch's own, unless the verdict says otherwise.
    """
    known: dict[str, Any] = {"prefetch_factor": DEFAULT_PREFETCH, "pin_memory": False, "persistent_workers": False}
    if profile.measured.verdict == "unchanged" and (not recorded or recorded.tuned):
        known = knob_values(profile.settings)
    elif profile.measured.verdict == "repaired":
        known = {}
    own = {knob: getattr(recorded, knob, None) for knob in (*OWN_KNOBS, "intra_op_threads")}
    return known | {knob: value for knob, value in own.items() if value is not None}


def changed_by_user(then: Mapping[str, Any], now: Mapping[str, Any], tuned: Mapping[str, Any]) -> dict[str, Any]:
    """Return the user's values `now` that are neither those from `then` nor the `tuned` ones in their place."""
    known = now.keys() & then.keys() & tuned.keys()
    return {knob: now[knob] for knob in now if knob in known and now[knob] not in (None, then[knob], tuned[knob])}


def profile_folder(config: Config) -> Path:
    return config.folder / "tuned" / config.name


def stale_keys(profile: Profile, config: Config) -> list[str]:
    """Return the config's workload keys that have changed since the profile was measured."""
    if profile.workload.get("hash_version") != HASH_VERSION:
        return ["workload.hash_version"]
    then = profile.workload["hashes"]
    keys = {key for key in then | config.hashes if then.get(key) != config.hashes.get(key)}
    terms = profile.workload.get("command_terms")
    if terms is not None and config.command and set(terms) <= set(command_terms(config.command)):
        keys.discard("command")  # what else it changes shows when the script runs
    return sorted(keys | ({"search.choices"} if picked_choices(profile, config) is None else set()))


def as_document(profile: Profile) -> dict[str, Any]:
    """Return the profile as the mapping that its file holds. Optional sections are left out if they are empty."""
    measured = dataclasses.asdict(profile.measured)
    measured = {name: value for name, value in measured.items() if value is not None or name not in _ONLY_IF_KNOWN}
    if not profile.boost:
        del measured["plain_samples_per_sec"]
    if not profile.measured.live:
        del measured["live"]
    document = {
        "format": FORMAT,
        "settings": knob_values(profile.settings),
        "searched": list(profile.searched),
        "boost": profile.boost,
        "choices": profile.choices,
        "measured": measured,
        "findings": list(profile.findings),
        "requires": profile.requires,
        "machine": dataclasses.asdict(profile.machine),
        "workload": profile.workload,
    }
    return {name: part for name, part in document.items() if part or name not in ("boost", "choices", "findings")}


class _Dumper(yaml.SafeDumper):
    """Writes mappings with one key on each line, for readable diffs, and short lists on one line."""

    def represent_inline(self, items: Any) -> yaml.Node:
        is_long = any(isinstance(each, dict) or len(str(each)) > _MAX_INLINE for each in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, not is_long)

    def represent_rounded(self, value: float) -> yaml.Node:
        return self.represent_int(int(value)) if value.is_integer() else self.represent_float(value)


_Dumper.add_implicit_resolver(*EXPONENT)
_Dumper.add_representer(list, _Dumper.represent_inline)
_Dumper.add_representer(tuple, _Dumper.represent_inline)
_Dumper.add_representer(float, _Dumper.represent_rounded)


def write_profile(profile: Profile) -> None:
    """Write the profile to its path, atomically."""
    body = yaml.dump(as_document(profile), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=200)
    header = _HEADER.format("a live run" if profile.measured.live else "`autotune search`")
    try:
        write_atomically(profile.path, header + body)
    except OSError as error:
        raise ProfileError(f"{display_path(profile.path)}: cannot be written: {error.strerror}.") from None


class NewerProfile(ProfileError):
    """The profile was written by a later release, so it must be neither read nor replaced."""


def read_profile(path: Path) -> Profile:
    """Read and validate a profile of any released format. Raises ProfileError for a bad one."""
    try:
        document = values.section(read_yaml(path))
        with under("format"):
            if (version := values.whole(document.get("format"), least=1)) > FORMAT:
                raise NewerProfile(
                    f"{display_path(path)}: has format {version}, newer than this autotune reads ({FORMAT}). "
                    "Upgrade loader-autotune."
                )
        return _parse(path, document)
    except Invalid as error:
        raise ProfileError(f"{display_path(path)}: {error} Fix the file, or run autotune search again.") from None


def _knobs(document: object, known: Collection[str] = KNOBS) -> dict[str, Any]:
    """Validate a section of knobs and their values."""
    knobs = {}
    for knob, value in values.section(document, known).items():
        with under(knob):
            knobs[knob] = parse_knob(knob, value)
    return knobs


def _parse(path: Path, document: dict[str, Any]) -> Profile:
    """Validate the YAML document of the profile at `path`."""
    values.section(document, _SECTIONS)
    with under("settings"):
        knobs = _knobs(document.get("settings"))
        if not knobs:
            raise Invalid("is missing.")
    with under("searched"):
        if not isinstance(listed := document.get("searched"), list):
            raise values.expected("a list of knobs", listed)
        searched = tuple(knob for knob in values.section(dict.fromkeys(map(str, listed)), KNOBS) if knob in knobs)
    with under("boost"):
        boost = _knobs(document.get("boost"), (*BOOSTS, *KNOBS.keys() - {"batch_size"}))
    parts = {}
    for name, kind in (("measured", Measured), ("machine", Machine), ("workload", _Workload), ("requires", _Requires)):
        with under(name):
            parts[name] = values.typed(kind, document.get(name))
    workload = without_none(parts["workload"])
    workload.setdefault("hashes", {})
    for loader in workload.get("loaders", ()):
        with under("workload.loaders.settings"):
            if "settings" in loader:
                loader["settings"] = _knobs(loader["settings"])
    requires = without_none(parts["requires"])
    with under("choices"):
        choices = values.section(document.get("choices"))
    with under("findings"):
        findings = tuple(values.texts(document.get("findings")))
    measured, machine = parts["measured"], parts["machine"]
    return Profile(path, Settings(**knobs), searched, measured, machine, workload, requires, boost, choices, findings)


def all_profiles(config: Config) -> tuple[list[Profile], dict[Path, ProfileError]]:
    """Return the config's readable profiles, and the error for each of the others."""
    profiles, broken = [], {}
    for path in sorted(profile_folder(config).glob("[!.]*.yaml")):
        try:
            profiles.append(read_profile(path))
        except ProfileError as error:
            broken[path] = error
    return profiles, broken


def config_of_profiles(given: ConfigPath) -> Config:
    """Load the config. It may be missing only if a live run has written a profile without one."""
    config = optional_config(given)
    if config.path.exists() or any(not profile.workload["hashes"] for profile in all_profiles(config)[0]):
        return config
    return load_config(given)


def find_profile(config: Config, machine: Machine) -> Profile | None:
    """Return the profile whose `machine:` section matches, whatever its file is called."""
    usual = profile_folder(config) / f"{machine.name}.yaml"
    if usual.exists() and (profile := read_profile(usual)).machine == machine:
        return profile
    profiles, broken = all_profiles(config)
    found = next((profile for profile in profiles if profile.machine == machine), None)
    if not found:
        for error in broken.values():
            warn_once(str(error))
    return found


def chosen_profile(config: Config, names: list[Machine]) -> Profile | None:
    """Return the profile that training uses: `$AUTOTUNE_PROFILE`, or else the first that matches one of `names`."""
    if named := os.environ.get("AUTOTUNE_PROFILE"):
        return read_profile(Path(named).expanduser().absolute())
    return next(filter(None, (find_profile(config, machine) for machine in dict.fromkeys(names))), None)
