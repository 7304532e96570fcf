import dataclasses
import json
import socket

import pytest
import yaml

from autotune import ConfigError, WorkloadError
from autotune.profiles.machine import Machine
from autotune.profiles.storage import write_profile
from tests.conftest import ROOT, Project

SCRIPT = """
import os, sys, time, torch
from torch.utils.data import DataLoader
from tests.workloads import OwnLoader, Slow, as_mapping, mark

torch.multiprocessing.set_start_method("fork", force=True)  # as the script has no __main__ guard
mark("starts", os.environ.get("AUTOTUNE_TRIAL"), os.environ.get("WANDB_MODE"), *sys.argv[1:])
model = torch.nn.Linear(2, 1)
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
validation = DataLoader(Slow(8, 0), 2)
train = {train}
next(iter(validation))
os.makedirs("epoch-0", exist_ok=True)
torch.save(0, "epoch-0/model.pt")
for epoch in range({epochs} if "AUTOTUNE_TRIAL" in os.environ else 1):
    for batch in validation:
        pass
    for batch in train:
        model(batch["x"]).sum().backward()
        time.sleep(0.02)
mark("workers", train.num_workers, validation.num_workers, type(iter(train)).__name__, train.batch_size)
"""
TRAIN = "OwnLoader(Slow(160, 15), 4, shuffle=True, collate_fn=as_mapping)"
FEW = {
    "allow_writes": True,
    "writable": ["starts", "workers"],
    "num_workers": [0, 4],
    "persistent_workers": False,
    "intra_op_threads": 1,
    "boost": False,
}
TORCHRUN = "torchrun --master-addr 127.0.0.1"


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def script(project, train=TRAIN, epochs=900):
    project.write("starts", "")
    project.write("train.py", SCRIPT.format(train=train, epochs=epochs))


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def test_an_unmodified_script_is_tuned_and_then_run_with_the_result(project):
    script(project)
    project.write("train.py", (project.folder / "train.py").read_text().replace('mark("starts",', 'print("start",'))
    done = project.run("search", "--json", "--", "python", "train.py", "{scratch}")
    found = json.loads(done.stdout)
    assert yaml.safe_load(project.path.read_text()) == {"command": "python train.py '{scratch}'"}
    assert "OwnLoader over Slow, shuffled, 160 items. To take" in done.stderr
    assert found["verdict"] == "faster" and "batch_size" not in found["searched"]
    assert project.log().count(f"start 1 disabled {project.folder}/.autotune/") == project.log().count("start") == 1
    assert not (project.folder / "epoch-0").exists()

    project.run("run", "train_cfg.yaml", "--", "python", "train.py")
    assert project.marks("workers") == [f"{found['settings']['num_workers']} 0 MapIterator 4"]
    assert "not overwritten" in project.run("search", "--", "python", "other.py", status=2).stderr


@pytest.mark.parametrize("command", ["sh -c 'PYTHONPATH=. python train.py'", "python -I train.py"])
def test_a_script_that_the_hooks_do_not_reach_is_stopped(project, command):
    project.write("train.py", "import torch, time\ntime.sleep(30)\ntorch.save(0, 'last.pt')")
    with pytest.raises(ConfigError, match="PYTHONPATH"), project.host(command=command, search=FEW):
        pass
    assert not (project.folder / "last.pt").exists()


def test_run_leaves_other_loaders_alone_and_says_when_none_was_tuned(project):
    script(project, "DataLoader(Slow(100, 0), 4, collate_fn=as_mapping)")
    config = project.configure(command="python train.py")
    profile = project.profile(num_workers=2)
    # The validation loader comes first here, and has the place that the search recorded.
    for items, workers in ((100, "2 0"), (1000, "0 0")):
        taken = {"loader": "Slow, in order, no. 1", "loader_items": items}
        write_profile(dataclasses.replace(profile, workload=profile.workload | taken))
        done = project.run("run", str(config.path))
        assert project.marks("workers")[-1].startswith(workers)
        assert done.stderr.count("no loader was tuned") == (workers == "0 0")


def test_run_refuses_a_filled_batch_size_that_other_nodes_may_not_share(project):
    script(project)
    project.configure(command="WORLD_SIZE=2 LOCAL_WORLD_SIZE=1 python train.py {batch_size}")
    project.profile(batch_size=8)
    project.profile(machine=Machine("another", 8, None, 1), batch_size=16)
    assert "different batch sizes" in project.run("run", status=1).stderr


