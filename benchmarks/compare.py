"""Every tuner's pick against the sweep's best, timed by the judge."""

import statistics
from collections.abc import Iterable
from typing import Any

from benchmarks import tuners
from benchmarks.cases import Case, cases
from benchmarks.judge import Judge

TUNERS = ("autotune", "loadtune", "loadtune --fast", "Optuna TPE", "Lightning's rule", "torch defaults", "baseline")


def run_case(case: Case, seed: int, quick: bool, earlier: dict[str, Any] | None) -> dict[str, Any]:
    """One row. The peers' picks and times come from an `earlier` one if there is one; all picks are timed anew."""
    judge = Judge(case, seconds=1.0 if quick else 1.6)
    judge.cool()
    found = tuners.autotune(case.config(), "--seed", str(seed))
    afterwards = judge.interleaved([found["settings"]], 1 if quick else 2)[0]
    picks, seconds = {"autotune": found["settings"]}, {"autotune": found["wall"]}
    if earlier:
        picks, seconds = earlier["picks"] | picks, earlier["seconds"] | seconds
    elif not quick:
        for name, flags in (("loadtune", ()), ("loadtune --fast", ("--fast",))):
            judge.cool()
            picks[name], seconds[name] = tuners.loadtune(case, *flags)
        picks["Optuna TPE"] = tuners.plain_tpe(judge, found["wall"], seed)
        picks |= {"Lightning's rule": tuners.lightning_rule(), "torch defaults": {}, "baseline": case.baseline}
    best, fewest = judge.sweep()
    top, *rates = judge.interleaved([best, *picks.values()], 2 if quick else 3)
    return {
        "case": case.name,
        "seed": seed,
        "best": best,
        "fewest_workers": fewest,
        "picks": picks,
        "share": {name: rate / top for name, rate in zip(picks, rates, strict=True)},
        "seconds": seconds,
        "reported_over_judged": found["measured"]["samples_per_sec"] / afterwards,
        "bottleneck": found["measured"]["bottleneck"],
        "planted": case.bottlenecks,
        "search": found,
    }


def run(seeds: Iterable[int], names: list[str], quick: bool, peers: list[dict[str, Any]]) -> Iterable[dict[str, Any]]:
    earlier = {(row["case"], row["seed"]): row for row in peers}
    for seed in seeds:
        for case in cases(seed).values():
            if not names or case.name in names:
                yield run_case(case, seed, quick, earlier[case.name, seed] if peers else None)


def table(rows: list[dict[str, Any]]) -> str:
    names = [name for name in TUNERS if name in rows[0]["share"]]
    timed = list(rows[0]["seconds"])
    lines = [["Workload", "Seed", *names, *(f"{name}, s" for name in timed), "Workers (fewest)"]]
    lines.append(["---"] * len(lines[0]))
    for row in rows:
        shares, seconds = [f"{row['share'][n]:.2f}" for n in names], [f"{row['seconds'][n]:.0f}" for n in timed]
        workers = f"{row['picks']['autotune']['num_workers']} ({row['fewest_workers']})"
        lines.append([row["case"], str(row["seed"]), *shares, *seconds, workers])
    means = [f"{statistics.geometric_mean(row['share'][name] for row in rows):.3f}" for name in names]
    totals = [f"{sum(row['seconds'][name] for row in rows):.0f}" for name in timed]
    lines.append(["Geometric mean, total", "", *means, *totals, ""])
    errors = [abs(row["reported_over_judged"] - 1) for row in rows]
    planted = [row["bottleneck"] in row["planted"] for row in rows if row["planted"]]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + (
        f"\n\nReported rate against the judge's: {statistics.median(errors):.1%} off at the median, "
        f"{max(errors):.1%} at worst. Planted bottleneck named: {sum(planted)} of {len(planted)}."
    )


def plot(rows: list[dict[str, Any]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    quality, time = figure.subplots(1, 2, width_ratios=[3, 2])
    for axes, key in ((quality, "share"), (time, "seconds")):
        for name in (name for name in TUNERS if name in rows[0][key]):
            values = [row[key][name] for row in rows]
            middle = statistics.geometric_mean(values) if key == "share" else statistics.fmean(values)
            axes.barh(name, middle, color="#1f6feb" if name == "autotune" else "#c9d1d9")
            axes.scatter(values, [name] * len(values), color="#24292f", s=9, zorder=3)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    quality.set_xlabel("rate of the pick over the sweep's best (bar: geometric mean; dots: workloads)")
    time.set_xlabel("seconds to tune (bar: mean)")
    figure.savefig(path, dpi=110)
