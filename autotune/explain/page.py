"""One offline HTML page for a finished search."""

from pathlib import Path

import jinja2

from autotune.explain import plots, wording
from autotune.explain.outcome import Outcome
from autotune.search.ranking import Ranking


def render(outcome: Outcome) -> str:
    constraints, rows = Ranking(outcome.evidence).constraints, []
    trials = [record for record in outcome.evidence.records if record.request.kind == "trial"]
    for number, record in enumerate(trials, 1):
        refusal = constraints.refusal(record.settings)
        remark = (
            f"Failed: {record.failure.message}" if record.failure else f"Excluded: {refusal.reason}" if refusal else ""
        )
        rows.append((wording.trial_cells(number, record), remark, record.settings == outcome.settings))
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    return template.render(outcome=outcome, wording=wording, figures=plots.figures(outcome), rows=rows)
