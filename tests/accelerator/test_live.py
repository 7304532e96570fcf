"""Live and watched runs of a step that queues its work."""

import itertools
import multiprocessing
import time

import pytest
import torch
from torch.utils.data import DataLoader

import autotune
from autotune.config.settings import with_knobs
from autotune.live_run import moves, tuner
from autotune.live_run.summary import closing_lines
from benchmarks.accelerator import device
from tests.accelerator import workloads
from tests.accelerator.conftest import on_device, simulated_only
from tests.accelerator.workloads import Rows


def train(loader, step, seconds, until=lambda: False):
    began = time.monotonic()
    for batch in loader:
        step(batch)
        if time.monotonic() - began > seconds or until():
            return


def history(run):
    return run._save_history(has_ended=True)


@pytest.mark.parametrize("mode", ["", "sparse"])
@on_device
def test_a_wait_that_the_gpu_hides_is_no_loss_and_needs_no_trial(runs, monkeypatch, mode):
    monkeypatch.setenv("NVML_MODE", mode)
    train(autotune.live(DataLoader(Rows(ms=6), 4)), workloads.step(80), 4)
    (loader,), result = runs[0].loaders, history(runs[0])
    assert loader.timer.total.wait > 0.2 * loader.timer.total.seconds > 2 * loader.lost
    assert not loader.events and result.tracks[0].finding.kind == "step" and result.tracks[0].gpu_busy > 0.9
    assert "cost nothing" in " ".join(closing_lines(result))


@pytest.mark.parametrize(("habit", "mode"), [("", ""), ("synchronizes", ""), ("synchronizes", "shared")])
@on_device
def test_a_starved_gpu_gets_workers(runs, monkeypatch, habit, mode):
    monkeypatch.setenv("NVML_MODE", mode)
    loader = autotune.live(DataLoader(Rows(ms=20), 4, num_workers=1))
    train(loader, workloads.step(20, habit), 40, lambda: runs[0].loaders[0].has_gain)
    best = runs[0].loaders[0].tuner
    assert best.best.num_workers > 1 and 1.2 < best.gain.value < 8


@on_device
def test_a_pause_is_neither_a_step_nor_a_loss(runs, without_trials):
    train(autotune.live(DataLoader(Rows(), 4, num_workers=1)), workloads.step(10, "pauses", 60), 3.5)
    (loader,) = runs[0].loaders
    assert loader.timer.total.seconds < loader.clock() - 1.5 and loader.recent.mean_step < 0.02


@simulated_only
@on_device
def test_a_first_epoch_leaves_the_device_to_ranks_that_are_forked_later(runs):
    assert len(list(autotune.live(DataLoader(Rows(40), 4)))) == 10
    runs[0].report()
    (rank := multiprocessing.Process(target=device().launch, args=(0,))).start()
    rank.join()
    assert rank.exitcode == 0


@on_device
def test_a_default_device_is_no_obstacle(runs):
    torch.set_default_device(name := device().NAME)
    loaders = [DataLoader(Rows(40), 4, shuffle=True, generator=torch.Generator(name).manual_seed(1)) for _ in "ab"]
    plain, live = ([labels.tolist() for _, labels in each] for each in (loaders[0], autotune.live(loaders[1])))
    assert live == plain and not runs[0].has_failed


@pytest.fixture
def pinning_wins(monkeypatch):
    """The only move is to pin, and it is kept."""

    def only_pinning(plan, with_guesses):
        yield moves.Move("pinned", with_knobs(plan._settings, pin_memory=True))

    monkeypatch.setattr(moves.MovePlan, "moves", only_pinning)
    monkeypatch.setattr(moves.MovePlan, "trimmed", lambda plan: None)
    monkeypatch.setattr(tuner.Trial, "verdict", lambda trial: tuner.Verdict.KEPT)
    monkeypatch.setattr(tuner, "_MIN_LOSS", 0)
    monkeypatch.setattr(tuner, "_MIN_LOSS_SHARE", 0)


@simulated_only
@on_device
def test_pinning_is_given_up_with_its_memory_when_the_script_begins_to_change_its_batches(runs, pinning_wins):
    batches, step = iter(autotune.live(DataLoader(Rows(), 4, num_workers=1))), workloads.step(5)
    train(batches, step, 40, lambda: runs[0].loaders[0].tuner.best.pin_memory)
    assert next(batches)[0].is_pinned()
    held, loader = device().pinned_bytes(), runs[0].loaders[0]
    train(batches, workloads.step(5, "zeroes"), 40, lambda: device().pinned_bytes() < held / 2)
    assert device().pinned_bytes() < held / 2 and not loader.tuner.best.pin_memory
    assert not any(rows.is_pinned() for rows, _ in itertools.islice(batches, 10))
    assert any("stays without pinning" in event.text for event in loader.events)
