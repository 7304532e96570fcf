"""Choose the search's next request: inspect, probe, predict, and then search around the prediction.

Each method of `TrialPlan` yields requests in the order in which it wants them, and the first that has not run yet is
next. So the plan is a function of the records alone, and a resumed search goes on where it stopped.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from autotune.config.knobs import DEFAULT_PREFETCH
from autotune.config.settings import Settings, family_of, with_knobs
from autotune.measure.evidence import Candidate, Space
from autotune.measure.records import EXHAUSTED, Request
from autotune.search.cost_model import EQUAL, THREADED, WAITING_SHARE
from autotune.search.ranking import WORTHWHILE, Ranking

MAX_TRIALS = 14
SAMPLED = "sampled"
_REPEATS = {
    "repeat": 1,
    "tie-break": 2,
    "baseline again": 1,
    "other samples": 1,
}  # earlier runs that each purpose allows

_MAX_MISSES = 3  # sampled trials in a row that gained nothing
_TRIAL_SECONDS = 0.5
_PROBE_SECONDS = 0.25
_STALLS_IN_WINDOW = 4
_LONGEST_WINDOW = 3.0  # seconds
# Storage may not scale, and finding that out with hundreds of workers is slow. So a trial may have this many workers or
# two for each core, and beyond that only `REACH` times the most that have brought a gain.
FIRST_REACH = 16
REACH = 4
# Fitted to the benchmark's workloads and the simulator's.
MORE_WORKERS_FACTOR = 1.5
_FEWER_WORKERS = 0.7  # this much leaner is worth a trial at the same predicted rate
_SATURATED = 2.5  # storage is saturated once each worker is this many times slower
_EXPLAINED = 0.88  # of the predicted rate
_COMPUTING = 0.4  # cores
_QUICK_STEP = 5e-4  # seconds; threads make no difference to less
_STALL_STEPS = 10  # a stall of more steps than this could make a good trial look hopeless
_SHORT_STEP = 0.001  # seconds; any hiccup is many such steps
_MIN_PATIENCE = 2.0  # seconds before a trial that is still starting is given up
_PATIENCE_STARTS = 4  # or this many times the best settings' start
_SLOW_START = 0.09  # of an epoch: persistence is tried whatever the model says
_DEEPER = 4  # times the queue
_GPU_THREADS = 4  # a step that launches kernels gains nothing from more
_NOISE_SPANS = {"repeat": 3.5, "tie-break": 2}  # standard errors within which the two best run again

Requests = Iterator[Request]
# Takes the best settings so far and a test of what may run. Returns Optuna's next settings.
Propose = Callable[[Settings, Callable[[Settings], bool]], Settings | None]


def trial_request(ranking: Ranking, settings: Settings, purpose: str, seconds: float = _TRIAL_SECONDS) -> Request:
    """Make the request for a trial, with a window and limits that suit what is known of the workload."""
    best = max(ranking.eligible, key=lambda candidate: candidate.last.samples_per_sec, default=None)
    # Uneven loading needs a window that holds several stalls, and one stall must not end it.
    stall = ranking.model.stall(settings.batch_size)
    seconds = max(seconds, min(_LONGEST_WINDOW, _STALLS_IN_WINDOW * stall))
    if best is None or best.settings == settings or stall / _STALL_STEPS > best.last.step_seconds > _SHORT_STEP:
        return Request("trial", settings, purpose, seconds)
    patience = max(_MIN_PATIENCE, _PATIENCE_STARTS * best.last.epoch_start)
    return Request("trial", settings, purpose, seconds, best.last.samples_per_sec, patience)


def with_more_workers(space: Space, settings: Settings) -> Settings:
    """Return the next step up in workers, for a loop that still waits beside idle cores."""
    count = max(settings.num_workers + 1, MORE_WORKERS_FACTOR * settings.num_workers)
    return with_knobs(settings, num_workers=space.nearest("num_workers", count))


def with_deeper_queue(space: Space, settings: Settings) -> Settings:
    """Return the next step up in prefetch, for a loop that waits for occasional slow batches."""
    depth = space.nearest("prefetch_factor", _DEEPER * (settings.prefetch_factor or DEFAULT_PREFETCH))
    return with_knobs(settings, prefetch_factor=depth)


class TrialPlan:
    """The requests that the search over the knobs wants, in order."""

    def __init__(self, ranking: Ranking, sample: Propose = lambda around, may_run: None) -> None:
        self._ranking, self._sample = ranking, sample
        self._evidence, self._model, self._policy = ranking.evidence, ranking.model, ranking.policy
        self._space, self._baseline = ranking.evidence.space, ranking.evidence.baseline
        self._options = self._space.options

    def next(self) -> Request | None:
        """Return the next request, or None once there are no more settings to try."""
        evidence = self._evidence
        is_spent = len(evidence.search_records) >= MAX_TRIALS and self._ranking.eligible
        for request in self._requests():
            if evidence.times_asked(request) > _REPEATS.get(request.purpose, 0):
                continue
            is_affordable = not is_spent or request.settings == evidence.baseline
            if request.kind != "trial" or (is_affordable and self._policy.allows(request.settings)):
                return request
        return None

    def _requests(self) -> Requests:
        """Yield the whole plan, including what has run already."""
        baseline = self._baseline
        yield from self._first_checks()
        yield from self._first_probes()
        if self._evidence.probes:
            size = self._evidence.probes[0][0].batch_size
            yield from self._thread_probes(size)
            if size in self._options["batch_size"] and not self._evidence.search_records:
                yield from self._predicted(self._best_starts(size)[0], "predicted")
        if baseline.num_workers or not self._evidence.probes:
            yield from self._baseline_trial()
        if not self._evidence.probes:
            return
        yield from self._batch_probes()
        for size in self._batch_sizes():
            yield from self._thread_probes(size)
            yield from self._tune(size)
        yield from self._tie_breaks(lambda settings: settings.num_workers > 0)
        yield from self._checks()
        # Last, since loading in the host can leave things behind that later workers would inherit.
        yield from self._without_workers()
        yield from self._baseline_trial()
        if not self._evidence.has_loading_state:
            yield from self._tie_breaks(lambda settings: True)
        yield from self._checks()

    def _trial(self, settings: Settings, purpose: str) -> Request:
        return trial_request(self._ranking, settings, purpose)

    def _first_checks(self) -> Requests:
        """Read samples without workers, and run the checks that rule out whole parts of the space."""
        workload = self._evidence.workload
        most = max(*self._options["num_workers"], self._baseline.num_workers)
        grows = "batch_size" in self._space.open_ended
        if not (most or grows or not {"indexing", "cache"}.isdisjoint(workload.boosts)):
            return
        yield (first := Request("inspect", self._baseline))
        if not self._evidence.sample_costs:
            if any(request == first and failure.kind == "error" for request, failure in self._evidence.failures):
                yield Request("inspect", self._baseline, "other samples")  # one of them may have been bad
            return
        if grows:
            yield Request("sizes", self._baseline)
        if workload.has_set_epoch and (
            True in self._options["persistent_workers"] or self._baseline.persistent_workers
        ):
            yield Request("epochs", self._baseline)
        if workload.stream and most > 1:
            yield Request("check", with_knobs(self._baseline, num_workers=2))

    @functools.cached_property
    def _starts_are_dear(self) -> bool:
        """Whether spawning workers in each epoch would plainly cost, so that only persistent ones are worth trials."""
        evidence = self._evidence
        first = next((each for each in evidence.of_kind("probe") if each.measurement), None)
        if not (evidence.workload.spawns and evidence.epoch_samples and first and first.measurement):
            return False
        epoch = evidence.workload.world * evidence.epoch_samples / first.measurement.samples_per_sec
        persistent = with_knobs(self._baseline, num_workers=self._baseline.num_workers or 1, persistent_workers=True)
        return first.seconds > _SLOW_START * epoch and self._policy.allows(persistent)  # the probe had to start one

    def _start(self, size: int | None) -> Settings:
        """Return the values that the knobs start from, where the cost model does not choose them."""
        evidence, baseline = self._evidence, self._baseline
        threads = min(baseline.intra_op_threads or 1, max(1, math.floor(evidence.cores)))
        pins = not evidence.probes or evidence.probes[0][1].on_gpu
        if self._policy.fixes_pinning:
            pins = baseline.pin_memory
        knobs = {
            "intra_op_threads": threads,
            "worker_threads": 1,
            "pin_memory": pins,
            "persistent_workers": self._starts_are_dear,
        }
        nearest = {knob: self._space.nearest(knob, value) for knob, value in knobs.items()}
        return with_knobs(baseline, num_workers=1, batch_size=size, **nearest)

    def _probe(self, size: int | None, threads: int | None = None) -> Requests:
        """Measure the ceiling at a batch size. Its batches are loaded by one worker, or by none if that fails."""
        settings = with_knobs(self._start(size), prefetch_factor=1, persistent_workers=False)
        settings = with_knobs(settings, intra_op_threads=threads or settings.intra_op_threads)
        for record in self._evidence.of_kind("probe"):
            is_same = not record.failure and record.settings.intra_op_threads == settings.intra_op_threads
            if record.settings.batch_size == size and (is_same or (record.failure and record.failure.where == "step")):
                return
        counts, policy = self._options["num_workers"], self._policy
        resized = with_knobs(self._baseline, batch_size=size)
        for workers, is_offered in ((1, any(counts) or self._baseline.num_workers), (0, 0 in counts)):
            probe = with_knobs(settings, num_workers=workers)
            # A probe trains on nothing, so it may use any setting that is ruled out, except for the batch size.
            is_ruled_out = any(policy.rules_out(each, probe if each.test else resized) for each in policy.constraints)
            if is_offered and not is_ruled_out and not policy.memory.shortage(probe, spare=False):
                yield Request("probe", probe, seconds=_PROBE_SECONDS)

    def _first_probes(self) -> Requests:
        """Probe the baseline's batch size, and smaller ones while memory runs out."""
        baseline_size = self._baseline.batch_size
        smaller = [size for size in self._options["batch_size"] if size and baseline_size and size < baseline_size]
        for size in [baseline_size, *reversed(smaller)]:
            yield from self._probe(size)
            failures = self._evidence.failures
            if self._evidence.probes or (failures and failures[-1][1].kind not in EXHAUSTED):
                return

    def _thread_probes(self, size: int | None) -> Requests:
        """Probe other thread counts, if the step computes on the CPU."""
        probe, cores = self._evidence.probe(size), max(1, math.floor(self._evidence.cores))
        computes = (
            probe and probe.step_seconds > _QUICK_STEP and probe.host_cores > (THREADED if probe.on_gpu else _COMPUTING)
        )
        if not probe or not computes:
            return
        loading = math.ceil(self._model.costs(size).worker_cpu / probe.step_seconds)
        counts = [1, min(_GPU_THREADS, cores)] if probe.on_gpu else [1, cores, cores // 2, cores // 4, cores - loading]
        for count in counts:
            yield from self._probe(size, self._space.nearest("intra_op_threads", max(1, count)))

    def _thread_counts(self, size: int | None) -> list[int | None]:
        """Return the thread counts that have been probed at this batch size."""
        probed = {s.intra_op_threads for s, _ in self._evidence.probes if s.batch_size == size}
        return sorted(probed, key=lambda count: count or 0)

    @functools.cached_property
    def _most_workers(self) -> float:
        """The most workers that are worth a trial now: not far more than have brought a gain."""
        trials = self._evidence.trials
        top = max((measurement.steady_per_sec for _, measurement in trials), default=0) * (1 - WORTHWHILE)
        useful = min((each.num_workers for each, measurement in trials if measurement.steady_per_sec >= top), default=0)
        return max(FIRST_REACH, 2 * self._evidence.cores, REACH * useful, min(self._options["num_workers"]))

    def _may_try(self, settings: Settings) -> bool:
        return settings.num_workers <= self._most_workers and self._policy.allows(settings)

    def _predicted(self, start: Settings, purpose: str) -> Requests:
        """Try the cost model's workers and prefetch."""
        if settings := self._ranking.prediction(start, self._may_try) or self._ranking.prediction(start):
            yield self._trial(settings, purpose)

    def _attainable(self, start: Settings) -> float:
        """Predict the best rate that any workers give with the other knobs of `start`."""
        settings = self._ranking.prediction(start)
        return self._model.predict(settings) if settings else 0.0

    def _starts(self, size: int | None) -> list[Settings]:
        """Return the settings of `_start` with each thread count that has been probed at this batch size."""
        return [with_knobs(self._start(size), intra_op_threads=count) for count in self._thread_counts(size)]

    def _best_starts(self, size: int | None) -> list[Settings]:
        """Return the `_starts` with the highest predicted rate first, as the budget may end before the others run."""
        return sorted(self._starts(size), key=lambda start: -self._attainable(start))

    def _attainable_at(self, size: int | None) -> float:
        """Predict the best rate of any settings with this batch size."""
        starts = self._starts(size)
        rates = [
            self._attainable(with_knobs(start, persistent_workers=persistent))
            for start in starts
            for persistent in self._options["persistent_workers"]
        ]
        no_workers = [with_knobs(start, num_workers=0) for start in starts if 0 in self._options["num_workers"]]
        return max([0.0, *rates, *(self._model.predict(each) for each in no_workers if self._policy.allows(each))])

    def _batch_probes(self) -> Requests:
        """Probe the listed batch sizes, or under `auto` larger and smaller ones while they promise as much."""
        sizes, first = self._options["batch_size"], self._evidence.probes[0][0].batch_size
        if "batch_size" not in self._space.open_ended:
            for size in sizes:
                yield from self._probe(size)
            return
        rates = [self._attainable_at(first)]
        for size in (size for size in sizes if size > first):
            yield from self._probe(size)
            rates.append(self._attainable_at(size))
            if rates[-1] < rates[-2] * (1 + EQUAL):
                break
        smallest = rates[0]
        for size in (size for size in reversed(sizes) if size < first):
            if smallest < max(rates) * (1 - WORTHWHILE):
                break
            yield from self._probe(size)
            rates.append(smallest := self._attainable_at(size))

    def _batch_sizes(self) -> Iterator[int | None]:
        """Yield the leanest batch size that promises the top rate, then others that promise more than was found."""
        sizes = [size for size in self._options["batch_size"] if self._evidence.probe(size)]
        if len(sizes) < 2:
            yield from sizes
            return
        rates = {size: self._attainable_at(size) for size in sizes}
        sizes.sort(key=lambda size: self._ranking.leanness(self._start(size)))
        near_top = [size for size in sizes if rates[size] >= max(rates.values()) * (1 - WORTHWHILE)]
        yield near_top[0]
        for size in near_top[1:3]:
            best = self._ranking.best()
            if best is None or best.last.samples_per_sec * (1 + WORTHWHILE + best.error) < rates[size]:
                yield size

    def _tune(self, size: int | None) -> Requests:
        """Search one batch size: its thread counts, then persistence, pinning and Optuna's proposals."""
        starts = self._best_starts(size)

        def leader() -> Candidate | None:
            return self._ranking.best(lambda each: each.batch_size == size and each.num_workers > 0)

        # Other programs stall a step's threads by far more than the model expects, so fewer threads get a trial anyway.
        is_busy = any(self._evidence.cores_taken(run) for _, run in self._evidence.trials)
        for number, start in enumerate(starts[:3]):
            best = leader()
            may_win = not best or self._model.bound(start) > best.last.samples_per_sec * (1 + EQUAL - 2 * best.error)
            has_fewer_threads = (start.intra_op_threads or 1) < (starts[0].intra_op_threads or 1)
            if not number or may_win or (is_busy and has_fewer_threads):
                yield from self._family(start, "predicted")
        if not (best := leader()):
            return
        persistent = with_knobs(
            self._space.snap(best.settings), persistent_workers=True, worker_threads=starts[0].worker_threads
        )
        if True in self._options["persistent_workers"]:
            fresh = self._attainable(with_knobs(persistent, persistent_workers=False))
            if self._attainable(persistent) > fresh * (1 + WORTHWHILE) or best.last.start_share > _SLOW_START:
                yield from self._family(persistent, "persistent")
        if (best := leader()) and best.last.on_gpu and not self._tried(size, pin_memory=not best.settings.pin_memory):
            other = self._space.nearest("pin_memory", not best.settings.pin_memory)
            yield self._trial(with_knobs(best.settings, pin_memory=other), "pinning")
        if best := leader():
            yield from self._sampled(best)

    def _tried(self, size: int | None, **knobs: Any) -> list[Settings]:
        """Return the settings other than the baseline that have been tried with this batch size and these values."""
        chosen = [r.settings for r in self._evidence.search_records if r.settings != self._baseline]
        return [s for s in chosen if s.batch_size == size and all(getattr(s, k) == v for k, v in knobs.items())]

    def _family(self, start: Settings, purpose: str) -> Requests:
        """Find the workers and the prefetch for one choice of the other knobs."""
        family = family_of(start)
        best = self._ranking.best(lambda each: each.num_workers > 0 and family_of(each) == family)
        tried = [each for each in self._tried(start.batch_size) if family_of(each) == family]
        for request in self._predicted(start, purpose):
            if not best or not tried or self._improves(request.settings, best.settings):
                yield request
        if not best or self._evidence.starved_share(best.last) < 2 * EQUAL:
            return
        if self._evidence.cores_full(best.last):
            if self._evidence.cores_taken(best.last):  # the cores are shared out by process
                count = self._space.nearest("num_workers", 2 * best.settings.num_workers)
                yield self._trial(with_knobs(self._space.snap(best.settings), num_workers=count), "more workers")
            return
        # The loop still waits and cores are idle, whatever the model says.
        settings, measurement = best.settings, best.last
        if measurement.steady_per_sec > self._model.bound(settings) * (1 - WORTHWHILE) and math.isinf(
            self._model.storage_rate
        ):
            return
        wider = with_more_workers(self._space, self._space.snap(settings))
        is_new = all(each.num_workers < wider.num_workers for each in tried)
        if is_new and self._may_try(wider) and self._model.storage_slowdown < _SATURATED:
            yield self._trial(wider, "more workers")
        deeper = with_deeper_queue(self._space, self._space.snap(settings))
        depth = deeper.prefetch_factor or 0
        if self._model.stall(settings.batch_size) and all((s.prefetch_factor or 0) < depth for s in tried):
            yield self._trial(deeper, "deeper queue")

    def _improves(self, candidate: Settings, incumbent: Settings) -> bool:
        """Whether the cost model expects `candidate` to be faster than `incumbent`, or much leaner."""
        gain = self._model.predict(candidate) / self._model.predict(incumbent)
        return gain > 1 + EQUAL or candidate.num_workers <= _FEWER_WORKERS * incumbent.num_workers

    def _is_unexplained(self, best: Candidate) -> bool:
        """Whether the loop waits beside idle cores for a reason that the cost model does not cover."""
        evidence, measurement = self._evidence, best.last
        waits = (
            min(evidence.starved_share(measurement), evidence.lost_share(measurement, best.settings.batch_size))
            >= WAITING_SHARE
        )
        is_wrong = measurement.samples_per_sec < _EXPLAINED * self._model.predict(best.settings)
        may_want_threads = measurement.cpu_cores - measurement.host_cores > _COMPUTING * best.settings.num_workers
        is_idle = not evidence.cores_full(measurement) and math.isinf(self._model.storage_rate)
        return waits and is_idle and (is_wrong or may_want_threads)

    def _sampled(self, best: Candidate) -> Requests:
        """Let Optuna's sampler propose settings where the cost model has failed, until that stops gaining."""
        records = self._evidence.search_records
        since = next(number for number, record in enumerate(records) if record.settings == best.settings)
        misses = sum(record.request.purpose == SAMPLED for record in records[since + 1 :])
        # Once the plan has gone on to checks and confirmation, Optuna proposes nothing more.
        last = self._evidence.records[-1].request
        is_its_turn = (
            last.kind == "trial" and last.purpose not in (*_REPEATS, "no workers") and len(records) < MAX_TRIALS
        )
        if misses < _MAX_MISSES and is_its_turn and self._is_unexplained(best):

            def may_run(settings: Settings) -> bool:
                return not self._evidence.times_asked(Request("trial", settings)) and self._may_try(settings)

            if settings := self._sample(self._space.snap(best.settings), may_run):
                yield self._trial(settings, SAMPLED)

    def _without_workers(self) -> Requests:
        """Try loading in the training process, if that could be as fast as the best so far."""
        if 0 not in self._options["num_workers"]:
            return
        for size in self._batch_sizes():
            starts = [with_knobs(start, num_workers=0) for start in self._starts(size)]
            for start in sorted(starts, key=lambda each: -self._model.predict(each))[:2]:
                # Worker threads have no effect here, and pinning would be the loop's own work.
                pin = self._space.nearest("pin_memory", self._baseline.pin_memory)
                start = with_knobs(start, worker_threads=self._baseline.worker_threads, pin_memory=pin)
                best = self._ranking.best()
                hoped = math.inf if self._evidence.keeps_memo(start) else self._model.best_without_workers(start)
                if not best or hoped > best.last.samples_per_sec * (1 - EQUAL):
                    yield self._trial(start, "no workers")
                # The dataset's own tensor operations now run on the step's threads.
                if (
                    (alone := self._evidence.candidates.get(start))
                    and alone.last.host_cores > THREADED
                    and len(starts) == 1
                ):
                    one = self._space.nearest("intra_op_threads", 1)
                    yield self._trial(with_knobs(start, intra_op_threads=one), "one thread")

    def _baseline_trial(self) -> Requests:
        """Time the baseline, and once more if that fails."""
        yield self._trial(self._baseline, "baseline")
        if self._baseline not in self._evidence.candidates:
            yield self._trial(self._baseline, "baseline again")

    def _tie_breaks(self, where: Callable[[Settings], bool]) -> Requests:
        """Repeat the two best families if noise could have swapped them. The baseline is confirmed anyway."""
        top = self._ranking.family_winners(where)[:2]
        if len(top) == 2 and all(candidate.settings != self._baseline for candidate in top):
            noise = math.hypot(top[0].error, top[1].error)
            # In turn, so that the machine's drift falls on both.
            latest = {record.settings: number for number, record in enumerate(self._evidence.search_records)}
            turns = sorted((candidate.settings for candidate in top), key=latest.__getitem__)
            for purpose, spread in _NOISE_SPANS.items():
                if noise > EQUAL and top[1].score > top[0].score * (1 - spread * noise):
                    yield from (self._trial(settings, purpose) for settings in turns)

    def _checks(self) -> Requests:
        """Check the data of the best settings with workers, and of the baseline."""
        if not self._evidence.sample_costs:
            return
        for settings in (self._ranking.finalist(lambda settings: settings.num_workers > 0), self._baseline):
            if settings and settings.num_workers and self._policy.allows(settings):
                yield Request("check", settings)
