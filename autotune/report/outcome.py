"""Turn a search's result into the profile to write and all that is said about it."""

import dataclasses
import itertools
import statistics
from collections.abc import Iterator

from autotune.config.knobs import BOOSTS, CACHE_ALL
from autotune.config.settings import Settings, describe_knobs, with_knobs
from autotune.config.train_config import Config
from autotune.measure.evidence import Evidence
from autotune.measure.records import mean_rate
from autotune.profiles.builder import build_profile, rounded
from autotune.profiles.identity import LoaderInfo
from autotune.profiles.storage import Measured, Profile, profile_loaders
from autotune.report.analysis import RunAnalysis
from autotune.report.baseline_findings import baseline_findings
from autotune.report.cache import cache_fields, wider_cache_findings
from autotune.report.diagnosis import diagnose
from autotune.report.doubts import BUSY, CUT_SHORT, doubts
from autotune.report.findings import Finding, in_a_line, next_steps
from autotune.report.notes import notes_on, warnings_on
from autotune.report.time_breakdown import TimeBreakdown, break_down_time
from autotune.report.trainer_flags import worker_count_findings
from autotune.safety.policy import OTHER_COUNTS, UNPROVEN_COUNTS
from autotune.search.comparison import Estimate, NoisyRate, estimate_rate, noisy_rates
from autotune.search.decision import Recommendation
from autotune.search.epoch import EpochPart, WholeEpoch
from autotune.search.ranking import CHANCE
from autotune.search.result import SearchResult

_UNRESOLVED_GAIN = 1.12  # pairs of runs on a quiet machine rule out as much


@dataclasses.dataclass(frozen=True)
class Exclusion:
    """Settings or choices that were not allowed to win."""

    scope: str
    reason: str


@dataclasses.dataclass(frozen=True)
class Outcome:
    """A finished search, as the terminal, the page and `result.json` have it."""

    config: str
    profile: Profile  # the committed one, if `kept`
    settings: Settings  # what this search found, with `measured`
    measured: Measured
    evidence: Evidence
    rates: dict[str, Estimate]  # samples/s of the baseline, the tuned settings and the ceiling, where measured
    speedup: float | None
    baseline_fault: str | None
    findings: tuple[Finding, ...]
    excluded: tuple[Exclusion, ...]
    notes: tuple[str, ...]
    kept: bool = False  # the committed profile stays
    seconds: float = 0.0
    log: str = ""
    epoch: WholeEpoch | None = None
    time_breakdown: TimeBreakdown | None = None
    chosen: tuple[str, ...] = ()  # the user's choices that it changed, in words
    tried: dict[str, float | None] = dataclasses.field(default_factory=dict)  # each combination's first rate
    # If the baseline stays only because the timings were too noisy: the largest gain that they may hide.
    unresolved_gain: float | None = None
    warnings: tuple[str, ...] = ()  # the notes that must not be missed


def conclude(result: SearchResult) -> Outcome:
    """Diagnose a search, and build its profile. Nothing is written here."""
    config, best, evidence = result.config, result.best, result.knobs.evidence
    epoch = result.rest.whole if result.rest else None
    if epoch and config.combination:
        epoch = epoch.without_before()
    others = epoch.parts[1:] if epoch else ()
    run, findings = _diagnose(result, epoch)
    runs = {"baseline": best.baseline_runs, "tuned": best.runs}
    rates = {name: estimate_rate(noisy_rates(evidence, each)) for name, each in runs.items() if each}
    if config.step_kind != "none" and (probe := evidence.probe(best.settings.batch_size)):
        rates["ceiling"] = estimate_rate([NoisyRate(run.ceiling, evidence.noise(probe))])
    gain = best.gain
    if epoch and not config.combination and any(part.trains for part in others):
        rates, gain = _over_all_training([part for part in epoch.parts if part.trains], rates)
    tuned, shortage = best.settings, evidence.workload.shortage
    if shortage:  # each trial that needed the pooled hand-over had it, the baseline's too
        tuned, gain = with_knobs(tuned, handover=BOOSTS["handover"].on), None
        rates.pop("baseline", None)
    measured = _measured(result, rates, gain, run, epoch)
    profile = build_profile(
        config,
        evidence.workload.machine,
        best.plain,
        tuned,
        searched=evidence.space.searched,
        measured=measured,
        loaders=_loader_entries(evidence, best, others),
        requires=result.knobs.ranking.policy.memory.requirements(best.plain, best.settings),
        findings=map(in_a_line, next_steps(findings)),
    )
    committed = result.committed
    is_beaten = not result.knobs.keeps_committed or bool(result.boosts.faults)
    unresolved_gain = _unresolved_gain(result, run) if measured.verdict == "unchanged" else None
    kept = committed if committed and not is_beaten and (unresolved_gain or _says_no_more(profile, committed)) else None
    fault = result.first_knobs.ranking.policy.baseline_fault
    other_faults = result.rest.baseline_faults if result.rest else []
    return Outcome(
        config.display_path,
        kept or profile,
        tuned,
        measured,
        result.boosts.evidence,
        rates,
        gain.value if gain else None,
        fault.reason if fault else shortage or next(iter(other_faults), None),
        tuple(findings),
        tuple(_exclusions(result)),
        tuple(dict.fromkeys(notes_on(result))),
        kept=kept is not None,
        epoch=epoch,
        time_breakdown=break_down_time(run, epoch),
        chosen=tuple(_describe_changed_choices(config)),
        tried=result.choices.rates if result.choices else {},
        unresolved_gain=unresolved_gain,
        warnings=tuple(dict.fromkeys(warnings_on(result))),
    )


