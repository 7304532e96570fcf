"""Sentences and cells that the terminal and the page share."""

from collections.abc import Sequence

from autotune.config.knobs import KNOBS, LOADER_KNOBS, WORKER_KNOBS
from autotune.config.settings import Settings, cache_scope, describe_knobs
from autotune.measure.evidence import BOOST_CONFIRM
from autotune.measure.records import Record, Request
from autotune.profiles.identity import LoaderInfo
from autotune.profiles.storage import Measured
from autotune.report.cache import describe_cache as describe_cache
from autotune.report.findings import Finding, format_seconds
from autotune.report.outcome import Outcome
from autotune.search.epoch import WholeEpoch

SETTING_HEADINGS = tuple(KNOBS[knob].heading for knob in (*LOADER_KNOBS, "intra_op_threads", "worker_threads"))
TRIAL_HEADINGS = ("#", "purpose", *SETTING_HEADINGS, "samples/s", "wait", "GPU")
_PURPOSES = {"predicted": "likely best", "sampled": "Optuna's proposal"}  # where the stored word would mislead
_SUBJECTS = {"baseline": "Baseline", "tuned": "Now", "measurement": "Doubt", "option": "Option"}


def cell(value: object) -> str:
    """Format a knob's value for a table."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "-" if value is None else str(value)


def share(value: float | None) -> str:
    return "-" if value is None else f"{value:.0%}"


def rate(value: float | None) -> str:
    """Format samples/s for a table or a sentence."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def setting_cells(settings: Settings) -> list[str]:
    """Return the cells under `SETTING_HEADINGS`."""
    threads = settings.intra_op_threads, settings.worker_threads if settings.num_workers else None
    return [*(cell(getattr(settings, knob)) for knob in LOADER_KNOBS), *map(cell, threads)]


def trial_purpose(request: Request) -> str:
    """Say why a trial runs. Boosts are confirmed against a side that has none."""
    if request.purpose == BOOST_CONFIRM and not request.settings.boosts:
        return "confirm plain"
    return _PURPOSES.get(request.purpose, request.purpose)


def trial_cells(number: int, record: Record) -> list[str]:
    """Return the cells under `TRIAL_HEADINGS`."""
    measurement = record.measurement
    figures = [record.failure.kind.replace("_", " ") if record.failure else "", "-", "-"]
    if measurement:
        figures = [rate(measurement.samples_per_sec), share(measurement.data_wait), share(measurement.gpu_busy)]
    return [
        str(number),
        trial_purpose(record.request),
        *setting_cells(record.settings),
        *figures,
    ]


def stand_in(measured: Measured) -> str | None:
    """Return the caveat for a result that had no real training step, or None."""
    return {
        "sleep": "The step was a sleep that stands in for an accelerator, not real training.",
        "none": "There was no step: this is the loader alone, not real training.",
    }.get(measured.step or "")


def headline(outcome: Outcome) -> str:
    """Return the verdict in a sentence."""
    measured = outcome.measured
    now, before = rate(measured.samples_per_sec), rate(measured.baseline_samples_per_sec)
    limits = "{:.2f}x to {:.2f}x".format(*measured.speedup_interval) if measured.speedup_interval else ""
    if measured.verdict == "repaired":
        return (
            f"Repaired: the baseline is not safe to train with. {outcome.baseline_fault} The new settings run at "
            f"{now} samples/s."
        )
    if measured.verdict in ("faster", "leaner") and outcome.speedup is None:
        return f"{measured.verdict.title()} outside training, which stays at {now} samples/s."
    if measured.verdict == "faster":
        return f"Faster: {outcome.speedup:.2f}x (95% interval: {limits}), from {before} to {now} samples/s."
    if measured.verdict == "leaner":
        return f"Leaner: as fast as your settings ({limits}) with fewer resources, {now} against {before} samples/s."
    if measured.cut_short:
        return f"Unchanged, at {now} samples/s: the budget ran out before anything was confirmed. Raise --budget."
    if outcome.unresolved_gain:
        return (
            f"Inconclusive: the rates varied too much to confirm a gain, or to rule out one of "
            f"{outcome.unresolved_gain:.1f}x. Your settings stay, at {now} samples/s."
        )
    return f"Unchanged: nothing was confirmed faster than the baseline's {now} samples/s."


def ceiling_line(measured: Measured) -> str | None:
    """Say how close the result is to the ceiling, or return None if that was not measured."""
    if not measured.ceiling_samples_per_sec or not measured.samples_per_sec:
        return None
    reached = measured.samples_per_sec / measured.ceiling_samples_per_sec
    return (
        f"That is {reached:.0%} of the ceiling: the {rate(measured.ceiling_samples_per_sec)} samples/s that training "
        "reaches if every batch is ready."
    )


def changes(outcome: Outcome) -> list[str]:
    """List what the search changed: choices, knobs, boosts, and the knobs of other loaders."""
    lines, boosts = [*outcome.chosen, *_changes(outcome.evidence.baseline, outcome.settings)], outcome.settings.boosts
    if boosts:
        plain = outcome.measured.plain_samples_per_sec
        without = f". The best settings found without them give {rate(plain)} samples/s" if plain else ""
        lines.append(f"boosts: {describe_knobs(dict(boosts))}{without}")
    for part in outcome.epoch.parts[1:] if outcome.epoch else ():
        own = _changes(part.baseline, part.settings) if part.baseline and part.settings else []
        if scope := cache_scope(outcome.settings):
            own.append(f"cache={scope}, which the times below leave out")
        if own:
            lines.append(f"for {loaders(part.loaders)}: {', '.join(own)}")
    return lines


def _changes(before: Settings, after: Settings) -> list[str]:
    """List the knobs that differ, as `knob: before -> after`."""
    idle = () if after.num_workers else WORKER_KNOBS
    return [
        f"{knob}: {cell(getattr(before, knob))} -> {cell(getattr(after, knob))}"
        for knob in KNOBS
        if getattr(before, knob) != getattr(after, knob) and knob not in idle
    ]


def loaders(infos: Sequence[LoaderInfo]) -> str:
    """Name loaders that are read together."""
    return " together with ".join(
        f"{each.loader_class} over {each.id.label}" + (f", {each.items} items" if each.items else "") for each in infos
    )


def epoch_line(epoch: WholeEpoch | None) -> str | None:
    """Give the whole epoch's time before and after, by part."""
    if not epoch:
        return None
    before, after = epoch.split("before"), epoch.split("after")

    def span(then: float, now: float) -> str:
        return format_seconds(now) if then == now else f"{format_seconds(then)} -> {format_seconds(now)}"

    whole = span(epoch.seconds("before"), epoch.seconds("after"))
    gain = "" if before == after else f", {epoch.speedup:.2f}x"
    shown = [name for name in before if max(before[name], after[name]) >= 0.01 * epoch.seconds("after")]
    return f"A whole epoch: {whole}{gain} ({', '.join(f'{name} {span(before[name], after[name])}' for name in shown)})."


def finding_title(finding: Finding) -> str:
    return f"{_SUBJECTS[finding.about]}: {finding.title[0].lower()}{finding.title[1:]}."
