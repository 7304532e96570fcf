"""The feed and the in-process runner, on real loaders."""

import itertools
import time

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from autotune.config.settings import Settings, with_knobs
from autotune.hosts.local_runner import LocalRunner
from autotune.loading.batches import CachedBatch
from autotune.measure.feed import Feed, FeedContext
from autotune.measure.heartbeat import Heartbeat
from autotune.measure.records import Request
from autotune.measure.timeline import Meter
from tests.workloads import SizedStream, Slow, labels

SETTINGS = st.builds(
    lambda workers, depth, kept: with_knobs(
        Settings(), num_workers=workers, prefetch_factor=depth, persistent_workers=kept
    ),
    st.integers(0, 3),
    st.integers(1, 3),
    st.booleans(),
)
SWITCHES = st.dictionaries(st.integers(0, 12), SETTINGS, max_size=3)


def feed_of(loader, folder):
    feed = Feed("loader", FeedContext(Meter(), Heartbeat(folder)))
    feed.bind(loader)
    return feed


def read(feed, switches):
    epoch, batches = feed.begin(), []
    while True:
        if len(batches) in switches:
            feed.switch(switches[len(batches)])
        if (batch := next(epoch, None)) is None:
            return batches
        batches.append(batch.tolist())


@settings(max_examples=20)
@given(st.integers(1, 40), st.sampled_from([None, 1, 3]), st.booleans(), SWITCHES)
def test_an_epoch_has_the_plain_loaders_batches_whatever_is_switched(
    tmp_path_factory, length, size, drop_last, switches
):
    loader = DataLoader(torch.arange(length), size, shuffle=True, drop_last=drop_last and bool(size))
    torch.manual_seed(0)
    plain = [batch.tolist() for batch in loader]
    torch.manual_seed(0)
    fed = read(feed := feed_of(loader, tmp_path_factory.mktemp("feed")), switches)
    feed.stop()
    if 0 in switches:  # another engine's seed is drawn before the order is
        assert list(map(type, fed)) == list(map(type, plain))
    else:
        assert sorted(fed) == sorted(plain) and fed[-1:] == plain[-1:]


def test_a_search_keeps_a_long_shuffle_a_permutation(tmp_path):
    loader = DataLoader(range(600_001), 100_000, shuffle=True)
    order = list(itertools.chain(*read(feed_of(loader, tmp_path), {})))
    assert order != sorted(order) == list(loader.dataset)


def test_replayed_batches_take_the_place_of_real_ones(tmp_path):
    loader = DataLoader(torch.arange(20), 2, num_workers=1)
    epoch = (feed := feed_of(loader, tmp_path)).begin()
    feed.switch(None, [CachedBatch(next(epoch), 2)])
    assert [batch.tolist() for batch in epoch] == [[0, 1]] * 9


def test_a_stream_that_starts_again_does_not_outrun_its_length(tmp_path):
    loader = DataLoader(SizedStream("good", length=40), 4, collate_fn=labels)
    feed = feed_of(loader, tmp_path)
    assert len(read(feed, {6: Settings(2)})) == len(loader)
    assert sorted(itertools.chain(*read(feed, {}))) == list(range(40))


def test_an_abandoned_pass_leaves_no_worker(tmp_path):
    loader = DataLoader(Slow(), 4, num_workers=2)
    epoch = (feed := feed_of(loader, tmp_path)).begin()
    workers = feed.worker_ids()
    del epoch
    assert len(workers) == 2 and not any(map(psutil.pid_exists, workers))


def test_the_in_process_runner_answers_every_kind_of_request(tmp_path):
    seen, loader = [], DataLoader(Slow(ms=5), 4, shuffle=True)
    runner = LocalRunner(loader, seen.append, FeedContext(Meter(), Heartbeat(tmp_path)))
    baseline, threads = runner.start().baseline, torch.get_num_threads()
    busy = with_knobs(baseline, num_workers=4)
    reading = runner.run(Request("inspect", baseline)).sample_costs
    assert reading.cpu + reading.blocked > 0.004
    assert runner.run(Request("check", busy)).check.problem is None
    assert not seen
    alone, four = (runner.run(Request("trial", each, seconds=0.2)).measurement for each in (baseline, busy))
    assert alone.samples_per_sec < 200 and four.loads.count > 4 and four.shape == (2,)
    assert runner.run(Request("trial", busy), until=0).failure.kind == "budget"
    workers = runner.group.worker_ids()
    runner.close()
    assert not any(map(psutil.pid_exists, workers))
    assert (loader.num_workers, torch.get_num_threads()) == (0, threads)


def test_a_trial_does_not_begin_where_all_that_is_left_would_be_loaded_at_once(tmp_path):
    seen, loader = [], DataLoader(range(24), 1)
    runner = LocalRunner(
        loader, lambda batch: time.sleep(0.15) or seen.append(int(batch)), FeedContext(Meter(), Heartbeat(tmp_path))
    )
    baseline = runner.start().baseline
    assert runner.run(Request("probe", baseline, seconds=0.01)).measurement
    while runner.group.lead.current.count < 14:
        runner.step_once()
    seen.clear()
    assert runner.run(Request("trial", with_knobs(baseline, num_workers=4), seconds=0.01)).measurement
    runner.close()
    assert seen[:3] == [0, 1, 2]


def test_what_the_step_raises_reaches_the_caller_of_the_in_process_runner(tmp_path):
    runner = LocalRunner(DataLoader(range(99)), lambda batch: 1 / 0, FeedContext(Meter(), Heartbeat(tmp_path)))
    with pytest.raises(ZeroDivisionError):
        runner.run(Request("trial", runner.start().baseline))
