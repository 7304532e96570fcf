"""A profile's settings as other tools' own arguments."""

import itertools
import json
import re
import shlex
from collections.abc import Mapping
from typing import Any

from autotune.config.choices import choice_values, fill_command
from autotune.config.knobs import KNOBS, THREAD_KNOBS, WORKER_KNOBS
from autotune.config.train_config import Config
from autotune.hosts.launch import choice_placeholders


def export(
    knobs: Mapping[str, Any], style: str, prefix: str = "data", config: Config | None = None
) -> tuple[str, dict[str, Any]]:
    """Return the text to paste, and the settings and choices that the tool has no argument for."""
    if not (config and config.choices):
        return (json.dumps(knobs, indent=2), {}) if style == "json" else _knob_arguments(knobs, style, prefix)
    if style == "json":
        return json.dumps({**knobs, "choices": choice_values(config.choices, config.combination)}, indent=2), {}
    text, left = _knob_arguments(knobs, style, prefix)
    texts = choice_placeholders(config, config.combination)
    variables, arguments = _choice_arguments(config.command or [], texts)
    if style == "env":
        variables = {f"AUTOTUNE_CHOICE_{name.upper()}": value for name, value in texts.items()} | variables
        lines = (f"export {name}={shlex.quote(value or '')}" for name, value in variables.items())
        return "\n".join([text, *lines]), {}
    lost = {name: texts[name] for name, _ in config.combination if name not in arguments}
    return " ".join(filter(None, [text, *map(shlex.join, arguments.values())])), left | lost


def _choice_arguments(command: list[str], values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """Find the choices in a command. Returns its leading variables that hold one, and each other one's words."""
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
        arguments |= {name: [] for name in names} | {names[0]: [command[at - 1], *words] if is_value else words}
    return variables, arguments


def _knob_arguments(knobs: Mapping[str, Any], style: str, prefix: str) -> tuple[str, dict[str, Any]]:
    """Return the knobs in one tool's syntax, and those that the tool has no argument for."""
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
        taken, words = {knob: value for knob, value in taken.items() if style in KNOBS[knob].export_flags}, []
        for knob, value in taken.items():
            flag = KNOBS[knob].export_flags[style]
            if flag != "--pin-mem":
                words += [flag, json.dumps(value)]
            elif value:  # timm's flag takes no value
                words.append(flag)
    left = {knob: value for knob, value in knobs.items() if knob not in (*taken, *idle) and value is not None}
    return shlex.join(words), left
