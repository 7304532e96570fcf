"""The profile that a live run writes as soon as it has a gain, and takes back if those settings fail."""

import dataclasses
from pathlib import Path
from typing import Any

from autotune.config.errors import ProfileError
from autotune.config.files import display_path, write_atomically
from autotune.config.settings import cache_scope, changed_knobs
from autotune.config.train_config import Config
from autotune.live_run.live_loader import LiveLoader
from autotune.live_run.tuner import LiveTuner
from autotune.profiles import machine
from autotune.profiles.builder import build_profile, profile_path, rounded
from autotune.profiles.identity import LoaderInfo, recognise
from autotune.profiles.machine import Machine
from autotune.profiles.resolver import is_profile_for, running_choices
from autotune.profiles.storage import Measured, Profile, profile_loaders, read_profile, write_profile
from autotune.safety.memory import MemoryBudget

_ALWAYS_WRITTEN = ("num_workers", "prefetch_factor", "persistent_workers", "worker_threads")


class ProfileWriter:
    """Keeps this machine's profile in line with what the run has confirmed. `message` says what became of it."""

    def __init__(self, config: Config, here: Machine) -> None:
        self._config, self._here = config, here
        self.message = ""
        self._path: Path | None = None  # once it has been written
        self._earlier: Profile | None = None  # what was there before
        self._earlier_text = b""

    def update(self, loaders: list[LiveLoader]) -> None:
        """Write the profile if any loader has a gain, or else restore the file. The training loader comes first."""
        try:
            if any(each.has_gain for each in loaders):
                self._write(loaders)
            elif self._path:
                self._withdraw(self._path)
            if refused := {each.info.name for each in loaders if each.has_started_from_profile and each.is_refused}:
                self._remove_claims(refused)
        except (ProfileError, OSError) as error:
            self.message = f"No profile was written: {error}"

    def _withdraw(self, path: Path) -> None:
        """Take back the profile that this run wrote: put back the earlier one, or delete it."""
        if self._earlier:
            write_atomically(path, self._earlier_text)
        else:
            path.unlink(missing_ok=True)
        self._path, self.message = None, f"The settings in {display_path(path)} failed later, and were taken out again."

    def _remove_claims(self, names: set[str]) -> None:
        """Make this machine's profile no longer say that these loaders' data has passed the checks."""
        if not (path := profile_path(self._config, self._here)).exists():
            return
        entries = (profile := read_profile(path)).workload.get("loaders", [])
        if claims := [each for each in entries if each["name"] in names and each.get("checked") is not False]:
            entries = [each | {"checked": False} if each in claims else each for each in entries]
            write_profile(dataclasses.replace(profile, workload=profile.workload | {"loaders": entries}))
            self.message = f"The settings in {display_path(path)} failed a check, and it now says so."

    def _write(self, loaders: list[LiveLoader]) -> None:
        """Write the profile, and keep the earlier one's text so that it can be put back."""
        path = profile_path(self._config, self._here)
        if not self._path and path.exists():
            earlier = read_profile(path)
            if earlier.searched and not loaders[0].has_own_iterator:
                raise ProfileError(f"{display_path(path)} has settings for the workers, which this run could not try.")
            if not any(_may_replace(earlier, each.info) for each in loaders if each.trains):
                raise ProfileError(
                    f"{display_path(path)} is for another workload. Delete it, or give this script a config of its own."
                )
            self._earlier, self._earlier_text = earlier, path.read_bytes()
        write_profile(self._build(loaders))
        self._path, self.message = path, f"Wrote {display_path(path)}. Commit it."

    def _build(self, loaders: list[LiveLoader]) -> Profile:
        """Make a profile of each loader's best settings. The earlier profile's other loaders and choices stay."""
        first, earlier = loaders[0], self._earlier
        plain, tuned = dataclasses.replace(first.plain, boosts=()), first.tuner.best
        searched = list(_knobs(first)) if not first.feed.is_own(tuned) or plain != first.baseline else []
        if earlier and "batch_size" in earlier.searched:
            searched.append("batch_size")
        entries = [
            _entry(first, tuned=True),
            *(
                _entry(each, settings=_knobs(each))
                for each in loaders[1:]
                if each.has_gain and each.plain != each.baseline
            ),
        ]
        if earlier:
            entries += [each for each in profile_loaders(earlier)[1:] if each.name not in {one.name for one in entries}]
        latest, of_cache = first.tuner.latest, first.cache.figures(machine.world_size()) if cache_scope(tuned) else {}
        return build_profile(
            self._config.with_choices(running_choices(self._config, earlier)),
            self._here,
            plain,
            tuned,
            searched=searched,
            measured=dataclasses.replace(_measured(first.tuner), **of_cache),
            loaders=entries,
            requires=MemoryBudget(latest.evidence if latest else first.facts().evidence).requirements(plain, tuned),
        )


def _may_replace(profile: Profile, loader: LoaderInfo) -> bool:
    """Whether the profile is of this workload, and not of another script or batch size with the same dataset."""
    recorded = recognise(profile_loaders(profile), loader)
    has_other_size = "batch_size" in profile.searched and profile.settings.batch_size != loader.batch_size
    return is_profile_for(profile, loader) and not (
        has_other_size or (recorded and recorded.changes(items=loader.items))
    )


def _knobs(loader: LiveLoader) -> dict[str, Any]:
    """Return the knobs to store for a loader: those of its workers, and any other that has changed."""
    plain = dataclasses.replace(loader.plain, boosts=())
    return {knob: getattr(plain, knob) for knob in _ALWAYS_WRITTEN} | changed_knobs(loader.baseline, plain)


def _entry(loader: LiveLoader, **fields: Any) -> LoaderInfo:
    """Return a loader's entry in the profile. It counts as checked only if a check passed and nothing failed since."""
    checked = loader.feed.evidence.is_gathered and not loader.feed.stop_reason
    return loader.info.with_own(
        loader.baseline, intra_op_threads=loader.baseline.intra_op_threads, checked=checked, **fields
    )


def _measured(tuner: LiveTuner) -> Measured:
    """Return the training loader's figures. If only another loader has gained, they claim no gain."""
    gain = tuner.gain if tuner.gain.value > 1 else None
    if not (latest := tuner.latest):
        return Measured("faster", step="real", live=True)
    rate, plain = machine.world_size() * latest.measurement.samples_per_sec, tuner.latest_plain
    return Measured(
        "faster",
        samples_per_sec=rounded(rate),
        baseline_samples_per_sec=rounded(rate / gain.value) if gain else None,
        speedup_interval=(round(gain.low, 2), round(gain.high, 2)) if gain else None,
        data_wait=round(latest.measurement.data_wait, 2),
        gpu_busy=rounded(latest.measurement.gpu_busy or None, 2),
        bottleneck=latest.analysis().bottleneck,
        step="real",
        plain_samples_per_sec=rounded(rate * latest.period / plain.period) if plain else None,
        live=True,
    )
