"""What CUDA, NCCL and MPS need of the guard."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from benchmarks.accelerator import build
from tests.guard.layers import layers, needs
from tests.guard.test_saving import prepare, run_to_its_end

SHARED_MEMORY = """
print("device", os.stat("/dev/shm").st_dev)
write(mine := "/dev/shm/nccl-{name}")
os.unlink(mine)
try:
    write("/dev/shm/{name}/data")
except OSError:
    pass
"""


@layers("namespaces", "user", "docker")
def test_ranks_with_a_search_each_have_the_nodes_shared_memory_and_leave_its_data_alone(project, layer):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        (data := Path(folder, "data")).write_text("precious")
        prepare(project, SHARED_MEMORY.format(name=data.parent.name))
        run_to_its_end(project, layer, env={"SLURM_PROCID": "0", "SLURM_STEP_ID": "0", "SLURM_NTASKS_PER_NODE": "2"})
        assert data.read_text() == "precious"
    assert f"device {os.stat('/dev/shm').st_dev}\n" in project.log()


@needs("namespaces")
def test_the_script_reaches_mps(project, tmp_path_factory):
    (pipes := tmp_path_factory.mktemp("mps")).joinpath("control").touch()
    prepare(project, f"write('{pipes}/control_lock'); print('device', os.stat('/dev/shm').st_dev)")
    run_to_its_end(project, "namespaces", env={"CUDA_MPS_PIPE_DIRECTORY": str(pipes)})
    assert (pipes / "control_lock").exists() and f"device {os.stat('/dev/shm').st_dev}\n" in project.log()


CUDA = r"""
#include <stdio.h>
#include <sys/prctl.h>
int cuInit(unsigned flags) {
    FILE *file = fopen("started", "a");
    fprintf(file, "setuid %s\n", prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0) ? "is blocked" : "works");
    return fclose(file);
}
"""


@needs("docker")
@pytest.mark.skipif(os.path.exists("/dev/nvidia-uvm"), reason="CUDA has run on this host")
@pytest.mark.skipif(not build.can_be_built(), reason=f"needs {build.NEEDS}")
def test_cuda_is_started_once_outside_the_guard_on_a_fresh_host(project, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"], input=CUDA, text=True)
    prepare(project, "print(open('started').read())")
    run_to_its_end(project, "namespaces", env={"LD_LIBRARY_PATH": f"{folder}:{build.built()}"})
    is_blocked = "NoNewPrivs:\t1" in Path("/proc/self/status").read_text()
    assert project.marks("started") == ["setuid is blocked" if is_blocked else "setuid works"]
