"""Answer a search's requests on one group of feeds, underneath the loop that reads them."""

import dataclasses
from collections.abc import Callable, Generator, Iterator
from typing import Any

from autotune.config.settings import Settings
from autotune.loading.fingerprints import loading_state
from autotune.measure.failures import failure_from
from autotune.measure.feed import Feed
from autotune.measure.feed_group import FeedGroup
from autotune.measure.meter import Meter
from autotune.measure.records import DataCheck, Failure, Record, Request, SampleCosts
from autotune.measure.trials import TrialTimer
from autotune.safety.changes import Changes
from autotune.safety.checks.batches import specimens_of
from autotune.safety.checks.checker import DataChecker
from autotune.safety.checks.workers import JobFailed

_MOST_STEPS = 4  # to get past an epoch's end

Answer = Generator[None, None, Record]


class RequestHandler:
    """An answer is a generator. It is resumed each time that the loop comes back, and is thrown what loading raises."""

    def __init__(
        self, group: FeedGroup, meter: Meter, tell: Callable[[str], None], *, may_shorten: bool, own_loop: bool = False
    ) -> None:
        self.group, self._tell = group, tell
        self.traced = False  # loading in this process has left something that workers would inherit
        self._timer = TrialTimer(group, meter, tell, may_shorten, own_loop)
        self._checkers = {feed: _checker(feed, group.baseline) for feed in group.feeds}
        self._changes = Changes(group)
        self._loads_here = True  # since the last request began, loading itself may have changed the datasets

    def answer(self, request: Request) -> Answer:
        group = self.group
        group.stop()
        self._changes.forget() if self._loads_here else self._changes.look()
        is_timed, batches = request.kind in ("probe", "trial"), group.lead.batches
        is_alone = is_timed and not request.settings.num_workers
        self._loads_here = is_alone or (self._loads_here and not is_timed)
        before = loading_state(*group.loaders) if is_alone and not self.traced else None
        try:
            if is_timed:
                timed = self._timer.probe if request.kind == "probe" else self._timer.trial
                record = Record(request, measurement=(yield from timed(request)))
            else:
                record = self._read(request)
            if request.kind == "probe" and not group.ending:
                self._changes.forget() if is_alone else self._changes.look()
                yield from self._watch_one_step()
        except Exception as error:
            is_midway = request.kind == "trial" and group.lead.batches - batches > 2 * request.settings.num_workers + 2
            record = Record(request, failure=self._examined(error, is_midway))
        for feed in group.feeds:
            feed.tap, feed.failed = None, []
        if before is not None and len(group.loaders) == len(group.feeds):
            self.traced = loading_state(*group.loaders) != before
        drawn, holds = group.lead.source.drawn + group.lead.drawn, tuple(self._changes.holds.values())
        return dataclasses.replace(record, drawn=drawn, traced=self.traced, holds=holds)

    def _watch_one_step(self) -> Iterator[None]:
        """What changes in it changes during an epoch. A longer stretch, or an epoch's last step, cannot show that."""
        for _ in range(_MOST_STEPS):
            yield
            if self._changes.look() or self.group.ending:
                return

    def _examined(self, error: Exception, is_midway: bool) -> Failure:
        """A sample that also fails on its own is a fault of the data, and not of the settings."""
        failure = dataclasses.replace(failure_from(error, "load"), midway=is_midway)
        if failure.kind != "error":
            return failure
        self.group.stop()
        self._tell("first sample")
        for feed, checker in self._checkers.items():
            if not (keys := feed.failed or (isinstance(error, JobFailed) and not feed.stream and error.keys)):
                continue
            if (alone := checker.failing_sample(keys)) and alone.keys:
                message = f"sample {alone.keys[0]!r} of {type(feed.loader.dataset).__name__} raises"
                details = failure_from(alone, "load").details.partition(": ")[2]
                return Failure("data", f"{message} {details.splitlines()[-1][:300]}", details)
            if feed.failed:
                failure = dataclasses.replace(failure, details=f"{failure.details}\n\nThe batch's samples: {keys}")
        return failure

    def _read(self, request: Request) -> Record:
        self._tell("first sample")
        checkers = [each for feed, each in self._checkers.items() if feed.loader is not None]
        if request.kind == "inspect":
            reading = _summed([checker.inspect(is_profiled=True) for checker in checkers])
            self._timer.epoch_samples = reading.epoch_samples or self._timer.epoch_samples
            return Record(request, reading=reading)
        if request.kind == "specimens":
            each_loader = [specimens_of(each.reference, twice=request.twice) for each in checkers]
            return Record(request, specimens=tuple(map(_in_turn, zip(*each_loader, strict=True))))
        if request.kind == "check":
            return Record(request, check=merge_checks([each.check(request.settings) for each in checkers]))
        if request.kind == "boosts":
            return Record(request, check=merge_checks([each.check_boosts(request.settings) for each in checkers]))
        check = DataChecker.check_sizes if request.kind == "sizes" else DataChecker.check_epochs
        return Record(request, check=merge_checks(list(map(check, checkers))))


def _checker(feed: Feed, baseline: Settings) -> DataChecker:
    return DataChecker(lambda: feed.loader, feed.workspace, feed.unread_keys, baseline)


def merge_checks(checks: list[DataCheck]) -> DataCheck:
    """The worst of several loaders' or ranks' checks, with all that any of them holds back."""
    worst = min(checks, key=lambda check: (check.problem is None, check.shards or 2**31, not check.unchecked))
    holds = tuple(dict.fromkeys(hold for check in checks for hold in check.holds))
    return dataclasses.replace(worst, holds=holds, reseed=any(check.reseed for check in checks))


def _in_turn(readings: tuple[list[dict[str, Any]], ...]) -> list[dict[str, Any]]:
    """The batches of loaders that are read together, as the loop gets them."""
    return [batch for batches in zip(*readings, strict=False) for batch in batches]


def _summed(readings: list[SampleCosts]) -> SampleCosts:
    costs = ("cpu", "blocked", "cached_cpu", "cached_blocked", "read_bytes", "sample_bytes")
    sums = {name: sum(getattr(reading, name) for reading in readings) for name in costs}
    profiled = sorted((each for each in readings if each.breakdown), key=lambda reading: -reading.cpu)
    breakdowns = [each.breakdown for each in profiled if each.breakdown]
    spots = tuple(spot for each in breakdowns for spot in each.spots)
    breakdown = dataclasses.replace(breakdowns[0], spots=spots) if breakdowns else None
    again = sum(each.cpu + each.blocked if each.kept is None else each.kept for each in readings)
    kept = again if any(each.kept is not None for each in readings) else None
    return dataclasses.replace(readings[0], breakdown=breakdown, kept=kept, **sums)
