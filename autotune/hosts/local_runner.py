"""The runner for objects in this process: the built-in training loop."""

import dataclasses
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from autotune.config.errors import ConfigError
from autotune.config.knobs import KNOBS
from autotune.hosts.handler import Answer, RequestHandler
from autotune.loading.engines import Build
from autotune.loading.registry import LoaderRegistry
from autotune.measure.feed import Feed, FeedContext
from autotune.measure.feed_group import FeedGroup
from autotune.measure.records import Failure, LoaderGroup, Record, Request, Workload

_NOTHING = object()
_IN_PLACE = KNOBS.keys() - {"batch_size"}


class EmptyLoader(ConfigError):
    def __init__(self) -> None:
        super().__init__("the loader gives no batches. Is the dataset empty, or smaller than one batch with drop_last?")


class LocalRunner:
    """Feeds `step` from `loader`. With `build`, each trial's loader is made anew, and so can have another batch size.

    Nothing here survives a crash or ends a hang; a host gives that. What `step` raises reaches the caller.
    """

    def __init__(
        self,
        loader: Any,
        step: Callable[[Any], object],
        source: FeedContext,
        *,
        build: Build | None = None,
        tunable: Collection[str] = _IN_PLACE,
        given: Mapping[str, Any] | None = None,
        tell: Callable[[str], None] = lambda phase: None,
    ) -> None:
        self._loader, self._step, signs = loader, step, LoaderRegistry().of(loader)
        self._feed = Feed(signs.name, source, build)
        self._feed.bind(loader)
        self._feed.postponed = source.drawn
        self._epoch = self._feed.begin(idle=True)
        self.group = FeedGroup([self._feed], LoaderGroup((signs,)), tunable, given)
        self._bench = RequestHandler(self.group, source.meter, tell, may_shorten=True, own_loop=True)
        self.steps = 0

    def start(self) -> Workload:
        return self.group.workload()

    def run(self, request: Request, until: float | None = None) -> Record:
        """The workers go on running, until the next request or `close`."""
        began, answer = time.monotonic(), self._bench.answer(request)
        record = _resume(answer)
        while record is None:
            if until is not None and time.monotonic() > until:
                return Record(request, failure=Failure("budget", "the budget ran out"))
            try:
                batch = self._fetch()
            except Exception as error:
                record = _resume(answer, error)
            else:
                self._take(batch)
                record = _resume(answer)
        return dataclasses.replace(record, seconds=time.monotonic() - began)

    def step_once(self) -> None:
        """Take a step that is not measured."""
        while (batch := self._fetch()) is _NOTHING:
            pass
        self._take(batch)

    def close(self) -> None:
        self.group.stop()

    def _fetch(self) -> Any:
        """The next batch, or nothing at an epoch's end and at its start."""
        if self._epoch.ended:
            self._epoch = self._feed.begin()
            return _NOTHING
        batch = next(self._epoch, _NOTHING)
        if batch is _NOTHING and not self._epoch.count:
            raise EmptyLoader
        return batch

    def _take(self, batch: Any) -> None:
        if batch is not _NOTHING:
            self.steps += 1
            self._step(batch)


def _resume(answer: Answer, error: Exception | None = None) -> Record | None:
    try:
        answer.throw(error) if error else next(answer)
    except StopIteration as done:
        record: Record = done.value
        return record
    return None
