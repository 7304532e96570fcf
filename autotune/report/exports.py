"""A profile's settings as other tools' own arguments."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

from autotune.settings import THREAD_KNOBS, WORKER_KNOBS

_FLAGS = {
    "hf": {
        "num_workers": "--dataloader_num_workers",
        "batch_size": "--per_device_train_batch_size",
        "prefetch_factor": "--dataloader_prefetch_factor",
        "pin_memory": "--dataloader_pin_memory",
        "persistent_workers": "--dataloader_persistent_workers",
    },
    "timm": {"num_workers": "--workers", "batch_size": "--batch-size", "pin_memory": "--pin-mem"},
}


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
            if threads := knobs.get("intra_op_threads"):
                lines += [f"export {name}={threads}" for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS")]
            if threads := taken.get("worker_threads"):
                lines += [f"export {name}={threads}" for name in ("OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")]
            return "\n".join(lines), {}
        taken, words = {knob: value for knob, value in taken.items() if knob in _FLAGS[style]}, []
        for knob, value in taken.items():
            flag = _FLAGS[style][knob]
            words += [flag] * value if flag == "--pin-mem" else [flag, json.dumps(value)]
    left = {knob: value for knob, value in knobs.items() if knob not in (*taken, *idle) and value is not None}
    return shlex.join(words), left
