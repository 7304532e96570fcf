"""The best of many noisy trials is too good. Measure it anew against a rival, in alternating pairs."""

import dataclasses
import functools
import math
import statistics

from autotune.records import Measurement, Request
from autotune.search.plan import trial_request
from autotune.search.ranking import Ranking
from autotune.settings import Settings

_FEWEST_PAIRS = 2
_USUAL_PAIRS = 3
_MOST_PAIRS = 6  # twice as many for a large gain
_SECONDS = 0.6
# These three were set with `python -m benchmarks calibration`.
_CLEAR_GAIN = 1.015  # the interval must lie above this
_PLAIN_GAIN = 1.2  # or above this, if the budget left fewer pairs than the fewest
_PRIOR_PAIRS = 4  # the weight of the runs' own noise figures, against the spread of the pairs
# What is worth the user's while, as ratios of rates.
_LARGE_GAIN = 1.1
_SMALL_GAIN = 1.04
_AS_FAST = 0.97
_AS_FAST_AS_A_CROWD = 0.95
_AT_WORST = 0.85


@dataclasses.dataclass(frozen=True)
class Duel:
    """Without a rival, the challenger is only measured. If `is_final`, there is no time for another run."""

    ranking: Ranking
    challenger: Settings
    rival: Settings | None
    purpose: str
    is_final: bool = False

    def runs(self, settings: Settings | None) -> list[Measurement]:
        """This duel's own runs: those since the search last ran a trial."""
        evidence = self.ranking.evidence
        since = evidence.records.index(evidence.search_records[-1]) if evidence.search_records else 0
        records = [r for r in evidence.records[since:] if r.request.purpose == self.purpose]
        return [record.measurement for record in records if record.measurement and record.settings == settings]

    @functools.cached_property
    def pairs(self) -> list[tuple[Measurement, Measurement]]:
        pairs = list(zip(self.runs(self.challenger), self.runs(self.rival), strict=False))
        if len(pairs) >= _FEWEST_PAIRS or not self.is_final:
            return pairs
        last = dict(self.ranking.evidence.trials)
        return [(last[self.challenger], last[self.rival])] if self.rival in last and self.challenger in last else []

    def _logs(self) -> list[float]:
        return [math.log(ours.samples_per_sec / theirs.samples_per_sec) for ours, theirs in self.pairs]

    @property
    def ratio(self) -> float | None:
        return math.exp(statistics.fmean(self._logs())) if self.pairs else None

    def _noise(self, settings: Settings | None, run: Measurement) -> float:
        assert settings
        # A run that met no stall looks precise, and is not.
        return max(self.ranking.evidence.noise(run), self.ranking.model.stall_noise(settings, run.seconds))

    @functools.cached_property
    def interval(self) -> tuple[float, float] | None:
        """95% limits of challenger over rival."""
        from scipy.special import stdtrit  # not at the top, where it would delay the host's start

        logs, noise = self._logs(), self._noise
        if len(logs) < (1 if self.is_final else _FEWEST_PAIRS):
            return None
        expected = statistics.fmean(noise(self.challenger, a) ** 2 + noise(self.rival, b) ** 2 for a, b in self.pairs)
        middle, freedom = statistics.fmean(logs), _PRIOR_PAIRS + len(logs) - 1
        variance = (_PRIOR_PAIRS * expected + sum((each - middle) ** 2 for each in logs)) / freedom
        half = float(stdtrit(freedom, 0.975)) * math.sqrt(variance / len(logs))
        return math.exp(middle - half), math.exp(middle + half)

    @property
    def faster(self) -> bool:
        needed = _CLEAR_GAIN if len(self.pairs) >= _FEWEST_PAIRS else _PLAIN_GAIN
        return self.interval is not None and self.interval[0] > needed

    @property
    def as_fast(self) -> bool:
        """Equal within the noise, and at worst a little slower."""
        if not self.interval or not self.ratio or not self.rival or len(self.pairs) < _FEWEST_PAIRS:
            return False
        low, high = self.interval
        evidence = self.ranking.evidence
        # More workers than full cores only add noise, which must not be what keeps them.
        if self.rival.num_workers > 2 * evidence.cores and any(evidence.cores_full(run) for _, run in self.pairs):
            return high > 1 and self.ratio > _AS_FAST_AS_A_CROWD
        return low > _AS_FAST or (low > _AT_WORST and high > 1 and self.ratio > _AS_FAST)

    @property
    def leaner(self) -> bool:
        return self.rival is not None and self.ranking.leaner(self.challenger, self.rival)

    def _decided(self) -> bool:
        if not self.interval or not self.ratio:
            return False
        count, high = len(self.pairs), self.interval[1]
        if self.faster or count >= _MOST_PAIRS * (2 if self.ratio > _LARGE_GAIN else 1):
            return True
        if self.leaner:
            return (self.as_fast and (high < _SMALL_GAIN or count >= _USUAL_PAIRS)) or high < 1 / _CLEAR_GAIN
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
            turn = self.challenger if ours < _FEWEST_PAIRS else None
        elif self._switching_restarts(self.rival):
            # One side in the middle and the other around it: steady drift still cancels.
            outer, inner = sorted((self.challenger, self.rival), key=lambda settings: settings.num_workers > 0)
            turn = [*[outer] * 2, *[inner] * 4, *[outer] * 2, None][min(8, ours + theirs)]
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
