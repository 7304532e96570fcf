"""What a live or a watched run says of itself: its history, with a diagnosis for each loader."""

import dataclasses
import math
from collections.abc import Iterator

from autotune.config.knobs import CACHE_FILES
from autotune.live_run.live_loader import LiveLoader
from autotune.live_run.watched_loader import WatchedLoader
from autotune.live_run.windows import Window
from autotune.measure.batch_timer import IntervalStats
from autotune.profiles.machine import Machine
from autotune.profiles.storage import Measured
from autotune.report.analysis import RunAnalysis
from autotune.report.cache import VOUCH_FOR_CODE, describe_cache
from autotune.report.code_findings import CODE_KINDS, WORTH_ADVICE
from autotune.report.diagnosis import diagnose
from autotune.report.findings import Finding, describe_wait, format_duration, format_seconds, format_workers, in_a_line
from autotune.report.history import HISTORY_FORMAT, LoaderHistory, RunHistory
from autotune.report.script_findings import memory_findings, skipping_finding
from autotune.report.time_breakdown import break_down_time

_WORTH_A_LINE = 0.05  # of the time that all loaders' epochs took
_NOTICEABLE = 0.1  # seconds
_FEW_STEPS = 3
_QUEUE_SECONDS = 1.0  # for which batches that were loaded ahead can make new settings look fed
_MAX_CODE_FINDINGS = 2
_OTHER_DRAWS = (
    "Each batch was seeded on its own, so that the workers can change. Random augmentations, and with them the losses, "
    "thus differ from a plain run's. --exact keeps them."
)


def history_of(loaders: list[WatchedLoader], here: Machine, world: int, command: str, *, has_ended: bool) -> RunHistory:
    """Summarise the run so far. The training loader comes first."""
    whole = sum(each.timer.total.seconds for each in loaders)
    shown = [loaders[0], *(each for each in loaders[1:] if each.timer.total.seconds > _WORTH_A_LINE * whole)]
    tracks = tuple(_track(each, command or "CMD") for each in shown)
    notes = list(_on_the_gpu(loaders[0]))
    for each, track in zip(shown, tracks, strict=True):
        if isinstance(each, LiveLoader):
            notes += _on_the_cache(each, track.finding, world)
    if (
        any(track.finding.next_step for track in tracks)
        and loaders[0].timer.gpu
        and loaders[0].recent.gpu.ratio is None
    ):
        notes.append("A GPU works on while the loop waits, so the loss may be less. 'autotune search' measures it.")
    if isinstance(loaders[0], LiveLoader) and loaders[0].tuner.is_harmless(loaders[0].final_run[1].mean_wait):
        notes.append("A trial that ended the loop's wait gained nothing, so that wait is counted as part of the step.")
    if any(isinstance(each, LiveLoader) and each.feed.is_seeded for each in loaders):
        notes.append(_OTHER_DRAWS)
    if world > 1:
        notes.append("These are the figures of this node's first rank.")
    return RunHistory(HISTORY_FORMAT, here, _headline(loaders), has_ended, tracks, tuple(notes))


def _on_the_gpu(loader: WatchedLoader) -> Iterator[str]:
    """Say how busy the GPU was with the loader's present settings, and what waiting it has hidden."""
    if not (busy := loader.recent.gpu.ratio):  # some drivers read 0 whatever runs
        return
    total = loader.timer.total
    hidden = total.wait + total.restart - loader.lost
    free = f" It worked on through {format_duration(hidden)} more of waiting, which cost nothing."
    yield f"The GPU was busy {busy:.0%} of the time.{free if hidden > _WORTH_A_LINE * total.seconds else ''}"


def _on_the_cache(loader: LiveLoader, finding: Finding, world: int) -> Iterator[str]:
    """Say what a loader's cache holds, and whether a wider one might help."""
    if line := describe_cache(Measured(**loader.cache.figures(world))):
        unproven = "" if loader.has_gain else " It stayed on, although the run ended before its gain was confirmed."
        yield f"{loader.name}: {line[0].lower()}{line[1:]}{unproven}"
    has_epochs = bool(loader.info.items) or loader.timer.total.starts > 1
    could_gain = finding.kind in ("cpu", "storage") and (finding.gain or 0) > WORTH_ADVICE
    if loader.cache.scope == CACHE_FILES and has_epochs and could_gain:
        gain = f"--cache all gains up to {finding.gain:.1f}x"
        yield f"{loader.name}: if the dataset's code repeats work in each epoch, {gain}. {VOUCH_FOR_CODE}"


def closing_lines(history: RunHistory) -> Iterator[str]:
    """Yield the lines that the run prints at its end. Of the tables, that is the training loader's."""
    from autotune.report.console import stage_lines  # not at the top, as training would wait for the import of rich

    yield history.headline
    for track in history.tracks:
        for finding in (track.finding, *track.code_findings):
            line = in_a_line(finding)
            yield f"{track.name}: {line[0].lower()}{line[1:]}"
        if track is history.tracks[0] and track.stages:
            yield from (f"  {line}" for line in stage_lines(track.stages))
    yield from history.notes


