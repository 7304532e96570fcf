"""The runner whose requests a host answers. It replaces a host that has failed, has ended, or no longer fits."""

import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autotune.config.choices import Combination
from autotune.config.errors import ConfigError, WorkloadError, workload_error
from autotune.config.train_config import Config
from autotune.guard.driver import FileGuard
from autotune.guard.planner import is_guard_off
from autotune.hosts.launch import expanded_command
from autotune.hosts.messages import Finish, HostSetup, Relaunch, SelectLoaders
from autotune.hosts.process import HostProcess
from autotune.hosts.watchdog import UNSEEN_LOAD_SECONDS, HangLimits
from autotune.measure.records import Failure, Record, Request, Workload

GUARD_RESTART = "guard"  # the kind of failure after which the guard wants another start. It is never recorded
_TRIES = 3
_FEW_EPOCHS = 4
GRACE = 120.0  # seconds past the budget, for a search on several nodes


class HostManager:
    """Owns the present host of a search, and what each new one is started with."""

    def __init__(self, config: Config, log: Path, ranks: int, seed: int, say: Callable[[str], None]) -> None:
        self._config, self._log, self._ranks, self.say = config, log, ranks, say
        self.hang_limits = HangLimits(config.timeout)
        self.guard = (
            None if is_guard_off(config) else FileGuard(config, [*expanded_command(config), *_choice_texts(config)])
        )
        # What the next host is started with.
        self.setup = HostSetup(seed)
        self.batch_size: int | None = config.fixed.get("batch_size") if config.command else None
        self.until: float | None = None  # on the monotonic clock, when waiting ends and the host with it
        # What is known of the present one.
        self._host: HostProcess | None = None
        self.workload: Workload | None = None
        self.sizes_in_job: set[int | None] = set()  # the batch sizes that its nodes were started with
        self.passes = 0  # that the script made over the selected loaders, once it has ended
        self._busiest: Any = None

    @property
    def notes(self) -> list[str]:
        """The file guard's notes on the hosts that have stopped."""
        return self.guard.notes if self.guard else []

    def launch(self) -> HostProcess:
        """Return the present host. If there is none, start one without waiting for it."""
        if self._host is None:
            planner = self.guard.planner if self.guard else None
            self._host = HostProcess(
                self._config, self._log, self.setup, self.hang_limits, self._ranks, self.batch_size, planner
            )
            self.passes, self._busiest = 0, None
        return self._host

    def close(self) -> None:
        """End the present host, if there is one."""
        host, self._host, self.workload = self._host, None, None
        if host:
            host.close()
            if self.guard:
                self.guard.take_note(host.report, host.output())

    def receive(self, *topics: str) -> tuple[str, Any]:
        """Wait for the next message on one of `topics`, or for a failure, after which there is no host."""
        while True:
            topic, content = self.launch().receive(self.until)
            if topic == "failure":
                return topic, self._explain_failure(content)
            if topic == "passes":
                self.passes = content
            elif topic == "busiest":
                self._busiest = content
            elif topic == "hello":
                self.workload, selection, leads, self.sizes_in_job = content
                self.setup = dataclasses.replace(self.setup, selection=selection, leads=leads)
                self.launch().watchdog.enter("running")
            if topic in topics:
                return topic, content

    def wait_for_workload(self) -> Workload | Failure:
        """Wait until a host has found the loaders to search, and return its description of them."""
        while self.workload is None:
            _, failure = self.receive("hello")
            if not isinstance(failure, Failure) or failure.kind == GUARD_RESTART:
                continue
            if failure.kind != "ended" or not self._config.command:
                return failure
            if self.setup.selection or not self._busiest:
                return Failure(
                    "ended", "the script ended without iterating a torch DataLoader", failure.details, "setup"
                )
            self.say("The script never called backward(); starting it again to take its busiest loader.")
            self.setup = dataclasses.replace(self.setup, selection=SelectLoaders(self._busiest))
        return self.workload

    def _explain_failure(self, failure: Failure) -> Failure:
        """Return the failure of the host that has just ended, or a `GUARD_RESTART` if the guard caused it."""
        host, self._host, self.workload = self.launch(), None, None
        if failure.kind == "config":
            raise ConfigError(failure.message)
        if not self.guard:
            return failure
        error = failure.details or failure.message if failure.kind in ("error", "crash") else ""
        if reason := self.guard.explain(host.report, host.output(), error):
            self.say(f"{reason}; starting it again.")
            return Failure(GUARD_RESTART, reason)
        return failure


