"""Decide one loader's settings from the intervals of a real run: try moves, settle, watch, and tune again."""

import collections
import dataclasses
import enum
import math
from typing import Protocol

from autotune.config.settings import Settings
from autotune.live_run.moves import DEEPER, LEANER, UNCACHED, WIDER, Move, MovePlan
from autotune.live_run.windows import LoaderFacts, Window, WindowCollector, compare_windows
from autotune.measure.batch_timer import IntervalStats
from autotune.report.findings import format_seconds
from autotune.search.comparison import AS_FAST, CLEAR_GAIN, CROWDED_OUT, Estimate
from autotune.search.confirmation import USUAL_PAIRS

NO_GAIN = Estimate.around(1.0)
# Set with the benchmark's workloads.
_SPARE_CORES = 0.8  # a run that uses less than this share of the cores has some to spare
_GROWN = 0.1  # of the time, by which the wait must grow in two windows running
_SLOWED = 1.3  # or the factor by which the period must grow, on full cores
_MIN_LOSS, _MIN_LOSS_SHARE = 0.3, 0.02  # the seconds, and the share of the run, lost before a check is worth its pause
_SPAWNS_IN_TRIAL = 2  # for its check and for its workers. Waiting must have cost as much before a trial begins
_FIRST_REVIEW, _GUESSES_AFTER = 15.0, 120.0  # seconds of the run
_QUIET = 2.0  # seconds after settling. They double each time that tuning again finds nothing
_SETTLING_WINDOWS = 3  # in which other ranks may still be catching up
_LARGE_GAIN = 1.1  # one that is worth a second trial if noise may have hidden it, or counts on ranks without a trial


class TunedLoader(Protocol):
    """All that a tuner knows of its loader and the run."""

    def facts(self) -> LoaderFacts: ...

    def clock(self) -> float:
        """Return the seconds since the run began."""

    def permit(self, wanted: Settings, window: Window) -> Settings | None:
        """Return the safe settings that are closest to `wanted`, or None if those are the window's."""

    def is_another_trying(self) -> bool: ...

    def tell(self, event: str, text: str = "") -> None:
        """Be told of a step of the tuner's: trying, compared, dropped, kept, gained, settled or again."""


class Verdict(enum.Enum):
    """How a trial ended."""

    FASTER = enum.auto()
    KEPT = enum.auto()  # without a confirmed gain, as leaner settings are
    DROPPED = enum.auto()


