"""Each private name of torch and torchdata that `autotune.loading` relies on. A failure names what has changed."""

import ast
import signal
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

import autotune
from autotune.config.settings import Settings
from autotune.loading.engines import Engine, engine_for, template_of
from autotune.loading.torch_internals import (
    adapt_in_worker,
    can_adapt,
    fetcher_of,
    hide_worker_info,
    index_sampler,
    job_store,
    on_batches,
    pin_batch,
    pose_as_worker,
    preserve_child_handler,
    sharing_through,
    started_backend,
    tensor_version,
)


def test_index_sampler_is_what_the_loader_fetches_by():
    assert list(index_sampler(DataLoader(range(3), 2))) == [[0, 1], [2]]
    assert list(index_sampler(DataLoader(range(3), None))) == [0, 1, 2]


def test_pin_memory_reaches_an_objects_own_method():
    assert pin_batch([type("Batch", (), {"pin_memory": lambda self: "pinned"})()]) == ["pinned"]


def test_version_grows_with_a_change_in_place():
    before = tensor_version(tensor := torch.zeros(1))
    assert tensor_version(tensor.add_(1)) > before


def test_worker_info_can_be_hidden():
    def collate(rows):
        hide_worker_info()
        return get_worker_info() is None

    assert list(DataLoader([0], num_workers=1, collate_fn=collate, multiprocessing_context="fork")) == [True]


def test_new_shared_is_where_the_default_collate_function_gets_its_memory():
    def collate(rows):
        sizes = []
        with sharing_through(lambda size: sizes.append(size) or torch.UntypedStorage(size)):
            return default_collate(rows).is_shared(), sizes

    loader = DataLoader(torch.zeros(2, 3), 2, num_workers=1, collate_fn=collate, multiprocessing_context="fork")
    assert list(loader) == [(False, [24])]


def test_collate_tensor_fn_is_the_only_one_to_get_memory_that_is_not_zeroed():
    def collate(rows):
        with sharing_through(lambda size: torch.UntypedStorage(size).fill_(1)):
            return rows[0].new(rows[0]._typed_storage()._new_shared(3)).clone()

    loader = DataLoader(torch.ones(1, 3), num_workers=1, collate_fn=collate, multiprocessing_context="fork")
    assert next(iter(loader)).tolist() == [0, 0, 0]


def test_worker_info_can_be_replaced():
    def collate(rows):
        pose_as_worker(3, 5)
        return get_worker_info().id, get_worker_info().num_workers

    assert list(DataLoader([0], num_workers=1, collate_fn=collate, multiprocessing_context="fork")) == [(3, 5)]


def test_sigchld_handler_set_says_whether_torch_has_replaced_the_handler(monkeypatch):
    monkeypatch.setattr("torch.utils.data._utils.signal_handling._SIGCHLD_handler_set", False)
    before = signal.getsignal(signal.SIGCHLD)
    with preserve_child_handler():
        list(DataLoader([0], num_workers=1))
        assert signal.getsignal(signal.SIGCHLD) is not before
    assert signal.getsignal(signal.SIGCHLD) is before


def test_create_fetcher_and_dataset_fetcher_give_what_reads_the_batches():
    def adapt(fetcher):
        fetcher.dataset = [7]

    loader = DataLoader(
        [0], num_workers=1, worker_init_fn=lambda _: adapt_in_worker(adapt), multiprocessing_context="fork"
    )
    adapt(fetcher_of(in_place := iter(DataLoader([0]))))
    assert can_adapt() and [*loader, *in_place] == [7, 7]


def test_get_default_store_gives_the_jobs_store():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        job_store().set("key", b"value")
        assert job_store().check(["key"]) and job_store().get("key") == b"value"
    finally:
        torch.distributed.destroy_process_group()


def test_next_data_is_what_an_iterator_calls_for_each_batch():
    on_batches(iterator := iter(DataLoader(range(2), None)), (seen := []).append)
    on_batches(iterator, seen.append)
    assert (list(iterator), seen) == ([0, 1], [0, 0, 1, 1])


def test_a_loader_keeps_its_persistent_workers_in_its_iterator():
    first = iter(loader := DataLoader(range(2), num_workers=1, persistent_workers=True))
    Engine.end_workers(loader)
    assert iter(loader) is not first and not any(worker.is_alive() for worker in first._workers)


def test_a_loader_without_workers_can_be_given_a_start_method():
    Engine.set_start_method(loader := DataLoader([0]), "spawn")
    assert Engine.multiprocessing_context(loader).get_start_method() == "spawn"


@pytest.mark.parametrize(
    "dataset", [range(3), type("Rows", (IterableDataset,), {"__iter__": lambda _: iter(range(3))})()]
)
def test_a_workers_fetcher_has_fetch_and_collate_fn(dataset):
    def tag(fetcher):
        fetch = fetcher.fetch
        fetcher.fetch = lambda indices: ["fetched", fetch(indices)]
        fetcher.collate_fn = lambda samples: ["collated", *samples]

    def init(_):
        adapt_in_worker(tag)

    loader = DataLoader(dataset, 2, num_workers=1, worker_init_fn=init, multiprocessing_context="fork")
    assert next(iter(loader)) == ["fetched", ["collated", 0, 1]]


@pytest.mark.parametrize("build", [None, lambda settings: DataLoader(range(9), 2, num_workers=settings.num_workers)])
def test_an_iterator_has_workers_shutdown_and_shutdown_workers(build):
    engine = Engine(DataLoader(range(9), 2), Settings(2), build)
    engine.start(iter([[7, 3]]))
    assert len(workers := engine.workers()) == 2 and next(engine).tolist() == [7, 3]
    engine.stop()
    assert not engine.workers() and not any(worker.is_alive() for worker in workers)


def test_base_data_loader_iter_shows_workers_that_a_constructor_starts():
    def build(settings):
        loader = DataLoader(range(9), num_workers=1)
        loader.running = iter(loader)
        return loader

    assert not template_of(build, Settings()).running._workers[0].is_alive()


def test_iterator_is_where_persistent_workers_are_kept():
    loader = DataLoader(range(2), num_workers=1, persistent_workers=True)
    first = iter(loader)
    Engine.retune(loader, Settings(2, persistent_workers=True))
    assert iter(loader) is iter(loader) is not first


@pytest.mark.integration
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_loader_keeps_its_iterator_next_iter_state_and_worker_snapshots(workers):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    saving, resuming = (stateful(range(9), num_workers=workers) for _ in range(2))
    (engine := engine_for(saving)(saving)).start()
    next(engine)
    resuming.load_state_dict(saving.state_dict())
    assert engine_for(resuming).required_workers(resuming) == workers
    (resumed := engine_for(resuming)(resuming)).start()
    assert next(resumed).tolist() == [1]


def test_no_other_package_uses_a_private_name_of_torch():
    private = set(dir(torch.Tensor)) | set(dir(iter(DataLoader([0])))) | set(dir(DataLoader([0])))
    private = {name for name in private if name.startswith("_") and not name.endswith("__")} | {"_utils", "_workers"}
    root, found = Path(autotune.__file__).parent, []
    for path in set(root.rglob("*.py")) - {
        root / "loading" / name for name in ("torch_internals.py", "engines.py", "live_engine.py")
    }:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and node.attr in private and ast.unparse(node.value) != "self":
                found.append(f"{path.name}: {ast.unparse(node)}")
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
                found += [f"{path.name}: {ast.unparse(node)}"] * ("._" in node.module or " _" in ast.unparse(node))
    assert not found


def test_no_accelerator_is_in_use_until_the_script_starts_one():
    assert started_backend() is None
