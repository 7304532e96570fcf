"""Judge new settings against those before them, from windows of real training that take turns."""

import dataclasses
import math
import statistics

from autotune.config.settings import Settings
from autotune.live_run.moves import DEEPER, LEANER, WIDER, Move
from autotune.measure.batch_timer import IntervalStats

FASTER, KEPT, DROPPED = "faster", "kept", "dropped"
_OUTLIER = 3  # times the usual step: a checkpoint, or a rank that waits for another's check
_TIMER_NOISE, _CPU_DRIFT = 0.005, 0.035  # as in a search
_CLEAR_GAIN, _AS_FAST = 1.02, 0.97
_MOST_PAIRS = 3
_SPARE = 0.8  # of the cores


@dataclasses.dataclass(frozen=True)
class Window:
    seen: IntervalStats
    restart: float  # seconds for each pass
    period: float  # seconds for each batch, with its share of that
    error: float  # relative
    use: float  # the share of this rank's cores that were busy

    @classmethod
    def of(cls, stretches: list[IntervalStats], restart: float, length: int | None, cores: float) -> "Window":
        usual = statistics.median_low(each.step_each for each in stretches if each.steps)
        kept = [each for each in stretches if each.step_each <= _OUTLIER * usual + each.wait_each]
        seen = sum(kept, IntervalStats())
        # Weighted by their batches, as the stretch at a pass's end may have very few.
        spread = sum((each.batches * (each.period - seen.period)) ** 2 for each in kept)
        error = math.sqrt(spread * len(kept) / max(1, len(kept) - 1)) / max(1, seen.batches) / seen.period
        use, period = min(1.0, seen.cores_used / cores), seen.period + restart / (length or math.inf)
        return cls(seen, restart, period, math.hypot(error, _TIMER_NOISE, _CPU_DRIFT * use**2), use)

    @property
    def waiting(self) -> float:
        """Seconds for each batch."""
        return self.period - self.seen.step_each


def gain(ours: list[Window], theirs: list[Window]) -> tuple[float, float]:
    """How many times as fast, and the factor by which that may be off."""
    ratio = statistics.geometric_mean(w.period for w in theirs) / statistics.geometric_mean(w.period for w in ours)
    return ratio, 1 + 2 * math.hypot(_error(ours), _error(theirs))


def _error(windows: list[Window]) -> float:
    """Windows of the same settings may differ by more than each one's own spread, as when the loop itself changes."""
    between = statistics.stdev(math.log(each.period) for each in windows) if len(windows) > 1 else 0.0
    return max(math.hypot(*(each.error for each in windows)) / len(windows), between / math.sqrt(len(windows)))


@dataclasses.dataclass
class Trial:
    move: Move
    rival: Settings
    theirs: list[Window]
    ours: list[Window] = dataclasses.field(default_factory=list)

    @property
    def has_moved_the_wait(self) -> bool:
        """The wait is now part of the step. A device had been working during it, so it was no loss."""
        new, old = self.ours[-1], self.theirs[-1]
        spared = old.waiting - new.waiting
        return spared > old.waiting / 2 and old.period - new.period < spared / 3 and new.use < _SPARE

    def verdict(self, has_ranks: bool) -> str | None:
        """None while another pair of windows is needed."""
        (ratio, margin), pairs = gain(self.ours, self.theirs), len(self.ours)
        new, old = self.ours[-1], self.theirs[-1]
        # A step that has warmed up meanwhile is no gain of ours.
        is_explained = old.waiting - new.waiting > (old.period - new.period) / 2
        if ratio / margin > _CLEAR_GAIN and (is_explained or pairs > 1):
            return FASTER
        # A rank that no longer waits for its own batches waits for the others, until they too have more workers.
        is_relieved = has_ranks and self.move.kind in (WIDER, DEEPER) and new.waiting < old.waiting / 2
        # With cores to spare, a step that has slowed was held up by another rank, such as by its check.
        if is_relieved and (ratio * margin > 1 or new.use < _SPARE):
            return KEPT
        if self.has_moved_the_wait and not has_ranks and self.move.kind != LEANER:
            return DROPPED
        least = _AS_FAST if self.move.kind == LEANER else _CLEAR_GAIN
        if self.move.kind == LEANER and _AS_FAST < ratio < _CLEAR_GAIN * margin:
            return KEPT
        if pairs >= _MOST_PAIRS or ratio * math.sqrt(margin) < least:
            return KEPT if ratio > least * math.sqrt(margin) ** (self.move.kind != LEANER) else DROPPED
        return None
