"""A finished search: the profile to write, and all that is said about it."""

import dataclasses
import itertools
import math
import statistics
from typing import TYPE_CHECKING, Any

from autotune.config.settings import Settings, changed_knobs, describe_knobs, with_knobs
from autotune.config.train_config import HASH_VERSION, Config
from autotune.measure.evidence import Evidence
from autotune.measure.records import LoaderInfo, Measurement
from autotune.profiles.identity import LoaderEntry, command_terms, without_none
from autotune.profiles.storage import Measured, Profile, profile_folder
from autotune.report.analysis import RunAnalysis
from autotune.report.baseline_findings import mistakes
from autotune.report.diagnosis import diagnose
from autotune.report.doubts import CUT_SHORT, doubts
from autotune.report.findings import Finding, in_a_line, next_steps
from autotune.report.notes import left_out, notes_on
from autotune.report.time_breakdown import TimeBreakdown, account_for
from autotune.safety.memory import MB
from autotune.safety.policy import Constraint
from autotune.search.boosts import Boosting
from autotune.search.decision import Decision
from autotune.search.epoch import EpochPart, WholeEpoch, whole_epoch
from autotune.search.plan import TrialPlan

if TYPE_CHECKING:  # it brings Optuna with it
    from autotune.search.stages import RestOfEpoch

_SLOWER = 0.97  # a whole epoch under this is not put down to noise


@dataclasses.dataclass(frozen=True)
class Rate:
    """Samples/s with 95% limits."""

    value: float
    low: float
    high: float


@dataclasses.dataclass(frozen=True)
class Exclusion:
    scope: str
    reason: str


@dataclasses.dataclass(frozen=True)
class Outcome:
    config: str
    profile: Profile  # as committed, if `kept`
    settings: Settings  # what this search found, with `measured`
    measured: Measured
    evidence: Evidence
    rates: dict[str, Rate]  # baseline, tuned and ceiling, where measured
    speedup: float | None
    baseline_fault: str | None
    findings: tuple[Finding, ...]
    excluded: tuple[Exclusion, ...]
    notes: tuple[str, ...]
    kept: bool = False
    seconds: float = 0.0
    log: str = ""
    epoch: WholeEpoch | None = None
    account: TimeBreakdown | None = None
    chosen: tuple[str, ...] = ()  # the user's choices that it changed, in words
    tried: dict[str, float | None] = dataclasses.field(default_factory=dict)  # each combination's first rate


def rounded(value: float | None, digits: int = 3) -> float | None:
    return None if value is None else float(f"{value:.{digits}g}")


def rate_of(evidence: Evidence, runs: list[Measurement]) -> Rate:
    rates = [run.samples_per_sec for run in runs]
    mean = statistics.geometric_mean(rates)
    spread = statistics.stdev(rates) / mean if len(rates) > 1 else 0.0
    half = 2 * max(spread, statistics.fmean(map(evidence.noise, runs))) / math.sqrt(len(runs))
    return Rate(mean, mean / (1 + half), mean * (1 + half))


