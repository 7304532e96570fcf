"""The runner whose requests a host answers. It replaces a host that has failed, ended or no longer fits."""

import dataclasses
import time
from typing import Any

from autotune.config.choices import Combination
from autotune.config.errors import ConfigError, WorkloadError, workload_error
from autotune.config.settings import Settings
from autotune.hosts.manager import GUARD, HostManager
from autotune.hosts.messages import Finish, Relaunch, SelectLoaders
from autotune.measure.records import Failure, LoaderGroup, Record, Request, Workload

_TRIES = 3
_FEW_EPOCHS = 4
GRACE = 120.0  # seconds past the budget, for a search on several nodes


class HostRunner:
    def __init__(self, hosts: HostManager, *, script: bool) -> None:
        self.hosts, self._script = hosts, script
        self._baseline_size: int | None = None
        self._brief = False
        self._sample_seconds = 0.0
        self._traced = False
        self._nodes = 1
        self.crash: Failure | None = None  # the script's first, which a shortened pass may have caused

    def start(self, until: float | None = None) -> Workload | Failure:
        self.hosts.until = until
        if isinstance(found := self._greet(), Workload):
            self._baseline_size, self._nodes = found.baseline.batch_size, found.nodes
        return found

    def focus(
        self, stage: LoaderGroup, settled: dict[str, Settings], spared: tuple[str, ...], until: float
    ) -> Workload | Failure:
        """Turn to another stage of the script."""
        hosts, focus = self.hosts, SelectLoaders(stage, settled, spared)
        self._limit(until)
        hosts.start = dataclasses.replace(hosts.start, focus=focus)
        if hosts.workload:
            hosts.launch().send(focus)
            hosts.workload = None
            if isinstance(found := self._greet(), Workload) or found.kind != "ended":
                return found
        return self._greet()

    def choose(self, combination: Combination, until: float) -> Workload | Failure:
        hosts = self.hosts
        if combination != hosts.start.combination:
            hosts.close()
            # Its loaders may have other names, and a crash was one of other code.
            hosts.start = dataclasses.replace(hosts.start, combination=combination, focus=None, may_shorten=True)
            hosts.batch_size, self.crash = hosts.batch_size and self._baseline_size, None
        self._limit(until)
        try:
            return self._greet()
        except ConfigError as error:  # of this value alone, as today's has run
            return Failure("config", str(error), where="setup")

    def run(self, request: Request, until: float | None = None) -> Record:
        began = time.monotonic()
        self._limit(until)
        for attempt in range(_TRIES):
            failure = (record := self._attempt(request)).failure
            if not (self._script and failure and self._is_worth_another(request, failure)):
                break
            if failure.kind == "ended":
                if attempt == _TRIES - 1:
                    raise WorkloadError("The script ends too soon to be measured. Give it more epochs or steps.")
                self._brief |= attempt > 0 or 0 < self.hosts.passes <= _FEW_EPOCHS
        self.recall(record)
        seconds, start = time.monotonic() - began, self.hosts.start
        return dataclasses.replace(
            record, request=request, seconds=seconds, drawn=start.drawn, combination=start.combination
        )

    def recall(self, record: Record) -> None:
        """Take from a record what later hosts and the watchdog need."""
        if record.reading:
            self._sample_seconds = record.reading.cpu + record.reading.blocked
        self.hosts.start = dataclasses.replace(self.hosts.start, drawn=max(self.hosts.start.drawn, record.drawn))

    def expect(self, request: Request) -> None:
        """Tell the watchdog how long this request's batches may take."""
        self.hosts.patience.load_seconds = self._sample_seconds * (request.settings.batch_size or 1)
        self.hosts.patience.workers = max(1, request.settings.num_workers)

    def _limit(self, until: float | None) -> None:
        # The other nodes get their result through the running job, so there a request is left to finish.
        self.hosts.until = until and until + GRACE * (self._nodes > 1)

    def _greet(self) -> Workload | Failure:
        is_new = self.hosts.workload is None
        found = self.hosts.greet()
        if is_new and isinstance(found, Workload):
            self._traced = found.traced
        return found

    def _is_worth_another(self, request: Request, failure: Failure) -> bool:
        if failure.kind == "ended":
            self.hosts.say("The script ended; starting it again. More epochs would spare these starts.")
            return True
        is_its_own = self.hosts.batch_size in (None, self._baseline_size)
        if not (failure.kind == "error" and failure.where == "step" and is_its_own):
            return False
        if self.crash:
            if request.kind == "probe":  # it may only be unable to bear the same batches again
                return False
            raise workload_error("The script crashed", failure)
        self.crash = failure
        self.hosts.start = dataclasses.replace(self.hosts.start, may_shorten=False)
        self.hosts.say(f"The script crashed ({failure.message}); starting it again, with every pass at full length.")
        return request.kind != "survey"

    def _attempt(self, request: Request) -> Record:
        hosts = self.hosts
        self.expect(request)
        if self._traced and (request.settings.num_workers or request.kind not in ("trial", "survey")):
            hosts.close()
        is_first_stage = not (hosts.start.focus and hosts.start.focus.settled)
        if self._script and is_first_stage and request.kind in ("probe", "trial", "survey"):
            # A script derives other things from its batch size, so it is started with it.
            size = request.settings.batch_size
            hosts.batch_size = hosts.batch_size and size if size == self._baseline_size else size
        for _ in range(_TRIES):
            if isinstance(found := self._greet(), Failure):
                return Record(request, failure=found)
            if {size or self._baseline_size for size in hosts.sizes_in_job} == {
                hosts.batch_size or self._baseline_size
            }:
                break
            hosts.launch().send(Relaunch(hosts.batch_size))
            hosts.receive("relaunch")
            hosts.close()
        hosts.launch().send(dataclasses.replace(request, brief=self._brief))
        topic, content = hosts.receive("record")
        if topic == "record":
            record: Record = content
            self._traced = record.traced
            if hosts.guard:
                hosts.guard.progressed()
            return record
        if content.kind == GUARD:
            return self._attempt(request)
        return Record(request, failure=content)


_MOST_FAILURES = 8


def announce_result(runner: HostRunner, outcome: Any) -> None:
    """Hand the result to the other nodes."""
    runner.hosts.until = time.monotonic() + GRACE
    for _ in range(2):  # the script may have ended since its last answer
        if isinstance(runner.hosts.greet(), Failure):
            return
        runner.hosts.launch().send(Finish(outcome))
        if runner.hosts.receive("finished")[0] == "finished":
            return


def follow_leader(runner: HostRunner) -> Any:
    """Serve another node's driver, until its result comes."""
    hosts, failures = runner.hosts, 0
    hosts.until = max(hosts.until or 0, time.monotonic()) + 2 * GRACE
    while True:
        if isinstance(greeting := hosts.greet(), Failure):
            raise workload_error("The node that leads the search has stopped", greeting)
        topic, content = hosts.receive("finished", "relaunch", "record")
        if topic == "finished":
            hosts.receive()  # the leader ends the job, once it knows that we have the result
            return content.outcome
        if topic == "record":
            failures = 0
            runner.expect(content.request)
            hosts.say(f"Measured {content.request.purpose or content.request.kind}.")
        elif topic == "relaunch":
            hosts.batch_size = content.batch_size
            hosts.receive()
        elif (failures := failures + 1) == _MOST_FAILURES:
            raise workload_error("This node's ranks keep failing", content)
