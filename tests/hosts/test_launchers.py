"""Launchers other than torchrun, as the variables and CPU masks that they give their ranks."""

import json
import os
import subprocess
import sys

import pytest

from autotune import tuned_settings
from autotune.profiles import limits, machine
from tests.conftest import ROOT, linux_only
from tests.guard.layers import PREFIXES, needs
from tests.hosts.test_scripts import FEW, free_port, script

two_cpus = pytest.mark.skipif(limits.allowed_cpus() < 2, reason="needs two CPUs")


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def test_a_search_that_srun_starts_for_each_gpu_writes_the_profile_that_training_finds(project):
    script(project)
    project.configure(command="python train.py", search=FEW)
    job = {"SLURM_NTASKS": "2", "SLURM_STEP_ID": "0", "SLURM_STEP_TASKS_PER_NODE": "2", "WORLD_SIZE": "2"}
    job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    for words in (["search", "--json"], ["run"]):
        tasks = [project.start(*words, env=job | {"SLURM_PROCID": rank, "RANK": rank}) for rank in "01"]
        outputs = [task.communicate() for task in tasks]
        assert [task.returncode for task in tasks] == [0, 0], outputs
        if "search" in words:
            assert json.loads(outputs[0][0])["machine"]["ranks_per_node"] == 2 and len(project.profiles()) == 1
    assert [line.split()[0] for line in project.marks("workers")] == ["4", "4"]


@linux_only
@two_cpus
@pytest.mark.parametrize(("launcher", "rank", "share"), [(2, 1, 1), (2, 2, 1), (1, 1, 0.5)])
def test_the_cpus_of_a_bound_rank_are_not_divided_again(launcher, rank, share):
    cpus = [",".join(map(str, sorted(os.sched_getaffinity(0))[:count])) for count in (launcher, rank)]
    ask = "from autotune.profiles import machine; print(machine.cpus_per_rank(2))"
    start = f"LOCAL_RANK=1 taskset -c {cpus[1]} {sys.executable} -c '{ask}'; true"
    assert float(subprocess.check_output(["taskset", "-c", cpus[0], "sh", "-c", start])) == share


def test_a_profile_is_found_under_the_name_that_its_machine_had_when_it_was_written(project, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    project.configure()
    project.profile(machine=machine.detect(), num_workers=5)
    monkeypatch.setattr(machine, "gpu_names", lambda: ("Instinct MI300X", None))
    monkeypatch.setattr(machine, "_launchers_cpus", lambda: 2 * limits.allowed_cpus())
    assert tuned_settings(strict=True).num_workers == 5
    project.profile(machine=machine.detect(), num_workers=6)
    assert tuned_settings(strict=True).num_workers == 6


def test_a_rank_that_the_command_starts_on_another_node_does_not_train(project):
    """Like DeepSpeed's, this launcher carries only the variables that begin with PYTHON."""
    project.write("launch.sh", 'env -i PYTHONPATH="$(echo "$PYTHONPATH" | sed s,/autotune-search,/elsewhere\\&,)" "$@"')
    project.write("train.py", "print('trained')")
    project.configure(command=f"sh launch.sh {sys.executable} train.py", search=FEW)
    assert "Run the search on every node" in project.run("search", status=1).stderr
    assert "trained" not in project.log()


@needs("namespaces")
def test_ranks_need_no_host_name_that_resolves(project):
    program = (
        "import pathlib, socket; socket.sethostname('nowhere.invalid'); from tests.conftest import Project\n"
        "with Project(pathlib.Path.cwd()).host(ranks=2) as host: print(host.workload.world, host.check(1).problem)"
    )
    command = [*PREFIXES["namespaces"], "unshare", "--uts", "--map-root-user", sys.executable, "-c", program]
    assert subprocess.check_output(command, text=True) == "2 None\n"
