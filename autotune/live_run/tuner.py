"""Decide one loader's settings from the stretches of a real run: try, settle, watch, and try again."""

import collections
import dataclasses
import math
from collections.abc import Callable
from typing import Protocol

from autotune.config.settings import Settings
from autotune.live_run.feed import queued_batches
from autotune.live_run.moves import DEEPER, WIDER, Move, Room, Situation
from autotune.live_run.trial import DROPPED, FASTER, Trial, Window, gain
from autotune.measure.batch_timer import IntervalStats

# Seconds of a window: in a trial, where loads stall, and once the settings have settled.
_WINDOW, _UNEVEN_WINDOW, _WATCH_WINDOW = 0.75, 2.5, 1.5
_FEWEST_STRETCHES = 3
_PLAIN = 0.5  # of the time; a loop that waits more needs no second look
_FAR_SLOWER = 1.5
_STALL = 3  # times the usual load
_GROWN = 0.1  # of the time, by which the wait must grow in two windows running
_SLOWED = 1.3  # or the factor by which the period must, on full cores
_LEAST_LOSS, _LEAST_SHARE = 0.3, 0.02  # seconds that a loader must have cost, and of the run, before a check is paid
_FIRST_REVIEW, _CURIOUS = 15.0, 120.0  # seconds of the run
_QUIET = 2.0  # seconds after settling, which double each time that tuning again has found nothing
_SETTLING = 3  # windows in which other ranks may still be catching up
_CLEAR_GAIN = 1.02
_IN_DOUBT = 1.1  # a gain that a dropped trial could not rule out
_FOR_RANKS = 1.1  # a gain that no trial of this rank's has shown


class Surroundings(Protocol):
    """All that a tuner knows of the loader and the run."""

    def room(self) -> Room: ...

    def permit(self, settings: Settings, now: Settings) -> Settings | None:
        """The nearest settings that are safe, if they are not those of `now`."""

    def is_another_trying(self) -> bool: ...

    def tell(self, event: str, text: str = "") -> None: ...


@dataclasses.dataclass(frozen=True)
class Gain:
    """Over the script's own settings."""

    ratio: float = 1.0
    margin: float = 1.0


def _is_starved(stretch: IntervalStats) -> bool:
    """Then no queue of ready batches has flattered it."""
    return stretch.wait > _PLAIN * stretch.seconds


