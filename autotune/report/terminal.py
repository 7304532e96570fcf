"""Show a search in the terminal: its progress on stderr, and its result on stdout."""

import contextlib
import dataclasses
import shlex
from collections.abc import Iterator
from typing import Any

from rich.progress import Progress as Spinner
from rich.progress import SpinnerColumn, TextColumn, TimeElapsedColumn

from autotune.config.choices import BASELINE_CHOICES, choices_named_in
from autotune.config.files import display_path
from autotune.config.settings import describe_knobs, knob_values, with_knobs
from autotune.config.train_config import DEFAULT_NAME, Config
from autotune.measure.records import Record, Request, Workload
from autotune.profiles.storage import as_document
from autotune.report import wording
from autotune.report.cache import VOUCH_FOR_CODE
from autotune.report.console import console, print_paragraph, print_stages, print_table
from autotune.report.findings import describe_next_step, format_workers, next_steps
from autotune.report.outcome import Outcome
from autotune.search.session import Progress

_NESTED = ("loads", "timeline", "sampler", "cache", "breakdown")
_ACTIVITIES = {
    "inspect": "reading samples without workers",
    "survey": "looking at the rest of the epoch",
    "epochs": "checking set_epoch",
    "sizes": "checking whether batches vary in size",
    "batches": "reading the batches that the choices are compared by",
    "cache": "looking for work that every epoch repeats",
    "boosts": "comparing boosted batches with plain ones",
}


def _activity(request: Request) -> str:
    """Describe what the search is doing while a request runs."""
    settings = request.settings
    if request.kind in _ACTIVITIES:
        return _ACTIVITIES[request.kind]
    if request.kind == "check":
        return f"checking the data with {format_workers(settings)}"
    if request.kind == "probe":
        batch = f"batch {settings.batch_size}, " if settings.batch_size else ""
        return f"timing the step alone: {batch}threads {settings.intra_op_threads}"
    cells = zip(wording.SETTING_HEADINGS, wording.setting_cells(settings), strict=True)
    words = [f"{name} {value}" for name, value in (*cells, *settings.boosts) if value != "-"]
    return f"{wording.trial_purpose(request)}: {', '.join(words)}"


