"""The per-machine profile: its format, and finding the one that fits."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from autotune import values
from autotune.config import HASH_VERSION, Config, shown
from autotune.errors import ProfileError, warn_once
from autotune.files import write_atomically
from autotune.machine import Machine
from autotune.settings import KNOBS, Settings, changed, knob_values, parse_knob
from autotune.values import Invalid, under
from autotune.yamlfile import EXPONENT, read_yaml

FORMAT = 1
_HEADER = "# Written by `autotune search`. Commit it. Training uses the settings named under `searched`.\n"


@dataclasses.dataclass(frozen=True)
class Measured:
    """What the search found. Rates are samples/s of the whole job; None means not measured."""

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


def as_trained(profile: Profile, config: Config, baseline: Settings) -> Settings:
    """The settings that training gets from a fresh profile. The baseline has the fixed knobs already."""
    knobs = {knob: getattr(profile.settings, knob) for knob in profile.searched if knob not in config.fixed}
    return changed(baseline, **knobs)


def profile_folder(config: Config) -> Path:
    return config.folder / "tuned" / config.name


def stale_keys(profile: Profile, config: Config) -> list[str]:
    """The config's workload keys that changed since the profile was measured."""
    if profile.workload.get("hash_version") != HASH_VERSION:
        return ["workload.hash_version"]
    then = profile.workload["hashes"]
    return sorted(key for key in then | config.hashes if then.get(key) != config.hashes.get(key))


def as_document(profile: Profile) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "settings": knob_values(profile.settings),
        "searched": list(profile.searched),
        "measured": dataclasses.asdict(profile.measured),
        "requires": profile.requires,
        "machine": dataclasses.asdict(profile.machine),
        "workload": profile.workload,
    }


class _Dumper(yaml.SafeDumper):
    """Mappings one key to a line, for diffs, and short lists on one."""

    def represent_inline(self, items: Any) -> yaml.Node:
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=True)

    def represent_rounded(self, value: float) -> yaml.Node:
        return self.represent_int(int(value)) if value.is_integer() else self.represent_float(value)


_Dumper.add_implicit_resolver(*EXPONENT)
_Dumper.add_representer(list, _Dumper.represent_inline)
_Dumper.add_representer(tuple, _Dumper.represent_inline)
_Dumper.add_representer(float, _Dumper.represent_rounded)


def write_profile(profile: Profile) -> None:
    body = yaml.dump(as_document(profile), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=200)
    try:
        write_atomically(profile.path, _HEADER + body)
    except OSError as error:
        raise ProfileError(f"{shown(profile.path)}: cannot be written: {error.strerror}.") from None


class NewerProfile(ProfileError):
    """Written by a later release: not to be read, and not to be replaced."""


def read_profile(path: Path) -> Profile:
    try:
        document = values.section(read_yaml(path))
        with under("format"):
            if (version := values.whole(document.get("format"), least=1)) > FORMAT:
                raise NewerProfile(
                    f"{shown(path)}: has format {version}, newer than this autotune reads ({FORMAT}). "
                    "Upgrade loader-autotune."
                )
        return _parse(path, document)
    except Invalid as error:
        raise ProfileError(f"{shown(path)}: {error} Mend the file, or run autotune search again.") from None


def _interval(value: object) -> tuple[float, float]:
    if not isinstance(value, list) or len(value) != 2:
        raise values.expected("two numbers, as in [1.9, 2.2]", value)
    return values.number(value[0]), values.number(value[1])


def _fields(document: dict[str, Any], name: str, parsers: dict[str, Callable[[Any], Any]]) -> dict[str, Any]:
    parsed = {}
    with under(name):
        for key, value in values.section(document.get(name)).items():
            if key in parsers and value is not None:
                with under(key):
                    parsed[key] = parsers[key](value)
    return parsed


def _parse(path: Path, document: dict[str, Any]) -> Profile:
    values.section(document, ("format", "settings", "searched", "measured", "requires", "machine", "workload"))
    knobs = {}
    with under("settings"):
        for knob, value in values.section(document.get("settings"), KNOBS).items():
            with under(knob):
                knobs[knob] = parse_knob(knob, value)
        if not knobs:
            raise Invalid("is missing.")
    with under("searched"):
        if not isinstance(listed := document.get("searched"), list):
            raise values.expected("a list of knobs", listed)
        searched = tuple(knob for knob in values.section(dict.fromkeys(map(str, listed)), KNOBS) if knob in knobs)
    measured: dict[str, Callable[[Any], Any]] = {f.name: values.number for f in dataclasses.fields(Measured)}
    measured |= dict.fromkeys(("verdict", "bottleneck", "step"), values.text)
    measured |= {"speedup_interval": _interval, "cut_short": values.flag}
    machine = _fields(
        document,
        "machine",
        {
            "cpu": values.text,
            "cpus_per_rank": values.number,
            "gpu": values.text,
            "ranks_per_node": values.whole,
        },
    )
    if missing := {"cpu", "cpus_per_rank", "ranks_per_node"} - set(machine):
        raise Invalid("is missing.", f"machine.{min(missing)}")
    workload = _fields(
        document,
        "workload",
        {"hash_version": values.whole, "hashes": values.section, "loader": values.text, "loader_items": values.whole},
    )
    return Profile(
        path,
        Settings(**knobs),
        searched,
        Measured(**_fields(document, "measured", measured)),
        Machine(gpu=machine.pop("gpu", None), **machine),
        workload | {"hashes": workload.get("hashes", {})},
        _fields(document, "requires", dict.fromkeys(("shared_memory_mb", "memory_mb"), values.number)),
    )


def all_profiles(config: Config) -> tuple[list[Profile], dict[Path, ProfileError]]:
    """The config's readable profiles, and what is wrong with the others."""
    profiles, broken = [], {}
    for path in sorted(profile_folder(config).glob("[!.]*.yaml")):
        try:
            profiles.append(read_profile(path))
        except ProfileError as error:
            broken[path] = error
    return profiles, broken


def find_profile(config: Config, machine: Machine) -> Profile | None:
    """The profile whose `machine:` block matches, whatever its file is called."""
    usual = profile_folder(config) / f"{machine.name}.yaml"
    if usual.exists() and (profile := read_profile(usual)).machine == machine:
        return profile
    profiles, broken = all_profiles(config)
    found = next((profile for profile in profiles if profile.machine == machine), None)
    for error in () if found else broken.values():
        warn_once(str(error))
    return found


def chosen_profile(config: Config, machine: Machine) -> Profile | None:
    """The profile that training uses: `$AUTOTUNE_PROFILE`, else the machine's."""
    if named := os.environ.get("AUTOTUNE_PROFILE"):
        return read_profile(Path(named).expanduser().absolute())
    return find_profile(config, machine)
