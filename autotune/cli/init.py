"""Write new configs. One that holds anything of the user's is never overwritten."""

import shlex
from pathlib import Path

import yaml

from autotune.config.errors import ConfigError
from autotune.config.train_config import load_config
from autotune.config.yaml_files import replace_value

_TEMPLATE = """\
# Tune with `autotune search`. A config runs the code that it names.
dataset: data.py:make_dataset   # called to get your Dataset
step: model.py:make_step        # called to get step(batch); or {sleep_ms: 30} to stand in for a GPU
# command: python train.py      # instead of those two: tune your script as it is

loader:                         # the DataLoader arguments that you use today: the baseline
  batch_size: 64
  num_workers: 4
  shuffle: true

search:                         # a list gives candidates, and one value fixes a knob
  budget: 5m                    # a limit; the search ends as soon as it knows
  # batch_size: auto            # only searched if you ask, since it changes the optimisation
  # cache: all                  # also keep the results of your own loading code, where it is not random
"""


def _create(path: Path, content: str) -> None:
    """Write a new file. It is an error if one exists."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)
        try:
            path.write_text(content, encoding="utf-8")
        except OSError:
            path.unlink()  # an empty config would be in the way of the next try
            raise
    except OSError as error:
        raise ConfigError(f"{path}: was not written: {error.strerror}.") from None


def write_template(path: Path) -> None:
    _create(path, _TEMPLATE)


def save_command(path: Path, command: list[str], *, replace: bool) -> str | None:
    """Put `command` in a config. Returns a line on what was done, or None if the config has it already."""
    is_template = path.is_file() and path.read_bytes().splitlines() == _TEMPLATE.encode().splitlines()
    config = load_config(path) if path.exists() and not is_template else None
    if config and config.command == command:
        return None
    if config and not (replace and config.command):
        how = "Add --replace to replace its command. " if config.command else ""
        raise ConfigError(
            f"{path}: holds another workload, and is not overwritten. {how}"
            "To keep both, name a new config: autotune search NEW.yaml -- ..."
        )
    if (config.folder if config else path.absolute().parent) != Path.cwd():
        raise ConfigError(f"{path}: a command runs in its config's folder, so name a file in this one.")
    if any("{batch_size}" in word for word in command) and not (config and config.baseline.get("batch_size")):
        raise ConfigError(
            "{batch_size} needs today's value. Write the config yourself, with it under loader.batch_size."
        )
    if not config:
        if is_template:
            path.unlink()
        _create(path, yaml.safe_dump({"command": shlex.join(command)}, allow_unicode=True, width=10**6))
        return f"Saved the command in {path}."
    with config.blame("command"):
        replace_value(config.path, "command", shlex.join(command), inside="autotune")
    return f"Replaced the command in {path}. It was: {shlex.join(config.command or ())}"
