"""The second promise, for unmodified scripts."""

import textwrap

import pytest
import torch

from autotune.profiles.machine import detect
from tests.conftest import ROOT
from tests.hosts.test_loops import FRESH, HEAD, needs
from tests.hosts.test_scripts import TORCHRUN, free_port
from tests.safety import datasets


@pytest.fixture
def script(project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    return lambda body: project.write("train.py", HEAD + textwrap.dedent(body))


def test_run_notices_what_the_search_did_not(project, script):
    script("""
        import resource
        from tests.safety.datasets import Traits, make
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
    assert "dataset.epoch changed between epochs" in done.stderr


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


@pytest.mark.integration
@needs("mmengine")
def test_ranks_share_no_seed_where_mmengine_has_bound_the_old_count(project, script):
    script("""
        import functools, mmengine.dataset
        from tests.safety.datasets import Seeds
        torch.distributed.init_process_group("gloo")
        rank = torch.distributed.get_rank()
        seed = functools.partial(mmengine.dataset.worker_init_fn, num_workers=2, rank=rank, seed=7)
        loader = DataLoader(Seeds(), shuffle=True, num_workers=2, worker_init_fn=seed)
        torch.save((torch.cat(list(loader)), loader.num_workers), f"{rank}.pt")
    """)
    project.configure(command=f"{TORCHRUN} --master-port {free_port()} --nproc-per-node 2 train.py 1", loader={})
    project.profile(num_workers=4, machine=detect(2))
    project.run("run")
    draws, workers = zip(*(torch.load(f"{rank}.pt") for rank in (0, 1)), strict=True)
    assert workers == (4, 4) and len(torch.cat(draws).unique()) == 2 * 16 * 3


def test_the_batch_size_stays_where_a_rare_sample_makes_a_larger_batch(project):
    names = {name: f"{datasets.__file__}:{name}" for name in ("Ragged", "padded")}
    loader, search = {"batch_size": 4, "collate_fn": names["padded"]}, {"batch_size": "auto", "num_workers": 0}
    project.configure(names["Ragged"], loader=loader, search=search)
    found = project.search()
    assert found["settings"]["batch_size"] == 4
    assert [each["scope"] for each in found["excluded"]] == ["larger batches"]
