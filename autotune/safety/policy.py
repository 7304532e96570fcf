"""The safety policy: from the evidence about a loader to the settings that it may have.

A search, a live run and tuned training all ask `SafetyPolicy`. They differ only in how they gather the evidence.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator

from autotune.config.knobs import KNOBS
from autotune.config.settings import (
    Settings,
    changed_knobs,
    describe_knobs,
    has_other_workers,
    of_workers,
    queued_batches,
    restarts_workers,
    with_exact_boosts,
    with_knobs,
)
from autotune.measure.evidence import Evidence
from autotune.measure.records import EXHAUSTED, Constraint, Failure, Request, checked_workers
from autotune.profiles.limits import MB
from autotune.safety.memory import MemoryBudget

# Changes to the baseline that a check can rule out. Records store these texts in `Constraint.against`.
OTHER_COUNTS = "other worker counts"
UNPROVEN_COUNTS = "other worker counts, for want of proof"  # unless the user sets `trust_stream`
OTHER_WORKERS = "other workers"
MORE_WORKERS = "more workers"
ANY_CHANGE = "other settings for the workers"  # which leaves the exact level
ANY_WORKERS = "any workers"
NO_WORKERS = "no workers"
RESTARTS = "workers that restart"
PERSISTENCE = "persistent workers"
LONGER_QUEUE = "a longer queue"
LARGER_BATCHES = "larger batches"
PINNING = "another pin_memory"

VOUCH = "If that is harmless, list the worker counts under 'search:', as in 'num_workers: [2, 4, 8]'."
EXACT = Constraint(ANY_CHANGE, "An exact run keeps its worker count. Without --exact that is tuned too.")
_MAX_GPU_MEMORY = 0.9  # the share of it that a larger batch may take
_MAX_UNEVEN_COUNTS = 4  # worker counts that change a stream's epoch, after which no others are tried


def _readers(settings: Settings) -> int:
    """Count the copies of the dataset that are read."""
    return max(1, settings.num_workers)


_IS_CHANGE: dict[str, Callable[[Settings, Settings], bool]] = {
    OTHER_COUNTS: lambda old, new: _readers(new) != _readers(old),
    UNPROVEN_COUNTS: lambda old, new: _readers(new) != _readers(old),
    OTHER_WORKERS: has_other_workers,
    ANY_CHANGE: lambda old, new: of_workers(old) != of_workers(with_knobs(new, batch_size=old.batch_size)),
    MORE_WORKERS: lambda old, new: _readers(new) > _readers(old),
    ANY_WORKERS: lambda old, new: new.num_workers > 0 and not old.num_workers,
    NO_WORKERS: lambda old, new: old.num_workers > 0 and not new.num_workers,
    RESTARTS: lambda old, new: restarts_workers(new) and not restarts_workers(old),
    PERSISTENCE: lambda old, new: new.persistent_workers and not old.persistent_workers,
    PINNING: lambda old, new: new.pin_memory != old.pin_memory,
    LONGER_QUEUE: lambda old, new: queued_batches(new) > queued_batches(old),
    LARGER_BATCHES: lambda old, new: (new.batch_size or 0) > (old.batch_size or 0),
}


def at_least(reason: str, floor: dict[str, int], *, is_fault: bool = False, is_memory: bool = False) -> Constraint:
    """Make a constraint against the settings in which every knob of `floor` has at least that value."""

    def test(settings: Settings) -> bool:
        return all((getattr(settings, knob) or 0) >= value for knob, value in floor.items())

    words = ", ".join(knob if value is True else f"{knob} >= {value}" for knob, value in floor.items())
    return Constraint(words, reason, test, is_fault, is_memory)


def _worker_counts(against: str, reason: str, counts: Collection[int], is_fault: bool = False) -> Constraint:
    return Constraint(against, reason, lambda settings: settings.num_workers in counts, is_fault)


class SafetyPolicy:
    """Says which settings a loader may have, and why not the others. It is a pure function of the evidence."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self.memory = MemoryBudget(evidence)
        self.constraints = [
            *self._from_problems(),
            *self._from_records(),
            *self._from_missing_checks(),
            *self._from_failures(),
            *self._from_gpu_memory(),
            *self._from_ignored_batch_sizes(),
            *self._from_growth(),
            *self._from_random_memo(),
        ]
        if self.baseline_fault:  # its data is wrong or its workers crash, so it cannot be the one to stay
            self.constraints = [each for each in self.constraints if each.against not in (ANY_CHANGE, LONGER_QUEUE)]
        if evidence.is_exact:
            self.constraints.insert(0, EXACT)
        self._refusals: dict[Settings, Constraint | None] = {evidence.baseline: self.baseline_fault}

    def rules_out(self, constraint: Constraint, settings: Settings) -> bool:
        """Whether one constraint forbids these settings."""
        if constraint.test:
            return constraint.test(settings)
        return _IS_CHANGE[constraint.against](self._evidence.baseline, settings)

    def refusal(self, settings: Settings) -> Constraint | None:
        """Return the constraint that forbids these settings, or None if they are allowed."""
        if settings not in self._refusals:
            constraint = next((each for each in self.constraints if self.rules_out(each, settings)), None)
            self._refusals[settings] = constraint or self._shortage(settings, spare=True)
        return self._refusals[settings]

    def allows(self, settings: Settings) -> bool:
        return self.refusal(settings) is None

    @property
    def fixes_pinning(self) -> bool:
        """Whether `pin_memory` must stay as the script has it."""
        return any(each.against == PINNING for each in self.constraints)

    @functools.cached_property
    def baseline_fault(self) -> Constraint | None:
        """What is wrong with the user's own settings, if anything. Only an observed fault counts against them."""
        baseline = self._evidence.baseline
        faults = (each for each in self.constraints if each.is_fault and self.rules_out(each, baseline))
        return next(faults, None) or self._shortage(baseline, spare=False)

    @property
    def data_fault(self) -> Failure | None:
        """A failure that no setting causes, so that the untuned run would meet it too."""
        baseline_errors = []
        for request, failure in self._evidence.failures:
            if failure.kind == "data":
                return failure
            is_baseline = request.kind == "trial" and request.settings == self._evidence.baseline
            if is_baseline and failure.midway and failure.kind == "error" and failure.where == "load":
                baseline_errors.append(failure)
        return baseline_errors[1] if len(baseline_errors) > 1 else None

    def nearest_allowed(self, wanted: Settings, current: Settings) -> Settings:
        """Return the allowed settings that come closest to `wanted`, on the way there from `current`.

        The result has only values that the config offers or that `current` has. If nothing else is allowed, it is
        `current` with the exact boosts of `wanted`, which need no evidence.
        """
        space, least = self._evidence.space, with_exact_boosts(current, wanted.boosts or current.boosts)
        changes = {knob: value for knob, value in changed_knobs(current, wanted).items() if knob in KNOBS}
        listed = [knob for knob, value in changes.items() if value is not None and knob not in space.open_ended]
        wanted = with_knobs(wanted, **{knob: space.nearest(knob, changes[knob]) for knob in listed})
        if self.fixes_pinning:
            wanted = with_knobs(wanted, pin_memory=self._evidence.baseline.pin_memory)
        if not wanted.num_workers:
            return wanted if self.allows(wanted) else least
        low, high = sorted((wanted.num_workers, current.num_workers))
        counts = {count for count in (*space.options["num_workers"], low, high) if count and low <= count <= high}
        depth = wanted.prefetch_factor or 0
        for count, prefetch, persistent in itertools.product(
            sorted(counts, key=lambda count: abs(count - wanted.num_workers)),
            (depth, *sorted((each for each in space.options["prefetch_factor"] if each < depth), reverse=True)),
            dict.fromkeys(each.persistent_workers for each in (wanted, current, self._evidence.baseline)),
        ):
            settings = with_knobs(wanted, num_workers=count, prefetch_factor=prefetch, persistent_workers=persistent)
            # The free memory was read while `current` ran, so what needs no more than that fits.
            fits = count <= current.num_workers and queued_batches(settings) <= queued_batches(current)
            if not (refusal := self.refusal(settings)) or (fits and refusal not in self.constraints):
                return settings
        return least

    def _shortage(self, settings: Settings, *, spare: bool) -> Constraint | None:
        """Return a constraint against just these settings if they would not fit in memory."""
        if not (reason := self.memory.shortage(settings, spare=spare)):
            return None
        shown = {knob: getattr(settings, knob) for knob in ("num_workers", "prefetch_factor", "batch_size")}
        return Constraint(describe_knobs(shown), reason, settings.__eq__, is_memory=True)

    def _from_problems(self) -> Iterator[Constraint]:
        """Rule out the settings under which a check found wrong data, or idle workers."""
        for record in self._evidence.of_kind("epochs"):
            if record.failure:
                yield at_least("set_epoch() could not be checked.", {"persistent_workers": True})
            elif record.check and record.check.problem:
                yield at_least(record.check.problem, {"persistent_workers": True}, is_fault=True)
        passed, uneven = {1}, 0
        for record in self._evidence.of_kind("check"):
            check, workers = record.check, record.settings.num_workers
            if not check:
                continue
            if check.shards:
                reason = f"The stream has work for only {check.shards}. Split it into more shards."
                yield at_least(reason, {"num_workers": check.shards + 1})
            if not check.problem:
                passed.add(workers)
            elif check.fails_from:
                yield at_least(check.problem, {"num_workers": check.fails_from}, is_fault=True)
            else:
                uneven += 1
                yield _worker_counts(f"num_workers = {workers}", check.problem, {workers}, is_fault=True)
        if uneven >= _MAX_UNEVEN_COUNTS:
            yield _worker_counts(OTHER_COUNTS, "Too many counts changed the epoch.", set(range(1, 4096)) - passed)

    def _from_records(self) -> Iterable[Constraint]:
        """Collect the constraints that checks and runners have stated themselves. The latest of each kind counts."""
        stated: dict[str, Constraint] = {}
        vouched = {*self._evidence.space.listed}
        if self._evidence.trusts_stream and self._evidence.workload.stream:
            vouched.add("num_workers")
        for record in self._evidence.records:
            for constraint in (*record.constraints, *(record.check.constraints if record.check else ())):
                if constraint.vouched_by not in vouched:
                    stated[constraint.against] = constraint
            if record.request.kind == "sizes" and record.failure:
                reason = "It could not be checked whether batches vary in size."
                stated[LARGER_BATCHES] = Constraint(LARGER_BATCHES, reason)
        if self._evidence.trusts_stream:
            stated.pop(UNPROVEN_COUNTS, None)
        return stated.values()

    def _from_missing_checks(self) -> Iterator[Constraint]:
        """Allow nothing riskier than the baseline if the samples could not be read for comparison."""
        evidence, baseline = self._evidence, self._evidence.baseline
        failures = [failure for request, failure in evidence.failures if request.kind == "inspect"]
        if evidence.sample_costs or not failures:
            return
        reason = f"The samples could not be read for checking: {failures[-1].message.rstrip('.')}."
        yield at_least(reason, {"num_workers": _readers(baseline) + 1})
        if "batch_size" in evidence.space.open_ended:
            yield at_least(reason, {"batch_size": (baseline.batch_size or 0) + 1})
        if evidence.workload.has_set_epoch and not baseline.persistent_workers:
            yield at_least(reason, {"persistent_workers": True})
        if evidence.workload.stream and baseline.num_workers > 2:
            yield _worker_counts(OTHER_COUNTS, reason, range(2, baseline.num_workers))

    def _from_failures(self) -> Iterator[Constraint]:
        """Rule out the settings that failed, and those that would fail for the same reason."""
        evidence = self._evidence
        failures = [pair for pair in evidence.failures if pair[0].kind in ("probe", "trial", "check")]
        for number, (request, failure) in enumerate(failures):
            settings, reason = request.settings, f"{failure.message.rstrip('.')}."
            is_memory = failure.kind in EXHAUSTED
            if request.kind == "check":  # unchecked settings may not win
                floor = {"num_workers": checked_workers(settings, evidence.workload.stream)}
            else:
                trials = [record.failure for record in evidence.answers(Request("trial", settings))]
                # One bad sample can fail any trial, so the baseline gets a second one.
                at_once = [each for each in trials if each and not (each.midway and each.kind == "error")]
                is_fault = bool(trials) and (len(at_once) > 1 or is_memory) and failure.kind != "ended"
                yield Constraint("", reason, settings.__eq__, is_fault, is_memory)
                floor = self._blamed(request, failure)
            if number >= 2 and floor.get("num_workers", 0) > 2:
                floor["num_workers"] = floor["num_workers"] // 2 + 1  # stop edging down one worker at a time
            if floor:
                yield at_least(reason, floor, is_memory=is_memory)

    def _blamed(self, request: Request, failure: Failure) -> dict[str, int]:
        """Return the knob values that probably caused a failure. They are ruled out, with all above them."""
        failing, evidence = request.settings, self._evidence
        is_stuck_step = failure.kind == "hang" and failure.where == "step"
        if failure.kind == "ended" or (failure.kind == "error" and failure.midway) or is_stuck_step:
            return {}
        if failure.kind == "gpu_memory" or (failure.where == "step" and request.kind == "probe"):
            smaller = any((each.batch_size or 0) < (failing.batch_size or 0) for each, _ in evidence.probes)
            return {"batch_size": failing.batch_size or 0} if smaller or failure.kind in EXHAUSTED else {}
        if failure.kind in EXHAUSTED:
            knobs = ["num_workers", "batch_size"]
            if failure.kind != "host_memory":
                knobs.append("prefetch_factor")
            return {knob: value for knob in knobs if (value := getattr(failing, knob))}

        def beyond(working: Settings) -> dict[str, int]:
            pairs = ((knob, getattr(failing, knob) or 0, getattr(working, knob) or 0) for knob in KNOBS)
            return {knob: value for knob, value, known in pairs if value > known}

        # What it has more of than the closest settings that work.
        excesses = (beyond(settings) for settings, _ in evidence.trials + evidence.probes)
        floor = min(excesses, key=len, default={"num_workers": failing.num_workers})
        if "num_workers" in floor:
            return {"num_workers": floor["num_workers"]} if floor["num_workers"] else {}
        return floor

    def _from_growth(self) -> Iterator[Constraint]:
        """Allow no more workers if their memory grows without bound. Each may come to hold all that one would."""
        if self.memory.is_leaking:
            reason = (
                f"Loading keeps {self.memory.grown / MB:,.2f} MB for each sample, which more workers would multiply. "
                "Look for a cache or a list in the dataset that is never emptied."
            )
            yield Constraint(MORE_WORKERS, reason, is_memory=True)

    def _from_random_memo(self) -> Iterator[Constraint]:
        """Keep workers restarting if only that makes the dataset draw its random samples anew in each epoch."""
        costs = self._evidence.sample_costs
        if costs and costs.memoized is not None and costs.memo_is_random and restarts_workers(self._evidence.baseline):
            reason = "The dataset keeps samples that may be random, so every epoch would repeat the first one's."
            yield from (Constraint(against, reason) for against in (NO_WORKERS, PERSISTENCE))

    def _from_gpu_memory(self) -> Iterator[Constraint]:
        """Rule out each larger batch size whose step nearly fills the GPU, and those above it."""
        for settings, measurement in self._evidence.probes:
            share, size = measurement.gpu_memory_share or 0, settings.batch_size or 0
            if share > _MAX_GPU_MEMORY and size > (self._evidence.baseline.batch_size or 0):
                reason = f"The step takes {share:.0%} of the GPU's memory, which leaves too little to spare."
                yield at_least(reason, {"batch_size": size}, is_memory=True)

    def _from_ignored_batch_sizes(self) -> Iterator[Constraint]:
        """Rule out other batch sizes if a script asks autotune for settings, and still batches by a size of its own."""
        if not self._evidence.script or not self._evidence.probes:
            return
        (first, usual), *others = self._evidence.probes
        if any(s.batch_size != first.batch_size and m.batch_samples == usual.batch_samples for s, m in others):
            reason = f"The script's batches had {usual.batch_samples:g} samples, whichever size it was given."
            yield Constraint("other batch sizes", reason, lambda each: each.batch_size != first.batch_size)
