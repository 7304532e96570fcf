"""What only a real GPU can show. Run them with ACCELERATOR=cuda."""

import pytest

from benchmarks.accelerator import is_simulated

pytestmark = pytest.mark.skipif(is_simulated(), reason="needs ACCELERATOR=cuda")

CUDA_STEP = """
import torch

def make(work=4096, gigabytes_per_sample=0):
    matrix = torch.rand(work, work, device="cuda")

    def step(batch):
        torch.empty(len(batch[0]) * gigabytes_per_sample * 2**30, dtype=torch.uint8, device="cuda")
        for _ in range(10):
            matrix @ matrix

    return step
"""


@pytest.fixture(autouse=True)
def step(project):
    project.write("cuda_step.py", CUDA_STEP)


def test_the_ceiling_waits_for_the_device(project):
    with project.host(step="cuda_step.py:make") as host:
        ceiling = host.measure("probe", num_workers=1)
    assert ceiling.step_seconds > 10 * 2 * 4096**3 / 2e15  # no GPU does float32 this fast; launching alone would


def test_running_out_of_memory_is_named(project):
    with project.host(step={"_target_": "cuda_step.py:make", "gigabytes_per_sample": 1}) as host:
        assert host.ask("probe", batch_size=512).failure.kind == "gpu_memory"
        assert host.ask("probe", batch_size=1).measurement
