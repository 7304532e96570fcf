"""Training loops as people write them, each as an unmodified script."""

import importlib.util
import json
import textwrap
import time

import pytest
from torch.utils.data import DataLoader

from autotune import WorkloadError
from autotune.hosts.script_loaders import ScriptLoaders
from autotune.measure.feed import FeedContext
from autotune.measure.heartbeat import Deadline
from autotune.measure.records import Request
from autotune.measure.timeline import Meter
from tests.conftest import ROOT
from tests.workloads import Slow

HEAD = """
import itertools, sys, time, torch
from torch.utils.data import DataLoader
from tests.workloads import Slow

torch.multiprocessing.set_start_method("fork", force=True)  # as the script has no __main__ guard
model = torch.nn.Linear(2, 1)
EPOCHS = int(sys.argv[1])

def step(batch, seconds=0.02):
    model(batch[0]).sum().backward()
    time.sleep(seconds)

"""
FEW = {"allow_writes": True, "num_workers": [0, 4], "prefetch_factor": 2, "intra_op_threads": 1, "worker_threads": 1}
FEW |= {"boost": False}
FRESH = FEW | {"persistent_workers": False}
COMMAND = "python train.py 900"


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


@pytest.fixture
def script(project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))

    def write(body, search=FRESH):
        project.write("train.py", HEAD + textwrap.dedent(body))
        project.configure(command=COMMAND, search=search, loader={})

    return write


def host(project, command=COMMAND):
    return project.host(command=command, search=FEW, loader={})


def run(project, *arguments):
    """Train for one short epoch. The scripts print their loaders' workers at the end."""
    return project.run("run", "--", "python", "train.py", "1", *arguments)


def test_every_epoch_has_its_real_length_and_a_schedule_never_overruns(project, script):
    script("""
        loader = DataLoader(Slow(120, 3), 4, shuffle=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-9)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-9, epochs=EPOCHS, steps_per_epoch=len(loader))
        for epoch in range(EPOCHS):
            for number, batch in enumerate(loader):
                step(batch, 0.01 / (len(loader) - number))
                optimizer.step()
                schedule.step()
    """)
    with host(project) as running:
        assert running.measure("probe", num_workers=1).samples_per_sec > 0
        for workers in (4, 0, 2):
            found = running.measure(num_workers=workers, seconds=1)
            assert len(found.timeline) % 30 == 0
    assert running.runner.crash is None


def test_a_loop_that_fetches_a_group_and_then_steps_stays_under_its_ceiling(project, script):
    script("""
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-9)
        batches = iter(DataLoader(Slow(ms=1), 4, shuffle=True))
        while group := list(itertools.islice(batches, 8)):
            for batch in group:
                model(batch[0]).sum().backward()
                time.sleep(0.03)
            optimizer.step()
    """)
    with host(project) as running:
        ceiling, fed = running.measure("probe", num_workers=1), running.measure(num_workers=3, prefetch_factor=4)
    assert ceiling.burst == 8
    assert max(ceiling.samples_per_sec, fed.steady_per_sec) < 4 / 0.03


def test_zipped_loaders_are_tuned_together(project, script):
    script("""
        source, target = (DataLoader(Slow(ms=ms), 4, shuffle=True) for ms in (8, 12))
        for number, (one, other) in enumerate(zip(source, target)):
            step(one)
            if number > EPOCHS * 5:
                break
        print(source.num_workers, target.num_workers)
    """)
    found = project.search()
    assert found["verdict"] == "faster" and found["measured"]["baseline_samples_per_sec"] < 4 / (0.032 + 0.048 + 0.02)
    assert run(project).stdout == "4 4\n"


def test_twin_loaders_that_take_turns_are_each_tuned_and_the_rate_is_of_both(project, script):
    script("""
        quick, slow = (DataLoader(Slow(400, ms), 4, shuffle=True) for ms in (0, 10))
        for epoch in range(EPOCHS):
            for loader in (quick, slow):
                for batch in loader:
                    step(batch, 0.005)
        print(quick.num_workers, slow.num_workers)
    """)
    found = project.search()
    assert found["verdict"] == "faster" and found["measured"]["samples_per_sec"] < 800 / (400 * 0.010 / 4 + 0.5)
    assert run(project).stdout.split()[1] == "4"


