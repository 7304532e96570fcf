"""Run the benchmark. Use an otherwise idle machine."""

import argparse
import functools
import json
from pathlib import Path

from benchmarks import boosts, causes, choices, compare, gpu, live, simulated, targets, watching

_BY_CASE = {
    part.__name__: part
    for part in (boosts.boosts, boosts.each_boost, live.live, live.slowing, causes.diagnosis, choices.choices)
}
_OF_WATCHING = {part.__name__: part for part in (watching.watching, watching.long_run, watching.checks, watching.leaks)}
PARTS = ("compare", *_BY_CASE, *_OF_WATCHING, *targets.TARGETS, "simulated", "calibration", "simulator_check")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(PARTS)}; default: all. Or: gpu")
    parser.add_argument("--dry-run", action="store_true", help="take the steps of `gpu` on the CPU, with a tiny model")
    parser.add_argument("--quick", action="store_true", help="only autotune against the sweep, with shorter runs")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1], help="rescale the workloads' costs")
    parser.add_argument("--cases", nargs="+", default=[], help="only these workloads")
    parser.add_argument("--save", type=Path, help="write the comparison's rows here, as JSON lines")
    parser.add_argument("--earlier", type=Path, help="a folder with another version's package, to run beside this one")
    parser.add_argument("--plot", help="write the comparison's plot here")
    arguments = parser.parse_args()
    if arguments.parts == ["gpu"]:
        for line in gpu.gpu(dry=arguments.dry_run):
            print(line, flush=True)
        return
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown part: {', '.join(unknown)}")
    for part in arguments.parts or (["compare"] if arguments.quick else PARTS):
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


if __name__ == "__main__":
    main()
