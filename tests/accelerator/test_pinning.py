"""Pinning that a profile adds in training. torch's own pin thread runs in all of these."""

import itertools
import multiprocessing
import time
import warnings

import pytest
import torch

from autotune import load_tuned_loader
from autotune.loading import pinning
from tests.accelerator import workloads
from tests.accelerator.conftest import on_device, simulated_only
from tests.accelerator.workloads import Rows, RowStream

BATCHES = 60
# The script's workers, the profile's, and the dataset. A stream keeps torch's own iterator.
LOADERS = pytest.mark.parametrize(
    ("own", "tuned", "kind"), [(1, 2, Rows), (0, 2, Rows), (0, 0, Rows), (1, 1, RowStream), (0, 0, RowStream)]
)


def train(project, own, tuned, kind, step=None, own_pin=False, **arguments):
    """Returns which batches came pinned, what the step returned for each, and the warnings."""
    project.configure(loader={"batch_size": 4, "num_workers": own, "pin_memory": own_pin})
    project.profile(num_workers=tuned, pin_memory=True)
    step, pinned, results = step or workloads.step(1), [], []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        for batch in load_tuned_loader(kind(4 * BATCHES), **arguments):
            pinned.append(batch[0].is_pinned())
            results.append((batch[1].tolist(), getattr(batch[0], "source", None), step(batch)))
    assert [index for indices, *_ in results for index in indices] == list(range(4 * BATCHES))
    return pinned, results, " ".join(str(each.message) for each in caught if "will create" not in str(each.message))


def spoiled(results):
    """Count the batches that did not reach the device as they were loaded."""
    return sum(sent.cpu()[:, -1].tolist() != indices for indices, _, sent in results)


@LOADERS
@on_device
def test_batches_are_pinned_once_the_loop_has_left_some_unchanged(project, own, tuned, kind):
    pinned, results, said = train(project, own, tuned, kind, workloads.step(1, "uploads"))
    assert not any(pinned[:8]) and all(pinned[20:])
    assert (spoiled(results), said) == (0, "")


@LOADERS
@pytest.mark.parametrize("habit", ["zeroes", "zeroes in numpy"])
@on_device
def test_a_script_that_changes_its_batches_is_never_given_pinned_ones(project, own, tuned, kind, habit):
    pinned, results, said = train(project, own, tuned, kind, workloads.step(1, habit))
    assert (any(pinned), spoiled(results)) == (False, 0)
    assert "without pinning" in said and "in place" in said and "may have reached" not in said


@pytest.mark.parametrize("workers", [0, 1])
@on_device
def test_a_change_is_not_missed_in_inference_mode(project, monkeypatch, workers):
    monkeypatch.setattr(pinning, "_WATCHED_BATCHES", 10)  # after which a loop without gradients gets pinning
    monkeypatch.setattr(torch.Tensor, "backward", lambda loss: None)
    step = workloads.step(1, "zeroes", from_step=1)
    with torch.inference_mode():
        pinned, _, said = train(project, workers, workers, Rows, step)
    assert not any(pinned) and "without pinning" in said


@simulated_only
@pytest.mark.parametrize("kind", [Rows, RowStream])
@on_device
def test_a_look_at_the_data_leaves_the_device_to_ranks_that_are_forked_later(project, kind):
    train(project, 1, 1, kind, lambda batch: None)
    (rank := multiprocessing.Process(target=workloads.step)).start()
    rank.join()
    assert rank.exitcode == 0


@simulated_only
@on_device
def test_pinning_would_spoil_that_script(project):
    _, results, _ = train(project, 1, 1, Rows, workloads.step(1, "zeroes"), own_pin=True)
    assert spoiled(results) > 1


@LOADERS
@on_device
def test_a_change_that_comes_late_ends_pinning_at_once_and_is_told(project, own, tuned, kind):
    pinned, results, said = train(project, own, tuned, kind, workloads.step(1, "zeroes", from_step=30))
    assert pinned[30] and not any(pinned[31:])
    assert spoiled(results) <= 1 and "may have reached the device changed" in said


@LOADERS
@pytest.mark.parametrize("from_step", [2, 30])
@on_device
def test_no_capture_of_a_graph_is_broken(project, own, tuned, kind, from_step):
    pinned, _, said = train(project, own, tuned, kind, workloads.step(1, "captures", from_step))
    assert not any(pinned[from_step + 6 :]) and "CUDA graph" in said


@on_device
def test_a_script_that_pins_without_workers_keeps_both_its_pinning_and_its_captures(project):
    pinned, _, said = train(project, 0, 2, Rows, workloads.step(1, "captures", 10), own_pin=True)
    assert (all(pinned), said) == (True, "")


@LOADERS
@pytest.mark.parametrize("collate", [workloads.with_positions, workloads.with_positions_later])
@on_device
def test_a_batch_that_cannot_be_pinned_comes_as_it_is(project, own, tuned, kind, collate):
    pinned, _, said = train(project, own, tuned, kind, collate_fn=collate)
    assert not any(pinned[40:]) and "cannot be pinned" in said


@pytest.mark.parametrize("workers", [0, 1])
@on_device
def test_a_tensor_keeps_its_attributes(project, workers):
    _, results, said = train(project, workers, workers, Rows, collate_fn=workloads.labelled)
    assert {source for _, source, _ in results} == {"camera"} and "Pinning changes a batch" in said


@on_device
def test_boosted_batches_are_pinned_and_reach_the_device_whole():
    from tests.loading.boosts.batches import boosted

    step, results = workloads.step(1, "uploads"), []
    for batch in boosted(Rows(400), 2, 16, pin_memory=True):
        assert all(map(torch.Tensor.is_pinned, batch))
        results.append((batch[1].tolist(), None, step(batch)))
    assert (len(results), spoiled(results)) == (25, 0)


class RandomRows(Rows):
    def __getitem__(self, index):
        torch.rand(1)
        return super().__getitem__(index)


@pytest.mark.parametrize("is_worker_killed", [False, True])
@on_device
def test_a_pin_thread_whose_workers_are_killed_ends_without_a_traceback(project, is_worker_killed):
    """autotune itself kills the script's first workers if loading draws random numbers."""
    steps, step = itertools.count(), workloads.step(1)

    def killing_step(batch):
        if next(steps) == BATCHES // 2 and is_worker_killed:
            time.sleep(1)  # torch's own thread fails aloud on a batch that a dead worker has sent
            multiprocessing.active_children()[-1].kill()
        return step(batch)

    pinned, _, _ = train(project, 1, 2, RandomRows, killing_step, own_pin=True)
    assert all(pinned)
