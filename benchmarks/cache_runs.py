"""The cache in unmodified scripts under `autotune run --live --exact`: equal losses, and the memory of two ranks."""

import json
import os
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import real_files, tuners

_TRAINERS = Path(__file__).with_name("trainers")
_EXACT = ["autotune", "run", "--live", "--exact"]
_SCOPES = {"quickstart": "all", "imagenet": "files", "faces": "all", "slow-disk": "all", "timm": "files"}


def cache_exact(seed: int, names: list[str]) -> Iterator[str]:
    """Six epochs plain, exact, and plain again. The gain of each epoch is over the mean of the plain ones."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # or the faces' thread pools would be most of the gain
    for name in names or _SCOPES:
        data = [str(real_files.image_folder().root)] if name == "timm" else []
        script = ["python", str(_TRAINERS / "epochs_train.py"), name, "6", *data]
        with tempfile.TemporaryDirectory() as folder:
            commands = script, [*_EXACT, "--cache", _SCOPES[name], "--", *script], script
            plain, exact, again = (json.loads(tuners.timed(command, folder)[0]) for command in commands)
        verdict = "equal" if exact["losses"] == plain["losses"] else "DIFFERENT"
        usual = statistics.geometric_mean(plain["rates"][1:] + again["rates"][1:])
        gains = ", ".join(f"{rate / usual:.2f}x" for rate in exact["rates"])
        yield f"{name}, with {_SCOPES[name]}: {len(plain['losses'])} {verdict} losses; epochs {gains}"


def cache_ranks(seed: int, names: list[str]) -> Iterator[str]:
    real_files.Segmentation()  # writes its files
    for ranks in (1, 2):
        launcher = ["torchrun", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
        with tempfile.TemporaryDirectory() as folder:
            output, _ = tuners.timed([*_EXACT, "--", *launcher, str(_TRAINERS / "ranks_train.py")], folder)
        yield f"{ranks} rank{'s' * (ranks > 1)}: {float(output):.0f} MB"
