"""Run a search from start to profile: the one place where decisions meet processes, files and the clock."""

import contextlib
import dataclasses
import importlib
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from autotune import values
from autotune.config import Config, shown
from autotune.errors import ConfigError, ProfileError, WorkloadError
from autotune.machine import Machine
from autotune.profile import NewerProfile, Profile, all_profiles, as_trained, profile_folder, stale_keys, write_profile
from autotune.runners.guard.policy import is_off, is_promised
from autotune.search.decision import Decision
from autotune.search.evidence import CONFIRM, REMATCH, Evidence
from autotune.search.outcome import Outcome, conclude
from autotune.search.records import RunFolder
from autotune.search.space import build_space
from autotune.trial.messages import Record, Request, Workload
from autotune.trial.supervisor import Supervisor, workload_error

FILES_ARE_SAFE = (
    "Your files are safe: the kernel keeps the script from changing them. Databases and services over the network "
    "are not guarded."
)
WRITES_WARNING = (
    "The command runs for real, and this system cannot guard your files. What Python, torch and safetensors write is "
    "diverted, but other native code and other programs can change any file."
)


@dataclasses.dataclass(frozen=True)
class Options:
    budget: float | None = None
    seed: int = 0
    ranks: int = 1
    resume: bool = True
    allow_writes: bool = False

    @classmethod
    def given(cls, budget: float | str | None, seed: int, ranks: int | None) -> "Options":
        try:
            with values.under("budget"):
                seconds = None if budget is None else values.duration(budget)
            with values.under("ranks"):
                count = 1 if ranks is None else values.whole(ranks, least=1)
            with values.under("seed"):
                return cls(seconds, values.whole(seed) % 2**32, count)
        except values.Invalid as error:
            raise ConfigError(str(error)) from None


class Progress:
    """What a search tells as it goes. This one is silent."""

    def say(self, line: str) -> None: ...

    def ready(self, workload: Workload) -> None: ...

    def running(self, request: Request) -> None: ...

    def recorded(self, record: Record) -> None: ...


def needs_consent(config: Config) -> bool:
    is_settled = is_off(config) or config.has_placeholder("scratch") or config.allow_writes
    return not is_settled and not is_promised(config)


@contextlib.contextmanager
def hosted(config: Config, options: Options, progress: Progress) -> Iterator[tuple[Supervisor, RunFolder]]:
    """A supervisor for the config, after every check that needs no process."""
    config.check_references()
    if config.command and options.ranks > 1:
        raise ConfigError(f"--ranks is for 'dataset' configs. Put the launcher in the command of {config.shown}.")
    if needs_consent(config) and not options.allow_writes:
        raise ConfigError(
            f"{config.shown}: command: has no {{scratch}}. {WRITES_WARNING} Put {{scratch}} where the output "
            "folder goes, or allow this with --allow-writes or 'search: {allow_writes: true}'."
        )
    if not is_off(config):
        progress.say(FILES_ARE_SAFE if is_promised(config) else WRITES_WARNING)
    folder = RunFolder(config)
    deadline = time.monotonic() + (options.budget or config.budget)
    supervisor = Supervisor(
        config, folder.log, ranks=options.ranks, seed=options.seed, deadline=deadline, say=progress.say
    )
    try:
        yield supervisor, folder
    except WorkloadError as error:
        folder.end(None)
        supervisor.close()
        parts = [str(error), *supervisor.notes, f"The workload's output is in {shown(folder.log)}"]
        raise WorkloadError("\n\n".join(parts)) from None
    finally:
        supervisor.close()


def search(config: Config, options: Options, progress: Progress | None = None) -> Outcome:
    progress, began = progress or Progress(), time.monotonic()
    _require_writable(profile_folder(config))
    with hosted(config, options, progress) as (supervisor, folder):
        supervisor.launch()
        for module in ("optuna", "scipy.special"):  # these load while the host imports torch
            importlib.import_module(module)
        workload = supervisor.start()
        progress.ready(workload)
        committed = _committed(config, workload.machine, folder, progress)
        fresh = (
            committed if committed and not stale_keys(committed, config) and not committed.measured.cut_short else None
        )
        if supervisor.leads:
            deadline = began + (options.budget or config.budget)
            outcome = _lead(config, options, progress, supervisor, folder, workload, fresh, deadline)
            if workload.nodes > 1:
                supervisor.finish(outcome)
        else:
            progress.say("Another node leads the search.")
            outcome = supervisor.follow()
    if outcome.kept and fresh and fresh.settings == outcome.profile.settings:
        profile = fresh
    else:
        path = committed.path if committed else _free_path(config, workload.machine)
        profile = dataclasses.replace(outcome.profile, path=path, machine=workload.machine)
        write_profile(profile)
    outcome = dataclasses.replace(
        outcome,
        profile=profile,
        kept=profile is fresh,
        notes=(*supervisor.notes, *outcome.notes),
        seconds=time.monotonic() - began,
        log=shown(folder.log),
    )
    folder.end(outcome)
    return outcome


