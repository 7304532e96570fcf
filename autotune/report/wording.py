"""Sentences and cells that the terminal and the page share."""

from autotune.profile import Measured
from autotune.report.finding import Finding
from autotune.search.outcome import Outcome
from autotune.settings import KNOBS, WORKER_KNOBS, Settings
from autotune.trial.messages import Record

SETTING_HEADINGS = ("workers", "batch", "prefetch", "pin", "persist", "threads")
TRIAL_HEADINGS = ("#", "purpose", *SETTING_HEADINGS, "samples/s", "wait", "GPU")
_SUBJECTS = {"baseline": "Baseline", "tuned": "Now", "measurement": "Doubt"}


def cell(value: object) -> str:
    return "-" if value is None else ("no", "yes")[value] if isinstance(value, bool) else str(value)


def share(value: float | None) -> str:
    return "-" if value is None else f"{value:.0%}"


def rate(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def setting_cells(settings: Settings) -> list[str]:
    """Threads read as the training process's, then each worker's."""
    threads = f"{cell(settings.intra_op_threads)}/{cell(settings.worker_threads if settings.num_workers else None)}"
    return [*(cell(getattr(settings, knob)) for knob in KNOBS[:5]), threads]


def trial_cells(number: int, record: Record) -> list[str]:
    found = record.measurement
    figures = [record.failure.kind.replace("_", " ") if record.failure else "", "-", "-"]
    if found:
        figures = [rate(found.samples_per_sec), share(found.data_wait), share(found.gpu_busy)]
    return [str(number), record.request.purpose, *setting_cells(record.settings), *figures]


def stand_in(measured: Measured) -> str | None:
    return {
        "sleep": "The step was a sleep that stands in for an accelerator, not real training.",
        "none": "There was no step: this is the loader alone, not real training.",
    }.get(measured.step or "")


def headline(outcome: Outcome) -> str:
    measured = outcome.measured
    now, before = rate(measured.samples_per_sec), rate(measured.baseline_samples_per_sec)
    limits = "{:.2f}x to {:.2f}x".format(*measured.speedup_interval) if measured.speedup_interval else ""
    if measured.verdict == "repaired":
        return (
            f"Repaired: the baseline is not safe to train with. {outcome.baseline_fault} The new settings run at "
            f"{now} samples/s."
        )
    if measured.verdict == "faster":
        return f"Faster: {outcome.speedup:.2f}x ({limits}), from {before} to {now} samples/s."
    if measured.verdict == "leaner":
        return f"Leaner: as fast as the baseline on less ({limits}), {now} against {before} samples/s."
    if measured.cut_short:
        return f"Unchanged, at {now} samples/s: the budget ran out before anything was confirmed. Raise --budget."
    return f"Unchanged: nothing was confirmed faster than the baseline's {now} samples/s."


def ceiling_line(measured: Measured) -> str | None:
    if not measured.ceiling_samples_per_sec or not measured.samples_per_sec:
        return None
    reached = min(1.0, measured.samples_per_sec / measured.ceiling_samples_per_sec)
    return (
        f"That is {reached:.0%} of the ceiling: the {rate(measured.ceiling_samples_per_sec)} samples/s of the "
        "step alone."
    )


def changes(outcome: Outcome) -> list[str]:
    before, after = outcome.evidence.baseline, outcome.settings
    idle = () if after.num_workers else WORKER_KNOBS
    return [
        f"{knob}: {cell(getattr(before, knob))} -> {cell(getattr(after, knob))}"
        for knob in KNOBS
        if getattr(before, knob) != getattr(after, knob) and knob not in idle
    ]


def finding_title(finding: Finding) -> str:
    return f"{_SUBJECTS[finding.about]}: {finding.title[0].lower()}{finding.title[1:]}."


def finding_action(finding: Finding) -> str:
    """The gain and the next step, where the headline has not already given them."""
    if finding.about == "baseline" or not finding.next_step:
        return ""
    gain = finding.gain or 0
    return (f"Up to {gain:.1f}x to gain. " if gain >= 1.05 else "") + finding.next_step
