"""Listen to the audit events through which Python reports what loading does outside its process."""

import functools
import sys
import threading
from typing import Any

# Python's audit events. Native code raises none, so what it writes is not seen.
EFFECTS = {
    "open": "writes a file",
    "os.truncate": "writes a file",
    "os.remove": "deletes a file",
    "os.rmdir": "deletes a folder",
    "os.rename": "moves a file",
    "os.fork": "starts a process",
    "os.posix_spawn": "starts a process",
    "os.system": "starts a process",
    "subprocess.Popen": "starts a process",
    "socket.connect": "opens a connection",
}
LISTINGS = ("os.listdir", "os.scandir")
_thread = threading.local()


class AuditListener:
    """In its `with` block, is shown this thread's events of `EFFECTS` and `LISTINGS`."""

    def see(self, event: str, arguments: tuple[Any, ...]) -> None:
        raise NotImplementedError

    def __enter__(self) -> None:
        _install_hook()
        _thread.listeners = (*getattr(_thread, "listeners", ()), self)

    def __exit__(self, *error: object) -> None:
        _thread.listeners = tuple(each for each in _thread.listeners if each is not self)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in EFFECTS or event in LISTINGS:
        for listener in getattr(_thread, "listeners", ()):
            listener.see(event, arguments)


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_audit)
