"""Account for a batch's whole time, by stage. Each lane adds up to what was measured."""

import collections
import dataclasses

from autotune.explain.epoch import WholeEpoch
from autotune.explain.run import Run
from autotune.records import COLLATE, READING, Spot

HAND_OVER, WAITING = "hand-over", "waiting for batches"
_SEEN = 0.05  # of the CPU time; the profiler cannot place a shorter wait
_SLIGHT = 0.02  # of a lane


@dataclasses.dataclass(frozen=True)
class Entry:
    stage: str
    seconds: float  # for each batch
    place: str = ""  # the user's dearest line in it
    package: str = ""


@dataclasses.dataclass(frozen=True)
class Account:
    """Workers load side by side while the loop runs, so `loading` may be the longer. Without any, it is the wait."""

    loop: tuple[Entry, ...]
    loading: tuple[Entry, ...]
    workers: int


def spots_of(run: Run) -> list[Spot]:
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


def _scaled(spots: list[Spot], stage: str, cpu: float, blocked: float) -> list[Spot]:
    """What the profiler saw too little of to share out goes to `stage`, with no place."""
    seen_cpu, seen_blocked = sum(each.cpu for each in spots), sum(each.blocked for each in spots)
    by_cpu = cpu / seen_cpu if seen_cpu else 0
    by_blocked = blocked / seen_blocked if seen_blocked > _SEEN * seen_cpu else 0
    rest = Spot(stage, cpu=cpu * (not by_cpu), blocked=blocked * (not by_blocked))
    scaled = [dataclasses.replace(each, cpu=each.cpu * by_cpu, blocked=each.blocked * by_blocked) for each in spots]
    return [each for each in (*scaled, rest) if each.seconds > 0]


def by_stage(spots: list[Spot]) -> dict[str, list[Spot]]:
    stages = collections.defaultdict(list)
    for spot in spots:
        stages[spot.name or spot.stage].append(spot)
    return stages


def main_spot(spots: list[Spot]) -> Spot:
    """All of them, under the name of the line and package that have most of their time."""
    lines = collections.defaultdict[tuple[str, str], float](float)
    for spot in spots:
        lines[spot.place, spot.package] += spot.seconds
    most = max(lines, key=lambda line: (any(line), lines[line]))
    first = next(spot for spot in spots if (spot.place, spot.package) == most)
    return dataclasses.replace(first, cpu=sum(each.cpu for each in spots), blocked=sum(each.blocked for each in spots))


def account_for(run: Run, epoch: WholeEpoch | None) -> Account:
    found, loop = run.found, run.loop
    stages = ((name, main_spot(spots)) for name, spots in by_stage(spots_of(run)).items())
    loading = [Entry(name, spot.seconds, spot.place, spot.package) for name, spot in stages]
    loading += [Entry(HAND_OVER, run.load.sending), Entry("pinning", run.pinning)]
    entries = [
        Entry("step", found.step_seconds - loop.collecting),
        Entry("garbage collection", loop.collecting, run.collector),
        Entry("sampler", loop.sampler + loop.sampler_start, found.sampler.place if found.sampler else ""),
        Entry(HAND_OVER, loop.handover),
        Entry(WAITING, loop.waiting),
        Entry("epoch's start", loop.start - loop.sampler_start),
    ]
    if epoch:
        per_batch = loop.whole / epoch.parts[0].after.total
        for name, trains in (("validation", False), ("other training", True)):
            entries.append(Entry(name, per_batch * sum(p.after.total for p in epoch.parts[1:] if p.trains == trains)))
        entries.append(Entry("between epochs", per_batch * epoch.rest))
    return Account(_dearest_first(entries), _dearest_first(loading), run.settings.num_workers)


def _dearest_first(entries: list[Entry]) -> tuple[Entry, ...]:
    return tuple(sorted((each for each in entries if each.seconds > 0), key=lambda each: -each.seconds))


def shortened(lane: tuple[Entry, ...], most: int) -> list[Entry]:
    """At most `most` entries, with the same sum."""
    whole = sum(each.seconds for each in lane)
    shown = [each for each in lane if each.seconds > _SLIGHT * whole]
    shown = shown if len(lane) == len(shown) <= most else shown[: most - 1]
    rest = lane[len(shown) :]
    return [*shown, *(rest if len(rest) < 2 else [Entry("other", sum(each.seconds for each in rest))])]
