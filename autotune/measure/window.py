"""When a trial has run long enough, and what rate it shows. No clock is read here."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Callable

from autotune.measure.records import Request
from autotune.measure.timeline import Timeline

# Fitted to the benchmark's workloads, as the shortest windows that came within 10% of a ten-second run.
_WARM_UP = 0.12  # seconds after the first batch
_PRECISE = 0.025  # the standard error at which a window may close
_LONGEST = 2.4  # times the shortest window, for one that never gets precise
_EARLIEST = 0.6  # times the shortest window, for one that is hopeless
_SLOW_ROUND = 3.0  # seconds; one such round is evidence enough
_SLOW_BATCH = 0.25  # seconds; workers this far apart no longer race each other
_UNKNOWN_ERROR = 0.03  # of a single stretch
_ONE_ROUND_ERROR = 0.06
_FIRST_ROUND_ERROR = 0.15

WHOLE_EPOCH = 2.0  # seconds; a shorter epoch is run to its end
FEW_ROUNDS = 3  # so is one of no more rounds than this
_HOPELESS = 0.5  # of the rival's rate
_OUTRUN = 0.7  # workers that need less of the step's time than this always have a batch ready
_PART_ROUND = 0.05  # the share of a window that may lie beyond whole rounds, so that it can end on a whole group
_LOOK_EVERY = 0.1  # seconds
_STRETCHES = 6  # that a window is cut into for its error


@dataclasses.dataclass(frozen=True)
class Rates:
    """Of one rank. `first` and `last` are the batch counts at the window's ends."""

    rate: float
    steady: float
    error: float
    data_wait: float
    start_share: float
    step_seconds: float
    batch_samples: float
    first: int
    last: int


