"""`autotune run`."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from autotune.config.choices import Combination, describe_choices
from autotune.config.environment import WATCH, LaunchInfo
from autotune.config.errors import ConfigError
from autotune.config.files import display_path
from autotune.config.train_config import Config
from autotune.hosts.launch import choice_placeholders, expanded_command, script_command
from autotune.profiles import machine
from autotune.profiles.resolver import ranks_of_only_profile, resolve, running_choices
from autotune.profiles.storage import chosen_profile, profile_folder


def run(config: Config, words: list[str], mode: str, budget: float | None = None) -> None:
    """Replace this process with the command, so that its signals and its exit status are the caller's."""
    if not (mode or config.path.exists() or profile_folder(config).exists()):
        raise ConfigError(
            f"{config.display_path}: no such config. "
            "To tune while training, which needs none: autotune run --live -- CMD"
        )
    folder = Path.cwd() if words else config.folder
    words = words or expanded_command(config)
    if not words:
        raise ConfigError("Give the command to run: autotune run CONFIG -- python train.py ARGS")
    if any("{scratch}" in word for word in words):
        raise ConfigError(
            "{scratch} is only for a search. Give the real command: autotune run CONFIG -- python train.py ARGS"
        )
    combination, size = _combination(config, words, mode), None
    filled = choice_placeholders(config, combination)
    if any("{batch_size}" in word for word in words):
        knobs = config.baseline | resolve(config, ranks=ranks_of_only_profile(config)).knobs
        if "batch_size" not in knobs:
            raise ConfigError(f"{config.display_path}: loader.batch_size: is missing, so {{batch_size}} has no value.")
        filled["batch_size"] = size = knobs["batch_size"]
    command, environment = script_command(words, filled, folder)
    typed = shlex.join(words) if mode else ""
    started = dict(combination) if config.command else None  # a `dataset` config's are applied where it is built
    launch = LaunchInfo(
        str(config.path),
        size,
        mode=mode,
        command=typed,
        exact=config.exact,
        cache=config.cache,
        budget=budget,
        choices=started,
    )
    environment |= launch.as_environment()
    os.chdir(folder)
    if sys.platform == "win32":  # where exec does not keep the process
        sys.exit(subprocess.call(command, env=environment))
    os.execve(command[0], command, environment)


def _combination(config: Config, words: list[str], mode: str) -> Combination:
    """Return the profile's choices, as far as this command has placeholders for them. A watched run takes none."""
    if mode == WATCH or not config.choices:
        return ()
    profile = chosen_profile(config, machine.known_as(ranks_of_only_profile(config)))
    picks = running_choices(config, profile)
    # A choice that the config's command has no place for reaches the script through tuned_settings().
    lost = [pick for pick in picks if config.has_placeholder(pick[0]) and f"{{{pick[0]}}}" not in " ".join(words)]
    taken = tuple(pick for pick in picks if pick not in lost)
    for pick in lost:
        print(
            f"autotune: warning: the command has no {{{pick[0]}}}, so {describe_choices(config.choices, (pick,))} "
            "is not applied. Put it in, or give no command and the config's runs.",
            file=sys.stderr,
        )
    if profile and taken and config.command:
        print(
            f"autotune: {describe_choices(config.choices, taken)} (from {display_path(profile.path)})", file=sys.stderr
        )
    return taken