@dataclasses.dataclass
class Trial:
    """A move against the best settings so far, in windows of real training that take turns."""

    move: Move
    theirs: list[Window]
    ours: list[Window] = dataclasses.field(default_factory=list)

    @property
    def gain(self) -> Estimate:
        return compare_windows(self.ours, self.theirs)

    @property
    def _has_spare_cores(self) -> bool:
        evidence, measurement = self.ours[-1].evidence, self.ours[-1].measurement
        return measurement.cpu_cores + evidence.cores_taken(measurement) < _SPARE_CORES * evidence.cores

    @property
    def _is_disturbed(self) -> bool:
        """Whether other programs took enough of the cores to explain the gain, had they come or gone."""
        is_busy = any(each.evidence.cores_taken(each.measurement) for each in (*self.ours, *self.theirs))
        return is_busy and self.gain.low < CROWDED_OUT

    @property
    def has_moved_the_wait(self) -> bool:
        """Whether the wait has only become part of the step. A device was working during it, so it was no loss."""
        new, old = self.ours[-1], self.theirs[-1]
        spared = old.waiting - new.waiting
        is_moved = spared > old.waiting / 2 and old.period - new.period < spared / 3
        return is_moved and self._has_spare_cores and new.evidence.step_may_queue(new.settings.batch_size)

    def verdict(self) -> Verdict | None:
        """Judge the move, or return None if another pair of windows is needed."""
        gain, pairs, new, old = self.gain, len(self.ours), self.ours[-1], self.theirs[-1]
        # A step that has warmed up meanwhile is no gain of the move's.
        is_explained = old.waiting - new.waiting > (old.period - new.period) / 2
        needed = 1 if is_explained else 2
        if self._is_disturbed:
            needed = USUAL_PAIRS
        if gain.low > CLEAR_GAIN and pairs >= needed and self.move.kind != UNCACHED:
            return Verdict.FASTER
        if self.move.kind == UNCACHED and new.evidence.workload.resources.ranks > 1:
            return Verdict.DROPPED  # a tie may be another rank's trial, and all ranks have one cache
        if self.move.kind in (LEANER, UNCACHED):
            if gain.value > AS_FAST and (gain.low < CLEAR_GAIN or pairs >= USUAL_PAIRS):
                return Verdict.KEPT
            return Verdict.DROPPED if pairs >= USUAL_PAIRS or math.sqrt(gain.value * gain.high) < AS_FAST else None
        if new.evidence.workload.resources.ranks > 1:
            # A rank that no longer waits for its batches waits for the others, until they too have more workers.
            is_relieved = self.move.kind in (WIDER, DEEPER) and new.waiting < old.waiting / 2
            if is_relieved and (gain.high > 1 or self._has_spare_cores):
                return Verdict.KEPT
        elif self.has_moved_the_wait:
            return Verdict.DROPPED
        # Half of the interval is enough here, as a wrong verdict can be revised later in the run.
        if pairs >= USUAL_PAIRS and math.sqrt(gain.value * gain.low) > CLEAR_GAIN:
            return Verdict.KEPT
        return Verdict.DROPPED if pairs >= USUAL_PAIRS or math.sqrt(gain.value * gain.high) < CLEAR_GAIN else None


@dataclasses.dataclass
class _Round:
    """One round of tuning: it tries each kind of move once, and then settles."""

    began_with: Settings
    known_gain: Estimate  # that of `began_with`
    origin: list[Window] = dataclasses.field(default_factory=list)  # what the round's gain is measured against
    tried: set[str] = dataclasses.field(default_factory=set)  # kinds of move
    has_tried: bool = False
    has_shown_gain: bool = False
    why: str = ""  # it was begun, if not for a review


@dataclasses.dataclass
class _Settled:
    """No move is left to try, so the tuner only watches."""

    windows: list[Window]  # the first few, of which the last is the normal to compare with
    quiet_until: float
    has_grown: bool = False  # the wait, in the latest window


@dataclasses.dataclass
class _Reviews:
    """Makes later rounds ever rarer."""

    next_at: float = _FIRST_REVIEW
    quiet: float = _QUIET
    doubts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)  # by kind of move


