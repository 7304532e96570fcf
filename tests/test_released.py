"""What commit 774c7c1 wrote, in `released/`, and the names that it offered."""

import inspect
import json
import shutil
from pathlib import Path

import pytest

import autotune

RELEASED = Path(__file__).with_name("released")
pytestmark = pytest.mark.filterwarnings("error::autotune.AutotuneWarning")


@pytest.fixture
def old(project):
    shutil.copytree(RELEASED, project.folder, dirs_exist_ok=True)
    (project.folder / "records").rename(project.folder / ".autotune")
    return project


def profile(name):
    return {"AUTOTUNE_PROFILE": f"tuned/{name}/intel-xeon-2cpu.yaml"}


def keys(document, path=""):
    if isinstance(document, list):
        return {key for item in document for key in keys(item, path)}
    items = document.items() if isinstance(document, dict) else ()
    return {key for name, value in items for key in (f"{path}.{name}", *keys(value, f"{path}.{name}"))}


@pytest.mark.parametrize("name", ["factories", "script"])
def test_its_profiles_are_fresh_and_its_records_make_a_report(old, name):
    assert "is fresh" in old.run("check", f"{name}.yaml").stdout
    old.run("report", f"{name}.yaml")
    page = (old.folder / "autotune-report.html").read_text()
    assert "Faster:" in page and page.count("<svg") == 3 and page.count("<td>confirm</td>") >= 4


def test_its_profiles_are_applied(old, monkeypatch):
    assert "workers 3" in old.run("run", "script.yaml", "--", "python", "train.py", "1", env=profile("script")).stdout
    monkeypatch.setenv(*profile("factories").popitem())
    assert autotune.load_tuned_loader(range(8), config="factories.yaml", strict=True).num_workers == 3


def test_every_json_key_is_still_printed(old):
    shown = json.loads(old.run("show", "script.yaml", "--json").stdout)
    assert keys(json.loads((RELEASED / "show.json").read_text())) <= keys(shown)
    shutil.rmtree(old.folder / "tuned")
    assert keys(json.loads((RELEASED / "search.json").read_text())) <= keys(old.search("script.yaml"))


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("tune", "config budget seed ranks"),
        ("tuned_settings", "config strict"),
        ("load_tuned_loader", "dataset config train loader_cls strict"),
        ("Profile", "path settings searched measured machine workload requires"),
        (
            "Settings",
            "num_workers batch_size prefetch_factor pin_memory persistent_workers intra_op_threads worker_threads",
        ),
    ],
)
def test_its_functions_and_classes_take_the_same_arguments(name, parameters):
    assert " ".join(inspect.signature(getattr(autotune, name)).parameters).startswith(parameters)
