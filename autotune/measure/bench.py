"""Answer a search's requests on one group of feeds, underneath the loop that reads them."""

import dataclasses
from collections.abc import Callable, Generator

from autotune.measure import state
from autotune.measure.check.checker import Checker
from autotune.measure.failures import failure_from
from autotune.measure.group import Group
from autotune.measure.meter import Meter
from autotune.measure.timing import Timer
from autotune.records import DataCheck, Reading, Record, Request

Answer = Generator[None, None, Record]


class Bench:
    """An answer is a generator. It is resumed each time that the loop comes back, and is thrown what loading raises."""

    def __init__(
        self, group: Group, meter: Meter, tell: Callable[[str], None], *, may_shorten: bool, own_loop: bool = False
    ) -> None:
        self.group, self._tell = group, tell
        self.traced = False  # loading in this process has left something that workers would inherit
        self._timer = Timer(group, meter, tell, may_shorten, own_loop)
        self._checkers = [Checker(feed) for feed in group.feeds]

    def answer(self, request: Request) -> Answer:
        group = self.group
        group.stop()
        is_timed = request.kind in ("probe", "trial")
        watches = is_timed and not request.settings.num_workers and not self.traced
        before = state.trace(*group.loaders) if watches else None
        try:
            if is_timed:
                timed = self._timer.probe if request.kind == "probe" else self._timer.trial
                record = Record(request, measurement=(yield from timed(request)))
            else:
                record = self._read(request)
        except Exception as error:
            record = Record(request, failure=failure_from(error, "load"))
        for feed in group.feeds:
            feed.tap = None
        if watches and len(group.loaders) == len(group.feeds):
            self.traced = state.trace(*group.loaders) != before
        return dataclasses.replace(record, drawn=group.lead.source.drawn + group.lead.drawn, traced=self.traced)

    def _read(self, request: Request) -> Record:
        self._tell("first sample")
        checkers = [
            each for each, feed in zip(self._checkers, self.group.feeds, strict=True) if feed.loader is not None
        ]
        if request.kind == "inspect":
            reading = _summed([checker.inspect() for checker in checkers])
            self._timer.epoch_samples = reading.epoch_samples or self._timer.epoch_samples
            return Record(request, reading=reading)
        checks = [each.check(request.settings) if request.kind == "check" else each.check_epochs() for each in checkers]
        return Record(request, check=worst(checks))


def worst(checks: list[DataCheck]) -> DataCheck:
    return min(checks, key=lambda check: (check.problem is None, check.shards or 2**31, not check.unchecked))


def _summed(readings: list[Reading]) -> Reading:
    costs = ("cpu", "blocked", "cached_cpu", "cached_blocked", "read_bytes", "sample_bytes")
    sums = {name: sum(getattr(reading, name) for reading in readings) for name in costs}
    dearest = max(readings, key=lambda reading: reading.cpu)
    return dataclasses.replace(readings[0], functions=dearest.functions, **sums)