def _unresolved_gain(result: SearchResult, run: RunAnalysis) -> float | None:
    """Return the gain that noise may have hidden from a search that found none, or None if it is too small."""
    if all(settings == run.settings for settings, _ in result.boosts.evidence.trials):
        return None  # no other settings were allowed
    confirmations = (result.knobs.confirmation, result.boosts.confirmation)
    gains = [each.gain.high for each in confirmations if each and each.gain]
    gains.append(1 + CHANCE * result.knobs.evidence.other_cores_stdev / run.evidence.cores)
    gain = run.gain_at(run.rate * max(gains))
    return gain if gain > _UNRESOLVED_GAIN and run.bottleneck != "step" else None


def _measured(
    result: SearchResult, rates: dict[str, Estimate], gain: Estimate | None, run: RunAnalysis, epoch: WholeEpoch | None
) -> Measured:
    """Round the search's figures for the `measured` section of the profile."""
    best, evidence = result.best, result.knobs.evidence
    verdicts = {best.verdict, *(part.verdict for part in (epoch.parts[1:] if epoch else ()))}
    if evidence.workload.shortage:
        verdicts.add("repaired")
    busy = [each.gpu_busy for each in best.runs if each.gpu_busy is not None]
    shown = {name: rounded(rate.value) for name, rate in rates.items()}
    first_epoch = result.boosts.first_epoch_rate(best)
    return Measured(
        next(verdict for verdict in ("repaired", "faster", "leaner", "unchanged") if verdict in verdicts),
        samples_per_sec=shown["tuned"],
        baseline_samples_per_sec=shown.get("baseline"),
        ceiling_samples_per_sec=shown.get("ceiling"),
        speedup_interval=(round(gain.low, 2), round(gain.high, 2)) if gain else None,
        gpu_busy=round(statistics.fmean(busy), 2) if busy else None,
        data_wait=round(run.measurement.data_wait, 2),
        bottleneck=run.bottleneck,
        step=result.config.step_kind,
        cut_short=result.knobs.is_final or bool(result.choices and result.choices.untried),
        epoch_seconds=rounded(epoch.seconds("after")) if epoch else None,
        baseline_epoch_seconds=rounded(epoch.seconds("before")) if epoch and not result.config.combination else None,
        plain_samples_per_sec=rounded(
            best.plain_rate and best.plain_rate / mean_rate(best.runs) * rates["tuned"].value
        ),
        **cache_fields(best.runs[-1].cache, first_epoch and first_epoch / mean_rate(best.runs) * rates["tuned"].value),
    )


def _diagnose(result: SearchResult, epoch: WholeEpoch | None) -> tuple[RunAnalysis, list[Finding]]:
    """Return the analysis of the tuned run, and the findings: on what is left, on the baseline, and the doubts."""
    knobs, first = result.knobs, result.first_knobs
    settings, size = result.best.settings, result.best.settings.batch_size
    ceiling = result.boosts.evidence.ceiling(size) if knobs.evidence.probe(size) else 0.0
    run = RunAnalysis(result.boosts.ranking_for(settings), settings, result.best.runs, ceiling)
    findings = diagnose(run, epoch, has_step=result.config.step_kind != "none")
    findings += wider_cache_findings(run, result.boosts.evidence.cache_costs, result.config)
    if result.counts:
        trainer, command = knobs.evidence.workload.trainer, result.config.command or ()
        findings += worker_count_findings(result.counts, trainer, command, settings.num_workers)
    plain = first.recommendation
    if plain.baseline_runs and plain.settings != first.evidence.baseline and result.best.verdict != "unchanged":
        baseline = RunAnalysis(first.ranking, first.evidence.baseline, plain.baseline_runs)
        best_plain = RunAnalysis(first.ranking, plain.settings, plain.runs)
        findings += baseline_findings(baseline, best_plain, settings.num_workers)
    findings += doubts(run)
    if knobs.is_final:
        findings.append(CUT_SHORT)
    return run, findings


