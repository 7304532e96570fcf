"""The recipes for real libraries, tuned without an edit."""

import importlib.util
import shlex
import shutil
import subprocess
from unittest.mock import ANY

import pytest
import yaml

from tests.conftest import BIN, FEW_KNOBS, ROOT, Project, ref, wait_until
from tests.guard.layers import PREFIXES, leftovers, tree
from tests.guard.layers import needs as needs_layer

pytestmark = pytest.mark.integration


def needs(*modules):
    missing = [name for name in modules if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}")


def recipe(project, name):
    ignored = shutil.ignore_patterns("data", "tuned", ".autotune", "output")
    shutil.copytree(ROOT / "recipes" / name, project.folder / name, ignore=ignored)
    shutil.copy(ROOT / "recipes/workloads.py", project.folder)
    return Project(project.folder / name)


def narrow(own):
    """Narrow the recipe's search, and return a function that gives its command for some epochs."""
    keys = yaml.safe_load(own.path.read_text())
    own.path.write_text(yaml.safe_dump(keys | {"search": keys.get("search", {}) | FEW_KNOBS}))
    return lambda epochs: [{"90": str(epochs)}.get(word, word) for word in shlex.split(keys["command"])]


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        pytest.param("lightning", "docker", marks=[needs("lightning"), needs_layer("docker")]),
        pytest.param("huggingface", "docker", marks=[needs("transformers", "datasets"), needs_layer("docker")]),
        pytest.param("timm", "docker", marks=[needs("timm"), needs_layer("docker")]),
        pytest.param("ddp", "namespaces", marks=needs_layer("namespaces")),
    ],
)
def test_a_trainer_is_tuned_in_its_real_output_folder_and_then_resumes(project, name, layer):
    own = recipe(project, name)
    command = narrow(own)
    program, *words = command(1)
    subprocess.run([BIN / program, *words], cwd=own.folder, check=True)
    before = tree(project.folder)
    assert any("output" in path for path in before)
    found = own.search(prefix=PREFIXES[layer])
    assert found["verdict"] == "faster" and not any("guard" in note for note in found["notes"])
    assert tree(project.folder) == before | {name: ANY} and not leftovers(own)
    after = own.run("run", "--", *command(2), "--resume")
    assert "Resumed after epoch 1" in after.stdout
    assert "num_workers=4" in after.stderr


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("lightning", marks=needs("lightning")),
        pytest.param("huggingface", marks=needs("transformers", "datasets")),
        pytest.param("timm", marks=needs("timm")),
    ],
)
def test_a_trainer_is_tuned_while_it_trains(project, name):
    (own := recipe(project, name)).path.unlink()
    training = own.start("run", "--live", "--", "python", "train.py", "--epochs", "90")
    try:  # how soon a gain is confirmed depends on how busy the machine is
        wait_until(lambda: list(own.folder.glob("tuned/*/*.yaml")) or training.poll() is not None, 200)
    finally:
        training.terminate()
    said = training.communicate()[1]
    assert own.profiles() and "Traceback" not in said, said
    assert yaml.safe_load(own.profiles()[0].read_text())["settings"]["num_workers"] > 0


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("lightning", marks=needs("lightning")),
        pytest.param("huggingface", marks=needs("transformers", "datasets")),
        pytest.param("timm", marks=needs("timm")),
        "ddp",
    ],
)
def test_a_trainer_has_its_plain_losses_in_an_exact_run(project, name):
    own = recipe(project, name)
    program, *launcher = narrow(own)(1)[:-5]
    script = [*launcher, str(ROOT / "tests/seeded_recipe.py")]
    subprocess.run([BIN / program, *script, "plain", "2", "35"], cwd=own.folder, check=True)
    own.run("run", "--live", "--exact", "--", program, *script, "exact", "2", "35")
    plain, exact = ([path.read_text() for path in sorted(own.folder.glob(f"{run}-*"))] for run in ("plain", "exact"))
    assert exact == plain and len(plain[0].splitlines()) == 35


@needs("webdataset")
def test_a_webdataset_is_tuned(project):
    own = recipe(project, "webdataset")
    command = narrow(own)
    assert own.search("--allow-writes")["verdict"] == "faster"
    after = own.run("run", "--", *command(1))
    assert "num_workers=4" in after.stderr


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


@needs("tensorboard")
@pytest.mark.parametrize(
    ("script", "prefix"),
    [
        ("plain_loop.py", ""),
        pytest.param("with_lightning.py", "", marks=needs("lightning")),
        pytest.param("with_hugging_face.py", "train/", marks=needs("transformers")),
    ],
)
def test_the_metrics_reach_tensorboards_files(project, script, prefix):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    own = recipe(project, "dashboards")
    own.run("run", "--watch", "--", "python", script)
    [file] = own.folder.glob("output/**/events.out.tfevents.*")
    events = EventAccumulator(str(file)).Reload()
    assert len(waits := events.Scalars(f"{prefix}autotune/data_wait")) > 1 and 0 < waits[-1].value <= 1
    assert events.Scalars(f"{prefix}autotune/num_workers")[-1].value == 1
