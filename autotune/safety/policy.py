"""Which settings may not run or win, and why."""

import dataclasses
import functools
from collections.abc import Callable

from autotune.config.knobs import KNOBS
from autotune.config.settings import Settings, describe_knobs
from autotune.measure.evidence import Evidence
from autotune.measure.records import EXHAUSTED, Failure, Record, checked_workers
from autotune.safety.holds import LARGER_BATCHES, UNPROVEN_COUNTS, Hold
from autotune.safety.memory import MemoryBudget

_GPU_MEMORY_SPARE = 0.9


@dataclasses.dataclass(frozen=True)
class Constraint:
    cause: str  # data | hold | shards | memory | failure
    scope: str  # the settings that it covers, in words
    reason: str
    covers: Callable[[Settings], bool] = dataclasses.field(compare=False, repr=False)
    certain: bool = False  # seen, not inferred: it also condemns the baseline


def _at_least(floor: dict[str, int]) -> Callable[[Settings], bool]:
    return lambda settings: all((getattr(settings, knob) or 0) >= value for knob, value in floor.items())


def _words(floor: dict[str, int]) -> str:
    return ", ".join(k if v is True else f"{k} >= {v}" for k, v in floor.items())


class SafetyPolicy:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self.memory = MemoryBudget(evidence)
        self.learnt = [
            *self._of_checks(),
            *self._of_holds(),
            *self._of_no_checks(),
            *self._of_failures(),
            *self._of_gpu_memory(),
            *self._of_ignored_sizes(),
        ]
        self.refusal = functools.cache(self._refusal)

    def _refusal(self, settings: Settings) -> Constraint | None:
        if settings == self._evidence.baseline:
            return self.baseline_fault
        if constraint := next((constraint for constraint in self.learnt if constraint.covers(settings)), None):
            return constraint
        return self._shortage(settings, spare=True)

    def allows(self, settings: Settings) -> bool:
        return self.refusal(settings) is None

    @functools.cached_property
    def baseline_fault(self) -> Constraint | None:
        """Only what was seen counts against the settings that the user runs today."""
        baseline = self._evidence.baseline
        certain = next(
            (constraint for constraint in self.learnt if constraint.certain and constraint.covers(baseline)), None
        )
        return certain or self._shortage(baseline, spare=False)

    def _shortage(self, settings: Settings, *, spare: bool) -> Constraint | None:
        reason = self.memory.shortage(settings, spare=spare)
        shown = {knob: getattr(settings, knob) for knob in ("num_workers", "prefetch_factor", "batch_size")}
        return Constraint("memory", describe_knobs(shown), reason, lambda other: other == settings) if reason else None

    def _of_checks(self) -> list[Constraint]:
        constraints, passed, uneven = [], {1}, 0
        for record in self._evidence.records:
            check, workers = record.check, record.settings.num_workers
            if record.request.kind == "epochs" and (record.failure or (check and check.problem)):
                reason = check.problem if check and check.problem else "set_epoch() could not be checked."
                floor: dict[str, int] = {"persistent_workers": True}
                constraints.append(Constraint("data", _words(floor), reason, _at_least(floor), certain=bool(check)))
            if record.request.kind != "check" or not check:
                continue
            if check.shards:
                floor = {"num_workers": check.shards + 1}
                reason = f"The stream has work for only {check.shards}. Split it into more shards."
                constraints.append(Constraint("shards", _words(floor), reason, _at_least(floor)))
            if not check.problem:
                passed.add(workers)
            elif check.fails_from:
                floor = {"num_workers": check.fails_from}
                constraints.append(Constraint("data", _words(floor), check.problem, _at_least(floor), certain=True))
            else:
                uneven += 1
                covers = functools.partial(_has_workers, {workers})
                constraints.append(Constraint("data", f"num_workers = {workers}", check.problem, covers, certain=True))
        if uneven >= 4:
            covers = functools.partial(_has_workers, set(range(1, 4096)) - passed)
            constraints.append(Constraint("data", "other worker counts", "Too many counts changed the epoch.", covers))
        return constraints

    def _of_holds(self) -> list[Constraint]:
        evidence = self._evidence
        holds = {
            hold.against: hold for r in evidence.records for hold in (*r.holds, *(r.check.holds if r.check else ()))
        }
        if any(r.request.kind == "sizes" and r.failure for r in evidence.records):
            holds[LARGER_BATCHES] = Hold(LARGER_BATCHES, "It could not be checked whether batches vary in size.")
        if evidence.trusts_stream:
            holds.pop(UNPROVEN_COUNTS, None)
        return [
            Constraint("hold", hold.against, hold.reason, functools.partial(hold.covers, evidence.baseline))
            for hold in holds.values()
        ]

    @property
    def data_fault(self) -> Failure | None:
        """A failure that no setting causes, so that the untuned run would meet it too."""
        evidence = self._evidence
        failed = [(record, record.failure) for record in evidence.records if record.failure]
        own = [f for r, f in failed if r.request.kind == "trial" and r.settings == evidence.baseline and f.midway]
        errors = [failure for failure in own if failure.kind == "error" and failure.where == "load"]
        return next(iter([failure for _, failure in failed if failure.kind == "data"] + errors[1:]), None)

    def _of_no_checks(self) -> list[Constraint]:
        """Where the samples could not be read for comparison, nothing riskier than the baseline may run."""
        evidence, today = self._evidence, self._evidence.baseline
        failures = [r.failure for r in evidence.records if r.failure and r.request.kind == "inspect"]
        if evidence.reading or not failures:
            return []
        reason = f"The samples could not be read for checking: {failures[-1].message.rstrip('.')}."
        floors: list[dict[str, int]] = [{"num_workers": max(1, today.num_workers) + 1}]
        floors += [{"batch_size": (today.batch_size or 0) + 1}] * ("batch_size" in evidence.space.open_ended)
        floors += [{"persistent_workers": True}] * (evidence.workload.has_set_epoch and not today.persistent_workers)
        constraints = [Constraint("data", _words(floor), reason, _at_least(floor)) for floor in floors]
        if evidence.workload.stream and today.num_workers > 2:
            covers = functools.partial(_has_workers, set(range(2, today.num_workers)))
            constraints.append(Constraint("data", "other worker counts", reason, covers))
        return constraints

    def _of_ignored_sizes(self) -> list[Constraint]:
        """A script may ask autotune for settings, and still batch by a size of its own."""
        if not self._evidence.script or not self._evidence.probes:
            return []
        (first, usual), *others = self._evidence.probes
        if not any(s.batch_size != first.batch_size and m.batch_samples == usual.batch_samples for s, m in others):
            return []
        reason = f"The script's batches had {usual.batch_samples:g} samples, whichever size it was given."
        return [Constraint("data", "other batch sizes", reason, lambda each: each.batch_size != first.batch_size)]

    def _of_failures(self) -> list[Constraint]:
        evidence, constraints = self._evidence, []
        failed = [
            (r, r.failure) for r in evidence.records if r.failure and r.request.kind in ("probe", "trial", "check")
        ]
        for number, (record, failure) in enumerate(failed):
            settings, reason = record.settings, f"{failure.message.rstrip('.')}."
            cause = "memory" if failure.kind in EXHAUSTED else "failure"
            if record.request.kind == "check":
                # Unchecked settings may not win.
                floor = {"num_workers": checked_workers(settings, evidence.workload.stream)}
            else:
                again = [r.failure for r in evidence.records if r.request.kind == "trial" and r.settings == settings]
                # One bad sample can fail any trial, so the baseline gets a second one.
                at_once = sum(bool(each and not (each.midway and each.kind == "error")) for each in again)
                seen = (at_once > 1 or failure.kind in EXHAUSTED) and failure.kind != "ended"
                constraints.append(Constraint(cause, "", reason, settings.__eq__, certain=seen and bool(again)))
                floor = self._blamed(record, failure)
            if number >= 2 and floor.get("num_workers", 0) > 2:
                floor["num_workers"] = floor["num_workers"] // 2 + 1  # stop edging down one at a time
            if floor:
                constraints.append(Constraint(cause, _words(floor), reason, _at_least(floor)))
        return constraints

    def _blamed(self, record: Record, failure: Failure) -> dict[str, int]:
        """The values that a failure rules out, with all above them."""
        failing, evidence = record.settings, self._evidence
        if failure.kind == "ended" or (failure.kind == "error" and failure.midway):
            return {}
        if failure.kind == "gpu_memory" or (failure.where == "step" and record.request.kind == "probe"):
            smaller = any((s.batch_size or 0) < (failing.batch_size or 0) for s, _ in evidence.probes)
            return {"batch_size": failing.batch_size or 0} if smaller or failure.kind in EXHAUSTED else {}
        working = [settings for settings, _ in evidence.trials + evidence.probes]
        if failure.kind in EXHAUSTED:
            knobs = ("num_workers", "batch_size") + ("prefetch_factor",) * (failure.kind != "host_memory")
            return {knob: value for knob in knobs if (value := getattr(failing, knob))}

        def beyond(other: Settings) -> dict[str, int]:
            pairs = ((knob, getattr(failing, knob) or 0, getattr(other, knob) or 0) for knob in KNOBS)
            return {knob: value for knob, value, known in pairs if value > known}

        # What it has more of than the closest settings that work.
        floor = min(map(beyond, working), key=len, default={"num_workers": failing.num_workers})
        if "num_workers" in floor:
            return {"num_workers": floor["num_workers"]} if floor["num_workers"] else {}
        return floor

    def _of_gpu_memory(self) -> list[Constraint]:
        constraints = []
        for settings, found in self._evidence.probes:
            share, size = found.gpu_memory_share or 0, settings.batch_size or 0
            if share > _GPU_MEMORY_SPARE and size > (self._evidence.baseline.batch_size or 0):
                reason = f"The step takes {share:.0%} of the GPU's memory, which leaves too little to spare."
                constraints.append(
                    Constraint("memory", _words({"batch_size": size}), reason, _at_least({"batch_size": size}))
                )
        return constraints


def _has_workers(counts: set[int], settings: Settings) -> bool:
    return settings.num_workers in counts
