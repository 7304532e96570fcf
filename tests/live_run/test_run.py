"""`autotune run --live` and `--watch`, on scripts that know nothing of autotune."""

import json
import signal

import pytest
import yaml

from tests.conftest import wait_until

SCRIPT = """
    import os, sys, time, torch
    import torch.distributed as dist
    from torch.utils.data import DistributedSampler
    from tests.live_run.loaders import Numbered, telling

    if __name__ == "__main__":
        torch.manual_seed(0)
        data, weight = Numbered(40_000, ms=5), torch.zeros(1, requires_grad=True)
        if "RANK" in os.environ:
            dist.init_process_group("gloo")
        order = {"sampler": DistributedSampler(data)} if dist.is_initialized() else {"shuffle": True}
        for step, (index, workers) in enumerate(telling(data, 4, num_workers=1, **order)):
            weight.sum().backward()
            time.sleep(0.005)
            if dist.is_initialized():
                dist.all_reduce(pending := torch.tensor(int(workers[0] < 2 or not os.path.exists("tuned"))))
                if not pending:
                    break
            if step == int(sys.argv[1]):
                break
        print("workers", int(workers[0]), flush=True)
        sys.exit(int(sys.argv[2]))
"""


@pytest.fixture
def script(project):
    project.write("train.py", SCRIPT)
    return project


def test_a_watched_run_changes_nothing_and_names_the_next_command(script):
    done = script.run("run", "--watch", "--", "python", "train.py", "60", "7", status=7)
    assert "workers 1" in done.stdout and "the loop waits for data" in done.stderr
    assert "autotune run --live -- python train.py 60 7" in done.stderr
    assert sorted(path.name for path in script.folder.iterdir()) == [".autotune", "train.py"]
    script.run("report")
    assert "Nothing was changed." in (script.folder / "autotune-report.html").read_text()


def test_a_killed_live_run_keeps_its_profile_and_its_record(script):
    process = script.start("run", "--live", "--", "python", "train.py", "-1", "0")
    wait_until(lambda: script.profiles() and list(script.folder.glob(".autotune/*/*/course.json")))
    process.terminate()
    process.communicate()
    assert process.returncode == -signal.SIGTERM
    [shown] = json.loads(script.run("show", "--json").stdout)["profiles"]
    assert shown["measured"]["live"] and not shown["stale"] and not script.path.exists()
    script.run("report")
    page = (script.folder / "autotune-report.html").read_text()
    assert "trying num_workers=" in page and "killed" in page
    workers = shown.get("boost", {}).get("num_workers", shown["settings"]["num_workers"])
    assert f"workers {workers}" in script.run("run", "--", "python", "train.py", "3", "0").stdout


def test_ranks_are_tuned_and_only_the_first_speaks(script):
    done = script.run("run", "--live", "--", "torchrun", "--standalone", "--nproc-per-node=2", "train.py", "-1", "0")
    assert done.stdout.count("workers") == 2 and "workers 1\n" not in done.stdout
    assert done.stderr.count("autotune report") == 1
    assert yaml.safe_load(script.profiles()[0].read_text())["machine"]["ranks_per_node"] == 2


def test_a_script_without_a_loader_is_told_so_while_it_trains(project):
    steps = "[torch.zeros(1, requires_grad=True).sum().backward() for _ in range(30)]"
    project.write("train.py", f"import sys, torch; {steps}; print('later', file=sys.stderr)")
    first, second = project.run("run", "--live", "--", "python", "train.py").stderr.splitlines()
    assert "autotune.watch(batches)" in first and second == "later"


def test_a_script_of_few_steps_without_a_loader_is_told_so_at_its_end(project):
    project.write("train.py", "import torch; torch.zeros(1, requires_grad=True).sum().backward()")
    assert "autotune.watch(batches)" in project.run("run", "--watch", "--", "python", "train.py").stderr


def test_bad_calls_are_named(project):
    assert "one of them" in project.run("run", "--live", "--watch", "--", "python", status=2).stderr
    assert "run --live" in project.run("run", "--", "python", status=2).stderr
    assert "no such config" in project.run("run", "--live", "other.yaml", "--", "python", status=2).stderr


def test_a_watched_loader_still_gets_its_profile(project):
    project.write(
        "train.py",
        """
        import autotune
        from tests.live_run.loaders import Numbered, telling

        if __name__ == "__main__":
            loader = autotune.watch(telling(Numbered(200, ms=5), 4, shuffle=True, num_workers=1))
            print([int(workers[0]) for _, workers in loader][-1], autotune.metrics()["autotune/num_workers"])
        """,
    )
    project.configure(command="python train.py")
    project.profile(num_workers=3, batch_size=4, searched=["num_workers"])
    done = project.run("run")
    assert done.stdout.split() == ["3", "3"] and "It has its profile's settings" in done.stderr
