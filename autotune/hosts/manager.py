"""Manage one host after another: start it, wait for its messages, and replace it when it has gone."""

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

GUARD_RESTART = "guard"  # the kind of failure after which the guard wants another start. It is never recorded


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
