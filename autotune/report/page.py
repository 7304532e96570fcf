"""One offline HTML page for a finished search, or for a live or a watched run."""

from pathlib import Path

import jinja2

from autotune.report import plots, wording
from autotune.report.findings import describe_next_step, format_duration, format_seconds
from autotune.report.history import RunHistory
from autotune.report.outcome import Outcome
from autotune.report.time_breakdown import WAITING, entry_cells, lanes, largest_stages
from autotune.safety.policy import SafetyPolicy


def _fill(template: str, **values: object) -> str:
    """Render an HTML template. The values are escaped."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    functions = describe_next_step, entry_cells, format_duration, format_seconds, lanes, largest_stages
    helpers = {each.__name__: each for each in functions}
    return environment.get_template(template).render(WAITING=WAITING, wording=wording, **helpers, **values)


def render(result: Outcome | RunHistory) -> str:
    """Return the HTML page of a search or of a run."""
    if isinstance(result, RunHistory):
        return _fill("history.html", history=result, figure=plots.over_time)
    policy, rows = SafetyPolicy(result.evidence), []
    for number, record in enumerate(result.evidence.of_kind("trial"), 1):
        remark = ""
        if record.failure:
            remark = f"Failed: {record.failure.message}"
        elif refusal := policy.refusal(record.settings):
            remark = f"Excluded: {refusal.reason}"
        rows.append((wording.trial_cells(number, record), remark, record.settings == result.settings))
    return _fill("search.html", outcome=result, figures=plots.figures(result), rows=rows)
