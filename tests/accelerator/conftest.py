"""These tests train on the simulated accelerator, or with ACCELERATOR=cuda on a real GPU."""

import functools
import multiprocessing
import threading
import traceback

import pytest
import torch

from autotune.loading import pinning
from autotune.profiles import machine
from benchmarks import accelerator
from benchmarks.accelerator import build

simulated_only = pytest.mark.skipif(not accelerator.is_simulated(), reason="needs the simulated accelerator")


@pytest.fixture(autouse=True)
def driver(monkeypatch):
    """The processes that a test starts find the accelerator's NVML."""
    if not accelerator.is_simulated():
        return
    if not build.can_be_built():
        pytest.skip(f"needs {build.NEEDS}")
    for name, value in build.environment().items():
        monkeypatch.setenv(name, value)


def on_device(test):
    """Run a test in a fork that has the accelerator, which cannot be taken out of a process again.

    It also fails if a thread, such as torch's for pinning, would have printed a traceback.
    """

    def in_fork(failures, arguments):
        try:
            multiprocessing.set_start_method("fork", force=True)
            torch.set_num_threads(1)  # a fork cannot use the parent's thread pool
            machine.gpu_names.cache_clear()
            pinning._watch_for_captures.cache_clear()  # the simulated accelerator brings its own class of graph
            accelerator.device()
            in_threads = []
            threading.excepthook = lambda failed: in_threads.append(failed.exc_value)
            test(**arguments)
            if in_threads:
                raise in_threads[0]
        except BaseException:
            failures.put(traceback.format_exc()[-20_000:])

    @functools.wraps(test)
    def run(**arguments):
        context = multiprocessing.get_context("fork")
        failures = context.SimpleQueue()
        process = context.Process(target=in_fork, args=(failures, arguments))
        process.start()
        try:
            process.join()
        finally:
            process.kill()
        if not failures.empty():
            pytest.fail(failures.get(), pytrace=False)
        assert process.exitcode == 0

    return run
