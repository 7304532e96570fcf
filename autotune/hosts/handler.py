"""Answer a search's requests on one feed group, from underneath the loop that reads it."""

import dataclasses
from collections.abc import Callable, Generator, Iterator
from typing import Any

from autotune.config.settings import Settings
from autotune.loading.fingerprints import loading_state
from autotune.measure.cache_costs import merge_cache_costs
from autotune.measure.failures import failure_from
from autotune.measure.feed import Feed
from autotune.measure.feed_group import FeedGroup
from autotune.measure.records import Constraint, Failure, Record, Request, SampleCosts
from autotune.measure.timeline import Meter
from autotune.measure.trials import TrialTimer
from autotune.safety.changes import ScriptChanges
from autotune.safety.checks.batches import read_first_batches
from autotune.safety.checks.checker import DataChecker, merge_checks
from autotune.safety.checks.workers import JobFailed
from autotune.safety.policy import PINNING

_MAX_STEPS = 4  # to get past an epoch's end

Answer = Generator[None, None, Record]


class RequestHandler:
    """Answers requests. An answer is a generator, because the loop that it measures is the caller's.

    The caller resumes it each time that the loop asks for a batch, and throws into it whatever loading raises.
    """

    def __init__(
        self,
        group: FeedGroup,
        meter: Meter,
        set_phase: Callable[[str], None],
        *,
        may_shorten: bool,
        own_loop: bool = False,
    ) -> None:
        self.group, self._set_phase = group, set_phase
        self.has_loading_state = False  # loading in this process has left something that workers would inherit
        self._timer = TrialTimer(group, meter, set_phase, may_shorten, own_loop)
        self._checkers = {feed: _checker(feed, group.baseline) for feed in group.feeds}
        self._changes = ScriptChanges(group)
        self._loads_here = True  # since the last request began, loading itself may have changed the datasets

    def answer(self, request: Request) -> Answer:
        """Carry a request out, and return its record. A failure of loading becomes the record's failure."""
        group = self.group
        group.stop()
        self._changes.look(is_scripts_doing=not self._loads_here)
        is_timed, batches = request.kind in ("probe", "trial"), group.lead.batches
        is_alone = is_timed and not request.settings.num_workers
        self._loads_here = is_alone or (self._loads_here and not is_timed)
        before = loading_state(*group.loaders) if is_alone and not self.has_loading_state else None
        try:
            if is_timed:
                record = Record(request, measurement=(yield from self._timer.measure(request)))
            else:
                record = self._read(request)
            if request.kind == "probe" and not group.ending:
                self._changes.look(is_scripts_doing=not is_alone)
                yield from self._watch_one_step()
        except Exception as error:
            is_midway = request.kind == "trial" and group.lead.batches - batches > 2 * request.settings.num_workers + 2
            record = Record(request, failure=self._diagnose_error(error, is_midway))
        for feed in group.feeds:
            feed.on_batch, feed.failed = None, []
        if before is not None and len(group.loaders) == len(group.feeds):
            self.has_loading_state = loading_state(*group.loaders) != before
        samples_read = group.lead.context.samples_read + group.lead.samples_read
        against_pinning = (Constraint(PINNING, feed.pinning.refusal) for feed in group.feeds if feed.pinning.refusal)
        constraints = (*self._changes.constraints.values(), *against_pinning)
        return dataclasses.replace(
            record, samples_read=samples_read, has_loading_state=self.has_loading_state, constraints=constraints
        )

    def _watch_one_step(self) -> Iterator[None]:
        """Look at the datasets around one step in the middle of an epoch, to see whether the script changes them."""
        for _ in range(_MAX_STEPS):
            yield
            if self._changes.look(is_scripts_doing=True) or self.group.ending:
                return

    def _diagnose_error(self, error: Exception, is_midway: bool) -> Failure:
        """Make a failure of an error in loading. If a sample also fails on its own, the data is at fault."""
        failure = dataclasses.replace(failure_from(error, "load"), midway=is_midway)
        if failure.kind != "error":
            return failure
        self.group.stop()
        self._set_phase("first sample")
        for feed, checker in self._checkers.items():
            if not (indices := feed.failed or (isinstance(error, JobFailed) and not feed.stream and error.indices)):
                continue
            if (alone := checker.failing_sample(indices)) and alone.indices:
                message = f"sample {alone.indices[0]!r} of {type(feed.loader.dataset).__name__} raises"
                details = failure_from(alone, "load").details.partition(": ")[2]
                return Failure("data", f"{message} {details.splitlines()[-1][:300]}", details)
            if feed.failed:
                failure = dataclasses.replace(failure, details=f"{failure.details}\n\nThe batch's samples: {indices}")
        return failure

    def _read(self, request: Request) -> Record:
        """Answer a request that needs no timing of the loop."""
        self._set_phase("first sample")
        checkers = [each for feed, each in self._checkers.items() if feed.loader is not None]
        if request.kind == "inspect":
            costs = _sum_costs([checker.inspect(is_profiled=True) for checker in checkers])
            self._timer.epoch_samples = costs.epoch_samples or self._timer.epoch_samples
            infos = zip(self._checkers.items(), self.group.loader_group.loaders, strict=True)
            found = [
                each.gather(trains=info.id.has_gradients) for (feed, each), info in infos if feed.loader is not None
            ]
            return Record(request, sample_costs=costs, check=merge_checks(found))
        if request.kind == "batches":
            each_loader = [read_first_batches(each.reader, twice=request.twice) for each in checkers]
            return Record(request, sample_batches=tuple(map(_interleave, zip(*each_loader, strict=True))))
        if request.kind == "check":
            return Record(request, check=merge_checks([each.check(request.settings) for each in checkers]))
        if request.kind == "cache":
            return Record(request, cache_costs=merge_cache_costs([each.cache_costs() for each in checkers]))
        if request.kind == "boosts":
            return Record(request, check=merge_checks([each.check_boosts(request.settings) for each in checkers]))
        check = DataChecker.check_sizes if request.kind == "sizes" else DataChecker.check_epochs
        return Record(request, check=merge_checks(list(map(check, checkers))))


def _checker(feed: Feed, baseline: Settings) -> DataChecker:
    return DataChecker(lambda: feed.loader, feed.heartbeat, feed.take_unread_indices, baseline)


def _interleave(all_costs: tuple[list[dict[str, Any]], ...]) -> list[dict[str, Any]]:
    """Merge the batches of loaders that are read together, in the order in which the loop gets them."""
    return [batch for batches in zip(*all_costs, strict=False) for batch in batches]


def _sum_costs(all_costs: list[SampleCosts]) -> SampleCosts:
    """Add up the costs of loaders that are read together."""
    fields = ("cpu", "blocked", "cached_cpu", "cached_blocked", "read_bytes", "sample_bytes")
    sums: dict[str, Any] = {name: sum(getattr(costs, name) for costs in all_costs) for name in fields}
    profiled = sorted((each for each in all_costs if each.breakdown), key=lambda costs: -costs.cpu)
    breakdowns = [each.breakdown for each in profiled if each.breakdown]
    hotspots = tuple(spot for each in breakdowns for spot in each.hotspots)
    breakdown = dataclasses.replace(breakdowns[0], hotspots=hotspots) if breakdowns else None
    again = sum(each.cpu + each.blocked if each.memoized is None else each.memoized for each in all_costs)
    memoized = again if any(each.memoized is not None for each in all_costs) else None
    memo_is_random = any(each.memo_is_random and each.memoized is not None for each in all_costs)
    return dataclasses.replace(
        all_costs[0], breakdown=breakdown, memoized=memoized, memo_is_random=memo_is_random, **sums
    )