def _headline(loaders: list[WatchedLoader]) -> str:
    """Say what tuning saved or cost, and how long the run waited for data."""
    seconds, has_source = loaders[0].clock(), not all(each.is_loader for each in loaders)
    # A source's wait is the loop's own, and includes that of any loader behind it.
    counted = [each for each in loaders if not (each.is_inside_source or (has_source and each.is_on_a_thread))]
    waited, waiting = sum(each.lost for each in counted), ""
    if all(each.is_wait_known for each in counted):
        waiting = f" {format_duration(waited)} of this run's {format_duration(seconds)} went to waiting for data"
    tuned = [each for each in loaders if isinstance(each, LiveLoader)]
    if not tuned:
        start = "Nothing was tuned." if any(each.has_profile for each in loaders) else "Nothing was changed."
        return f"{start}{waiting} ({waited / seconds:.0%})." if waiting else start
    end = f".{waiting}." if waiting else "."
    saved = sum(each.tuner.saved - each.feed.evidence.seconds for each in tuned)
    has_gain = any(each.has_gain for each in tuned)
    if has_gain and saved > _NOTICEABLE:
        return f"Tuning saved about {format_duration(saved)}{end}"
    cost = f", and checks and trials cost about {format_duration(-saved)}" if saved < -_NOTICEABLE else ""
    return f"{'The run was too short for the gain to pay' if has_gain else 'No gain was confirmed'}{cost}{end}"


def _track(loader: WatchedLoader, command: str) -> LoaderHistory:
    """Run a search's diagnosis on the time that a loader has had the settings that it ends on."""
    settings, stats = loader.final_run
    if (stats.steps < _FEW_STEPS or stats.seconds < _QUEUE_SECONDS) and settings == loader.current:
        stats = loader.trained
    if isinstance(loader, LiveLoader) and loader.tuner.is_harmless(stats.mean_wait):
        stats = dataclasses.replace(stats, overlapped=stats.wait)
    restart = stats.restart / max(1, stats.starts)
    past = tuple(loader.points), tuple(loader.events), loader.recent.gpu.ratio
    on_memory = tuple(memory_findings(loader.use, (loader.info.items or 0) / loader.batch_samples))
    skipping = skipping_finding(loader.use, loader.clock())
    if finding := _why_undiagnosed(loader, stats, restart):
        return LoaderHistory(loader.name, skipping or finding, *past, code_findings=on_memory)
    # The epochs' starts count for as much as they have cost so far, even if the last epoch is not over.
    length = (stats.batches + stats.starts) // stats.starts if stats.starts else None
    facts = dataclasses.replace(loader.facts(), epoch_batches=length, breakdown=loader.breakdown)
    run = Window.of(facts, settings, [stats], restart).analysis()
    findings = diagnose(run, None, has_step=True)
    main = next((each for each in findings if each.kind == run.bottleneck), findings[0])
    on_code = [each for each in findings if each is not main and each.kind in CODE_KINDS][:_MAX_CODE_FINDINGS]
    if (wait := describe_wait(run.measurement.data_wait)) not in main.evidence:
        opening = f"With {format_workers(settings)} {wait}" if loader.is_loader else wait.capitalize()
        main = dataclasses.replace(main, evidence=f"{opening}. {main.evidence}")
    main = _with_next_step(main, loader, run, command)
    if skipping:
        if main.kind == "step" and main.gain:
            main = dataclasses.replace(main, title="Once training has begun, the step is the limit")
        main, second = sorted((main, skipping), key=lambda each: -(each.gain or 0))
        on_code.insert(0, second)
    return LoaderHistory(loader.name, main, *past, break_down_time(run, None), (*on_code, *on_memory))


def _why_undiagnosed(loader: WatchedLoader, stats: IntervalStats, restart: float) -> Finding | None:
    """Return a finding if the loader's timings allow no diagnosis."""
    has_one_batch = 0 < (loader.info.items or 0) <= (loader.baseline.batch_size or 1)
    if stats.steps < stats.starts and stats.starts > _FEW_STEPS and loader.trains and not has_one_batch:
        evidence = f"The script starts it anew for each batch, which takes {format_seconds(restart)}."
        advice = "Make the iterator once, outside the loop."
        return Finding("habit", "tuned", "A start at every step", evidence, None, advice)
    if stats.steps < _FEW_STEPS:
        return Finding("unknown", "tuned", "Too few batches to tell", "", None, None)
    if not loader.is_wait_known:
        evidence = "A thread of the script's reads it ahead, and waits for it, while the loop may go on."
        advice = "To time the loop's own wait, wrap what it iterates in autotune.watch()."
        return Finding("unknown", "tuned", "How long the loop waits is not known", evidence, None, advice)
    return None


def _with_next_step(finding: Finding, loader: WatchedLoader, run: RunAnalysis, command: str) -> Finding:
    """Give the main finding on a loader the next step that suits this kind of run."""
    if finding.next_step is None:
        return finding
    if not loader.is_loader:  # the other findings are about workers, which it does not have
        evidence = f"It does so {run.measurement.data_wait:.0%} of the time."
        advice = "Make its slowest stage cheaper, or load ahead of the loop, as a DataLoader's workers do."
        return Finding("source", "tuned", "The loop waits for its batches", evidence, run.gain_at(math.inf), advice)
    if not isinstance(loader, LiveLoader):
        advice = f"It cannot be tuned as it trains. Run: autotune search -- {command}"
        if loader.can_be_tuned:
            advice = f"To tune it as it trains: autotune run --live -- {command}"
        gain = None if run.may_crowd_the_step else run.gain_at(math.inf)  # of tuning, and not of the finding's own fix
        return dataclasses.replace(finding, gain=gain, next_step=advice)
    if finding.kind == "cpu":  # whatever keeps its workers as they are, others would find no idle core
        return finding
    return dataclasses.replace(finding, next_step=" ".join(loader.reasons) or finding.next_step)
