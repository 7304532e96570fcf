"""Run real training libraries plainly, watched, exact, live and under a search, and say what each gets."""

import csv
import dataclasses
import hashlib
import importlib.util
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import real_files
from recipes.workloads import DATA

_SCRIPTS = Path(__file__).with_name("libraries")


class Job(NamedTuple):
    """How long a case trains and searches, and on which photographs."""

    epochs: int
    budget: str
    photos: int
    size: tuple[int, int]


_LATER = 3  # the last few epochs
_SEARCHED_EPOCHS = 300
_BESIDE_TRAINING = ("validation", "other training", "between epochs")  # rows of the table of stages
_SHORT = Job(8, "60s", 256, (640, 480))
# These two have a target for their speed. The others must only work.
_TIMED = {"ultralytics": Job(8, "150s", 192, (1920, 1080)), "fastai": Job(16, "90s", 192, (1280, 960))}
_OFFLINE = {"HF_HUB_OFFLINE": "1", "YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}
_MODES = {"plain": None, "watch": ["--watch"], "exact": ["--live", "--exact"], "live": ["--live"]}
_ORDER = ("watch", "plain", "exact", "plain", "live")  # the machine drifts, so only neighbours are compared
# Each with the package that it needs, its script, and a further argument.
CASES = {
    "ultralytics": ("ultralytics",),
    "fastai": ("fastai", "fastai_train.py"),
    "keras": ("keras", "keras_train.py"),
    "lightning": ("lightning", "lightning_train.py"),
    "hugging-face": ("transformers", "hugging_face_train.py"),
    "hugging-face-stream": ("transformers", "hugging_face_train.py", "stream"),
    "timm": ("timm", "timm_train.py"),
    "timm-multi-epochs": ("timm", "timm_train.py", "multi-epochs"),
    "monai": ("monai", "monai_train.py"),
    "litdata": ("litdata", "litdata_train.py"),
    "torchdata": ("torchdata", "torchdata_train.py"),
    "torchdata-nodes": ("torchdata", "torchdata_train.py", "nodes"),
    "detectron2": ("torch", "detectron2_loop.py"),
    "arcface": ("torch", "arcface_loop.py"),
    "nanogpt": ("torch", "nanogpt_loop.py"),
}


def is_installed(name: str) -> bool:
    return importlib.util.find_spec(CASES[name][0]) is not None


def _photos(name: str) -> Path:
    job = _TIMED.get(name, _SHORT)
    files = real_files.write_files(f"trainers-{job.size[0]}.jpg", job.photos, real_files.jpeg(*job.size, 10))
    return Path(files[0]).parent.parent.resolve()


def _detection_set() -> Path:
    """Write the photographs in the layout that Ultralytics reads, each with one box. Returns its YAML file."""
    root = (DATA / "trainers-boxes").resolve()
    if not (root / "data.yaml").exists():
        for split, count in (("train", None), ("val", 16)):
            for kind in ("images", "labels"):
                (root / kind / split).mkdir(parents=True, exist_ok=True)
            for number, path in enumerate(sorted(_photos("ultralytics").glob("*/*.jpg"))[:count]):
                # A comment makes each file's bytes its own, or the cache would keep equal files only once.
                jpeg, comment = path.read_bytes(), b"\xff\xfe\x00\x08%6d" % number
                (root / "images" / split / f"{number}.jpg").write_bytes(jpeg[:2] + comment + jpeg[2:])
                (root / "labels" / split / f"{number}.txt").write_text(f"{number % 2} 0.5 0.5 0.4 0.{3 + number % 4}\n")
        (root / "data.yaml").write_text(json.dumps({"train": "images/train", "val": "images/val", "names": ["a", "b"]}))
    return root / "data.yaml"


def command_of(name: str, epochs: int) -> list[str]:
    if name == "ultralytics":  # it closes the mosaic for the last two epochs
        options = "model=yolo11n.yaml imgsz=64 batch=8 close_mosaic=2 plots=False amp=False pretrained=False"
        return [
            str(Path(sys.executable).with_name("yolo")),
            "train",
            f"data={_detection_set()}",
            f"epochs={epochs}",
            *options.split(),
        ]
    _, script, *more = CASES[name]
    return [sys.executable, str(_SCRIPTS / script), str(_photos(name)), str(epochs), *more]


@dataclasses.dataclass(frozen=True)
class Run:
    seconds: list[float]  # of each epoch
    losses: str  # a hash
    said: str  # by autotune

    @property
    def later(self) -> float:
        return statistics.fmean(self.seconds[-_LATER:])


def _call(words: Sequence[str], folder: str) -> subprocess.CompletedProcess[str]:
    environment = os.environ | _OFFLINE | {"YOLO_CONFIG_DIR": folder}
    return subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True, stdin=subprocess.DEVNULL)


