"""Confirm a gain: run the best settings anew against a reference, in alternating pairs.

The best of many noisy trials looks better than it is, so only these runs are reported.
"""

import dataclasses
import functools
import math
import statistics

from autotune.config.knobs import THREAD_KNOBS
from autotune.config.settings import Settings
from autotune.measure.evidence import Evidence
from autotune.measure.records import Measurement, Request
from autotune.search.comparison import AS_FAST, CLEAR_GAIN, CROWDED_OUT, Estimate, NoisyRate, compare
from autotune.search.plan import trial_request
from autotune.search.ranking import Ranking

MIN_PAIRS = 2  # unless the gain is obvious
USUAL_PAIRS = 3
_BUSY_PAIRS = 4  # beside other programs, unless the gain is more than they could explain
_MAX_PAIRS = 6  # twice as many for a large gain
CONFIRM_SECONDS = 0.6  # the shortest window
_OBVIOUS_GAIN = 1.2  # one pair is enough if the interval lies above this. Set with `python -m benchmarks calibration`
# What is worth the user's while, as ratios of rates.
_LARGE_GAIN = 1.1
_SMALL_GAIN = 1.04
_AS_FAST_AS_A_CROWD = 0.95
_AT_WORST = 0.85
CROWD = 2  # workers for each core, above which full cores are oversubscribed
_UNSEEN_TRIAL_SECONDS = 2.0
_FULL_RUN = 1.5  # times a hopeless trial, which is abandoned early. Fitted to the benchmark's baselines


def is_obvious_gain(evidence: Evidence, ours: Settings | None, theirs: Settings | None) -> bool:
    """Whether the search's own trials already put `ours` far ahead."""
    found = [candidate for settings in (ours, theirs) if settings and (candidate := evidence.candidates.get(settings))]
    if len(found) < 2:
        return False
    return found[0].score > found[1].score * _OBVIOUS_GAIN * (1 + 2 * math.hypot(found[0].error, found[1].error))


