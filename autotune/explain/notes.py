"""What a result must own up to."""

import dataclasses
import statistics

from autotune.config import Config
from autotune.records import Request, Survey
from autotune.search.decision import Decision
from autotune.settings import Settings, describe, knob_values


def notes_on(config: Config, decision: Decision, settings: Settings) -> list[str]:
    evidence = decision.evidence
    workload, baseline, notes = evidence.workload, evidence.baseline, []
    if decision.is_final:
        notes.append("The budget cut confirmation short, so there may be more to gain. Raise --budget.")
        if (finalist := decision.finalist) and finalist != settings:
            rate = statistics.geometric_mean([run.samples_per_sec for run in decision.runs(finalist)])
            notes.append(f"Not confirmed, and not used: {rate:,.0f} samples/s with {describe(knob_values(finalist))}.")
    elif decision.hurried and dataclasses.replace(decision, hurried=False).next() is not None:
        notes.append("The budget ended the search before all its trials, so there may be more to gain. Raise --budget.")
    if config.command and workload.stage and not workload.stage.trains and not config.train_loader:
        notes.append("No backward() followed this loader's batches. If the script trains on another, set train_loader.")
    if settings.batch_size != baseline.batch_size:
        notes.append(
            f"The batch size changed from {baseline.batch_size} to {settings.batch_size}: "
            "the learning rate may need to change with it."
        )
    if settings.persistent_workers > baseline.persistent_workers:
        notes.append(
            "Persistent workers keep their first copy of the dataset. If your code changes the dataset between "
            "epochs, put 'persistent_workers: false' under 'search:'."
        )
    checks = [record.check for record in evidence.answers(Request("check", settings)) if record.check]
    notes += [note for check in checks for note in check.unchecked]
    if settings.num_workers and not checks:
        notes.append("The samples that these workers deliver could not be checked.")
    failures = [r.failure for r in evidence.records if r.failure and r.settings in (baseline, settings)]
    if failures and not decision.ranking.constraints.baseline_fault:
        notes.append(f"One run failed and a later one did not, so a sample may be bad: {failures[0].message}")
    if workload.has_worker_init and baseline.num_workers and "num_workers" in evidence.space.searched:
        notes.append("No trial ran without workers, where torch would skip the worker_init_fn.")
    if "batch_size" not in workload.tunable and config.command:
        notes.append(
            "Batch size was not searched. For that, put {batch_size} in the command, or take it from "
            "load_tuned_loader(), and 'batch_size: auto' under 'search:'."
        )
    elif "batch_size" in workload.tunable and "batch_size" not in config.candidates:
        notes.append("Batch size was not searched. To turn that on, put 'batch_size: auto' under 'search:'.")
    if not workload.can_pin:
        notes.append("pin_memory was not measured: this machine has no accelerator that can pin.")
    return notes


def left_out(survey: Survey | None) -> list[str]:
    """What of a script's epoch the result does not cover."""
    if survey is None or not survey.complete:
        return ["The end of an epoch was not reached, so the rate leaves out validation and what else comes there."]
    return [f"The rate leaves out '{name}': no pass over it could be timed." for name in survey.unmeasured]
