"""The commands' arguments, and the exit status."""

import enum
import io
import json
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from autotune.config import values
from autotune.config.environment import LIVE, WATCH
from autotune.config.errors import AutotuneError, ConfigError
from autotune.config.files import display_path, write_atomically
from autotune.config.run_folders import run_folders
from autotune.config.settings import cache_argument
from autotune.config.train_config import DEFAULT_NAME, Config, load_config, optional_config
from autotune.profiles.storage import config_of_profiles, profile_folder

app = typer.Typer(
    help="Find the fastest safe DataLoader settings for this machine, and learn why training is slow.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigPath = Annotated[
    str | None, typer.Argument(metavar="[CONFIG]", help=f"Default: $AUTOTUNE_CONFIG, else {DEFAULT_NAME}.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Exact = Annotated[bool, typer.Option("--exact", help="Leave every batch and every random number as they are.")]
Cache = Annotated[
    str | None,
    typer.Option(
        metavar="off|files|all",
        help="What later epochs take from memory: what libraries read from files (the default), or also your own code.",
    ),
]
Ranks = Annotated[int | None, typer.Option(min=1, help="Ranks on this node.")]
Style = enum.Enum("Style", {name: name for name in ("hf", "timm", "hydra", "env", "json")})  # type: ignore[misc]


@app.command(short_help="Run trials and write this machine's profile.")
def search(
    context: typer.Context,
    config: ConfigPath = None,
    budget: Annotated[str | None, typer.Option(metavar="TIME", help="An upper limit, such as 90s or 2m.")] = None,
    seed: Annotated[int, typer.Option(help="Seeds the sampler and the order of the samples.")] = 0,
    ranks: Ranks = None,
    as_json: AsJson = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the machine and the space; run nothing.")] = False,
    fresh: Annotated[bool, typer.Option("--fresh", help="Do not resume an interrupted search.")] = False,
    allow_writes: Annotated[
        bool, typer.Option("--allow-writes", help="Start a script even where your files cannot be guarded.")
    ] = False,
    exact: Exact = False,
    cache: Cache = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace the config's command with the one given.")
    ] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Also print the settings that were ruled out, and all caveats.")
    ] = False,
) -> None:
    """Run trials and write this machine's profile. For a script: search -- python train.py ARGS"""
    from autotune.cli import search as command

    flags = {"dry_run": dry_run, "fresh": fresh, "allow_writes": allow_writes, "replace": replace, "exact": exact}
    scope = cache_argument(cache, "--cache")
    command.search(config, context.obj, budget, seed, ranks, as_json=as_json, cache=scope, verbose=verbose, **flags)


@app.command()
def init(config: Annotated[Path, typer.Argument()] = Path(DEFAULT_NAME), as_json: AsJson = False) -> None:
    """Write a short config to fill in."""
    from autotune.cli.init import write_template

    write_template(config)
    _result(as_json, {"config": str(config)}, f"Wrote {config}. Fill it in, then run: autotune search {config}")


@app.command()
def show(config: ConfigPath = None, as_json: AsJson = False) -> None:
    """Print this machine's profile, and compare all machines'."""
    from autotune.cli import show as command

    command.show(_with_files(config), as_json)


@app.command()
def check(
    config: ConfigPath = None,
    machine: Annotated[
        list[str] | None, typer.Option(help="Only profiles with this in their name must be fresh.")
    ] = None,
    measure: Annotated[bool, typer.Option("--measure", help="Also time this machine's profile.")] = False,
    as_json: AsJson = False,
) -> None:
    """Fail if there is no profile, or one is invalid or stale. For CI and pre-commit."""
    from autotune.cli import check as command

    parsed = load_config(config) if measure else config_of_profiles(config)
    raise typer.Exit(command.check(parsed, machine or (), measure, as_json))


