"""All the evidence from one GPU, offline and within eight minutes. A dry run has the simulated accelerator."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
import yaml

from autotune.profiles.limits import allowed_cpus
from autotune.profiles.machine import detect
from benchmarks.accelerator import build
from benchmarks.wheels import ROOT
from recipes import workloads

_SCRIPT = Path(__file__).with_name("trainers") / "resnet_train.py"
_TRAINERS_SCRIPT = _SCRIPT.with_name("gpu_frameworks_train.py")
_LIMIT = 455  # seconds, which leaves some for unpacking the wheels
# The parts, the most telling first, with the seconds that each should take at most. They add up to the limit.
_PARTS = {
    "search": 90,
    "live": 30,
    "exact": 35,
    "cache": 55,
    "pinning_tests": 40,
    "timing_tests": 100,
    "pinning": 25,
    "crowd": 80,
}
# These parts run only when they are named, as they need other libraries and would not fit beside the rest.
_TRAINERS = dict.fromkeys(("lightning", "hugging_face", "timm", "nccl", "cuda_graphs"), 90)
_TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1")
_OVERRUN = 1.6  # times those seconds, after which a part is ended. The last parts pay for it
_MEASURED_SECONDS, _LIVE_SECONDS, _EXACT_STEPS = 4, 15, 80
_TRAINER_STEPS, _TUNED_STEPS = 200, 600  # the tuned run is faster, and needs more to be timed
_CACHED_EPOCHS, _CACHED_STEPS = 4, 24  # and the steps in each


class _Parts:
    """Each public method is a part, and yields its lines."""

    def __init__(self, folder: Path, dry: bool) -> None:
        self._folder, self._dry = folder, dry
        self._size, self._workers = 8 if dry else 128, 2
        self.deadline = 0.0
        self._data = folder / "data"
        self._data.mkdir()
        for number, content in enumerate(workloads._jpegs(500)):
            (self._data / f"{number}.jpg").write_bytes(content)
        self._script = [str(_SCRIPT), str(self._data), *["--tiny"] * dry]

    def _python(self, *words: object, folder: Path | None = None, **variables: str) -> str:
        """Return a command's output. At the part's deadline it is ended, with all that it has started."""
        command, pipe = [sys.executable, *map(str, words)], subprocess.PIPE
        options: dict[str, Any] = {"cwd": folder or self._folder, "env": os.environ | variables, "text": True}
        with psutil.Popen(command, stdout=pipe, stderr=pipe, **options) as process:
            try:
                output, errors = process.communicate(timeout=max(0.0, self.deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                for each in (*process.children(recursive=True), process):
                    with contextlib.suppress(psutil.Error):
                        each.kill()
                output, errors = process.communicate()
                errors += "\nIts time ran out."
        if process.returncode:
            raise RuntimeError(f"{' '.join(command)}\n{output[-6000:]}\n{errors[-3000:]}")
        return output

    def _train(self, *flags: object, under: tuple[str, ...] = (), **options: Any) -> Any:
        """Run the script, alone or `under` a command of autotune's, and return what it prints."""
        return json.loads(self._python(*_under_autotune(*under), *self._script, *flags, **options))

    def _rate(self, *flags: object, **options: Any) -> float:
        return self._train(*flags, "--seconds", _MEASURED_SECONDS, **options)

    def _search(self, flags: list[object], budget: int, **keys: Any) -> dict[str, Any]:
        search = {"allow_writes": True, "budget": budget, "cache": False} | keys.pop("search", {})
        command = [sys.executable, *self._script, *map(str, flags)]
        config = {"name": f"search-{time.monotonic_ns()}", "command": command, "search": search}
        (self._folder / "train_cfg.yaml").write_text(yaml.safe_dump(config | keys))
        return json.loads(self._python("-m", "autotune", "search", "--json"))

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._folder))

    def search(self) -> Iterator[str]:
        flags: list[object] = ["--workers", 2, "--batch-size", self._size]
        untuned, checkpoint = self._rate(*flags), (self._folder / "last.pt").read_bytes()
        found = self._search(flags, 50)
        is_intact = (self._folder / "last.pt").read_bytes() == checkpoint
        measured, self._workers = found["measured"], found["settings"]["num_workers"]
        yield f"From 2 workers: {_summary(found)}"
        yield f"The checkpoint is {'intact' if is_intact else 'CHANGED'}; {_guard_notes(found)}"
        yield f"Baseline: {_beside(measured['baseline_samples_per_sec'], untuned)}"
        yield f"Tuned: {_beside(measured['samples_per_sec'], self._rate(*flags, under=('run',)))}"
        if "boost" in found:
            plain = self._rate(*flags, under=("run",), AUTOTUNE_BOOST="0")
            yield f"Without {found['boost']}: {_beside(measured['plain_samples_per_sec'], plain)}"

    def live(self) -> Iterator[str]:
        flags, folder = ("--workers", 2, "--batch-size", self._size, "--seconds", _LIVE_SECONDS), self._new_folder()
        rate = self._train(*flags, under=("run", "--live", "--cache", "off"), folder=folder)
        history = json.loads(next(folder.glob(".autotune/*/*/course.json")).read_text())
        yield f"From 2 workers: {rate:,.0f} samples/s with its tuning. {history['headline']}"
        yield from (f"{mark['at']:.1f} s: {mark['text']}" for mark in history["tracks"][0]["marks"])
        yield from history["notes"]

    def _plain_and_exact(self, *flags: object) -> tuple[list[float], list[float]]:
        """Return the times of each step of a plain run and of one under `--exact`. Raises if their losses differ."""
        plain = self._train("--batch-size", self._size, *flags)
        options: dict[str, Any] = {"under": ("run", "--live", "--exact"), "folder": self._new_folder()}
        exact = self._train("--batch-size", self._size, *flags, **options)
        if exact["losses"] != plain["losses"]:
            is_repeatable = self._train("--batch-size", self._size, *flags)["losses"] == plain["losses"]
            raise _losses_differ(is_repeatable=is_repeatable)
        return plain["times"], exact["times"]

    def exact(self) -> Iterator[str]:
        plain, exact = self._plain_and_exact("--workers", 4, "--steps", _EXACT_STEPS)
        yield f"The {len(exact)} losses are equal: {exact[-1]:.1f} s, and {plain[-1]:.1f} s plain"

    def cache(self) -> Iterator[str]:
        """Short epochs from two workers, under `--exact`."""
        steps = _CACHED_STEPS * (4 if self._dry else 1)
        flags = "--workers", 2, "--samples", steps * self._size, "--steps", _CACHED_EPOCHS * steps
        for name, times in zip(
            ("Plain", "With the cache, and equal losses"), self._plain_and_exact(*flags), strict=True
        ):
            ends = [0.0, *times[steps - 1 :: steps]]
            yield f"{name}: epochs of {', '.join(f'{end - start:.1f}' for start, end in itertools.pairwise(ends))} s"

    def _tests(self, *words: object) -> Iterator[str]:
        options = ["-q", "-p", "no:cacheprovider", "--tb=short", "-W", "ignore"]
        output = self._python("-m", "pytest", *options, *words, folder=ROOT, ACCELERATOR="" if self._dry else "cuda")
        yield output.strip().splitlines()[-1]

    def pinning_tests(self) -> Iterator[str]:
        return self._tests("-n", min(8, 2 * allowed_cpus()), "tests/accelerator/test_pinning.py")

    def timing_tests(self) -> Iterator[str]:
        """They run one at a time, as they read how busy the GPU is. Whole searches of scripts are other parts."""
        left_out = "not (test_pinning.py or searched or falls_back or watched)"
        return self._tests("tests/accelerator", "-k", left_out)

    def pinning(self) -> Iterator[str]:
        flags = "--workers", self._workers, "--batch-size", self._size
        pinned, plain = self._rate(*flags), self._rate(*flags, "--no-pin")
        yield f"With {self._workers} workers: {pinned:,.0f} samples/s pinned, and {plain:,.0f} not"

    def crowd(self) -> Iterator[str]:
        """From too many workers and no pinning, and over two batch sizes, each of which starts the script anew."""
        flags: list[object] = [
            "--workers",
            round(2 * detect(1).cpus_per_rank),
            "--no-pin",
            "--batch-size",
            "{batch_size}",
        ]
        sizes = [self._size, 2 * self._size]
        found = self._search(flags, 65, loader={"batch_size": self._size}, search={"batch_size": sizes})
        yield f"From {flags[1]} workers: {_summary(found)}"
        size = found["settings"]["batch_size"]
        real = self._rate(*flags[:-1], size, under=("run",))
        yield f"Tuned: {_beside(found['measured']['samples_per_sec'], real)}"

    def trainer(self, name: str) -> Iterator[str]:
        """Train with one of `_TRAINERS`: plainly, under `--exact`, and with the profile of a search."""
        launcher = _TORCHRUN if name == "nccl" else ()
        script, folder = [*launcher, _TRAINERS_SCRIPT, name, self._data], self._new_folder()
        # A dry run trains on the CPU, and its profile would not be for a machine with the simulated driver's GPU.
        variables = {"LD_LIBRARY_PATH": ""} if self._dry else {}

        def train(*under: str, steps: int = _TRAINER_STEPS, folder: Path = folder) -> Any:
            output = self._python(*_under_autotune(*under), *script, steps, folder=folder, **variables)
            return json.loads(output.splitlines()[-1])

        plain, exact = train(), train("run", "--live", "--exact", folder=self._new_folder())
        if exact["losses"] != plain["losses"]:
            raise _losses_differ(is_repeatable=train()["losses"] == plain["losses"])
        yield f"The {_TRAINER_STEPS} losses are equal under --exact"
        search = _under_autotune("search", "--json", "--budget", "40s", "--cache", "off")
        found = json.loads(self._python(*search, *script, 100_000, folder=folder, **variables))
        yield f"From 2 workers: {_summary(found)}"
        yield f"Baseline: {_beside(found['measured']['baseline_samples_per_sec'], plain['rate'])}"
        yield f"Tuned: {_beside(found['measured']['samples_per_sec'], train('run', steps=_TUNED_STEPS)['rate'])}"


