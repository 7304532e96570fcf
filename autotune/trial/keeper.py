"""Parent of the host's processes. It ends them all when they fail or the driver goes, even by SIGKILL.

Run as a script, so that it starts without importing the package.
"""

import contextlib
import ctypes
import glob
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from typing import IO

import psutil

LOG_LIMIT = 4 * 2**20
_TAIL = 32 * 2**10
_PR_SET_CHILD_SUBREAPER = 36
# These remove their clients' semaphores and shared files, once the clients are gone.
_CLEANERS = ("resource_tracker", "torch_shm_manager")


def _copy_output(source: int, log: IO[bytes]) -> None:
    """Keep the start and the end of output that never stops."""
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
    with contextlib.suppress(psutil.Error):
        return any(name in " ".join(process.cmdline()[:6]) for name in _CLEANERS)
    return False


def _running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _end_descendants() -> set[int]:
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
    os.read(driver, 1)
    gone.set()


def main() -> int:
    plan = json.loads(sys.argv[1])
    if sys.platform == "linux":
        # Orphans then stay our descendants, even torchrun's ranks, which start sessions of their own.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    threading.Thread(target=_watch, args=(0, stop), daemon=True).start()
    source, sink = os.pipe()
    with open(plan["log"], "ab", buffering=0) as log:
        copier = threading.Thread(target=_copy_output, args=(source, log), daemon=True)
        copier.start()
        status = 0
        try:
            children = [
                subprocess.Popen(
                    plan["command"],
                    env=os.environ | extra,
                    stdin=subprocess.DEVNULL,
                    stdout=sink,
                    stderr=sink,
                )
                for extra in plan["environments"]
            ]
            while not stop.wait(0.05):
                codes = [child.poll() for child in children]
                status = next((code for code in codes if code), 0)
                if status or None not in codes:
                    break
        except OSError as error:
            log.write(f"{error}\n".encode())
            status = 127
        finally:
            for pid in _end_descendants():
                for leftover in glob.glob(f"/dev/shm/torch_{pid}_*"):
                    with contextlib.suppress(OSError):
                        os.unlink(leftover)
            os.close(sink)
            copier.join(2)
            if plan["script"]:
                from autotune.script.standins import StandIns

                StandIns(plan["scratch"]).tidy()
            for folder in (plan["folder"], plan["scratch"]):
                shutil.rmtree(folder, ignore_errors=True)
    return 128 - status if status < 0 else status


if __name__ == "__main__":
    sys.exit(main())
