"""`autotune run`."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from autotune.config import Config
from autotune.errors import ConfigError
from autotune.lookup import look_up, own_ranks
from autotune.orders import Orders
from autotune.profile import profile_folder
from autotune.runners.launch import expanded_command, script_command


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
    filled = {}
    if any("{batch_size}" in word for word in words):
        knobs = config.baseline | look_up(config, strict=False, ranks=own_ranks(config)).tuned
        if "batch_size" not in knobs:
            raise ConfigError(f"{config.shown}: loader.batch_size: is missing, so {{batch_size}} has no value.")
        filled["batch_size"] = knobs["batch_size"]
    command, environment = script_command(words, filled, folder)
    orders = Orders(str(config.path), filled.get("batch_size"), mode=mode, command=shlex.join(words) if mode else "")
    environment |= orders.as_environment()
    os.chdir(folder)
    if sys.platform == "win32":  # where exec does not keep the process
        sys.exit(subprocess.call(command, env=environment))
    os.execve(command[0], command, environment)
