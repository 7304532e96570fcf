"""Log when a search's batches were asked for and when they came, and derive how the time divides between loaders.

The meter only watches. The timeline reads no clock, so the simulator can drive it too.
"""

import collections
import contextlib
import gc
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch.optim.optimizer import register_optimizer_step_post_hook

from autotune.loading.hooks import BACKWARD_HOOK, GRAD_HOOK, OPTIMIZER_HOOK
from autotune.loading.objects import current_user_line
from autotune.measure.records import LoaderGroup
from autotune.profiles.identity import LoaderInfo

_FULL = 2  # the generation that gc.collect() takes
_OFTEN = 3  # full collections at one line, which show that the line calls for them
_RECENT = 4000  # events that are enough to show the loop's period
PEEK_BATCHES = 3  # a pass of no more batches than this only looks at the data


class GcTimer:
    """Adds up the time of the training process's garbage collections."""

    def __init__(self) -> None:
        self.seconds, self._began = 0.0, 0.0
        self._places = collections.Counter[str]()

    @property
    def place(self) -> str:
        """The user's `file:line` that calls for full collections, or "". Those that Python starts fall anywhere."""
        return next((place for place, count in self._places.most_common(1) if count >= _OFTEN), "")

    def _note(self, phase: str, about: dict[str, Any]) -> None:
        """Time one garbage collection, and note the user's line if it is a full one."""
        if phase == "start":
            self._began = time.perf_counter()
            return
        self.seconds += time.perf_counter() - self._began
        if about["generation"] == _FULL:
            self._places[current_user_line()] += 1

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Time the garbage collections that happen inside the block."""
        gc.callbacks.append(self._note)
        try:
            yield
        finally:
            gc.callbacks.remove(self._note)


# A pass over a loader starts, gives batches, perhaps restarts with other settings, and ends.
START, RESTART, BATCH, END = "start", "restart", "batch", "end"
# The loop computed gradients; it stepped an optimizer.
BACKWARD, UPDATE = "backward", "update"


class Event(NamedTuple):
    """One entry of the meter's log."""

    kind: str
    loader: str  # empty for what the loop itself did
    asked: float  # when the loop asked for it, and when it came
    came: float
    samples: int = 0
    whole: bool = False  # at an END: the pass ran from its start on one set of settings, and was not cut short


class Meter:
    """Logs the events of all loaders of a process, in order."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.clock = clock
        self.events: list[Event] = []
        self.backwards = 0
        self.has_optimizer = False
        self.gc_timer = GcTimer()

    def note(self, kind: str, loader: str, asked: float, samples: int = 0, whole: bool = False) -> None:
        """Log an event that was asked for at the time `asked`, and has happened now."""
        self.events.append(Event(kind, loader, asked, self.clock(), samples, whole))

    @contextlib.contextmanager
    def watching(self, on_backward: Callable[[], None] = lambda: None) -> Iterator[None]:
        """In the block, also log the loop's gradients and optimizer steps, and time its garbage collections."""

        def after_backward() -> None:
            self.backwards += 1
            self.note(BACKWARD, "", self.clock())
            on_backward()

        def after_optimizer() -> None:
            self.has_optimizer = True

        listeners = {BACKWARD_HOOK: after_backward, GRAD_HOOK: after_backward, OPTIMIZER_HOOK: after_optimizer}
        with contextlib.ExitStack() as stack:
            for hook, listener in listeners.items():
                hook.add(listener)
                stack.callback(hook.remove, listener)
            stack.enter_context(self.gc_timer.watching())
            stack.enter_context(register_optimizer_step_post_hook(lambda *_: self.note(UPDATE, "", self.clock())))
            yield