def test_validation_is_measured_and_tuned_and_the_epoch_is_split(project, script):
    script(
        """
        train = DataLoader(Slow(2000, 0), 8, shuffle=True)
        validation = DataLoader(Slow(1200, 8), 8)
        for epoch in range(EPOCHS):
            for batch in itertools.islice(train, 9 if EPOCHS == 1 else None):
                step(batch)
            with torch.no_grad():
                for batch in itertools.islice(validation, 2 if EPOCHS == 1 else None):
                    time.sleep(0.005)
            time.sleep(0.3)
        print(train.num_workers, validation.num_workers)
        """
    )
    done = project.run("search", "--json")
    found = json.loads(done.stdout)
    before, after = found["epoch"]["baseline"], found["epoch"]["tuned"]
    assert found["verdict"] == "faster" and found["epoch"]["speedup"] > 1.2
    assert before["validation"] > 9 > 6 > after["validation"] and before["training"] > 4 and before["other"] >= 0.3
    ran = run(project)
    assert ran.stdout.split()[1] == "4" and "num_workers=4 (was 0)" in ran.stderr
    project.run("report")
    assert "A whole epoch" in (project.folder / "autotune-report.html").read_text()


@pytest.mark.parametrize("length", [300, 100_000])
def test_a_pass_for_statistics_before_training_is_not_taken_for_it(project, script, length):
    script(f"""
        data = Slow({length}, 20 if {length} == 300 else 2)
        mean = sum(batch[0].mean() for batch in DataLoader(data, 2, shuffle=True))
        for batch in DataLoader(data, 8, shuffle=True):
            step(batch)
    """)
    with host(project) as running:
        assert running.workload.baseline.batch_size == 8 and running.workload.loader_group.trains


def test_a_new_iterator_for_every_batch_is_named_as_the_mistake(project, script):
    script("loader = DataLoader(Slow(), 4, shuffle=True)\nwhile True: step(next(iter(loader)))")
    with pytest.raises(WorkloadError, match=r"next\(iter\(loader\)\).*outside the loop"), host(project):
        pass


def test_passes_that_end_after_one_batch_are_not_taken_for_that_mistake():
    """A slow machine makes the search cut each pass short like this."""
    loader, meter = DataLoader(Slow(40, ms=0), 4), Meter()
    for is_ended in (True, False):
        loaders, accused = ScriptLoaders(FeedContext(meter, Deadline(60)), watch_loading_state=False), False
        for _ in range(20):
            accused |= loaders.restarts_for_each_batch(feed := loaders.feed_of(loader, {}))
            next(loaders.begin(feed))
            meter.backwards, feed.ends = meter.backwards + 1, feed.ends + is_ended
        assert accused != is_ended


def test_a_crash_of_the_script_is_reported_with_its_traceback(project, script):
    script("""
        for number, batch in enumerate(DataLoader(Slow(ms=1), 4, shuffle=True)):
            step(batch, 0.02 / (12 - number))
    """)
    err = project.run("search", status=1).stderr
    assert "The script crashed: ZeroDivisionError" in err and "0.02 / (12 - number)" in err and "ended" not in err


def test_a_script_that_cannot_bear_a_shortened_epoch_gets_whole_ones(project, script):
    script("""
        loader = DataLoader(Slow(200, 8), 4, shuffle=True)
        for epoch in range(EPOCHS):
            batches = iter(loader)
            for _ in range(len(loader)):
                step(next(batches))
    """)
    found = project.search()
    assert found["verdict"] == "faster" and any("crashed once" in note for note in found["notes"])


def test_the_budget_ends_a_script_that_never_comes_back(project, script):
    loop = "for batch in DataLoader(Slow(ms=0), 4):\n  step(batch)\n  while model.bias.grad > 9: time.sleep(1)"
    script(loop, FRESH | {"timeout": 100})
    err = project.run("search", "--budget", "20s", status=1).stderr
    assert "try --budget" in err and not project.processes()


def test_workers_that_start_slowly_under_spawn_are_no_hang(project, script):
    script("""
        if __name__ == "__main__":
            loader = DataLoader(Slow(ms=1), 4, shuffle=True)
            torch.multiprocessing.set_start_method("spawn", force=True)
            for batch in loader:
                step(batch)
        else:
            time.sleep(7)
    """)
    with host(project) as running:
        running.measure(num_workers=0)
        assert running.measure(num_workers=1).epoch_start > 7


def test_workers_of_a_forkserver_are_checked_and_their_cpu_time_counts(project, script):
    script("""
        class Computing(Slow):
            def __getitem__(self, index):
                began = time.process_time()
                while time.process_time() < began + 0.01:
                    pass
                return super().__getitem__(index)

        if __name__ == "__main__":
            torch.multiprocessing.set_start_method("forkserver", force=True)
            loader = DataLoader(Computing(24, 0), 4, shuffle=True)
            for epoch in range(EPOCHS):
                for batch in loader:
                    step(batch)
    """)
    with host(project) as running:
        assert running.check(2).problem is None
        found = running.measure(num_workers=2)
    assert (found.cpu_cores - found.host_cores) / found.samples_per_sec > 0.009  # the workers have ended by then


