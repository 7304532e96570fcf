"""Write new configs. An existing one is never overwritten."""

import shlex
from pathlib import Path

import yaml

from autotune.config import load_config
from autotune.errors import ConfigError

_TEMPLATE = """\
# Tune with `autotune search`. A config runs the code that it names.
dataset: data.py:make_dataset   # called to get your Dataset
step: model.py:make_step        # called to get step(batch); or {sleep_ms: 30} to stand in for a GPU
# command: python train.py --out {scratch}   # instead of those two: tune your script as it is

loader:                         # the DataLoader arguments that you use today: the baseline
  batch_size: 64
  num_workers: 4
  shuffle: true

search:                         # a list gives candidates, and one value fixes a knob
  budget: 5m                    # no trial starts later; the search ends as soon as it knows
  # batch_size: auto            # only searched if you ask, since it changes the optimisation
"""


def _create(path: Path, content: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(content)
    except OSError as error:
        raise ConfigError(f"{path}: was not written: {error.strerror}.") from None


def write_template(path: Path) -> None:
    _create(path, _TEMPLATE)


def save_command(path: Path, command: list[str]) -> bool:
    """Write a config for `command`. False if the same one is already there."""
    if path.exists():
        if load_config(path).command != command:
            raise ConfigError(
                f"{path}: holds another workload, and is not overwritten. Edit its 'command:', or delete the file and "
                "run this again. To keep both, name a new one: autotune search NEW.yaml -- ..."
            )
        return False
    if path.absolute().parent != Path.cwd():
        raise ConfigError(f"{path}: a command runs in its config's folder, so name a file in this one.")
    if any("{batch_size}" in word for word in command):
        raise ConfigError(
            "{batch_size} needs today's value. Write the config yourself, with it under loader.batch_size."
        )
    _create(path, yaml.safe_dump({"command": shlex.join(command)}, allow_unicode=True, width=10**6))
    return True