class Timeline:
    """When each batch of `loaders[0]` came, and when the loop was done with it.

    Times are seconds since the first event. Waiting for the other `loaders` counts as waiting for that batch.
    Time with any other loader, and between two passes, is left out. A step's *lag* is how much later than the loop a
    device was done with it. That moves the step's end, and leaves the loop's waits as they were. What the device
    catches up in time that is left out still counts.
    """

    def __init__(self, loaders: Sequence[str]) -> None:
        self._lead, self._members = loaders[0], frozenset(loaders)
        self.got: list[float] = []
        self.done: list[float] = []
        self.lags: list[float] = []
        self._gaps: list[float] = []  # for each step, the time that was left out since the one before
        self._shifts: list[float] = []  # its lag, and all that the device has caught up in such gaps
        self._left_out = 0.0  # the clock's time less its own, at the last step's end
        self.samples: list[int] = []
        self.epoch_ends: list[tuple[int, float]] = []  # the batches so far, and the time
        self.broken = False  # a pass ended that was not whole
        self.whole_passes = 0  # the passes that ran to their end before any broke off
        self.spawning = 0.0  # starting and stopping the workers of the first pass
        self._time, self._seen = 0.0, 0.0  # its own time at the last event, and the clock's
        self._counting = False  # the time since the last event counts towards these loaders
        self._open = False  # a pass is under way
        self._trailing = False  # it has ended, but the loop may still be stepping through its last batches

    def read(self, events: Iterable[Event]) -> None:
        """Take in further events of the log."""
        for event in events:
            if event.loader in self._members:
                self._read_own_event(event)
            elif event.loader:
                self._advance(event.asked)
                self._counting, self._trailing, self._seen = False, False, event.came
            elif self._trailing:
                # A loop that reads ahead takes its last steps after the loader has ended.
                self._extend_pass(event.came - self._seen)
                self.done[-1], self._seen = self.done[-1] + event.came - self._seen, event.came
            elif self._open and not self._counting:
                self._counting = True  # a gradient shows that the time since the other loader's batch was a step

    def finish_step(self, now: float) -> None:
        """Note that the loop has come back for another batch, and so is done with the last."""
        if len(self.done) < len(self.got):
            self._advance(now)
            self.done.append(self._time + self._shift)
            self._shifts.append(self._shift)
            self.lags.append(0.0)
            self._gaps.append(max(0.0, now - self._time - self._left_out))
            self._left_out = now - self._time

    @property
    def _shift(self) -> float:
        return self._shifts[-1] if self._shifts else 0.0

    def set_lag(self, step: int, seconds: float) -> None:
        """Say how much later than the loop the device finishes a step. Do so for the steps in their order."""
        self.lags[step] = shift = max(0.0, seconds)
        if step:
            shift += self._shifts[step - 1] - max(0.0, self.lags[step - 1] - self._gaps[step])
        change, self._shifts[step] = shift - self._shifts[step], shift
        self.done[step] += change
        if step + 1 < len(self.got):
            self.got[step + 1] += change
        for number, (batches, at) in enumerate(self.epoch_ends):
            if batches == step + 1:
                self.epoch_ends[number] = batches, at + change

    def truncate(self, count: int) -> None:
        """Forget everything after the first `count` batches."""
        del self.got[count:], self.done[count:], self.samples[count:], self.epoch_ends[self.whole_passes :]
        del self.lags[count:], self._gaps[count:], self._shifts[count:]

    def lengthen_step(self, seconds: float) -> None:
        """Add `seconds` to the last step, for work that was still queued on a device."""
        self._time, self._seen, self.done[-1] = self._time + seconds, self._seen + seconds, self.done[-1] + seconds
        if self.epoch_ends and self.epoch_ends[-1][0] == len(self.done):
            self._extend_pass(0.0)

    def leave_out_until(self, now: float) -> None:
        """Do not count the time since the last event."""
        if self._counting:
            self._seen = now

    def shorten_start(self, seconds: float) -> None:
        """Take up to so many seconds off the wait for the first batch."""
        seconds = min(seconds, self.got[0])
        self.got[:], self.done[:] = ([at - seconds for at in times] for times in (self.got, self.done))
        self.epoch_ends[:] = [(batches, at - seconds) for batches, at in self.epoch_ends]
        self._time, self._left_out = self._time - seconds, self._left_out + seconds

    def _advance(self, now: float) -> None:
        """Add the time since the last event, if a pass is under way."""
        if self._counting:
            self._time += max(0.0, now - self._seen)
        self._seen = now

    def _extend_pass(self, seconds: float) -> None:
        """Add these seconds to the pass that has just ended."""
        self._time += seconds
        self.epoch_ends[-1] = self.epoch_ends[-1][0], self._time + self._shift

    def _read_own_event(self, event: Event) -> None:
        """Add an event of one of the measured loaders: a pass's start, a batch, or a pass's end."""
        leads, seconds = event.loader == self._lead, event.came - event.asked
        if leads:
            self.finish_step(event.asked)
        self._advance(event.asked)
        self._seen = event.came
        ends_late = event.kind == END and not self._open  # a loader that is read with the first one ends after it
        is_first_pass = len(self.epoch_ends) <= (1 if ends_late else 0)
        if event.kind != BATCH and is_first_pass:
            self.spawning += seconds
        if ends_late:
            if self.epoch_ends:
                self._extend_pass(seconds)
            return
        self._time += seconds
        self._open, self._counting, self._trailing = True, True, False
        if not leads:
            if len(self.done) < len(self.got):
                self.got[-1] += seconds
        elif event.kind == BATCH:
            self.got.append(self._time + self._shift)
            self.samples.append(event.samples)
        elif event.kind == END:
            self._end_pass(event.whole)

    def _end_pass(self, whole: bool) -> None:
        """Note the end of a pass, which is `whole` if it ran to its last batch."""
        self._open = self._counting = False
        self.broken |= not whole
        if len(self.got) > (self.epoch_ends[-1][0] if self.epoch_ends else 0):
            self.epoch_ends.append((len(self.got), self._time + self._shift))
            self.whole_passes += not self.broken
            self._trailing = True

    def step_seconds(self, first: int, last: int) -> float:
        """Return the time that the loop spent on the batches from `first` up to `last`."""
        return max(0.0, sum(self.done[first:last]) - sum(self.got[first:last]))

    def work_seconds(self, first: int, last: int) -> float:
        """Like `step_seconds`, with the parts of the loop's waits in which the device worked on earlier batches."""
        hidden = (
            min(self.got[at] - self.done[at - 1], max(0.0, self.lags[at - 1] - self._gaps[at]))
            for at in range(max(1, first), last)
        )
        return sum(self.done[first:last]) - sum(self.got[first:last]) + sum(hidden)

    def rows(self, most: int = 300) -> tuple[tuple[float, float], ...]:
        """Return the wait and the step seconds of each of the first batches."""
        rows = zip([0.0, *self.done[:most]], self.got, self.done[:most], strict=False)
        return tuple((round(got - asked, 6), round(max(0.0, done - got), 6)) for asked, got, done in rows)


