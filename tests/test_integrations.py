"""The recipes for real libraries, tuned without an edit."""

import importlib.util
import re
import shlex
import shutil
import subprocess

import pytest
import yaml

from tests.conftest import BIN, ROOT, Project, ref

pytestmark = pytest.mark.integration
FEW = {"num_workers": [0, 1, 4], "intra_op_threads": 1, "allow_writes": True}


def needs(*modules):
    missing = [name for name in modules if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}")


def recipe(project, name):
    ignored = shutil.ignore_patterns("data", "tuned", ".autotune", "output")
    shutil.copytree(ROOT / "recipes" / name, project.folder / name, ignore=ignored)
    shutil.copy(ROOT / "recipes/workloads.py", project.folder)
    return Project(project.folder / name)


def checkpoints(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "lightning_logs" not in path.parts)
    return {path: path.read_bytes() for path in files}


def rate(output):
    return int(re.findall(r"(\d+) samples/s", output)[-1])


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("lightning", marks=needs("lightning")),
        pytest.param("huggingface", marks=needs("transformers", "datasets", "accelerate")),
        pytest.param("timm", marks=needs("timm")),
        pytest.param("webdataset", marks=needs("webdataset")),
        "ddp",
    ],
)
def test_a_library_is_tuned_and_its_checkpoints_are_left_alone(project, name):
    own = recipe(project, name)
    # Pointed at the real output folder, which a first, untuned run has filled.
    command = shlex.split(yaml.safe_load(own.path.read_text())["command"].replace("{scratch}", "output"))
    short = [{"90": "1"}.get(word, word) for word in command]  # epochs
    before = subprocess.check_output([BIN / short[0], *short[1:]], cwd=own.folder, text=True)
    saved = checkpoints(own.folder / "output")
    own.path.write_text(yaml.safe_dump({"command": command, "search": FEW}))
    assert own.search()["verdict"] == "faster"
    assert checkpoints(own.folder / "output") == saved
    after = own.run("run", "--", *short)
    assert "num_workers=4" in after.stderr and rate(after.stdout) > rate(before)


@needs("lightning")
def test_ranks_that_lightning_starts_itself_are_tuned_together(project):
    own = recipe(project, "lightning")
    with own.host(command="python train.py --devices 2 --epochs 90 --out {scratch}") as host:
        assert host.workload.machine.ranks_per_node == 2
        assert host.measure(num_workers=2).loads.count


@pytest.mark.parametrize("name", [pytest.param(name, marks=needs(name)) for name in ("timm", "webdataset")])
def test_a_librarys_loader_works_as_a_factory(project, name):
    own = recipe(project, name)
    keys = yaml.safe_load((own.folder / "factory.yaml").read_text())
    with own.host(**keys) as host:
        assert host.measure(num_workers=2).batch_samples == 16
        assert host.check(2).problem is None


@needs("datasets")
def test_the_epoch_reaches_persistent_workers_of_a_hugging_face_stream(project):
    with project.host(ref("hugging_face_stream")) as host:
        assert host.workload.has_set_epoch
        assert host.check(1, "epochs").problem is None
        assert (host.check(2).problem, host.check(6).shards) == (None, 4)
