"""One host after another: start it, wait for what it says, and replace it when it has gone."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autotune.config.errors import ConfigError
from autotune.config.train_config import Config
from autotune.guard.driver import FileGuard
from autotune.guard.planner import is_guard_off
from autotune.hosts.launch import expanded_command
from autotune.hosts.messages import HostSetup, SelectLoaders
from autotune.hosts.process import HostProcess
from autotune.hosts.watchdog import HangLimits
from autotune.measure.records import Failure, Workload

GUARD = "guard"  # a kind of failure that is never recorded: the host is started again


class HostManager:
    def __init__(self, config: Config, log: Path, ranks: int, seed: int, say: Callable[[str], None]) -> None:
        self._config, self._log, self._ranks, self.say = config, log, ranks, say
        self.patience = HangLimits(config.timeout)
        self.guard = None if is_guard_off(config) else FileGuard(config, [*expanded_command(config), *_values(config)])
        # What the next host is started with.
        self.start = HostSetup(seed)
        self.batch_size: int | None = config.fixed.get("batch_size") if config.command else None
        self.until: float | None = None  # on the monotonic clock, when waiting ends and the host with it
        # What is known of the present one.
        self._host: HostProcess | None = None
        self.workload: Workload | None = None
        self.sizes_in_job: set[int | None] = set()
        self.passes = 0  # that the script made over its stage, once it has ended
        self._candidate: Any = None

    @property
    def notes(self) -> list[str]:
        """What the file guard has to say of the hosts that have stopped."""
        return self.guard.notes if self.guard else []

    def launch(self) -> HostProcess:
        """The present host. If there is none, one is started, without waiting for it."""
        if self._host is None:
            policy = self.guard.policy if self.guard else None
            self._host = HostProcess(
                self._config, self._log, self.start, self.patience, self._ranks, self.batch_size, policy
            )
            self.passes, self._candidate = 0, None
        return self._host

    def close(self) -> None:
        host, self._host, self.workload = self._host, None, None
        if host:
            host.close()
            if self.guard:
                self.guard.take_note(host.report, host.output())

    def receive(self, *topics: str) -> tuple[str, Any]:
        """The next message on one of `topics`, or a failure, after which there is no host."""
        while True:
            topic, content = self.launch().receive(self.until)
            if topic == "failure":
                return topic, self._examine(content)
            if topic == "passes":
                self.passes = content
            elif topic == "candidate":
                self._candidate = content
            elif topic == "hello":
                self.workload, focus, leads, self.sizes_in_job = content
                self.start = dataclasses.replace(self.start, focus=focus, leads=leads)
                self.launch().watchdog.enter("running")
            if topic in topics:
                return topic, content

    def greet(self) -> Workload | Failure:
        """Wait until a host has found its stage."""
        while self.workload is None:
            _, failure = self.receive("hello")
            if not isinstance(failure, Failure) or failure.kind == GUARD:
                continue
            if failure.kind != "ended" or not self._config.command:
                return failure
            if self.start.focus or not self._candidate:
                return Failure(
                    "ended", "the script ended without iterating a torch DataLoader", failure.details, "setup"
                )
            self.say("The script never called backward(); starting it again to take its busiest loader.")
            self.start = dataclasses.replace(self.start, focus=SelectLoaders(self._candidate))
        return self.workload

    def _examine(self, failure: Failure) -> Failure:
        """The failure of the host that has just been closed, unless the file guard caused it."""
        host, self._host, self.workload = self.launch(), None, None
        if failure.kind == "config":
            raise ConfigError(failure.message)
        if not self.guard:
            return failure
        error = failure.details or failure.message if failure.kind in ("error", "crash") else ""
        if reason := self.guard.explain(host.report, host.output(), error):
            self.say(f"{reason}; starting it again.")
            return Failure(GUARD, reason)
        return failure


def _values(config: Config) -> list[str]:
    """Those of the choices, any of which may be a path."""
    return [text for choice in config.choices.values() for text in choice.texts if text]