@app.command(short_help="Write an HTML page of the last search or run.")
def report(
    config: ConfigPath = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Default: autotune-report.html beside the config.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write an offline HTML page of the last search, live run or watched run."""
    from autotune.report.page import render
    from autotune.report.storage import latest_result

    parsed = optional_config(config)
    file = (output or parsed.folder / "autotune-report.html").absolute()
    path = display_path(file)
    try:
        write_atomically(file, render(latest_result(parsed)))
    except OSError as error:
        raise AutotuneError(f"{path}: cannot be written: {error.strerror}.") from None
    _result(as_json, {"report": path}, f"Wrote {path}")


@app.command()
def export(
    config: ConfigPath = None,
    style: Annotated[Style, typer.Option("--format", help="Whose arguments to print.")] = Style["json"],
    prefix: Annotated[str, typer.Option(help="For hydra: the config group that holds the loader's keys.")] = "data",
    ranks: Ranks = None,
    as_json: AsJson = False,
) -> None:
    """Print this machine's tuned settings as another tool's arguments."""
    from autotune.cli import export as command

    command.export(_with_files(config), style.value, prefix, ranks, as_json)


@app.command(short_help="Train with the profile, or tune while training (--live).")
def run(
    context: typer.Context,
    config: ConfigPath = None,
    live: Annotated[bool, typer.Option("--live", help="Tune while it trains. Needs no config and no search.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Change nothing, and say where the time went.")] = False,
    exact: Exact = False,
    cache: Cache = None,
    budget: Annotated[
        str | None, typer.Option(metavar="TIME", help="With --live: tune for this long, and then only watch.")
    ] = None,
) -> None:
    """Run a script with the profile applied, or tune it as it trains: run --live -- python train.py ARGS"""
    from autotune.cli import run as command

    if live and watch:
        raise ConfigError("--live changes settings and --watch does not. Give one of them.")
    if not live and cache is not None:
        raise ConfigError("--cache goes with --live. For a profile, put 'cache:' under 'search:'.")
    if not live and (exact or budget is not None):
        hint = " For a profile, put 'exact: true' under 'search:'." if exact and not watch else ""
        raise ConfigError(f"{'--exact' if exact else '--budget'} goes with --live.{hint}")
    try:
        with values.under("--budget"):
            seconds = None if budget is None else values.duration(budget)
    except values.Invalid as error:
        raise ConfigError(str(error)) from None
    mode, parsed = (
        LIVE if live else WATCH,
        optional_config(config).with_flags(exact=exact, cache=cache_argument(cache, "--cache")),
    )
    command.run(parsed, context.obj, mode if live or watch else "", seconds)


def _with_files(given: str | None) -> Config:
    """Load the config for a command that reads profiles or records. A live or watched run leaves those without one."""
    config = optional_config(given)
    return config if profile_folder(config).exists() or run_folders(config) else load_config(given)


def _result(as_json: bool, document: dict[str, Any], line: str) -> None:
    print(json.dumps(document) if as_json else line)


def _terminate(number: int, frame: object) -> None:
    """Exit on SIGTERM by unwinding, so that the host is ended on the way."""
    sys.exit(128 + number)


class _TolerantOutput(io.FileIO):
    """Output whose reader may leave, as `head` does. The work goes on, and its exit status stays true."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def _tolerant(stream: Any) -> Any:
    """Return a standard stream that survives a closed pipe and text that its encoding lacks."""
    if stream and not stream.isatty():
        raw = io.BufferedWriter(_TolerantOutput(stream.fileno(), "w", closefd=False))
        stream = io.TextIOWrapper(raw, stream.encoding, line_buffering=True)
    stream = stream or io.TextIOWrapper(io.BytesIO())  # it was closed before the start
    stream.reconfigure(errors="backslashreplace")
    return stream


def main() -> None:
    """Run the `autotune` command. What follows `--` is the user's command, which typer never sees."""
    words = sys.argv[1:]
    takes_command = words[:1] in (["search"], ["run"])
    split = words.index("--") if takes_command and "--" in words else len(words)
    signal.signal(signal.SIGTERM, _terminate)
    sys.stdout, sys.stderr = _tolerant(sys.stdout), _tolerant(sys.stderr)
    try:
        if takes_command and any(word.endswith(".py") for word in words[:split]):
            raise ConfigError(f"put -- before your command, as in: autotune {words[0]} -- python train.py ARGS")
        app(words[:split], prog_name="autotune", obj=words[split + 1 :])
    except AutotuneError as error:
        status = 2 if isinstance(error, ConfigError) else 1
        print(f"error: {error}", file=sys.stderr)
        if "--json" in words[:split]:
            print(json.dumps({"error": str(error), "status": status}))
        sys.exit(status)
