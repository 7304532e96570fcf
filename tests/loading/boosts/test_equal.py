"""Boosts change nothing but speed."""

import collections
import copy
import threading
import time

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Subset, TensorDataset, random_split

from autotune.loading.boosts import handover, usable_boosts
from autotune.safety.comparison import digest
from tests.conftest import linux_only
from tests.loading.boosts import batches
from tests.loading.boosts.batches import LARGE, Box, Pair, Tagged, assert_same, boosted, first
from tests.workloads import Stream

pytestmark = linux_only
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.uint8, torch.bool])
FORMS = {
    "plain": lambda tensor: tensor,
    "transposed": lambda tensor: tensor.permute(list(range(tensor.ndim))[::-1]),
    "sliced": lambda tensor: tensor.reshape(-1)[1::2],
    "a little of much": lambda tensor: tensor.reshape(-1)[5:9],
    "expanded": lambda tensor: tensor.expand(2, *tensor.shape),
    "sparse": lambda tensor: tensor.reshape(-1)[:50].float().to_sparse(),
    "subclass": lambda tensor: tensor.as_subclass(Tagged),
    "parameter": lambda tensor: torch.nn.Parameter(tensor.float()),
    "shared": lambda tensor: tensor.share_memory_(),
    "twice": lambda tensor: [tensor, tensor.reshape(-1)[1:]],
    "array": lambda tensor: tensor.reshape(-1)[:9000].float().numpy(),
}


def tensor_of(shape, dtype, form):
    return FORMS[form](torch.arange(int(np.prod(shape))).remainder(251).reshape(shape).to(dtype))


SHAPES = st.sampled_from([(), (0,), (3, 0), (5,), (2, 3, 4), (90, 100), (3, LARGE)])
LEAVES = st.builds(tensor_of, SHAPES, DTYPES, st.sampled_from(list(FORMS))) | st.text(max_size=4) | st.none()


def containers(parts):
    named = st.dictionaries(st.text(max_size=2), parts, max_size=3)
    listed = st.lists(parts, max_size=3)
    shaped = st.builds(Pair, parts, parts) | st.builds(Box, parts)
    return listed | listed.map(tuple) | named | named.map(collections.OrderedDict) | shaped


def both(dataset, workers=1, size=2, boosts=batches.WORKER_BOOSTS, **arguments):
    """The batches of a boosted loader and of a plain one, seeded alike."""
    found = []
    for each in (boosts, {}):
        torch.manual_seed(0)
        found.append(list(boosted(dataset, workers, size, each, **arguments)))
    return found


@settings(max_examples=30, suppress_health_check=list(HealthCheck))
@given(st.lists(st.recursive(LEAVES, containers, max_leaves=6), min_size=4, max_size=8))
def test_any_nesting_arrives_as_torch_would_hand_it_over(forking, samples):
    ours, theirs = both(samples, size=1, collate_fn=first)
    assert_same(ours, theirs)
    assert list(map(strict_digest, ours)) == list(map(strict_digest, theirs))


@settings(max_examples=12, suppress_health_check=list(HealthCheck))
@given(SHAPES, DTYPES, st.sampled_from(["plain", "transposed", "expanded", "subclass", "array"]))
def test_the_default_collate_function_stacks_as_ever(forking, shape, dtype, form):
    sample = {"pair": Pair(tensor_of(shape, dtype, form), 1.5), "name": "a"}
    assert_same(*both([sample] * 5))


def test_views_of_one_tensor_still_share_it(forking):
    for size in (8, LARGE):
        ((whole, part),) = boosted([FORMS["twice"](torch.zeros(size))], size=1, collate_fn=first)
        whole += 1
        assert part.sum() == size - 1


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_order_and_seeded_draws_are_the_same_under_any_start_method(method):
    data, workers = batches.Augmented(length=16), 1 if method == "spawn" else 2
    torch.manual_seed(0)
    ours = list(boosted(data, workers, shuffle=True, multiprocessing_context=method))
    assert not ours[0][0].is_shared()  # which it would be, had it gone torch's way
    torch.manual_seed(0)
    assert_same(ours, list(DataLoader(data, 2, shuffle=True, num_workers=workers, multiprocessing_context="fork")))


@pytest.mark.parametrize("dataset", [Stream("good", length=21), batches.Nested(6), batches.Growing(24)], ids=type)
def test_streams_inner_loaders_and_growing_batches(dataset):
    assert_same(*both(dataset, 2, 1))


@pytest.mark.integration
def test_the_batches_of_real_libraries(forking):
    encoding = pytest.importorskip("transformers").BatchEncoding({"input_ids": torch.ones(2, LARGE), "n": [1]})
    image = pytest.importorskip("monai.data").MetaTensor(torch.ones(LARGE), meta={"name": "scan"})
    ours, theirs = both([encoding, image], size=1, collate_fn=first)
    assert_same(ours, theirs)
    assert ours[1].meta["name"] == "scan"
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    ours, theirs = both(batches.Images(8), loader=stateful)
    assert_same(ours, theirs)
    assert not ours[0][0].is_shared()


