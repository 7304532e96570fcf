"""The best of many noisy trials is too good. Measure it anew against a rival, in alternating pairs."""

import dataclasses
import functools
import math
import statistics

from autotune.config.knobs import THREAD_KNOBS
from autotune.config.settings import Settings
from autotune.measure.evidence import Evidence
from autotune.measure.records import Measurement, Request
from autotune.search.plan import trial_request
from autotune.search.ranking import Ranking

FEWEST_PAIRS = 2  # unless the gain is plain
_USUAL_PAIRS = 3
_MOST_PAIRS = 6  # twice as many for a large gain
_SECONDS = 0.6
# These three were set with `python -m benchmarks calibration`.
_CLEAR_GAIN = 1.015  # the interval must lie above this
_PLAIN_GAIN = 1.2  # or above this, if it rests on one pair
_PRIOR_PAIRS = 4  # the weight of the runs' own noise figures, against the spread of the pairs
# What is worth the user's while, as ratios of rates.
_LARGE_GAIN = 1.1
_SMALL_GAIN = 1.04
_AS_FAST = 0.97
_AS_FAST_AS_A_CROWD = 0.95
_AT_WORST = 0.85
_CROWD = 2  # workers for each core


def is_obvious_gain(evidence: Evidence, ours: Settings | None, theirs: Settings | None) -> bool:
    """Whether the search's own trials already put `ours` far ahead."""
    found = [candidate for settings in (ours, theirs) if settings and (candidate := evidence.candidates.get(settings))]
    if len(found) < 2:
        return False
    return found[0].score > found[1].score * _PLAIN_GAIN * (1 + 2 * math.hypot(found[0].error, found[1].error))


