"""A finished search: the profile to write, and all that is said about it."""

import dataclasses
import math
import statistics
from typing import Any

from autotune.config import HASH_VERSION, Config
from autotune.profile import Measured, Profile, profile_folder
from autotune.report.diagnosis import Finding, diagnose
from autotune.search.decision import Decision
from autotune.search.evidence import Evidence
from autotune.search.fit import MB
from autotune.search.plan import Plan
from autotune.settings import Settings, describe, knob_values
from autotune.trial.messages import Measurement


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


def _rounded(value: float | None, digits: int = 3) -> float | None:
    return None if value is None else float(f"{value:.{digits}g}")


def _rate(evidence: Evidence, runs: list[Measurement]) -> Rate:
    rates = [run.samples_per_sec for run in runs]
    mean = statistics.geometric_mean(rates)
    spread = statistics.stdev(rates) / mean if len(rates) > 1 else 0.0
    half = 2 * max(spread, statistics.fmean(map(evidence.noise, runs))) / math.sqrt(len(runs))
    return Rate(mean, mean / (1 + half), mean * (1 + half))


def _runs(decision: Decision, settings: Settings) -> list[Measurement]:
    """Confirmation's runs. Those that chose the settings only if the budget left no others."""
    confirmed = decision.duel.runs(settings) if decision.duel else []
    return confirmed or [found for each, found in decision.evidence.trials if each == settings]


def conclude(config: Config, decision: Decision, settings: Settings, *, cut_short: bool) -> Outcome:
    evidence, duel, verdict = decision.evidence, decision.duel, decision.verdict
    fault = decision.judge.rules.baseline_fault
    tuned, before = _runs(decision, settings), [] if fault else _runs(decision, evidence.baseline)
    ceiling = evidence.probe(settings.batch_size) if config.step_kind != "none" else None
    runs = {"baseline": before, "tuned": tuned, "ceiling": [ceiling] if ceiling else []}
    rates = {name: _rate(evidence, each) for name, each in runs.items() if each}
    bottleneck, findings = diagnose(decision.judge, settings, tuned, before, config.step_kind)
    if cut_short and verdict == "unchanged" and decision.finalist not in (None, settings):
        # Other settings may yet cure what limits the baseline.
        findings = [finding for finding in findings if finding.about == "measurement"]
    busy = [run.gpu_busy for run in tuned if run.gpu_busy is not None]
    gained = duel if verdict in ("faster", "leaner") else None
    interval = gained.interval if gained else None
    rounded = {name: _rounded(rate.value) for name, rate in rates.items()}
    measured = Measured(
        verdict,
        samples_per_sec=rounded["tuned"],
        baseline_samples_per_sec=rounded.get("baseline"),
        ceiling_samples_per_sec=rounded.get("ceiling"),
        speedup_interval=(round(interval[0], 2), round(interval[1], 2)) if interval else None,
        gpu_busy=round(statistics.fmean(busy), 2) if busy else None,
        data_wait=round(statistics.fmean(run.data_wait for run in tuned), 2),
        bottleneck=bottleneck,
        step=config.step_kind,
        cut_short=cut_short,
    )
    needs, workload = decision.judge.rules.fit.needs(settings, spare=False), evidence.workload
    identity: dict[str, Any] = {
        name: value for name in ("loader", "loader_items") if (value := getattr(workload, name))
    }
    profile = Profile(
        profile_folder(config) / f"{workload.machine.name}.yaml",
        settings,
        evidence.space.searched,
        measured,
        workload.machine,
        {"hash_version": HASH_VERSION, "hashes": config.hashes} | identity,
        {
            "shared_memory_mb": math.ceil(needs.shared_memory / MB),
            "memory_mb": _rounded(needs.memory // MB, 2) or 0,
        },
    )
    return Outcome(
        config.shown,
        profile,
        settings,
        measured,
        evidence,
        rates,
        gained.ratio if gained else None,
        fault.reason if fault else None,
        tuple(findings),
        tuple(_exclusions(decision, settings)),
        tuple(dict.fromkeys(_notes(config, decision, settings, cut_short))),
    )


def _exclusions(decision: Decision, settings: Settings) -> list[Exclusion]:
    judge = decision.judge
    rules = [rule for rule in judge.rules.learnt if rule.scope]
    if decision.evidence.probe(settings.batch_size):
        # Of the many settings that do not fit, name the one that would have been tried.
        def only_too_large(each: Settings) -> bool:
            return not any(rule.covers(each) for rule in rules)

        wanted = Plan(judge).prediction(settings, only_too_large)
        rules += [rule] if wanted and (rule := judge.rules.refusal(wanted)) and rule.scope else []
    return list({rule.scope: Exclusion(rule.scope, rule.reason) for rule in rules}.values())


def _notes(config: Config, decision: Decision, settings: Settings, cut_short: bool) -> list[str]:
    evidence = decision.evidence
    workload, baseline, notes = evidence.workload, evidence.baseline, []
    if cut_short:
        notes.append("The budget cut confirmation short, so there may be more to gain. Raise --budget.")
        if (finalist := decision.finalist) and finalist != settings:
            rate = _rate(evidence, _runs(decision, finalist)).value
            notes.append(f"Not confirmed, and not used: {rate:,.0f} samples/s with {describe(knob_values(finalist))}.")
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
    checks = [r.check for r in evidence.records if r.check and r.settings.num_workers == settings.num_workers]
    notes += [note for check in checks for note in check.unchecked]
    if settings.num_workers and not checks:
        notes.append("The samples that these workers deliver could not be checked.")
    failures = [r.failure for r in evidence.records if r.failure and r.settings in (baseline, settings)]
    if failures and not decision.judge.rules.baseline_fault:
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