@pytest.mark.integration
def test_a_batch_of_graphs():
    geometric = pytest.importorskip("torch_geometric")
    graphs = [
        geometric.data.Data(torch.rand(count, 300), torch.randint(count, (2, 9)), y=count)
        for count in range(90, 400, 40)
    ]
    ours, theirs = both(graphs, loader=geometric.loader.DataLoader)
    assert_same([each.to_dict() for each in ours], [each.to_dict() for each in theirs])
    assert type(ours[0]) is type(theirs[0]) and not ours[0].x.is_shared()
    assert_same(ours[0][1].to_dict(), theirs[0][1].to_dict())


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return tuple(2 * each for each in super().__getitem__(index))


LAYOUTS = {
    "plain": lambda tensor: tensor,
    "columns first": lambda tensor: tensor.transpose(0, -1).contiguous().transpose(0, -1),
    "channels last": lambda tensor: tensor.movedim(-1, 1) if tensor.ndim > 1 else tensor,
    "with gradients": lambda tensor: tensor.float().requires_grad_(),
}
WRAPPERS = {
    "none": lambda data: data,
    "split": lambda data: random_split(data, [7, 3], torch.Generator().manual_seed(0))[0],
    "by tensor": lambda data: Subset(Subset(data, torch.arange(9, 0, -1)), range(1, 8)),
    "from the end": lambda data: Subset(data, np.array([-1, 2, -3])),
    "own reading": lambda data: Doubled(*data.tensors),
}


@given(st.lists(st.integers(1, 3), max_size=4), DTYPES, *(st.sampled_from(list(each)) for each in (LAYOUTS, WRAPPERS)))
def test_indexing_gives_what_fetching_by_item_does(row, dtype, layout, wrapper):
    data = WRAPPERS[wrapper](TensorDataset(LAYOUTS[layout](tensor_of((10, *row), dtype, "plain")), torch.arange(10)))
    assert_same(*both(data, 0, 3, {"indexing": "batch"}, shuffle=True))


def test_indexing_reads_no_single_row_and_follows_a_changed_dataset(monkeypatch):
    monkeypatch.setattr(TensorDataset, "__getitem__", None)
    batches = iter(boosted(Subset(data := TensorDataset(torch.arange(9)), [8, 1, 2, 3]), 0, 2, {"indexing": "batch"}))
    assert next(batches)[0].tolist() == [8, 1]
    data.tensors = (-torch.arange(9),)
    assert next(batches)[0].tolist() == [-2, -3]


def test_a_dataset_whose_state_is_saved_gets_no_stand_in():
    (data := TensorDataset(torch.arange(3))).state_dict = dict
    assert not {"indexing", "fetch_threads"} & usable_boosts(DataLoader(data))


def test_an_index_beyond_the_end_raises_as_ever():
    with pytest.raises(IndexError, match="index 7 is out of bounds"):
        list(boosted(TensorDataset(torch.arange(3)), 0, 1, {"indexing": "batch"}, sampler=[7]))


class Meeting(batches.Images):
    """No sample is ready before the whole batch is being read."""

    barrier = threading.Barrier(4)

    def __getitem__(self, index):
        self.barrier.wait(30)
        time.sleep(0.002 * (3 - index % 4))
        return index


def test_threads_read_a_batch_side_by_side_and_keep_its_order():
    loader = boosted(Subset(Meeting(), range(12)), 1, 4, {"fetch_threads": 4}, persistent_workers=True)
    assert torch.cat([*loader, *loader]).tolist() == 2 * list(range(12))


@pytest.mark.parametrize(
    "change",
    [
        lambda batch: batch["x"].add_(1),
        lambda batch: batch.update(x=batch["x"].t().contiguous().t()),
        lambda batch: batch.update(x=batch["x"].half()),
        lambda batch: batch.update(x=batch["x"].as_subclass(Tagged)),
        lambda batch: batch.update(names=("a",)),
    ],
)
def test_the_check_tells_batches_apart(change):
    change(other := copy.deepcopy(batch := {"x": torch.zeros(2, 3, dtype=torch.bfloat16), "names": ["a"]}))
    assert strict_digest(copy.deepcopy(batch)) == strict_digest(batch) != strict_digest(other)


def strict_digest(batch):
    return digest(batch, strict=True)


def test_a_batch_that_cannot_be_packed_goes_torchs_way_and_that_is_logged(monkeypatch, caplog):
    monkeypatch.setattr(handover._Sender, "_pack", lambda self, batch: 1 / 0)
    assert handover._Sender().fetch(list, "ab") == ["a", "b"] and "ZeroDivisionError" in caplog.text
