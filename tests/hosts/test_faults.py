import os
import socket
import threading

import psutil
import pytest

from autotune.hosts.messages import HostSetup
from autotune.hosts.process import HostProcess
from autotune.hosts.supervisor import LOG_LIMIT
from autotune.hosts.watchdog import HangLimits, HostWatchdog
from autotune.profiles import limits
from tests.conftest import linux_only, ref
from tests.profiles.test_machine import V2


def test_a_failing_worker_is_recorded_and_the_next_trial_runs(project):
    with project.host(ref("FaultyAsTold", ms=4)) as host:
        for fault, kind, words in [
            ("raise", "error", "ValueError: this sample is cursed"),
            ("segfault", "crash", "DataLoader worker (pid"),
            ("kill", "host_memory", "DataLoader worker (pid"),
            ("exit", "crash", "exited unexpectedly"),
            ("stdin", "error", "EOFError"),
            ("deadlock", "hang", "no progress"),
        ]:
            project.write("fault", fault)
            failure = host.ask("trial", num_workers=3).failure
            assert (failure.kind, words in failure.message) == (kind, True), fault
            assert host.ask("trial", num_workers=1).measurement, fault
    assert "in misbehave" in project.log()


@pytest.mark.parametrize(
    ("fault", "words"), [("deadlock", "no progress"), ("exit", "exit(3)"), ("segfault", "SIGSEGV"), ("stdin", "EOF")]
)
def test_a_failing_step_is_recorded(project, fault, words):
    search = {"timeout": 4} if fault == "deadlock" else {}
    with project.host(step=ref("faulty_step", fault=fault, after=6), search=search) as host:
        failure = host.ask("trial").failure
    assert words in failure.message and (failure.where == "step" or fault == "segfault")
    assert "in misbehave" in project.log() or fault in ("exit", "stdin")


def test_a_step_that_prints_without_end_fills_no_disk(project):
    with project.host(step=ref("faulty_step", fault="babble", after=6), search={"timeout": 3}) as host:
        assert host.ask("trial").failure.kind == "hang"
    assert LOG_LIMIT / 2 < len(project.log()) < 2 * LOG_LIMIT


def test_a_step_that_pauses_in_a_trial_is_no_hang_and_stays_out_of_the_rate(project):
    with project.host(step=ref("pausing_step", seconds=8, at=20)) as host:
        assert host.measure(num_workers=2, seconds=1).seconds < 8
    assert project.marks("paused")


@linux_only
def test_io_counters_that_psutil_cannot_parse_are_left_out(project, monkeypatch):
    """gVisor once wrote `char` for `rchar`."""
    project.write(f"proc/{os.getpid()}/io", "char: 1\nwchar: 1\nsyscr: 1\nsyscw: 1\nread_bytes: 1\nwrite_bytes: 1\n")
    process = psutil.Process()
    assert limits.io_counters(process)["read_chars"]
    monkeypatch.setattr(process._proc, "_procfs_path", str(project.folder / "proc"))
    assert limits.io_counters(process) == {}


@linux_only
def test_a_trial_is_stopped_before_memory_runs_out(project, monkeypatch):
    monkeypatch.setattr(limits, "ROOT", project.folder)
    for name, text in (V2 | {"cg/job/memory.max": 2**30, "cg/job/memory.current": 0}).items():
        project.write(name, str(text))
    with project.host(step=ref("faulty_step", fault="hog")) as host:
        project.write("cg/job/memory.current", str(2**30 - 2**20))
        assert host.ask("trial").failure.kind == "host_memory"


def seconds_until_hang(patience, phase, cores, pulses=(), loads_from=0):
    now = 0.0
    watchdog = HostWatchdog(patience, lambda: cores * now, lambda: now >= loads_from, lambda: now)
    watchdog.enter(phase)
    while now < 600 and not ((failure := watchdog.check()) and failure.kind == "hang"):
        now += 0.5
        if now in pulses:
            watchdog.progress()
    return now


def test_patience_grows_with_busy_cpus_and_with_the_work_seen():
    assert seconds_until_hang(HangLimits(), "running", cores=0) == 6.5
    assert seconds_until_hang(HangLimits(), "running", cores=1) == 24.5
    assert seconds_until_hang(HangLimits(), "running", cores=0, pulses=[5]) == 5 + 4 * 5 + 0.5
    assert seconds_until_hang(HangLimits(load_seconds=10), "running", cores=0) == 40.5
    assert seconds_until_hang(HangLimits(), "first step", cores=0) == 30.5
    assert seconds_until_hang(HangLimits(), "first step", cores=1) == 600
    assert seconds_until_hang(HangLimits(), "starting workers", cores=1) == 600


def test_the_time_in_a_step_does_not_count_against_the_loader():
    assert seconds_until_hang(HangLimits(), "running", cores=1, loads_from=600) == 600
    assert seconds_until_hang(HangLimits(), "running", cores=0, loads_from=600) == 120.5
    assert seconds_until_hang(HangLimits(), "running", cores=0, loads_from=100.5) == 100 + 6.5


@linux_only
def test_a_host_is_closed_while_a_rank_is_still_being_admitted(project):
    config = project.configure(command=["python", "-c", "import time; time.sleep(200)"])
    host = HostProcess(config, project.write("output.log", ""), HostSetup(), HangLimits())
    with socket.socket(socket.AF_UNIX) as rank:
        rank.connect(host._listener.address)
        assert rank.recv(99)  # the challenge, which this rank never answers
        (closing := threading.Thread(target=host.close, daemon=True)).start()
        closing.join(60)
    assert not closing.is_alive()
