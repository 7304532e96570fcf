"""The targets beyond the comparison: false claims, scale, set-up, the budget, slow work, ranks and scripts."""

import dataclasses
import statistics
import subprocess
import sys
from collections.abc import Iterator

from autotune.search.comparison import CLEAR_GAIN
from benchmarks import tuners
from benchmarks.cases import Case, cases
from benchmarks.guard import guard
from benchmarks.judge import Judge
from benchmarks.real_trainers import trainers


def false_claims(seed: int) -> Iterator[str]:
    """30 searches whose baseline is already the sweep's best. A boost can beat that, so the judge times each claim."""
    gains = []
    for name in ("jpeg", "blas", "in-memory", "cpu-training", "slow-step"):
        case = cases(seed)[name]
        best, _ = (judge := Judge(case, 1.0)).sweep()
        if not best["num_workers"]:
            best = {knob: best[knob] for knob in ("num_workers", "batch_size", "intra_op_threads")}
        for number in range(6):
            config = dataclasses.replace(case, baseline=best).config()
            with tuners.searched(config, "--seed", str(number)) as (found, folder):
                if found["verdict"] != "faster":
                    yield f"{name}: {found['verdict']}"
                    continue
                tuned, baseline = judge.interleaved([tuners.result_to_time(judge, found, folder), best], 3, seconds=2)
            gains.append(tuned / baseline)
            verdict = "faster by boosts" if "boost" in found else "faster"
            yield f"{name}: {verdict}, claimed {found['speedup']:.2f}x, gave {gains[-1]:.2f}x"
    false = sum(gain <= CLEAR_GAIN for gain in gains)
    yield f"`faster` claimed in {len(gains)} of 30 searches, and falsely in {false}"


def scale(seed: int) -> Iterator[str]:
    case, seconds = cases(seed)["latency"], {10**6: [], 10**7: []}
    for length in (10**6, 10**7, 10**7, 10**6):
        seconds[length].append(tuners.autotune(case.but(length=length).config())["wall"])
    short, long = map(statistics.fmean, seconds.values())
    yield f"1 million samples: {short:.1f} s; 10 million: {long:.1f} s; ratio {long / short:.2f}"


def slow(seed: int) -> Iterator[str]:
    plain = Case("slow", ("Features", {"latency_ms": 2}), ("accelerator", {"fixed_ms": 10}), {"batch_size": 16})
    variants = {
        "a dataset that takes 20 s to build": plain.but(build_seconds=20),
        "a first step of 20 s": dataclasses.replace(plain, step=("accelerator", {"fixed_ms": 10, "first_seconds": 20})),
        "2 s to load a batch, 1 s to step": dataclasses.replace(
            plain.but(latency_ms=125), step=("accelerator", {"fixed_ms": 1000})
        ),
    }
    for name, case in variants.items():
        found = tuners.autotune(case.config())
        measured = found["measured"]
        reached = measured["samples_per_sec"] / measured["ceiling_samples_per_sec"]
        yield f"{name}: {found['verdict']}, {reached:.0%} of the ceiling, {found['wall']:.0f} s"


def budget(seed: int) -> Iterator[str]:
    for name, seconds in (("latency", 10), ("jpeg", 15), ("object-store", 30)):
        found = tuners.autotune(cases(seed)[name].config(), "--budget", str(seconds))
        cut = ", cut short" * found["measured"]["cut_short"]
        yield f"{name}, {seconds} s: {found['wall']:.1f} s, {found['verdict']}{cut}, {found['speedup'] or 1:.2f}x"


def _script(seed: int, name: str) -> list[str]:
    return [tuners.SCRIPT, name, str(seed)]


def _shown(found: dict) -> str:
    knobs = ("num_workers", "prefetch_factor", "persistent_workers", "intra_op_threads", "worker_threads")
    return "/".join(str(found["settings"][knob]) for knob in knobs)


def script(seed: int) -> Iterator[str]:
    """One workload, as factories and as a script."""
    case = cases(seed)["latency"]
    command = {"command": ["python", *_script(seed, case.name)], "train_loader": 1, "search": {"allow_writes": True}}
    results = {"factories": tuners.autotune(case.config()), "script": tuners.autotune(command)}
    rates = Judge(case, 1.6).interleaved([found["settings"] for found in results.values()], 3)
    for (name, found), rate in zip(results.items(), rates, strict=True):
        yield f"as {name}: {_shown(found)}, reported {found['measured']['samples_per_sec']:.0f}/s, judged {rate:.0f}/s"


def ranks(seed: int) -> Iterator[str]:
    """Two ranks of real training, with the settings found for one rank and for two."""
    config = cases(seed)["cpu-training"].but(decoded=True).config()
    results = {"one rank": tuners.autotune(config), "two ranks": tuners.autotune(config, "--ranks", "2")}
    rates: dict[str, list[float]] = {name: [] for name in results}
    launcher = ["torchrun", "--nproc-per-node", "2", "--master-addr", "127.0.0.1", *_script(seed, "cpu-training")]
    for name in [*results, *reversed(results)]:
        rates[name].append(float(tuners.timed([*launcher, _shown(results[name])], ".")[0]))
    for name, found in results.items():
        yield f"tuned for {name}: {_shown(found)}, {statistics.fmean(rates[name]):.0f} samples/s on two ranks"


def overhead(seed: int) -> Iterator[str]:
    """What training pays for autotune, beside `import torch`."""
    program = (
        "from time import perf_counter as now; a = now(); import torch; b = now(); import autotune; c = now();"
        "autotune.load_tuned_loader([0], config='recipes/quickstart'); print((c - b) / (b - a), (now() - b) / (b - a))"
    )
    command = [sys.executable, "-W", "ignore", "-c", program]
    runs = [subprocess.check_output(command, cwd=tuners.ROOT, text=True).split() for _ in range(7)]
    imported, loaded = (statistics.median(float(run[column]) for run in runs) for column in (0, 1))
    yield f"import autotune adds {imported:.1%}; with load_tuned_loader(), {loaded:.1%}"


TARGETS = {
    each.__name__: each for each in (false_claims, scale, slow, budget, script, ranks, overhead, guard, trainers)
}
