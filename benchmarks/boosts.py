"""The boosted loader against the best plain DataLoader of a sweep, and what each boost adds."""

import importlib.util
import itertools
import json
import statistics
from collections.abc import Iterator
from typing import Any

import psutil
from torch.utils.data import DataLoader

from autotune.config.settings import Settings, with_knobs
from autotune.loading.boosts import install_boosts
from benchmarks import spdl_peer, tuners
from benchmarks.cases import Case, cases
from benchmarks.judge import CORES, Judge, Pick, Rival


def _chosen(seed: int, names: list[str]) -> list[Case]:
    """The torchvision pipeline is left out where that is not installed."""
    listed = [case for case in cases(seed).values() if (case.name in names if names else case.for_boosts)]
    return [case for case in listed if case.name != "torchvision" or importlib.util.find_spec("torchvision")]


def _memory(loader: DataLoader) -> float:
    """MB that its workers add, with shared pages counted once."""

    def used() -> int:
        return sum(each.memory_full_info().pss for each in (psutil.Process(), *psutil.Process().children()))

    before, batches = used(), iter(loader)
    for _ in itertools.islice(batches, 2 * loader.num_workers):
        pass
    return (used() - before) / 2**20


def _under_run(case: Case, seed: int, folder: str, best: Pick) -> float:
    script = ["python", tuners.SCRIPT, case.name, str(seed), str(case.baseline["batch_size"])]
    commands = {"run": ["autotune", "run", "--", *script], "plain": [*script, json.dumps(best)]}
    rates: dict[str, list[float]] = {name: [] for name in commands}
    for name in ("run", "plain", "plain", "run"):
        rates[name].append(float(tuners.timed(commands[name], folder)[0]))
    return statistics.geometric_mean(rates["run"]) / statistics.geometric_mean(rates["plain"])


def boosts(seed: int, names: list[str]) -> Iterator[str]:
    for case in _chosen(seed, names):
        judge = Judge(case, 1.5)
        best, _ = judge.sweep()
        with tuners.searched(case.config(), "--seed", str(seed)) as (found, folder):
            ours, peer = tuners.tuned_loader(judge, folder), spdl_peer.best(judge)
            plain, boosted, *others = judge.interleaved([best, ours, *(peer[1:] if peer else ())], 3)
            line = f"{case.name}: {boosted / plain:.2f}x by load_tuned_loader(), "
            line += f"{_under_run(case, seed, folder, best):.2f}x under run, of {plain:,.0f}/s with "
            reported = found["measured"]["samples_per_sec"]
            line += f"{best['num_workers']} workers; reported over judged {reported / boosted:.2f}"
            line += f"; SPDL with {peer[0]} {others[0] / plain:.2f}x" if peer else ""
            if "fetch_threads" in case.search:
                line += f"; {_memory(ours()):.0f} MB against {_memory(judge.loader(best)):.0f} MB"
        seconds = f"{found['wall']:.0f} s, {found['wall'] / (found['wall'] - found['boost_seconds']):.2f}x that without"
        yield f"{line}; search {seconds}; {found.get('boost')}"


def each_boost(seed: int, names: list[str]) -> Iterator[str]:
    """The rate with all of the workers' boosts over that with one left out, with a worker for each core."""
    every = {"handover": "pooled", "heap": "kept", "collector": "frozen"}
    install_boosts()

    def rival(judge: Judge, **on: Any) -> Rival:
        settings = with_knobs(Settings(CORES, judge.case.baseline["batch_size"], worker_threads=1), **on)
        arguments = settings.loader_kwargs(shuffle=True, **judge.case.loader_arguments())
        return lambda: DataLoader(judge.dataset, **arguments)

    for case in _chosen(seed, names or ["detection", "jpeg-224", "text", "rows", "cpu-training"]):
        judge = Judge(case, 1.2)
        rivals = [rival(judge, **every), *(rival(judge, **every | {name: None}) for name in every)]
        whole, *rates = judge.interleaved(rivals, 3)
        yield f"{case.name}: " + ", ".join(
            f"{name} {whole / rate:.2f}x" for name, rate in zip(every, rates, strict=True)
        )
