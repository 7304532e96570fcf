"""Findings on what a script does with its loader and its batches, which no setting can mend."""

from collections.abc import Iterator

from autotune.measure.records import BATCHES, CYCLE, OTHER, LoaderUse
from autotune.report.findings import Finding, format_bytes, format_duration

_FEW_BATCHES, _FEW_SECONDS = 16, 1.0  # a script may take as much for a look at its data, or to read ahead
_FEW_LOADERS = 2
_GROWTH = {
    CYCLE: (
        "itertools.cycle() keeps every batch, and repeats the first epoch's order and augmentations",
        "Use a generator in its place: while True: yield from loader.",
    ),
    BATCHES: (
        "The script keeps its batches after their step",
        "Look for a list of batches, or of losses that still have their graph: store loss.item().",
    ),
    OTHER: ("The training process grows, although its batches are freed", ""),
}


def skipping_finding(use: LoaderUse, run_seconds: float | None = None) -> Finding | None:
    """Return a finding if many batches were loaded before the first step. A real run gives its `run_seconds`."""
    if use.skipped_batches < _FEW_BATCHES or use.skipped_seconds < _FEW_SECONDS:
        return None
    evidence = (
        f"The script took {use.skipped_batches:,} batches before its first step, which took "
        f"{format_duration(use.skipped_seconds)}."
    )
    advice = "If it skips them to resume, skip their indices in the sampler instead, so that they are never loaded."
    gain = run_seconds / max(1e-9, run_seconds - use.skipped_seconds) if run_seconds else None
    return Finding("skipping", "tuned", "Batches are loaded and not trained on", evidence, gain, advice)


def memory_findings(use: LoaderUse, epoch_batches: float | None) -> Iterator[Finding]:
    """Yield findings on memory that the script lets grow, and on loaders that it leaves running."""
    if use.growth_source:
        cause, advice = _GROWTH[use.growth_source]
        whole = f", {format_bytes(use.growth * epoch_batches)} an epoch" if epoch_batches else ""
        evidence = f"{cause}: {format_bytes(use.growth)} for each batch{whole}."
        yield Finding("growth", "tuned", "Memory grows with every batch", evidence, None, advice)
    if use.idle_loaders > _FEW_LOADERS:
        evidence = f"The script builds it anew, and {use.idle_loaders} earlier ones still have their workers running."
        advice = "Build it once, or keep no reference to the old ones and their iterators."
        yield Finding("pile", "tuned", "Loaders pile up", evidence, None, advice)
