"""Build the command line and the environment of a host, or of a script under `autotune run`."""

import itertools
import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from autotune.config import references, values
from autotune.config.choices import Combination, as_combination, choice_texts, fill_command
from autotune.config.environment import SEARCH_MARK, LaunchInfo
from autotune.config.errors import ConfigError
from autotune.config.train_config import Config

_BOOT = Path(__file__).with_name("boot") / "site"
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_HOST_MAIN = Path(__file__).with_name("boot") / "host_main.py"


def script_command(
    words: Sequence[str], placeholders: Mapping[str, object], folder: Path
) -> tuple[list[str], dict[str, str]]:
    """Fill the placeholders of the user's command. Returns it with an environment that loads autotune into it."""
    command = list(words)
    environment = dict(os.environ)
    # `python` and `torchrun` then mean the environment that has autotune, activated or not.
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment.get("PATH", "")])
    while len(command) > 1 and re.match(r"[A-Za-z_]\w*=", command[0]):
        name, _, value = command.pop(0).partition("=")
        environment.pop(name, None)
        if filled := fill_command([value], placeholders):  # a null leaves it unset
            environment[name] = filled[0]
    _refuse_shell_text(command, placeholders)
    command = fill_command(command, placeholders) or [""]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_BOOT), environment.get("PYTHONPATH")]))
    program = str(folder / command[0]) if os.path.dirname(command[0]) else command[0]
    if not (found := shutil.which(program, path=environment["PATH"])):
        hint = f" Did you mean 'python {command[0]}'?" if command[0].endswith(".py") else ""
        raise ConfigError(f"command: there is no program '{command[0]}'.{hint}")
    return [found, *command[1:]], environment


def _refuse_shell_text(words: Sequence[str], placeholders: Mapping[str, object]) -> None:
    """Raise ConfigError if a value that needs shell quoting would be put into the text after `sh -c`."""
    shells = (at for at, word in enumerate(words) if os.path.basename(word) in _SHELLS)
    texts = [text for at in shells for flag, text in itertools.pairwise(words[at:]) if re.fullmatch(r"-\w*c", flag)]
    for name, value in placeholders.items():
        is_plain = name == "scratch" or not value or shlex.quote(str(value)) == str(value)
        if not is_plain and any(f"{{{name}}}" in text for text in texts):
            raise ConfigError(
                f"command: a shell would read {value!r} as its own text. Put VALUE={{{name}}} before the command, "
                'and "$VALUE" in its place.'
            )


def choice_placeholders(config: Config, combination: Combination) -> dict[str, Any]:
    """Return the expanded text of each choice's value, for a command's placeholders."""
    with config.blame("search.choices"):
        texts = choice_texts(config.choices, combination).items()
        return {name: text and values.for_system(references.expand(text, config.folder)) for name, text in texts}


def expanded_command(config: Config) -> list[str]:
    """Return the config's command with its variables expanded, and its placeholders still in it."""
    with config.blame("command"):
        return [values.for_system(references.expand(word, config.folder)) for word in config.command or ()]


def host_command(config: Config, launch: LaunchInfo, ranks: int, scratch: Path) -> tuple[list[str], dict[str, str]]:
    """Return the command and the environment of a search's host: the user's script, or the built-in loop."""
    if config.command:
        filled: dict[str, object] = {
            "scratch": scratch,
            "batch_size": launch.batch_size or config.baseline.get("batch_size"),
        }
        filled |= choice_placeholders(config, as_combination(launch.choices or {}))
        try:
            command, environment = script_command(expanded_command(config), filled, config.folder)
        except ConfigError as error:
            raise ConfigError(f"{config.display_path}: {str(error).removeprefix(config.display_path + ': ')}") from None
        environment["PYTHONPATH"] += os.pathsep + os.path.join(launch.folder, SEARCH_MARK)
    else:
        # By path, so that a user's `queue.py` beside the config cannot shadow what the host imports.
        command, environment = [sys.executable, str(_HOST_MAIN)], dict(os.environ)
        if ranks > 1:
            command += ["torchrun", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
            command += [f"--log-dir={launch.folder}"]
    return command, environment | launch.as_environment() | {"PYTHONUNBUFFERED": "1", "WANDB_MODE": "disabled"}
