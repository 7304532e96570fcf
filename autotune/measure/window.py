"""Decide when a trial has run long enough, and compute its rate. No clock is read here."""

import itertools
import math
import statistics
from collections.abc import Callable

from autotune.measure.records import WHOLE_EPOCH, Measurement, Request
from autotune.measure.timeline import Timeline

# Fitted to the benchmark's workloads, as the shortest windows that came within 10% of a ten-second run.
_WARM_UP = 0.12  # seconds after the first batch
_PRECISE = 0.025  # the standard error at which a window may close
_LONGEST = 2.4  # times the shortest window, for one that never gets precise
_EARLIEST = 0.6  # times the shortest window, for one that is hopeless
_SLOW_ROUND = 3.0  # seconds; one such round is evidence enough
_SLOW_BATCH = 0.25  # seconds; workers this far apart no longer race each other
_UNKNOWN_ERROR = 0.03  # of a window that cannot be cut into parts
_ONE_ROUND_ERROR = 0.06
_FIRST_ROUND_ERROR = 0.15

FEW_ROUNDS = 3  # so is one of no more rounds than this
_HOPELESS = 0.5  # of the best rate so far
_OUTRUN = 0.7  # workers that need less of the step's time than this always have a batch ready
_PART_ROUND = 0.05  # the share of a window that may lie beyond whole rounds, so that it can end on a whole group
_LOOK_EVERY = 0.1  # seconds
_ERROR_PARTS = 6  # that a window is cut into for its error
_SHORTEST_PAUSE, _PAUSE_STEPS = 0.25, 4  # seconds, and usual steps on top of them, by which a pause lengthens a step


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
        self._timeline, self._request, self._period = timeline, request, period
        self._round_size = max(1, request.settings.num_workers)
        self._epoch_samples, self._epoch_batches = epoch_samples, epoch_batches
        self.opened: int | None = None
        self._abandoned = False

    def opens_now(self, loaded: Callable[[], int] = int) -> bool:
        """Whether the warm-up ends with the batch that the loop has just finished.

        `loaded()` counts the batches that the workers have loaded. While they fill their queue, they take cores from
        the step for batches that come later. Once it is full they no longer do, so the window may open in mid-round.
        """
        done, depth = self._timeline.done, self._request.settings.prefetch_factor or 1
        if self.opened or len(done) <= self._period or done[-1] - done[0] < _WARM_UP:
            return False
        return (len(done) - 1) % self._round_size == 0 or loaded() >= len(done) + self._round_size * depth - 1

    def _first(self) -> int:
        return self.opened if self.opened and self.opened < len(self._timeline.done) else 1

    @property
    def first_batch(self) -> int:
        """The number of batches before the window. Zero if all are needed for a rate."""
        done, first = self._timeline.done, self._first()
        if self._timeline.epoch_ends or len(done) == 1:
            return 0
        has_waited = self._timeline.step_seconds(first, len(done)) < 0.9 * (done[-1] - done[first - 1])
        return 0 if len(done) <= self._round_size and (self._abandoned or has_waited) else first

    def _is_whole(self, batches: int) -> bool:
        """Whether this many batches make whole rounds of the workers and whole groups of the loop."""
        slack = _PART_ROUND * batches if self._period > 1 else 0
        return batches % self._period == 0 and batches % self._round_size <= slack

    def remaining(self, load_seconds: Callable[[], float | None] = lambda: None) -> int:
        """Return how many batches to run before asking again. Zero ends the trial."""
        timeline, request = self._timeline, self._request
        count = len(timeline.done)
        if not count:
            return 1
        now = timeline.done[-1]
        pace = (now - timeline.done[0]) / (count - 1) if count > 1 else math.inf
        if timeline.epoch_ends:
            batches, at = timeline.epoch_ends[-1]
            if at >= request.seconds or self._hopeless(self.measure().samples_per_sec):
                return 0
            return max(1, batches + timeline.epoch_ends[0][0] - count)
        overdue = request.give_up_after is not None and now > request.give_up_after
        whole = (
            count >= self._round_size and (count - 1) % self._round_size in (0, count - 1) and count > self._period - 1
        )
        if whole and overdue and self._hopeless(sum(timeline.samples) / now):
            self._abandoned = True
            return 0
        if not self._runs_whole(pace) and count > 1 and self._settled(load_seconds):
            return 0
        ahead = min(count, max(1, int(_LOOK_EVERY / pace)) if pace else count)
        if self._period > 1:
            ahead = -(count - self._first()) % self._period or self._period
        elif ahead >= (to_round := -(count - self._first()) % self._round_size or self._round_size):
            ahead = to_round + ahead // self._round_size * self._round_size
        return ahead

    def salvage(self) -> bool:
        """Cut the timeline back to its last whole pass or round, after one broke off. False if too little is left."""
        timeline, first = self._timeline, self._first()
        if timeline.whole_passes:  # a script may break one off after each epoch, as Keras does
            timeline.truncate(timeline.epoch_ends[timeline.whole_passes - 1][0])
            return True
        if (timeline.epoch_ends and timeline.epoch_ends[0][0] < len(timeline.done)) or len(timeline.done) < 2:
            return False
        ends = (last for last in range(len(timeline.done), first, -1) if self._is_whole(last - first))
        last, pace = next(ends, 0), (timeline.done[-1] - timeline.done[0]) / (len(timeline.done) - 1)
        is_long = last and timeline.done[last - 1] - timeline.done[first - 1] >= _EARLIEST * self._request.seconds
        if not (last and (self._request.few_epochs or (is_long and self.opened and not self._runs_whole(pace)))):
            return False
        timeline.truncate(last)
        return True

    def _hopeless(self, rate: float) -> bool:
        return rate < _HOPELESS * self._request.best_rate

    def _runs_whole(self, pace: float) -> bool:
        """Whether the epoch is so short that it is run to its end. Its start and end are much of its time."""
        timeline, short = self._timeline, max(WHOLE_EPOCH, self._request.seconds)
        if self._request.few_epochs or not self._epoch_samples or timeline.done[-1] - timeline.done[0] > 2 * short:
            return False
        batches = self._epoch_batches or self._epoch_samples / timeline.samples[0]
        return batches <= FEW_ROUNDS * self._round_size or batches * pace <= short

    def _settled(self, load_seconds: Callable[[], float | None]) -> bool:
        """Whether the rate is known well enough, or is so low that it need not be."""
        done, shortest, first = self._timeline.done, self._request.seconds, self._first()
        batches, seconds = len(done) - first, done[-1] - done[first - 1]
        if batches % self._period:
            return False
        if not self._is_whole(batches):
            # Rounds mean nothing while the workers easily outrun a slow step.
            if seconds < shortest or self._round_size * seconds / batches < WHOLE_EPOCH:
                return False
            load, measurement = load_seconds(), self.measure()
            is_known = measurement.error < _PRECISE or (first > 1 and seconds >= _SLOW_ROUND)
            return (
                load is not None
                and load / self._round_size < _OUTRUN * measurement.step_seconds
                and is_known
                and batches > 2
            )
        if first == 1:
            # In a crowd with quick batches, the first worker gets ahead, and the others' start falls in this round.
            measurement = self.measure()
            is_fair = (
                seconds / self._round_size >= _SLOW_BATCH
                or measurement.data_wait < 0.1
                or self._hopeless(measurement.steady_per_sec)
            )
            return seconds >= _SLOW_ROUND and is_fair
        if seconds < _EARLIEST * shortest:
            return False
        measurement = self.measure()
        if self._hopeless(measurement.steady_per_sec / max(0.01, 1 - 2 * measurement.error)):
            return True
        if batches == self._round_size and seconds < _SLOW_ROUND:
            return False  # one round rests on the luck of two batches
        return seconds >= shortest and (measurement.error <= _PRECISE or seconds >= _LONGEST * shortest)

    def measure(self, unseen_start: float = 0.0) -> Measurement:
        """Return one rank's rates and shares. `unseen_start` are seconds of each epoch's start before the timeline."""
        timeline, first = self._timeline, self.first_batch
        if timeline.epoch_ends:
            return self._measure_epochs()
        done, last = timeline.done, len(timeline.done)
        batches, samples, stepping = last - first, sum(timeline.samples[first:]), timeline.step_seconds(first, last)
        if not first:  # it was abandoned within the first round, so all that is known includes the warm-up
            rate, wait = samples / done[-1], 1 - stepping / done[-1]
            return Measurement(rate, rate, _FIRST_ROUND_ERROR, samples / batches, stepping / batches, wait)
        seconds = done[-1] - done[first - 1]
        pace, steady = seconds / batches, samples / seconds
        # What the start adds to an epoch: how late the first round ends, against the steady pace.
        first_round = self._round_size if last >= self._round_size else 1
        early = range(min(self._period, last), max(self._period, first_round) + 1, self._period)
        overhead = max(0.0, min(done[count - 1] - count * pace for count in early if count <= last)) + unseen_start
        share = overhead / (overhead + self._epoch_samples / steady) if self._epoch_samples else 0.0
        wait = share + (1 - share) * (1 - stepping / seconds)
        return Measurement(
            steady * (1 - share), steady, self._error(), samples / batches, stepping / batches, wait, share
        )

    def _error(self) -> float:
        """Estimate the rate's relative standard error from the spread between parts of the window."""
        done, first = self._timeline.done, self._first()
        batches = len(done) - first
        stride = next((size for size in range(1, batches + 1) if self._is_whole(size)), 0)
        stride = stride if stride and batches % stride == 0 else min(self._period, batches)
        strides = batches // stride
        parts = min(strides, _ERROR_PARTS)
        edges = [first + stride * (strides * part // parts) for part in range(parts + 1)]
        paces = [(done[b - 1] - done[a - 1]) / (b - a) for a, b in itertools.pairwise(edges)]
        # A round or two can agree by luck.
        return max(standard_error(paces), _ONE_ROUND_ERROR / strides**2 if stride >= self._round_size > 1 else 0.0)

    def _measure_epochs(self) -> Measurement:
        """Measure over the whole epochs that have run."""
        timeline = self._timeline
        last, seconds = timeline.epoch_ends[-1]
        samples, stepping = sum(timeline.samples[:last]), timeline.step_seconds(0, last)
        spans = list(itertools.pairwise([(0, 0.0), *timeline.epoch_ends]))
        edges = sum(timeline.got[a] - began + ended - timeline.done[b - 1] for (a, began), (b, ended) in spans)
        error = standard_error([(ended - began) / (b - a) for (a, began), (b, ended) in spans])
        rate, steady, wait = samples / seconds, samples / max(seconds - edges, 1e-9), 1 - stepping / seconds
        return Measurement(rate, steady, error, samples / last, stepping / last, wait, edges / seconds)


def is_pause(seconds: float, usual: float, steps: int = 1) -> bool:
    """Whether a step took so much longer than `usual` that it must have compiled, or saved a checkpoint.

    It may have done the work of so many `steps`, as when a loop fetches ahead or waits for a GPU's queue.
    """
    return seconds > _SHORTEST_PAUSE + (steps + _PAUSE_STEPS) * usual


def has_pause(timeline: Timeline, period: int, usual: float) -> bool:
    """Whether one step of a timeline is a pause.

    A step is `period` batches. `usual` is the seconds that a batch's step has taken before.
    """
    count = len(timeline.done)
    steps = [timeline.step_seconds(at, min(count, at + period)) for at in range(0, count, period)]
    return is_pause(max(steps, default=0.0), statistics.median_low([*steps, usual * period]))


def standard_error(values: list[float]) -> float:
    """Return the standard error of the values' mean, as a share of that mean."""
    if len(values) < 2 or not any(values):
        return _UNKNOWN_ERROR
    return statistics.stdev(values) / statistics.fmean(values) / math.sqrt(len(values))
