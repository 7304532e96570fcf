"""Loaders whose trainer creates torch's iterators itself, as Ultralytics and fastai do."""

import json
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from autotune.loading.borrowed import _stream_view
from autotune.loading.objects import as_written, walk_objects
from autotune.report.trainer_flags import worker_flag

TRAINERS = str(Path(__file__).with_name("trainers.py"))


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    for number in range(48):
        pixels = np.random.default_rng(number).integers(0, 32, (640, 640, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png", compress_level=1)
    return str(folder)


@pytest.mark.parametrize(
    ("kind", "workers", "name"), [("Endless", 0, "Mosaics"), ("Endless", 2, "Mosaics"), ("Dealer", 2, "Dealer")]
)
def test_it_is_found_and_cached_and_trains_as_without_autotune(project, pictures, kind, workers, name):
    command = [sys.executable, TRAINERS, kind, pictures, "12", f"--workers={workers}"]
    plain = subprocess.run(command, check=True, capture_output=True, text=True)
    live = project.run("run", "--live", "--", *command)
    assert live.stdout == plain.stdout
    assert f" over {name}" in live.stderr.splitlines()[0] and "Its workers stay as" in live.stderr
    assert "the cache keeps the results of Pillow" in live.stderr


def test_a_watched_run_times_its_epochs_and_names_its_slow_line(project, pictures):
    done = project.run("run", "--watch", "--", "python", TRAINERS, "Endless", pictures, "5", "--latency=0.01")
    assert "Nothing was changed." in done.stderr and "trainers.py:" in done.stderr
    [record] = project.folder.glob(".autotune/*/*/course.json")
    [track] = json.loads(record.read_text())["tracks"]
    assert sum(point["samples"] for point in track["points"]) == 5 * 48


@pytest.mark.parametrize("kind", ["Endless", "Dealer"])
def test_a_search_measures_the_counts_gives_the_flag_and_leaves_the_workers(project, pictures, kind):
    command = f"python {TRAINERS} {kind} {pictures} 9000 --latency=0.03 --workers 1"
    project.configure(command=command, search={"boost": False, "intra_op_threads": 1})
    found = project.search()
    [advice] = (each for each in found["findings"] if each["kind"] == "workers")
    assert advice["gain"] > 1.3 and advice["next_step"].startswith("Put --workers ")
    assert found["settings"]["num_workers"] == 1 and "num_workers" not in found["searched"]


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("yolo train epochs=8 workers=4", ("workers=", 4)),
        ("python train.py --epochs 3 --num-workers 8", ("--num-workers ", 8)),
        ("python train.py --dataloader_num_workers=2", ("--dataloader_num_workers=", 2)),
        ("python main.py -j 16", ("-j ", 16)),
        ("python workers.py epochs=3 --network 50", None),
    ],
)
def test_the_commands_own_flag_is_found(command, flag):
    assert worker_flag(command.split()) == flag


def test_a_message_names_an_attribute_of_a_trainers_dataset_as_the_user_would():
    view = _stream_view(types.SimpleNamespace(rng=1), types.SimpleNamespace(epoch=2))
    assert {"rng", "epoch"} <= {as_written(path) for path, _ in walk_objects(view, code=False)}
