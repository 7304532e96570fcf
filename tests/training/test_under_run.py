"""The second promise, for unmodified scripts."""

import textwrap

import pytest

from tests.conftest import ROOT
from tests.runners.test_loops import FRESH, HEAD, needs
from tests.training import datasets


@pytest.fixture
def script(project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    return lambda body: project.write("train.py", HEAD + textwrap.dedent(body))


def test_run_notices_what_the_search_did_not(project, script):
    script("""
        import resource
        from tests.training.datasets import Traits, make
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        loader, kept = DataLoader(make(Traits(generator="numpy", ms=0)), shuffle=True), []
        for epoch in range(4):
            loader.dataset.epoch = epoch
            kept += list(loader)
        rows = torch.cat(kept)
        print(loader.num_workers, rows[:, 1].unique().tolist(), len(rows[:, 3].unique()))
    """)
    project.configure(command="python train.py 1", loader={})
    project.profile(num_workers=2, persistent_workers=True)
    done = project.run("run")
    assert done.stdout == f"2 [0.0, 1.0, 2.0, 3.0] {4 * datasets.LENGTH}\n"
    assert "its workers are reseeded" in done.stderr and "dataset.epoch changed between epochs" in done.stderr


@pytest.mark.integration
@needs("webdataset")
def test_an_epoch_that_each_worker_counts_keeps_its_length_and_the_flag_is_named(project, script):
    with pytest.importorskip("webdataset").ShardWriter("%d.tar", maxcount=100, verbose=0) as shards:
        for key in range(400):
            shards.write({"__key__": str(key), "cls": key})
    script("""
        import webdataset
        def slowly(sample):
            time.sleep(0.004)
            return torch.ones(2), sample["cls"]
        data = webdataset.WebDataset("{0..3}.tar", resampled=True, shardshuffle=False).decode().map(slowly)
        loader = DataLoader(data.with_epoch(120), 4, num_workers=int(sys.argv[3]))
        for epoch in range(EPOCHS):
            print(sum(step(batch, 0.002) or len(batch[1]) for batch in loader))
    """)
    project.configure(command="python train.py 900 --workers 2", search=FRESH, loader={})
    found = project.search()
    assert found["verdict"] == "unchanged" and any("change --workers in the command" in n for n in found["notes"])
    assert project.run("run", "--", "python", "train.py", "1", "--workers", "2").stdout == "240\n"
    project.configure(command="python train.py 900 --workers 2", search=FRESH, loader={}, train_loader=1)
    project.profile(num_workers=4)  # as from a search that did not check this
    assert project.run("run", "--", "python", "train.py", "1", "--workers", "2").stdout == "240\n"


def test_the_batch_size_stays_where_a_rare_sample_makes_a_larger_batch(project):
    names = {name: f"{datasets.__file__}:{name}" for name in ("Ragged", "padded")}
    loader, search = {"batch_size": 4, "collate_fn": names["padded"]}, {"batch_size": "auto", "num_workers": 0}
    project.configure(names["Ragged"], loader=loader, search=search)
    found = project.search()
    assert found["settings"]["batch_size"] == 4
    assert [each["scope"] for each in found["excluded"]] == ["larger batches"]
