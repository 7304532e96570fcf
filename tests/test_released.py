"""What each release wrote, and the names that it offered. `released/` has a folder for each, named by its commit."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.utils.data import TensorDataset

import autotune
from autotune.config.train_config import load_config
from autotune.report.storage import latest_result
from autotune.report.terminal import outcome_document
from tests.interface import interface

RELEASED = Path(__file__).with_name("released")
FIRST, SECOND = "774c7c1", "7445093"
pytestmark = pytest.mark.filterwarnings("error::autotune.AutotuneWarning")


def unpack(project, release):
    shutil.copytree(RELEASED / release, project.folder, dirs_exist_ok=True)
    (project.folder / "records").rename(project.folder / ".autotune")


def profile(project, name):
    [path] = project.folder.glob(f"tuned/{name}/*.yaml")
    return {"AUTOTUNE_PROFILE": str(path)}


def keys(document, path=""):
    if isinstance(document, list):
        return {key for item in document for key in keys(item, path)}
    items = document.items() if isinstance(document, dict) else ()
    return {key for name, value in items for key in (f"{path}.{name}", *keys(value, f"{path}.{name}"))}


def report(project, name):
    project.run("report", f"{name}.yaml")
    return (project.folder / "autotune-report.html").read_text()


@pytest.mark.parametrize(
    ("release", "name"), [(FIRST, "factories"), (FIRST, "script"), (SECOND, "choices"), (SECOND, "script")]
)
def test_a_searchs_profile_is_fresh_and_its_records_make_a_report(project, release, name):
    unpack(project, release)
    assert "is fresh" in project.run("check", f"{name}.yaml").stdout
    page = report(project, name)
    assert "Faster:" in page and page.count("<svg") >= 3 and page.count("<td>confirm</td>") >= 3


def test_a_live_runs_profile_is_fresh_and_its_history_makes_a_report(project):
    unpack(project, SECOND)
    assert "is fresh" in project.run("check", "live.yaml").stdout
    page = report(project, "live")
    assert "Rows, shuffled" in page and "<svg" in page and "trying num_workers" in page


@pytest.mark.parametrize(("release", "name"), [(FIRST, "script"), (SECOND, "script"), (SECOND, "live")])
def test_a_scripts_profile_is_applied(project, release, name):
    unpack(project, release)
    ran = project.run("run", f"{name}.yaml", "--", "python", "train.py", "1", env=profile(project, name))
    assert "workers 3" in ran.stdout


def test_a_datasets_profile_is_applied(project, monkeypatch):
    unpack(project, FIRST)
    monkeypatch.setenv(*profile(project, "factories").popitem())
    assert autotune.load_tuned_loader(range(8), config="factories.yaml", strict=True).num_workers == 3


def test_boosts_are_applied(project, monkeypatch):
    unpack(project, SECOND)
    monkeypatch.setenv(*profile(project, "boosted").popitem())
    loader = autotune.load_tuned_loader(TensorDataset(torch.zeros(400_000, 8)), config="boosted.yaml", strict=True)
    assert loader.num_workers == 0 and dict(loader.worker_init_fn.boosts) == {"indexing": "batch"}


def test_choices_are_applied(project, monkeypatch):
    unpack(project, SECOND)
    monkeypatch.setenv(*profile(project, "choices").popitem())
    assert autotune.load_tuned_loader(config="choices.yaml", strict=True).dataset.seconds == 0.002


@pytest.mark.parametrize(("release", "name"), [(FIRST, "script"), (SECOND, "boosted")])
def test_show_prints_every_json_key(project, release, name):
    unpack(project, release)
    shown = json.loads(project.run("show", f"{name}.yaml", "--json").stdout)
    assert keys(json.loads((project.folder / "show.json").read_text())) <= keys(shown)


@pytest.mark.parametrize(("release", "name"), [(FIRST, "script"), (SECOND, "choices")])
def test_a_searchs_json_has_every_key(project, release, name):
    unpack(project, release)
    printed = json.dumps(outcome_document(latest_result(load_config(f"{name}.yaml"))))
    assert keys(json.loads((project.folder / "search.json").read_text())) <= keys(json.loads(printed))


def test_every_name_argument_command_and_flag_is_still_there():
    released = {line for path in RELEASED.glob("*/interface.txt") for line in path.read_text().splitlines()}
    assert "autotune search --budget" in released and not released - set(interface())