def test_the_config_can_choose_the_loader(project):
    script(project)
    with project.host(command="python train.py", train_loader=1, search=FEW) as host:
        assert host.workload.baseline.batch_size == 2
    with (
        pytest.raises(ConfigError, match="It has 1: Slow; 2: Slow, shuffled"),
        project.host(command="python train.py", train_loader="Other", search=FEW),
    ):
        pass


def test_arguments_passed_to_load_tuned_loader_stay_fixed(project):
    train = "__import__('autotune').load_tuned_loader(Slow(), collate_fn=as_mapping, prefetch_factor=3)"
    script(project, train)
    with project.host(command="python train.py", loader={"batch_size": 4, "num_workers": 1}, search=FEW) as host:
        assert "prefetch_factor" not in host.workload.tunable and host.workload.baseline.prefetch_factor == 3
        assert [host.measure(batch_size=size).batch_samples for size in (4, 8, 4)] == [4, 8, 4]
    assert len(project.marks("starts")) == 3


def test_a_placeholder_lets_the_batch_size_be_searched_and_applied(project):
    script(project, "DataLoader(Slow(2000, 0), int(sys.argv[1]), shuffle=True, collate_fn=as_mapping)")
    search = FEW | {"num_workers": 0, "batch_size": [50, 200]}
    project.configure(command="python train.py {batch_size}", loader={"batch_size": 50}, search=search)
    assert project.search()["settings"]["batch_size"] == 200
    project.run("run")
    assert project.marks("workers")[0].endswith(" 200")


def test_a_script_that_ends_first_is_started_again(project):
    script(project, f"__import__('itertools').islice({TRAIN}, 40)", epochs=1)
    project.write("train.py", (project.folder / "train.py").read_text().rpartition('mark("workers"')[0])
    with project.host(command="python train.py", search=FEW) as host:
        assert all(host.ask("trial", seconds=2, num_workers=4).measurement for _ in range(2))
    assert len(project.marks("starts")) > 1


def test_a_script_without_backward_has_its_busiest_loader_taken(project):
    project.write(
        "train.py",
        "import torch\nfor n in (2, 9):\n  for _ in torch.utils.data.DataLoader(range(n * 9), n): pass\n  for _ "
        "in torch.utils.data.DataLoader(range(900), 3): pass",
    )
    with project.host(command="python train.py", search=FEW) as host:
        assert host.workload.baseline.batch_size == 3


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("print('done')", "without iterating a torch DataLoader"),
        ("import torch\nwhile True: torch.ones(1, requires_grad=True).backward()", "without iterating"),
        ("raise KeyError('typo')", "KeyError: 'typo'"),
    ],
)
def test_a_script_that_cannot_be_tuned_is_told_why(project, body, words):
    project.write("train.py", body)
    with pytest.raises(WorkloadError, match=words), project.host(command="python train.py", search=FEW):
        pass


@pytest.mark.timeout(600)
def test_two_nodes_make_one_search_with_one_batch_size(project):
    nodes, port = [Project(project.folder / name) for name in "ab"], free_port()
    for number, node in enumerate(nodes):
        script(node, "DataLoader(Slow(4000, 0), int(sys.argv[1]), shuffle=True, collate_fn=as_mapping)")
        command = f"{TORCHRUN} --master-port {port} --nnodes 2 --node-rank ${{env:NODE}} train.py {{batch_size}}"
        node.configure(
            command=command, loader={"batch_size": 8}, search=FEW | {"num_workers": 0, "batch_size": [8, 32]}
        )
        node.driver = node.start("search", "--json", env={"NODE": str(number)}, prefix=["taskset", "-c", "0"] * number)
    results = []
    for node in nodes:
        out, err = node.driver.communicate()
        assert node.driver.returncode == 0, err
        results.append(json.loads(out))
    assert results[0]["trials"] == results[1]["trials"]
    assert [each["settings"]["batch_size"] for each in results] == [32, 32]
    assert results[1]["machine"]["cpus_per_rank"] == 1 and all(len(node.profiles()) == 1 for node in nodes)
