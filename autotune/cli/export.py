"""`autotune export`."""

import json
import sys

from autotune.config.knobs import KNOBS
from autotune.config.settings import describe_knobs
from autotune.config.train_config import Config
from autotune.profiles.resolver import ranks_of_only_profile, resolve
from autotune.report import exports


def export(config: Config, style: str, prefix: str, ranks: int | None, as_json: bool) -> None:
    """Print this machine's settings as another tool's arguments, and on stderr what that tool cannot take."""
    resolution = resolve(config, strict=True, ranks=ranks or ranks_of_only_profile(config))
    assert resolution.profile
    knobs = {knob: getattr(resolution.profile.settings, knob) for knob in KNOBS} | resolution.knobs
    if not config.dataset and "batch_size" not in resolution.knobs:
        del knobs["batch_size"]  # it is the script's own
    if "pin_memory" not in resolution.knobs:
        del knobs["pin_memory"]  # it was not measured
    text, left = exports.export(knobs, style, prefix, resolution.config)
    if as_json and style != "json":
        text = json.dumps({"arguments": text, "unsupported": left})
    print(text)
    if left:
        print(
            f"warning: {style} has no argument for {describe_knobs(left)}. 'autotune run' applies all settings.",
            file=sys.stderr,
        )
    if resolution.boost:
        rates = resolution.profile.measured.samples_per_sec, resolution.profile.measured.plain_samples_per_sec
        gain = f", for {rates[0] / rates[1]:.2f}x their rate" if rates[0] and rates[1] else ""
        print(
            f"These are the plain settings. 'autotune run' would add {describe_knobs(resolution.boost)}{gain}.",
            file=sys.stderr,
        )
