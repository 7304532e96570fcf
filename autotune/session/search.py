"""Run a search."""

import dataclasses
import importlib
import time
from collections.abc import Callable

from autotune.config import Config, shown
from autotune.errors import WorkloadError, workload_error
from autotune.explain.outcome import Outcome, conclude
from autotune.knobs import BOOSTS
from autotune.profile import Profile, as_trained, seen_loaders
from autotune.records import Record, Request, Workload
from autotune.runners import nodes
from autotune.runners.hosted import HostRunner
from autotune.search.boosting import Boosting
from autotune.search.decision import Decision
from autotune.search.evidence import CONFIRM, REMATCH, Evidence
from autotune.search.runner import Progress
from autotune.search.space import build_space
from autotune.session import profiles
from autotune.session.folder import RunFolder
from autotune.session.hosting import TRIALS_SECONDS, Options, hosted, set_up

_CLOSING = 0.5  # seconds of the budget that are kept for ending the host and writing the result
_FIRST_STAGE = 0.75  # the share of a script's budget in which its first stage should end


def search(config: Config, options: Options, progress: Progress | None = None) -> Outcome:
    progress, began, budget = progress or Progress(), time.monotonic(), options.budget or config.budget
    deadline = began + budget - _CLOSING
    profiles.require_writable(config)
    with hosted(config, options, progress) as (runner, folder):
        runner.hosts.launch()
        for module in ("autotune.search.stages", "scipy.special"):  # these load while the host imports torch
            importlib.import_module(module)
        workload = set_up(runner, budget, deadline)
        progress.ready(workload)
        committed = profiles.committed_profile(config, workload.machine, folder.path, progress)
        fresh = committed if committed and profiles.is_fresh(committed, config, workload) else None
        if runner.hosts.start.leads:
            outcome = _lead(config, options, progress, runner, folder, workload, fresh, (began, deadline))
            if workload.nodes > 1:
                nodes.announce(runner, outcome)
        else:
            progress.say("Another node leads the search.")
            outcome = nodes.follow(runner)
    outcome = profiles.commit(config, outcome, workload.machine, committed, fresh is not None)
    notes = (*runner.hosts.notes, *outcome.notes)
    outcome = dataclasses.replace(outcome, notes=notes, seconds=time.monotonic() - began, log=shown(folder.log))
    folder.end(outcome)
    return outcome


class _Journalled(Progress):
    """Also writes each record down, for a search that is interrupted."""

    def __init__(self, progress: Progress, add: Callable[[Record], None]) -> None:
        self._progress, self._add = progress, add

    def running(self, request: Request) -> None:
        self._progress.running(request)

    def recorded(self, record: Record) -> None:
        self._add(record)
        self._progress.recorded(record)


def _lead(
    config: Config,
    options: Options,
    progress: Progress,
    runner: HostRunner,
    folder: RunFolder,
    workload: Workload,
    fresh: Profile | None,
    span: tuple[float, float],
) -> Outcome:
    from autotune.search.loop import Deadlines, search_boosts, search_stage
    from autotune.search.stages import RestSearch
    from autotune.search.study import Study

    def new_study(evidence: Evidence) -> Study:
        return Study(evidence.space, options.seed, folder.new_study())

    (began, limit), ready, is_script = span, time.monotonic(), bool(config.command)
    space = build_space(config.candidates, workload)
    evidence = Evidence(workload, space, (), config.gpu_busy_weight, is_script, config.trust_stream)
    for record in (earlier := folder.begin(workload, resume=options.resume and workload.nodes == 1)):
        runner.recall(record)
    if earlier:
        progress.say(f"Resuming an interrupted search, with its {len(earlier)} records.")
    deadlines = Deadlines(ready + (limit - ready) * (_FIRST_STAGE if is_script else 1), limit)
    committed = as_trained(fresh, config, workload.baseline) if fresh else None
    journalled = _Journalled(progress, folder.add)
    study = new_study(evidence)
    plain = search_stage(runner, evidence, study, deadlines, journalled, committed, earlier)
    if plain.settings is None:
        raise nothing_ran(plain, ready - began, limit - ready)
    decision = search_boosts(runner, Boosting.after(plain, config.allowed_boosts), study, deadlines, journalled)
    rest = None
    if is_script and not decision.is_final:
        rest = RestSearch(runner, decision, config.candidates, new_study, deadlines, progress).run()
    outcome = conclude(config, decision, rest)
    if runner.crash and not any(runner.crash.message in note for note in outcome.notes):
        note = f"The script crashed once, perhaps over a pass that the search shortened:\n{runner.crash.details}"
        outcome = dataclasses.replace(outcome, notes=(*outcome.notes, note))
    if fresh and decision.keeps_committed and not decision.plan.faults and _gains(outcome.profile) <= _gains(fresh):
        return dataclasses.replace(outcome, profile=fresh, kept=True)
    return outcome


def _gains(profile: Profile) -> set[str]:
    """What it has beyond the first loader's plain settings: boosts, and other tuned loaders."""
    loaders = {each.name for each in seen_loaders(profile)[1:] if each.tuned or each.settings}
    return loaders | (profile.boost.keys() & BOOSTS.keys())


def nothing_ran(decision: Decision, set_up_seconds: float, spent: float) -> WorkloadError:
    records = decision.evidence.records
    failures = [record.failure for record in records if record.failure and record.request.kind != "inspect"]
    if decision.is_final and not failures:
        needed = set_up_seconds + max(TRIALS_SECONDS, 4 * spent)
        return WorkloadError(
            f"The budget ended before the baseline was measured. Set-up took {set_up_seconds:.0f} s of it: "
            f"try --budget {needed:.0f}s."
        )
    if failures and not any(record.request.purpose in (CONFIRM, REMATCH) for record in records):
        told = [failure for failure in failures if failure.kind == "error"]
        return workload_error("Every trial failed", (told or failures)[0])
    fault = decision.ranking.constraints.baseline_fault
    return WorkloadError(f"No setting in the search space is safe. {fault.reason if fault else ''}".strip())
