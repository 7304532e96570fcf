"""The best of many noisy trials is too good. Measure it anew against a rival, in alternating pairs."""

import dataclasses
import math
import statistics

from autotune.search.choice import Judge
from autotune.search.plan import trial_request
from autotune.settings import Settings
from autotune.trial.messages import Measurement, Request

MOST_PAIRS = 6
_CLEAR_GAIN = 1.015  # the interval must lie above this
_PRIOR_PAIRS = 4  # the weight of the runs' own noise figures, against the spread of the pairs


@dataclasses.dataclass(frozen=True)
class Duel:
    """Without a rival, the challenger is only measured."""

    judge: Judge
    challenger: Settings
    rival: Settings | None
    purpose: str

    def runs(self, settings: Settings | None) -> list[Measurement]:
        """This duel's own runs: those since the search last ran a trial."""
        evidence = self.judge.evidence
        since = evidence.records.index(evidence.search_records[-1]) if evidence.search_records else 0
        records = [r for r in evidence.records[since:] if r.request.purpose == self.purpose]
        return [record.measurement for record in records if record.measurement and record.settings == settings]

    @property
    def pairs(self) -> list[tuple[Measurement, Measurement]]:
        return list(zip(self.runs(self.challenger), self.runs(self.rival), strict=False))

    def _logs(self) -> list[float]:
        return [math.log(ours.samples_per_sec / theirs.samples_per_sec) for ours, theirs in self.pairs]

    @property
    def ratio(self) -> float | None:
        return math.exp(statistics.fmean(self._logs())) if self.pairs else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """95% limits of challenger over rival."""
        from scipy.special import stdtrit  # not at the top, where it would delay the host's start

        logs, noise = self._logs(), self.judge.evidence.noise
        if len(logs) < 2:
            return None
        expected = statistics.fmean(noise(ours) ** 2 + noise(theirs) ** 2 for ours, theirs in self.pairs)
        freedom = _PRIOR_PAIRS + len(logs) - 1
        variance = (_PRIOR_PAIRS * expected + (len(logs) - 1) * statistics.variance(logs)) / freedom
        half, middle = (
            float(stdtrit(freedom, 0.975)) * math.sqrt(variance / len(logs)),
            statistics.fmean(logs),
        )
        return math.exp(middle - half), math.exp(middle + half)

    @property
    def faster(self) -> bool:
        return self.interval is not None and self.interval[0] > _CLEAR_GAIN

    @property
    def as_fast(self) -> bool:
        """Equal within the noise, and at worst a little slower."""
        if not self.interval or not self.ratio:
            return False
        return (self.interval[0] > 0.85 and self.interval[1] > 1 and self.ratio > 0.97) or self.interval[0] > 0.98

    @property
    def leaner(self) -> bool:
        return self.rival is not None and self.judge.leaner(self.challenger, self.rival)

    def _decided(self) -> bool:
        if not self.interval:
            return False
        count, high, ratio = len(self.pairs), self.interval[1], self.ratio or 0
        if self.faster or count >= MOST_PAIRS * (2 if ratio > 1.1 else 1):  # a large gain is worth more pairs
            return True
        if self.leaner:
            return (self.as_fast and (high < 1.05 or count >= 3)) or high < 0.985
        return high < 1.04 or (count >= 3 and ratio < 1.02)

    def _switching_restarts(self, rival: Settings) -> bool:
        evidence, ours = self.judge.evidence, self.challenger
        traced = any(record.traced for record in evidence.records)
        return (traced and bool(ours.num_workers) != bool(rival.num_workers)) or (
            evidence.script and ours.batch_size != rival.batch_size
        )

    def next(self) -> Request | None:
        ours, theirs = len(self.runs(self.challenger)), len(self.runs(self.rival))
        if self.rival is None:
            turn = self.challenger if ours < 2 else None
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
        request = trial_request(self.judge, turn, self.purpose, seconds=0.6)
        # These runs give the reported figures, so only a far slower one is cut short, and never for its start.
        return dataclasses.replace(request, rival=request.rival / 4, give_up_after=None)