def _over_all_training(
    parts: list[EpochPart], first: dict[str, Estimate]
) -> tuple[dict[str, Estimate], Estimate | None]:
    """Return the rates and the gain over several training loaders that take turns, given the first one's rates."""

    def samples(part: EpochPart) -> float:
        return part.samples_per_sec * part.after.total if part.samples_per_sec else part.loaders[0].items or 0

    before, after = sum(part.before.total for part in parts), sum(part.after.total for part in parts)
    fed = sum(samples(part) / part.ceiling if part.ceiling else part.after.total for part in parts)
    rates, total = {}, sum(map(samples, parts))
    for name, seconds in (("baseline", before), ("tuned", after), ("ceiling", fed)):
        if own := first.get(name):
            rates[name] = own.times(Estimate.around(total / seconds / own.value))
    if not any(part.interval for part in parts):
        return rates, None
    low, high = (
        before / sum(part.before.total / part.interval[end] if part.interval else part.after.total for part in parts)
        for end in (0, 1)
    )
    return rates, Estimate(before / after, min(low, before / after), max(high, before / after))


def _loader_entries(evidence: Evidence, best: Recommendation, others: tuple[EpochPart, ...]) -> list[LoaderInfo]:
    """Return the profile's entry for each loader, by which a later run knows it again."""
    if not (group := evidence.workload.loader_group):
        return []
    reseed = (best.check and best.check.reseed) or None
    is_changed, size = best.settings != evidence.baseline, best.settings.batch_size
    entries = [
        dataclasses.replace(each, tuned=is_changed, checked=best.is_checked, reseed=reseed) for each in group.loaders
    ]
    shapes = {run.shape for each, run in evidence.trials if each.batch_size == size}
    shape = (shapes.pop() or None) if len(shapes) == 1 else None
    rate = rounded(mean_rate(best.runs))
    threads = evidence.baseline.intra_op_threads
    entries[0] = dataclasses.replace(
        entries[0], batch_size=size, intra_op_threads=threads, shape=shape, samples_per_sec=rate, tuned=True
    )
    for part in others:
        knobs = (
            {knob: getattr(part.settings, knob) for knob in part.searched} if part.settings != part.baseline else None
        )
        for each in part.loaders:
            entries.append(dataclasses.replace(each, settings=knobs, checked=part.checked, reseed=part.reseed or None))
    return entries


def _says_no_more(new: Profile, old: Profile) -> bool:
    """Whether the new profile has no gain that the old one lacks, and no other first finding."""

    def gains(profile: Profile) -> set[str]:
        loaders = {each.name for each in profile_loaders(profile)[1:] if each.tuned or each.settings}
        scope = {CACHE_ALL} if profile.boost.get("cache") == CACHE_ALL else set()
        return loaders | (profile.boost.keys() & BOOSTS.keys()) | scope

    titles = {profile.findings[0].partition(". ")[0] for profile in (new, old) if profile.findings}
    was_busy = any(line.startswith(BUSY) for line in (*new.findings, *old.findings))  # which may have changed it
    return gains(new) <= gains(old) and (len(titles) < 2 or was_busy)


def _describe_changed_choices(config: Config) -> Iterator[str]:
    """Yield a line for each choice whose value differs from the baseline's."""
    for name, index in config.combination:
        choice = config.choices[name]
        change = f"{name}: {choice.texts[0] or 'null'} -> {choice.texts[index] or 'null'}"
        yield f"{change}, which changes the data" if choice.changes_data else change


def _exclusions(result: SearchResult) -> Iterator[Exclusion]:
    """Yield the choices, settings and boosts that the search would have tried and that were ruled out."""
    if result.choices:
        yield from itertools.starmap(Exclusion, result.choices.excluded.items())
    ranking, evidence = result.knobs.ranking, result.knobs.evidence
    policy, knobs = ranking.policy, ("num_workers", "persistent_workers", "batch_size")
    offered = [
        with_knobs(evidence.baseline, **dict(zip(knobs, combination, strict=True)))
        for combination in itertools.product(*(evidence.space.options[knob] for knob in knobs))
    ]
    constraints = [
        each for each in policy.constraints if each.test or any(policy.rules_out(each, other) for other in offered)
    ]
    if evidence.probe(result.best.plain.batch_size):
        # Of the many settings that do not fit in memory, name the one that would have been tried.
        named = [each for each in constraints if each.against]
        wanted = ranking.prediction(result.best.plain, lambda s: not any(policy.rules_out(each, s) for each in named))
        if wanted and (refusal := policy.refusal(wanted)):
            constraints.append(refusal)
    reasons = {each.against.replace(UNPROVEN_COUNTS, OTHER_COUNTS): each.reason for each in constraints if each.against}
    yield from itertools.starmap(Exclusion, reasons.items())
    for settings, why in result.boosts.faults.items():
        yield Exclusion(describe_knobs(dict(settings.boosts)), f"{why.rstrip('.')}.")
