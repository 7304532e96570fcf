"""A folder in which a host and its workers leave signs of life."""

import faulthandler
import os
import signal
import time
from pathlib import Path

PULSE = "pulse"
STACKS = "stacks-"
# Ignored by default, so it is safe to send to a process that has not registered it.
STACKS_SIGNAL = getattr(signal, "SIGURG", None)
_PULSE_SECONDS = 0.2


class Heartbeat:
    """Where no watchdog looks on, `patience` is the seconds without a sign of life that count as a hang."""

    def __init__(self, folder: str | Path, patience: float = 0.0) -> None:
        self.folder, self.patience, self._pulsed = Path(folder), patience, 0.0

    def require_progress(self) -> None:
        if self.patience and time.time() - (self.folder / PULSE).stat().st_mtime > self.patience:
            raise TimeoutError(f"a worker hung for {self.patience:.0f} s")

    def pulse(self) -> None:
        """Show the watchdog that work goes on. Any process may call it, as often as it likes."""
        if time.monotonic() - self._pulsed > _PULSE_SECONDS:
            self._pulsed = time.monotonic()
            with open(self.folder / PULSE, "ab") as file:
                file.write(b".")

    def report_stacks(self) -> None:
        """Let the watchdog ask this process where it hangs."""
        if STACKS_SIGNAL:
            descriptor = os.open(self.folder / f"{STACKS}{os.getpid()}", os.O_WRONLY | os.O_CREAT)
            faulthandler.register(STACKS_SIGNAL, file=descriptor)
