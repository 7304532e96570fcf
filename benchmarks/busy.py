"""Search and diagnose beside other programs that want half of the CPU: steadily, or all of it for half of the time."""

import contextlib
import statistics
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from benchmarks import real_libraries, real_trainers, tuners
from benchmarks.cases import cases
from benchmarks.judge import CORES, Judge, Pick, Rival

# For each kind of load, the busy processes in each of its equally long states.
LOADS = {"steady": (CORES // 2,), "bursts": (0, CORES)}
_BURST_SECONDS = (1, 5)
_SLOWER = 0.9  # of the baseline: a pick under this is slower beyond the judge's noise
_LEFT_TO_GAIN = 1.25
_LIBRARIES = ("timm", "timm-multi-epochs", "keras", "arcface")

_NEIGHBOUR = f"""
import random, sys, time
draw, ends = random.Random(0), time.monotonic()
while True:
    ends += draw.uniform(*{_BURST_SECONDS})
    while time.monotonic() < ends:
        pass
    if "bursts" in sys.argv:
        ends += draw.uniform(*{_BURST_SECONDS})
        time.sleep(max(0, ends - time.monotonic()))
"""


@contextlib.contextmanager
def neighbours(count: int, load: str = "steady") -> Iterator[None]:
    """Run processes that each keep a core busy. In `bursts`, they work and rest together."""
    started = [subprocess.Popen([sys.executable, "-c", _NEIGHBOUR, load]) for _ in range(count)]
    try:
        yield
    finally:
        for process in started:
            process.kill()
            process.wait()


def _mean_rates(judge: Judge, load: str, picks: list[Pick | Rival]) -> list[float]:
    """Each state is timed by itself, so that the bursts do not fall on one pick more than on another."""
    states = []
    for count in LOADS[load]:
        with neighbours(count):
            states.append(judge.interleaved(picks, 4 // len(LOADS[load])))
    return [statistics.fmean(rates) for rates in zip(*states, strict=True)]


def _falsehood(found: dict[str, Any], over_baseline: float, of_best: float) -> str:
    """Say how the judge contradicts the result, or return an empty text."""
    measured = found["measured"]
    if measured["verdict"] == "faster" and over_baseline <= 1:
        return "it is not faster"
    if measured["verdict"] == "leaner" and over_baseline < _SLOWER:
        return "it is not as fast"
    is_final = measured["bottleneck"] == "step" or not (found["inconclusive"] or measured["cut_short"])
    return "much is left to gain" if is_final and of_best < 1 / _LEFT_TO_GAIN else ""


def busy(seed: int, names: list[str]) -> Iterator[str]:
    """The best settings are those of a sweep under the steady load."""
    shares: dict[str, list[float]] = {load: [] for load in LOADS}
    for case in cases(seed).values():
        if case.name not in names if names else case.for_boosts:
            continue
        judge = Judge(case, seconds=1.0)
        with neighbours(*LOADS["steady"]):
            best, _ = judge.sweep()
        for load, states in LOADS.items():
            judge.cool()
            with contextlib.ExitStack() as stack:
                with neighbours(max(states), load):
                    found, folder = stack.enter_context(tuners.searched(tuners.config_of(case, seed)))
                pick = tuners.pick_of(case, found)
                rival = tuners.result_to_time(judge, found, folder)
                top, ours, baseline = _mean_rates(judge, load, [best, rival, case.baseline])
            shares[load].append(share := ours / max(top, baseline))
            verdict = "inconclusive" if found["inconclusive"] else found["measured"]["verdict"]
            falsehood = _falsehood(found, ours / baseline, share)
            yield (
                f"{case.name}, {load}: {share:.2f} of the best ({best['num_workers']} workers) with "
                f"{(pick | found.get('boost', {}))['num_workers']} in {found['wall']:.0f} s; "
                f"{verdict}, claimed {found['speedup'] or 1:.2f}x, gave {ours / baseline:.2f}x; "
                f"limited by {found['measured']['bottleneck']}" + (f"; FALSE: {falsehood}" if falsehood else "")
            )
    for load, each in shares.items():
        yield f"{load}: geometric mean {statistics.geometric_mean(each):.2f}, worst {min(each):.2f}"


def busy_trainers(seed: int, names: list[str]) -> Iterator[str]:
    """Search scripts that train with real libraries, beside programs that want all of the cores."""
    with neighbours(CORES):
        if not names:
            yield from real_trainers.trainers(seed)
        for name in filter(real_libraries.is_installed, names or _LIBRARIES):
            yield from real_libraries.search_and_train(name)
