"""`autotune search`."""

import dataclasses
import json
import shlex
import sys
from pathlib import Path
from typing import Any

import typer

from autotune.api.searches import search_and_save
from autotune.cli.init import save_command
from autotune.config.errors import ConfigError
from autotune.config.knobs import KNOBS
from autotune.config.settings import Settings, describe_knobs, knob_values, with_knobs
from autotune.config.train_config import DEFAULT_NAME, Config, load_config
from autotune.profiles import machine


def search(
    path: str | None,
    command: list[str],
    budget: str | None,
    seed: int,
    ranks: int | None,
    *,
    as_json: bool,
    dry_run: bool,
    fresh: bool,
    allow_writes: bool,
    replace: bool,
    exact: bool,
    cache: str | None,
    verbose: bool,
) -> None:
    """Run a search, or with `dry_run` only describe it, and print the result."""
    if replace and not command:
        raise ConfigError("--replace needs the new command: autotune search --replace -- python train.py ARGS")
    if command and (done := save_command(Path(path := path or DEFAULT_NAME), command, replace=replace)):
        print(done, file=sys.stderr)
    config = load_config(path).with_flags(exact=exact, cache=cache)
    config.check_references()
    for warning in config.warnings():
        print(f"warning: {warning}", file=sys.stderr)
    from autotune.report import terminal
    from autotune.search.run import WRITES_WARNING, SearchOptions, needs_consent

    options = dataclasses.replace(SearchOptions.parse(budget, seed, ranks), resume=not fresh, allow_writes=allow_writes)
    if dry_run:
        _dry_run(config, options.ranks, options.budget or config.budget, as_json)
        return
    if not allow_writes and needs_consent(config) and sys.stdin.isatty():
        typer.confirm(f"{WRITES_WARNING}\nStart it?", abort=True, err=True)
        options = dataclasses.replace(options, allow_writes=True)
    try:
        with terminal.TerminalProgress(is_script=bool(config.command)).showing() as progress:
            outcome = search_and_save(config, options, progress)
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes the search.", file=sys.stderr)
        raise typer.Exit(130) from None
    if as_json:
        print(json.dumps(terminal.outcome_document(outcome), indent=2))
    else:
        terminal.print_outcome(config, outcome, is_verbose=verbose)


def _dry_run(config: Config, ranks: int, budget: float, as_json: bool) -> None:
    """Print the machine and the search space, without running any of the user's code."""
    from autotune.measure.evidence import build_space
    from autotune.measure.records import Workload
    from autotune.measure.usage import resources

    here, node = machine.detect(ranks), resources(ranks)
    baseline = with_knobs(Settings(), **config.baseline | config.fixed)
    workload = Workload(here, node, baseline, tuple(KNOBS), can_pin=here.gpu is not None)
    space = build_space(config.candidates, workload, exact=config.exact)
    memory = {"memory_free_mb": node.memory_free, "shared_memory_free_mb": node.shared_memory_free}
    free = {name: count and count // 2**20 for name, count in memory.items()}
    offered = {name: choice.values for name, choice in config.choices.items()}
    if as_json:
        known = None if config.command else knob_values(baseline)
        document = {
            "machine": dataclasses.asdict(here),
            "baseline": known,
            "space": space.options,
            "budget": budget,
        }
        print(json.dumps(document | free | {"searched": space.searched, "choices": offered}, indent=2))
        return
    shared = "" if node.shared_memory_free is None else f", {free['shared_memory_free_mb']:,} MB of shared memory"
    print(f"Machine: {here}\nFree: {free['memory_free_mb']:,} MB of memory{shared}")
    given = describe_knobs(config.baseline | config.fixed) or "torch's defaults"
    print(f"Baseline: {'the loader that the script builds' if config.command else given}")
    print(f"Budget: {budget:g} s\nSpace, before the dataset and the memory narrow it:")
    for knob, options in space.options.items():
        print(f"  {knob}: {_listed(options) if knob in space.searched or knob in config.fixed else 'not searched'}")
    for name, choice in config.choices.items():
        print(f"  choice {name}: {', '.join('null' if text is None else shlex.quote(text) for text in choice.texts)}")


def _listed(options: tuple[Any, ...]) -> str:
    return f"{options[0]} to {options[-1]}" if len(options) > 8 else ", ".join(map(str, options))
