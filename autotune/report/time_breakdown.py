"""Account for a batch's whole time, by stage. Each lane adds up to what was measured."""

import collections
import dataclasses

from autotune.measure.records import COLLATE, READING, Hotspot
from autotune.report.analysis import RunAnalysis
from autotune.search.epoch import WholeEpoch

HAND_OVER, WAITING = "hand-over", "waiting for batches"
_SEEN = 0.05  # of the CPU time; the profiler cannot place a shorter wait
_SLIGHT = 0.02  # of a lane


@dataclasses.dataclass(frozen=True)
class StageTime:
    stage: str
    seconds: float  # for each batch
    place: str = ""  # the user's dearest line in it
    package: str = ""


@dataclasses.dataclass(frozen=True)
class TimeBreakdown:
    """Workers load side by side while the loop runs, so `loading` may be the longer. Without any, it is the wait."""

    loop: tuple[StageTime, ...]
    loading: tuple[StageTime, ...]
    workers: int


def spots_of(run: RunAnalysis) -> list[Hotspot]:
    """The profiler's spots, dearest first, scaled to the seconds that this run's loading took for a batch."""
    load, breakdown = run.load, run.evidence.reading and run.evidence.reading.breakdown
    # Indexing has replaced what was profiled.
    spots = breakdown.spots if breakdown and "indexing" not in dict(run.settings.boosts) else ()
    of_collate = [each for each in spots if each.stage == COLLATE]
    others = [each for each in spots if each.stage != COLLATE]
    collate = load.collate
    if collate is None:
        collate = load.cpu * sum(each.cpu for each in of_collate) / (sum(each.cpu for each in spots) or 1)
    scaled = [*_scaled(of_collate, COLLATE, collate, 0.0), *_scaled(others, READING, load.cpu - collate, load.blocked)]
    return sorted(scaled, key=lambda each: -each.seconds)


def _scaled(spots: list[Hotspot], stage: str, cpu: float, blocked: float) -> list[Hotspot]:
    """What the profiler saw too little of to share out goes to `stage`, with no place."""
    seen_cpu, seen_blocked = sum(each.cpu for each in spots), sum(each.blocked for each in spots)
    by_cpu = cpu / seen_cpu if seen_cpu else 0
    by_blocked = blocked / seen_blocked if seen_blocked > _SEEN * seen_cpu else 0
    rest = Hotspot(stage, cpu=cpu * (not by_cpu), blocked=blocked * (not by_blocked))
    scaled = [dataclasses.replace(each, cpu=each.cpu * by_cpu, blocked=each.blocked * by_blocked) for each in spots]
    return [each for each in (*scaled, rest) if each.seconds > 0]


def by_stage(spots: list[Hotspot]) -> dict[str, list[Hotspot]]:
    stages = collections.defaultdict(list)
    for spot in spots:
        stages[spot.name or spot.stage].append(spot)
    return stages


def main_spot(spots: list[Hotspot]) -> Hotspot:
    """All of them, under the name of the line and package that have most of their time."""
    lines = collections.defaultdict[tuple[str, str], float](float)
    for spot in spots:
        lines[spot.place, spot.package] += spot.seconds
    most = max(lines, key=lambda line: (any(line), lines[line]))
    first = next(spot for spot in spots if (spot.place, spot.package) == most)
    return dataclasses.replace(first, cpu=sum(each.cpu for each in spots), blocked=sum(each.blocked for each in spots))


def account_for(run: RunAnalysis, epoch: WholeEpoch | None) -> TimeBreakdown:
    found, loop = run.found, run.loop
    stages = ((name, main_spot(spots)) for name, spots in by_stage(spots_of(run)).items())
    loading = [StageTime(name, spot.seconds, spot.place, spot.package) for name, spot in stages]
    loading += [StageTime(HAND_OVER, run.load.sending), StageTime("pinning", run.pinning)]
    entries = [
        StageTime("step", found.step_seconds - loop.collecting),
        StageTime("garbage collection", loop.collecting, run.collector),
        StageTime("sampler", loop.sampler + loop.sampler_start, found.sampler.place if found.sampler else ""),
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
    return TimeBreakdown(_dearest_first(entries), _dearest_first(loading), run.settings.num_workers)


def _dearest_first(entries: list[StageTime]) -> tuple[StageTime, ...]:
    return tuple(sorted((each for each in entries if each.seconds > 0), key=lambda each: -each.seconds))


def shortened(lane: tuple[StageTime, ...], most: int) -> list[StageTime]:
    """At most `most` entries, with the same sum."""
    whole = sum(each.seconds for each in lane)
    shown = [each for each in lane if each.seconds > _SLIGHT * whole]
    shown = shown if len(lane) == len(shown) <= most else shown[: most - 1]
    rest = lane[len(shown) :]
    return [*shown, *(rest if len(rest) < 2 else [StageTime("other", sum(each.seconds for each in rest))])]
