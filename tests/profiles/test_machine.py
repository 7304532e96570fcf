import subprocess
import sys

import pytest

from autotune import AutotuneWarning
from autotune.profiles import limits, machine
from autotune.profiles.limits import SystemMemory, cpu_quota, shared_memory_free
from tests.conftest import linux_only

GB = 2**30
V2 = {"proc/self/cgroup": "0::/job/step", "proc/self/mountinfo": "1 0 0:1 / /cg rw - cgroup2 none rw"}
V1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
    "proc/self/mountinfo": "1 0 0:1 /docker/abc /cg/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "2 0 0:2 /docker/abc /cg/memory rw - cgroup cgroup rw,memory",
}


@pytest.fixture
def system(project, monkeypatch):
    monkeypatch.setattr(limits, "ROOT", project.folder)
    return lambda files: [project.write(name, str(text)) for name, text in files.items()]


def test_the_tightest_ancestor_of_a_v2_group_counts(system):
    system(V2 | {"cg/job/cpu.max": "50000 100000", "cg/job/step/cpu.max": "max 100000"})
    system({"cg/job/step/memory.max": "max", "cg/job/memory.high": GB, "cg/job/memory.current": GB - 100})
    system({"cg/job/memory.stat": "anon 5\ninactive_file 900\n"})
    assert machine.detect().cpus_per_rank == 0.5
    assert (SystemMemory().total, SystemMemory().free()) == (GB, 1000)


def test_v1_limits_are_found_inside_a_container(system):
    system(V1 | {"cg/cpu/cpu.cfs_quota_us": 75000, "cg/cpu/cpu.cfs_period_us": 100000})
    system({"cg/memory/memory.limit_in_bytes": GB, "cg/memory/memory.usage_in_bytes": GB // 2})
    assert cpu_quota() == 0.75
    assert SystemMemory().free() == GB // 2


def test_unlimited_and_absent_groups_limit_nothing(system):
    physical = SystemMemory().total
    assert cpu_quota() is shared_memory_free() is None
    system(V1 | {"cg/cpu/cpu.cfs_quota_us": -1, "cg/cpu/cpu.cfs_period_us": 100000})
    system({"cg/memory/memory.limit_in_bytes": 2**63 - 4096})
    assert (cpu_quota(), SystemMemory().total) == (None, physical)


@linux_only
def test_affinity_limits_the_usable_cpus():
    program = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); from autotune.profiles import machine"
    )
    assert subprocess.check_output([sys.executable, "-c", f"{program}; print(machine.cpus_per_rank(1))"]) == b"1.0\n"


@pytest.mark.parametrize(
    ("environment", "ranks"),
    [
        ({}, 1),
        ({"AUTOTUNE_RANKS": "4", "LOCAL_WORLD_SIZE": "2"}, 4),
        ({"LOCAL_WORLD_SIZE": "2", "WORLD_SIZE": "8"}, 2),
        ({"LOCAL_SIZE": "4", "WORLD_SIZE": "8"}, 4),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "3"}, 3),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_TASKS_PER_NODE": "4(x2)"}, 4),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS_PER_NODE": "4", "ENVIRONMENT": "BATCH"}, 1),
        ({"WORLD_SIZE": "2", "NODE_RANK": "0", "MASTER_ADDR": "127.0.0.1"}, 2),
    ],
)
@pytest.mark.filterwarnings("error")
def test_ranks_come_from_the_launcher(monkeypatch, environment, ranks):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert machine.ranks_per_node() == ranks


def test_a_distributed_job_that_does_not_say_its_ranks_warns(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "16")
    with pytest.warns(AutotuneWarning, match="AUTOTUNE_RANKS"):
        assert machine.ranks_per_node() == 1


def test_a_machine_has_a_readable_name():
    node = machine.Machine("Intel(R) Xeon(R) Gold 6248 CPU @ 2.50GHz", 10, "NVIDIA A100-SXM4-80GB", 8)
    assert node.name == "intel-xeon-gold-6248-10cpu-a100-sxm4-80gb-8ranks"
