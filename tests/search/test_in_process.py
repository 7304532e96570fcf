"""`tune_loader()` here, and it and `live()` in a real Jupyter kernel."""

import contextlib
import json
import os
import shutil
import signal
import time

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import autotune
from tests.conftest import ROOT, own_children, wait_until
from tests.live_run.loaders import Numbered, draws, seed_all, telling


@pytest.mark.parametrize("step", [-1, "fast", True, float("nan")])
def test_a_step_is_a_function_or_a_time(step):
    with pytest.raises(autotune.ConfigError, match="time in seconds"):
        autotune.tune_loader(DataLoader([0]), step)


def test_what_the_step_raises_leaves_no_worker_and_no_other_trace(project, capsys):
    def step(batch):
        if batch[1][0]:
            raise KeyError("in the step")

    seed_all()
    expected, threads = draws(), torch.get_num_threads()
    seed_all()
    with pytest.raises(KeyError):
        autotune.tune_loader(telling(Numbered(ms=2), 4, shuffle=True, num_workers=2), step)
    assert not own_children() and (draws(), torch.get_num_threads()) == (expected, threads)
    assert "really called" in capsys.readouterr().err and not list(project.folder.iterdir())


def test_workers_are_ended_before_the_folder_that_they_write_to_is_removed(project, monkeypatch):
    def step(batch):
        if own_children():
            raise KeyError("in the step")

    running, remove = [], shutil.rmtree
    monkeypatch.setattr(shutil, "rmtree", lambda *given, **how: (running.append(own_children()), remove(*given, **how)))
    with pytest.raises(KeyError):
        autotune.tune_loader(telling(Numbered(ms=2), 4, num_workers=2), step)
    assert running == [[]]


def test_an_interrupt_that_is_swallowed_still_ends_the_search(project):
    def step(batch):
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        autotune.tune_loader(telling(Numbered(ms=2), 4, num_workers=1), step)
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler and not own_children()


def test_workers_outlast_an_interrupt_so_that_none_is_waited_for_in_vain(project, forking):
    def step(batch):
        if workers := own_children():
            os.kill(workers[0].pid, signal.SIGINT)
            workers[0].join(1)
            raise KeyError(f"alive: {workers[0].is_alive()}")

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyError, match="alive: True"):
        autotune.tune_loader(telling(Numbered(ms=2), 4, num_workers=1), step)
    signal.signal(signal.SIGINT, earlier)


class Kernel:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def run(self, code):
        shown = []
        reply = self.client.execute_interactive(
            code, timeout=200, output_hook=lambda message: shown.append(message["content"].get("text", ""))
        )
        assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
        return "".join(shown)

    def workers(self):
        children = psutil.Process(self.manager.provisioner.pid).children(recursive=True)
        return [each for each in children if each.status() != psutil.STATUS_ZOMBIE]


@pytest.fixture
def kernel(project):
    pytest.importorskip("ipykernel")
    manager, client = pytest.importorskip("jupyter_client.manager").start_new_kernel(cwd=project.folder)
    yield Kernel(manager, client)
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.mark.integration
def test_the_notebook_recipe_runs_and_an_interrupt_leaves_no_worker(kernel):
    cells = json.loads((ROOT / "recipes/notebook/tuning.ipynb").read_text())["cells"]
    setup, tuning, training, live = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    kernel.run(setup)
    kernel.client.execute(tuning)
    wait_until(kernel.workers)
    time.sleep(4)
    wait_until(kernel.workers)
    kernel.manager.interrupt_kernel()
    reply = kernel.client.get_shell_msg(timeout=60)["content"]
    assert reply["ename"] == "KeyboardInterrupt", "\n".join(reply["traceback"])
    assert not kernel.workers()
    shown = kernel.run(tuning)
    assert "samples/s" in shown and "Faster" in shown
    kernel.run(f"{training}\nassert tuned.num_workers > 1 and loader.num_workers == 0")
    assert "autotune report" in kernel.run(live)
