"""Compare the rates of two settings, with a 95% interval. Every gain that autotune reports comes from `compare`."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from autotune.measure.evidence import Evidence
from autotune.measure.records import Measurement

# Both were set with `python -m benchmarks calibration`.
CLEAR_GAIN = 1.015  # a gain is confirmed once its interval lies above this
_PRIOR_PAIRS = 4  # the weight of the runs' own noise estimates, against the spread that the pairs show
CROWDED_OUT = 2.0  # about the most that a burst of other programs on all the cores slows a run by
AS_FAST = 0.97  # settings that are leaner may be this much slower


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A rate or a ratio of rates, with its 95% limits."""

    value: float
    low: float
    high: float

    @classmethod
    def around(cls, value: float, log_margin: float = 0.0) -> Estimate:
        """Make an estimate whose limits lie a factor of `exp(log_margin)` to each side."""
        return cls(value, value / math.exp(log_margin), value * math.exp(log_margin))

    def times(self, other: Estimate) -> Estimate:
        """Multiply by another gain that was measured independently."""
        margins = (math.log(each.high / each.value) for each in (self, other))
        return Estimate.around(self.value * other.value, math.hypot(*margins))


class NoisyRate(NamedTuple):
    """One run's samples/s, with the relative difference to be expected from a repeat."""

    rate: float
    noise: float


def noisy_rates(evidence: Evidence, runs: Iterable[Measurement]) -> list[NoisyRate]:
    return [NoisyRate(run.samples_per_sec, evidence.noise(run)) for run in runs]


def compare(ours: Sequence[NoisyRate], theirs: Sequence[NoisyRate], drift: float = 0.0) -> Estimate:
    """Estimate how many times as fast `ours` are as `theirs`.

    Runs at the same position are taken as a pair, so the machine's drift cancels if the two sides took turns. If they
    did not, `drift` is the relative difference that this may have caused. A few pairs show little of their spread, so
    that is pooled with the runs' own noise estimates.
    """
    pairs = list(zip(ours, theirs, strict=False))
    ratio = statistics.geometric_mean(run.rate for run in ours) / statistics.geometric_mean(run.rate for run in theirs)
    expected = statistics.fmean(a.noise**2 + b.noise**2 for a, b in pairs)
    observed = sum(math.log(a.rate / b.rate / ratio) ** 2 for a, b in pairs)
    freedom = _PRIOR_PAIRS + len(pairs) - 1
    error = math.sqrt((_PRIOR_PAIRS * expected + observed) / freedom / len(pairs))
    # Student's 97.5% quantile, from its expansion in 1/freedom. That is within 0.3% from four degrees of freedom on.
    quantile = 1.96 + 2.37 / freedom + 2.82 / freedom**2 + 2.56 / freedom**3
    return Estimate.around(ratio, math.hypot(quantile * error, 1.96 * drift))


def estimate_rate(runs: Sequence[NoisyRate]) -> Estimate:
    """Estimate the samples/s of one setting from its runs."""
    return compare(runs, [NoisyRate(1.0, 0.0) for _ in runs])