def _lead(
    config: Config,
    options: Options,
    progress: Progress,
    supervisor: Supervisor,
    folder: RunFolder,
    workload: Workload,
    fresh: Profile | None,
    deadline: float,
) -> Outcome:
    from autotune.search.study import Study

    space = build_space(config.candidates, workload)
    evidence = Evidence(workload, space, (), config.gpu_busy_weight, bool(config.command))
    study = Study(space, workload.baseline, options.seed)
    committed = as_trained(fresh, config, workload.baseline) if fresh else None

    def learn(record: Record) -> Record:
        nonlocal evidence
        evidence = evidence.plus(record)
        record = evidence.records[-1]
        if record.request.kind == "trial":
            study.tell(record.settings, evidence.score(record.measurement) if record.measurement else None)
        return record

    for record in (earlier := folder.begin(workload, resume=options.resume and workload.nodes == 1)):
        supervisor.recall(learn(record))
    if earlier:
        progress.say(f"Resuming an interrupted search, with its {len(earlier)} records.")
    hurry = False
    while True:
        decision, left = Decision(evidence, committed), deadline - time.monotonic()
        durations = [record.seconds for record in evidence.search_records if record.measurement]
        # Keep enough for a check and two pairs. A slow baseline takes longer when it is not abandoned.
        slowest = max((r.seconds for r in evidence.search_records if r.settings == workload.baseline), default=0)
        usual = statistics.median(durations or [0])
        hurry = hurry or (bool(durations) and left < 4 * usual + max(2 * usual, 3 * slowest))
        request = decision.next(study.explore, hurry=hurry)
        # The baseline must run whatever the budget, so the last trial's time is its own.
        owed = statistics.median(durations or [1.5]) if decision.last_resort() else 0
        cut_short = request is not None and left <= owed
        if not (request := decision.last_resort() if cut_short else request):
            break
        progress.running(request)
        record = learn(supervisor.run(request))
        folder.add(record)
        progress.recorded(record)
        if record.failure and record.failure.where == "setup":
            raise workload_error("The workload could not be set up again", record.failure)
    if decision.settings is None:
        raise _nothing_ran(decision)
    outcome = conclude(config, decision, decision.settings, cut_short=cut_short)
    if hurry and not cut_short and Decision(evidence).next() is not None:
        note = "The budget ended the search before all its trials, so there may be more to gain. Raise --budget."
        outcome = dataclasses.replace(outcome, notes=(note, *outcome.notes))
    if fresh and decision.keeps_committed:
        return dataclasses.replace(outcome, profile=fresh, kept=True)
    return outcome


def _nothing_ran(decision: Decision) -> WorkloadError:
    records = decision.evidence.records
    failures = [record.failure for record in records if record.failure and record.request.kind != "inspect"]
    fault = decision.judge.rules.baseline_fault
    if failures and not any(record.request.purpose in (CONFIRM, REMATCH) for record in records):
        told = [failure for failure in failures if failure.kind == "error"]
        return workload_error("Every trial failed", (told or failures)[0])
    return WorkloadError(f"No setting in the search space is safe. {fault.reason if fault else ''}".strip())


def _require_writable(folder: Path) -> None:
    existing = next(each for each in (folder, *folder.parents) if each.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise ProfileError(f"{shown(folder)}: cannot be written: {error.strerror}. The search did not start.") from None


def _committed(config: Config, machine: Machine, folder: RunFolder, progress: Progress) -> Profile | None:
    profiles, broken = all_profiles(config)
    path = profile_folder(config) / f"{machine.name}.yaml"
    if isinstance(broken.get(path), NewerProfile):
        raise broken[path]
    if path in broken:
        shutil.copy(path, folder.path)
        progress.say(f"{shown(path)} is unreadable and will be replaced. A copy is in {shown(folder.path)}.")
    matching = [profile for profile in profiles if profile.machine == machine]
    return min(matching, key=lambda profile: profile.path != path, default=None)


def _free_path(config: Config, machine: Machine) -> Path:
    """Two machines' names can shorten to the same."""
    taken = {profile.path for profile in all_profiles(config)[0] if profile.machine != machine}
    names = (f"{machine.name}{f'-{number}' if number > 1 else ''}.yaml" for number in range(1, len(taken) + 2))
    return next(path for name in names if (path := profile_folder(config) / name) not in taken)
