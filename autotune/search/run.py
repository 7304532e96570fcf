"""A search from start to end: start the host, and take it through the phases.

The phases are the knobs, the user's choices, the boosts, and for a script the rest of its epoch.
"""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from autotune.config import values
from autotune.config.choices import Combination
from autotune.config.errors import CURES, ConfigError, ProfileError, WorkloadError, workload_error
from autotune.config.files import display_path
from autotune.config.settings import Settings, knob_values, with_knobs
from autotune.config.train_config import Config
from autotune.guard.planner import are_files_safe, is_guard_off
from autotune.hosts.runner import HostManager, HostRunner
from autotune.measure.evidence import Evidence, build_space
from autotune.measure.failures import classify_failure
from autotune.measure.records import Failure, Workload
from autotune.profiles.builder import profile_path, require_writable
from autotune.profiles.machine import Machine
from autotune.profiles.storage import (
    NewerProfile,
    Profile,
    changed_by_user,
    picked_choices,
    profile_loaders,
    read_profile,
    recorded_baseline,
    stale_keys,
    tuned_knobs,
)
from autotune.search.choices import ChoiceSearch
from autotune.search.comparison import AS_FAST
from autotune.search.decision import Decision
from autotune.search.epoch import EpochSearch
from autotune.search.result import TRIALS_SECONDS, SearchResult, require_settings
from autotune.search.session import Progress, Session
from autotune.search.storage import SearchFolder
from autotune.search.worker_counts import measure_worker_counts

if TYPE_CHECKING:
    from autotune.search.study import Study

FILES_ARE_SAFE = (
    "Your files are safe: the kernel keeps the script from changing them. Databases and services over the network "
    "are not guarded."
)
WRITES_WARNING = (
    "The command runs for real, and this system cannot guard your files. What Python, torch and safetensors write is "
    "diverted, but other native code and other programs can change any file."
)
_CLOSING_SECONDS = 0.5  # of the budget, kept for ending the host and writing the result
_TRAINING_SHARE = 0.75  # of a script's budget, in which the search of its training loader should end
_BASELINE_SHARE = 1 / 3  # and of that, where there are choices, the share for the baseline's


@dataclasses.dataclass(frozen=True)
class SearchOptions:
    """The flags of `autotune search`."""

    budget: float | None = None  # seconds. None leaves it to the config
    seed: int = 0
    ranks: int = 1
    resume: bool = True
    allow_writes: bool = False

    @classmethod
    def parse(cls, budget: float | str | None, seed: int, ranks: int | None) -> SearchOptions:
        """Validate the values as a user gives them. Raises ConfigError."""
        try:
            with values.under("budget"):
                seconds = None if budget is None else values.duration(budget)
            with values.under("ranks"):
                count = 1 if ranks is None else values.whole(ranks, least=1)
            with values.under("seed"):
                return cls(seconds, values.whole(seed) % 2**32, count)
        except values.Invalid as error:
            raise ConfigError(str(error)) from None


@dataclasses.dataclass(frozen=True)
class NodeState:
    """What this node knows beside the result, which on several nodes comes from the leading one."""

    config: Config
    machine: Machine
    folder: SearchFolder
    committed: Profile | None  # this machine's profile, if it is fresh
    guard_notes: list[str]
    began: float  # on the monotonic clock


def run_search(config: Config, options: SearchOptions, progress: Progress) -> tuple[SearchResult, NodeState]:
    """Search the config's workload in a host process. Raises WorkloadError if no settings can run."""
    began, budget = time.monotonic(), options.budget or config.budget
    limit = began + budget - _CLOSING_SECONDS
    require_writable(config)
    with hosted(config, options, progress) as (runner, folder):
        runner.hosts.launch()
        importlib.import_module("autotune.search.study")  # Optuna loads while the host imports torch
        workload = wait_for_workload(runner, budget, limit)
        progress.ready(workload)
        committed = _fresh_profile(config, workload, folder.path, progress)
        if runner.hosts.setup.leads:
            result = _Phases(config, options, progress, runner, folder, committed).run(workload, began, limit)
            if workload.nodes > 1:
                runner.announce_result(result)
        else:
            progress.say("Another node leads the search.")
            result = runner.follow_leader()
    return result, NodeState(config, workload.machine, folder, committed, runner.hosts.notes, began)


