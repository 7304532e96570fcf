"""Answer the driver underneath a script's own loop, each time that the loop comes for a batch."""

import dataclasses
import threading
from collections.abc import Callable

from autotune.measure.bench import Answer, Bench
from autotune.measure.group import Group
from autotune.records import Request
from autotune.runners.inside.line import Line
from autotune.runners.messages import Focus


class Serving:
    def __init__(
        self, line: Line, survey: Callable[[Request, Group], Answer], refocus: Callable[[Focus], None]
    ) -> None:
        self.line, self._survey, self._refocus = line, survey, refocus
        self.bench: Bench | None = None
        self._answer: Answer | None = None
        self.lock = threading.RLock()  # a loader may be read on a thread of its own

    def attach(self, bench: Bench) -> None:
        self.bench, self.line.turns = bench, 0
        if self.line.world == 1:
            bench.group.stop()
        self.line.post(dataclasses.replace(bench.group.workload(), traced=bench.traced))

    def turn(self, *, leads: bool, error: Exception | None = None) -> None:
        """The loop is about to start a pass or take a batch: of the stage's first loader, if it `leads`.

        Only then does a request begin. `error` is what loading has just raised.
        """
        with self.lock:
            if not (bench := self.bench):
                return
            bench.group.asking = leads
            if self._answer:
                self._resume(bench, error)
            elif error:
                raise error
            while leads and not self._answer:
                if (message := self.line.next(idle=bench.group.idle)) is None:
                    return
                if isinstance(message, Focus):
                    self.bench = None
                    self._refocus(message)
                    return
                self._answer = self._survey(message, bench.group) if message.kind == "survey" else bench.answer(message)
                self._resume(bench, None)
            self.line.turns += leads

    def _resume(self, bench: Bench, error: Exception | None) -> None:
        assert self._answer
        try:
            self._answer.throw(error) if error else next(self._answer)
        except StopIteration as done:
            self._answer = None
            self.line.post(done.value)
            if self.line.world == 1:
                bench.group.stop()
