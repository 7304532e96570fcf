"""Generated scripts, run plain, exact and live with changes at random batches. `habits.py` runs any number of them."""

import json
import subprocess
import sys

from tests.conftest import ROOT, linux_only
from tests.training import habits

pytestmark = linux_only


def run(first, last):
    """Run the scripts from a process that holds nothing of pytest's, as it forks for each."""
    command = [sys.executable, "-m", "tests.training.habits", str(first), str(last)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_a_few_scripts_give_what_their_plain_runs_do():
    totals = run(0, 11)
    assert totals["scripts"] == 12 and totals["changes of workers"] + totals["exact changes"] > 0


def test_more_scripts_give_what_their_plain_runs_do():
    totals = run(12, 39)
    assert totals["live scripts with other workers"] >= 3 and totals["exact changes"] > 0
    assert totals["scripts with hits of the cache"] >= 5


def test_every_habit_comes_up_in_a_thousand_scripts():
    scripts = [habits.choose(seed) for seed in range(1000)]
    assert all({script[kind] for script in scripts} == set(names) for kind, names in habits.HABITS.items())
