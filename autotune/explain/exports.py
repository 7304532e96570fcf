"""A profile's settings as other tools' own arguments."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

from autotune.knobs import KNOBS, THREAD_KNOBS, WORKER_KNOBS


def export(knobs: Mapping[str, Any], style: str, prefix: str = "data") -> tuple[str, dict[str, Any]]:
    """The text to paste, and the settings that the tool cannot take."""
    if style == "json":
        return json.dumps(knobs, indent=2), {}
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
