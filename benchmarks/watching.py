"""What following a run costs: the time for each batch beside TraceML's, its checks, and what a long run leaks."""

import contextlib
import gc
import importlib.util
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
from torch.utils.data import DataLoader

import autotune
from autotune.config.settings import with_knobs
from benchmarks import tuners
from benchmarks.cases import cases

_SCRIPT = str(Path(__file__).with_name("empty_loop.py"))
_MINUTE = 60
_BATCHES, _LONG_RUN, _CHANGES = 50_000, 10**7, 1000


def _figures(command: list[str]) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        lines = tuners.timed(command, folder)[0].splitlines()
    return [float(word) for word in next(line for line in lines if line.startswith("figures")).split()[1:]]


def watching(seed: int) -> Iterator[str]:
    script = [_SCRIPT, str(_BATCHES)]
    commands = {mode: ["autotune", "run", mode, "--", "python", *script] for mode in ("--watch", "--live")}
    if importlib.util.find_spec("traceml_ai"):
        commands["TraceML"] = ["traceml", "run", _SCRIPT, "--mode=summary", "--args", str(_BATCHES // 10), "traceml"]
    costs: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(3):
        plain = _figures(["python", *script])[0]
        for name, command in commands.items():
            costs[name].append(_figures(command)[0] - plain)
    yield "For each batch: " + ", ".join(f"{name} {statistics.median(each):.1f} µs" for name, each in costs.items())


def long_run(seed: int) -> Iterator[str]:
    _, early, late = _figures(["autotune", "run", "--watch", "--", "python", _SCRIPT, str(_LONG_RUN)])
    yield f"Memory after a tenth of {_LONG_RUN:,} batches: {early:.1f} MB; after all: {late:.1f} MB"


def checks(seed: int) -> Iterator[str]:
    """The time that audits and looks at the dataset take from a tuned loop, once its first minute is over."""
    case = cases(seed)["latency"]
    step, began, marks = case.make_step(), time.perf_counter(), []
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        batches = iter(autotune.live(DataLoader(case.make_dataset(), 16, shuffle=True)))
        for batch in batches:
            step(batch)
            if time.perf_counter() - began > _MINUTE * (len(marks) + 1):
                marks.append((time.perf_counter(), batches._feed.evidence.seconds, batches._feed.auditor.count))
                if len(marks) == 2:
                    break
    seconds, checking, audits = (after - before for before, after in zip(*marks, strict=True))
    yield f"Checks took {checking / seconds:.2%} of the second minute, with {audits} audits"


def leaks(seed: int) -> Iterator[str]:
    """The settings are changed by hand, and every tenth change has a worker killed."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        batches = iter(autotune.live(DataLoader(range(10**6), None)))
        feed, count = batches._feed, 0
        feed.fixed_because, feed.evidence.is_gathered = "The benchmark steers.", True
        feed.evidence.check_sampler(feed.loader, 10)

        def change(times: int) -> str:
            nonlocal count
            for number in range(times + 1):
                workers = 1 + number % 4 if number < times else 0
                feed.wanted = with_knobs(feed.baseline, num_workers=workers, handover="pooled" * (number % 3 == 0))
                for step in range(12):
                    assert next(batches) == count
                    count += 1
                    if number % 10 == 9 and step == 9:
                        multiprocessing.active_children()[0].kill()
            gc.collect()
            time.sleep(0.5)
            me = psutil.Process()
            held = f"{len(multiprocessing.active_children())} workers, {me.num_fds()} descriptors"
            return f"{held}, {me.num_threads()} threads, {me.memory_info().rss / 2**20:.0f} MB"

        yield f"After 20 changes: {change(20)}"
        yield f"After {_CHANGES:,} more: {change(_CHANGES)}; all {count:,} batches came in order"
