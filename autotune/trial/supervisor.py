"""Get each request answered, replacing the host when it fails, ends or no longer fits."""

import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autotune.config import Config
from autotune.errors import ConfigError, WorkloadError
from autotune.runners.guard.guard import Guard
from autotune.runners.guard.policy import is_off
from autotune.trial.launch import expanded_command
from autotune.trial.messages import Failure, Finish, Record, Relaunch, Request, Workload
from autotune.trial.process import HostProcess
from autotune.trial.watchdog import Patience

_FOLLOWER_TRIES = 8
_GUARD = "guard"  # a kind of failure that is never recorded: the host is started again


class Supervisor:
    def __init__(
        self, config: Config, log: Path, *, ranks: int, seed: int, deadline: float, say: Callable[[str], None]
    ) -> None:
        self._config, self._log, self._ranks, self._seed = config, log, ranks, seed
        self._deadline, self._say = deadline, say
        self._patience = Patience(config.timeout)
        self._host: HostProcess | None = None
        self._guard = None if is_off(config) else Guard(config, expanded_command(config))
        self._greeted = False
        self._batch_size: int | None = config.fixed.get("batch_size") if config.command else None
        self._sizes_in_job: set[int | None] = set()
        self._loader: str | None = None
        self._script_batches: int | None = None
        self._sample_seconds = 0.0
        self.drawn = 0
        self.leads: bool | None = None
        self.traced = False  # loading in the host has left something that workers would inherit

    def launch(self) -> HostProcess:
        """Start a host without waiting for it."""
        if self._host is None:
            self._host = HostProcess(
                self._config,
                self._log,
                ranks=self._ranks,
                batch_size=self._batch_size,
                patience=self._patience,
                deadline=self._deadline,
                policy=self._guard.policy if self._guard else None,
                seed=self._seed,
                drawn=self.drawn,
                leads=self.leads,
                loader=self._loader,
            )
            self._greeted, self.traced = False, False
        return self._host

    def close(self) -> None:
        host, self._host = self._host, None
        if host:
            host.close()
            if self._guard:
                self._guard.take_note(host.report, host.output())

    @property
    def notes(self) -> list[str]:
        """What the file guard has to say of the hosts that have stopped."""
        return self._guard.notes if self._guard else []

    def start(self) -> Workload:
        """Wait for the first host. Raises if the workload cannot be set up."""
        greeting = self._greet()
        if isinstance(greeting, Failure):
            raise workload_error("The workload could not be set up", greeting)
        self._baseline_size = greeting.baseline.batch_size
        return greeting

    def run(self, request: Request) -> Record:
        began = time.monotonic()
        record = self._attempt(request)
        for _ in range(2):
            # A script may simply have reached its last step.
            if not (self._config.command and record.failure and record.failure.kind == "ended"):
                break
            self._say("The script ended; starting it again.")
            fresh = self._script_batches is not None
            record = self._attempt(request)
            if fresh and record.failure:
                break
        self.recall(record)
        return dataclasses.replace(record, request=request, seconds=time.monotonic() - began, drawn=self.drawn)

    def recall(self, record: Record) -> None:
        """Take from a record what later hosts and the watchdog need."""
        if record.reading:
            self._sample_seconds = record.reading.cpu + record.reading.blocked
        self.drawn = max(self.drawn, record.drawn)

    def finish(self, outcome: Any) -> None:
        """Hand the result to the other nodes."""
        if self._host or not isinstance(self._greet(), Failure):
            self.launch().send(Finish(outcome))
            self._await("finished")

    def follow(self) -> Any:
        """Keep this node's ranks running for another node's driver, until its result comes."""
        failures = 0
        while True:
            if self._host is None and isinstance(greeting := self._greet(), Failure):
                raise workload_error("The node that leads the search has stopped", greeting)
            topic, content = self._await("finished", "relaunch", "record")
            if topic == "finished":
                self._await("nothing")  # the leader ends the job, once it knows that we have the result
                return content
            if topic == "record":
                failures = 0
                self._note(content.request)
                self._say(f"Measured {content.request.purpose or content.request.kind}.")
            elif topic == "relaunch":
                self._batch_size = content
                self._await("nothing")
            elif topic == "failure" and (failures := failures + 1) == _FOLLOWER_TRIES:
                raise workload_error("This node's ranks keep failing", content)

    def _await(self, *topics: str) -> tuple[str, Any]:
        while True:
            topic, content = self.launch().receive()
            if topic == "failure":
                content = self._examine(content)
            elif topic == "fed":
                self._fed = content
            elif topic == "candidate":
                self._candidate = content
            if topic == "failure" or topic in topics:
                return topic, content

    def _examine(self, failure: Failure) -> Failure:
        """The failure of the host that has just been closed, unless the file guard caused it."""
        host, self._host = self.launch(), None
        if failure.kind == "config":
            raise ConfigError(failure.message)
        if not self._guard:
            return failure
        error = failure.details or failure.message if failure.kind in ("error", "crash") else ""
        if reason := self._guard.explain(host.report, host.output(), error):
            self._say(f"{reason}; starting it again.")
            return Failure(_GUARD, reason)
        return failure

    def _greet(self) -> Workload | Failure:
        self._fed, self._candidate = 0, None
        topic, content = self._await("hello")
        if topic == "failure":
            failure: Failure = content
            if failure.kind == _GUARD:
                return self._greet()
            if failure.kind != "ended" or not self._config.command:
                return failure
            if self._candidate and not self._loader:
                self._say("The script never called backward(); starting it again to take its busiest loader.")
                self._loader = self._candidate
                return self._greet()
            return dataclasses.replace(failure, message="the script ended without iterating a torch DataLoader")
        workload: Workload = content[0]
        self.leads, self.traced, self._sizes_in_job = content[1:]
        self._loader, self._greeted = workload.loader, True
        self.launch().watchdog.enter("running")
        return workload

    def _note(self, request: Request) -> None:
        self._patience.load_seconds = self._sample_seconds * (request.settings.batch_size or 1)
        self._patience.workers = max(1, request.settings.num_workers)

    def _attempt(self, request: Request) -> Record:
        self._note(request)
        if self.traced and (request.settings.num_workers or request.kind != "trial"):
            self.close()
        if self._config.command and request.kind in ("probe", "trial"):
            # A script derives other things from its batch size, so it is started with it.
            size = request.settings.batch_size
            self._batch_size = self._batch_size and size if size == self._baseline_size else size
        for _ in range(3):
            if (self._host is None or not self._greeted) and isinstance(greeting := self._greet(), Failure):
                return Record(request, failure=greeting)
            if {size or self._baseline_size for size in self._sizes_in_job} == {
                self._batch_size or self._baseline_size
            }:
                break
            self.launch().send(Relaunch(self._batch_size))
            self._await("relaunch")
            self.close()
        host, fed_before = self.launch(), self._fed
        host.watchdog.enter("running")
        host.send(dataclasses.replace(request, max_batches=self._script_batches))
        topic, content = self._await("record")
        if topic == "record":
            record: Record = content
            self.traced = record.traced
            if self._guard:
                self._guard.progressed()
            return record
        if content.kind == _GUARD:
            return self._attempt(request)
        if content.kind == "ended" and self._fed and (not fed_before or self._script_batches is None):
            self._script_batches = max(2, self._fed * 3 // 4 - 4)
        return Record(request, failure=content)


def workload_error(summary: str, failure: Failure) -> WorkloadError:
    details = f"\n\n{failure.details}" if failure.details else ""
    return WorkloadError(f"{summary}: {failure.message.rstrip('.')}.{details}")