class TerminalProgress(Progress):
    """Shows a search's progress on stderr: a spinner in a terminal, and a line for each request in a log."""

    def __init__(self, *, is_script: bool) -> None:
        self._is_script, self._is_ready = is_script, False
        self._err, self._best = console(stderr=True), 0.0
        columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
        self._spinner = Spinner(
            *columns, console=self._err, transient=True, refresh_per_second=2, redirect_stdout=False
        )
        self._task = self._spinner.add_task("setting up the workload")

    @contextlib.contextmanager
    def showing(self) -> Iterator["TerminalProgress"]:
        """Run the spinner for the duration of the block."""
        with self._spinner if self._err.is_terminal else contextlib.nullcontext():
            yield self

    def say(self, line: str) -> None:
        self._err.print(line)

    def ready(self, workload: Workload) -> None:
        """Name the machine and the loader that is about to be searched."""
        names = wording.loaders(workload.loader_group.loaders) if workload.loader_group else ""
        if self._is_ready:
            self._best = 0.0
            self.say(f"Next loader: {names}.")
            return
        # `workload.nodes` counts searches, and srun may start one for each GPU.
        self._is_ready, nodes = True, min(workload.nodes, workload.world // workload.machine.ranks_per_node)
        self.say(f"Machine: {workload.machine}" + (f", on each of {nodes} nodes" if nodes > 1 else ""))
        if self._is_script:
            self.say(f"Training loader: {names}. To take another, set train_loader.")

    def choosing(self, choices: str) -> None:
        self._spinner.update(self._task, description=f"setting up with {choices}")
        if not self._err.is_terminal:
            self.say(f"With {choices}:")

    def running(self, request: Request) -> None:
        best = f"best {wording.rate(self._best)}/s | " if self._best else ""
        self._spinner.update(self._task, description=best + _activity(request))

    def recorded(self, record: Record) -> None:
        """Note a request's result. On a terminal, only a failure gets a line of its own."""
        measurement, result = record.measurement, "done"
        if record.failure:
            result = f"failed: {record.failure.message}"
        elif measurement:
            result = f"{wording.rate(measurement.samples_per_sec)} samples/s"
            if record.request.kind == "trial":
                self._best = max(self._best, measurement.samples_per_sec)
        elif record.check and record.check.problem:
            result = "excluded"
        if record.failure or not self._err.is_terminal:
            self.say(f"{_activity(record.request)}: {result} ({record.seconds:.1f} s)")


def print_findings(outcome: Outcome, *, is_verbose: bool) -> None:
    """Print the verdict, what changed, the stages, the next steps and the warnings.

    With `is_verbose`, also what was wrong with the baseline, the settings that were ruled out, and the other notes.
    """
    out, measured = console(), outcome.measured
    styles = {"repaired": "bold yellow", "faster": "bold green"}
    out.print(wording.headline(outcome), style=styles.get(measured.verdict or "", "bold"))
    for line in (
        *(f"  {change}" for change in wording.changes(outcome)),
        wording.describe_cache(measured),
        wording.ceiling_line(measured),
        wording.epoch_line(outcome.epoch),
        wording.stand_in(measured),
    ):
        if line:
            out.print(line)
    for finding in outcome.findings:
        if finding.about == "baseline" and is_verbose:
            print_paragraph(out, wording.finding_title(finding), finding.evidence)
    if outcome.tried:
        out.print()
        rows = [[name, wording.rate(rate) if rate else "excluded"] for name, rate in outcome.tried.items()]
        print_table(out, ("choices", "samples/s"), rows, [0])
    if outcome.time_breakdown:
        out.print()
        print_stages(out, outcome.time_breakdown)
    out.print()
    for number, finding in enumerate(next_steps(outcome.findings), 1):
        is_step = finding.about == "tuned" and finding.next_step is not None
        title = f"{number}. {finding.title}." if is_step else wording.finding_title(finding)
        print_paragraph(out, title, f"{finding.evidence} {describe_next_step(finding)}".strip())
    for exclusion in outcome.excluded if is_verbose else ():
        print_paragraph(out, f"Excluded: {exclusion.scope}.", exclusion.reason)
    for note in outcome.notes if is_verbose else outcome.warnings:
        out.print(f"Note: {note}")


def print_outcome(config: Config, outcome: Outcome, *, is_verbose: bool = False) -> None:
    """Print the result of `autotune search`, and the command to go on with."""
    print_findings(outcome, is_verbose=is_verbose)
    out, path = console(), display_path(outcome.profile.path)
    is_unsettled = outcome.measured.cut_short or bool(outcome.unresolved_gain)
    out.print()
    if not is_verbose:
        out.print("'autotune report' has the trials, the settings that were ruled out, and all caveats.", style="dim")
    if outcome.kept:
        out.print(f"Kept {path}: no other settings were confirmed better than its own.", soft_wrap=True)
        if (kept := with_knobs(outcome.profile.settings, **outcome.profile.boost)) != outcome.settings:
            out.print(f"  It has {describe_knobs(knob_values(kept) | dict(kept.boosts))}")
    else:
        then = "Search again before you commit it" if is_unsettled else "Commit it"
        out.print(f"Wrote {path} in {outcome.seconds:.0f} s. {then}.", soft_wrap=True)
    if is_unsettled and not outcome.kept and outcome.measured.verdict == "unchanged":
        budget = f" --budget {max(1, round(outcome.seconds / 15))}m" if outcome.measured.cut_short else ""
        out.print(f"  autotune search {shlex.quote(config.display_path)}{budget}", soft_wrap=True)
    elif config.command:
        out.print("Train with:")
        words = [word.replace("{scratch}", "OUTPUT_FOLDER") for word in config.command]
        tail = f" -- {shlex.join(words)}" if config.has_placeholder("scratch") else ""
        out.print(f"  autotune run {shlex.quote(config.display_path)}{tail}", soft_wrap=True)
    else:
        # A dataset that is passed in would not have the choices.
        arguments = [] if choices_named_in(config.dataset) else ["dataset"]
        if config.path.name != DEFAULT_NAME:
            arguments.append(f"config={config.display_path!r}")
        out.print(
            "In your training code:\n  from autotune import load_tuned_loader\n  loader = "
            f"load_tuned_loader({', '.join(arguments)})",
            soft_wrap=True,
        )


def print_in_process_outcome(outcome: Outcome, workers: int, remark: str) -> None:
    """Print the result of `tune_loader()`, which has no config, flags or report. `remark` is the safeguards'."""
    notes = tuple(note.replace("--budget", "the budget") for note in outcome.notes if "'search:'" not in note)
    advice = f'Pass cache="all". {VOUCH_FOR_CODE}'
    findings = (
        dataclasses.replace(each, next_step=advice) if each.kind == "cache" else each for each in outcome.findings
    )
    print_findings(dataclasses.replace(outcome, notes=notes, findings=tuple(findings)), is_verbose=True)
    if remark:
        print(f"\nIt keeps num_workers={workers} after all: {remark}")
    which = "the same" if outcome.settings == outcome.evidence.baseline else "these"
    print(f"\nThe returned loader has {which} settings. Yours is as it was.")


def outcome_document(outcome: Outcome) -> dict[str, Any]:
    """Return what `search --json` prints."""
    evidence, epoch = outcome.evidence, outcome.epoch

    def trial(record: Record) -> dict[str, Any]:
        measurement, failure = record.measurement, record.failure
        figures = (
            {name: value for name, value in vars(measurement).items() if name not in _NESTED} if measurement else {}
        )
        return {
            "purpose": record.request.purpose,
            "settings": knob_values(record.settings),
            "boosts": dict(record.settings.boosts),
            "score": evidence.score(measurement) if measurement else None,
            "failure": {"kind": failure.kind, "message": failure.message} if failure else None,
        } | figures

    return as_document(outcome.profile) | {
        "verdict": outcome.measured.verdict,
        "profile": str(outcome.profile.path),
        "written": not outcome.kept,
        "baseline": knob_values(evidence.baseline),
        "baseline_fault": outcome.baseline_fault,
        "speedup": outcome.speedup,
        "inconclusive": bool(outcome.unresolved_gain),
        "epoch": epoch and {"speedup": epoch.speedup, "baseline": epoch.split("before"), "tuned": epoch.split("after")},
        "findings": [dataclasses.asdict(finding) for finding in outcome.findings],
        "stages": outcome.time_breakdown and dataclasses.asdict(outcome.time_breakdown),
        # The key for the baseline's choices is a released name.
        "combinations": {
            "today's choices" if key == BASELINE_CHOICES else key: rate for key, rate in outcome.tried.items()
        },
        "excluded": [dataclasses.asdict(exclusion) for exclusion in outcome.excluded],
        "notes": [*filter(None, [wording.stand_in(outcome.measured)]), *outcome.notes],
        "trials": [trial(record) for record in evidence.records if record.request.kind == "trial"],
        "seconds": round(outcome.seconds, 1),
        "log": outcome.log,
    }