@dataclasses.dataclass(frozen=True)
class Confirmation:
    """Without a rival, the challenger is only measured. If `is_final`, there is no time for another run."""

    ranking: Ranking
    challenger: Settings
    rival: Settings | None
    purpose: str
    is_final: bool = False
    most_pairs: int = _MOST_PAIRS

    def runs(self, settings: Settings | None) -> list[Measurement]:
        """This duel's own runs: those since the search last ran a trial."""
        evidence = self.ranking.evidence
        since = evidence.records.index(evidence.search_records[-1]) if evidence.search_records else 0
        records = [r for r in evidence.records[since:] if r.request.purpose == self.purpose]
        return [record.measurement for record in records if record.measurement and record.settings == settings]

    @functools.cached_property
    def _sides(self) -> tuple[list[Measurement], list[Measurement]]:
        """The runs that count. Where the budget left a side none, the search's last trial stands in."""
        trials = self.ranking.evidence.trials if self.is_final else []
        ours, theirs = (
            self.runs(side) or [found for each, found in trials if each == side][-1:]
            for side in (self.challenger, self.rival)
        )
        return ours, theirs

    @property
    def pairs(self) -> list[tuple[Measurement, Measurement]]:
        return list(zip(*self._sides, strict=False))

    @property
    def ratio(self) -> float | None:
        if not self.pairs:
            return None
        ours, theirs = (statistics.geometric_mean([run.samples_per_sec for run in side]) for side in self._sides)
        return ours / theirs

    def _noise(self, settings: Settings | None, run: Measurement) -> float:
        assert settings
        # A run that met no stall looks precise, and is not.
        return max(self.ranking.evidence.noise(run), self.ranking.model.stall_noise(settings, run.seconds))

    @functools.cached_property
    def interval(self) -> tuple[float, float] | None:
        """95% limits of challenger over rival."""
        from scipy.special import stdtrit  # not at the top, where it would delay the host's start

        if not self.ratio:
            return None
        logs, noise = [math.log(a.samples_per_sec / b.samples_per_sec) for a, b in self.pairs], self._noise
        expected = statistics.fmean(noise(self.challenger, a) ** 2 + noise(self.rival, b) ** 2 for a, b in self.pairs)
        middle, freedom = math.log(self.ratio), _PRIOR_PAIRS + len(logs) - 1
        variance = (_PRIOR_PAIRS * expected + sum((each - middle) ** 2 for each in logs)) / freedom
        half = float(stdtrit(freedom, 0.975)) * math.sqrt(variance / len(logs))
        return math.exp(middle - half), math.exp(middle + half)

    @property
    def faster(self) -> bool:
        if not self.interval:
            return False
        if len(self.pairs) >= FEWEST_PAIRS:
            return self.interval[0] > _CLEAR_GAIN
        return (self.is_final or self._is_plain) and self.interval[0] > _PLAIN_GAIN

    @property
    def _is_plain(self) -> bool:
        return is_obvious_gain(self.ranking.evidence, self.challenger, self.rival)

    @property
    def _is_against_a_crowd(self) -> bool:
        """More workers than full cores only add noise, which must not be what keeps them."""
        evidence = self.ranking.evidence
        is_many = self.rival is not None and self.rival.num_workers > _CROWD * evidence.cores
        return is_many and any(evidence.cores_full(run) for _, run in self.pairs)

    @property
    def _matches_the_crowd(self) -> bool:
        """The same work on cores that are as busy is as fast. Unlike a rate, that does not drift with the machine."""
        if not (self.rival and self._is_against_a_crowd):
            return False
        same_work = self.challenger.batch_size == self.rival.batch_size and all(
            (getattr(self.challenger, knob) or math.inf) <= (getattr(self.rival, knob) or math.inf)
            for knob in THREAD_KNOBS  # more threads could be busy with spinning
        )
        return same_work and statistics.median(a.cpu_cores / b.cpu_cores for a, b in self.pairs) > _AS_FAST

    @property
    def as_fast(self) -> bool:
        """Equal within the noise, and at worst a little slower."""
        if not self.interval or not self.ratio or len(self.pairs) < FEWEST_PAIRS:
            return False
        low, high = self.interval
        if self._is_against_a_crowd:
            return high > 1 and self.ratio > (_AT_WORST if self._matches_the_crowd else _AS_FAST_AS_A_CROWD)
        return low > _AS_FAST or (low > _AT_WORST and high > 1 and self.ratio > _AS_FAST)

    @property
    def leaner(self) -> bool:
        return self.rival is not None and self.ranking.leaner(self.challenger, self.rival)

    def _decided(self) -> bool:
        if not self.interval or not self.ratio or len(self.pairs) < FEWEST_PAIRS:
            return self.faster
        count, high = len(self.pairs), self.interval[1]
        if self.faster or count >= self.most_pairs * (2 if self.ratio > _LARGE_GAIN else 1):
            return True
        if self.leaner:
            is_sure = high < _SMALL_GAIN or count >= _USUAL_PAIRS or self._matches_the_crowd
            return (self.as_fast and is_sure) or high < 1 / _CLEAR_GAIN
        return high < _SMALL_GAIN or (count >= _USUAL_PAIRS and self.ratio < _CLEAR_GAIN)

    def _switching_restarts(self, rival: Settings) -> bool:
        evidence, ours = self.ranking.evidence, self.challenger
        traced = any(record.traced for record in evidence.records)
        return (traced and bool(ours.num_workers) != bool(rival.num_workers)) or (
            evidence.script and ours.batch_size != rival.batch_size
        )

    def next(self) -> Request | None:
        ours, theirs = len(self.runs(self.challenger)), len(self.runs(self.rival))
        if self.rival is None:
            turn = self.challenger if ours < FEWEST_PAIRS else None
        elif self._switching_restarts(self.rival):
            if min(ours, theirs) >= FEWEST_PAIRS and self.faster and self._is_plain:
                return None  # drift cannot explain it, so the last block is not worth another start
            # One side in the middle and the other around it: steady drift still cancels.
            outer, inner = sorted((self.challenger, self.rival), key=lambda settings: settings.num_workers > 0)
            turn = [*[outer] * 2, *[inner] * 4, *[outer] * 2, None][min(8, ours + theirs)]
        elif theirs == 1 and self._decided():
            turn = self.challenger if ours < FEWEST_PAIRS else None  # once more, for the rate that is reported
        elif ours == theirs and self._decided():
            turn = None
        else:
            leads = ours < theirs or (ours == theirs and ours % 2 == 0)
            turn = self.challenger if leads else self.rival
        if turn is None:
            return None
        request = trial_request(self.ranking, turn, self.purpose, _SECONDS)
        # These runs give the reported figures, so only a far slower one is cut short, and never for its start.
        return dataclasses.replace(request, rival=request.rival / 4, give_up_after=None)


_UNSEEN_TRIAL = 2.0  # seconds
# A confirming run is not abandoned as a hopeless trial is. Fitted to the benchmark's baselines.
_FULL_RUN = 1.5


def trial_seconds(evidence: Evidence, settings: Settings | None = None) -> float:
    """What a trial of `settings` will take. For ones that have not run, what the usual trial took."""
    timed = [record for record in evidence.records if record.request.kind == "trial" and record.measurement]
    same = [record.seconds for record in timed if record.settings == settings]
    return statistics.median(same or [record.seconds for record in timed] or [_UNSEEN_TRIAL])


def confirmation_seconds(evidence: Evidence, finalist: Settings | None) -> float:
    """What must be kept back to check `finalist` and the baseline, and to confirm one against the other."""
    ours, theirs = trial_seconds(evidence, finalist), trial_seconds(evidence, evidence.baseline)
    if is_obvious_gain(evidence, finalist, evidence.baseline):
        return ours  # for the check. The search's own trials can stand in for the pair
    unmeasured = theirs * (evidence.baseline not in evidence.candidates)
    return unmeasured + ours + FEWEST_PAIRS * (ours + _FULL_RUN * theirs)  # a check takes at most as long as a trial
