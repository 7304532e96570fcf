"""What a result must own up to."""

import dataclasses
import itertools
import statistics

from autotune.config.settings import Settings, describe_knobs, knob_values
from autotune.config.train_config import Config
from autotune.measure.records import EpochSurvey, Request
from autotune.safety.holds import OTHER_COUNTS, UNPROVEN_COUNTS, has_other_workers
from autotune.search.boosts import Boosting
from autotune.search.decision import Decision


def notes_on(config: Config, decision: Boosting, settings: Settings) -> list[str]:
    evidence = decision.evidence
    workload, baseline, notes = evidence.workload, evidence.baseline, []
    if decision.is_final:
        notes.append("The budget cut confirmation short, so there may be more to gain. Raise --budget.")
        if (finalist := decision.finalist) and finalist != decision.plain.settings:
            rate = statistics.geometric_mean([run.samples_per_sec for run in decision.runs(finalist)])
            notes.append(
                f"Not confirmed, and not used: {rate:,.0f} samples/s with {describe_knobs(knob_values(finalist))}."
            )
    elif decision.hurried and dataclasses.replace(decision.plain, hurried=False).next() is not None:
        notes.append("The budget ended the search before all its trials, so there may be more to gain. Raise --budget.")
    elif decision.is_cut_short and not decision.won:
        notes.append("The budget left no time to confirm boosts, so there may be more to gain. Raise --budget.")
    if config.boost and "fetch_threads" not in config.named_boosts and decision.plan.threads_would_pay:
        notes.append(
            "Loading mostly waits, so threads would do the same with far fewer workers. If the dataset's __getitem__ "
            "is thread-safe, put 'fetch_threads: auto' under 'search:'."
        )
    if config.command and workload.stage and not workload.stage.trains and not config.train_loader:
        notes.append("No backward() followed this loader's batches. If the script trains on another, set train_loader.")
    if settings.batch_size != baseline.batch_size:
        notes.append(
            f"The batch size changed from {baseline.batch_size} to {settings.batch_size}: "
            "the learning rate may need to change with it."
        )
    notes += _on_the_data(config, decision, settings)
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


def _on_the_data(config: Config, decision: Decision, settings: Settings) -> list[str]:
    evidence, check, notes = decision.evidence, decision.check, []
    baseline = evidence.baseline
    is_changed = has_other_workers(baseline, settings)
    if check:
        checked = [*check.checked, "caches", *["batch sizes"] * evidence.asked(Request("sizes", baseline))]
        watched = " In training, a change to the dataset restarts the persistent workers."
        unchecked = [*["the other samples"] * (not evidence.workload.stream), *check.unchecked]
        notes.append(
            f"Checked: {', '.join(checked)}. Not checked: {'; '.join(unchecked) or 'later epochs'}."
            + watched * (settings.persistent_workers > baseline.persistent_workers)
        )
    elif settings.num_workers:
        notes.append("The samples that these workers deliver could not be checked.")
    if check and check.reseed:
        notes.append(
            "Workers would repeat random numbers, from copies of a generator or from equal seeds. "
            + ("autotune reseeds them in training; `export` cannot." if is_changed else "They do so today.")
        )
    if is_changed and evidence.workload.stream:
        notes.append(
            "With these workers the stream comes in another order, and each batch from one worker's shards. "
            "A seeded run changes. If a shard holds one class or source, shuffle the data before it is sharded."
        )
    elif is_changed:
        has_had = baseline.num_workers and settings.num_workers
        order = "" if has_had else ", and perhaps another order from its second epoch"
        notes.append(f"A seeded run gets other random augmentations with these workers{order}.")
    if evidence.keeps_cache(baseline):
        notes.append(
            "The dataset keeps what it has read, which other workers would lose. So the baseline's rate is that of "
            "later epochs, projected as if all samples stay cached."
        )
    scopes = {constraint.scope for constraint in decision.ranking.constraints.learnt}
    if scopes & {OTHER_COUNTS, UNPROVEN_COUNTS}:
        words = [part for word in config.command or () for part in word.split("=")]
        flags = [flag for flag, value in itertools.pairwise(words) if value == str(baseline.num_workers)]
        place = next((f"{flag} in the command" for flag in flags if "work" in flag.lower() or flag == "-j"), None)
        notes.append(f"For another worker count, change {place or 'it where the loader is built'}, and search again.")
    failures = [
        r.failure
        for r in evidence.records
        if r.failure and (r.settings in (baseline, settings) or (r.failure.kind == "error" and r.failure.midway))
    ]
    if failures and not decision.ranking.constraints.baseline_fault:
        first = failures[0]
        notes.append(
            f"One run failed and a later one did not, so a sample may be bad: {first.message}\n{first.details}"
        )
    return notes


def left_out(survey: EpochSurvey | None) -> list[str]:
    """What of a script's epoch the result does not cover."""
    if survey is None or not survey.complete:
        return ["The end of an epoch was not reached, so the rate leaves out validation and what else comes there."]
    return [f"The rate leaves out '{name}': no pass over it could be timed." for name in survey.unmeasured]
