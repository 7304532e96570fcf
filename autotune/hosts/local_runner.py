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
_WITHOUT_REBUILDING = KNOBS.keys() - {"batch_size"}


class EmptyLoader(ConfigError):
    """The loader's epoch has no batch."""

    def __init__(self) -> None:
        super().__init__("the loader gives no batches. Is the dataset empty, or smaller than one batch with drop_last?")


class LocalRunner:
    """Answers requests by feeding `step` from `loader`, in this process.

    With `build`, each trial's loader is made anew, and so can have another batch size. Nothing here survives a crash or
    ends a hang, which takes a host. What `step` raises reaches the caller.
    """

    def __init__(
        self,
        loader: Any,
        step: Callable[[Any], object],
        context: FeedContext,
        *,
        build: Build | None = None,
        tunable: Collection[str] = _WITHOUT_REBUILDING,
        given: Mapping[str, Any] | None = None,
        set_phase: Callable[[str], None] = lambda phase: None,
    ) -> None:
        self._loader, self._step, info = loader, step, LoaderRegistry().identify(loader)
        self._feed = Feed(info.name, context, build)
        self._feed.bind(loader)
        self._feed.postponed = context.samples_read
        self._epoch = self._feed.begin(idle=True)
        self.group = FeedGroup([self._feed], LoaderGroup((info,)), tunable, given)
        self._handler = RequestHandler(self.group, context.meter, set_phase, may_shorten=True, own_loop=True)
        self.steps = 0

    def start(self) -> Workload:
        """Return the description of the workload."""
        return self.group.workload()

    def run(self, request: Request, until: float | None = None) -> Record:
        """Answer a request. The workers go on running until the next request or `close`."""
        began, answer = time.monotonic(), self._handler.answer(request)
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
        """Take one step that is not measured."""
        while (batch := self._fetch()) is _NOTHING:
            pass
        self._take(batch)

    def close(self) -> None:
        self.group.stop()

    def _fetch(self) -> Any:
        """Return the next batch, or `_NOTHING` at an epoch's end and at its start."""
        if self._epoch.ended:
            self._epoch = self._feed.begin()
            return _NOTHING
        batch = next(self._epoch, _NOTHING)
        if batch is _NOTHING and not self._epoch.count:
            raise EmptyLoader
        return batch

    def _take(self, batch: Any) -> None:
        """Run the training step on a batch."""
        if batch is not _NOTHING:
            self.steps += 1
            self._step(batch)


def _resume(answer: Answer, error: Exception | None = None) -> Record | None:
    """Resume an answer, with an error from loading if there was one. Returns its record once it is done."""
    try:
        answer.throw(error) if error else next(answer)
    except StopIteration as done:
        record: Record = done.value
        return record
    return None
