"""What a live or a watched run has to say at its end."""

import dataclasses
from collections.abc import Iterator

from autotune.live_run.diagnosis import diagnose
from autotune.live_run.loaders import LiveLoader, WatchedLoader
from autotune.measure import accelerator
from autotune.profiles.machine import Machine
from autotune.report.findings import Finding, format_duration
from autotune.report.history import HISTORY_FORMAT, LoaderHistory, RunHistory

_WORTH_A_LINE = 0.05  # of the time that all loaders' passes took
_NOTICEABLE = 0.1  # seconds


def _finding(follower: WatchedLoader, command: str, is_watched: bool) -> Finding:
    finding = diagnose(follower.now, follower.recent if follower.recent.steps else follower.pace.total, follower.room())
    if not finding.next_step:
        return finding
    if finding.kind == "habit":
        return finding  # no setting mends that
    if isinstance(follower, LiveLoader) and follower.tuner.is_harmless(follower.recent.wait_each):
        evidence = (
            "The loop waits for data, but a trial that ended the wait gained nothing: the step works on meanwhile."
        )
        return Finding("step", "tuned", "The step is the limit", evidence, None, None)
    if isinstance(follower, LiveLoader):
        return dataclasses.replace(finding, next_step=" ".join(follower.reasons) or finding.next_step)
    if is_watched and follower.can_be_tuned:
        return dataclasses.replace(finding, next_step=f"To tune it as it trains: autotune run --live -- {command}")
    return dataclasses.replace(finding, next_step=f"It cannot be tuned as it trains. Run: autotune search -- {command}")


def _headline(followers: list[WatchedLoader], seconds: float, is_watched: bool) -> str:
    waited = sum(each.pace.total.wait + each.pace.total.restart for each in followers)
    waiting = f"{format_duration(waited)} of this run's {format_duration(seconds)} went to waiting for data"
    if is_watched:
        return f"Nothing was changed. {waiting} ({waited / seconds:.0%})."
    tuned = [each for each in followers if isinstance(each, LiveLoader)]
    saved = sum(each.tuner.saved - each.clearance.seconds for each in tuned)
    is_gain = any(each.tuner.gain.ratio > 1 for each in tuned)
    if is_gain and saved > _NOTICEABLE:
        return f"Tuning saved about {format_duration(saved)}. {waiting}."
    cost = f", and looking for one took about {format_duration(-saved)}" * (saved < -_NOTICEABLE)
    return f"{'The run was too short for the gain to pay' if is_gain else 'No gain was confirmed'}{cost}. {waiting}."


def course_of(
    followers: list[WatchedLoader],
    seconds: float,
    command: str,
    machine: Machine,
    world: int,
    *,
    is_watched: bool,
    has_ended: bool,
) -> RunHistory:
    """The followers are in the order of their weight."""
    whole = sum(each.pace.total.seconds for each in followers)
    shown = [each for each in followers if each is followers[0] or each.pace.total.seconds > _WORTH_A_LINE * whole]
    tracks = tuple(
        LoaderHistory(
            each.name, _finding(each, command or "CMD", is_watched), tuple(each.pace.points), tuple(each.marks)
        )
        for each in shown
    )
    notes = list[str]()
    if any(track.finding.next_step for track in tracks):
        if accelerator.step_uuid() is not None:
            notes.append("A GPU works on while the loop waits, so the loss may be less. 'autotune search' measures it.")
        if any(each.is_on_a_thread for each in shown):
            notes.append("A thread of the script's reads ahead, so the loop itself may have waited less.")
    if world > 1:
        notes.append("These are the figures of this node's first rank.")
    return RunHistory(
        HISTORY_FORMAT, machine, _headline(followers, seconds, is_watched), has_ended, tracks, tuple(notes)
    )


def lines_of(course: RunHistory) -> Iterator[str]:
    yield course.headline
    for track in course.tracks:
        finding = track.finding
        gain = f"Up to {finding.gain:.1f}x to gain." if finding.gain and finding.gain >= 1.05 else ""
        words = (
            f"{track.name}: {finding.title[0].lower()}{finding.title[1:]}.",
            finding.evidence,
            gain,
            finding.next_step,
        )
        yield " ".join(filter(None, words))
    yield from course.notes
