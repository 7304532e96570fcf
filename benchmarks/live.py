"""Tuning while training: whole runs against the best settings, and storage that slows down."""

import bisect
import contextlib
import dataclasses
import json
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from torch.utils.data import DataLoader

import autotune
from benchmarks import tuners
from benchmarks.cases import cases
from benchmarks.judge import Judge
from recipes.workloads import Features, Sample

_SCRIPT = str(Path(__file__).with_name("live_script.py"))
_MINUTE, _START = 60, 2  # seconds; the second is roughly Python's and torch's
_SLOWER, _SLOWS_AT, _LASTS, _WINDOW = 5, 15, 30, 3


def _seconds(command: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return tuners.timed(command, folder)[1]


def live(seed: int, names: list[str]) -> Iterator[str]:
    """Each run is timed from its command's start to its exit, in a fresh folder. The batch size is the baseline's."""
    for case in cases(seed).values():
        if case.name not in names if names else case.for_boosts:
            continue
        case = dataclasses.replace(
            case, sweep={knob: each for knob, each in case.sweep.items() if knob != "batch_size"}
        )
        best, _ = (judge := Judge(case, 0.6)).sweep()
        script = ["python", _SCRIPT, case.name, str(seed), str(round((_MINUTE - _START) * judge.rate(best, 2)))]
        tuning = ["autotune", "run", "--live", "--"]
        runs = [*tuning, *script], [*script, json.dumps(best)], [*tuning, *script, json.dumps(best)]
        from_baseline, plain, from_best = map(_seconds, runs)
        yield (
            f"{case.name}: {plain:.0f} s with the best {best['num_workers']} workers; live "
            f"{from_baseline / plain:.2f} of that from the baseline, {from_best / plain:.3f} from the best"
        )


class _Slowing(Features):
    def __init__(self, **options: float) -> None:
        super().__init__(**options)
        self.factor = multiprocessing.Value("d", 1.0, lock=False)

    def __getitem__(self, index: int) -> Sample:
        time.sleep((self.factor.value - 1) * self.latency)
        return super().__getitem__(index)


def slowing(seed: int, names: list[str]) -> Iterator[str]:
    """How soon the rate is back at 0.9 of the best for the slower storage, and stays there."""
    case = cases(seed)["latency"]
    slow = case.but(latency_ms=_SLOWER * case.dataset[1]["latency_ms"])
    judge = Judge(dataclasses.replace(slow, sweep={"num_workers": [32, 48, 64, 96, 128]}), 1.5)
    best, _ = judge.sweep()
    target, step, times = 0.9 * judge.rate(best, 4), case.make_step(), []
    dataset = _Slowing(**case.dataset[1])
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        began = time.perf_counter()
        for batch in autotune.live(DataLoader(dataset, shuffle=True, **case.baseline)):
            step(batch)
            times.append(now := time.perf_counter() - began - _SLOWS_AT)
            dataset.factor.value = _SLOWER if now > 0 else 1
            if now > _LASTS:
                break

    def rate(start: float) -> float:
        count = bisect.bisect(times, start + _WINDOW) - bisect.bisect(times, start)
        return count * case.baseline["batch_size"] / _WINDOW

    short = max((start / 2 for start in range(2 * (_LASTS - _WINDOW)) if rate(start / 2) < target), default=0)
    yield (
        f"back at 0.9 of the best ({target / 0.9:,.0f}/s with {best['num_workers']} workers) "
        f"after {short + 0.5:.1f} s, and at {rate(_LASTS - _WINDOW) / target * 0.9:.2f} of it in the end"
    )
