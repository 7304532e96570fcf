"""A profile's settings as other tools' own arguments."""

import itertools
import json
import re
import shlex
from collections.abc import Mapping
from typing import Any

from autotune.config import references
from autotune.config.choices import Combination, choice_texts, choice_values, fill_command
from autotune.config.knobs import KNOBS, THREAD_KNOBS, WORKER_KNOBS
from autotune.config.train_config import Config


def export(
    knobs: Mapping[str, Any], style: str, prefix: str = "data", config: Config | None = None, picks: Combination = ()
) -> tuple[str, dict[str, Any]]:
    """The text to paste, and the settings and choices that the tool cannot take."""
    offered = config.choices if config else {}
    if style == "json":
        return json.dumps({**knobs, **({"choices": choice_values(offered, picks)} if offered else {})}, indent=2), {}
    text, left = _of_knobs(knobs, style, prefix)
    values = choice_texts(offered, picks)
    if config:
        with config.blame("search.choices"):
            values = {name: references.expand(value, config.folder) for name, value in values.items()}
    variables, arguments = _in_command(config.command or [] if config else [], values)
    if style == "env":
        variables = {f"AUTOTUNE_CHOICE_{name.upper()}": value for name, value in values.items()} | variables
        lines = (f"export {name}={shlex.quote(value or '')}" for name, value in variables.items())
        return "\n".join([text, *lines]), {}
    lost = {name: values[name] for name, _ in picks if name not in arguments}
    return " ".join(filter(None, [text, *map(shlex.join, arguments.values())])), left | lost


def _in_command(command: list[str], values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """The command's variables that hold a choice, and for each other choice its argument with the option before it."""
    leading = list(itertools.takewhile(re.compile(r"[A-Za-z_]\w*=").match, command))
    variables, arguments = {}, dict[str, list[str]]()
    for at, word in enumerate(command):
        if not (names := [name for name in values if f"{{{name}}}" in word]):
            continue
        words = fill_command([word], values)
        if at < len(leading):
            variables[word.partition("=")[0]] = words[0].partition("=")[2]
            continue
        is_value = command[at - 1].startswith("-") and "=" not in command[at - 1] + word
        is_value &= not any(str(each).startswith("-") for each in words) and bool(words)
        arguments |= {name: [] for name in names} | {names[0]: [command[at - 1]] * is_value + words}
    return variables, arguments


def _of_knobs(knobs: Mapping[str, Any], style: str, prefix: str) -> tuple[str, dict[str, Any]]:
    idle = WORKER_KNOBS if knobs.get("num_workers") == 0 else ()
    if style == "hydra":
        # Null and false are given too: the config's own values would be invalid without workers.
        taken = {knob: value for knob, value in knobs.items() if knob not in THREAD_KNOBS}
        start = f"++{prefix}." if prefix else "++"
        words = [f"{start}{knob}={json.dumps(value)}" for knob, value in taken.items()]
    else:
        taken = {knob: value for knob, value in knobs.items() if value is not None and knob not in idle}
        if style == "env":
            lines = [f"export AUTOTUNE_{knob.upper()}={json.dumps(value)}" for knob, value in taken.items()]
            lines += [f"export {name}={value}" for knob, value in taken.items() for name in KNOBS[knob].variables]
            return "\n".join(lines), {}
        taken, words = {knob: value for knob, value in taken.items() if style in KNOBS[knob].options}, []
        for knob, value in taken.items():
            flag = KNOBS[knob].options[style]
            words += [flag] * value if flag == "--pin-mem" else [flag, json.dumps(value)]
    left = {knob: value for knob, value in knobs.items() if knob not in (*taken, *idle) and value is not None}
    return shlex.join(words), left
