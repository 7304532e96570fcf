"""Break a batch's time down by stage, for the loop and for loading. Each of the two adds up to what was measured."""

import dataclasses
from collections.abc import Sequence

from autotune.measure.records import COLLATE, READING, Hotspot, hotspots_by_stage, merge_hotspots
from autotune.report.analysis import RunAnalysis
from autotune.report.findings import format_seconds
from autotune.search.epoch import WholeEpoch

HAND_OVER, WAITING = "hand-over", "waiting for batches"
_UNPROFILED = "getting the samples"
STAGE_HEADINGS = ("stage", "a batch", "share", "where")
_MIN_SEEN_WAIT = 0.05  # of the CPU time; the profiler cannot place a shorter wait
_SLIGHT = 0.02  # of a lane


@dataclasses.dataclass(frozen=True)
class StageTime:
    """One row of the table of stages."""

    stage: str
    seconds: float  # for each batch
    place: str = ""  # the user's line that takes most of it
    package: str = ""


@dataclasses.dataclass(frozen=True)
class TimeBreakdown:
    """The table of stages. Workers load while the loop runs, so `loading` may be longer than `loop`."""

    loop: tuple[StageTime, ...]
    loading: tuple[StageTime, ...]
    workers: int


def scaled_hotspots(run: RunAnalysis) -> list[Hotspot]:
    """Return the profiler's hotspots, largest first, scaled to the seconds that loading a batch took in this run."""
    load, hotspots = run.load, run.breakdown.hotspots if run.breakdown else ()
    of_collate = [each for each in hotspots if each.stage == COLLATE]
    others = [each for each in hotspots if each.stage != COLLATE]
    collate = load.collate
    if collate is None:
        collate = load.cpu * sum(each.cpu for each in of_collate) / (sum(each.cpu for each in hotspots) or 1)
    scaled = [
        *_scaled(of_collate, COLLATE, collate, 0.0),
        *_scaled(others, READING if hotspots else _UNPROFILED, load.cpu - collate, load.blocked),
    ]
    return sorted(scaled, key=lambda each: -each.seconds)


def _scaled(hotspots: list[Hotspot], stage: str, cpu: float, blocked: float) -> list[Hotspot]:
    """Scale hotspots to add up to `cpu` and `blocked`. Time that the profiler saw too little of goes to `stage`."""
    seen_cpu, seen_blocked = sum(each.cpu for each in hotspots), sum(each.blocked for each in hotspots)
    by_cpu = cpu / seen_cpu if seen_cpu else 0
    by_blocked = blocked / seen_blocked if seen_blocked > _MIN_SEEN_WAIT * seen_cpu else 0
    rest = Hotspot(stage, cpu=0.0 if by_cpu else cpu, blocked=0.0 if by_blocked else blocked)
    scaled = [dataclasses.replace(each, cpu=each.cpu * by_cpu, blocked=each.blocked * by_blocked) for each in hotspots]
    return [each for each in (*scaled, rest) if each.seconds > 0]


def break_down_time(run: RunAnalysis, epoch: WholeEpoch | None) -> TimeBreakdown:
    """Make the table of stages for a run, and for the rest of a script's epoch if that is known."""
    measurement, loop = run.measurement, run.loop
    stages = ((name, merge_hotspots(hotspots)) for name, hotspots in hotspots_by_stage(scaled_hotspots(run)).items())
    loading = [StageTime(_label(name, each), each.seconds, each.place, each.package) for name, each in stages]
    loading += [StageTime(HAND_OVER, run.load.sending), StageTime("pinning", run.pinning)]
    entries = [
        StageTime("step", measurement.step_seconds - loop.collecting),
        StageTime("garbage collection", loop.collecting, run.collector),
        StageTime(
            "sampler", loop.sampler + loop.sampler_start, measurement.sampler.place if measurement.sampler else ""
        ),
        StageTime(HAND_OVER, loop.handover),
        StageTime(WAITING, loop.waiting),
        StageTime("epoch's start", loop.start - loop.sampler_start),
    ]
    if epoch:
        per_batch = loop.whole / epoch.parts[0].after.total
        for name, trains in (("validation", False), ("other training", True)):
            entries.append(
                StageTime(name, per_batch * sum(p.after.total for p in epoch.parts[1:] if p.trains == trains))
            )
        entries.append(StageTime("between epochs", per_batch * epoch.rest))
    return TimeBreakdown(_largest_first(entries), _largest_first(loading), run.settings.num_workers)


def _label(stage: str, hotspot: Hotspot) -> str:
    """Name a stage of loading. READING has all that no other stage does, so it is called so only if it mostly waits."""
    return "the dataset's code" if stage == READING and hotspot.cpu > hotspot.blocked else stage


def _largest_first(entries: list[StageTime]) -> tuple[StageTime, ...]:
    return tuple(sorted((each for each in entries if each.seconds > 0), key=lambda each: -each.seconds))


def largest_stages(lane: tuple[StageTime, ...], most: int) -> list[StageTime]:
    """Return at most `most` rows, with the small stages added up as "other"."""
    whole = sum(each.seconds for each in lane)
    shown = [each for each in lane if each.seconds > _SLIGHT * whole]
    shown = shown if len(lane) == len(shown) <= most else shown[: most - 1]
    rest = lane[len(shown) :]
    return [*shown, *(rest if len(rest) < 2 else [StageTime("other", sum(each.seconds for each in rest))])]


def lanes(breakdown: TimeBreakdown) -> dict[str, tuple[StageTime, ...]]:
    """Return the two halves of the table of stages, by their headings."""
    place = {0: "the loop's wait", 1: "the worker"}.get(breakdown.workers, f"each of {breakdown.workers} workers")
    return {"The loop": breakdown.loop, f"Loading, in {place}": breakdown.loading}


def entry_cells(entry: StageTime, lane: Sequence[StageTime]) -> list[str]:
    """Return the cells under `STAGE_HEADINGS` for one stage."""
    whole = sum(each.seconds for each in lane)
    place = ", ".join(filter(None, (entry.place, entry.package)))
    return [entry.stage, format_seconds(entry.seconds), f"{entry.seconds / whole:.0%}", place]
