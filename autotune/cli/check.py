"""`autotune check`."""

import dataclasses
import json
import time
from collections.abc import Sequence

from autotune.config.errors import workload_error
from autotune.config.settings import with_knobs
from autotune.config.train_config import Config, display_path
from autotune.profiles.resolver import is_for_this_machine, picks_for
from autotune.profiles.storage import all_profiles, allowed_boost, profile_loaders, tuned_baseline
from autotune.report import team

_CLEARLY_SLOWER = 0.75
_TRIES = 3


def check(config: Config, machines: Sequence[str], measure: bool, as_json: bool) -> int:
    verdicts = team.check_profiles(config, machines)
    if measure and not verdicts.problems:
        _measure(config, verdicts)
    if as_json:
        print(json.dumps({"ok": not verdicts.problems} | dataclasses.asdict(verdicts), indent=2))
    else:
        for label, lines in (
            ("ok", verdicts.passed),
            ("warning", verdicts.warnings),
            ("failed", verdicts.problems),
        ):
            for line in lines:
                print(f"{label}: {line}")
    return int(bool(verdicts.problems))


def _measure(config: Config, verdicts: team.Verdicts) -> None:
    from autotune.measure.records import Failure, Request
    from autotune.report import wording
    from autotune.search.hosting import SearchOptions, hosted, set_up
    from autotune.search.runner import Progress

    own = [p for p in all_profiles(config)[0] if is_for_this_machine(p) and p.measured.samples_per_sec]
    if not own:
        verdicts.problems.append(f"This machine has no measured profile to time. Run: autotune search {config.shown}")
    for profile in own[:1] if config.command else own:
        ranks = 1 if config.command else profile.machine.ranks_per_node
        with hosted(config, SearchOptions(ranks=ranks), Progress()) as (runner, _):
            deadline = time.monotonic() + config.budget
            machine = set_up(runner, config.budget, deadline).machine
            profile = next((each for each in own if each.machine == machine), profile)
            if isinstance(workload := runner.choose(picks_for(config, profile), deadline), Failure):
                raise workload_error(f"The choices of {display_path(profile.path)} failed", workload)
            boost = allowed_boost(profile, config)
            settings = with_knobs(tuned_baseline(profile, config, workload.baseline), **boost)
            if workload.stream:
                runner.run(Request("inspect", settings), deadline)  # learns the epoch's length, as the search did
            rates = [each.samples_per_sec for each in profile_loaders(profile)[:1]]
            plain = None if boost else profile.measured.plain_samples_per_sec
            then, best = next(filter(None, [plain, *rates, profile.measured.samples_per_sec])), 0.0
            # Noise only slows a run down, so one good run is enough.
            for _attempt in range(_TRIES):
                record = runner.run(Request("trial", settings, "check", seconds=1.5), deadline)
                if record.failure:
                    raise workload_error(f"The settings of {display_path(profile.path)} failed", record.failure)
                best = max(best, record.measurement.samples_per_sec if record.measurement else 0)
                if best >= _CLEARLY_SLOWER * then:
                    break
        line = f"{display_path(profile.path)} runs at {wording.rate(best)} samples/s, and ran at {wording.rate(then)}."
        line = " ".join(filter(None, [line, wording.stand_in(profile.measured)]))
        if best < _CLEARLY_SLOWER * then:
            verdicts.problems.append(f"{line} It has slowed; to learn why, run: autotune search {config.shown}")
        else:
            verdicts.passed.append(line)