class LiveTuner:
    """`wanted` is its answer. `first` is a move to try before any other, and `known` the gain of the `start`."""

    def __init__(
        self, start: Settings, around: Surroundings, clock: Callable[[], float], known: Gain, first: Move | None = None
    ) -> None:
        self.wanted = self.best = self.plain = start
        self._around, self._clock, self._first = around, clock, first
        self.gain = self._known = known
        self.trial: Trial | None = None
        self.reference: Window | None = None  # the latest of the best settings
        self.plain_period, self.saved, self.lost = 0.0, 0.0, 0.0
        self.harmless_wait = 0.0  # seconds for each batch, in which a device was found to work on
        self._stretches, self._unsettled = list[IntervalStats](), 0
        self._restarts: dict[Settings, tuple[float, int]] = {}
        self._doubts = collections.Counter[str]()
        self._review_at, self._quiet, self._quiet_until = _FIRST_REVIEW, _QUIET, 0.0
        self._begin_round()

    def _begin_round(self) -> None:
        self._origin: list[Window] = []  # of the settings that it began with
        self._began_with, self._known, self._tried = self.best, self.gain, set[str]()
        self._is_shown = self._has_tried = self._is_settled = False
        self._settled: list[Window] = []
        self._has_grown, self._why = False, ""

    def start_over(self, settings: Settings) -> None:
        """The loader has gone back to its own settings."""
        self.best = self.plain = settings
        self.gain, self.trial, self.reference, self._first = Gain(), None, None, None
        self._want(settings)
        self._begin_round()

    def _want(self, settings: Settings) -> None:
        self.wanted, self._stretches = settings, []
        self._unsettled = queued_batches(settings)  # they were loaded while other workers fed the loop

    def see(self, settings: Settings | None, stretch: IntervalStats) -> None:
        self.lost += stretch.wait + stretch.restart
        if self.reference and (self.gain.ratio > 1 or settings != self.best):
            self.saved += stretch.steps * self.reference.period * self.gain.ratio - stretch.seconds
        if settings != self.wanted:
            return
        if not stretch.cold:
            seconds, count = self._restarts.get(settings, (0.0, 0))
            self._restarts[settings] = seconds + stretch.restart, count + stretch.starts
        rival = self.trial.theirs[-1] if self.trial and settings != self.trial.rival else None
        is_far_slower = rival is not None and stretch.batches > 0 and stretch.period > _FAR_SLOWER * rival.period
        if self._unsettled > 0 and not (stretch.starts or is_far_slower or _is_starved(stretch)):
            self._unsettled -= stretch.batches
            return
        self._unsettled = 0
        if stretch.batches and stretch.steps:
            self._stretches.append(stretch)
        if window := self._window(rival):
            self._stretches = []
            self._judge(self.trial, window) if self.trial else self._consider(window)

    def _window(self, rival: Window | None) -> Window | None:
        seen, workers = sum(self._stretches, IntervalStats()), self.wanted.num_workers
        load, seconds = sum(seen.load(workers)), seen.step + seen.wait
        length = _WATCH_WINDOW if self._is_settled else _WINDOW
        if self.trial and self.trial.theirs[0].seen.longest > _STALL * load and seen.loaded:
            length = _UNEVEN_WINDOW
        is_plain = not self.trial and seen.lost > _PLAIN
        if rival:
            is_far_faster = _is_starved(seen) and _FAR_SLOWER * seen.period < rival.period
            is_plain = is_far_faster or seen.period > _FAR_SLOWER * rival.period
        is_enough = seconds >= length and len(self._stretches) >= _FEWEST_STRETCHES
        if not (is_enough or (is_plain and not self._is_settled and seconds >= length / 2 and seen.batches >= workers)):
            return None
        room, (restart, count) = self._around.room(), self._restarts.get(self.wanted, (0.0, 0))
        if count:
            restart /= count
        elif self.trial and workers and not self.wanted.persistent_workers:
            restart = max(load, self.trial.theirs[-1].restart)
        else:
            restart = load + room.first_draw
        return Window.of(self._stretches, restart, room.length, room.cores)

    def _judge(self, trial: Trial, window: Window) -> None:
        if self.wanted == trial.rival:
            trial.theirs.append(window)
            if self._around.permit(trial.move.settings, self.wanted) == trial.move.settings:
                self._want(trial.move.settings)
            else:
                self.trial = None
            return
        trial.ours.append(window)
        verdict = trial.verdict(self._around.room().ranks > 1)
        if trial.move is self._first and verdict == DROPPED:  # the script's own settings, against borrowed ones
            self._origin, self._is_shown = trial.ours, True
        if verdict == DROPPED and trial.has_moved_the_wait and self._around.room().ranks == 1:
            self.harmless_wait = trial.theirs[-1].waiting
        elif verdict == DROPPED and math.prod(gain(trial.ours, trial.theirs)) > _IN_DOUBT:
            self._doubts[trial.move.kind] += 1
        if verdict in (None, DROPPED):
            self.trial = None if verdict else trial
            self._around.tell("dropped" if verdict else "compared")
            self._want(trial.rival)
            return
        self.trial, self.best = None, self.wanted
        if trial.move is self._first:
            self._first = None
            self._begin_round()
        elif verdict == FASTER:
            self._is_shown = True
            self._tried -= {WIDER, DEEPER}
        self._around.tell("kept")
        # One round may show that they are faster, but is too much of a start to show what is left to gain.
        is_whole = window.seen.batches > 2 * self.best.num_workers
        self._consider(window) if is_whole else self._account(window)

    def _account(self, window: Window) -> None:
        self.reference = window
        if not self.best.boosts:
            self.plain, self.plain_period = self.best, window.period
        if not self._origin:
            self._origin = [window]
        elif len(self._settled) < _SETTLING and (self._is_shown or self.best != self._began_with):
            ratio, margin = gain([*self._settled, window], self._origin)
            is_of_ranks = self._around.room().ranks > 1 and ratio / margin > _FOR_RANKS
            if ratio / margin > _CLEAR_GAIN and (self._is_shown or is_of_ranks):
                self.gain = Gain(self._known.ratio * ratio, self._known.margin * margin)
                self._around.tell("gained")

    def _consider(self, window: Window) -> None:
        self._account(window)
        if self._is_settled and not self._is_time_again(window):
            return
        if self._around.is_another_trying():
            return
        situation = Situation(self.best, window.seen, window.restart, self._around.room())
        moves = list(situation.moves(is_curious=self._clock() > _CURIOUS))
        if self.is_harmless(window.waiting):
            moves = []
        if self.best.num_workers > self._began_with.num_workers and (trimmed := situation.trimmed()):
            moves.append(trimmed)
        if moves and self.lost < max(_LEAST_LOSS, _LEAST_SHARE * self._clock()) and not situation.is_full:
            return
        for move in filter(None, [self._first, *moves]):
            if move.kind not in self._tried and self._try(move, window):
                return
        self._settle(window)

    def is_harmless(self, waiting: float) -> bool:
        return waiting < _SLOWED * self.harmless_wait

    def _try(self, move: Move, window: Window) -> bool:
        if not (settings := self._around.permit(move.settings, self.best)):
            return False
        self._tried.add(move.kind)
        if move is self._first:
            move = self._first = move._replace(settings=settings)
        if self._why and not self._has_tried:
            self._around.tell("again", self._why)
        self._has_tried, self._is_settled = True, False
        self.trial = Trial(move if move is self._first else move._replace(settings=settings), self.best, [window])
        self._want(settings)
        self._around.tell("trying")
        return True

    def _settle(self, window: Window) -> None:
        is_in_vain = self._has_tried and self.best == self._began_with
        self._quiet = 2 * self._quiet if is_in_vain else self._quiet if not self._has_tried else _QUIET
        self._is_settled, self._settled, self._quiet_until = True, [window], self._clock() + self._quiet
        self._first = None
        if self._has_tried and not is_in_vain:
            self._around.tell("settled")
        self._has_tried = False

    def _is_time_again(self, window: Window) -> bool:
        """Whether to begin another round: the wait has grown, or it is time for one of ever rarer reviews."""
        then = self._settled[-1]
        before, now = then.waiting / then.period, window.waiting / window.period
        is_full = Situation(self.best, window.seen, window.restart, self._around.room()).is_full
        is_slower = window.period > _SLOWED * then.period and (is_full or window.waiting > _SLOWED * then.waiting)
        had_grown, self._has_grown = self._has_grown, now > before + _GROWN or (is_slower and now > _GROWN)
        if not self._has_grown:
            # The first few refine the gain. After those, only a shorter wait is the new normal.
            is_early = len(self._settled) < _SETTLING
            self._settled = (
                [*self._settled, window] if is_early else [*self._settled[:-1], window if now < before else then]
            )
        if self._clock() < self._quiet_until:
            return False
        if had_grown and self._has_grown:
            self._begin_round()
            self._why = (
                f"the wait for a batch has grown from {then.waiting * 1000:.3g} to {window.waiting * 1000:.3g} ms"
            )
        elif self._clock() > self._review_at and not self._has_grown:
            self._review_at, tried = 2 * self._clock(), self._tried
            self._begin_round()
            # What noise may have hidden gets one more trial.
            second = {kind for kind in tried if self._doubts[kind] == 1}
            self._tried = tried - second
            self._doubts.update(second)
        else:
            return False
        self._account(window)
        return True
