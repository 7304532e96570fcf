"""A live loader's passes, with the settings changed by hand."""

import contextlib
import gc
import logging
import multiprocessing.pool
import os
import signal
import threading
import time

import psutil
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler

from autotune import AutotuneWarning
from autotune.profiles.limits import SystemMemory
from autotune.training import feed as feed_module
from autotune.training.watchdog import SHORT_OF_MEMORY, watchdog
from tests.conftest import linux_only, own_children, wait_until
from tests.live_run.loaders import ByHand, Fragile, Numbered, Shuffling, Tracing, draws, seed_all

pytestmark = pytest.mark.usefixtures("forking")
KNOBS = st.fixed_dictionaries(
    {"num_workers": st.integers(0, 3), "prefetch_factor": st.integers(1, 3), "persistent_workers": st.booleans()},
    optional={"handover": st.just("pooled")},
)
# What happens before each batch: other settings, a killed worker, or the loop leaves the epoch.
EVENTS = st.dictionaries(st.integers(0, 11), st.one_of(KNOBS, st.sampled_from(["kill", "leave"])), max_size=3)
ORDERS = {
    "in order": lambda data: {},
    "shuffled": lambda data: {"shuffle": True},
    "own generator": lambda data: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "with replacement": lambda data: {"sampler": RandomSampler(data, True, 70, torch.Generator().manual_seed(2))},
    "distributed": lambda data: {"sampler": DistributedSampler(data, 2, 1)},
}


def trained(loader, epochs, steered=None):
    """All that a loop sees: its batches, and its own random numbers after each."""
    seed_all()
    seen = []
    for events in epochs:
        for number, batch in enumerate(steered or loader):
            seen.append((batch.tolist(), draws()))
            if (event := events.get(number)) == "leave":
                break
            if steered and event == "kill":
                for worker in steered.workers()[:1]:
                    worker.kill()
            elif steered and event:
                steered.want(**event)
    return seen, draws()


@settings(max_examples=25, phases=[Phase.generate])
@given(
    st.integers(1, 40),
    st.sampled_from([None, 1, 3]),
    st.sampled_from(list(ORDERS)),
    st.sampled_from([(0, False), (1, False), (2, False), (2, True)]),
    st.lists(EVENTS, min_size=3, max_size=3),
)
def test_the_loop_gets_the_plain_loaders_order_and_keeps_its_random_numbers(length, size, order, own, epochs):
    def loader():
        data = Numbered(length)
        return DataLoader(data, size, num_workers=own[0], persistent_workers=own[1], **ORDERS[order](data))

    assert trained(None, epochs, ByHand(loader())) == trained(loader(), epochs)


@settings(max_examples=10, phases=[Phase.generate])
@given(st.integers(0, 2), st.lists(EVENTS, min_size=2, max_size=2))
def test_augmentation_is_the_same_whatever_the_settings_and_never_repeats(workers, epochs):
    def steered():
        return ByHand(DataLoader(Numbered(24, is_random=True), 2, shuffle=True, num_workers=workers))

    unchanged = [{at: event for at, event in events.items() if event == "leave"} for events in epochs]
    seen, last = trained(None, epochs, steered())
    assert (seen, last) == trained(None, unchanged, steered())
    numbers = [number for batch, own in seen for number in (*own, *(each for row in batch for each in row[2:]))]
    assert len(set(numbers)) == len(numbers)


@pytest.mark.parametrize("fault", ["raise", "crash", "hang"])
def test_settings_that_fail_are_dropped_and_their_batches_fetched_again(fault, monkeypatch):
    monkeypatch.setattr(feed_module, "_MIN_HANG_SECONDS", 1.0)
    steered, indices = ByHand(DataLoader(Fragile(fault), 2, num_workers=1)), []
    for batch, workers in steered:
        indices += batch.tolist()
        assert workers[0] == 1
        if len(indices) == 10:
            steered.want(num_workers=3)
    assert indices == list(range(64)) and not own_children()
    [(failed, why)] = steered.feed.failures
    assert failed.num_workers == 3 and {"raise": "ZeroDivision", "crash": "died", "hang": "no batch came"}[fault] in why


@linux_only
def test_a_worker_that_is_killed_in_the_middle_of_a_message_does_not_hang_the_loop():
    steered = ByHand(DataLoader([bytes([index]) * 2**20 for index in range(8)], None))
    steered.want(num_workers=1)
    batches = [next(iterator := iter(steered))]
    time.sleep(0.3)  # it has filled the pipe
    os.kill(steered.workers()[0].pid, signal.SIGKILL)
    assert batches + list(iterator) == steered.loader.dataset


def test_more_workers_go_when_memory_runs_short(monkeypatch):
    steered = ByHand(DataLoader(Tracing(200, ms=5), 2, num_workers=1))
    steered.want(num_workers=3)
    monkeypatch.setattr(SystemMemory, "free", lambda self: 0)
    batches = [next(iterator := iter(steered))]
    time.sleep(0.5)
    batches += iterator
    assert torch.cat([batch[0] for batch in batches]).tolist() == list(range(200)) and batches[-1][1][0] == 1
    assert steered.feed.failures[0][1] == SHORT_OF_MEMORY


class OneBad(Tracing):
    def __getitem__(self, index):
        return 1 / 0 if index in (5, 9) else super().__getitem__(index)


def test_a_bad_sample_is_the_scripts_to_handle_and_costs_the_settings_nothing():
    steered, seen = ByHand(DataLoader(OneBad(14), None)), []
    steered.want(num_workers=2)
    iterator = iter(steered)
    for _ in range(14):
        with contextlib.suppress(ZeroDivisionError):
            seen.append(next(iterator))
    assert [index for index, _ in seen] == [index for index in range(14) if index not in (5, 9)]
    assert seen[-1][1] == 2 and not steered.feed.failures


