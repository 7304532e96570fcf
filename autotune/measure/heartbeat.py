"""Signs of life from a host and its workers, through files in a folder that a watchdog looks at."""

import faulthandler
import mmap
import os
import signal
import time
from pathlib import Path

BEAT_FILE = "pulse"
STACKS_PREFIX = "stacks-"
_LOADING_PREFIX = "loading-"
# Ignored by default, so it is safe to send to a process that has not registered it.
STACKS_SIGNAL = getattr(signal, "SIGURG", None)
_BEAT_SECONDS = 0.2


class Heartbeat:
    """Writes the signs of life. Where no watchdog looks, `timeout` is the seconds of silence that count as a hang."""

    def __init__(self, folder: str | Path, timeout: float = 0.0) -> None:
        self.folder, self.timeout, self._last_beat = Path(folder), timeout, 0.0

    def require_progress(self) -> None:
        """Raise TimeoutError if no process has shown a sign of life within the timeout."""
        if self.timeout and time.time() - (self.folder / BEAT_FILE).stat().st_mtime > self.timeout:
            raise TimeoutError(f"a worker hung for {self.timeout:.0f} s")

    def beat(self) -> None:
        """Show that work goes on. Any process may call it, as often as it likes."""
        if time.monotonic() - self._last_beat > _BEAT_SECONDS:
            self._last_beat = time.monotonic()
            with open(self.folder / BEAT_FILE, "ab") as file:
                file.write(b".")

    def report_stacks(self) -> None:
        """Make this process write its stack to a file when it gets `STACKS_SIGNAL`."""
        if STACKS_SIGNAL:
            descriptor = os.open(self.folder / f"{STACKS_PREFIX}{os.getpid()}", os.O_WRONLY | os.O_CREAT)
            faulthandler.register(STACKS_SIGNAL, file=descriptor)


class LoadingFlag:
    """Is raised for a `with` block in which this process waits for its loader, which a watchdog tells from a step.

    With a `folder`, the flag is a byte of a mapped file there.
    """

    def __init__(self, folder: str | None = None) -> None:
        self._depth = 0
        self._byte: bytearray | mmap.mmap = bytearray(1)
        if folder:
            with open(os.path.join(folder, f"{_LOADING_PREFIX}{os.getpid()}"), "w+b", buffering=0) as file:
                file.write(self._byte)
                self._byte = mmap.mmap(file.fileno(), 1)

    def __enter__(self) -> None:
        self._depth += 1
        self._byte[0] = 1

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        self._byte[0] = self._depth > 0

    @staticmethod
    def is_any_raised(folder: Path) -> bool:
        """Whether any rank of the host with this folder waits for its loader."""
        return any(any(file.read_bytes()) for file in folder.glob(f"{_LOADING_PREFIX}*"))


class Deadline(Heartbeat):
    """Stands in for a heartbeat where a job has so many seconds in all, whatever progress it makes."""

    def __init__(self, seconds: float) -> None:
        self.timeout, self._ends_at = seconds, time.monotonic() + seconds

    def require_progress(self) -> None:
        if time.monotonic() > self._ends_at:
            raise TimeoutError(f"a worker hung for {self.timeout:.0f} s")

    def beat(self) -> None:
        pass

    def report_stacks(self) -> None:
        pass
