"""Each command from start to end, on a system other than Linux. `tests/windows` runs these under Wine."""

import sys

import pytest
import yaml

pytestmark = pytest.mark.skipif(sys.platform == "linux", reason="the other tests cover Linux")

SCRIPT = """
    import hashlib, sys, time, torch

    class Samples(torch.utils.data.Dataset):
        def __len__(self):
            return 320

        def __getitem__(self, index):
            time.sleep(0.01)
            return torch.rand(4), index

    if __name__ == "__main__":
        torch.manual_seed(0)
        epochs, workers = map(int, sys.argv[1:3])
        if sys.argv[3:]:
            from autotune import load_tuned_loader
            loader = load_tuned_loader(Samples(), batch_size=8, shuffle=True)
        else:
            loader = torch.utils.data.DataLoader(Samples(), 8, shuffle=True, num_workers=workers)
        weight, order, values = torch.ones(4, requires_grad=True), hashlib.sha256(), hashlib.sha256()
        for epoch in range(epochs):
            began = time.perf_counter()
            for features, indices in loader:
                (weight * features).sum().backward()
                time.sleep(0.02)
                order.update(indices.numpy().tobytes())
                values.update(features.numpy().tobytes())
            torch.save(weight, "last.pt")
            with open("log.txt", "a") as log:
                log.write("an epoch")
            print(f"epoch {epoch}: {time.perf_counter() - began:.1f} s", file=sys.stderr)
        print(order.hexdigest(), values.hexdigest(), loader.persistent_workers)
"""


@pytest.fixture
def script(project):
    project.write("train.py", SCRIPT)
    return project


def test_watched_and_exact_runs_are_the_same_run_and_say_what_is_left_out(script):
    watched = script.run("run", "--watch", "--", "python", "train.py", "2", "1")
    exact = script.run("run", "--live", "--exact", "--", "python", "train.py", "2", "1")
    assert exact.stdout == watched.stdout and "need Linux" in exact.stderr
    assert "epoch's start" in watched.stderr and "train.py:" in watched.stderr
    script.run("report")
    assert "Samples" in (script.folder / "autotune-report.html").read_text(encoding="utf-8")


def test_a_live_run_keeps_the_order_and_stops_restarting_the_workers(script):
    command = "python", "train.py", "8", "1"
    live = script.run("run", "--live", "--", *command)
    print(live.stderr)
    assert live.stdout.split()[0] == script.run("run", "--watch", "--", *command).stdout.split()[0]
    assert yaml.safe_load(script.profiles()[0].read_text())["settings"]["persistent_workers"]


def test_a_search_finds_persistence_and_training_gets_it(script):
    script.configure(command="python train.py 900 1", search={"num_workers": [1, 2]})
    script.write("last.pt", "precious")
    found = script.search("--allow-writes", "--budget", "10m")
    print(found["measured"], found["seconds"], found["notes"])
    assert found["verdict"] == "faster" and found["settings"]["persistent_workers"]
    assert any("need Linux" in note for note in found["notes"]) and not script.processes()
    assert (script.folder / "last.pt").read_text() == "precious" and not (script.folder / "log.txt").exists()
    assert "persistent_workers=True" in script.run("run", "--", "python", "train.py", "2", "1").stderr
    done = script.run("run", "--", "python", "train.py", "2", "1", "tuned")
    assert done.stdout.split()[2] == "True"


def test_a_dataset_config_is_searched(project):
    project.configure(search={"num_workers": [0, 2], "prefetch_factor": 2})
    assert project.search("--budget", "10m")["verdict"] in ("faster", "unchanged") and project.profiles()
