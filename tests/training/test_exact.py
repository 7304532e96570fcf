"""The exact level: boosts inside the script's own workers, and nothing else."""

import itertools
import json
import os

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import autotune
from autotune.config.knobs import WORKER_BOOSTS
from autotune.config.settings import with_knobs
from tests.conftest import linux_only, ref
from tests.live_run.loaders import Numbered, draws, seed_all
from tests.live_run.test_run import SCRIPT

pytestmark = [linux_only, pytest.mark.usefixtures("runs", "without_trials")]


class Tiles(Numbered):
    def __getitem__(self, index):
        return torch.rand(2**16), torch.tensor([index, os.getpid()])


class TileStream(IterableDataset):
    def __iter__(self):
        return map(Tiles().__getitem__, range(16))


def stateful(*arguments, **options):
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(*arguments, **options)


@pytest.mark.parametrize(
    ("build", "dataset", "exact", "trains"),
    [
        (DataLoader, Tiles(32), True, True),
        (DataLoader, Tiles(32), True, False),
        (DataLoader, TileStream(), True, True),
        (DataLoader, TileStream(), False, True),
        (stateful, Tiles(32), False, True),
    ],
)
def test_boosts_are_switched_in_running_workers_and_change_no_number(runs, build, dataset, exact, trains):
    def epoch(is_live):
        seed_all()
        loader, seen, pooled, workers = build(dataset, 2, num_workers=2), [], [], set()
        with torch.set_grad_enabled(trains):
            for step, (tiles, labels) in enumerate(autotune.live(loader, exact=exact) if is_live else loader):
                seen.append((tiles.sum().item(), labels[:, 0].tolist(), draws()))
                pooled.append(not tiles.is_shared())
                workers |= set(labels[:, 1].tolist())
                if is_live and step in (0, 8):
                    live = runs[0].loaders[0]
                    live.tuner.start_over(with_knobs(live.baseline, **WORKER_BOOSTS if step == 0 else {}))
                    live._apply(live.tuner.best)
        return seen, [key for key, _ in itertools.groupby([pooled[0], pooled[7], pooled[-1]])], len(workers)

    assert epoch(is_live=True) == (epoch(is_live=False)[0], [False, True, False], 2)


def test_an_exact_run_takes_no_workers_from_a_profile_and_leaves_it_alone(project):
    project.write("train.py", SCRIPT)
    project.configure(command="python train.py 60 0", loader={})
    text = project.profile(num_workers=4).path.read_text()
    done = project.run("run", "--live", "--exact")
    assert "workers 1" in done.stdout and "Without --exact" in done.stderr and project.profiles()[0].read_text() == text


def test_an_exact_config_gives_training_only_the_profiles_boosts(project):
    project.configure(loader={"batch_size": 4, "num_workers": 1}, search={"exact": True})
    project.profile(num_workers=4, intra_op_threads=1)
    assert (autotune.tuned_settings().num_workers, autotune.tuned_settings().intra_op_threads) == (1, None)


def test_an_exact_search_tries_no_other_workers(project):
    project.configure(ref("Slow", ms=4), loader={"batch_size": 4, "num_workers": 1})
    found = project.search("--exact")
    assert {trial["settings"]["num_workers"] for trial in found["trials"]} == {1} and found["verdict"] == "unchanged"
    assert "Without --exact" in json.dumps(found["findings"])


def test_after_its_budget_a_live_run_only_watches(project):
    project.write("train.py", SCRIPT)
    done = project.run("run", "--live", "--budget", "0.1s", "--", "python", "train.py", "120", "0")
    assert "workers 1" in done.stdout and "the loop waits for data" in done.stderr and not project.profiles()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--exact"], "exact: true"),
        (["--watch", "--budget", "1m"], "with --live"),
        (["--live", "--budget", "x"], "--budget"),
    ],
)
def test_the_flags_are_checked(project, flags, words):
    assert words in project.run("run", *flags, "--", "python", status=2).stderr
