"""Run a search."""

import dataclasses
import importlib
import time

from autotune.config import Config, shown
from autotune.explain.outcome import Outcome
from autotune.runners import nodes
from autotune.search.runner import Progress
from autotune.session import profiles
from autotune.session.hosting import Options, hosted, set_up

_CLOSING = 0.5  # seconds of the budget that are kept for ending the host and writing the result


def search(config: Config, options: Options, progress: Progress | None = None) -> Outcome:
    progress, began, budget = progress or Progress(), time.monotonic(), options.budget or config.budget
    deadline = began + budget - _CLOSING
    profiles.require_writable(config)
    with hosted(config, options, progress) as (runner, folder):
        runner.hosts.launch()
        # These load while the host imports torch.
        importlib.import_module("scipy.special")
        from autotune.session.leading import Lead

        workload = set_up(runner, budget, deadline)
        progress.ready(workload)
        committed = profiles.committed_profile(config, workload.machine, folder.path, progress)
        fresh = committed if committed and profiles.is_fresh(committed, config, workload) else None
        if runner.hosts.start.leads:
            outcome = Lead(config, options, progress, runner, folder, fresh, began, deadline).search(workload)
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
