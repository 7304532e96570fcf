"""What a script does with its loader is named, under `watch()` and in a search's host."""

import gc
import itertools
import mmap

import pytest
from torch.utils.data import DataLoader

import autotune
from autotune.measure.growth import GrowthWatch
from autotune.measure.records import CYCLE, OTHER
from tests.conftest import ROOT
from tests.live_run.test_watch import step, track
from tests.workloads import Slow

MB_OF_FLOATS = 2**18


def fresh_memory(size):
    """Private memory that makes the process grow. malloc might give out what an earlier test has freed."""
    (memory := mmap.mmap(-1, size, access=mmap.ACCESS_COPY)).write(bytes(size))
    return memory


def findings(runs):
    found = track(runs)
    return {each.kind: each for each in (found.finding, *found.code_findings)}


@pytest.mark.parametrize(
    ("habit", "words"),
    [("cycle", "itertools.cycle()"), ("batches", "keeps its batches"), ("other", "batches are freed"), ("none", None)],
)
def test_growing_memory_is_named_with_what_holds_it(runs, monkeypatch, habit, words):
    monkeypatch.setattr("autotune.measure.batch_timer.PAUSE_FACTOR", 0)  # or a busy machine leaves too few looks
    gc.collect()  # or what earlier tests have kept is freed in the middle of this one
    loader, kept = autotune.watch(DataLoader(Slow(ms=0, width=MB_OF_FLOATS), 1, num_workers=1)), []
    for batch in itertools.islice(itertools.cycle(loader) if habit == "cycle" else loader, 600):
        step(0.01)
        batch[0].sum()  # its pages count only once they have been read
        kept.append({"batches": batch, "other": fresh_memory(2**20)}.get(habit))
    growth = findings(runs).get("growth")
    assert words in growth.evidence if words else growth is None


@pytest.mark.parametrize(("kept_batches", "source"), [(128, ""), (200, OTHER)])
def test_a_buffer_that_has_filled_is_no_longer_called_growth(kept_batches, source):
    watch, kept = GrowthWatch(), []
    for count in range(1, 200):
        if count <= kept_batches:
            kept.append(fresh_memory(2**21))
        watch.look(None, count)
        assert count != 128 or watch.growth.source == OTHER
    assert watch.growth.source == source


@pytest.mark.parametrize("keeps_old", [True, False])
def test_loaders_that_pile_up_are_named(runs, keeps_old):
    old, dataset = [], Slow(40, ms=1)
    for _ in range(5):
        loader = autotune.watch(DataLoader(dataset, 2, num_workers=1, persistent_workers=True))
        for _ in loader:
            step(0.01)
        old.append(keeps_old and loader)
    assert ("pile" in findings(runs)) == keeps_old


@pytest.mark.parametrize("interval", [0.25, 60])  # a busy machine makes the timer's intervals longer
@pytest.mark.parametrize("steps", [1, 12])
def test_batches_that_a_resume_skips_are_named_before_the_step(runs, monkeypatch, interval, steps):
    monkeypatch.setattr("autotune.measure.batch_timer._INTERVAL", interval)
    for _ in itertools.islice(autotune.watch(DataLoader(Slow(ms=10), 2, num_workers=2)), 150, 150 + steps):
        step(0.05)
    runs[0].report()
    found = track(runs)
    assert found.finding.kind == "skipping" and "150 batches" in found.finding.evidence and found.finding.gain > 1.2
    assert "storage" not in [each.kind for each in found.code_findings]  # the skipped batches alone were waited for


def test_a_search_sees_a_cycle_and_skipped_batches(project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    project.write(
        "train.py",
        """
        import itertools, torch
        from tests.workloads import Slow

        loader = torch.utils.data.DataLoader(Slow(ms=1), 4, shuffle=True)
        for batch in itertools.islice(itertools.cycle(loader), 30, None):
            torch.ones(1, requires_grad=True).sum().backward()
        """,
    )
    with project.host(command="python train.py", search={"allow_writes": True}, loader={}) as host:
        use = host.workload.loader_group.use
    assert (use.growth_source, use.skipped_batches) == (CYCLE, 30)
