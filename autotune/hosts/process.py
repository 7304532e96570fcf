"""One running host, as the driver sees it."""

import contextlib
import dataclasses
import json
import os
import queue
import signal
import sys
import tempfile
import threading
import time
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Listener
from pathlib import Path
from typing import Any

import psutil

from autotune.config.environment import LaunchInfo
from autotune.config.errors import WorkloadError
from autotune.config.files import make_temporary_folder, remove_folder
from autotune.config.train_config import Config
from autotune.guard.plan import READY, GuardReport
from autotune.guard.planner import GuardPlanner
from autotune.hosts.launch import host_command
from autotune.hosts.messages import HostSetup
from autotune.hosts.startup import HOOKS_MARKER
from autotune.hosts.supervisor import SupervisorTask, start_supervisor
from autotune.hosts.watchdog import HangLimits, HostWatchdog, tree_activity
from autotune.measure.failures import classify_failure
from autotune.measure.heartbeat import BEAT_FILE, STACKS_PREFIX, STACKS_SIGNAL, LoadingFlag
from autotune.measure.records import Failure


class HostProcess:
    """Starts a host under a supervisor, and carries messages to and from its ranks."""

    def __init__(
        self,
        config: Config,
        log: Path,
        setup: HostSetup,
        hang_limits: HangLimits,
        ranks: int = 1,
        batch_size: int | None = None,
        planner: GuardPlanner | None = None,
    ) -> None:
        self._setup = setup
        self._log, self._log_start = log, log.stat().st_size
        # What is thrown away goes beside the log: the temporary folder is often small, or in memory.
        self._scratch = log.parent.resolve() / f"scratch-{os.urandom(4).hex()}"
        self._folder, self._key = make_temporary_folder(), os.urandom(16)
        try:
            (self._scratch / "output").mkdir(parents=True)
            address = None if sys.platform == "win32" else str(self._folder / "driver")
            self._listener = Listener(address, backlog=64, authkey=self._key)
            launch = LaunchInfo(
                str(config.path), batch_size, str(self._folder), self._listener.address, self._key.hex()
            )
            launch = dataclasses.replace(launch, choices=dict(setup.combination))
            command, environment = host_command(config, launch, ranks, self._scratch / "output")
            plan = None
            if planner:
                plan, environment = planner.prepare(self._scratch, self._folder, environment)
            places = map(str, (config.folder, log, self._folder, self._scratch))
            self._report_file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            self._supervisor = start_supervisor(SupervisorTask(command, environment, *places), plan, self._report_file)
        except BaseException as error:
            self._remove_folders()
            if isinstance(error, OSError):
                raise WorkloadError(f"The workload could not be started: {error}.") from None
            raise
        self.report = GuardReport()
        self._tree = psutil.Process(self._supervisor.pid)
        self.watchdog = HostWatchdog(
            hang_limits, lambda: tree_activity(self._tree), lambda: LoadingFlag.is_any_raised(self._folder)
        )
        self._inbox: queue.SimpleQueue[tuple[str, Any, Any]] = queue.SimpleQueue()
        self._leader_connection: Any = None
        self._beats = 0
        self._config, self._hooks_seen = config, 0.0
        self._closed = False
        self.status: int | None = None
        threading.Thread(target=self._accept, daemon=True).start()

    def send(self, message: object) -> None:
        """Send a message to the rank that speaks for the host."""
        self.watchdog.enter(self.watchdog.phase)  # the time since its last answer was the driver's
        with contextlib.suppress(OSError):  # `receive` reports a dead host
            self._leader_connection.send(message)

    def receive(self, until: float | None = None) -> tuple[str, Any]:
        """Wait for the next message. After a `failure`, and at the monotonic time `until`, the host is closed."""
        while True:
            if until is not None and time.monotonic() > until:
                self.close()
                return "failure", Failure("budget", "the budget ran out", self.output())
            try:
                topic, content, connection = self._inbox.get(timeout=0.05)
            except queue.Empty:
                if failure := self._check_health():
                    self.close()
                    return "failure", failure
                continue
            self.watchdog.progress()
            if topic == "phase":
                self.watchdog.enter(content)
                continue
            if topic == "hello":
                self._leader_connection = connection
                with contextlib.suppress(OSError):  # the host has gone already
                    (self._folder / READY).touch()
            elif topic == "failure":
                content = self._first_cause(content)
                self.close()
            return topic, content

    def close(self) -> None:
        """End the host's processes, and read the guard's report."""
        if self._closed:
            return
        self._closed = True
        with contextlib.suppress(OSError):
            Client(self._listener.address).close()  # wakes `_accept`. Without the key, it waits for no answer
        with contextlib.suppress(OSError):
            self._listener.close()
        # The byte is needed as well as the pipe's end, since a fork of the driver may hold the pipe too.
        self._supervisor.communicate(b".")
        with self._report_file as file:
            file.seek(0)
            with contextlib.suppress(ValueError):  # none was written
                self.report = GuardReport(**json.load(file))
        self._remove_folders()  # in case the supervisor was killed

    def _remove_folders(self) -> None:
        for folder in (self._folder, self._scratch):
            remove_folder(folder)

    def _accept(self) -> None:
        """Admit each rank that connects, and read its messages on a thread of its own."""
        while not self._closed:
            with contextlib.suppress(OSError, EOFError, AuthenticationError):
                threading.Thread(target=self._read, args=(self._listener.accept(),), daemon=True).start()

    def _read(self, connection: Any) -> None:
        """Send a rank its set-up, and then put each of its messages in the inbox until it hangs up."""
        with connection, contextlib.suppress(OSError, EOFError):
            connection.send(self._setup)
            while True:
                self._inbox.put((*connection.recv(), connection))

    def _first_cause(self, failure: Failure) -> Failure:
        """Look past a broken collective for the failure of the rank that caused it, which may arrive later."""
        deadline = time.monotonic() + 1
        while "gloo" in failure.details.lower() and time.monotonic() < deadline:
            with contextlib.suppress(queue.Empty):
                topic, content, _ = self._inbox.get(timeout=0.1)
                failure = content if topic == "failure" else failure
        return failure

    def _check_health(self) -> Failure | None:
        """Return a failure if the host has exited, hangs, or is running out of memory."""
        where = "step" if "step" in self.watchdog.phase else "load"
        if self._leader_connection is None:
            where = "setup"
        self.status = self._supervisor.poll()
        if self.status is not None:
            return self._exit(self.status, where) if self._inbox.empty() else None
        with contextlib.suppress(OSError):
            if (beats := (self._folder / BEAT_FILE).stat().st_size) != self._beats:
                self._beats = beats
                self.watchdog.progress()
        failure = self._check_hooks() or self.watchdog.check()
        if failure is None:
            return None
        if failure.kind == "hang":
            where = failure.where if self._leader_connection else where
            # A batch that finds no shared memory is only printed about, and the loader waits for it.
            failure = classify_failure(dataclasses.replace(failure, details=self.output() + self._stacks()))
        return dataclasses.replace(failure, where=where)

    def _check_hooks(self) -> Failure | None:
        """Return a failure if the script has imported torch without autotune's hooks, and so would train on unseen."""
        is_starting_script = self._config.command and not self._leader_connection
        if sys.platform != "linux" or not is_starting_script or time.monotonic() - self._hooks_seen < 0.2:
            return None
        self._hooks_seen = time.monotonic()
        if not (command := _command_without_hooks(self._tree)):
            return None
        return Failure(
            "config",
            f"{self._config.display_path}: command: autotune cannot get into '{command}', so it was stopped. Install "
            "loader-autotune for that Python, run it without -I or -E, and add to PYTHONPATH instead of replacing "
            "it, as in PYTHONPATH=.:$PYTHONPATH",
        )

    def _exit(self, status: int, where: str) -> Failure:
        """Make the failure for an exit status."""
        if status == 0:
            return Failure("ended", "the workload ended by itself", self.output(), where)
        message = f"the workload exited with status {status}"
        if status - 128 in set(signal.Signals):
            message = f"the workload was killed by {signal.Signals(status - 128).name}"
        kind = "host_memory" if status == 128 + 9 else "crash"
        return classify_failure(Failure(kind, message, self.output(), where))

    def output(self) -> str:
        """Return the end of what this host has printed."""
        with self._log.open("rb") as file:
            file.seek(max(self._log_start, self._log.stat().st_size - 6000))
            return file.read().decode(errors="replace").strip()

    def _stacks(self) -> str:
        """Ask every process where it is, add the answers to the log, and return their start."""
        if not STACKS_SIGNAL:
            return ""
        for process in self._tree.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.send_signal(STACKS_SIGNAL)
        time.sleep(0.3)
        stacks = "".join(
            f"\n[autotune: process {file.name.partition('-')[2]} hangs here]\n{text}"
            for file in sorted(self._folder.glob(f"{STACKS_PREFIX}*"))
            if (text := file.read_text(errors="replace"))
        )
        with contextlib.suppress(OSError), self._log.open("a", encoding="utf-8") as log:
            log.write(stacks)
        return stacks[:6000]


def _command_without_hooks(root: psutil.Process) -> str | None:
    """Return the command line of a process below `root` that has loaded torch but not the hooks, or None."""
    with contextlib.suppress(psutil.Error):
        for process in root.children(recursive=True):
            with contextlib.suppress(psutil.Error, OSError):
                if _lacks_hooks(process):
                    time.sleep(0.1)  # one that is ending, or between fork and exec, has closed its files too
                    if _lacks_hooks(process):
                        return " ".join(process.cmdline())[:200]
    return None


def _lacks_hooks(process: psutil.Process) -> bool:
    """Whether a process has imported torch without autotune's hooks."""
    if any(file.path.endswith(os.sep + HOOKS_MARKER) for file in process.open_files()):
        return False
    return b"libtorch_python" in Path(f"/proc/{process.pid}/maps").read_bytes()
