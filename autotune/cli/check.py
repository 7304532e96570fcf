"""`autotune check`: fail if a config's profiles are missing, invalid or stale."""

from __future__ import annotations

import dataclasses
import fnmatch
import json
import time
from collections.abc import Sequence
from typing import Any

from autotune.config.errors import workload_error
from autotune.config.files import display_path
from autotune.config.settings import Settings, describe_knobs, knob_values, with_knobs
from autotune.config.train_config import Config
from autotune.measure.records import Failure, Request
from autotune.profiles.resolver import is_for_this_machine, running_choices
from autotune.profiles.storage import (
    Profile,
    all_profiles,
    allowed_boost,
    profile_folder,
    profile_loaders,
    stale_keys,
    tuned_knobs,
)

_CLEARLY_SLOWER = 0.75
_TRIES = 3


def check(config: Config, machines: Sequence[str], measure: bool, as_json: bool) -> int:
    """Print the result of the checks, and return the exit status."""
    result = check_profiles(config, machines)
    if measure and not result.problems:
        _measure(config, result)
    if as_json:
        print(json.dumps({"ok": not result.problems} | dataclasses.asdict(result), indent=2))
    else:
        for label, lines in (
            ("ok", result.passed),
            ("warning", result.warnings),
            ("failed", result.problems),
        ):
            for line in lines:
                print(f"{label}: {line}")
    return int(bool(result.problems))


def _measure(config: Config, result: CheckResult) -> None:
    """Time this machine's profiles, and note whether each still reaches its rate."""
    from autotune.report import wording
    from autotune.search.run import SearchOptions, hosted, wait_for_workload
    from autotune.search.session import Progress

    own = [each for each in all_profiles(config)[0] if is_for_this_machine(each) and each.measured.samples_per_sec]
    remedy = f"autotune search {config.display_path}"
    if not own:
        result.problems.append(f"This machine has no measured profile to time. Run: {remedy}")
    for profile in own[:1] if config.command else own:
        ranks = 1 if config.command else profile.machine.ranks_per_node
        with hosted(config, SearchOptions(ranks=ranks), Progress()) as (runner, _):
            deadline = time.monotonic() + config.budget
            here = wait_for_workload(runner, config.budget, deadline).machine
            profile = next((each for each in own if each.machine == here), profile)
            now, then = _rates(config, profile, runner, deadline)
        line = f"{display_path(profile.path)} runs at {wording.rate(now)} samples/s, and ran at {wording.rate(then)}."
        line = " ".join(filter(None, [line, wording.stand_in(profile.measured)]))
        if now < _CLEARLY_SLOWER * then:
            result.problems.append(f"{line} It has slowed; to learn why, run: {remedy}")
        else:
            result.passed.append(line)


def _rates(config: Config, profile: Profile, runner: Any, deadline: float) -> tuple[float, float]:
    """Return the samples/s of the profile's settings now, and those that it recorded."""
    if isinstance(workload := runner.choose(running_choices(config, profile), deadline), Failure):
        raise workload_error(f"The choices of {display_path(profile.path)} failed", workload)
    boost = allowed_boost(profile, config)
    settings = with_knobs(workload.baseline, **tuned_knobs(profile, config) | boost)
    if workload.stream:
        runner.run(Request("inspect", settings), deadline)  # learns the epoch's length, as the search did
    rates = [each.samples_per_sec for each in profile_loaders(profile)[:1]]
    plain = None if boost else profile.measured.plain_samples_per_sec
    then, best = next(filter(None, [plain, *rates, profile.measured.samples_per_sec])), 0.0
    for _ in range(_TRIES):
        record = runner.run(Request("trial", settings, "check", seconds=1.5), deadline)
        if record.failure:
            raise workload_error(f"The settings of {display_path(profile.path)} failed", record.failure)
        best = max(best, record.measurement.samples_per_sec)
        if best >= _CLEARLY_SLOWER * then:  # noise only slows a run down, so one good run is enough
            break
    return best, then


@dataclasses.dataclass
class CheckResult:
    """The lines that `autotune check` prints, by their severity."""

    problems: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    passed: list[str] = dataclasses.field(default_factory=list)


def check_profiles(config: Config, machines: Sequence[str] = ()) -> CheckResult:
    """Check the profiles without the data or a GPU. `machines` limits which of them must be fresh."""
    profiles, broken = all_profiles(config)
    result = CheckResult(problems=[str(error) for error in broken.values()])
    remedy = f"Run: autotune search {config.display_path}"
    if not profiles and not broken:
        result.problems.append(f"There is no profile in {display_path(profile_folder(config))}. {remedy}")

    def named(profile: Profile, pattern: str) -> bool:
        return fnmatch.fnmatch(profile.path.stem, f"*{pattern.lower().removesuffix('.yaml')}*")

    for pattern in machines:
        if profiles and not any(named(profile, pattern) for profile in profiles):
            known = ", ".join(profile.path.stem for profile in profiles)
            result.problems.append(f"There is no profile for the machine '{pattern}'. There are: {known}.")
    for profile in profiles:
        if keys := stale_keys(profile, config):
            required = not machines or any(named(profile, pattern) for pattern in machines)
            message = f"{display_path(profile.path)} is stale: {', '.join(keys)} changed. {remedy}"
            (result.problems if required else result.warnings).append(message)
        else:
            result.passed.append(f"{display_path(profile.path)} is fresh.")
        if not keys and profile.workload["hashes"] != config.hashes:
            result.warnings.append(
                f"{display_path(profile.path)} is from another command. "
                "'autotune run' will tell if that changed the loader."
            )
        if profile.measured.cut_short:
            result.warnings.append(f"{display_path(profile.path)} is from a search that ran out of budget. {remedy}")
        if not_offered := _knobs_not_offered(profile, config):
            result.warnings.append(
                f"{display_path(profile.path)} sets {not_offered}, which 'search:' does not offer. {remedy}"
            )
    if len({profile.settings.batch_size for profile in profiles}) > 1:
        sizes = ", ".join(f"{profile.path.stem}: {profile.settings.batch_size}" for profile in profiles)
        result.warnings.append(f"The machines disagree on the batch size, and so train differently ({sizes}).")
    for name in (name for name, choice in config.choices.items() if choice.changes_data):
        if len({profile.choices.get(name, config.choices[name].values[0]) for profile in profiles}) > 1:
            result.warnings.append(f"The machines disagree on the choice '{name}', and so train on different data.")
    return result


def _knobs_not_offered(profile: Profile, config: Config) -> str:
    """Describe the profile's values that `search:` no longer lists. Such a list only guides the next search."""
    baseline = knob_values(with_knobs(Settings(), **config.baseline))
    offered = {"batch_size": (baseline["batch_size"],)} | config.candidates
    tuned = tuned_knobs(profile, config)
    return describe_knobs({k: v for k, v in tuned.items() if v not in (None, baseline[k], *(offered.get(k) or (v,)))})