class TrialWindow:
    """The part of a timeline that gives a trial's rate.

    Workers deliver in rounds, and a loop may step through groups of `period` batches. A window spans whole rounds
    and whole groups. The queue is then equally full at both ends, and earns no credit.
    """

    def __init__(
        self,
        timeline: Timeline,
        request: Request,
        epoch_samples: int | None,
        epoch_batches: int | None,
        period: int = 1,
    ) -> None:
        self._line, self._request, self._period = timeline, request, period
        self._round = max(1, request.settings.num_workers)
        self._epoch_samples, self._epoch_batches = epoch_samples, epoch_batches
        self.opened: int | None = None
        self._abandoned = False

    def opens_now(self, loaded: Callable[[], int] = int) -> bool:
        """Whether the warm-up ends with the batch that the loop has just finished. `loaded` counts the workers' own.

        Workers that fill their queue take the step's cores for batches that come later. Once it is full they no longer
        do, and there is no need to wait for the round's end.
        """
        done, depth = self._line.done, self._request.settings.prefetch_factor or 1
        if self.opened or len(done) <= self._period or done[-1] - done[0] < _WARM_UP:
            return False
        return (len(done) - 1) % self._round == 0 or loaded() >= len(done) + self._round * depth - 1

    def _first(self) -> int:
        return self.opened if self.opened and self.opened < len(self._line.done) else 1

    def _is_whole(self, batches: int) -> bool:
        slack = _PART_ROUND * batches if self._period > 1 else 0
        return batches % self._period == 0 and batches % self._round <= slack

    def remaining(self, load_seconds: Callable[[], float | None] = lambda: None) -> int:
        """Batches to run before asking again. Zero ends the trial."""
        line, request = self._line, self._request
        count = len(line.done)
        if not count:
            return 1
        now = line.done[-1]
        pace = (now - line.done[0]) / (count - 1) if count > 1 else math.inf
        if line.epoch_ends:
            batches, at = line.epoch_ends[-1]
            if at >= request.seconds or self._hopeless(self.rates().rate):
                return 0
            return max(1, batches + line.epoch_ends[0][0] - count)
        overdue = request.give_up_after is not None and now > request.give_up_after
        whole = count >= self._round and (count - 1) % self._round in (0, count - 1) and count > self._period - 1
        if whole and overdue and self._hopeless(sum(line.samples) / now):
            self._abandoned = True
            return 0
        if not self._runs_whole(pace) and count > 1 and self._settled(load_seconds):
            return 0
        ahead = min(count, max(1, int(_LOOK_EVERY / pace)) if pace else count)
        if self._period > 1:
            ahead = -(count - self._first()) % self._period or self._period
        elif ahead >= (to_round := -(count - self._first()) % self._round or self._round):
            ahead = to_round + ahead // self._round * self._round
        return ahead

    def salvage(self) -> bool:
        """The pass has broken off. Go back to the window's last whole round, if that leaves enough for a rate."""
        line, first = self._line, self._first()
        if (line.epoch_ends and line.epoch_ends[0][0] < len(line.done)) or len(line.done) < 2:
            return False
        ends = (last for last in range(len(line.done), first, -1) if self._is_whole(last - first))
        last, pace = next(ends, 0), (line.done[-1] - line.done[0]) / (len(line.done) - 1)
        is_long = last and line.done[last - 1] - line.done[first - 1] >= _EARLIEST * self._request.seconds
        if not (last and (self._request.brief or (is_long and self.opened and not self._runs_whole(pace)))):
            return False
        line.truncate(last)
        return True

    def _hopeless(self, rate: float) -> bool:
        return rate < _HOPELESS * self._request.rival

    def _runs_whole(self, pace: float) -> bool:
        """Short epochs are run to their end: starting and draining are much of their time."""
        line, short = self._line, max(WHOLE_EPOCH, self._request.seconds)
        if self._request.brief or not self._epoch_samples or line.done[-1] - line.done[0] > 2 * short:
            return False
        batches = self._epoch_batches or self._epoch_samples / line.samples[0]
        return batches <= FEW_ROUNDS * self._round or batches * pace <= short

    def _settled(self, load_seconds: Callable[[], float | None]) -> bool:
        done, shortest, first = self._line.done, self._request.seconds, self._first()
        batches, seconds = len(done) - first, done[-1] - done[first - 1]
        if batches % self._period:
            return False
        if not self._is_whole(batches):
            # Rounds mean nothing while the workers easily outrun a slow step.
            if seconds < shortest or self._round * seconds / batches < WHOLE_EPOCH:
                return False
            load, found = load_seconds(), self.rates()
            is_known = found.error < _PRECISE or (first > 1 and seconds >= _SLOW_ROUND)
            return load is not None and load / self._round < _OUTRUN * found.step_seconds and is_known and batches > 2
        if first == 1:
            # In a crowd with quick batches, the first worker gets ahead, and the others' start falls in this round.
            found = self.rates()
            is_fair = seconds / self._round >= _SLOW_BATCH or found.data_wait < 0.1 or self._hopeless(found.steady)
            return seconds >= _SLOW_ROUND and is_fair
        if seconds < _EARLIEST * shortest:
            return False
        found = self.rates()
        if self._hopeless(found.steady / max(0.01, 1 - 2 * found.error)):
            return True
        if batches == self._round and seconds < _SLOW_ROUND:
            return False  # one round rests on the luck of two batches
        return seconds >= shortest and (found.error <= _PRECISE or seconds >= _LONGEST * shortest)

    def rates(self, unseen_start: float = 0.0) -> Rates:
        """`unseen_start` are seconds at each epoch's start that came before this timeline."""
        line = self._line
        if line.epoch_ends:
            return self._of_epochs()
        done, first, last = line.done, self._first(), len(line.done)
        stepping = line.stepping(first, last) if last > 1 else line.stepping(0, 1)
        has_waited = stepping < 0.9 * (done[-1] - done[first - 1])
        if last == 1 or (last <= self._round and (self._abandoned or has_waited)):
            # Abandoned within the first round: all that is known includes the warm-up.
            samples, stepping = sum(line.samples[:last]), line.stepping(0, last)
            rate, wait = samples / done[-1], 1 - stepping / done[-1]
            return Rates(rate, rate, _FIRST_ROUND_ERROR, wait, 0.0, stepping / last, samples / last, 0, last)
        batches, seconds, samples = last - first, done[-1] - done[first - 1], sum(line.samples[first:last])
        pace, steady = seconds / batches, samples / seconds
        # What the start adds to an epoch: how late the first round ends, against the steady pace.
        early = range(min(self._period, last), max(self._period, self._round if last >= self._round else 1) + 1)
        late = (done[count - 1] - count * pace for count in early[:: self._period] if count <= last)
        overhead = max(0.0, min(late)) + unseen_start
        share = overhead / (overhead + self._epoch_samples / steady) if self._epoch_samples else 0.0
        wait = share + (1 - share) * (1 - stepping / seconds)
        return Rates(
            steady * (1 - share), steady, self._error(), wait, share, stepping / batches, samples / batches, first, last
        )

    def _error(self) -> float:
        done, first = self._line.done, self._first()
        batches = len(done) - first
        stride = next((size for size in range(1, batches + 1) if self._is_whole(size)), 0)
        stride = stride if stride and batches % stride == 0 else min(self._period, batches)
        strides = batches // stride
        parts = min(strides, _STRETCHES)
        edges = [first + stride * (strides * part // parts) for part in range(parts + 1)]
        paces = [(done[b - 1] - done[a - 1]) / (b - a) for a, b in itertools.pairwise(edges)]
        # A round or two can agree by luck.
        return max(standard_error(paces), _ONE_ROUND_ERROR / strides**2 if stride >= self._round > 1 else 0.0)

    def _of_epochs(self) -> Rates:
        line = self._line
        last, seconds = line.epoch_ends[-1]
        samples, stepping = sum(line.samples[:last]), line.stepping(0, last)
        spans = list(itertools.pairwise([(0, 0.0), *line.epoch_ends]))
        edges = sum(line.got[a] - began + ended - line.done[b - 1] for (a, began), (b, ended) in spans)
        error = standard_error([(ended - began) / (b - a) for (a, began), (b, ended) in spans])
        rate, steady, wait = samples / seconds, samples / max(seconds - edges, 1e-9), 1 - stepping / seconds
        return Rates(rate, steady, error, wait, edges / seconds, stepping / last, samples / last, 0, last)


def standard_error(values: list[float]) -> float:
    """Of their mean, as a share of it."""
    if len(values) < 2 or not any(values):
        return _UNKNOWN_ERROR
    return statistics.stdev(values) / statistics.fmean(values) / math.sqrt(len(values))
