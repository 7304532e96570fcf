"""Say what limits a loader, from a stretch of a real run. There is no ceiling here, so each gain is an upper limit."""

from autotune.config.settings import Settings
from autotune.live_run.moves import Room, Situation
from autotune.measure.batch_timer import IntervalStats
from autotune.report.findings import Finding, format_seconds, format_workers

_WAITING = 0.1  # of the time
_COMPETING = 0.25  # loading's share of the CPU time, on full cores
_MOST = 100  # a larger gain only says that the loop has no step
_FEW = 3  # steps
_STALL = 3  # times the usual load


def diagnose(settings: Settings, seen: IntervalStats, room: Room) -> Finding:
    now, most = Situation(settings, seen, 0.0, room), 1 / max(0.001, 1 - seen.lost)
    waits = f"With {format_workers(settings)}, the loop waited for data {seen.lost:.0%} of the time."

    def finding(kind: str, title: str, evidence: str, gain: float | None, next_step: str | None) -> Finding:
        gain = gain if gain and gain < _MOST else None
        return Finding(kind, "tuned", title, f"{waits} {evidence}", gain, next_step)

    if seen.steps < seen.starts and seen.starts > _FEW:
        evidence = (
            f"The script starts it anew for each batch, which takes {format_seconds(seen.restart / seen.starts)}."
        )
        return Finding(
            "habit", "tuned", "A start at every step", evidence, None, "Make the iterator once, outside the loop."
        )
    if seen.steps < _FEW:
        return Finding("unknown", "tuned", "Too few batches to tell", "", None, None)
    competes = now.is_full and now.workers and now.cpu > _COMPETING * (now.cpu + seen.host_cpu_each)
    if seen.lost < _WAITING and not competes:
        return finding("step", "The step is the limit", f"No loader can gain more than {most - 1:.0%}.", None, None)
    if seen.restart > seen.wait and seen.lost >= _WAITING:
        evidence = f"Starting and ending a pass took {format_seconds(seen.restart / max(1, seen.starts))}."
        gain = seen.seconds / (seen.step + seen.wait)
        return finding("startup", "A stall at every epoch's start", evidence, gain, "Make passes longer.")
    loading = f"A batch takes {format_seconds(now.cpu)} of CPU to load, and a step {format_seconds(seen.step_each)}"
    if now.is_full and now.cpu > _COMPETING * now.load:
        taken = room.cores - now.cores
        if taken > _COMPETING * room.cores:
            evidence = f"{loading}. Other programs took {taken:.1f} of {room.cores:g} cores."
            return finding("cpu", "Loading fills the cores", evidence, most, "Free those cores first.")
        advice = "Use more cores, or do this work once, ahead of training."
        return finding("cpu", "Loading fills the cores", f"{loading}, on {room.cores:g} cores.", most, advice)
    if now.workers and (seen.wait_cpu > seen.wait / 2 or (not now.are_busy and seen.late < seen.wait / 2)):
        evidence = f"Taking a batch from a worker takes {format_seconds(seen.wait_each)}."
        return finding("transfer", "Batches are slow to hand over", evidence, most, "Use fewer or smaller tensors.")
    if seen.longest > _STALL * now.load:
        evidence = (
            f"Some batches take up to {format_seconds(seen.longest)} to load, instead of {format_seconds(now.load)}."
        )
        return finding("storage", "Stalls every few batches", evidence, most, "Find the slow samples.")
    gain = min(most, seen.period / now.floor)
    if not now.workers and gain < 1 + _WAITING:
        evidence = f"A batch takes only {format_seconds(now.load)} to load, which no worker could beat."
        return finding("serial", "Steps are short beside each batch's cost", evidence, most, "Use larger batches.")
    if now.blocked > now.cpu:
        evidence = f"Loading a batch waits {format_seconds(now.blocked)}, and computes for {format_seconds(now.cpu)}."
        return finding("storage", "Loading waits for storage", evidence, gain, "Move the data to a local SSD.")
    evidence = f"{loading}, while only {seen.cores_used:.1f} of {room.cores:g} cores are busy."
    return finding("serial", "Loading does not spread over the cores", evidence, gain, "It needs more workers.")