class LiveTuner:
    """A state machine that is shown each interval, and answers with `wanted`.

    Its `state` is None while it measures the best settings, a `Trial` while it compares a move with them, and
    `_Settled` once no move is left. `first` is a move to try before any other, and `gain` that of `start`.
    """

    def __init__(
        self, loader: TunedLoader, start: Settings, gain: Estimate = NO_GAIN, first: Move | None = None
    ) -> None:
        self._loader, self._collector, self._reviews = loader, WindowCollector(loader.facts, start), _Reviews()
        self._is_stopped = False
        self.saved = self._lost = 0.0  # seconds of the run
        self._harmless_wait = 0.0  # seconds for each batch, in which a device was found to work on
        self.start_over(start, gain, first)

    def start_over(self, settings: Settings, gain: Estimate = NO_GAIN, first: Move | None = None) -> None:
        """Forget all results, and take `settings` as the best."""
        self.gain, self._first = gain, first  # `gain` is over the script's own settings
        self.latest_plain: Window | None = None  # of the best settings without boosts
        self.measure_again(settings)

    def measure_again(self, settings: Settings, first: Move | None = None) -> None:
        """Take `settings` as the best, and compare no earlier window with a later one. The gain so far stays."""
        self.best, self._first = settings, first or self._first
        self.latest: Window | None = None  # of the best settings
        self._collector.switch(settings)
        self._begin_round()

    def _begin_round(self) -> None:
        """Start tuning again from the best settings, with each kind of move untried."""
        self.state: Trial | _Settled | None = None
        self._round = _Round(self.best, self.gain)

    def stop(self) -> None:
        """End any trial on the best settings, and start no more."""
        self._is_stopped = True
        if self.trial:
            self.state = None
            self._collector.switch(self.best)

    @property
    def wanted(self) -> Settings:
        return self._collector.settings

    @property
    def trial(self) -> Trial | None:
        return self.state if isinstance(self.state, Trial) else None

    @property
    def is_settled(self) -> bool:
        return isinstance(self.state, _Settled)

    def is_harmless(self, waiting: float) -> bool:
        """Whether a trial has shown that waiting this long for each batch costs nothing."""
        return waiting < _SLOWED * self._harmless_wait

    def see(self, settings: Settings | None, stats: IntervalStats) -> None:
        """Take in an interval that ran with `settings`, or with several if that is None."""
        self._lost += stats.lost
        if self.latest and (self.gain.value > 1 or settings != self.best):
            self.saved += stats.steps * self.latest.period * self.gain.value - stats.seconds
        if settings is None:
            self._collector.skip_queue()
        if settings != self.wanted:
            return
        rival = self.trial.theirs[-1] if self.trial and settings != self.best else None
        if not (window := self._collector.add(stats, rival, is_settled=self.is_settled)):
            return
        if self.trial:
            self._judge(self.trial, window)
        else:
            self._consider(window)

    def _judge(self, trial: Trial, window: Window) -> None:
        """Add a window to the trial, and let the other side have its turn or act on the verdict."""
        if window.settings == self.best:
            trial.theirs.append(window)
            if self._loader.permit(trial.move.settings, window) == trial.move.settings:
                self._collector.switch(trial.move.settings)
            else:
                self.state = None
            return
        trial.ours.append(window)
        verdict = trial.verdict()
        if verdict is None:
            self._loader.tell("compared")
            self._collector.switch(self.best)
        elif verdict is Verdict.DROPPED:
            self._drop(trial)
        else:
            self._keep(trial, verdict)

    def _is_first(self, trial: Trial) -> bool:
        return self._first is not None and trial.move.kind == self._first.kind

    def _drop(self, trial: Trial) -> None:
        """End a trial that has lost, and go back to the best settings."""
        if self._is_first(trial):  # the script's own settings have lost to a profile's, which shows that one's gain
            self._round.origin, self._round.has_shown_gain = trial.ours, True
        if trial.has_moved_the_wait and trial.ours[-1].evidence.workload.resources.ranks == 1:
            self._harmless_wait = trial.theirs[-1].waiting
        elif trial.gain.high > _LARGE_GAIN:
            self._reviews.doubts[trial.move.kind] += 1
        self.state = None
        self._loader.tell("dropped")
        self._collector.switch(self.best)

    def _keep(self, trial: Trial, verdict: Verdict) -> None:
        """End a trial that has won, make its settings the best, and look for the next move."""
        self.state, self.best, window = None, trial.move.settings, trial.ours[-1]
        if self._is_first(trial):
            self._first = None
            self._begin_round()
        elif verdict is Verdict.FASTER:
            self._round.has_shown_gain = True
            self._round.tried -= {WIDER, DEEPER}
        self._loader.tell("kept")
        # One round of the workers may show that they are faster, but not what is left to gain.
        if window.batches > 2 * self.best.num_workers:
            self._consider(window)
        else:
            self._update_gain(window)

    def _update_gain(self, window: Window) -> None:
        """Note a window of the best settings, and compare it with the round's start."""
        self.latest, this_round = window, self._round
        if not self.best.boosts:
            self.latest_plain = window
        settled = self.state.windows if isinstance(self.state, _Settled) else []
        if not this_round.origin:
            this_round.origin = [window]
        elif len(settled) < _SETTLING_WINDOWS and (this_round.has_shown_gain or self.best != this_round.began_with):
            gain = compare_windows([*settled, window], this_round.origin)
            is_of_ranks = window.evidence.workload.resources.ranks > 1 and gain.low > _LARGE_GAIN
            if gain.low > CLEAR_GAIN and (this_round.has_shown_gain or is_of_ranks):
                self.gain = this_round.known_gain.times(gain)
                self._loader.tell("gained")

    def _consider(self, window: Window) -> None:
        """Given a window of the best settings, start the trial of a move, or settle."""
        self._update_gain(window)
        if isinstance(self.state, _Settled) and not self._begins_another_round(self.state, window):
            return
        if self._is_stopped:
            self._settle(window)
        if self._is_stopped or self._loader.is_another_trying():
            return
        plan, now = MovePlan(window), self._loader.clock()
        moves = [] if self.is_harmless(window.waiting) else list(plan.moves(with_guesses=now > _GUESSES_AFTER))
        if self.best.num_workers > self._round.began_with.num_workers and (trimmed := plan.trimmed()):
            moves.append(trimmed)
        if moves and self._lost < max(_MIN_LOSS, _MIN_LOSS_SHARE * now) and not plan.is_full:
            return
        if moves and self._lost < _SPAWNS_IN_TRIAL * window.spawn:
            return
        for move in filter(None, [self._first, *moves]):
            if move.kind not in self._round.tried and (settings := self._loader.permit(move.settings, window)):
                self._try(Move(move.kind, settings), window)
                return
        self._settle(window)

    def _try(self, move: Move, window: Window) -> None:
        """Begin a trial of `move`. `window` is the latest measurement of the best settings."""
        if self._round.why and not self._round.has_tried:
            self._loader.tell("again", self._round.why)
        self._round.tried.add(move.kind)
        self._round.has_tried, self.state = True, Trial(move, [window])
        self._collector.switch(move.settings)
        self._loader.tell("trying")

    def _settle(self, window: Window) -> None:
        """End a round of trials, and set the time of the next. After a round that gained nothing, wait longer."""
        if self._round.has_tried and self.best == self._round.began_with:
            self._reviews.quiet *= 2
        elif self._round.has_tried:
            self._reviews.quiet = _QUIET
            self._loader.tell("settled")
        self.state, self._first = _Settled([window], self._loader.clock() + self._reviews.quiet), None

    def _begins_another_round(self, settled: _Settled, window: Window) -> bool:
        """Begin another round if the wait has grown or a review is due, and return whether it did."""
        normal, now, reviews = settled.windows[-1], self._loader.clock(), self._reviews
        before, after = normal.measurement.data_wait, window.measurement.data_wait
        is_loading = window.evidence.cores_full(window.measurement) or window.waiting > _SLOWED * normal.waiting
        is_slower = window.period > _SLOWED * normal.period and is_loading and after > _GROWN
        had_grown, settled.has_grown = settled.has_grown, after > before + _GROWN or is_slower
        if not settled.has_grown and len(settled.windows) < _SETTLING_WINDOWS:
            settled.windows.append(window)
        elif not settled.has_grown and after < before:  # only a shorter wait becomes the new normal
            settled.windows[-1] = window
        if now < settled.quiet_until:
            return False
        if had_grown and settled.has_grown:
            self._begin_round()
            times = (format_seconds(each.period) for each in (normal, window))
            self._round.why = "a batch now takes {1} instead of {0}".format(*times)
            if after > before + _GROWN:
                self._round.why = f"the wait for data has grown from {before:.0%} to {after:.0%} of the time"
        elif now > reviews.next_at and not settled.has_grown:
            # A review repeats only the moves whose gain the noise may have hidden, and each of those once.
            tried, reviews.next_at = self._round.tried, 2 * now
            again = {kind for kind in tried if reviews.doubts[kind] == 1}
            reviews.doubts.update(again)
            self._begin_round()
            self._round.tried = tried - again
        else:
            return False
        self._update_gain(window)
        return True