def needs_consent(config: Config) -> bool:
    """Whether the script could change the user's files, and the user has not allowed that."""
    is_settled = is_guard_off(config) or config.has_placeholder("scratch") or config.allow_writes
    return not is_settled and not are_files_safe(config)


@contextlib.contextmanager
def hosted(config: Config, options: SearchOptions, progress: Progress) -> Iterator[tuple[HostRunner, SearchFolder]]:
    """Provide a runner for the config's workload, and a folder for its records. Its host ends with the block."""
    config.check_references()
    if config.command and options.ranks > 1:
        raise ConfigError(
            f"--ranks is for 'dataset' configs. Put the launcher in the command of {config.display_path}."
        )
    if needs_consent(config) and not options.allow_writes:
        raise ConfigError(
            f"{config.display_path}: command: has no {{scratch}}. {WRITES_WARNING} Put {{scratch}} where the output "
            "folder goes, or allow this with --allow-writes or 'search: {allow_writes: true}'."
        )
    if not is_guard_off(config):
        progress.say(FILES_ARE_SAFE if are_files_safe(config) else WRITES_WARNING)
    folder = SearchFolder(config)
    hosts = HostManager(config, folder.log, options.ranks, options.seed, progress.say)
    try:
        yield HostRunner(hosts, script=bool(config.command)), folder
    except WorkloadError as error:
        folder.end()
        hosts.close()
        parts = [str(error), *hosts.notes, f"The workload's output is in {display_path(folder.log)}"]
        raise WorkloadError("\n\n".join(parts)) from None
    finally:
        hosts.close()


def wait_for_workload(runner: HostRunner, budget: float, deadline: float) -> Workload:
    """Wait until the first host has set the user's code up. Raises WorkloadError if it cannot."""
    if not isinstance(answer := runner.start(deadline), Failure):
        return answer
    if answer.kind == "budget" and (shortage := classify_failure(answer)).kind in CURES:
        # torch only prints such an error, loses the batch, and waits for it.
        answer = dataclasses.replace(shortage, message=f"its loader ran out of {shortage.kind.replace('_', ' ')}")
    if answer.kind == "budget":
        raise WorkloadError(
            f"The budget of {budget:g} s ended before training began. It must hold the workload's set-up and about "
            f"{TRIALS_SECONDS} s of trials: try --budget {2 * budget + TRIALS_SECONDS:.0f}s."
        )
    raise workload_error("The script crashed" if answer.where == "step" else "The workload could not be set up", answer)


def _fresh_profile(config: Config, workload: Workload, backups: Path, progress: Progress) -> Profile | None:
    """Return this machine's profile if a whole search of this workload wrote it. An unreadable one is backed up."""
    path = profile_path(config, workload.machine)
    try:
        profile = read_profile(path) if path.exists() else None
    except NewerProfile:
        raise
    except ProfileError:
        shutil.copy(path, backups)
        progress.say(f"{display_path(path)} is unreadable and will be replaced. A copy is in {display_path(backups)}.")
        return None
    if not profile or stale_keys(profile, config) or profile.measured.cut_short or profile.measured.live:
        return None
    if workload.loader_group and (recorded := profile_loaders(profile)):
        now = workload.loader_group.loaders[0]
        size = None if "batch_size" in profile.searched else now.batch_size
        if recorded[0].changes(name=now.name, items=now.items, loader_class=now.loader_class, batch_size=size):
            return None
        if changed_by_user(recorded_baseline(profile, recorded[0]), vars(now), knob_values(profile.settings)):
            return None
    return profile


def search_after_knobs(session: Session, runner: HostRunner, config: Config, knobs: Decision) -> SearchResult:
    """Run the boosts and the rest of the epoch. `config` has the choices that the host now runs with."""
    boosts = session.search_boosts(knobs, config.allowed_boosts)
    best = boosts.recommendation
    if not config.command or knobs.is_final:
        return SearchResult(config, boosts, best)
    counts = measure_worker_counts(session, boosts, best.settings) if knobs.evidence.workload.trainer else None
    rest = EpochSearch(session, runner, knobs.evidence, best, config.candidates).run()
    if rest.has_other_threads and rest.whole and rest.whole.speedup < AS_FAST and best.baseline_runs:
        rest.notes.append("Training alone could be faster, but its thread count would cost the rest of the epoch more.")
        rest.whole, best = None, knobs.keeping_baseline()
    return SearchResult(config, boosts, best, rest, counts=counts)


