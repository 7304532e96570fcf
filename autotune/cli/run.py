"""`autotune run`."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from autotune import machine
from autotune.choices import Combination, describe
from autotune.config import Config, shown
from autotune.errors import ConfigError
from autotune.lookup import look_up, own_ranks, picks_for
from autotune.orders import WATCH, Orders
from autotune.profile import chosen_profile, profile_folder
from autotune.runners.launch import choice_texts, expanded_command, script_command


def run(config: Config, words: list[str], mode: str) -> None:
    """Become the command, so that its signals and its exit status are the caller's."""
    if not (mode or config.path.exists() or profile_folder(config).exists()):
        raise ConfigError(
            f"{config.shown}: no such config. To tune while training, which needs none: autotune run --live -- CMD"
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
    filled = choice_texts(config, combination)
    if any("{batch_size}" in word for word in words):
        knobs = config.baseline | look_up(config, strict=False, ranks=own_ranks(config)).tuned
        if "batch_size" not in knobs:
            raise ConfigError(f"{config.shown}: loader.batch_size: is missing, so {{batch_size}} has no value.")
        filled["batch_size"] = size = knobs["batch_size"]
    command, environment = script_command(words, filled, folder)
    typed = shlex.join(words) if mode else ""
    started = dict(combination) if config.command else None  # a `dataset` config's are applied where it is built
    orders = Orders(str(config.path), size, mode=mode, command=typed, choices=started)
    environment |= orders.as_environment()
    os.chdir(folder)
    if sys.platform == "win32":  # where exec does not keep the process
        sys.exit(subprocess.call(command, env=environment))
    os.execve(command[0], command, environment)


def _combination(config: Config, words: list[str], mode: str) -> Combination:
    """The profile's picks, as far as this command takes them. A watched run changes nothing."""
    if mode == WATCH or not config.choices:
        return ()
    profile = chosen_profile(config, machine.known_as(own_ranks(config)))
    picks = picks_for(config, profile)
    # A choice that the config's command has no place for reaches the script through tuned_settings().
    lost = [pick for pick in picks if config.has_placeholder(pick[0]) and f"{{{pick[0]}}}" not in " ".join(words)]
    taken = tuple(pick for pick in picks if pick not in lost)
    for pick in lost:
        print(
            f"autotune: warning: the command has no {{{pick[0]}}}, so {describe(config.choices, (pick,))} is not "
            "applied. Put it in, or give no command and the config's runs.",
            file=sys.stderr,
        )
    if profile and taken and config.command:
        print(f"autotune: {describe(config.choices, taken)} (from {shown(profile.path)})", file=sys.stderr)
    return taken