def _choice_texts(config: Config) -> list[str]:
    """Return the values of the choices, any of which may be a path."""
    return [text for choice in config.choices.values() for text in choice.texts if text]


class HostRunner:
    """Runs a search's requests in a host, and starts a new host whenever that is needed."""

    def __init__(self, hosts: HostManager, *, script: bool) -> None:
        self.hosts, self._script = hosts, script
        self._baseline_size: int | None = None
        self._few_epochs = False
        self._sample_seconds = 0.0
        self._has_loading_state = False
        self._nodes = 1
        self._has_ended = False  # the script has run to its end at least once
        self.crash: Failure | None = None  # the script's first, which a shortened pass may have caused

    def start(self, until: float | None = None) -> Workload | Failure:
        """Wait for the first host's workload, at most until the monotonic time `until`."""
        self.hosts.until = until
        if isinstance(answer := self._wait_for_workload(), Workload):
            self._baseline_size, self._nodes = answer.baseline.batch_size, answer.nodes
        return answer

    def select(self, selection: SelectLoaders, until: float) -> Workload | Failure:
        """Make later requests be about other loaders of the script."""
        hosts = self.hosts
        self._limit(until)
        hosts.setup = dataclasses.replace(hosts.setup, selection=selection)
        if hosts.workload:
            hosts.launch().send(selection)
            hosts.workload = None
            if isinstance(answer := self._wait_for_workload(), Workload) or answer.kind != "ended":
                return answer
        return self._wait_for_workload()

    def choose(self, combination: Combination, until: float) -> Workload | Failure:
        """Make later requests run with another combination of the user's choices, in a new host."""
        hosts = self.hosts
        if combination != hosts.setup.combination:
            hosts.close()
            # Its loaders may have other names, and a crash was one of other code.
            hosts.setup = dataclasses.replace(hosts.setup, combination=combination, selection=None, may_shorten=True)
            hosts.batch_size, self.crash = hosts.batch_size and self._baseline_size, None
        self._limit(until)
        try:
            return self._wait_for_workload()
        except ConfigError as error:  # of this value alone, as the baseline's has run
            return Failure("config", str(error), where="setup")

    def run(self, request: Request, until: float | None = None) -> Record:
        """Answer a request. If a script ends or crashes in it, the request is repeated in a new host."""
        began = time.monotonic()
        self._limit(until)
        for attempt in range(_TRIES):
            failure = (record := self._attempt(request)).failure
            if not (self._script and failure and self._should_retry(request, failure)):
                break
            if failure.kind == "ended":
                if attempt == _TRIES - 1:
                    raise WorkloadError("The script ends too soon to be measured. Give it more epochs or steps.")
                self._few_epochs |= attempt > 0 or 0 < self.hosts.passes <= _FEW_EPOCHS
        self.recall(record)
        seconds, setup = time.monotonic() - began, self.hosts.setup
        return dataclasses.replace(
            record, request=request, seconds=seconds, samples_read=setup.samples_read, combination=setup.combination
        )

    def recall(self, record: Record) -> None:
        """Take from a record what later hosts and the watchdog need to know."""
        if record.sample_costs:
            self._sample_seconds = record.sample_costs.cpu + record.sample_costs.blocked
        self.hosts.setup = dataclasses.replace(
            self.hosts.setup, samples_read=max(self.hosts.setup.samples_read, record.samples_read)
        )

    def expect(self, request: Request) -> None:
        """Tell the watchdog how long this request's batches may take."""
        unseen = UNSEEN_LOAD_SECONDS if request.kind == "trial" else 0.0
        self.hosts.hang_limits.load_seconds = self._sample_seconds * (request.settings.batch_size or 1) or unseen
        self.hosts.hang_limits.workers = max(1, request.settings.num_workers)

    def announce_result(self, result: Any) -> None:
        """On several nodes: hand the leading driver's result to the others."""
        self.hosts.until = time.monotonic() + GRACE
        for _ in range(2):  # the script may have ended since its last answer
            if isinstance(self.hosts.wait_for_workload(), Failure):
                return
            self.hosts.launch().send(Finish(result))
            if self.hosts.receive("finished")[0] == "finished":
                return

    def follow_leader(self) -> Any:
        """On several nodes: keep this node's ranks running for the leading driver, and return its result."""
        hosts, failures = self.hosts, 0
        hosts.until = max(hosts.until or 0, time.monotonic()) + 2 * GRACE
        while True:
            if isinstance(answer := hosts.wait_for_workload(), Failure):
                raise workload_error("The node that leads the search has stopped", answer)
            topic, content = hosts.receive("finished", "relaunch", "record")
            if topic == "finished":
                hosts.receive()  # the leader ends the job, once it knows that this node has the result
                return content.result
            if topic == "record":
                failures = 0
                self.expect(content.request)
                hosts.say(f"Measured {content.request.purpose or content.request.kind}.")
            elif topic == "relaunch":
                hosts.batch_size = content.batch_size
                hosts.receive()
            elif (failures := failures + 1) == _MAX_FAILURES:
                raise workload_error("This node's ranks keep failing", content)

    def _limit(self, until: float | None) -> None:
        """Set the time at which waiting ends."""
        # The other nodes get their result through the running job, so there a request is left to finish.
        self.hosts.until = until + GRACE if until and self._nodes > 1 else until

    def _wait_for_workload(self) -> Workload | Failure:
        is_new = self.hosts.workload is None
        answer = self.hosts.wait_for_workload()
        if is_new and isinstance(answer, Workload):
            self._has_loading_state = answer.has_loading_state
        return answer

    def _should_retry(self, request: Request, failure: Failure) -> bool:
        """Whether a script's failure is worth another start. Raises WorkloadError after its second crash."""
        if failure.kind == "ended":
            if not self._has_ended:
                self.hosts.say("The script ended, and is started again whenever it does. More epochs would spare that.")
            self._has_ended = True
            return True
        is_its_own = self.hosts.batch_size in (None, self._baseline_size)
        if not (failure.kind == "error" and failure.where == "step" and is_its_own):
            return False
        if self.crash:
            if request.kind == "probe":  # it may only be unable to bear the same batches again
                return False
            raise workload_error("The script crashed", failure)
        self.crash = failure
        self.hosts.setup = dataclasses.replace(self.hosts.setup, may_shorten=False)
        self.hosts.say(f"The script crashed ({failure.message}); starting it again, with every pass at full length.")
        return request.kind != "survey"

    def _attempt(self, request: Request) -> Record:
        """Send a request once, to a host that has the right batch size and no state from loading."""
        hosts = self.hosts
        self.expect(request)
        if self._has_loading_state and (request.settings.num_workers or request.kind not in ("trial", "survey")):
            hosts.close()
        is_training_loader = not (hosts.setup.selection and hosts.setup.selection.settled)
        if self._script and is_training_loader and request.kind in ("probe", "trial", "survey"):
            # A script derives other things from its batch size, so it is started with it.
            size = request.settings.batch_size
            hosts.batch_size = hosts.batch_size and size if size == self._baseline_size else size
        for _ in range(_TRIES):
            if isinstance(answer := self._wait_for_workload(), Failure):
                return Record(request, failure=answer)
            wanted = hosts.batch_size or self._baseline_size
            if all((size or self._baseline_size) == wanted for size in hosts.sizes_in_job):
                break
            hosts.launch().send(Relaunch(hosts.batch_size))
            hosts.receive("relaunch")
            hosts.close()
        hosts.launch().send(dataclasses.replace(request, few_epochs=self._few_epochs))
        topic, content = hosts.receive("record")
        if topic == "record":
            record: Record = content
            self._has_loading_state = record.has_loading_state
            if hosts.guard:
                hosts.guard.progressed()
            return record
        if content.kind == GUARD_RESTART:
            return self._attempt(request)
        return Record(request, failure=content)


_MAX_FAILURES = 8
