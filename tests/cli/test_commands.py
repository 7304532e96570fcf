import json
import signal

import pytest

from autotune.config.train_config import load_config
from autotune.profiles.machine import Machine
from autotune.profiles.storage import Measured
from tests.conftest import ref

CLUSTER = Machine("Big Iron", 12, "NVIDIA H100", 8)


def test_init_writes_a_valid_config_and_never_overwrites(project):
    project.run("init")
    assert load_config(project.path).baseline == {"batch_size": 64, "num_workers": 4}
    project.path.write_text("mine")
    project.run("init", status=2)
    assert project.path.read_text() == "mine"


@pytest.mark.parametrize(
    "words", [("--budget", "soon"), ("missing.yaml",), ("--ranks", "0"), ("--nonsense",), ("python", "a.py")]
)
def test_a_bad_call_exits_2_without_a_traceback(project, words):
    project.configure()
    assert "Traceback" not in project.run("search", *words, status=2).stderr


def test_a_bad_config_is_refused_before_torch_is_imported(project):
    project.configure("nowhere.py:make")
    done = project.run("search", "--json", status=2, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "nowhere.py" in json.loads(done.stdout)["error"]
    assert "autotune.config" in done.stderr and " torch" not in done.stderr


@pytest.mark.parametrize(("name", "advice"), [("step", "def make_step()"), ("make_pair", "with one argument")])
def test_a_step_of_the_wrong_shape_is_explained(project, name, advice):
    project.write("model.py", "def step(batch): pass\ndef make_pair(): return lambda x, y: None\n")
    project.configure(step=f"model.py:{name}")
    assert advice in project.run("search", status=2).stderr


def test_a_name_that_stdout_cannot_encode_is_still_shown(project):
    project.configure(name="Zo\u00eb")
    project.profile(num_workers=1)
    assert "Zo\\xeb" in project.run("check", env={"PYTHONIOENCODING": "ascii"}).stdout


def test_a_dry_run_shows_the_space_and_runs_nothing(project):
    project.configure(search={"batch_size": [8, 16]})
    assert "batch_size: 8, 16" in project.run("search", "--dry-run").stdout
    assert max(project.search("--dry-run")["space"]["num_workers"]) >= 64
    assert not project.marks("builds") and not (project.folder / ".autotune").exists()


def test_show_compares_all_machines(project):
    project.configure()
    assert "no profile" in project.run("show").stdout
    own = project.profile(num_workers=3)
    project.profile(machine=CLUSTER, num_workers=11)
    out = project.run("show").stdout
    assert "num_workers: 3" in out and f"* {own.path.stem}" in out and "big-iron-12cpu-h100-8ranks" in out
    profiles = json.loads(project.run("show", "--json").stdout)["profiles"]
    assert sorted(each["this_machine"] for each in profiles) == [False, True]


def test_check_needs_no_data_and_fails_on_missing_stale_and_invalid_profiles(project):
    project.configure({"_target_": "absent.py:make", "root": "${env:NOT_SET_IN_CI}"})
    assert "no profile" in project.run("check", status=1).stdout
    project.profile(machine=CLUSTER, batch_size=32)
    assert "sets batch_size=32, which 'search:' does not offer" in project.run("check").stdout
    project.configure("absent.py:other")
    own = project.profile(batch_size=64)
    assert "stale: dataset" in project.run("check", status=1).stdout
    assert "disagree on the batch size" in project.run("check", "--machine", own.path.stem).stdout
    project.run("check", "--machine", "h100", status=1)
    project.run("check", "--machine", "nowhere", status=1)
    project.write("tuned/train_cfg/broken.yaml", "settings: [")
    assert not json.loads(project.run("check", "--machine", own.path.stem, "--json", status=1).stdout)["ok"]


def test_check_measure_fails_a_profile_that_has_slowed(project):
    project.configure(ref("Slow", ms=10))
    project.profile(num_workers=1, measured=Measured("faster", 400.0))
    assert "slowed" in project.run("check", "--measure", status=1).stdout


def test_export_prints_arguments_and_names_the_rest(project):
    project.configure()
    project.run("export", status=1)
    project.profile(num_workers=3, batch_size=4, prefetch_factor=8)
    done = project.run("export", "--format", "timm")
    assert done.stdout == "--workers 3 --batch-size 4\n" and "prefetch_factor=8" in done.stderr


def test_report_without_records_says_what_to_run(project):
    project.configure()
    assert "autotune search" in project.run("report", status=1).stderr


def test_run_passes_on_the_exit_status_and_signals(project):
    project.configure()
    project.run("run", "--", "python", "-c", "raise SystemExit(7)", status=7)
    waiting = project.start("run", "--", "python", "-uc", "import time; print(); time.sleep(60)")
    waiting.stdout.readline()
    waiting.terminate()
    waiting.communicate()
    assert waiting.returncode == -signal.SIGTERM
