"""Each tuner's pick for a case, and how long it took to find."""

import contextlib
import functools
import itertools
import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import optuna
import yaml

from autotune import load_tuned_loader
from benchmarks.cases import Case
from benchmarks.judge import CORES, Judge, Pick, Rival

ROOT = Path(__file__).resolve().parent.parent
SCRIPT = str(Path(__file__).with_name("train_script.py"))

_LOADTUNE_WORKLOAD = """
import pathlib, pickle
import loadtune, torch

def get_workload():
    case = pickle.loads(pathlib.Path(__file__).with_name("case.pickle").read_bytes())
    step, loss = case.make_step(), torch.zeros(())
    return loadtune.Workload(
        name=case.name,
        make_dataset=case.make_dataset,
        make_model=lambda: torch.nn.Linear(1, 1),
        train_step=lambda model, optimizer, batch, device: (step(batch), loss)[1],
        make_optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.1),
        default_batch_size=case.baseline["batch_size"],
    )
"""


def timed(command: list[str], folder: str, source: Path = ROOT, limit: float | None = None) -> tuple[str, float]:
    """A command's output, and its wall time from start to exit. `source` is the folder that autotune comes from."""
    program, began = str(Path(sys.executable).with_name(command[0])), time.perf_counter()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (source, ROOT)))}
    done = subprocess.run(
        [program, *command[1:]], cwd=folder, env=environment, capture_output=True, text=True, timeout=limit
    )
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr[-3000:]}")
    return done.stdout, time.perf_counter() - began


@contextlib.contextmanager
def searched(config: dict[str, Any], *flags: str, **options: Any) -> Iterator[tuple[dict[str, Any], str]]:
    """The JSON result of a search, with its wall time and the boosts' part of that, and the folder with its profile."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train_cfg.yaml").write_text(yaml.safe_dump(config))
        output, seconds = timed(["autotune", "search", "--json", *flags], folder, **options)
        records = map(json.loads, next(Path(folder).glob(".autotune/*/*/trials.jsonl")).read_text().splitlines()[1:])
        boosting = itertools.dropwhile(lambda record: record["request"]["purpose"] != "boosted", records)
        yield json.loads(output) | {"wall": seconds, "boost_seconds": sum(each["seconds"] for each in boosting)}, folder


def autotune(config: dict[str, Any], *flags: str, **options: Any) -> dict[str, Any]:
    with searched(config, *flags, **options) as (found, _):
        return found


def tuned_loader(judge: Judge, folder: str, pick: Pick | None = None) -> Rival:
    """What `load_tuned_loader()` gives. A script's config has no batch size, and `pick` is for its other loader."""
    own = {"batch_size": judge.case.baseline["batch_size"], "shuffle": True} if judge.case.loop else {}
    rival = functools.partial(load_tuned_loader, judge.dataset, config=folder, strict=True, **own)
    rival.pick = pick or {}
    return rival


def result_to_time(judge: Judge, found: dict[str, Any], folder: str) -> Pick | Rival:
    """A search's result as the judge times it: its settings, or the tuned loader if it has boosts."""
    pick = pick_of(judge.case, found)
    return tuned_loader(judge, folder, pick) if "boost" in found else pick


def config_of(case: Case, seed: int) -> dict[str, Any]:
    if not case.loop:
        return case.config()
    # Writes are allowed, for the datasets' files that are made on first use.
    return {"command": ["python", SCRIPT, case.name, str(seed)], "search": {"allow_writes": True}}


def pick_of(case: Case, found: dict[str, Any]) -> Pick:
    """The settings that `autotune run` gives the case's loaders."""
    if not case.other:
        return found["settings"]
    other = (found["workload"].get("loaders", [])[1:] or [{}])[0]
    own = found["settings"] if other.get("tuned") else case.baseline | other.get("settings", {})
    return found["settings"] | {
        "other_workers": own["num_workers"],
        "other_persistent": own.get("persistent_workers", False),
    }


def loadtune(case: Case, *flags: str) -> tuple[Pick, float]:
    workers = case.baseline["num_workers"]
    flags += ("--auto-batch",) * ("batch_size" in case.search)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "case.pickle").write_bytes(pickle.dumps(case))
        Path(folder, "workload.py").write_text(_LOADTUNE_WORKLOAD)
        command = ["loadtune", "tune", "workload.py", "--workers", str(workers), "--max-rounds", "3", "--no-plots"]
        output, seconds = timed([*command, *flags], folder)
    if not (line := re.search(r"best overall: (.*)", output)):
        return case.baseline, seconds
    names = {"workers": "num_workers", "prefetch": "prefetch_factor", "bs": "batch_size", "threads": "intra_op_threads"}
    pick: Pick = {names[name]: int(value) for name, value in re.findall(r"(\w+)=(\d+)", line[1])}
    return pick | {"persistent_workers": "persistent" in line[1]}, seconds


def lightning_rule() -> Pick:
    return {"num_workers": max(1, CORES - 1)}


def plain_tpe(judge: Judge, seconds: float, seed: int) -> Pick:
    """Optuna's default sampler over the same knobs, with one-second trials. It is not charged for set-up."""

    def objective(trial: optuna.Trial) -> float:
        trial.suggest_int("num_workers", 0, 32)
        trial.suggest_int("prefetch_factor", 1, 16, log=True)
        trial.suggest_categorical("persistent_workers", [False, True])
        for knob in ("intra_op_threads", "worker_threads"):
            trial.suggest_int(knob, 1, CORES)
        if sizes := judge.case.search.get("batch_size"):
            trial.suggest_categorical("batch_size", sizes)
        return judge.rate(trial.params, 1.0)

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(objective, timeout=seconds)
    return study.best_params
