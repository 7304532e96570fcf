"""The supervisor: the parent of a host's processes. It ends them all when the driver goes, even by SIGKILL.

It is started by this file's path, so that a user's `queue.py` in the working folder cannot shadow its imports.
"""

import contextlib
import ctypes
import dataclasses
import glob
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

import psutil

from autotune.config.files import remove_folder
from autotune.guard.overlays import stable_path
from autotune.guard.plan import GuardPlan
from autotune.guard.sandbox import Sandbox
from autotune.measure.heartbeat import STACKS_PREFIX

LOG_LIMIT = 4 * 2**20
_TAIL = 32 * 2**10
_PR_SET_CHILD_SUBREAPER = 36
# These remove their clients' semaphores and shared files, once the clients are gone.
_CLEANERS = ("resource_tracker", "torch_shm_manager")


@dataclasses.dataclass(frozen=True)
class SupervisorTask:
    """The command that a supervisor runs, and the folders that it removes afterwards."""

    command: list[str]
    environment: dict[str, str]
    working: str
    log: str
    folder: str
    scratch: str


def start_supervisor(task: SupervisorTask, plan: GuardPlan | None, report: IO[bytes]) -> subprocess.Popen[bytes]:
    """Start a supervisor. A byte on its stdin stops it, and it then writes the guard's report to `report`."""
    file = Path(task.folder, "task.json")
    file.write_text(json.dumps({"task": dataclasses.asdict(task), "plan": plan and dataclasses.asdict(plan)}))
    return subprocess.Popen(
        [sys.executable, __file__, file],
        stdin=subprocess.PIPE,
        stdout=report,
        # Ctrl-C is the driver's to handle. But Linux may share the CPUs out by session, so in a new one the trials
        # would not compete with the shell's other programs as training does.
        start_new_session=sys.platform != "linux",
        preexec_fn=os.setpgrp if sys.platform == "linux" else None,
    )


def _copy_output(source: int, log: IO[bytes]) -> None:
    """Copy the host's output to the log. Of output that never stops, only the start and the end are kept."""
    written, tail = 0, b""
    while chunk := os.read(source, 2**16):
        written += len(chunk)
        if written > LOG_LIMIT:
            tail = (tail + chunk)[-_TAIL:]
            continue
        with contextlib.suppress(OSError):  # a full disk must not block the workload
            log.write(chunk)
    if tail:
        with contextlib.suppress(OSError):
            log.write(b"\n[autotune: output left out]\n" + tail)


def _is_cleaner(process: psutil.Process) -> bool:
    """Whether it is a helper process that removes shared files once its clients are gone."""
    with contextlib.suppress(psutil.Error):
        return any(name in " ".join(process.cmdline()[:6]) for name in _CLEANERS)
    return False


def _running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _end_descendants() -> set[int]:
    """Kill all processes below this one, the cleaners last, and return their ids."""
    seen: set[psutil.Process] = set()
    began = time.monotonic()
    while time.monotonic() - began < 10:
        seen.update(psutil.Process().children(recursive=True))
        if not (alive := [process for process in seen if _running(process)]):
            break
        for process in alive:
            if time.monotonic() - began > 2 or not _is_cleaner(process):
                with contextlib.suppress(psutil.Error):
                    process.kill()
        time.sleep(0.005)
    psutil.wait_procs(list(seen), timeout=0.5)
    return {process.pid for process in seen}


def _watch(driver: int, gone: threading.Event) -> None:
    """Set `gone` when the driver writes to the pipe or closes it."""
    os.read(driver, 1)
    gone.set()


def _remove_shared_memory(pids: set[int], folder: str) -> None:
    """Remove the batches that killed processes left in /dev/shm. torch names each after its maker."""
    # Workers that ended earlier are known by the file that each has for its stack.
    earlier = {int(file.name.partition("-")[2]) for file in Path(folder).glob(f"{STACKS_PREFIX}*")}
    for pid in pids | {pid for pid in earlier if not psutil.pid_exists(pid)}:
        for leftover in glob.glob(f"/dev/shm/torch_{pid}_*"):
            with contextlib.suppress(OSError):
                os.unlink(leftover)


def _run(task: SupervisorTask, sandbox: Sandbox | None, output: int, stop: threading.Event) -> int:
    """Start the command, and wait until it ends or must be stopped. Returns its status."""
    with sandbox.starter() if sandbox else ThreadPoolExecutor(1) as thread:
        child = thread.submit(
            subprocess.Popen,
            task.command,
            cwd=task.working,
            env=task.environment | (sandbox.environment if sandbox else {}),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        ).result()
    while not stop.wait(0.05) and not (sandbox and sandbox.quota.exceeded()):
        if (status := child.poll()) is not None:
            return 128 - status if status < 0 else status
    return 0


def main(file: str) -> int:
    """Run the task that `file` holds under the guard's plan, clean up, and return the command's exit status."""
    told = json.loads(Path(file).read_bytes())
    task, plan = SupervisorTask(**told["task"]), told["plan"] and GuardPlan(**told["plan"])
    if sys.platform == "linux":
        # Orphans then stay our descendants, even torchrun's ranks, which start sessions of their own.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        import fcntl
        import termios

        with contextlib.suppress(OSError), open("/dev/tty") as terminal:
            fcntl.ioctl(terminal, termios.TIOCNOTTY)  # a prompt then fails, where it would stop this process too
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    source, sink = os.pipe()
    # A path that goes on leading to the real files, whatever the guard mounts over them.
    root = stable_path("/") if plan and "namespace" in plan.layers else ""
    with open(task.log, "ab", buffering=0) as log, contextlib.ExitStack() as clean_up:
        for folder in (task.folder, task.scratch):
            clean_up.callback(remove_folder, root + folder)
        copier = threading.Thread(target=_copy_output, args=(source, log), daemon=True)
        sandbox = None
        try:
            sandbox = Sandbox(plan, root) if plan else None
            threading.Thread(target=_watch, args=(0, stop), daemon=True).start()
            copier.start()
            status = _run(task, sandbox, sink, stop)
        except OSError as error:
            log.write(f"{error}\n".encode(errors="replace"))
            status = 127
        finally:
            ended = time.monotonic()
            _remove_shared_memory(_end_descendants(), task.folder)
            os.close(sink)
        if copier.is_alive():
            copier.join(2)
        report = sandbox and dataclasses.asdict(sandbox.finish(ended))
    with contextlib.suppress(OSError), open(1, "w") as output:
        json.dump(report or {}, output)
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
