"""The parts of the benchmark that need no GPU."""

import argparse
import functools
import json
import os

from benchmarks import (
    accelerator,
    boosts,
    busy,
    cache,
    cache_peers,
    cache_runs,
    causes,
    choices,
    compare,
    live,
    queueing,
    real_libraries,
    simulated,
    targets,
    watching,
)
from benchmarks.accelerator import build

_BY_CASE = {
    part.__name__: part
    for part in (
        boosts.boosts,
        boosts.each_boost,
        cache.cache,
        cache.cache_limits,
        cache.cache_hits,
        cache_peers.cache_peers,
        cache_runs.cache_exact,
        cache_runs.cache_ranks,
        live.live,
        live.slowing,
        causes.diagnosis,
        busy.busy,
        busy.busy_trainers,
        causes.busy_diagnosis,
        choices.choices,
        queueing.queueing,
        real_libraries.libraries,
    )
}
_OF_WATCHING = {part.__name__: part for part in (watching.watching, watching.long_run, watching.checks, watching.leaks)}
_WITHOUT_ACCELERATOR = ("cache", "libraries", "busy_trainers")
PARTS = ("compare", *_BY_CASE, *_OF_WATCHING, *targets.TARGETS, "simulated", "calibration", "simulator_check")


def run(arguments: argparse.Namespace) -> None:
    chosen = arguments.parts or (["compare"] if arguments.quick else PARTS)
    for part in sorted(chosen, key=lambda part: not part.startswith(_WITHOUT_ACCELERATOR)):
        if accelerator.is_simulated() and not part.startswith(_WITHOUT_ACCELERATOR):
            os.environ.update(build.environment())  # so that this process and its searches are on the same machine
            accelerator.device()
        print(f"\n## {part}", flush=True)
        if part == "compare":
            _compare(arguments)
            continue
        if part in _BY_CASE:
            run = functools.partial(_BY_CASE[part], names=arguments.cases)
        else:
            run = (targets.TARGETS | _OF_WATCHING).get(part) or getattr(simulated, part)
        for seed in arguments.seeds:
            for line in run(seed):
                print(line, flush=True)


def _compare(arguments: argparse.Namespace) -> None:
    rows = []
    for row in compare.run(arguments.seeds, arguments.cases, arguments.quick, arguments.earlier):
        rows.append(row)
        print(f"{row['case']}: {row['share']['autotune']:.2f} in {row['seconds']['autotune']:.0f} s", flush=True)
        if arguments.save:
            arguments.save.write_text("".join(json.dumps(each) + "\n" for each in rows))
    print(compare.table(rows))
    if arguments.plot:
        compare.plot(rows, arguments.plot)
