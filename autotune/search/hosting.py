"""Get a runner for a config, after every check that needs no process."""

import contextlib
import dataclasses
from collections.abc import Iterator

from autotune.config import values
from autotune.config.errors import ConfigError, WorkloadError, workload_error
from autotune.config.train_config import Config, display_path
from autotune.guard.planner import are_files_safe, is_guard_off
from autotune.hosts.manager import HostManager
from autotune.hosts.runner import HostRunner
from autotune.measure.records import Failure, Workload
from autotune.search.journal import RunFolder
from autotune.search.runner import Progress

FILES_ARE_SAFE = (
    "Your files are safe: the kernel keeps the script from changing them. Databases and services over the network "
    "are not guarded."
)
WRITES_WARNING = (
    "The command runs for real, and this system cannot guard your files. What Python, torch and safetensors write is "
    "diverted, but other native code and other programs can change any file."
)
TRIALS_SECONDS = 45  # what the trials of a quick workload need


@dataclasses.dataclass(frozen=True)
class SearchOptions:
    budget: float | None = None
    seed: int = 0
    ranks: int = 1
    resume: bool = True
    allow_writes: bool = False

    @classmethod
    def given(cls, budget: float | str | None, seed: int, ranks: int | None) -> "SearchOptions":
        try:
            with values.under("budget"):
                seconds = None if budget is None else values.duration(budget)
            with values.under("ranks"):
                count = 1 if ranks is None else values.whole(ranks, least=1)
            with values.under("seed"):
                return cls(seconds, values.whole(seed) % 2**32, count)
        except values.Invalid as error:
            raise ConfigError(str(error)) from None


def needs_consent(config: Config) -> bool:
    is_settled = is_guard_off(config) or config.has_placeholder("scratch") or config.allow_writes
    return not is_settled and not are_files_safe(config)


@contextlib.contextmanager
def hosted(config: Config, options: SearchOptions, progress: Progress) -> Iterator[tuple[HostRunner, RunFolder]]:
    config.check_references()
    if config.command and options.ranks > 1:
        raise ConfigError(f"--ranks is for 'dataset' configs. Put the launcher in the command of {config.shown}.")
    if needs_consent(config) and not options.allow_writes:
        raise ConfigError(
            f"{config.shown}: command: has no {{scratch}}. {WRITES_WARNING} Put {{scratch}} where the output "
            "folder goes, or allow this with --allow-writes or 'search: {allow_writes: true}'."
        )
    if not is_guard_off(config):
        progress.say(FILES_ARE_SAFE if are_files_safe(config) else WRITES_WARNING)
    folder = RunFolder(config)
    hosts = HostManager(config, folder.log, options.ranks, options.seed, progress.say)
    try:
        yield HostRunner(hosts, script=bool(config.command)), folder
    except WorkloadError as error:
        folder.end(None)
        hosts.close()
        parts = [str(error), *hosts.notes, f"The workload's output is in {display_path(folder.log)}"]
        raise WorkloadError("\n\n".join(parts)) from None
    finally:
        hosts.close()


def set_up(runner: HostRunner, budget: float, deadline: float) -> Workload:
    """Wait for the first host."""
    if not isinstance(found := runner.start(deadline), Failure):
        return found
    if found.kind == "budget":
        raise WorkloadError(
            f"The budget of {budget:g} s ended before training began. It must hold the workload's set-up and about "
            f"{TRIALS_SECONDS} s of trials: try --budget {2 * budget + TRIALS_SECONDS:.0f}s."
        )
    raise workload_error("The script crashed" if found.where == "step" else "The workload could not be set up", found)
