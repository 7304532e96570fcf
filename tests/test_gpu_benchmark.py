import subprocess
import sys

import pytest

from tests.conftest import ROOT


@pytest.mark.integration
@pytest.mark.timeout(600)
def test_the_gpu_benchmark_takes_all_its_steps_in_a_dry_run():
    out = subprocess.check_output([sys.executable, "-m", "benchmarks", "gpu", "--dry-run"], cwd=ROOT, text=True)
    assert "FAILED" not in out and out.count("claimed (") == 3 + out.count("  without ")
    for words in ("checkpoint is intact", "Pinning, with", "GPU tests:", "batch_size="):
        assert words in out
