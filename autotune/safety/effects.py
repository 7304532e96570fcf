"""See what loading does outside its process. Reading a batch again would do that again."""

import io
import multiprocessing.connection
import multiprocessing.queues
import os
import queue
import socket
import subprocess
import sys
import traceback
from typing import Any

from autotune.loading.audit_events import EFFECTS, AuditListener
from autotune.loading.objects import as_written, current_user_line, is_autotune_file, walk_objects
from autotune.measure.records import format_place

_ONE_TIME_SET_UP = ("_find_and_load", "find_library", "_get_default_tempdir")  # functions of Python's own
_SYSTEM_FOLDERS = ("/dev/", "/proc/", "/sys/")
MAX_FILES = 64
_QUEUES = (queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue, multiprocessing.queues.SimpleQueue)
_CONNECTIONS = (socket.socket, multiprocessing.connection.Connection)


class BrokenRule(RuntimeError):
    """In a worker that autotune has added, loading has done something that only the script's own loading may."""


def _set_up_depth() -> int:
    """Count the calls on the stack that import or look something up, which they do only once in a process."""
    return sum(frame.f_code.co_name in _ONE_TIME_SET_UP for frame, _ in traceback.walk_stack(sys._getframe()))


class EffectWatch(AuditListener):
    """In its `with` block, notes this thread's first effect in `found`, and the files that it reads in `files`.

    With `blocks`, an effect is prevented by a `BrokenRule`. With `connections`, opening one counts as an effect.
    """

    def __init__(self, *, blocks: bool, connections: bool = False, notes_files: bool = True) -> None:
        self._blocks, self._connections, self._pid, self._depth = blocks, connections, os.getpid(), _set_up_depth()
        self.found, self.files, self._notes_files = "", set[str](), notes_files

    def see(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Note the event's effect or its file."""
        if self._pid != os.getpid() or event not in EFFECTS or (event == "socket.connect" and not self._connections):
            return
        if event == "open":
            path, _, flags = arguments
            is_read = not flags & (os.O_WRONLY | os.O_RDWR)
            if isinstance(path, int) or (is_read and not self._notes_files):  # this is paid for each sample
                return
            if (path := os.path.abspath(os.fsdecode(path))).startswith(_SYSTEM_FOLDERS):
                return
            if is_read:
                if path not in self.files and _set_up_depth() == self._depth:
                    self.files.add(path)
                    self._notes_files = len(self.files) < MAX_FILES
                return
        if is_autotune_file(sys._getframe(2).f_code.co_filename) or _set_up_depth() > self._depth:
            return
        self.found = self.found or f"{EFFECTS[event]}{format_place(current_user_line())}"
        if self._blocks:
            raise BrokenRule(f"Loading {self.found}")


def _is_channel(value: Any) -> bool:
    """Whether using this object takes data from someone else, or sends it out."""
    if issubclass(type(value), io.IOBase):
        is_output = value in (sys.stdout, sys.stderr) or isinstance(value, io.BytesIO | io.StringIO)
        return not (is_output or value.closed) and (not value.seekable() or not value.readable())
    return issubclass(type(value), (*_QUEUES, *_CONNECTIONS, subprocess.Popen))


def held_channel(parts: dict[str, Any], *, is_stream: bool) -> str:
    """Say which queue, pipe, socket or output file loading holds, or return "". Call it before loading opens any.

    A map dataset may hold a client that has connections, as for an object store. A stream's client may consume.
    """
    found = [path for path, value in walk_objects(parts, code=True, libraries=False) if _is_channel(value)]
    if is_stream:
        found += [path for path, value in walk_objects(parts, code=True) if issubclass(type(value), _CONNECTIONS)]
    return f"holds a queue, a pipe, a socket or an output file in {as_written(found[0])}" if found else ""