def _under_autotune(*command: str) -> list[str]:
    """Return Python's arguments that run a script under this command of autotune's. Without one, there are none."""
    return ["-m", "autotune", *command, "--", sys.executable] if command else []


def _losses_differ(*, is_repeatable: bool) -> RuntimeError:
    return RuntimeError(f"The losses DIFFER. Two plain runs {'agree' if is_repeatable else 'differ too'}.")


def _summary(found: dict[str, Any]) -> str:
    measured, settings = found["measured"], ", ".join(f"{knob}={value}" for knob, value in found["settings"].items())
    verdict = f"{found['verdict']}{', cut short' * measured['cut_short']} in {found['seconds']:.0f} s"
    return f"{verdict}; GPU busy {measured['gpu_busy']}; ceiling {measured['ceiling_samples_per_sec']}; {settings}"


def _guard_notes(found: dict[str, Any]) -> str:
    return " ".join(note for note in found["notes"] if "guard" in note) or "the file guard had nothing to report"


def _beside(claimed: float | None, real: float) -> str:
    claim = f"{claimed:,.0f} samples/s claimed ({claimed / real:.2f} of it)" if claimed else "nothing claimed"
    return f"{real:,.0f} samples/s in a real run, {claim}"


def run(names: list[str], results: Path, *, dry: bool) -> None:
    """Run the parts, and add each line to `results` as it comes. After a part has failed, the others still run."""
    seconds = _PARTS | _TRAINERS
    if unknown := set(names) - set(seconds):
        raise SystemExit(f"Unknown part: {', '.join(unknown)}. There are: {', '.join(seconds)}")
    if dry:
        os.environ.update(build.environment())
    elif not torch.cuda.is_available():
        raise SystemExit("There is no GPU. With --dry-run, the same parts run on a simulated accelerator.")
    began, chosen, failed = time.monotonic(), [name for name in seconds if name in (names or _PARTS)], []
    with tempfile.TemporaryDirectory() as folder, results.open("w", buffering=1) as file:

        def say(line: str) -> None:
            print(line, flush=True)
            print(line, file=file)

        say(f"{detect(1)}{' (dry run)' * dry}; torch {torch.__version__}; Python {sys.version.split()[0]}")
        parts = _Parts(Path(folder), dry)
        for name in chosen:
            parts.deadline = min(began + _LIMIT, time.monotonic() + _OVERRUN * seconds[name])
            say(f"\n## {name}, at {time.monotonic() - began:.0f} s")
            try:
                for line in parts.trainer(name) if name in _TRAINERS else getattr(parts, name)():
                    say(line)
            except Exception as error:
                say(f"FAILED: {error}")
                failed.append(name)
        say(f"\nAll of it took {time.monotonic() - began:.0f} s.")
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}")
