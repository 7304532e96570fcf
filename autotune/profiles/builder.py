"""The profile that a search finds in place, and the one that it leaves."""

import dataclasses
import shutil
import tempfile
from pathlib import Path

from autotune.config.errors import ProfileError
from autotune.config.train_config import Config, display_path
from autotune.measure.records import Workload
from autotune.profiles.machine import Machine
from autotune.profiles.storage import (
    NewerProfile,
    Profile,
    all_profiles,
    free_path,
    profile_folder,
    profile_loaders,
    stale_keys,
    write_profile,
)
from autotune.report.outcome import Outcome
from autotune.search.runner import Progress


def require_writable(config: Config) -> None:
    folder = profile_folder(config)
    existing = next(each for each in (folder, *folder.parents) if each.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise ProfileError(
            f"{display_path(folder)}: cannot be written: {error.strerror}. The search did not start."
        ) from None


def committed_profile(config: Config, machine: Machine, backups: Path, progress: Progress) -> Profile | None:
    profiles, broken = all_profiles(config)
    path = profile_folder(config) / f"{machine.name}.yaml"
    if isinstance(broken.get(path), NewerProfile):
        raise broken[path]
    if path in broken:
        shutil.copy(path, backups)
        progress.say(f"{display_path(path)} is unreadable and will be replaced. A copy is in {display_path(backups)}.")
    matching = [profile for profile in profiles if profile.machine == machine]
    return min(matching, key=lambda profile: profile.path != path, default=None)


def is_fresh(profile: Profile, config: Config, workload: Workload) -> bool:
    if stale_keys(profile, config) or profile.measured.cut_short or profile.measured.live:
        return False
    if not (workload.stage and (recorded := profile_loaders(profile))):
        return True
    now = workload.stage.loaders[0]
    size = None if "batch_size" in profile.searched else now.batch_size
    return not recorded[0].changes(name=now.name, items=now.items, loader_class=now.loader_class, batch_size=size)


def commit(config: Config, outcome: Outcome, machine: Machine, committed: Profile | None, fresh: bool) -> Outcome:
    """Write this node's profile, unless the one that is there stays."""
    if outcome.kept and committed and fresh and _trains_alike(committed, outcome.profile):
        return dataclasses.replace(outcome, profile=committed)
    path = committed.path if committed else free_path(config, machine)
    write_profile(profile := dataclasses.replace(outcome.profile, path=path, machine=machine))
    return dataclasses.replace(outcome, profile=profile, kept=False)


def _trains_alike(one: Profile, other: Profile) -> bool:
    return (one.settings, one.boost, one.choices) == (other.settings, other.boost, other.choices)
