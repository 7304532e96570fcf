import dataclasses
import types

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from autotune.loading.batches import batch_size_in_bytes, count_samples
from tests.measure.test_feed import feed_of


@dataclasses.dataclass
class BatchTimes:
    images: torch.Tensor


FORMS = {
    "tensor": lambda n: torch.zeros(n, 3),
    "tuple": lambda n: (torch.zeros(n, 3), torch.zeros(n)),
    "mapping": lambda n: {"text": ["a"] * n, "ids": {"x": np.zeros((n, 9))}},
    "strings": lambda n: ["abc"] * n,
    "ragged list": lambda n: [torch.zeros(20 + index) for index in range(n)],
    "object": lambda n: BatchTimes(torch.zeros(n, 3)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("size", "batch_size"), [(8, 8), (5, 8), (5, None)])
def test_samples_are_counted_in_any_form_of_batch(form, size, batch_size):
    assert count_samples(FORMS[form](size), batch_size) == size


def test_a_first_dimension_that_is_not_the_batch_does_not_mislead():
    assert count_samples(torch.zeros(5, 8), 8) == 8
    assert count_samples(types.SimpleNamespace(x=torch.zeros(300, 2), num_graphs=6), 8) == 6
    assert count_samples((torch.zeros(3, 9, 9), 4), None) == 1


def test_only_tensors_travel_through_shared_memory():
    size = batch_size_in_bytes({"a": torch.zeros(10), "b": [np.zeros(10)]})
    assert (size.batch_bytes, size.shared_bytes, size.narrow_bytes, size.batch_tensors) == (120, 40, 20, 1)


@given(st.integers(1, 40), st.integers(1, 9), st.booleans(), st.integers(0, 90))
def test_a_new_hosts_epoch_has_the_real_batches_and_starts_at_unread_ones(tmp_path_factory, length, size, drop, read):
    loader = DataLoader(range(length), size, drop_last=drop)
    real, feed = [batch.tolist() for batch in loader], feed_of(loader, tmp_path_factory.mktemp("feed"))
    feed.postponed, skipped = read, read // size % max(1, len(real))
    assert [batch.tolist() for batch in feed.begin()] == real[skipped:-1] + real[:skipped] + real[-1:]
