"""Real trainers on an image folder, from 16 workers and with a budget of two minutes."""

import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path

from benchmarks import tuners
from recipes import workloads

_TRAINERS = Path(__file__).with_name("trainers")
_REFERENCE = "--device cpu --model resnet18 -j 16 --train-crop-size 64 --val-crop-size 64 --val-resize-size 72"


def image_folder() -> str:
    root, files = workloads.DATA / "image-folder", workloads._jpegs(400)
    for split, count in (("train", 2000), ("val", 400)):
        for number in range(count):
            (folder := root / split / str(number % 10)).mkdir(parents=True, exist_ok=True)
            (folder / f"{number}.jpg").write_bytes(files[number % len(files)])
    return str(root.resolve())


def trainers(seed: int) -> Iterator[str]:
    """Runs those whose library is installed. $TORCHVISION_REFERENCE names torchvision's classification `train.py`."""
    data, reference = image_folder(), os.environ.get("TORCHVISION_REFERENCE")
    commands = {
        "timm": [str(_TRAINERS / "timm_train.py"), data, "16"],
        "torchvision": reference and [reference, "--data-path", data, "--output-dir", "output", *_REFERENCE.split()],
        "transformers": [str(_TRAINERS / "hugging_face_train.py"), data, "16"],
    }
    for name, command in commands.items():
        if command and importlib.util.find_spec(name):
            found = tuners.autotune({"command": ["python", *command]}, "--budget", "2m", "--seed", str(seed))
            measured, epoch = found["measured"], found["epoch"]
            yield (
                f"{name}: {found['verdict']}{', cut short' * measured['cut_short']} in {found['wall']:.0f} s, "
                f"{found['settings']['num_workers']} workers, training {measured['speedup_interval']}, "
                f"whole epoch {epoch and round(epoch['speedup'], 2)}"
            )
