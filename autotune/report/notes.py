"""The caveats of a search's result: what was not measured, not checked, or may change a seeded run."""

import dataclasses
import sys
from collections.abc import Iterator

from autotune.config.knobs import ONLY_ON_LINUX
from autotune.config.settings import Settings, describe_knobs, has_other_workers, knob_values
from autotune.config.train_config import Config
from autotune.measure.evidence import Evidence
from autotune.measure.records import DataCheck, mean_rate
from autotune.profiles.identity import LoaderId
from autotune.report.trainer_flags import worker_flag
from autotune.safety.policy import ANY_CHANGE, OTHER_COUNTS, PINNING, UNPROVEN_COUNTS, SafetyPolicy
from autotune.search.epoch import RestOfEpoch
from autotune.search.result import SearchResult


def warnings_on(result: SearchResult) -> Iterator[str]:
    """Yield the notes that the user should act on, or that change what training does. The terminal always has them."""
    yield from _on_the_budget(result)
    yield from _on_the_workload(result)
    yield from _on_changes_to_the_data(result)
    if result.config.command and result.best.verdict == "faster" and not (result.rest and result.rest.whole):
        yield "The gain is that of the training loop. Validation and checkpoints were not timed, and lower it."
    yield from result.notes


def notes_on(result: SearchResult) -> Iterator[str]:
    """Yield all notes, the warnings first."""
    yield from warnings_on(result)
    if result.config.command:
        yield from _on_the_epoch(result.rest)
    yield from _on_the_checks(result)
    yield from _on_unsearched_knobs(result.config, result.knobs.evidence)
    yield from _on_the_choices(result)


def _on_the_epoch(rest: RestOfEpoch | None) -> Iterator[str]:
    """Say which parts of the epoch the rate leaves out."""
    if rest and rest.notes:
        yield from rest.notes
    elif not (rest and rest.survey and rest.survey.complete):
        yield "The end of an epoch was not reached, so the rate leaves out validation and what else comes there."
    else:
        for name in rest.survey.unmeasured:
            yield f"The rate leaves out the loader over {LoaderId.parse(name).label}: no pass over it could be timed."


def _on_the_budget(result: SearchResult) -> Iterator[str]:
    """Say what the budget cut short."""
    knobs = result.knobs
    if knobs.is_final:
        if (finalist := knobs.finalist) and finalist != knobs.settings:
            rate = mean_rate(knobs.runs(finalist))
            yield f"Not confirmed, and not used: {rate:,.0f} samples/s with {describe_knobs(knob_values(finalist))}."
    elif knobs.is_hurried and dataclasses.replace(knobs, is_hurried=False).next() is not None:
        yield "Some trials were left out, to keep enough time for confirming the best. Raise --budget for them."
    elif result.boosts.is_cut_short and not result.best.settings.boosts:
        yield "Too little of the budget was left to try boosts and confirm them. Raise --budget."


def _on_the_workload(result: SearchResult) -> Iterator[str]:
    """Point out what the user should act on: threads that would pay, a doubtful loader, a new batch size."""
    config, workload = result.config, result.knobs.evidence.workload
    may_change = all(each.against != ANY_CHANGE for each in result.knobs.ranking.policy.constraints)
    if config.boost and "fetch_threads" not in config.named_boosts and may_change and result.boosts.threads_would_pay:
        yield (
            "Loading mostly waits, so threads would do the same with far fewer workers. If the dataset's __getitem__ "
            "is thread-safe, put 'fetch_threads: auto' under 'search:'."
        )
    if config.command and workload.loader_group and not workload.loader_group.trains and not config.train_loader:
        yield "No backward() followed this loader's batches. If the script trains on another, set train_loader."
    probes = [probe for _, probe in result.knobs.evidence.probes]
    if workload.unusable_gpu:
        yield (
            f"torch could not use the GPU ({workload.unusable_gpu}), so this was a run on the CPU. Its profile is for "
            "a machine without a GPU. Check torch.cuda.is_available(), and search again."
        )
    elif workload.machine.gpu and config.step_kind not in ("sleep", "none") and not any(p.on_gpu for p in probes):
        yield "The step did not use the GPU. If it does in training, search with the command that training uses."
    if (costs := result.knobs.evidence.sample_costs) and costs.memoized is not None and not workload.trainer:
        keeps = "The dataset keeps what it has read" + (f", in {costs.growing}" if costs.growing else "")
        if result.knobs.evidence.keeps_memo(result.best.settings):
            yield f"{keeps}. So the rate is that of later epochs, projected as if all samples stay in memory."
        else:
            yield f"{keeps}. That helps little here, as each worker has only what it has read itself."
    before, after = workload.baseline.batch_size, result.best.settings.batch_size
    if before != after:
        yield f"The batch size changed from {before} to {after}: the learning rate may need to change with it."