def conclude(config: Config, decision: Decision, rest: "RestOfEpoch | None" = None) -> Outcome:
    """`rest` is what was found of a script's other stages."""
    decision = decision if isinstance(decision, Boosting) else Boosting.after(decision, {})
    epoch, remarks = whole_epoch(decision, rest) if rest else None, list(rest.notes if rest else ())
    has_other_threads = rest is not None and any(other.untuned for other in rest.stages)
    if has_other_threads and epoch and epoch.speedup < _SLOWER and decision.verdict != "repaired":
        remarks.append("Training alone could be faster, but its thread count would cost the rest of the epoch more.")
        decision, epoch = dataclasses.replace(decision, overruled=True), None
    evidence, settings, fault = decision.evidence, decision.settings, decision.ranking.constraints.baseline_fault
    plain = decision.plain.settings
    assert settings and plain
    tuned, before = decision.runs(settings), [] if fault else decision.runs(evidence.baseline)
    ceiling = evidence.probe(settings.batch_size) if config.step_kind != "none" else None
    runs = {"baseline": before, "tuned": tuned, "ceiling": [ceiling] if ceiling else []}
    rates = {name: rate_of(evidence, each) for name, each in runs.items() if each}
    run, findings = _diagnosed(config, decision, settings, before, epoch)
    speedup, interval = decision.gain or (None, None)
    if settings.boosts and interval:  # the rates that are shown were taken apart, so their ratio has the drift in it
        speedup = rates["tuned"].value / rates["baseline"].value
        interval = min(interval[0], speedup), max(interval[1], speedup)
    plain_share = decision.plain_rate and decision.plain_rate / rates["tuned"].value
    others = epoch.parts[1:] if epoch else ()
    if epoch and any(part.trains for part in others):
        rates, gain, limits = _of_all_training([part for part in epoch.parts if part.trains], rates)
        speedup, interval = (
            (gain, limits) if any(part.interval for part in epoch.parts if part.trains) else (None, None)
        )
    verdicts = {decision.verdict, *(part.verdict for part in others)}
    busy = [run.gpu_busy for run in tuned if run.gpu_busy is not None]
    brief = {name: rounded(rate.value) for name, rate in rates.items()}
    measured = Measured(
        next(verdict for verdict in ("repaired", "faster", "leaner", "unchanged") if verdict in verdicts),
        samples_per_sec=brief["tuned"],
        baseline_samples_per_sec=brief.get("baseline"),
        ceiling_samples_per_sec=brief.get("ceiling"),
        speedup_interval=(round(interval[0], 2), round(interval[1], 2)) if interval else None,
        gpu_busy=round(statistics.fmean(busy), 2) if busy else None,
        data_wait=round(statistics.fmean(evidence.lost(run, settings.batch_size) for run in tuned), 2),
        bottleneck=run.bottleneck,
        step=config.step_kind,
        cut_short=decision.is_final,
        epoch_seconds=rounded(epoch.seconds("after")) if epoch else None,
        baseline_epoch_seconds=rounded(epoch.seconds("before")) if epoch else None,
        plain_samples_per_sec=rounded(plain_share and plain_share * rates["tuned"].value),
    )
    machine = evidence.workload.machine
    profile = Profile(
        profile_folder(config) / f"{machine.name}.yaml",
        plain,
        evidence.space.searched,
        measured,
        machine,
        {"hash_version": HASH_VERSION, "hashes": config.hashes} | _seen(config, decision, settings, others),
        _requirements(decision, plain, settings),
        changed_knobs(plain, settings),
        findings=tuple(map(in_a_line, next_steps(findings))),
    )
    faults = (
        [other.decision.ranking.constraints.baseline_fault for other in rest.stages if other.decision] if rest else []
    )
    fault = next(filter(None, [fault, *faults]), None)
    if config.command and not remarks:
        remarks += left_out(rest.survey if rest else None)
    return Outcome(
        config.shown,
        profile,
        settings,
        measured,
        decision.all_evidence,
        rates,
        speedup,
        fault.reason if fault else None,
        tuple(findings),
        (*_exclusions(decision, plain), *_excluded_boosts(decision)),
        tuple(dict.fromkeys([*remarks, *notes_on(config, decision, settings)])),
        epoch=epoch,
        account=account_for(run, epoch),
    )


def _diagnosed(
    config: Config, decision: Boosting, settings: Settings, before: list[Measurement], epoch: WholeEpoch | None
) -> tuple[RunAnalysis, list[Finding]]:
    """The run that the findings are of. Those on what is left come first, then the baseline's, then the doubts."""
    ranking, baseline, plain = decision.ranking, decision.evidence.baseline, decision.plain.settings
    if decision.is_final and decision.verdict == "unchanged":
        settings = decision.finalist or settings  # it may have cured what limits the baseline
    run = RunAnalysis(decision.ranking_as_trained, settings, runs := decision.runs(settings))
    findings = diagnose(run, epoch, has_step=config.step_kind != "none")
    if before and plain and plain != baseline:
        findings += mistakes(RunAnalysis(ranking, baseline, before), RunAnalysis(ranking, plain, decision.runs(plain)))
    return run, [*findings, *doubts(run.ranking, settings, runs), *[CUT_SHORT] * decision.is_final]


