"""`autotune.watch()` and `autotune.metrics()`, and what a watched run says of loops that are not plain."""

import copy
import functools
import gc
import itertools
import pickle
import queue
import subprocess
import sys
import threading
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import autotune
from autotune.live_run import run as live_run
from autotune.measure.batch_timer import measure_intervals
from tests.conftest import linux_only
from tests.live_run.loaders import Numbered
from tests.live_run.trainers import StandIn
from tests.workloads import Slow


def step(seconds):
    torch.ones(1, requires_grad=True).sum().backward()
    time.sleep(seconds)


def train(batches, seconds=1.6, step_seconds=0.002):
    ends_at = time.monotonic() + seconds
    for _ in batches:
        step(step_seconds)
        if time.monotonic() > ends_at:
            break


def train_until_profiled(runs, batches):
    for _ in itertools.islice(batches, 5000):
        step(0.002)
        if runs[0].loaders[0].breakdown:
            break


def track(runs):
    return runs[0]._save_history(has_ended=True).tracks[0]


def slow_batch():
    total = sum(number * number for number in range(100_000))
    return torch.full((8, 2), float(total))


SLOW_LINE = f"test_watch.py:{slow_batch.__code__.co_firstlineno + 1}"


class Batches:
    size = 8

    def __len__(self):
        return 20

    def __iter__(self):
        return (slow_batch() for _ in range(20))


@pytest.mark.parametrize(
    ("name", "batches"),
    [
        ("slow_batch", lambda: iter(autotune.watch(slow_batch), None)),
        ("Batches", lambda: itertools.chain.from_iterable(itertools.repeat(autotune.watch(Batches())))),
        ("<genexpr>", lambda: autotune.watch(slow_batch() for _ in itertools.count())),
    ],
)
def test_any_source_is_timed_and_its_slow_line_is_named(runs, capsys, name, batches):
    train_until_profiled(runs, batches())
    assert f"Found {name}. It is timed" in capsys.readouterr().err
    found = track(runs)
    assert found.finding.kind == "source" and found.stages.loading[0].place == SLOW_LINE
    assert found.code_findings[0].place == SLOW_LINE


def test_what_is_returned_passes_for_the_source(runs):
    watched = autotune.watch(source := Batches())
    assert isinstance(watched, Batches) and (len(watched), watched.size) == (20, 8)
    watched.size = 4
    assert source.size == copy.deepcopy(watched).size == 4 and autotune.watch(watched) is watched
    assert b"autotune" not in pickle.dumps(watched) and type(pickle.loads(pickle.dumps(watched))) is Batches
    assert autotune.watch(lambda split, *, size: (split, size))("val", size=3) == ("val", 3)
    assert autotune.watch(loader := DataLoader(Numbered(8))) is loader
    with pytest.raises(autotune.ConfigError, match="needs an iterable"):
        autotune.watch(3)


def test_a_source_gives_the_same_items_and_errors(runs):
    @given(st.lists(st.one_of(st.none(), st.text(), st.lists(st.integers()), st.dictionaries(st.text(), st.none()))))
    def gives_them(items):
        def failing():
            yield from items
            raise KeyError("its own")

        assert list(autotune.watch(items)) == list(autotune.watch(iter(items))) == items
        watched = autotune.watch(failing())
        assert list(itertools.islice(watched, len(items))) == items
        with pytest.raises(KeyError, match="its own"):
            next(watched)

    gives_them()
    assert not runs[0].has_failed


def test_calls_without_gradients_are_timed_apart(runs):
    get_batch = autotune.watch(slow_batch)
    with torch.no_grad():
        get_batch()
    get_batch()
    assert [each.name for each in runs[0].loaders] == ["slow_batch", "slow_batch, without gradients"]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_watched_loader_gets_the_table_and_the_findings_of_a_search(runs, workers):
    class Squares(torch.utils.data.Dataset):
        def __len__(self):
            return 200  # so that the workers start again several times

        def __getitem__(self, index):
            return slow_batch()

    loader = autotune.watch(DataLoader(Squares(), 10, num_workers=workers))
    train_until_profiled(runs, itertools.chain.from_iterable(itertools.repeat(loader)))
    found = track(runs)
    assert found.stages.loading[0].place == found.code_findings[0].place == SLOW_LINE
    assert loader.num_workers == workers and not list(runs[0].config.folder.glob("tuned"))


def read_ahead(loader, ready):
    stop = threading.Event()

    def read():
        for batch in loader:
            ready.put(batch)
            if stop.is_set():
                return

    (thread := threading.Thread(target=read)).start()
    try:
        while True:
            yield ready.get()
    finally:
        stop.set()
        thread.join()


def test_behind_a_thread_the_wait_is_the_loops_own(runs):
    train(read_ahead(autotune.watch(DataLoader(Numbered(9000, ms=40), 1)), queue.Queue()), step_seconds=0.03)
    total = runs[0].loaders[0].timer.total
    assert total.wait > 0.8 * total.seconds and autotune.metrics()["autotune/data_wait"] < 0.55


def test_behind_a_queue_that_cannot_be_timed_there_is_no_figure(runs):
    train(read_ahead(autotune.watch(DataLoader(Numbered(9000, ms=40), 1)), queue.SimpleQueue()), 1.0, 0.03)
    history = runs[0]._save_history(has_ended=True)
    assert history.headline == "Nothing was changed." and "watch()" in history.tracks[0].finding.next_step
    assert "autotune/data_wait" not in autotune.metrics()


