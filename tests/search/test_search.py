"""Whole searches, with real processes."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import optuna
import pytest
import yaml
from optuna.storages.journal import JournalFileBackend, JournalStorage

import autotune
from autotune.report.terminal import print_outcome
from tests.conftest import FEW_KNOBS, FORK, HEARS_CTRL_C, ROOT, linux_only, ref, wait_until


def test_a_search_replaces_a_stale_profile_with_one_that_training_uses_and_a_second_keeps_it(project):
    # Without boosts, which a busy machine could make pay in one of the two searches.
    keys = {"step": {"sleep_ms": 20}, "search": {"num_workers": [0, 1, 4], "boost": False}}
    project.configure(ref("Slow", ms=14), **keys)
    stale = project.profile(num_workers=4).path.read_text()
    project.configure(ref("Slow", ms=15), **keys)
    profile = autotune.tune(project.path)
    assert (profile.measured.verdict, profile.measured.step, profile.measured.gpu_busy) == ("faster", "sleep", None)
    assert profile.measured.speedup_interval[0] > 1
    assert autotune.tuned_settings(strict=True).num_workers == profile.settings.num_workers == 4
    assert len(project.marks("builds")) == 1
    assert (project.folder / ".autotune/.gitignore").read_text() == "*\n"
    (stored,) = project.folder.glob(".autotune/*/*/study.log")
    study = optuna.load_study(study_name=None, storage=JournalStorage(JournalFileBackend(str(stored))))
    assert study.best_params["num_workers"] == 4
    written = profile.path.read_text()
    assert str(project.folder) not in written and written != stale

    again = project.run("search", "--verbose")
    assert profile.path.read_text() == written
    for words in ("Faster:", "num_workers: 0 -> 4", "of the ceiling", "stands in", "batch_size: auto", "Kept tuned/"):
        assert words in again.stdout
    assert "samples/s" in again.stderr and "\x1b" not in again.stderr + again.stdout
    project.run("check", "--measure")


def test_a_repeating_stream_is_repaired_and_that_is_said_first(project, capsys):
    stream, loader = ref("Stream", split="none", length=60, ms=2), {"batch_size": 4, "num_workers": 3}
    with project.local(stream, loader=loader, search=FEW_KNOBS | {"num_workers": [1, 3]}) as host:
        print_outcome(host.config, outcome := host.search_knobs())
    out = capsys.readouterr().out
    assert out.startswith("Repaired:") and "get_worker_info" in out and outcome.profile.settings.num_workers == 1
    assert "Each run checks the stream" in out


@pytest.mark.parametrize("is_random", [False, True])
def test_a_memo_that_restarting_workers_lose_is_named_and_used_unless_it_is_random(project, is_random):
    loader, search = {"batch_size": 16, "num_workers": 2}, FEW_KNOBS | {"num_workers": [0, 2, 4]}
    with project.local(ref("Memo", is_random=is_random), step={"sleep_ms": 3}, loader=loader, search=search) as host:
        outcome = host.search_knobs()
    assert outcome.settings.num_workers == (2 if is_random else 0) and not outcome.unresolved_gain
    assert "keeps what it has read, in kept" in " ".join(outcome.warnings)


def test_a_lazily_opened_file_costs_one_more_build_at_most(project):
    project.write("lazy.py", "from tests.workloads import *\ndef make(): mark('builds'); return SharedHandle('lazy')")
    project.configure("lazy.py:make", loader=FORK | {"batch_size": 8}, search=FEW_KNOBS)
    assert project.search()["verdict"] == "faster"
    assert len(project.marks("builds")) == 2 and not project.marks("inherited")


def test_running_out_of_gpu_memory_bounds_the_batch_size(project):
    project.configure(
        ref("Slow", ms=0),
        step=ref("bounded_step", most=20),
        search={"batch_size": "auto", "num_workers": 0, "intra_op_threads": 1},
    )
    found = project.search()
    assert found["settings"]["batch_size"] == 16 and project.marks("too-large") == ["32"]
    assert any("learning rate" in note for note in found["notes"])


@pytest.mark.parametrize(
    "keys", [{"dataset": ref("Faulty", fault="raise", workers=0)}, {"step": ref("faulty_step", fault="raise")}]
)
def test_when_everything_fails_the_users_traceback_is_shown(project, keys):
    project.configure(**keys)
    err = project.run("search", status=1).stderr
    assert "in misbehave" in err and "this sample is cursed" in err and "autotune/measure" not in err
    assert not project.profiles()


def test_a_dataset_that_cannot_be_pickled_is_left_without_workers(project):
    project.configure(ref("Unpicklable"), loader={"num_workers": 2, "multiprocessing_context": "spawn"})
    found = project.search()
    assert (found["verdict"], found["settings"]["num_workers"]) == ("repaired", 0)
    assert "pickle" in found["baseline_fault"] or "local object" in found["baseline_fault"]


@pytest.mark.parametrize(
    ("keys", "budget", "words"),
    [
        ({"step": ref("endless_set_up")}, 3, "before training began"),
        ({"step": ref("slow_start_step", seconds=1000)}, 25, "before the baseline was measured. Set-up took"),
    ],
)
def test_a_budget_that_is_too_short_ends_the_search_and_names_a_better_one(project, keys, budget, words):
    project.configure(**keys)
    err = project.run("search", "--budget", str(budget), status=1).stderr
    assert words in err and int(re.search(r"try --budget (\d+)s", err)[1]) > 45
    assert not project.profiles() and not project.processes()


def trials_so_far(project):
    return sum(path.read_text().count('"trial"') for path in project.folder.glob(".autotune/*/*/trials.jsonl"))


@linux_only
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_an_ended_driver_leaves_nothing_and_the_search_resumes(project, number, status):
    search = FEW_KNOBS | {"num_workers": [2, 4]}
    project.configure(ref("Slow", width=100_000), loader={"batch_size": 4, "num_workers": 2}, search=search)
    (temporary := Path(f"/tmp/t{os.getpid()}-{number}")).mkdir()
    driver = project.start("search", env={"TMPDIR": str(temporary)}, prefix=HEARS_CTRL_C)
    wait_until(lambda: trials_so_far(project) and len(started := project.processes()) > 4 and started)
    ids = [process.pid for process in project.processes()]
    driver.send_signal(number)
    driver.communicate()
    assert driver.returncode == status
    wait_until(lambda: not project.processes())
    assert not [file for pid in ids for file in Path("/dev/shm").glob(f"torch_{pid}_*")]
    assert not [path for path in temporary.iterdir() if "torchinductor" not in path.name] and not project.profiles()
    shutil.rmtree(temporary)
    if number == signal.SIGKILL:
        with next(project.folder.glob(".autotune/*/*/trials.jsonl")).open("a") as journal:
            journal.write('{"request": {"ki')
        err = project.run("search").stderr
        assert "Resuming" in err and "ceiling at" not in err and "reading samples" in err and project.profiles()


def test_two_searches_at_once_leave_one_whole_profile(project):
    project.configure(search=FEW_KNOBS | {"num_workers": [0, 3]})
    for driver in [project.start("search") for _ in range(2)]:
        _, err = driver.communicate()
        assert driver.returncode == 0, err
    assert len(project.profiles()) == 1 and autotune.tuned_settings(strict=True).num_workers == 3


def test_an_unwritable_folder_is_reported_before_anything_runs(project):
    project.configure()
    project.write("tuned", "a file in the way")
    assert "did not start" in project.run("search", status=1).stderr
    assert not project.marks("builds")


def test_a_profile_of_a_newer_format_is_not_replaced(project):
    project.configure()
    (path := project.profile(num_workers=1).path).write_text("format: 99\n")
    assert "Upgrade" in project.run("search", status=1).stderr
    assert path.read_text() == "format: 99\n"


@linux_only
def test_with_dockers_shared_memory_the_pick_fits_and_the_advice_names_the_flag(project):
    private = [
        "unshare",
        "--mount",
        "--map-root-user",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64m none /dev/shm && "$@"',
        "-",
    ]
    if not shutil.which("unshare") or subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("needs a private mount namespace")
    project.configure(
        ref("Slow", ms=20, width=500_000), loader={"batch_size": 4, "num_workers": 8}, search={"boost": False}
    )
    found = project.search(prefix=private)
    settings = found["settings"]
    assert found["verdict"] == "repaired" and "--shm-size" in json.dumps(found["excluded"])
    assert 0 < settings["num_workers"] * settings["prefetch_factor"] * 8 < 32
    assert not any(trial["failure"] for trial in found["trials"])


def test_the_quickstart_tunes_and_trains_outside_the_checkout(project):
    ignored = shutil.ignore_patterns("data", "tuned", ".autotune")
    shutil.copytree(ROOT / "recipes/quickstart", project.folder, dirs_exist_ok=True, ignore=ignored)
    keys = yaml.safe_load(project.path.read_text())
    project.path.write_text(yaml.safe_dump(keys | {"search": keys["search"] | FEW_KNOBS | {"num_workers": [1, 2]}}))
    found = project.search()
    workers = found.get("boost", {}).get("num_workers", found["settings"]["num_workers"])
    trained = project.run("run", "--", "python", "train.py", "--epochs", "2")
    losses = [float(line.split()[3].rstrip(",")) for line in trained.stdout.splitlines()]
    assert f"num_workers={workers}" in trained.stderr and losses[1] < losses[0]
