"""One offline HTML page for a finished search, or for a live or a watched run."""

from pathlib import Path

import jinja2

from autotune.report import plots, wording
from autotune.report.findings import action, format_duration, format_seconds
from autotune.report.history import RunHistory
from autotune.report.outcome import Outcome
from autotune.report.time_breakdown import WAITING, shortened
from autotune.search.ranking import Ranking


def _filled(template: str, **values: object) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    helpers = {"wording": wording, "action": action, "milliseconds": format_seconds, "shortened": shortened}
    return environment.get_template(template).render(WAITING=WAITING, **helpers, **values)


def render(outcome: Outcome | RunHistory) -> str:
    if isinstance(outcome, RunHistory):
        return _filled("course.html", course=outcome, figure=plots.over_time, duration=format_duration)
    constraints, rows = Ranking(outcome.evidence).constraints, []
    trials = [record for record in outcome.evidence.records if record.request.kind == "trial"]
    for number, record in enumerate(trials, 1):
        refusal = constraints.refusal(record.settings)
        remark = (
            f"Failed: {record.failure.message}" if record.failure else f"Excluded: {refusal.reason}" if refusal else ""
        )
        rows.append((wording.trial_cells(number, record), remark, record.settings == outcome.settings))
    return _filled("page.html", outcome=outcome, figures=plots.figures(outcome), rows=rows)
