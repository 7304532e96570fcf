"""The host's line to its driver, apart from anything that the user's code prints."""

import dataclasses
import faulthandler
import functools
import json
import multiprocessing
import os
import signal
import time
import traceback
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any

from autotune.errors import ConfigError
from autotune.trial.messages import Failure, classified

VARIABLE = "_AUTOTUNE_HOST"
# Ignored by default, so it is safe to send to a process that has not registered it.
STACKS_SIGNAL = getattr(signal, "SIGURG", None)
_PACKAGE = str(Path(__file__).parent.parent)


@dataclasses.dataclass(frozen=True)
class Orders:
    """What a host is told at its start, through the environment."""

    config: str
    folder: str  # private to this host, and removed with it
    address: str
    key: str
    seed: int = 0
    drawn: int = 0
    leads: bool | None = None  # whether this node's driver decides; None until the nodes have met
    loader: str | None = None


@functools.cache
def orders() -> Orders:
    return Orders(**json.loads(os.environ[VARIABLE]))


_last_pulse = 0.0


def pulse() -> None:
    """Show the watchdog that work goes on. Any process of the host may call it, as often as it likes."""
    global _last_pulse
    if time.monotonic() - _last_pulse > 0.2:
        _last_pulse = time.monotonic()
        os.write(_pulse_file(), b".")


@functools.cache
def _pulse_file() -> int:
    return os.open(Path(orders().folder, "pulse"), os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def report_stacks() -> None:
    """Let the watchdog ask this process where it hangs."""
    if STACKS_SIGNAL:
        descriptor = os.open(Path(orders().folder, f"stacks-{os.getpid()}"), os.O_WRONLY | os.O_CREAT)
        faulthandler.register(STACKS_SIGNAL, file=descriptor)


class Link:
    def __init__(self) -> None:
        self._connection = Client(orders().address, authkey=bytes.fromhex(orders().key))
        self.where = "setup"
        # Workers that are killed leave their sockets behind: put those where the keeper cleans up.
        multiprocessing.current_process()._config["tempdir"] = orders().folder  # type: ignore[attr-defined]
        faulthandler.enable(2)
        report_stacks()

    def send(self, topic: str, content: Any = None) -> None:
        self._connection.send((topic, content))

    def receive(self) -> Any:
        return self._connection.recv()

    def fail(self, error: BaseException) -> None:
        """Report what this host cannot go on after."""
        self.send("failure", failure_from(error, self.where))


def failure_from(error: BaseException, where: str) -> Failure:
    if isinstance(error, ConfigError):
        return Failure("config", str(error), where=where)
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(_PACKAGE)]
    details = "".join(report.format()).strip()
    message = f"{type(error).__name__}: {error}".strip()
    if isinstance(error, SystemExit):
        message = f"the workload called exit({error.code!r})"
    elif "Traceback (most recent call last)" in message:  # raised in a worker
        message = message.splitlines()[-1]
    return classified(Failure("error", message.splitlines()[0][:300], details[-20_000:], where))
