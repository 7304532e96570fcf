"""The commands on whole scripts that train on the accelerator."""

import json
import os
import subprocess
import sys

import pytest
import yaml

from autotune.profiles.machine import Machine
from autotune.profiles.storage import read_profile
from tests.accelerator.conftest import on_device, simulated_only
from tests.conftest import FEW_KNOBS, IMPORTABLE

SCRIPT = """
import os, sys, torch
from torch.utils.data import DataLoader
from tests.accelerator import workloads

torch.multiprocessing.set_start_method("fork", force=True)  # as the script has no __main__ guard
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
workloads.device()
step = workloads.step(10, sys.argv[1]) if torch.accelerator.is_available() else lambda batch: weight.sum().backward()
weight = torch.ones(1, requires_grad=True)
loader = DataLoader(workloads.Rows(ms={ms}), 4, shuffle=True, num_workers=1)
for number, batch in enumerate(loader):
    step(batch)
    if "RANK" in os.environ:
        torch.distributed.all_reduce(torch.ones(1))
    if number == {steps} and "AUTOTUNE_TRIAL" not in os.environ:
        print(loader.num_workers, batch[0].is_pinned())
        break
"""


def prepare(project, command, ms=10, steps=60, **search):
    project.write("train.py", SCRIPT.format(ms=ms, steps=steps))
    project.path.write_text(yaml.safe_dump({"command": command, "search": FEW_KNOBS | {"allow_writes": True} | search}))


def test_a_script_is_searched_and_then_run_with_its_pinning(project):
    prepare(project, "python train.py 'leaves events'", pin_memory=True)
    found = project.search()
    assert found["verdict"] == "faster" and found["machine"]["gpu"] and found["measured"]["gpu_busy"] > 0.3
    done = project.run("run")
    assert done.stdout == "4 True\n" and "not as tuned" not in done.stderr


@simulated_only
def test_two_ranks_are_searched_and_then_run(project):
    launcher = "python -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    prepare(project, f"{launcher} train.py uploads", pin_memory=False)
    found = project.search()
    assert (found["verdict"], found["machine"]["ranks_per_node"]) == ("faster", 2)
    assert found["measured"]["gpu_busy"] and found["measured"]["ceiling_samples_per_sec"] < 1.1 * 2 * 4 / 0.01
    assert project.run("run").stdout.count("4") == 2


def test_a_watched_run_says_how_busy_the_gpu_was(project):
    prepare(project, "python train.py synchronizes")
    assert "The GPU was busy" in project.run("run", "--watch").stderr
    history = json.loads(next(project.folder.glob(".autotune/*/*/course.json")).read_text())
    assert 0.02 < history["tracks"][0]["gpu_busy"] < 0.5


@simulated_only
def test_a_script_that_falls_back_to_the_cpu_gets_no_profile_for_the_gpu(project):
    prepare(project, "python train.py -")
    found = project.search(env={"SIM_BROKEN": "1"})
    assert any("could not use the GPU (Simulated GPU)" in note for note in found["notes"])
    (path,) = project.profiles()
    assert read_profile(path).machine == Machine(**found["machine"]) and found["machine"]["gpu"] is None


EXIT = """
import atexit, multiprocessing, sys, torch
from autotune import load_tuned_loader
from tests.accelerator import workloads
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter as Iterator

# torch's own cure, where it has one.
Iterator._clean_up_persistent_workers_atexit = staticmethod(lambda: None)
torch.multiprocessing.set_start_method("fork", force=True)
step, loader = workloads.step(1), load_tuned_loader(getattr(workloads, sys.argv[1])(160))
atexit.register(lambda: print([worker.exitcode for worker in workers]))
for batch in loader:
    step(batch)
workers = multiprocessing.active_children()
"""


@pytest.mark.parametrize("dataset", ["Rows", "RowStream"])
@on_device
def test_persistent_workers_with_a_pin_thread_end_at_once_with_the_script(project, dataset):
    """Older torch waits five seconds for each, and then terminates it."""
    project.configure(loader={"batch_size": 4, "num_workers": 1}, search={"num_workers": 1, "pin_memory": True})
    project.profile(num_workers=1, persistent_workers=True)
    assert (
        subprocess.check_output([sys.executable, "-c", EXIT, dataset], env=os.environ | IMPORTABLE, text=True)
        == "[0]\n"
    )


THREADS = """
import torch
from tests.accelerator import workloads

if __name__ == "__main__":
    workloads.device()
    for batch in torch.utils.data.DataLoader(workloads.Rows(8), num_workers=1, pin_memory=True):
        pass
    print(torch.get_num_threads())
"""


def test_an_exact_run_has_the_threads_that_the_scripts_pin_thread_leaves_it(project):
    """Another count would change the last bits of sums on the CPU."""
    command = sys.executable, project.write("train.py", THREADS)
    plain = subprocess.check_output(command, env=os.environ | IMPORTABLE, text=True)
    assert project.run("run", "--live", "--exact", "--", *command).stdout == plain