@dataclasses.dataclass
class _Phases:
    """Takes the leading node's search through its phases."""

    config: Config
    options: SearchOptions
    progress: Progress
    runner: HostRunner
    folder: SearchFolder
    committed: Profile | None

    def run(self, workload: Workload, began: float, limit: float) -> SearchResult:
        """Search the knobs and then the later phases. `began` and `limit` are times of `time.monotonic()`."""
        config, ready = self.config, time.monotonic()
        aim = ready + (limit - ready) * (_TRAINING_SHARE if config.command else 1)
        evidence = self._new_evidence(workload)
        earlier = self.folder.begin(workload, resume=self.options.resume and workload.nodes == 1)
        for record in earlier:
            self.runner.recall(record)
        if earlier:
            self.progress.say(f"Resuming an interrupted search, with its {len(earlier)} records.")
        study = self._new_study(evidence)
        session = Session(self.runner, study, aim, limit, self.progress, self.folder.add, new_study=self._new_study)
        has_choices = any(len(each.values) > 1 for each in config.choices.values())
        may_choose = has_choices and workload.nodes == 1 and not config.exact
        first = dataclasses.replace(session, aim=ready + (aim - ready) * _BASELINE_SHARE) if may_choose else session
        knobs = first.search_knobs(first.resume(evidence, earlier), self._committed_settings((), workload))
        require_settings(knobs, ready - began, limit - ready)
        if may_choose:
            # The leading combination needs a set-up and a search like this one, and the baseline's another set-up.
            result = self._with_choices(session, knobs, reserve=2 * (ready - began) + time.monotonic() - ready)
        else:
            result = search_after_knobs(session, self.runner, self.config, knobs)
        notes = list(result.notes)
        if has_choices and not may_choose:
            why = "as they may change the batches" if config.exact else "which needs one node"
            notes.append(f"The choices were not searched, {why}. The baseline's stay.")
        crash = self.runner.crash
        if crash and not any(crash.message in note for note in (result.rest.notes if result.rest else ())):
            notes.append(f"The script crashed once, perhaps over a pass that the search shortened:\n{crash.details}")
        return dataclasses.replace(result, committed=self.committed, notes=tuple(notes))

    def _new_evidence(self, workload: Workload) -> Evidence:
        config, space = self.config, build_space(self.config.candidates, workload, exact=self.config.exact)
        is_script = bool(config.command)
        return Evidence(workload, space, (), config.gpu_busy_weight, is_script, config.trust_stream, config.exact)

    def _new_study(self, evidence: Evidence) -> Study:
        from autotune.search.study import Study

        counts = {name: len(choice.values) for name, choice in self.config.choices.items()}
        return Study(evidence.space, self.options.seed, self.folder.new_study_path(), counts)

    def _committed_settings(self, combination: Combination, workload: Workload) -> Settings | None:
        """Return the plain settings that training now gets from the profile, if that has these choices."""
        if not self.committed or self.config.exact or picked_choices(self.committed, self.config) != combination:
            return None
        return with_knobs(workload.baseline, **tuned_knobs(self.committed, self.config))

    def _with_choices(self, session: Session, knobs: Decision, reserve: float) -> SearchResult:
        """Rank the choices, and go on with the leader if it is confirmed, or else with the baseline's."""
        choices = ChoiceSearch(session, self.runner, self.config.choices, knobs, self._new_evidence)
        choices.explore((self.committed and picked_choices(self.committed, self.config)) or (), reserve)
        result = self._with_leader(session, choices) if choices.ranking.leader else None
        if result is None:
            choices.enter(())
            result = search_after_knobs(session, self.runner, self.config, knobs)
        return dataclasses.replace(result, choices=choices.summary())

    def _with_leader(self, session: Session, choices: ChoiceSearch) -> SearchResult | None:
        """Give the leading combination a whole search. None if it fails, or is not confirmed."""
        leader = choices.ranking.leader
        if isinstance(workload := choices.enter(leader), Failure):
            return None
        try:
            knobs = session.search_knobs(choices.evidence[leader], self._committed_settings(leader, workload))
            if knobs.settings is None or not knobs.recommendation.is_checked:
                raise WorkloadError("No settings were found, and checked, that are safe with it")
            result = search_after_knobs(session, self.runner, self.config.with_choices(leader), knobs)
        except WorkloadError as error:
            choices.ranking.exclude(leader, str(error).splitlines()[0])
            return None
        best = choices.confirm(result.best)
        return dataclasses.replace(result, best=best) if best else None
