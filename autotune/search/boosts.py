"""The phase after the knobs: try boosts on the best plain settings, and keep them only for a confirmed gain."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from autotune.config.knobs import BOOSTS, CACHE_FILES, FIRST_EPOCH_COST, WORKER_BOOSTS
from autotune.config.settings import Settings, cache_scope, with_knobs
from autotune.measure.evidence import BOOST_CONFIRM, BOOSTED, Candidate, Evidence
from autotune.measure.records import Measurement, Record, Request, at_rate, mean_rate
from autotune.search.confirmation import USUAL_PAIRS, Confirmation
from autotune.search.cost_model import EQUAL, WAITING_SHARE, BatchCosts
from autotune.search.decision import Decision, Recommendation
from autotune.search.plan import MORE_WORKERS_FACTOR, trial_request, with_more_workers
from autotune.search.ranking import WORTHWHILE, Ranking

# Set with the benchmark's workloads.
_MIN_LOSS = 0.08  # of the time: what the loop must lose to loading, and what boosts must be able to save
_MOSTLY_WAITING = 0.8  # of a load, from which fetch threads are tried
_MAX_THREADS = 64
_MANY_WORKERS = 4  # for each core. Beyond that, fetch threads would spare much memory
_MAX_BOOST_TRIALS = 4  # so that boosts add at most half to a search's time
_MAX_CACHE_TRIALS = 3  # on top of those
_WORTH_ITS_MEMORY = 1.05  # what the cache must gain over the other boosts
_STILL_FED = 0.92  # of the best plain settings' rate, which settings with the cache must reach in the first epoch
_LAG = 3  # standard errors by which a much leaner trial may be slower, and still go to confirmation


@dataclasses.dataclass(frozen=True)
class BoostSearch:
    """The search for boosts, as a pure function of its `records` and of the finished search over the `knobs`."""

    knobs: Decision
    allowed: Mapping[str, tuple[Any, ...] | None]  # the boosts that the config allows, with any values that it lists
    records: tuple[Record, ...] = ()
    is_cut_short: bool = False

    @functools.cached_property
    def evidence(self) -> Evidence:
        """The records of both phases."""
        return dataclasses.replace(self.knobs.evidence, records=(*self.knobs.evidence.records, *self.records))

    @functools.cached_property
    def _ranking(self) -> Ranking:
        return Ranking(self.evidence)

    @property
    def _plain(self) -> Settings:
        return self.knobs.recommendation.settings

    @functools.cached_property
    def _plain_run(self) -> Measurement:
        """The median run of the best plain settings."""
        runs = sorted(self.knobs.recommendation.runs, key=lambda run: run.samples_per_sec)
        return runs[len(runs) // 2]

    @property
    def _costs(self) -> BatchCosts:
        """The costs without boosts."""
        return self.knobs.ranking.model.costs(self._plain.batch_size)

    @functools.cached_property
    def faults(self) -> dict[Settings, str]:
        """The boosted settings that failed or changed the batches, with the reason."""
        faults = {}
        for record in self.records:
            reason = record.failure.message if record.failure else record.check and record.check.problem
            if reason and record.settings.boosts:
                faults[record.settings] = reason
        return faults

    @functools.cached_property
    def _leader(self) -> Candidate | None:
        """The best boosted settings that may still win."""
        boosted = (each for each in self._ranking.eligible if each.settings.boosts and each.settings not in self.faults)
        return max(
            boosted,
            key=lambda each: each.score / (_WORTH_ITS_MEMORY if cache_scope(each.settings) else 1),
            default=None,
        )

    def next(self) -> Request | None:
        """Return the next request: a trial, then the leader's checks, then its confirmation. None at the end."""
        if self.knobs.is_final or not self.evidence.sample_costs:
            return None
        if all(each.request.purpose == BOOSTED for each in self.records) and (request := self._next_to_try()):
            return request
        if not (confirmation := self.confirmation):
            return None
        unasked = (each for each in _checks(confirmation.candidate) if not self.evidence.times_asked(each))
        return next(unasked, None) or confirmation.next()

    def _next_to_try(self) -> Request | None:
        """Return the next first trial: of the other boosts, and then of the cache, once its costs are known."""
        for settings in itertools.islice(self._allowed_among(self._settings_to_try()), _MAX_BOOST_TRIALS):
            if not self.evidence.times_asked(request := trial_request(self.knobs.ranking, settings, BOOSTED)):
                return request
        is_memoized = self.evidence.keeps_memo(self._plain)
        if not self._usable({"cache": True}) or is_memoized or not self._is_below_ceiling(self._plain_run):
            return None
        if not self.evidence.times_asked(request := Request("cache", self._plain, BOOSTED)):
            return request
        for settings in itertools.islice(self._allowed_among(self._settings_with_cache()), _MAX_CACHE_TRIALS):
            if not self.evidence.times_asked(request := trial_request(self.knobs.ranking, settings, BOOSTED)):
                return request
        return None

    def _allowed_among(self, offered: Iterator[Settings]) -> Iterator[Settings]:
        return (settings for settings in offered if settings.boosts and self._ranking.policy.allows(settings))

    def _settings_with_cache(self) -> Iterator[Settings]:
        """Yield the best settings so far with the cache, and then those that suit later epochs better."""
        scopes = [CACHE_FILES, *(self.allowed["cache"] or ())]
        known = [costs for scope, costs in self.evidence.cache_costs.items() if scope in scopes]
        best = max(known, key=lambda costs: costs.saved_share, default=None)
        if not best or not best.is_worth_a_trial:
            return
        start = self._trimmed(self._plain) if self._plain.num_workers else self._plain
        first = with_knobs(start, **self._usable(WORKER_BOOSTS), cache=best.scope)
        yield first
        if not (tried := self.evidence.candidates.get(first)) or not self._is_below_ceiling(tried.last):
            return
        ranking, options = self.ranking_for(first), self.evidence.space.options
        counts = {first.intra_op_threads, *(each.intra_op_threads for each, _ in self.evidence.probes)}
        starts = [
            with_knobs(first, num_workers=max(1, first.num_workers), intra_op_threads=count, persistent_workers=is_kept)
            for count in filter(counts.__contains__, options["intra_op_threads"])
            for is_kept in options["persistent_workers"]
        ]
        starts = [with_knobs(each, **self._usable(WORKER_BOOSTS)) for each in starts]
        predicted = filter(None, (ranking.prediction(each, self._feeds_first_epoch) for each in starts))
        for settings in sorted(predicted, key=ranking.model.predict, reverse=True):
            if ranking.model.predict(settings) > (1 + WORTHWHILE) * ranking.model.predict(first):
                yield settings

    def _first_epoch_share(self, settings: Settings) -> float:
        """Predict the rate of these workers and threads without the cache, over that of the best plain settings."""
        model = self.knobs.ranking.model
        return model.predict(dataclasses.replace(settings, boosts=())) / model.predict(self._plain)

    def _feeds_first_epoch(self, settings: Settings) -> bool:
        return self._ranking.policy.allows(settings) and self._first_epoch_share(settings) > _STILL_FED

    def first_epoch_rate(self, best: Recommendation) -> float | None:
        """Project the samples/s of the first epoch, if the rates of `best` are those of later ones."""
        if not (scope := cache_scope(best.settings)):
            return next((run.first_epoch_per_sec for run in best.runs), None)
        assert best.plain_rate
        costs, uncached = self.evidence.cache_costs[scope], self.evidence.runs(with_knobs(best.settings, cache=None))
        rate = mean_rate(uncached) if uncached else best.plain_rate * min(1.0, self._first_epoch_share(best.settings))
        return min(mean_rate(best.runs), rate / (1 + min(FIRST_EPOCH_COST, costs.storing / costs.plain)))

    def _is_below_ceiling(self, measurement: Measurement) -> bool:
        probe = self.evidence.probe(self._plain.batch_size)
        return probe is not None and measurement.samples_per_sec < (1 - _MIN_LOSS) * probe.samples_per_sec

    def _is_starved(self, measurement: Measurement) -> bool:
        return self._is_below_ceiling(measurement) and self.evidence.starved_share(measurement) > WAITING_SHARE

    @property
    def _could_save_enough(self) -> bool:
        """Whether CPU time is much of what the loop loses. Boosts do nothing for storage or for a slow start."""
        evidence, costs, measurement = self.evidence, self._costs, self._plain_run
        side_by_side = min(self._plain.num_workers, evidence.cores if evidence.cores_full(measurement) else math.inf)
        saved = costs.worker_cpu / max(1, side_by_side) + (0.0 if self._is_starved(measurement) else costs.handover)
        return self._is_below_ceiling(measurement) and saved > _MIN_LOSS * evidence.period(measurement)

    @property
    def threads_would_pay(self) -> bool:
        """Whether loading mostly waits, and that takes very many workers, or more than are allowed."""
        workers, costs = self._plain.num_workers, self._costs
        fits = "fetch_threads" in self.evidence.workload.boosts and (self._plain.batch_size or 1) > 1
        waits = costs.blocked > _MOSTLY_WAITING * costs.load and math.isinf(self.knobs.ranking.model.storage_rate)
        is_costly = workers > _MANY_WORKERS * self.evidence.cores or self._is_starved(self._plain_run)
        return fits and waits and workers > 0 and is_costly

    def _usable(self, boosts: Mapping[str, Any]) -> dict[str, Any]:
        """Keep the boosts that the config allows and the loader can take."""
        usable = self.allowed.keys() & set(self.evidence.workload.boosts)
        return {name: value for name, value in boosts.items() if name in usable}

    def _settings_to_try(self) -> Iterator[Settings]:
        """Yield the boosted settings that are worth a trial. Each may depend on the results before it."""
        plain, worker_boosts = self._plain, self._usable(WORKER_BOOSTS)
        fault = self.knobs.ranking.policy.baseline_fault
        if fault and fault.is_memory and "handover" in worker_boosts:  # its buffers need no room in /dev/shm
            yield with_knobs(self.evidence.baseline, **worker_boosts)
        if "fetch_threads" in self.allowed and self.threads_would_pay:
            yield from self._widening(self._with_fetch_threads(with_knobs(plain, **worker_boosts)))
        if not self._could_save_enough:
            return
        indexing = self._usable({"indexing": BOOSTS["indexing"].on})
        if indexing and 0 in self.evidence.space.options["num_workers"]:
            yield with_knobs(plain, num_workers=0, **indexing)
            if self._leader and not self._is_below_ceiling(self._leader.last):
                return
        # Workers that lost to `num_workers=0` by the cost of their hand-overs may win with boosts.
        best = self.knobs.ranking.best(lambda each: each.num_workers > 0 and each.batch_size == plain.batch_size)
        if start := plain if plain.num_workers else best and best.settings:
            yield from self._widening(with_knobs(self._trimmed(start), **worker_boosts | indexing))

    def _trimmed(self, settings: Settings) -> Settings:
        """Drop the workers and threads that a baseline has in excess, or that only made up for slow hand-overs."""
        space, filling = self.evidence.space, self.knobs.ranking.model.filling_workers(settings.batch_size)
        workers = space.nearest("num_workers", min(settings.num_workers, filling)) or settings.num_workers
        threads = space.nearest("worker_threads", 1) if settings == self.evidence.baseline else settings.worker_threads
        trimmed = with_knobs(settings, num_workers=workers, worker_threads=threads)
        return trimmed if self._ranking.policy.allows(trimmed) else settings

    def _widening(self, settings: Settings) -> Iterator[Settings]:
        """Yield `settings`, and then more workers for as long as that gains and the loop waits beside idle cores."""
        evidence, score = self.evidence, 0.0
        yield settings
        while (tried := evidence.candidates.get(settings)) and tried.score > score * (1 + EQUAL):
            if evidence.cores_full(tried.last) or not self._is_starved(tried.last):
                return
            settings, score = with_more_workers(evidence.space, settings), tried.score
            yield settings

    def _with_fetch_threads(self, settings: Settings) -> Settings:
        """Add about one thread for each sample of a batch, and keep only the workers that are then needed."""
        costs, size, probe = self._costs, settings.batch_size or 1, self.evidence.probe(settings.batch_size)
        threads = min(self.allowed["fetch_threads"] or [min(size, _MAX_THREADS)], key=lambda each: abs(each - size))
        load = costs.worker_cpu + costs.blocked * math.ceil(size / threads) / size
        period = max(probe.step_seconds if probe else 0, costs.worker_cpu / self.evidence.cores)
        workers = self.evidence.space.nearest("num_workers", math.ceil(MORE_WORKERS_FACTOR * load / period))
        return with_knobs(settings, num_workers=workers, fetch_threads=threads)

    def _spares_memory(self, settings: Settings) -> bool:
        return "fetch_threads" in dict(settings.boosts) and settings.num_workers <= self._plain.num_workers / 2

    @functools.cached_property
    def confirmation(self) -> Confirmation | None:
        """The leader against the best plain settings, if its trial gives it a chance."""
        if not (leader := self._leader):
            return None
        ratio = leader.score / self.evidence.usual_score(self._plain, self._plain_run)
        noise = math.hypot(leader.error, self.evidence.noise(self._plain_run))
        if ratio < (1 - EQUAL - _LAG * noise if self._spares_memory(leader.settings) else 1 + EQUAL):
            return None
        return Confirmation(self._ranking, leader.settings, self._plain, BOOST_CONFIRM, self.is_cut_short, USUAL_PAIRS)

    @functools.cached_property
    def recommendation(self) -> Recommendation:
        """The boosted settings if they were checked and confirmed, or else the plain ones."""
        before, confirmation = self.knobs.recommendation, self.confirmation
        if not (confirmation and confirmation.gain):
            return before
        settings = confirmation.candidate
        answers = [self.evidence.answers(each) for each in _checks(settings)]
        has_won = confirmation.is_faster or (self._spares_memory(settings) and confirmation.is_as_fast)
        if not (has_won and all(answers)):
            return before
        runs = confirmation.runs(settings) or self.evidence.runs(settings)
        checks = [record.check for records in answers for record in records if record.check]
        check = dataclasses.replace(
            checks[0],
            checked=tuple(part for each in checks for part in each.checked),
            unchecked=tuple(part for each in checks for part in each.unchecked),
        )
        verdict, gain, baseline_runs = before.verdict, None, before.baseline_runs
        if verdict != "repaired":
            # The two gains are multiplied, as the machine may have drifted between their runs.
            gain = confirmation.gain.times(before.gain) if before.gain else confirmation.gain
            verdict = "faster" if verdict == "faster" or (confirmation.is_faster and gain.low > 1) else "leaner"
            baseline_runs = at_rate(baseline_runs, mean_rate(runs) / gain.value)
        plain_rate = mean_rate(runs) / confirmation.gain.value
        return Recommendation(settings, before.plain, verdict, runs, baseline_runs, gain, check, plain_rate)

    def ranking_for(self, settings: Settings) -> Ranking:
        """Return a ranking whose cost model describes these settings. With boosts, it knows only their own trials."""
        if not settings.boosts:
            return self.knobs.ranking
        records = [each for each in self.evidence.records if each.request.kind != "trial" or each.settings == settings]
        return Ranking(dataclasses.replace(self.evidence, records=tuple(records)))


def _checks(settings: Settings) -> list[Request]:
    """Return the checks that boosted settings must pass."""
    boosts = Request("boosts", settings)
    return [Request("check", settings), boosts] if settings.num_workers else [boosts]