@pytest.mark.integration
@needs("monai")
@pytest.mark.parametrize("threads", [False, True])
def test_a_threaded_loader_is_measured_and_gets_its_profile(project, script, threads):
    script(f"""
        from monai.data import ThreadDataLoader
        options = dict(batch_size=4, shuffle=True, num_workers=1, use_thread_workers={threads})
        loader = ThreadDataLoader(Slow(4000, 15), **options)
        for batch in itertools.islice(loader, 3 if EPOCHS == 1 else None):
            step(batch)
        print(loader.num_workers)
    """)
    with host(project) as running:
        ceiling = running.measure("probe", num_workers=1)
        one, four = (running.measure(num_workers=count, seconds=1) for count in (1, 4))
        assert running.check(4).problem is None
    assert one.samples_per_sec < four.samples_per_sec and max(four.samples_per_sec, ceiling.samples_per_sec) < 4 / 0.02
    project.profile(num_workers=4)
    assert run(project).stdout == "4\n"


@pytest.mark.integration
@needs("torchdata")
def test_a_stateful_loader_is_tuned_and_its_checkpoint_still_resumes(project, script):
    script("""
        from torchdata.stateful_dataloader import StatefulDataLoader
        loader = StatefulDataLoader(Slow(4000, 15), 4, shuffle=True, num_workers=1)
        if "resume" in sys.argv:
            loader.load_state_dict(torch.load("state.pt", weights_only=False))
        for batch in itertools.islice(loader, 3 if EPOCHS == 1 else None):
            step(batch)
            state = loader.state_dict()
        print(loader.num_workers)
    """)
    (project.folder / "save.py").write_text(
        (project.folder / "train.py").read_text() + "torch.save(state, 'state.pt')\n"
    )
    project.run("run", "--", "python", "save.py", "1")
    with host(project) as running:
        one, four = (running.measure(num_workers=count, seconds=1) for count in (1, 4))
        assert running.check(4).problem is None and one.samples_per_sec < four.samples_per_sec
    project.profile(num_workers=4)
    assert run(project).stdout == "4\n"
    resumed = run(project, "resume")
    assert resumed.stdout == "1\n" and "its checkpoint needs num_workers=1" in resumed.stderr


@pytest.mark.integration
@needs("accelerate")
def test_batches_that_one_rank_dispatches_to_the_others_are_tuned(project, script):
    script("""
        from accelerate import Accelerator, DataLoaderConfiguration
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=True))
        model, loader = accelerator.prepare(model, DataLoader(Slow(ms=8), 4, shuffle=True))
        for batch in loader:
            step(batch)
    """)
    with host(project, "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 train.py 9") as running:
        assert (running.workload.world, running.workload.machine.ranks_per_node) == (1, 2)
        assert running.check(4).problem is None
        alone, four = (running.measure(num_workers=count) for count in (0, 4))
    assert alone.samples_per_sec < 125 and four.samples_per_sec > alone.samples_per_sec


def test_run_says_what_it_changed_and_staleness_follows_the_loader(project, script):
    script("""
        size, workers, width = map(int, sys.argv[2:]) if sys.argv[2:] else (4, 1, 2)
        for batch in itertools.islice(DataLoader(Slow(ms=15, width=width), size, True, num_workers=workers), EPOCHS):
            step([batch[0][:, :2]])
    """)
    project.configure(command="python train.py 900 4 1 2", search=FRESH, loader={})
    assert project.search()["verdict"] == "faster"
    same = run(project).stderr
    assert same.count("autotune: ") == 1 and "num_workers=4 (was 1)" in same and "stale" not in same
    assert "batch size went from 4 to 200" in run(project, "200", "1", "2").stderr
    assert "shape went from (2,) to (5,)" in run(project, "4", "1", "5").stderr
    for workers in ("0", "6"):
        said = run(project, "4", workers, "2").stderr
        assert f"Keeping your num_workers={workers}" in said and "num_workers=4" not in said
    project.configure(command="python train.py 50 4 1 2", search=FRESH, loader={})
    assert "is fresh" in project.run("check").stdout
    project.configure(command="python train.py 50 200 1 2", search=FRESH, loader={})
    assert "stale: command" in project.run("check", status=1).stdout


@pytest.mark.parametrize("habit", ["iter(loader)", "next(iter(loader))"], ids=["as in Keras", "a look at a batch"])
def test_short_epochs_are_timed_although_the_script_opens_another_pass_after_each(project, script, habit):
    script(f"""
        loader = DataLoader(Slow(16, 1), 4, shuffle=True)
        for epoch in range(EPOCHS):
            for batch in loader:
                step(batch)
            {habit}
    """)
    with host(project) as running:
        request = Request("trial", running.workload.baseline, seconds=2)
        found = running.runner.run(request, time.monotonic() + 30).measurement
    assert len(found.timeline) == 4 and found.batch_samples == 4
