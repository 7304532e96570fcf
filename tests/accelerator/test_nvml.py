"""The real pynvml binding against the simulated driver."""

import os
import time

import pytest

from autotune.measure.gpu_monitor import BusyTime, GpuMonitor
from autotune.profiles.machine import detect
from benchmarks.accelerator import device, finished_at
from tests.accelerator.conftest import on_device, simulated_only


@simulated_only
@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (True, 1000, "Simulated GPU")),
        ({"NVML_MODE": "reordered"}, (True, 1000, "Idle GPU")),
        ({"CUDA_VISIBLE_DEVICES": "GPU-bbbb"}, (True, 1000, "Idle GPU")),
        ({"NVML_MODE": "forbidden"}, (False, None, "Idle GPU")),
        ({"CUDA_VISIBLE_DEVICES": "MIG-cccc"}, (True, 1000, "Idle GPU MIG 1g")),
        ({"NVML_MODE": "unsupported"}, (False, None, "Simulated GPU")),
        ({"NVML_MODE": "no-driver"}, (False, None, None)),
    ],
)
@on_device
def test_the_device_is_matched_by_uuid_and_nothing_is_invented(variables, expected):
    os.environ.update({"CUDA_VISIBLE_DEVICES": "0"} | variables)
    device().launch(0)
    gpu = GpuMonitor()
    assert (gpu.shortest_window() > 0, gpu.memory_used(), detect().gpu) == expected


@pytest.mark.parametrize("mode", ["", "sparse"])
@on_device
def test_a_reading_covers_the_idle_time_and_nothing_before_its_start(mode):
    os.environ["NVML_MODE"] = mode
    device().launch(1)
    finished_at()
    gpu, began = GpuMonitor(), time.perf_counter()
    for _ in range(2):
        device().launch(0.6)
        finished_at()
        time.sleep(0.6)
    device().launch(0.6)
    seconds, read = finished_at() - began, sum(gpu.read(), BusyTime())
    assert 1.2 < read.busy < 1.9 and read.busy + 1 < read.sampled < seconds