def _requirements(decision: Decision, *each: Settings) -> dict[str, float]:
    """Enough for any of these settings, as training may fall back to the plain ones."""
    needs = [decision.ranking.constraints.memory.needs(settings, spare=False) for settings in each]
    shared, memory = max(need.shared_memory for need in needs), max(need.memory for need in needs)
    return {"shared_memory_mb": math.ceil(shared / MB), "memory_mb": rounded(memory // MB, 2) or 0}


def _of_all_training(
    parts: list[EpochPart], first: dict[str, Rate]
) -> tuple[dict[str, Rate], float, tuple[float, float]]:
    """The rates over several training stages, their gain, and its limits. `first` are those of the first stage."""

    def samples(part: EpochPart) -> float:
        signs = part.loaders[0]
        return part.samples_per_sec * part.after.total if part.samples_per_sec else signs.items or 0

    before, after = (sum(getattr(part, when).total for part in parts) for when in ("before", "after"))
    fed = sum(samples(part) / part.ceiling if part.ceiling else part.after.total for part in parts)
    rates, total = {}, sum(map(samples, parts))
    for name, seconds in (("baseline", before), ("tuned", after), ("ceiling", fed)):
        if own := first.get(name):
            rates[name] = Rate(*(total / seconds * value / own.value for value in dataclasses.astuple(own)))
    low, high = (
        before / sum(part.before.total / part.interval[end] if part.interval else part.after.total for part in parts)
        for end in (0, 1)
    )
    return rates, before / after, (min(low, before / after), max(high, before / after))


def _seen(config: Config, decision: Decision, settings: Settings, others: tuple[EpochPart, ...]) -> dict[str, Any]:
    """The signs by which a run knows the loaders again, and knows that they have changed."""
    if not (stage := decision.evidence.workload.stage):
        return {}

    def entry(
        signs: LoaderInfo, reseed: bool = bool(decision.check and decision.check.reseed), **more: Any
    ) -> LoaderEntry:
        return LoaderEntry(**vars(signs) | more, checked=True, reseed=reseed or None)

    shapes = {run.shape for each, run in decision.evidence.trials if each.batch_size == settings.batch_size}
    first = entry(
        stage.loaders[0],
        batch_size=settings.batch_size,
        shape=shapes.pop() or None if len(shapes) == 1 else None,
        samples_per_sec=rounded(statistics.geometric_mean([run.samples_per_sec for run in decision.runs(settings)])),
        tuned=True,
    )
    loaders = [first, *(entry(each, tuned=settings != decision.evidence.baseline) for each in stage.loaders[1:])]
    for part in others:
        knobs = (
            {knob: getattr(part.settings, knob) for knob in part.searched} if part.settings != part.baseline else None
        )
        loaders += [entry(each, part.reseed, settings=knobs) for each in part.loaders]
    seen: dict[str, Any] = {"loader": first.name} | ({"loader_items": first.items} if first.items else {})
    if config.command:
        sizes = {*(first.shape or ()), *filter(None, (each.batch_size for each in loaders))}
        seen["command_terms"] = command_terms(config.command, sizes)
    return seen | {"loaders": [without_none(each) for each in loaders]}


def _excluded_boosts(decision: Boosting) -> list[Exclusion]:
    return [
        Exclusion(describe_knobs(dict(each.boosts)), f"{why.rstrip('.')}.")
        for each, why in decision.plan.faults.items()
    ]


def _matters(constraint: Constraint, decision: Decision) -> bool:
    """A hold may be against what the baseline has already, or what the search would not have tried."""
    options, baseline = decision.evidence.space.options, decision.evidence.baseline
    knobs = ("num_workers", "persistent_workers", "batch_size")
    nearby = (
        with_knobs(baseline, **dict(zip(knobs, values, strict=True)))
        for values in itertools.product(*(options[knob] for knob in knobs))
    )
    return constraint.cause != "hold" or any(map(constraint.covers, nearby))


def _exclusions(decision: Decision, settings: Settings) -> list[Exclusion]:
    ranking = decision.ranking
    constraints = [each for each in ranking.constraints.learnt if each.scope and _matters(each, decision)]
    if decision.evidence.probe(settings.batch_size):
        # Of the many settings that do not fit, name the one that would have been tried.
        def only_too_large(each: Settings) -> bool:
            return not any(constraint.covers(each) for constraint in constraints)

        wanted = TrialPlan(ranking).prediction(settings, only_too_large)
        constraints += (
            [constraint] if wanted and (constraint := ranking.constraints.refusal(wanted)) and constraint.scope else []
        )
    return list(
        {constraint.scope: Exclusion(constraint.scope, constraint.reason) for constraint in constraints}.values()
    )
