"""Every tuner's pick against the sweep's best, timed by the judge."""

import contextlib
import math
import statistics
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks import tuners
from benchmarks.cases import Case, cases
from benchmarks.judge import Judge

TUNERS = ("autotune", "unboosted", "earlier", "loadtune", "loadtune --fast", "Optuna TPE")
TUNERS += ("Lightning's rule", "torch defaults")
_EARLIER_LIMIT = 180  # seconds; a release that cannot tune a loop may never end


def run_case(case: Case, seed: int, quick: bool, earlier: Path | None) -> dict[str, Any]:
    """One row. `earlier` holds another version's `autotune` package, which is run beside this one."""
    judge = Judge(case, seconds=1.0 if quick else 1.6)
    judge.cool()
    with contextlib.ExitStack() as folders:
        found, folder = folders.enter_context(tuners.searched(tuners.config_of(case, seed), "--seed", str(seed)))
        script = ["python", tuners.SCRIPT, case.name, str(seed), str(found["settings"]["batch_size"])]
        found["runs"] = [float(tuners.timed(["autotune", "run", "--", *script], folder)[0]) for _ in range(2)]
        searches = {"autotune": (found, folder)}
        if earlier:
            judge.cool()
            search = tuners.searched(
                tuners.config_of(case, seed), "--seed", str(seed), source=earlier, limit=_EARLIER_LIMIT
            )
            with contextlib.suppress(RuntimeError, subprocess.TimeoutExpired):
                searches["earlier"] = folders.enter_context(search)
        return _row(judge, seed, quick, searches, has_earlier=bool(earlier))


def _row(
    judge: Judge, seed: int, quick: bool, searches: dict[str, tuple[Any, str]], *, has_earlier: bool
) -> dict[str, Any]:
    """Judge the picks. `searches` has each version's result, and the folder with its profile."""
    case, found = judge.case, searches["autotune"][0]
    picks = {name: tuners.pick_of(case, result) for name, (result, _) in searches.items()}
    seconds = {name: result["wall"] for name, (result, _) in searches.items()}
    if has_earlier and "earlier" not in searches:
        picks["earlier"], seconds["earlier"] = case.baseline, math.nan
    if not quick and not case.loop:
        for name, flags in (("loadtune", ()), ("loadtune --fast", ("--fast",))):
            judge.cool()
            picks[name], seconds[name] = tuners.loadtune(case, *flags)
        picks["Optuna TPE"] = tuners.plain_tpe(judge, found["wall"], seed)
        picks |= {"Lightning's rule": tuners.lightning_rule(), "torch defaults": {}}
    best, fewest = judge.sweep()
    rivals: dict[str, Any] = picks | {name: tuners.result_to_time(judge, *each) for name, each in searches.items()}
    if "boost" in found:
        rivals["unboosted"] = picks["autotune"]
    top, *rates = judge.interleaved([best, *rivals.values()], 3)
    shares = {name: rate / top for name, rate in zip(rivals, rates, strict=True)}
    seconds["unboosted"] = found["wall"] - found["boost_seconds"]
    measured = found["measured"]
    whole = len(judge.dataset) / measured["epoch_seconds"] if case.loop == "validate" else None
    return {
        "case": case.name,
        "seed": seed,
        "best": best,
        "fewest_workers": fewest,
        "picks": picks,
        "share": {"unboosted": shares["autotune"]} | shares,
        "seconds": seconds,
        "reported_over_run": (whole or measured["samples_per_sec"]) / statistics.geometric_mean(found["runs"]),
        "run_over_run": max(found["runs"]) / min(found["runs"]),
        "bottleneck": measured["bottleneck"],
        "planted": case.bottlenecks,
        "search": found,
    }


def run(seeds: Iterable[int], names: list[str], quick: bool, earlier: Path | None) -> Iterable[dict[str, Any]]:
    for seed in seeds:
        for case in cases(seed).values():
            if case.name in names if names else not case.for_boosts:
                yield run_case(case, seed, quick, earlier)


def table(rows: list[dict[str, Any]]) -> str:
    names = [name for name in TUNERS if any(name in row["share"] for row in rows)]

    def cell(row: dict[str, Any], name: str) -> str:
        time = f" in {row['seconds'][name]:.0f} s" if name in row["seconds"] else ""
        return f"{row['share'][name]:.2f}{time}" if name in row["share"] else ""

    lines = [["Workload", *names, "Workers (fewest)", "Reported over run (run over run)"], ["---"] * (len(names) + 3)]
    for row in rows:
        workers = f"{row['picks']['autotune']['num_workers']} ({row['fewest_workers']})"
        reported = f"{row['reported_over_run']:.2f} ({row['run_over_run']:.2f})"
        lines.append([row["case"], *(cell(row, name) for name in names), workers, reported])
    for label, pool in (("Geometric mean", statistics.geometric_mean), ("Median", statistics.median), ("Worst", min)):
        pooled = (pool([row["share"][name] for row in rows if name in row["share"]]) for name in names)
        lines.append([label, *(f"{each:.2f}" for each in pooled), "", ""])
    planted = [row["bottleneck"] in row["planted"] for row in rows if row["planted"]]
    named = f"\n\nPlanted bottleneck named: {sum(planted)} of {len(planted)}."
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + named


def plot(rows: list[dict[str, Any]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    quality, time = figure.subplots(1, 2, width_ratios=[3, 2])
    for axes, key in ((quality, "share"), (time, "seconds")):
        for name in (name for name in TUNERS if name in rows[0][key]):
            values = [row[key][name] for row in rows if name in row[key]]
            middle = statistics.geometric_mean(values) if key == "share" else statistics.fmean(values)
            axes.barh(name, middle, color="#1f6feb" if name == "autotune" else "#c9d1d9")
            axes.scatter(values, [name] * len(values), color="#24292f", s=9, zorder=3)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    quality.set_xlabel("rate of the pick over the sweep's best (bar: geometric mean; dots: workloads)")
    time.set_xlabel("seconds to tune (bar: mean)")
    figure.savefig(path, dpi=110)
