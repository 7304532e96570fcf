"""Run a search."""

import dataclasses
import importlib
import time

from autotune.config.train_config import Config, display_path
from autotune.hosts.runner import announce_result, follow_leader
from autotune.profiles.builder import commit, committed_profile, is_fresh, require_writable
from autotune.report.outcome import Outcome
from autotune.search.hosting import SearchOptions, hosted, set_up
from autotune.search.runner import Progress

_CLOSING = 0.5  # seconds of the budget that are kept for ending the host and writing the result


def search(config: Config, options: SearchOptions, progress: Progress | None = None) -> Outcome:
    progress, began, budget = progress or Progress(), time.monotonic(), options.budget or config.budget
    deadline = began + budget - _CLOSING
    require_writable(config)
    with hosted(config, options, progress) as (runner, folder):
        runner.hosts.launch()
        # These load while the host imports torch.
        importlib.import_module("scipy.special")
        from autotune.search.leading import Lead

        workload = set_up(runner, budget, deadline)
        progress.ready(workload)
        committed = committed_profile(config, workload.machine, folder.path, progress)
        fresh = committed if committed and is_fresh(committed, config, workload) else None
        if runner.hosts.start.leads:
            outcome = Lead(config, options, progress, runner, folder, fresh, began, deadline).search(workload)
            if workload.nodes > 1:
                announce_result(runner, outcome)
        else:
            progress.say("Another node leads the search.")
            outcome = follow_leader(runner)
    outcome = commit(config, outcome, workload.machine, committed, fresh is not None)
    notes = (*runner.hosts.notes, *outcome.notes)
    outcome = dataclasses.replace(outcome, notes=notes, seconds=time.monotonic() - began, log=display_path(folder.log))
    folder.end(outcome)
    return outcome
