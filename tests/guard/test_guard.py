"""The guard's parts, each on its own."""

import dataclasses
import json
import os
import subprocess
import sys

import pytest

from autotune.guard.driver import FileGuard
from autotune.guard.mirror import create_journal
from autotune.guard.plan import PLAN_VARIABLE, GuardPlan, GuardReport
from autotune.guard.planner import Layout, choose_layout
from autotune.profiles import limits
from tests.conftest import ROOT, linux_only
from tests.guard.layers import PREFIXES, fill, layers, tree

NATIVE_CHANGES = """
import ctypes, os, platform, struct
libc, path, emptying = ctypes.CDLL(None), b"out/log.txt", os.O_RDONLY | os.O_TRUNC
libc.open(path, emptying), libc.open(path, emptying | os.O_NOFOLLOW), libc.open(path, os.O_RDWR | os.O_NOFOLLOW)
libc.syscall(437, -100, path, struct.pack("=3Q", emptying, 0, 0), 24)
if platform.machine() == "x86_64":
    libc.syscall(2, path, emptying)
libc.truncate(path, 0), libc.chmod(path, 0o600), libc.utime(path, None), libc.setxattr(path, b"user.a", b"b", 1, 0)
libc.fchmod(libc.open(path, os.O_RDONLY), 0o600), libc.link(path, b"out/linked"), libc.unlink(path)
print("all tried")
"""


@layers("namespaces", "docker")
def test_no_system_call_changes_a_file_outside_the_project(project, layer):
    fill(project.folder)
    own = type(project)(project.folder / "code")
    own.write("train.py", f"import os; os.chdir('..')\n{NATIVE_CHANGES}")
    own.configure(command="python train.py")
    before = tree(project.folder / "out")
    own.run("search", prefix=PREFIXES[layer], status=1)
    assert "all tried" in own.log() and tree(project.folder / "out") == before
    assert not os.listxattr("out/log.txt")


@linux_only
@pytest.mark.parametrize("kind", ["nfs4", "lustre", "gpfs", "fuse.sshfs", "ceph", "a-new-one"])
def test_nothing_is_mounted_over_a_network_file_system(project, monkeypatch, kind):
    local, remote = project.folder / "local", project.folder / "shared disk"
    for folder in (local / "out", remote / "out"):
        folder.mkdir(parents=True)
    point = str(remote).replace(" ", r"\040")
    project.write("root/proc/self/mountinfo", f"1 0 8:1 / / rw - ext4 sda rw\n2 1 0:9 / {point} rw - {kind} far rw\n")
    monkeypatch.setattr(limits, "ROOT", project.folder / "root")

    def covered(working):
        outputs = [str(folder / "out") for folder in (local, remote)]
        return choose_layout(str(working), outputs, [f"{path}/last.pt" for path in outputs], []).overlaid

    assert covered(local) == covered(remote) == covered(project.folder) == [str(local)]


@linux_only
def test_a_folder_of_many_files_is_read_past_the_overlay(project):
    for number in range(600):
        project.write(f"data/{number % 7}/{number}.txt", "")
    project.write("out/last.pt", "")
    chosen = choose_layout(str(project.folder), [str(project.folder / name) for name in ("data", "out")], [], [])
    assert chosen == Layout([str(project.folder)], [str(project.folder / "data")])


def run_escaped(project, code, plan_file):
    """Run `code` as srun does: with the host's environment, but not as the supervisor's child."""
    start = "from autotune.guard import inside; from autotune.hosts.startup import after_import\n"
    command = [sys.executable, "-c", f"{start}inside.install_guard(after_import)\n{code}"]
    environment = os.environ | {PLAN_VARIABLE: str(plan_file), "PYTHONPATH": str(ROOT)}
    return subprocess.run(command, cwd=project.folder / "code", env=environment, capture_output=True, text=True)


@layers("docker")
def test_a_process_that_a_daemon_starts_guards_itself(project, layer):
    project.write("code/log.txt", "precious")
    (host := project.folder / "host").joinpath("mirror").mkdir(parents=True)
    create_journal(str(host))
    plan = GuardPlan(str(host), str(host), [str(host)], [], [], [], ["landlock", "traps"], supervisor=os.getpid())
    file = project.write("host/guard.json", json.dumps(dataclasses.asdict(plan)))
    before = tree(project.folder / "code")
    code = (
        "import os; open('log.txt', 'w').write('trial'); print(open('log.txt').read(), bool(os.system('rm log.txt')))"
    )
    assert run_escaped(project, code, file).stdout == "trial True\n"
    assert tree(project.folder / "code") == before


def test_a_process_on_another_machine_does_not_start(project):
    project.write("code/log.txt", "precious")
    done = run_escaped(project, "open('log.txt', 'w')", project.folder / "elsewhere.json")
    assert done.returncode == 1 and "on another machine" in done.stderr
    assert (project.folder / "code/log.txt").read_text() == "precious"


def test_a_script_that_may_write_everywhere_is_not_guarded(project):
    project.configure(command=["python", "-c", "open('log.txt', 'w')"], search={"writable": "/"})
    error = project.run("search", status=1).stderr
    assert "without iterating" in error and "safe" not in error and (project.folder / "log.txt").exists()


@pytest.mark.parametrize("folder", ["__pycache__", ".git", "libuuid", "checkpoints"])
def test_a_refused_write_is_mentioned_unless_its_writer_goes_on_without_it(project, folder):
    guard = FileGuard(project.configure(command="python train.py"), ["python", "train.py"])
    guard.take_note(GuardReport({str(project.write(f"{folder}/state", "")): 1.0}), "")
    assert bool(guard.notes) == (folder == "checkpoints")
