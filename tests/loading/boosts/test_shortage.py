"""Scripts whose workers crash for want of shared memory or of open files."""

import ctypes
import math
import multiprocessing
import subprocess
import sys
import types

import pytest

from autotune.loading.boosts.shortage import ShortageCheck
from tests.conftest import linux_only
from tests.guard.layers import needs

SCRIPT = """
    import sys, time, torch

    class Samples(torch.utils.data.Dataset):
        def __len__(self):
            return 400

        def __getitem__(self, index):
            if sys.argv[1] == "large":
                return [torch.full((2**21,), float(index))]
            return [torch.full((2,), float(index)) for _ in range(150)]

    if __name__ == "__main__":
        weight, total = torch.ones(1, requires_grad=True), 0
        for epoch in range(int(sys.argv[2])):
            loader = torch.utils.data.DataLoader(Samples(), 4, num_workers=2, timeout=int(sys.argv[3]))
            for batch, _ in zip(loader, range(int(sys.argv[4]))):
                weight.sum().backward()
                time.sleep(0.02)
                total += int(batch[-1][:, 0].sum())
        print("total", total)
"""
# Each limit holds only for the processes of its command: the mount is in a namespace of their own.
LIMITS = {
    "large": ("unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"', "sh"),
    "many": ("sh", "-c", 'ulimit -Sn 128 && exec "$@"', "sh"),
}
LACKS = {"large": "MB of shared memory", "many": "open files"}
CURES = {"large": "--shm-size", "many": "ulimit -n"}
kinds = pytest.mark.parametrize("kind", [pytest.param("large", marks=needs("namespaces")), "many"])
pytestmark = linux_only


@pytest.fixture
def script(project):
    project.write("train.py", SCRIPT)
    return project


@kinds
def test_a_watched_run_crashes_as_the_script_does_and_names_the_cure(script, kind):
    command = sys.executable, "train.py", kind, "1", "3", "10"
    assert subprocess.run([*LIMITS[kind], *command], capture_output=True).returncode
    said = script.run("run", "--watch", "--", *command, prefix=LIMITS[kind], status=1).stderr
    assert LACKS[kind] in said and CURES[kind] in said


@kinds
@pytest.mark.parametrize("flags", [(), ("--exact",)])
def test_a_live_run_is_repaired(script, kind, flags):
    done = script.run("run", "--live", *flags, "--", "python", "train.py", kind, "2", "0", "10", prefix=LIMITS[kind])
    assert f"total {2 * sum(range(40))}" in done.stdout
    assert LACKS[kind] in done.stderr and "pooled buffers" in done.stderr


@kinds
def test_a_search_repairs_it_and_keeps_its_workers(script, kind):
    script.configure(command=f"python train.py {kind} 900 0 100", search={"exact": True, "cache": False})
    found = script.search(prefix=LIMITS[kind])
    assert found["verdict"] == "repaired" and LACKS[kind] in found["baseline_fault"]
    assert found["boost"]["handover"] == "pooled" and found["settings"]["num_workers"] == 2
    done = script.run("run", "--", "python", "train.py", kind, "1", "0", "10", prefix=LIMITS[kind])
    assert f"total {sum(range(40))}" in done.stdout


@kinds
def test_a_search_without_boosts_names_the_cure(script, kind):
    script.configure(command=f"python train.py {kind} 900 3 100", search={"boost": False})
    # The script crashes in its first batches, unless the search gets to it first and drops its workers.
    process = script.start("search", prefix=LIMITS[kind])
    out, err = process.communicate()
    if kind == "large" and out.startswith("Repaired"):
        assert process.returncode == 0 and "--shm-size" in out and "num_workers: 2 -> 0" in out
    else:
        assert process.returncode == 1 and CURES[kind] in err


def test_a_new_worker_repairs_what_an_earlier_one_found_although_its_own_batches_look_small(monkeypatch):
    monkeypatch.setattr("autotune.loading.boosts.handover.fetch_pooled", lambda fetch, indices: "pooled")
    check = ShortageCheck(4, 100, math.inf, True, False, multiprocessing.RawArray(ctypes.c_char, 512))
    check.adapt(fetcher := types.SimpleNamespace(fetch=lambda indices: "plain"))
    assert fetcher.fetch([0]) == "plain"
    assert check.is_short(1000, 1)
    check.adapt(fetcher := types.SimpleNamespace(fetch=lambda indices: "plain"))
    assert fetcher.fetch([0]) == "pooled"
