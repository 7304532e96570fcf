"""Build the profile that a search or a live run writes, and find the one that it would replace."""

import itertools
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from autotune.config.choices import choice_values
from autotune.config.errors import ProfileError
from autotune.config.files import display_path
from autotune.config.settings import Settings, changed_knobs
from autotune.config.train_config import HASH_VERSION, Config
from autotune.profiles.identity import LoaderInfo, command_terms, without_none
from autotune.profiles.machine import Machine
from autotune.profiles.storage import Measured, Profile, all_profiles, profile_folder


def build_profile(
    config: Config,
    machine: Machine,
    plain: Settings,
    tuned: Settings,
    *,
    searched: Iterable[str],
    measured: Measured,
    loaders: Sequence[LoaderInfo],
    requires: dict[str, float],
    findings: Iterable[str] = (),
) -> Profile:
    """Assemble a profile. `tuned` is `plain` with any boosts, and `loaders` has the training loader first."""
    workload: dict[str, Any] = {"hash_version": HASH_VERSION, "hashes": config.hashes}
    if loaders:
        first = loaders[0]
        workload["loader"] = first.name
        if first.items:
            workload["loader_items"] = first.items
        if config.command:
            sizes = {*(first.shape or ()), *filter(None, (each.batch_size for each in loaders))}
            workload["command_terms"] = command_terms(config.command, sizes)
        workload["loaders"] = [without_none(each) for each in loaders]
    return Profile(
        profile_path(config, machine),
        plain,
        tuple(searched),
        measured,
        machine,
        workload,
        requires,
        boost=changed_knobs(plain, tuned) if tuned.boosts else {},
        choices=choice_values(config.choices, config.combination),
        findings=tuple(findings),
    )


def profile_path(config: Config, machine: Machine) -> Path:
    """Return the file of this machine's profile, or a free name for one. Two machines' names can be equal."""
    profiles = all_profiles(config)[0]
    path = profile_folder(config) / f"{machine.name}.yaml"
    if own := [each.path for each in profiles if each.machine == machine]:
        return path if path in own else own[0]
    taken, numbers = {each.path for each in profiles}, itertools.count(2)
    while path in taken:
        path = path.with_stem(f"{machine.name}-{next(numbers)}")
    return path


def require_writable(config: Config) -> None:
    """Raise ProfileError if no profile could be written, before a search spends any time."""
    folder = profile_folder(config)
    existing = next(each for each in (folder, *folder.parents) if each.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        message = f"{display_path(folder)}: cannot be written: {error.strerror}. The search did not start."
        raise ProfileError(message) from None


def rounded(value: float | None, digits: int = 3) -> float | None:
    """Round to significant digits, so that a profile's diffs show no noise."""
    return None if value is None else float(f"{value:.{digits}g}")
