"""A trial's timeline: when it has run long enough, and what rate it shows. No clock is read here."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Callable

from autotune.trial.messages import Request

_PRECISE = 0.025
_LONGEST = 2.4  # times the shortest window
_WARM_UP = 0.12
_SLOW_ROUND = 3.0
_SLOW_BATCH = 0.25
_WHOLE_EPOCH = 2.0
_UNKNOWN_ERROR = 0.03


@dataclasses.dataclass(frozen=True)
class Estimate:
    """Rates of one rank. `first` and `last` are the batch counts at the window's ends."""

    rate: float
    steady: float
    error: float
    data_wait: float
    start_share: float
    step_seconds: float
    batch_samples: float
    first: int
    last: int


class Window:
    """Times are seconds since the first `iter()`.

    Workers deliver in rounds, so a window runs from one worker's batch to a later one of the same
    worker. The queue is then equally full at both ends, and earns no credit.
    """

    def __init__(self, request: Request, epoch_samples: int | None, epoch_batches: int | None) -> None:
        self._request = request
        self._round = max(1, request.settings.num_workers)
        self._epoch_samples, self._epoch_batches = epoch_samples, epoch_batches
        self.got: list[float] = []
        self.done: list[float] = []  # when the loop came back for more
        self.samples: list[int] = []
        self.epoch_ends: list[tuple[int, float]] = []
        self.opened: int | None = None

    def opens_now(self, now: float) -> bool:
        """Whether the warm-up ends with the batch that the loop has just finished."""
        count = len(self.got)
        return self.opened is None and count > 1 and self._aligned(count) and now - self.done[0] >= _WARM_UP

    def _aligned(self, count: int) -> bool:
        return (count - 1) % self._round == 0

    def remaining(self, load_seconds: Callable[[], float | None] = lambda: None) -> int:
        """Batches to run before asking again. Zero ends the trial."""
        count, request = len(self.done), self._request
        if request.max_batches and count >= request.max_batches:
            return 0
        if not count:
            return 1
        now = self.done[-1]
        pace = (now - self.done[0]) / (count - 1) if count > 1 else math.inf
        if self.epoch_ends:
            batches, at = self.epoch_ends[-1]
            if at >= request.seconds or self._hopeless(self.estimate().rate):
                return 0
            return max(1, batches + self.epoch_ends[0][0] - count)
        overdue = request.give_up_after is not None and now > request.give_up_after
        whole = count == self._round or (count > self._round and self._aligned(count))
        if whole and overdue and self._hopeless(sum(self.samples) / now):
            return 0
        if not self._runs_whole(pace) and count > 1 and self._settled(load_seconds):
            return 0
        ahead = max(1, int(0.1 / pace)) if pace else count
        to_round = -(count - 1) % self._round or self._round
        ahead = min(ahead, count) if ahead < to_round else to_round + (min(ahead, count) // self._round) * self._round
        limits = [limit - count for limit in (self._epoch_batches, request.max_batches) if limit and limit > count]
        return min([ahead, *limits])

    def _hopeless(self, rate: float) -> bool:
        return rate < 0.5 * self._request.rival

    def _runs_whole(self, pace: float) -> bool:
        """Short epochs are run to their end: starting and draining are much of their time."""
        if not self._epoch_samples or self.done[-1] - self.done[0] > 2 * max(_WHOLE_EPOCH, self._request.seconds):
            return False
        batches = self._epoch_batches or self._epoch_samples / self.samples[0]
        return batches <= 3 * self._round or batches * pace <= max(_WHOLE_EPOCH, self._request.seconds)

    def _settled(self, load_seconds: Callable[[], float | None]) -> bool:
        count, shortest = len(self.done), self._request.seconds
        first = self._first()
        seconds = self.done[-1] - self.done[first - 1]
        if not self._aligned(count):
            # Rounds mean nothing while the workers easily outrun a slow step.
            if seconds < shortest or count < 4 or self._round * seconds / (count - first) < _WHOLE_EPOCH:
                return False
            load, found = load_seconds(), self.estimate()
            return load is not None and load / self._round < 0.7 * found.step_seconds and found.error < _PRECISE
        if first == 1:
            return seconds >= _SLOW_ROUND and self._first_round_will_do(seconds)
        if seconds < 0.6 * shortest:
            return False
        found = self.estimate()
        if self._hopeless(found.steady / max(0.01, 1 - 2 * found.error)):
            return True
        if count - first == self._round and seconds < _SLOW_ROUND:
            return False  # one round rests on the luck of two batches
        return seconds >= shortest and (found.error <= _PRECISE or seconds >= _LONGEST * shortest)

    def _first_round_will_do(self, seconds: float) -> bool:
        """In a crowd with quick batches, the first worker gets ahead, and the others' start falls in this round."""
        found = self.estimate()
        return seconds / self._round >= _SLOW_BATCH or found.data_wait < 0.1 or self._hopeless(found.steady)

    def _first(self) -> int:
        return self.opened if self.opened and self.opened < len(self.done) else 1

    def estimate(self) -> Estimate:
        if self.epoch_ends:
            return self._of_epochs()
        last, first = len(self.done), self._first()
        stepping = self._stepping(first, last) if last > 1 else self._stepping(0, 1)
        if last == 1 or (last <= self._round and stepping < 0.9 * (self.done[-1] - self.done[0])):
            # Abandoned within the first round: all that is known includes the warm-up.
            rate, stepping = sum(self.samples) / self.done[-1], self._stepping(0, last)
            wait = 1 - stepping / self.done[-1]
            return Estimate(rate, rate, 0.15, wait, 0.0, stepping / last, sum(self.samples) / last, 0, last)
        seconds, samples = self.done[-1] - self.done[first - 1], sum(self.samples[first:])
        period, steady = seconds / (last - first), samples / seconds
        # What the start adds to an epoch: how late the first round ends, against the steady pace.
        early = range(min(last, self._round))
        overhead = max(0.0, min(self.done[index] - (index + 1) * period for index in early))
        if last < self._round:
            overhead = max(0.0, self.done[0] - period)
        share = overhead / (overhead + self._epoch_samples / steady) if self._epoch_samples else 0.0
        wait = share + (1 - share) * (1 - stepping / seconds)
        stride = self._round if self._aligned(last) else 1
        rounds = (last - first) // stride
        parts = min(rounds, 6)
        edges = [first + stride * (rounds * part // parts) for part in range(parts + 1)]
        paces = [(self.done[b - 1] - self.done[a - 1]) / (b - a) for a, b in itertools.pairwise(edges)]
        batches = last - first
        return Estimate(
            steady * (1 - share),
            steady,
            max(_error(paces), 0.06 / rounds**2 if stride > 1 else 0.0),  # a round or two can agree by luck
            wait,
            share,
            stepping / batches,
            samples / batches,
            first,
            last,
        )

    def _of_epochs(self) -> Estimate:
        last, seconds = self.epoch_ends[-1]
        samples, stepping = sum(self.samples[:last]), self._stepping(0, last)
        spans = list(itertools.pairwise([(0, 0.0), *self.epoch_ends]))
        edges = sum(self.got[a] - began + ended - self.done[b - 1] for (a, began), (b, ended) in spans)
        error = _error([(ended - began) / (b - a) for (a, began), (b, ended) in spans])
        steady = samples / (seconds - edges)
        return Estimate(
            samples / seconds,
            steady,
            error,
            1 - stepping / seconds,
            edges / seconds,
            stepping / last,
            samples / last,
            0,
            last,
        )

    def _stepping(self, first: int, last: int) -> float:
        return sum(self.done[first:last]) - sum(self.got[first:last])

    def timeline(self, most: int = 300) -> tuple[tuple[float, float], ...]:
        rows = zip([0.0, *self.done[:most]], self.got, self.done[:most], strict=False)
        return tuple((round(got - asked, 6), round(done - got, 6)) for asked, got, done in rows)


def _error(paces: list[float]) -> float:
    if len(paces) < 2:
        return _UNKNOWN_ERROR
    return statistics.stdev(paces) / statistics.fmean(paces) / math.sqrt(len(paces))
