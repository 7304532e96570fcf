"""Tell the user how to set a worker count in the trainer itself, where autotune does not change it."""

import itertools
from collections.abc import Iterator, Sequence

from autotune.report.findings import Finding
from autotune.search.worker_counts import WorkerCounts

# For a command that has no such flag yet.
_SETTINGS = {
    "fastai": "Pass num_workers={} where the DataLoaders are made.",
    "ultralytics": "Add workers={} to the command, or to model.train(). On a CPU, Ultralytics ignores that.",
}


def worker_flag(command: Sequence[str]) -> tuple[str, int] | None:
    """Return the command's flag for the worker count with its separator, such as `--workers `, and its value."""
    for before, word in itertools.pairwise(["", *command]):
        name, equals, value = word.rpartition("=")
        if value.isdecimal() and ("workers" in (name or before).lower() or (not name and before == "-j")):
            return f"{name}{equals}" if name else f"{before} ", int(value)
    return None


def worker_count_findings(counts: WorkerCounts, trainer: str, command: Sequence[str], own: int) -> Iterator[Finding]:
    """Yield a finding with the counts' rates, and with the trainer's flag if one of them is faster."""
    rates = ", ".join(f"{rate:,.0f} with {count}" for count, rate in sorted(counts.rates.items()))
    evidence = f"autotune leaves their number at {own}, as {trainer} starts them itself. In samples/s: {rates}."
    if not counts.gain:
        yield Finding("workers", "option", "No other worker count was confirmed faster", evidence, None, None)
        return
    advice = _SETTINGS.get(trainer, "Set num_workers={} where the loader is built.").format(counts.best)
    if flag := worker_flag(command):
        advice = f"Put {flag[0]}{counts.best} in the command."
        if flag[1] != own:
            advice += f" It has {flag[0]}{flag[1]} and gets {own}, so the trainer may overrule that too."
    advice += " Random augmentations then differ."
    yield Finding("workers", "option", "Another worker count is faster", evidence, counts.gain.value, advice)