def test_a_loader_inside_a_source_is_not_counted_twice(runs):
    loader = autotune.watch(DataLoader(Numbered(9000, ms=20), 1))
    train(autotune.watch(batch for batch in loader), 1.0)
    assert int(runs[0]._save_history(has_ended=True).headline.rpartition("(")[2].rstrip("%).")) <= 100


def test_single_samples_that_the_script_groups_are_reported_as_batches(runs):
    samples = iter(autotune.watch(DataLoader(Numbered(9000, ms=2), 1)))
    train(zip(*[samples] * 8, strict=False), step_seconds=0.02)
    stages = {each.stage: each.seconds for each in track(runs).stages.loop}
    assert stages["step"] > 0.015 and stages["waiting for batches"] > 0.012


def test_metrics_are_empty_until_something_is_watched_and_follow_the_recent_past(runs, monkeypatch):
    monkeypatch.setattr("autotune.live_run.watched_loader._LATEST_SECONDS", 0.5)
    live_run._runs.clear()
    delay = [0.03]
    assert autotune.metrics() == {}
    batches = iter(autotune.watch(lambda: time.sleep(delay[0]) or torch.zeros(4, 2)), None)
    train(batches, 1.0, 0.01)
    before, delay[0] = autotune.metrics(), 0.0
    train(batches, 1.5, 0.01)
    after = autotune.metrics()
    assert before["autotune/data_wait"] > 0.5 and after["autotune/data_wait"] < 0.3
    assert after["autotune/samples_per_sec"] > before["autotune/samples_per_sec"] > 0


def test_the_metrics_of_a_live_run_have_its_settings(runs, without_trials):
    train(autotune.live(DataLoader(Numbered(9000, ms=1), 4, num_workers=2)), 1.0)
    found = autotune.metrics()
    assert (found["autotune/num_workers"], found["autotune/speedup"]) == (2, 1)
    assert all(type(value) in (int, float) for value in found.values())


def test_a_worker_that_is_forked_while_a_source_is_profiled_is_not(runs):
    def batch_from_a_worker():
        return next(iter(DataLoader([0], num_workers=1, collate_fn=lambda _: sys.getprofile() is None)))

    get_batch = autotune.watch(batch_from_a_worker)
    get_batch()
    runs[0].loaders[0].timer.profiler.request()
    assert get_batch() is True


class Rewinding:
    def __iter__(self):
        self.rest = [1, 2]
        return self

    def __next__(self):
        if not self.rest:
            raise StopIteration
        return self.rest.pop(0)

    @autotune.watch
    def first(self):
        return self


@autotune.watch
def decorated():
    return 3


def test_an_iterator_that_rewinds_a_method_and_a_pickled_function_work_as_before(runs):
    watched = autotune.watch(source := Rewinding())
    assert [list(watched), list(watched)] == [[1, 2], [1, 2]] and source.first() is source
    assert pickle.loads(pickle.dumps(decorated))() == 3


@pytest.mark.parametrize("follow", [autotune.watch, functools.partial(autotune.live, exact=True)])
def test_a_stream_is_closed_as_soon_as_the_loop_leaves_it(runs, follow):
    closed = []

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            try:
                yield from range(9)
            finally:
                closed.append(True)

    loader = follow(DataLoader(Stream()))
    gc.disable()
    try:
        for _ in loader:
            break
        assert closed
    finally:
        gc.enable()


def test_a_stand_in_is_read_as_it_is_at_each_start(runs):
    autotune.watch(DataLoader([0]))  # which puts the hooks in place
    stand_in = StandIn(None, 0)
    for items in ([1, 2], [8, 9]):
        stand_in.dataset = items
        assert list(torch.utils.data.dataloader._SingleProcessDataLoaderIter(loader=stand_in)) == items


class Computing(Slow):
    def __getitem__(self, index):
        began = time.thread_time()
        while time.thread_time() - began < self.ms / 1000:
            pass
        return index


def test_the_workers_of_another_loader_count_as_the_runs_own_and_not_as_other_programs(runs):
    quick, slow = (autotune.watch(DataLoader(Computing(ms=ms), 1, num_workers=1)) for ms in (1, 10))
    train(itertools.islice(zip(quick, slow, strict=True), 400), seconds=60)
    stats = runs[0].loaders[0].trained
    measured = measure_intervals([stats], workers=1, batch_samples=1, ranks=1, growth={})
    assert (measured.cpu_cores - measured.host_cores) * stats.wall / stats.batches > 0.005


@linux_only
@pytest.mark.parametrize(("command", "least", "most"), [("sleep", 0, 0.08), ("compute", 0.09, 1)])
def test_a_subprocess_that_computes_is_loadings_cpu_time_and_one_that_sleeps_is_a_wait(runs, command, least, most):
    program = {"sleep": "time.sleep(0.1)", "compute": "while time.process_time() < 0.1: pass"}[command]

    def run_program(sample):
        return subprocess.run([sys.executable, "-I", "-S", "-c", f"import time\n{program}"], check=True).returncode

    train(autotune.watch(DataLoader(range(6), None, num_workers=1, collate_fn=run_program)), seconds=60)
    loads = runs[0].loaders[0].timer.total.load_times(1, {})
    assert least <= min(loads.cpu) < most and least <= loads.total_cpu < most