def train(name: str, flags: list[str] | None, folder: str) -> Run:
    """Train in `folder`: under `autotune run` with these flags, or without autotune."""
    prefix = [] if flags is None else [sys.executable, "-m", "autotune", "run", *flags, "--"]
    extra = [f"project={folder}", "name=run", "exist_ok=True"] if name == "ultralytics" else []
    done = _call([*prefix, *command_of(name, _TIMED.get(name, _SHORT).epochs), *extra], folder)
    if done.returncode:
        raise RuntimeError(f"{name} failed with {flags}:\n{done.stderr[-4000:]}")
    said = "\n".join(re.findall(r"(?:autotune|AutotuneWarning): (.*)", done.stderr))
    if name != "ultralytics":
        epochs = re.findall(r"^epoch: (\S+) (\w+)$", done.stdout, re.MULTILINE)
        return Run([float(seconds) for seconds, _ in epochs], epochs[-1][1], said)
    rows = list(csv.DictReader(Path(folder, "run/results.csv").read_text().splitlines()))
    ends = [0.0, *(float(row.pop("time")) for row in rows)]
    weights = torch.load(Path(folder, "run/weights/last.pt"), weights_only=False)["model"].state_dict().values()
    losses = hashlib.sha256(b"".join([repr(rows).encode(), *(each.numpy().tobytes() for each in weights)])).hexdigest()
    return Run([end - start for start, end in itertools.pairwise(ends)], losses, said)


def _describe_bottleneck(found: dict[str, Any]) -> str:
    """Give the parts of a result that must agree: the bottleneck, the wait, the table of stages and the ceiling."""
    measured, loop = found["measured"], {each["stage"]: each["seconds"] for each in found["stages"]["loop"]}
    training = sum(seconds for stage, seconds in loop.items() if stage not in _BESIDE_TRAINING)
    waiting = 1 - (loop["step"] + loop.get("garbage collection", 0)) / training
    ceiling, best = measured["ceiling_samples_per_sec"], max(each.get("samples_per_sec", 0) for each in found["trials"])
    return (
        f"Limited by {measured['bottleneck']}. It waits {measured['data_wait']:.0%}, and {waiting:.0%} by the table. "
        f"It has {measured['samples_per_sec'] / ceiling:.0%} of the ceiling, and the best trial {best / ceiling:.0%}."
    )


def search_and_train(name: str) -> Iterator[str]:
    """Search, train with the profile, and then without it."""
    with tempfile.TemporaryDirectory() as folder:
        words = [
            sys.executable,
            "-m",
            "autotune",
            "search",
            "--json",
            "--budget",
            _TIMED.get(name, _SHORT).budget,
            "--",
        ]
        done = _call([*words, *command_of(name, _SEARCHED_EPOCHS)], folder)
        if done.returncode:
            yield f"{name}, search: refused: {done.stderr.partition('error: ')[2].strip() or done.stderr[-2000:]}"
            return
        found, run, plain = json.loads(done.stdout), train(name, [], folder), train(name, None, folder)
    interval = found["measured"]["speedup_interval"]
    claim = f"{found['verdict']}, {found['speedup'] or 1:.2f}x {interval}, in {found['seconds']:.0f} s"
    if found["epoch"]:
        claim += f"; {found['epoch']['speedup']:.2f}x for a whole epoch"
    yield f"{name}, search: {claim}. With its profile, later epochs {plain.later / run.later:.2f}x"
    lines = (f"{each['title']}. {each['evidence']} {each['next_step'] or ''}" for each in found["findings"])
    yield from (
        f"    {line}" for line in (_describe_bottleneck(found), *lines, *found["notes"], *run.said.splitlines())
    )


def libraries(seed: int, names: Sequence[str] = ()) -> Iterator[str]:
    """Each library that is installed, or those in `names`. Each run is compared with the plain runs next to it."""
    for name in names or CASES:
        if not is_installed(name):
            yield f"{name}: not installed"
            continue
        runs = []
        for mode in _ORDER:
            with tempfile.TemporaryDirectory() as folder:
                runs.append(train(name, _MODES[mode], folder))
        plain_runs = {at: run for at, run in enumerate(runs) if _ORDER[at] == "plain"}
        yield f"{name}, plain: later epochs of {' and '.join(f'{each.later:.2f}' for each in plain_runs.values())} s"
        for at, run in enumerate(runs):
            if at in plain_runs:
                continue
            plains = [plain_runs[beside] for beside in (at - 1, at + 1) if beside in plain_runs]
            later = statistics.fmean(each.later for each in plains) / run.later
            whole = statistics.fmean(sum(each.seconds) for each in plains) / sum(run.seconds)
            losses = "equal" if run.losses == plains[0].losses else "other"
            yield f"{name}, {_ORDER[at]}: later epochs {later:.2f}x, all {whole:.2f}x, {losses} losses"
            yield from (f"    {line}" for line in run.said.splitlines())
        yield from search_and_train(name)
