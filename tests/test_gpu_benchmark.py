"""benchmarks/rehearse runs all the parts, in a bare environment."""

import subprocess
import sys

import pytest

from tests.conftest import ROOT, linux_only


@linux_only
@pytest.mark.integration
def test_a_part_of_the_gpu_benchmark_runs_on_the_simulated_accelerator_and_is_saved(tmp_path):
    # Beside the other tests, the part may overrun its time.
    start = "from benchmarks import __main__, gpu; gpu._OVERRUN = 10; __main__.main()"
    command = [sys.executable, "-c", start, "gpu", "--dry-run", "--cases", "exact", "--save", tmp_path / "saved"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    assert "The 80 losses are equal" in printed and (tmp_path / "saved").read_text() == printed
