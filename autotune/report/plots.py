"""The report's figures, as inline SVG."""

import io
import itertools
from collections.abc import Callable
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from autotune.config.settings import Settings
from autotune.measure.records import Measurement
from autotune.report.history import LoaderHistory
from autotune.report.outcome import Outcome
from autotune.report.wording import rate

_COLOURS = {"baseline": "#8a8f98", "tuned": "#1f6feb", "ceiling": "#c9d1d9", "wait": "#e5793a"}
_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 10,
    "svg.fonttype": "none",
    "font.family": "sans-serif",
}


def _svg(draw: Callable[[Figure, Any], None], subject: object, height: float) -> str:
    """Draw `subject` on a new figure, and return that as an SVG element."""
    with matplotlib.rc_context(_STYLE):
        figure, svg = Figure(figsize=(9, height), layout="constrained"), io.StringIO()
        draw(figure, subject)
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def figures(outcome: Outcome) -> dict[str, str]:
    """Return the figures of a search's page, by name."""
    drawings = {"rates": (_rates, 1.7), "knobs": (_knobs, 2.8), "timeline": (_timeline, 2.6)}
    return {name: _svg(draw, outcome, height) for name, (draw, height) in drawings.items()}


def over_time(track: LoaderHistory) -> str:
    """Return the figure of one loader's rate and waiting over a run."""
    return _svg(_over_time, track, 3.8)


def _over_time(figure: Figure, track: LoaderHistory) -> None:
    """Plot a live run's rate and its waiting over time, with a numbered line at each change."""
    rates, waits = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    points = [point for point in track.points if point.seconds > 0]
    ends = [*(point.at for point in points[1:]), *(point.at + point.seconds for point in points[-1:])]
    edges = [*(point.at for point in points[:1]), *ends] or [0]
    rates.stairs([point.samples / point.seconds for point in points], edges, color=_COLOURS["tuned"], baseline=None)
    waits.stairs([min(1, point.wait / point.seconds) for point in points], edges, color=_COLOURS["wait"], fill=True)
    for number, mark in enumerate(track.marks, 1):
        for axes in (rates, waits):
            axes.axvline(mark.at, color=_COLOURS["baseline"], linestyle=":", linewidth=1)
        place = mark.at, 1.02 + 0.08 * (number % 3)  # staggered, as changes come in quick succession
        rates.text(*place, str(number), transform=rates.get_xaxis_transform(), ha="center", size=8)
    rates.set(ylabel="samples/s", ylim=(0, None))
    waits.set(ylabel="waiting", xlabel="seconds", ylim=(0, 1))
    waits.yaxis.set_major_formatter(PercentFormatter(1))


def _rates(figure: Figure, outcome: Outcome) -> None:
    """Draw the baseline's, the tuned and the ceiling's rate as bars."""
    axes = figure.subplots()
    for name, estimate in outcome.rates.items():
        limits = [[estimate.value - estimate.low], [estimate.high - estimate.value]]
        axes.barh(name, estimate.value, xerr=limits, color=_COLOURS[name], capsize=3)
        axes.annotate(
            rate(estimate.value), (estimate.high, name), xytext=(6, 0), textcoords="offset points", va="center"
        )
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("samples/s, with 95% limits")


def _knobs(figure: Figure, outcome: Outcome) -> None:
    """Plot each trial's rate, and its GPU busy ratio, against workers and threads."""
    evidence = outcome.evidence
    roles = {evidence.baseline: "baseline", outcome.settings: "tuned"}
    rows: list[tuple[str, Callable[[Measurement], float | None]]] = [("samples/s", lambda m: m.samples_per_sec)]
    if any(measurement.gpu_busy is not None for _, measurement in evidence.trials):
        rows.append(("GPU busy", lambda m: m.gpu_busy))
        figure.set_figheight(5)
    columns = {
        "num_workers": "workers",
        "intra_op_threads": "intra-op threads",
        "worker_threads": "worker threads",
    }
    grid = figure.subplots(len(rows), 3, sharey="row", squeeze=False, width_ratios=[2, 1, 1])
    for (row, (label, value)), (column, knob) in itertools.product(enumerate(rows), enumerate(columns)):
        axes = grid[row][column]
        for role, colour in (
            ("other", "#b7cdf0"),
            *((name, _COLOURS[name]) for name in ("baseline", "tuned")),
        ):
            points = [(getattr(s, knob), value(m)) for s, m in evidence.trials if roles.get(s, "other") == role]
            if points := [point for point in points if None not in point]:
                axes.scatter(*zip(*points, strict=True), color=colour, label=role, s=28)
        axes.set_xlabel(columns[knob])
        axes.set_xlim(-0.5, 1.05 * max(getattr(s, knob) or 1 for s, _ in evidence.trials) + 0.5)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        grid[row][0].set_ylabel(label)
    if ceiling := outcome.rates.get("ceiling"):
        for axes in grid[0]:
            axes.axhline(ceiling.value, color="#57606a", linestyle=":", label="ceiling")
    grid[0][0].set_ylim(bottom=0)
    figure.legend(*grid[0][0].get_legend_handles_labels(), loc="outside upper right", ncols=4, frameon=False)
    if len(rows) > 1:
        grid[1][0].set_ylim(0, 1.05)
        grid[1][0].yaxis.set_major_formatter(PercentFormatter(1))


def _timeline(figure: Figure, outcome: Outcome) -> None:
    """Draw the wait and the step of each batch, before and after."""

    def last_run(settings: Settings) -> tuple[tuple[float, float], ...]:
        return next((run.timeline[:60] for run in reversed(outcome.evidence.runs(settings))), ())

    runs = {"baseline": last_run(outcome.evidence.baseline), "tuned": last_run(outcome.settings)}
    for axes, (name, batches) in zip(figure.subplots(1, 2, sharey=True, sharex=True), runs.items(), strict=True):
        numbers = range(1, len(batches) + 1)
        steps = [1000 * step for _, step in batches]
        axes.bar(numbers, steps, color=_COLOURS["tuned"], label="step")
        axes.bar(numbers, [1000 * wait for wait, _ in batches], bottom=steps, color=_COLOURS["wait"], label="wait")
        axes.set_title(name if batches else f"{name}: did not run", loc="left")
        axes.set_xlabel("batch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.axes[0].set_ylabel("ms")
    figure.axes[1].legend(frameon=False)