def test_workers_that_always_die_end_the_run_as_they_would_have():
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        list(ByHand(DataLoader(Fragile("crash"), num_workers=3)))


@pytest.mark.parametrize("error", [TimeoutError, KeyboardInterrupt])
def test_what_a_signal_handler_raises_reaches_the_script_and_loses_no_batch(error):
    def handler(*arguments):
        raise error

    steered = ByHand(DataLoader(Numbered(3, ms=300), None))
    steered.want(num_workers=1)
    batches, earlier = [next(iterator := iter(steered))], signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(error), multiprocessing.pool.ThreadPool(1) as pool:
            pool.apply_async(
                lambda: (time.sleep(0.05), signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1))
            )
            next(iterator)
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert [int(batch[0]) for batch in (*batches, *iterator)] == [0, 1, 2] and not steered.feed.failures


def test_an_interrupt_that_is_dropped_while_workers_are_forked_still_reaches_the_script(monkeypatch):
    def fork(real=os.fork):
        with contextlib.suppress(KeyboardInterrupt):  # as Python does in a fork's handlers
            signal.raise_signal(signal.SIGINT)
        return real()

    (steered := ByHand(DataLoader(Numbered(), None))).want(num_workers=2)
    monkeypatch.setattr(os, "fork", fork)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        next(iter(steered))
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler and not own_children()


@pytest.mark.parametrize("own", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize("midway", [False, True])
def test_a_change_to_the_dataset_shows_when_it_would_have(own, midway):
    def levels(steer):
        loader, seen = DataLoader(Numbered(12), None, **own), []
        steered = ByHand(loader)
        for epoch in range(3):
            for number, sample in enumerate(steered if steer else loader):
                seen.append(int(sample[1]))
                loader.dataset.level += midway
                if number == 3 and not steered.feed.stop_reason:
                    steered.want(num_workers=2 + epoch, persistent_workers=True)
            loader.dataset.level += 100
        return seen

    assert levels(steer=True) == levels(steer=False)


def test_a_stream_changes_between_passes_and_is_the_same_after_a_killed_worker():
    def loader():
        return DataLoader(Shuffling(), 2, num_workers=2)

    epochs = [{1: {"prefetch_factor": 1}}, {4: "kill"}, {}]
    assert trained(None, epochs, steered := ByHand(loader())) == trained(loader(), epochs)
    assert steered.feed.failures[0][0].prefetch_factor == 1


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("broken", ["autotune.safety.seeding.seed_with", "autotune.safety.changes.fingerprint"])
def test_a_fault_of_our_own_leaves_the_script_its_own_loader(workers, broken, monkeypatch):
    monkeypatch.setattr(broken, lambda *arguments: [][0])
    loader, epochs = DataLoader(Numbered(12), 2, shuffle=True, num_workers=workers), [{0: {"num_workers": 1}}, {}]
    with pytest.warns(AutotuneWarning, match="goes on with its own settings") as warned:
        assert trained(None, epochs, ByHand(loader)) == trained(loader, epochs)
    assert len([each for each in warned if each.category is AutotuneWarning]) == 1


@linux_only
def test_changes_of_settings_leak_no_process_thread_or_descriptor():
    def held():
        steered.want(num_workers=0)
        for _ in range(8):
            next(iterator)
        gc.collect()
        time.sleep(0.3)  # the queues' threads end
        return len(own_children()), psutil.Process().num_fds(), psutil.Process().num_threads()

    def change(times):
        for number in range(times):
            steered.want(num_workers=1 + number % 3, handover="pooled" * (number % 2))
            next(iterator)
            if number % 5 == 4:
                steered.workers()[0].kill()
            for _ in range(6):
                next(iterator)

    iterator = iter(steered := ByHand(DataLoader(Numbered(10_000), None)))
    change(5)
    before = held()
    change(30)
    assert all(now <= then for now, then in zip(held(), before, strict=True))


def test_the_scripts_own_workers_are_waited_for_and_never_started_again(monkeypatch):
    class Stalling(IterableDataset):
        def __iter__(self):
            for index in range(6):
                time.sleep(1.5 if index == 3 else 0)
                yield index, os.getpid()

    monkeypatch.setattr(feed_module, "_MIN_HANG_SECONDS", 0.3)
    steered = ByHand(DataLoader(Stalling(), None, num_workers=1))
    indices, workers = zip(*steered, strict=True)
    assert indices == (*range(6),) and len(set(workers)) == 1 and not steered.feed.failures


def test_fewer_workers_take_over_from_ones_that_finish_out_of_order():
    class Uneven(Numbered):
        def __getitem__(self, index):
            time.sleep(0.02 * (index % 2))
            return index

    steered, seen = ByHand(DataLoader(Uneven(), None, num_workers=4)), []
    steered.feed.evidence.sampler = None  # so that the new workers must wait for their items
    for index in steered:
        seen.append(index)
        if index == 0:
            steered.want(num_workers=2)
    assert seen == list(range(64)) and not steered.feed.failures


def test_an_error_in_the_watchdog_is_logged_and_it_goes_on(monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "autotune")
    monkeypatch.setattr("autotune.training.watchdog.WorkerWatchdog._look", lambda self: 1 / 0)
    watchdog(os.getpid())
    wait_until(lambda: caplog.text.count("ZeroDivisionError") > 1)