def _on_changes_to_the_data(result: SearchResult) -> Iterator[str]:
    """Say what the recommended settings change about the data, and whether a sample may be bad."""
    evidence, policy = result.knobs.evidence, result.knobs.ranking.policy
    baseline, settings, check = evidence.baseline, result.best.settings, result.best.check
    is_changed = has_other_workers(baseline, settings)
    if settings.num_workers and not check and (is_changed or not result.knobs.is_final):
        yield "The samples that these workers deliver could not be checked."
    if check and check.reseed:
        remedy = "autotune reseeds them in training; `export` cannot." if is_changed else "They do so already."
        yield f"Workers would repeat random numbers, from copies of a generator or from equal seeds. {remedy}"
    if is_changed and evidence.workload.stream:
        yield (
            "With these workers the stream comes in another order, and each batch from one worker's shards. "
            "A seeded run changes. If a shard holds one class or source, shuffle the data before it is sharded."
        )
        if "num_workers" not in result.config.fixed:
            yield "Each run checks the stream before its first batch. That takes seconds, which the gain leaves out."
    elif is_changed:
        order = (
            "" if baseline.num_workers and settings.num_workers else ", and perhaps another order from its second epoch"
        )
        yield f"If loading draws random numbers, a seeded run now gets other random augmentations{order}."
    for request, failure in evidence.failures:
        may_be_the_data = request.settings in (baseline, settings) or (failure.kind == "error" and failure.midway)
        if may_be_the_data and not policy.baseline_fault:
            yield f"One run failed and a later one did not. A sample may be bad: {failure.message}\n{failure.details}"
            break


def _on_the_checks(result: SearchResult) -> Iterator[str]:
    """Say what the data checks covered, and how to get a worker count that they could not allow."""
    evidence, best = result.knobs.evidence, result.best
    if best.check:
        yield _what_was_checked(evidence, best.check, best.settings)
    if any(each.against in (OTHER_COUNTS, UNPROVEN_COUNTS) for each in result.knobs.ranking.policy.constraints):
        flag = worker_flag(result.config.command or ())
        place = flag and f"{flag[0].rstrip(' =')} in the command"
        yield f"For another worker count, change {place or 'it where the loader is built'}, and search again."


def _what_was_checked(evidence: Evidence, check: DataCheck, settings: Settings) -> str:
    """List what the data checks covered, and what they did not."""
    checked = [*check.checked, "caches"]
    if evidence.of_kind("sizes"):
        checked.append("batch sizes")
    unchecked = check.unchecked if evidence.workload.stream else ("the other samples", *check.unchecked)
    note = f"Checked: {', '.join(checked)}. Not checked: {'; '.join(unchecked) or 'later epochs'}."
    if settings.persistent_workers and not evidence.baseline.persistent_workers:
        note += " In training, a change to the dataset restarts the persistent workers."
    return note


def _on_unsearched_knobs(config: Config, evidence: Evidence) -> Iterator[str]:
    """Name the knobs and values that were left out, with the reason or how to turn them on."""
    workload = evidence.workload
    if workload.has_worker_init and workload.baseline.num_workers and "num_workers" in evidence.space.searched:
        yield "No trial ran without workers, where torch would skip the worker_init_fn."
    if "batch_size" not in workload.tunable and config.command:
        yield (
            "Batch size was not searched. For that, put {batch_size} in the command, or take it from "
            "load_tuned_loader(), and 'batch_size: auto' under 'search:'."
        )
    elif "batch_size" in workload.tunable and "batch_size" not in config.candidates:
        yield "Batch size was not searched. To turn that on, put 'batch_size: auto' under 'search:'."
    if refusal := next((each for each in SafetyPolicy(evidence).constraints if each.against == PINNING), None):
        yield f"pin_memory stays as the script has it. {refusal.reason}"
    if sys.platform != "linux" and config.boost:
        yield ONLY_ON_LINUX
    if not workload.can_pin:
        yield "pin_memory was not measured: this machine has no accelerator that can pin."


def _on_the_choices(result: SearchResult) -> Iterator[str]:
    """Say how far the choices were compared, and which were not tried."""
    config = result.config
    if config.combination and not any(config.choices[name].changes_data for name, _ in config.combination):
        yield "Under other choices, only the training loader's first batches were compared with the baseline's."
    if result.choices and result.choices.is_cut_short:
        untried = ", ".join(result.choices.untried) or "more combinations of choices"
        yield f"The budget left no time to try {untried}. Raise --budget."
