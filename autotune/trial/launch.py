"""The command line and environment of a host."""

import os
import re
import shutil
import socket
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from autotune import references, values
from autotune.config import Config
from autotune.errors import ConfigError
from autotune.lookup import TRIAL, TRIAL_BATCH_SIZE

_BOOT = Path(__file__).parent.parent / "script" / "boot"
_HOST_MAIN = Path(__file__).with_name("boot") / "host_main.py"


def script_command(
    words: Sequence[str], placeholders: Mapping[str, object], folder: Path
) -> tuple[list[str], dict[str, str]]:
    """The user's command with its placeholders filled, and an environment that loads autotune into it."""
    command = list(words)
    for name, value in placeholders.items():
        command = [word.replace(f"{{{name}}}", str(value)) for word in command]
    environment = dict(os.environ)
    # `python` and `torchrun` then mean the environment that has autotune, activated or not.
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment.get("PATH", "")])
    while len(command) > 1 and re.match(r"[A-Za-z_]\w*=", command[0]):
        name, _, value = command.pop(0).partition("=")
        environment[name] = value
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_BOOT), environment.get("PYTHONPATH")]))
    program = str(folder / command[0]) if os.path.dirname(command[0]) else command[0]
    if not (found := shutil.which(program, path=environment["PATH"])):
        hint = f" Did you mean 'python {command[0]}'?" if command[0].endswith(".py") else ""
        raise ConfigError(f"command: there is no program '{command[0]}'.{hint}")
    return [found, *command[1:]], environment


def expanded_command(config: Config) -> list[str]:
    with config.blame("command"):
        return [values.for_system(references.expand(word, config.folder)) for word in config.command or ()]


def host_command(config: Config, batch_size: int | None, scratch: Path) -> tuple[list[str], dict[str, str]]:
    if config.command:
        filled = {"scratch": scratch, "batch_size": batch_size or config.baseline.get("batch_size")}
        try:
            command, environment = script_command(expanded_command(config), filled, config.folder)
        except ConfigError as error:
            raise ConfigError(f"{config.shown}: {str(error).removeprefix(config.shown + ': ')}") from None
        if batch_size:
            environment[TRIAL_BATCH_SIZE] = str(batch_size)
    else:
        # By path, so that a user's `queue.py` beside the config cannot shadow what the host imports.
        command, environment = [sys.executable, str(_HOST_MAIN)], dict(os.environ)
    environment |= {TRIAL: "1", "AUTOTUNE_CONFIG": str(config.path), "PYTHONUNBUFFERED": "1"}
    return command, environment | {"WANDB_MODE": "disabled"}


def rank_environments(ranks: int) -> list[dict[str, str]]:
    """What torchrun would give each of `ranks` processes on one node."""
    if ranks == 1:
        return [{}]
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    shared["_AUTOTUNE_JOIN"] = "1"
    shared["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", "1")
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