def loop_period(events: Sequence[Event], loader: str, mark: str = UPDATE) -> int | None:
    """Count the batches that the loop reads for each event of the kind `mark`. None if none has been seen yet."""
    counts, count = [], 0
    for event in events[-_RECENT:]:
        count += event.kind == BATCH and event.loader == loader
        if event.kind == mark:
            counts.append(count)
    gaps = [after - before for before, after in itertools.pairwise(counts) if after > before]
    # A pass's last group is shorter, and a skipped optimizer step makes one longer.
    return max(statistics.multimode(gaps), default=None)


def other_loader_groups(
    events: Sequence[Event], main: Sequence[str], loaders: Mapping[str, tuple[LoaderInfo, int | None]]
) -> list[LoaderGroup]:
    """Find the groups of loaders that the script reads beside `main`, such as validation.

    `loaders` has each loader's description and its batches per pass, by name.
    """
    within, trains = _interleaving(events)
    batches = collections.Counter(event.loader for event in events if event.kind == BATCH)
    ends = collections.Counter(event.loader for event in events if event.kind == END)
    groups, placed = [], set(main)
    for name in sorted(batches, key=lambda name: -(loaders[name][1] or 2**62)):
        was_only_peeked_at = batches[name] <= ends[name] and loaders[name][1] != 1
        if name in placed or not ends[name] or was_only_peeked_at:
            continue
        members = [name, *sorted(other for other in within[name] - placed if name in within[other])]
        placed.update(members)
        nested = name in within[main[0]]
        epochs = batches[main[0]] / (loaders[main[0]][1] or batches[main[0]]) if nested else max(1, ends[main[0]])
        seconds, wait = _one_pass(events, members, *loaders[name])
        info = tuple(loaders[member][0] for member in members)
        groups.append(LoaderGroup(info, not trains.isdisjoint(members), 0, nested, ends[name] / epochs, seconds, wait))
    return groups


def _interleaving(events: Sequence[Event]) -> tuple[dict[str, set[str]], set[str]]:
    """Return, for each loader, those that were read between two of its batches; and the loaders that train."""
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


def _one_pass(events: Sequence[Event], members: list[str], info: LoaderInfo, length: int | None) -> tuple[float, float]:
    """Return the seconds of one pass and its share of waiting.

    Those of a shortened pass are projected, and err high.
    """
    timeline = Timeline(members)
    timeline.read(events)
    count, seconds = timeline.epoch_ends[0]
    stepping = timeline.step_seconds(0, count)
    if timeline.broken and length and length > count:
        pace = (timeline.done[count - 1] - timeline.done[0]) / max(1, count - 1)
        # The first batches came side by side, so their gaps say little about later rounds.
        pace = max(pace, timeline.got[0] / (info.num_workers or 1))
        seconds, stepping = seconds + (length - count) * pace, stepping * length / count
    return seconds, max(0.0, 1 - stepping / seconds)


def seconds_between_epochs(events: Sequence[Event], main: Sequence[str]) -> float:
    """Return the time between the last two passes of `main` in which no loader was read, as for a checkpoint."""
    rest, seen, reading, between = 0.0, 0.0, set[str](), None
    for event in events:
        if event.kind == START and not reading and between is not None:
            between += event.asked - seen
        if event.loader in main and event.kind == START and between is not None:
            rest, between = between, None
        elif event.loader == main[0] and event.kind == END:
            between, reading = 0.0, set()
        elif event.loader not in main and event.kind == START:
            reading.add(event.loader)
        elif event.loader not in main and event.kind == END:
            reading.discard(event.loader)
        seen = event.came
    return rest