@dataclasses.dataclass(frozen=True)
class Confirmation:
    """The runs of a `candidate` against a `reference`, and what they show. Without a reference, it is only measured."""

    ranking: Ranking
    candidate: Settings
    reference: Settings | None
    purpose: str  # of its trials
    is_final: bool = False  # there is no time for another run
    max_pairs: int = _MAX_PAIRS

    def runs(self, settings: Settings | None) -> list[Measurement]:
        """Return this confirmation's runs of one side: those since the search last tried other settings."""
        evidence = self.ranking.evidence
        since = evidence.records.index(evidence.search_records[-1]) if evidence.search_records else 0
        records = [record for record in evidence.records[since:] if record.request.purpose == self.purpose]
        return [record.measurement for record in records if record.measurement and record.settings == settings]

    def counted_runs(self, settings: Settings | None) -> list[Measurement]:
        """Return the `runs` that count. If the budget left a side none, the search's last trial stands in."""
        if self._matched_runs is not None:
            return self._matched_runs.get(settings, [])
        return self.runs(settings) or (self.ranking.evidence.runs(settings)[-1:] if self.is_final else [])

    @functools.cached_property
    def _matched_runs(self) -> dict[Settings | None, list[Measurement]] | None:
        """Where other programs come and go, each side's runs that have a partner which met a like load. Else None.

        Taking turns does not even that out, as a burst is about as long as a run.
        """
        evidence, sides = self.ranking.evidence, (self.candidate, self.reference)
        if not self.reference or self._switching_restarts_host(self.reference):
            return None
        runs = {side: sorted(self.runs(side), key=evidence.other_cores, reverse=True) for side in sides}
        lacked_cores = any(evidence.lacked_cores(run) for each in runs.values() for run in each)
        if not (lacked_cores and evidence.met_bursts([run for _, run in evidence.trials])):
            return None
        matched: dict[Settings | None, list[Measurement]] = {side: [] for side in sides}
        for state in (True, False):
            alike = {side: [run for run in runs[side] if evidence.is_undisturbed(run) == state] for side in sides}
            for side in sides:
                matched[side] += alike[side][: min(map(len, alike.values()))]
        return None if self.is_final and not matched[self.candidate] else matched

    @functools.cached_property
    def pairs(self) -> list[tuple[Measurement, Measurement]]:
        return list(zip(self.counted_runs(self.candidate), self.counted_runs(self.reference), strict=False))

    def _rates(self, settings: Settings) -> list[NoisyRate]:
        """Return one side's rates. A run that met no stall only looks precise, so the model may raise its noise."""
        evidence, model = self.ranking.evidence, self.ranking.model
        return [
            NoisyRate(run.samples_per_sec, max(evidence.noise(run), model.stall_noise(settings, run.seconds)))
            for run in self.counted_runs(settings)
        ]

    @functools.cached_property
    def gain(self) -> Estimate | None:
        """The candidate's rate over the reference's. None before the first pair."""
        if not (self.pairs and self.reference):
            return None
        return compare(self._rates(self.candidate), self._rates(self.reference))

    @property
    def is_faster(self) -> bool:
        """Whether the candidate's gain is confirmed. With few pairs of runs, only a large gain counts."""
        if not self.gain:
            return False
        low = self.gain.low / (1 + self._recording_share)
        if self._is_busy and len(self.pairs) < _BUSY_PAIRS:
            # Once the budget has ended, a gain also counts if the other programs' measured load cannot explain it.
            exceeds_their_load = not self._adds_workers and low > _OBVIOUS_GAIN * self._cpu_advantage
            return low > CROWDED_OUT or (self.is_final and exceeds_their_load)
        if len(self.pairs) >= MIN_PAIRS:
            return low > CLEAR_GAIN * self._cpu_advantage
        return (self.is_final or self._is_obvious) and low > _OBVIOUS_GAIN

    @property
    def _recording_share(self) -> float:
        """The share of the reference's time that went to recording the device's events.

        That can make a loop fall behind a device that it keeps up with in training, so a gain as small may not be real.
        """
        return statistics.fmean(run.event_seconds / self.ranking.evidence.period(run) for _, run in self.pairs)

    @property
    def _is_busy(self) -> bool:
        """Whether other programs took cores during these runs. They may have met one side more than the other."""
        return any(self.ranking.evidence.cores_taken(run) for pair in self.pairs for run in pair)

    @property
    def _min_pairs(self) -> int:
        return _BUSY_PAIRS if self._is_busy else MIN_PAIRS

    @property
    def _adds_workers(self) -> bool:
        return self.reference is not None and self.candidate.num_workers > self.reference.num_workers

    @property
    def _cpu_advantage(self) -> float:
        """The CPU that other programs left to the candidate, over what they left to the reference, and at least 1.

        A gain that small may be their doing. More workers take more CPU by themselves, so for those it is 1.
        """
        evidence = self.ranking.evidence
        if not self._is_busy or self._adds_workers:
            return 1.0
        ours, theirs = (
            sum(max(evidence.cores / CROWDED_OUT, evidence.cores - evidence.other_cores(run)) for run in side)
            for side in zip(*self.pairs, strict=True)
        )
        return max(1.0, ours / theirs)

    @property
    def _is_obvious(self) -> bool:
        return is_obvious_gain(self.ranking.evidence, self.candidate, self.reference)

    @property
    def _is_against_a_crowd(self) -> bool:
        """Whether the reference oversubscribes full cores. The noise that this adds must not be what keeps it."""
        evidence = self.ranking.evidence
        is_many = self.reference is not None and self.reference.num_workers > CROWD * evidence.cores
        return is_many and any(evidence.cores_full(run) for _, run in self.pairs)

    @property
    def _matches_the_crowd(self) -> bool:
        """Whether the candidate keeps the cores as busy as such a reference does, with the same work.

        It is then as fast. Unlike a rate, that evidence does not drift with the machine's speed.
        """
        if not (self.reference and self._is_against_a_crowd):
            return False
        same_work = self.candidate.batch_size == self.reference.batch_size and all(
            (getattr(self.candidate, knob) or math.inf) <= (getattr(self.reference, knob) or math.inf)
            for knob in THREAD_KNOBS  # more threads could be busy with spinning
        )
        return same_work and statistics.median(a.cpu_cores / b.cpu_cores for a, b in self.pairs) > AS_FAST

    @property
    def is_as_fast(self) -> bool:
        """Whether the two are equal within the noise, and the candidate is at worst a little slower."""
        if not (gain := self.gain) or len(self.pairs) < self._min_pairs:
            return False
        if self._is_against_a_crowd:
            return gain.high > 1 and gain.value > (_AT_WORST if self._matches_the_crowd else _AS_FAST_AS_A_CROWD)
        return gain.low > AS_FAST or (gain.low > _AT_WORST and gain.high > 1 and gain.value > AS_FAST)

    @property
    def is_leaner(self) -> bool:
        return self.reference is not None and self.ranking.is_leaner(self.candidate, self.reference)

    def _is_decided(self) -> bool:
        """Whether more pairs would not change the verdict."""
        gain, count = self.gain, len(self.pairs)
        if len(self.runs(self.candidate)) >= 2 * max(self.max_pairs, _BUSY_PAIRS):  # however few have a partner
            return True
        if not gain or count < self._min_pairs:
            return self.is_faster
        if self.is_faster or count >= self.max_pairs * (2 if gain.value > _LARGE_GAIN else 1):
            return True
        if self.is_leaner:
            is_sure = gain.high < _SMALL_GAIN or count >= USUAL_PAIRS or self._matches_the_crowd
            return (self.is_as_fast and is_sure) or gain.high < 1 / CLEAR_GAIN
        return gain.high < _SMALL_GAIN or (count >= USUAL_PAIRS and gain.value < CLEAR_GAIN)

    def _switching_restarts_host(self, reference: Settings) -> bool:
        evidence, candidate = self.ranking.evidence, self.candidate
        if evidence.script and candidate.batch_size != reference.batch_size:
            return True
        return evidence.has_loading_state and bool(candidate.num_workers) != bool(reference.num_workers)

    def _next_side(self) -> Settings | None:
        """Return the settings to run next, the candidate or the reference, or None once no run is needed."""
        ours, theirs = len(self.runs(self.candidate)), len(self.runs(self.reference))
        if self.reference and self._switching_restarts_host(self.reference):
            if min(ours, theirs) >= MIN_PAIRS and self.is_faster and self._is_obvious:
                return None  # drift cannot explain it, so the last block is not worth another start
            # Blocks of two, four and two runs need one restart, and steady drift still cancels.
            outer, inner = sorted((self.candidate, self.reference), key=lambda settings: settings.num_workers > 0)
            return dict(enumerate([outer, outer, inner, inner, inner, inner, outer, outer])).get(ours + theirs)
        if self.reference is None or (theirs == 1 and self._is_decided()):
            return self.candidate if ours < MIN_PAIRS else None  # for the rate that is reported
        if ours == theirs and self._is_decided():
            return None
        return self.candidate if ours < theirs or (ours == theirs and ours % 2 == 0) else self.reference

    def next(self) -> Request | None:
        """Return the next run, or None once the confirmation is over."""
        if (settings := self._next_side()) is None:
            return None
        request = trial_request(self.ranking, settings, self.purpose, CONFIRM_SECONDS)
        # These runs give the reported figures, so only a far slower one is cut short, and never for its start.
        return dataclasses.replace(request, best_rate=request.best_rate / 4, give_up_after=None)


def trial_seconds(evidence: Evidence, settings: Settings | None = None) -> float:
    """Estimate how long a trial of `settings` will take. Settings that have not run take as long as the usual trial."""
    timed = [record for record in evidence.of_kind("trial") if record.measurement]
    same = [record.seconds for record in timed if record.settings == settings]
    return statistics.median(same or [record.seconds for record in timed] or [_UNSEEN_TRIAL_SECONDS])


def confirmation_seconds(evidence: Evidence, finalist: Settings | None) -> float:
    """Estimate the time that must be kept back to check `finalist`, and to confirm it against the baseline."""
    ours, theirs = trial_seconds(evidence, finalist), trial_seconds(evidence, evidence.baseline)
    check = ours  # at the most
    if is_obvious_gain(evidence, finalist, evidence.baseline):
        return check  # the search's own trials can stand in for the pair
    first_baseline_run = 0.0 if evidence.baseline in evidence.candidates else theirs
    return first_baseline_run + check + MIN_PAIRS * (ours + _FULL_RUN * theirs)
