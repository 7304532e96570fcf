"""The real pynvml binding against a C stand-in, and then real CUDA where there is any."""

import os
import subprocess
import sys

import pytest
import torch

from autotune.measure.accelerator import SAMPLING_PERIOD, GpuMonitor
from tests.conftest import linux_only, ref
from tests.loading.boosts.batches import Images, boosted

READ = (
    "from autotune.measure.accelerator import GpuMonitor; from autotune.profiles.machine import detect;"
    "gpu = GpuMonitor('bbbb-2222');"
    "print(gpu.busy_now(), gpu.memory_used(), detect().gpu, GpuMonitor('cccc').busy_now())"
)


@linux_only
@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "0.87 2000 NVIDIA Small None"),
        ({"NVML_MODE": "reordered"}, "0.87 2000 NVIDIA Large None"),
        ({"CUDA_VISIBLE_DEVICES": "GPU-bbbb"}, "0.87 2000 NVIDIA Large None"),
        ({"NVML_MODE": "forbidden"}, "0.87 2000 NVIDIA Large None"),
        ({"CUDA_VISIBLE_DEVICES": "MIG-cccc"}, "0.87 2000 NVIDIA Large MIG 1g None"),
        ({"NVML_MODE": "unsupported"}, "None None NVIDIA Small None"),
        ({"NVML_MODE": "no-driver"}, "None None None None"),
    ],
)
def test_the_device_is_matched_by_uuid_and_nothing_is_invented(nvml_environment, variables, expected):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "0"} | nvml_environment | variables
    assert subprocess.check_output([sys.executable, "-c", READ], env=environment, text=True).strip() == expected


def test_readings_from_before_the_window_do_not_count():
    gpu = GpuMonitor(None)
    gpu._readings = [(9.0, 0.0), (10 + SAMPLING_PERIOD / 2, 0.0), (11.5, 0.8), (12.0, 0.6), (13.5, 0.0)]
    assert gpu.busy(10, 13) == pytest.approx(0.7)
    assert gpu.busy(10, 10.5) is None


@linux_only
def test_a_trial_lasts_long_enough_for_a_reading(project, nvml_environment, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", nvml_environment["LD_LIBRARY_PATH"])
    with project.host(step=ref("gpu_step")) as host:
        found = host.measure(num_workers=1)
    assert (found.gpu_busy, found.gpu_memory) == (pytest.approx(0.87), 2000)
    assert found.seconds > 2 * SAMPLING_PERIOD


CUDA_STEP = """
import torch

def make(work=4096, gigabytes_per_sample=0):
    matrix = torch.rand(work, work, device="cuda")

    def step(batch):
        with open("pinned", "w") as file:
            file.write(str(batch[0].is_pinned()))
        torch.empty(len(batch[0]) * gigabytes_per_sample * 2**30, dtype=torch.uint8, device="cuda")
        for _ in range(10):
            matrix @ matrix

    return step
"""


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
class TestCuda:
    @pytest.fixture(autouse=True)
    def step(self, project):
        project.write("cuda_step.py", CUDA_STEP)

    def test_pinning_reaches_the_step(self, project):
        with project.host(step="cuda_step.py:make") as host:
            assert host.workload.can_pin
            for pin in (True, False):
                host.measure(num_workers=1, pin_memory=pin)
                assert project.marks("pinned") == [str(pin)]

    def test_boosted_batches_are_pinned_and_reach_the_device_whole(self):
        loader, sent = boosted(Images(400), 2, 8, pin_memory=True), []
        for images, labels in loader:
            assert images.is_pinned() and labels.is_pinned()
            sent.append(images.cuda(non_blocking=True))
        assert (torch.cat(sent) == torch.arange(400, device="cuda")[:, None]).all()

    def test_the_ceiling_waits_for_the_device(self, project):
        with project.host(step="cuda_step.py:make") as host:
            ceiling = host.measure("probe", num_workers=1)
        assert ceiling.step_seconds > 10 * 2 * 4096**3 / 2e15  # no GPU does float32 this fast; launching alone would

    def test_a_starved_gpu_reads_less_busy_than_a_fed_one(self, project):
        with project.host(ref("Slow", ms=100), step="cuda_step.py:make") as host:
            starved, fed = host.measure(num_workers=1), host.measure("probe", num_workers=1)
        assert starved.gpu_busy < fed.gpu_busy and fed.gpu_busy > 0.7

    def test_running_out_of_memory_is_named(self, project):
        with project.host(step={"_target_": "cuda_step.py:make", "gigabytes_per_sample": 1}) as host:
            assert host.ask("probe", batch_size=512).failure.kind == "gpu_memory"
            assert host.ask("probe", batch_size=1).measurement
