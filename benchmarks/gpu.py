"""All the evidence from one GPU, offline and in under eight minutes. A dry run takes the same steps on the CPU."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import yaml

from benchmarks.tuners import ROOT
from recipes import workloads

_SCRIPT = Path(__file__).with_name("trainers") / "resnet_train.py"
_LIMIT = 470  # seconds
_DRY = {"num_workers": 1, "prefetch_factor": 2, "intra_op_threads": 1, "worker_threads": 1}
_DRY |= {"persistent_workers": False}


class _Evidence:
    def __init__(self, folder: Path, dry: bool) -> None:
        self._folder, self._dry, self._began = folder, dry, time.monotonic()
        self._size, self._workers = 8 if dry else 128, 2
        (data := folder / "data").mkdir()
        for number, content in enumerate(workloads._jpegs(64 if dry else 500)):
            (data / f"{number}.jpg").write_bytes(content)
        self._script = [str(_SCRIPT), str(data), *["--tiny"] * dry]

    def _python(self, *words: object, folder: Path | None = None, **variables: str) -> str:
        left = None if self._dry else max(1.0, _LIMIT - (time.monotonic() - self._began))
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        options: dict[str, Any] = {"cwd": folder or self._folder, "env": os.environ | {"PYTHONPATH": path, **variables}}
        command = [sys.executable, *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, timeout=left, check=True, **options).stdout

    def _rate(self, *flags: object, tuned: bool = False, **variables: str) -> float:
        run = ["-m", "autotune", "run", "--", sys.executable] * tuned
        return float(self._python(*run, *self._script, *flags, "--seconds", 0.5 if self._dry else 6, **variables))

    def _search(self, flags: list[object], budget: int, **keys: Any) -> dict[str, Any]:
        search = {"allow_writes": True, "budget": 600 if self._dry else budget} | keys.pop("search", {})
        command = [sys.executable, *self._script, *map(str, flags)]
        config = {
            "name": f"search-{time.monotonic_ns()}",
            "command": command,
            "search": search | (_DRY if self._dry else {}),
        }
        (self._folder / "train_cfg.yaml").write_text(yaml.safe_dump(config | keys))
        found: dict[str, Any] = json.loads(self._python("-m", "autotune", "search", "--json"))
        return found

    def tests(self) -> Iterator[str]:
        output = self._python("-m", "pytest", "-q", "-m", "gpu", "tests/measure/test_gpu.py", folder=ROOT)
        yield f"GPU tests: {output.strip().splitlines()[-1]}"

    def baseline(self, workers: int) -> Iterator[str]:
        flags: list[object] = ["--workers", workers, "--batch-size", self._size]
        untuned, checkpoint = self._rate(*flags), (self._folder / "last.pt").read_bytes()
        found = self._search(flags, 60)
        is_intact = (self._folder / "last.pt").read_bytes() == checkpoint
        measured, self._workers = found["measured"], found["settings"]["num_workers"]
        yield f"From {workers} workers, on {found['machine']['gpu']}: {_summary(found)}"
        yield f"  the checkpoint is {'intact' if is_intact else 'CHANGED'}; {_guard_notes(found)}"
        yield f"  baseline: {_beside(measured['baseline_samples_per_sec'], untuned)}"
        yield f"  tuned: {_beside(measured['samples_per_sec'], self._rate(*flags, tuned=True))}"
        if "boost" in found:
            plain = self._rate(*flags, tuned=True, AUTOTUNE_BOOST="0")
            yield f"  without {found['boost']}: {_beside(measured['plain_samples_per_sec'], plain)}"

    def pinning(self) -> Iterator[str]:
        flags = "--workers", self._workers, "--batch-size", self._size
        pinned, plain = self._rate(*flags), self._rate(*flags, "--no-pin")
        yield f"Pinning, with {self._workers} workers: {pinned:,.0f} samples/s on, {plain:,.0f} off"

    def live(self) -> Iterator[str]:
        (folder := self._folder / "live").mkdir()
        flags = "--workers", 2, "--batch-size", self._size, "--seconds", 0.5 if self._dry else 20
        rate = self._python(
            "-m", "autotune", "run", "--live", "--", sys.executable, *self._script, *flags, folder=folder
        )
        course = json.loads(next(folder.glob(".autotune/*/*/course.json")).read_text())
        yield f"Live, from 2 workers: {float(rate):,.0f} samples/s with its tuning. {course['headline']}"
        yield from (f"  {mark['at']:.1f} s: {mark['text']}" for mark in course["tracks"][0]["marks"])

    def batch_size(self) -> Iterator[str]:
        flags: list[object] = ["--workers", self._workers, "--batch-size", "{batch_size}"]
        sizes = self._size if self._dry else "auto"  # which starts the script anew for each size
        found = self._search(flags, 110, loader={"batch_size": self._size}, search={"batch_size": sizes})
        yield f"batch_size: {sizes}: {_summary(found)}"
        yield f"  tuned: {_beside(found['measured']['samples_per_sec'], self._rate(*flags, tuned=True))}"


def _summary(found: dict[str, Any]) -> str:
    measured, settings = found["measured"], ", ".join(f"{knob}={value}" for knob, value in found["settings"].items())
    verdict = f"{found['verdict']}{', cut short' * measured['cut_short']} in {found['seconds']:.0f} s"
    return f"{verdict}; GPU busy {measured['gpu_busy']}; ceiling {measured['ceiling_samples_per_sec']}; {settings}"


def _guard_notes(found: dict[str, Any]) -> str:
    return " ".join(note for note in found["notes"] if "guard" in note) or "the file guard had nothing to report"


def _beside(claimed: float | None, real: float) -> str:
    claim = f"{claimed:,.0f} samples/s claimed ({claimed / real:.2f} of it)" if claimed else "nothing claimed"
    return f"{real:,.0f} samples/s in a real run, {claim}"


def gpu(*, dry: bool) -> Iterator[str]:
    """A part that fails is reported, and the others still run."""
    if not (dry or torch.accelerator.is_available()):
        raise SystemExit("There is no GPU. With --dry-run, the same steps run on the CPU.")
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        evidence = _Evidence(Path(folder), dry)
        parts: list[Callable[[], Iterator[str]]] = [lambda: evidence.baseline(2)]
        parts += [lambda: evidence.baseline(32)] * (not dry)
        for part in (*parts, evidence.pinning, evidence.tests, evidence.live, evidence.batch_size):
            try:
                yield from part()
            except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
                yield f"FAILED: {error}\n{(error.stdout or '')[-3000:]}\n{(error.stderr or '')[-3000:]}"
    yield f"All of it took {time.monotonic() - began:.0f} s."
