"""What else a script reads in an epoch, from the meter's log. No clock is read here."""

import collections
from collections.abc import Mapping, Sequence

from autotune.measure.meter import BACKWARD, BATCH, END, START, Event
from autotune.measure.timeline import Timeline
from autotune.records import Signs, Stage


def other_stages(
    events: Sequence[Event], main: Sequence[str], loaders: Mapping[str, tuple[Signs, int | None]]
) -> list[Stage]:
    """The stages beside `main`. `loaders` has each name's signs, and its batches in a pass."""
    within, trains = _interleaving(events)
    batches = collections.Counter(event.loader for event in events if event.kind == BATCH)
    ends = collections.Counter(event.loader for event in events if event.kind == END)
    stages, placed = [], set(main)
    for name in sorted(batches, key=lambda name: -(loaders[name][1] or 2**62)):
        if name in placed or not ends[name] or batches[name] <= ends[name] * (loaders[name][1] != 1):
            continue
        members = [name, *sorted(other for other in within[name] - placed if name in within[other])]
        placed.update(members)
        nested = name in within[main[0]]
        epochs = batches[main[0]] / (loaders[main[0]][1] or batches[main[0]]) if nested else max(1, ends[main[0]])
        seconds, wait = _one_pass(events, members, *loaders[name])
        signs = tuple(loaders[member][0] for member in members)
        stages.append(Stage(signs, not trains.isdisjoint(members), 0, nested, ends[name] / epochs, seconds, wait))
    return stages


def _interleaving(events: Sequence[Event]) -> tuple[dict[str, set[str]], set[str]]:
    """For each loader, those that were read between two batches of one of its passes. And the loaders that train."""
    within: dict[str, set[str]] = collections.defaultdict(set)
    since: dict[str, set[str]] = {}
    trains, last = set(), ""
    for event in events:
        if event.kind == BATCH:
            within[event.loader] |= since.pop(event.loader, set())
            for others in since.values():
                others.add(event.loader)
            since[last := event.loader] = set()
        elif event.kind == END:
            since.pop(event.loader, None)
        elif event.kind == BACKWARD:
            trains.add(last)
    return within, trains


def _one_pass(events: Sequence[Event], members: list[str], signs: Signs, length: int | None) -> tuple[float, float]:
    """Its seconds and its share of waiting. If it was cut short they are projected, and err on the high side."""
    line = Timeline(members)
    line.read(events)
    count, seconds = line.epoch_ends[0]
    stepping = line.stepping(0, count)
    if line.broken and length and length > count:
        pace = (line.done[count - 1] - line.done[0]) / max(1, count - 1)
        # The first batches came side by side, so their gaps say little about later rounds.
        pace = max(pace, line.got[0] / max(1, signs.num_workers))
        seconds, stepping = seconds + (length - count) * pace, stepping * length / count
    return seconds, max(0.0, 1 - stepping / seconds)


def between_epochs(events: Sequence[Event], main: Sequence[str]) -> float:
    """Seconds between the last two passes of `main` in which no loader was read, as when a checkpoint is saved."""
    rest, seen, reading, between = 0.0, 0.0, set[str](), None
    for event in events:
        if event.kind == START and not reading and between is not None:
            between += event.asked - seen
        if event.loader in main and event.kind == START and between is not None:
            rest, between = between, None
        elif event.loader == main[0] and event.kind == END:
            between, reading = 0.0, set()
        elif event.loader not in main and event.kind in (START, END):
            (reading.add if event.kind == START else reading.discard)(event.loader)
        seen = event.came
    return rest
