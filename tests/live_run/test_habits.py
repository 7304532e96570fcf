"""What scripts and frameworks do to a loader between its batches. A live one must answer as torch's does."""

import gc
import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

import autotune
from autotune.loading.fingerprints import fingerprint
from autotune.measure.heartbeat import Deadline
from autotune.safety.checks.samplers import check_sampler
from tests.conftest import own_children, wait_until
from tests.live_run.loaders import ByHand, Numbered, seed_all

pytestmark = pytest.mark.usefixtures("runs")


def rows(batches):
    return [batch[:, 0].tolist() for batch in batches]


def evaluates(loader):
    with torch.no_grad():
        return rows(loader)


def grows_its_batches(loader):
    loader.batch_sampler.batch_size += 1


def peeks_in_the_middle(loader):
    return rows(
        next(iter(loader)) if number == 1 else batch for number, batch in enumerate(itertools.islice(loader, 6))
    )


def resets_as_lightning_does(loader):
    loader._iterator = None


def ends_the_workers(loader):
    loader._iterator._shutdown_workers()
    loader._iterator = None


@pytest.mark.parametrize(
    "habit", [evaluates, grows_its_batches, peeks_in_the_middle, resets_as_lightning_does, ends_the_workers]
)
@pytest.mark.parametrize("is_live_from", [0, 1])
def test_a_persistent_loader_keeps_its_order_and_one_set_of_workers(project, habit, is_live_from):
    # On a busy machine the tuner would have time to try other workers.
    project.configure(loader={}, search={"num_workers": 1, "prefetch_factor": 2, "worker_threads": 1, "boost": False})

    def run(live_from):
        seed_all()
        loader, seen = DataLoader(Numbered(16), 2, shuffle=True, num_workers=1, persistent_workers=True), []
        for epoch in range(3):
            autotune.live(loader) if epoch == live_from else None
            seen += [rows(loader), habit(loader)]
        return seen, rows(loader), len(own_children())

    gc.collect()
    assert run(is_live_from) == run(None)


class Counting:
    """It counts its epochs at its end, and may have more items than it says."""

    def __init__(self, extra):
        self.epoch, self.extra = 0, extra

    def __len__(self):
        return 6

    def __iter__(self):
        yield from range(self.epoch, self.epoch + 6 + self.extra)
        self.epoch += 1


@pytest.mark.parametrize("extra", [0, 5])
def test_a_sampler_is_not_run_to_its_end_sooner_than_it_would_be(extra):
    def run(steer):
        steered = ByHand(loader := DataLoader(Numbered(), sampler=Counting(extra)))
        steered.want(num_workers=2)
        return [rows(itertools.islice(steered if steer else loader, count)) for count in (6, None, 6)]

    assert run(steer=True) == run(steer=False)


def test_a_sampler_over_a_lasting_iterator_is_found():
    (sampler := Counting(0)).source = itertools.count()
    lasting, own = (
        check_sampler(DataLoader(Numbered(), sampler=each), Deadline(60)) for each in (sampler, Counting(0))
    )
    assert "sampler.source" in lasting.constraint.reason and own.constraint is None


def test_a_batch_size_that_grows_during_an_epoch_takes_the_workers_away():
    batches = BatchSampler(SequentialSampler(range(64)), 1, False)
    (steered := ByHand(DataLoader(Numbered(), batch_sampler=batches))).want(num_workers=1)
    for _ in steered:
        batches.batch_size += 1
    assert "changes sampler.batch_size" in steered.feed.stop_reason


def test_loaders_that_are_rebuilt_with_one_seed_do_not_repeat_their_augmentations():
    def epoch():
        loader = DataLoader(dataset, 4, generator=torch.Generator().manual_seed(0))
        return next(iter(autotune.live(loader)))[:, 2:].flatten().tolist()

    dataset = Numbered(is_random=True)
    assert len({*epoch(), *epoch(), *epoch()}) == 3 * 4 * 4


def test_a_loader_that_refers_to_itself_takes_its_workers_with_it_and_a_used_one_can_be_pickled():
    class Collating(DataLoader):
        def __init__(self):
            super().__init__(Numbered(4), num_workers=1, persistent_workers=True, collate_fn=self.collate)

        def collate(self, samples):
            return samples

    list(autotune.live(Collating()))
    gc.collect()
    wait_until(lambda: not own_children(), 10)  # torch may terminate a worker, and does not wait for that
    loader = autotune.live(DataLoader(Numbered(4)))
    assert rows(loader) == rows(pickle.loads(pickle.dumps(loader)))


def test_a_stateful_loader_is_left_to_itself_after_a_plain_one_like_it():
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    next(iter(autotune.live(DataLoader(dataset := Numbered(), 4))))
    loader = autotune.live(stateful(dataset, 4))
    assert len(list(itertools.islice(loader, 2))) == loader.state_dict()["_num_yielded"]


class Holding(Numbered):
    data = np.zeros(2)

    def __getitem__(self, index):
        return self.data


def test_a_loops_variable_is_not_taken_for_the_datasets_attribute(monkeypatch):
    before = fingerprint(loader := DataLoader(Holding()))
    monkeypatch.setitem(globals(), "data", torch.ones(1))
    assert fingerprint(loader) == before


@pytest.mark.parametrize("count", [3, 500])
def test_using_a_path_is_no_change_to_the_dataset_but_replacing_one_is(count):
    (dataset := Numbered()).files = [Path("photos") / f"{number}.jpg" for number in range(count)]
    before = fingerprint(loader := DataLoader(dataset))
    assert len({*dataset.files, *map(str, dataset.files)}) == 2 * count
    assert fingerprint(loader) == before
    dataset.files[1] = Path("other.jpg")
    assert fingerprint(loader) != before
