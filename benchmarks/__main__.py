"""Run the benchmark. Use an otherwise idle machine."""

import argparse
from pathlib import Path

from benchmarks import wheels


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help="as in docs/benchmark.md; default: all. Or: wheels, or gpu")
    parser.add_argument("--dry-run", action="store_true", help="run `gpu` on the simulated accelerator")
    parser.add_argument("--quick", action="store_true", help="only autotune against the sweep, with shorter runs")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1], help="rescale the workloads' costs")
    parser.add_argument("--cases", nargs="+", default=[], help="only these workloads, or these parts of `gpu`")
    parser.add_argument("--save", type=Path, help="write the comparison's rows or the results of `gpu` here")
    parser.add_argument("--earlier", type=Path, help="a folder with another version's package, to run beside this one")
    parser.add_argument("--plot", help="write the comparison's plot here")
    arguments = parser.parse_args()
    # The first two must start where only torch is installed, so nothing else is imported before them.
    if arguments.parts == ["wheels"]:
        wheels.gather()
    elif arguments.parts == ["gpu"]:
        with wheels.unpacked():
            from benchmarks import gpu

            gpu.run(arguments.cases, arguments.save or Path("gpu-results.txt"), dry=arguments.dry_run)
    else:
        from benchmarks import parts

        if unknown := set(arguments.parts) - set(parts.PARTS):
            parser.error(f"unknown part: {', '.join(unknown)}. There are: {', '.join(parts.PARTS)}")
        parts.run(arguments)


if __name__ == "__main__":
    main()
