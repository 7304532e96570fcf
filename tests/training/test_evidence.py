"""What the evidence allows a real run, what it refuses, and what the user is told. Live and tuned runs share it."""

import concurrent.futures
import dataclasses
import gc
import itertools
import mmap
import multiprocessing
import os
import random
import signal
import time
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import autotune
from autotune import load_tuned_loader
from autotune.profiles.limits import MB
from autotune.profiles.storage import read_profile, write_profile
from autotune.safety import audit, run_evidence
from autotune.safety.run_evidence import CheckBudget
from tests.conftest import linux_only, own_children
from tests.live_run.loaders import Numbered, seed_all, telling
from tests.live_run.test_live import until
from tests.safety.tuning import search
from tests.workloads import crowd, mark

pytestmark = [linux_only, pytest.mark.usefixtures("runs")]


@pytest.fixture(params=["live", "tuned"])
def build(request, project, recwarn, capsys, without_trials):
    """Builds a loader whose profile has three workers, in either way. `said()` is what the user has been told."""

    def loader(dataset, workers=0, search=None, collate_fn=None, batch_size=4, **profile):
        project.configure(loader={"batch_size": batch_size, "num_workers": workers, "shuffle": True}, search=search)
        project.profile(**{"num_workers": 3} | profile)
        if request.param == "tuned":
            return load_tuned_loader(dataset, collate_fn=collate_fn)
        return autotune.live(DataLoader(dataset, batch_size, True, num_workers=workers, collate_fn=collate_fn))

    def said():
        for run in request.getfixturevalue("runs"):
            run.report()
        return capsys.readouterr().err + " ".join(str(each.message) for each in recwarn)

    loader.said = said
    return loader


def most_workers(loader):
    """Read an epoch. Returns its batches, and the most workers that ran at the end of any."""
    batches, most = [], 0
    for batch in loader:
        batches.append(batch)
        most = max(most, sum(len(pool.engine.workers()) for pool in list(loader._iterator.iterator()._pools)[-1:]))
    return batches, most


class Rows(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return index


class Table(Rows):
    def __init__(self):
        self.table = {}

    def __getitem__(self, index):
        return self.table.setdefault(index, len(self.table))


class Buffered(Rows):
    def __init__(self):
        self.memory = torch.zeros(2)

    def __getitem__(self, index):
        return self.memory.fill_(index)


class Logging(Rows):
    def __getitem__(self, index):
        mark("log", index)
        return index


class Learned(Rows):
    weight = torch.ones(1, requires_grad=True)

    def __getitem__(self, index):
        return self.weight * index


class Labelled(Rows):
    def __getitem__(self, index):
        (sample := torch.tensor(index)).origin = index
        return sample


class ByWorker(Rows):
    def __getitem__(self, index):
        return index + crowd()[0]


class Nested(Rows):
    def __getitem__(self, index):
        return next(iter(DataLoader([index], num_workers=1)))


def first(samples):
    return samples[0]


@pytest.mark.parametrize(
    ("dataset", "workers", "collate_fn", "words"),
    [
        (Table, 0, None, "changes dataset.table"),
        (Table, 2, None, "changes dataset.table"),
        (Buffered, 0, first, "memory of dataset.memory"),
        (Logging, 0, None, "writes a file, at workloads.py:"),
        (Logging, 2, None, "'num_workers: [2, 4, 8]'"),
        (Learned, 0, None, "need gradients"),
        (Labelled, 0, first, "['origin']"),
        (ByWorker, 1, None, "another batch (batch), at test_evidence.py:"),
        (Nested, 0, first, "starts a process"),
    ],
)
def test_a_loader_without_evidence_keeps_its_workers_and_is_told_why(
    project, build, dataset, workers, collate_fn, words
):
    assert most_workers(build(dataset(), workers, collate_fn=collate_fn))[1] == workers
    assert words in build.said()
    assert len(project.marks("log")) == (64 if dataset is Logging else 0)  # nothing was read again


def test_listed_counts_make_up_for_missing_evidence_and_never_for_a_fault(project, build):
    assert most_workers(build(Logging(), search={"num_workers": [0, 3]}))[1] == 3
    assert sorted(map(int, project.marks("log"))) == list(range(64))
    assert most_workers(build(Table(), search={"num_workers": [0, 3]}))[1] == 0


def test_a_table_is_found_although_the_batch_at_hand_is_equal_by_chance(runs, without_trials):
    batches = iter(autotune.live(DataLoader(Table(), 1)))
    next(batches)  # the next has the second entry, as it has in a worker that has loaded one other sample
    live = runs[0].loaders[0]
    live.start_with(autotune.Settings(2, 1, 2, intra_op_threads=live.baseline.intra_op_threads), "the test")
    assert torch.cat(list(batches)).tolist() == list(range(1, 64)) and "dataset.table" in live.reasons[0]


class Packed(Rows):
    def __init__(self, is_open):
        np.arange(64).tofile("packed.bin")
        self.file = open("packed.bin", "rb", buffering=0) if is_open else None  # noqa: SIM115

    def __getitem__(self, index):
        self.file = self.file or open("packed.bin", "rb", buffering=0)  # noqa: SIM115
        self.file.seek(8 * index)
        time.sleep(0.002)
        return index, int.from_bytes(self.file.read(8), "little")


@pytest.mark.parametrize("is_open", [False, True])
def test_added_workers_share_no_file_offset(build, is_open):
    batches, most = most_workers(build(Packed(is_open)))
    assert most == 3 and all(indices.equal(read) for indices, read in batches)


class OncePerProcess(Rows):
    client = None

    def __getitem__(self, index):
        self.client = self.client or multiprocessing.current_process()
        assert self.client is multiprocessing.current_process(), "it is not fork-safe"
        return index


def test_what_loading_opens_on_first_use_is_opened_anew_by_each_added_worker(build):
    assert most_workers(build(OncePerProcess()))[1] == 3


class Noting(Rows):
    def __init__(self):
        self.unreadable = []

    def __getitem__(self, index):
        self.unreadable += [index] * (index % 16 == 15)
        return index


def test_a_late_write_that_the_script_reads_is_made_in_its_own_process(build):
    list(build(dataset := Noting()))
    assert sorted(dataset.unreadable) == [15, 31, 47, 63] and "changes dataset.unreadable" in build.said()


def test_evidence_does_not_pass_to_another_dataset_of_the_same_class_and_length(build):
    class Switched(Table):
        def __init__(self, counts):
            self.table, self.counts = {}, counts

        def __getitem__(self, index):
            return super().__getitem__(index) if self.counts else index

    assert most_workers(build(Switched(False)))[1] == 3
    gc.collect()
    batches, most = most_workers(build(Switched(True)))
    assert most == 0 and torch.cat(batches).tolist() == list(range(64))


class Turning(Rows):
    """Its samples depend on the worker once a file exists."""

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return index + crowd()[1] * os.path.exists("turned")


def test_an_audit_goes_back_to_the_scripts_settings_and_names_the_batches(project, build, monkeypatch):
    monkeypatch.setattr(audit, "_FIRST_AUDIT_SECONDS", 0.0)
    batches = iter(build(Turning()))
    next(batches)
    mark("turned")
    until(batches, lambda batch: not any(pool.engine.workers() for pool in batches._pools))
    assert "Its batches 2 to " in build.said()


def test_a_failed_check_takes_the_profiles_claim_back(project):
    project.configure()
    profile = project.profile(num_workers=3)
    entry = {"name": "Table, shuffled, no. 1", "num_workers": 0, "tuned": True, "checked": True}
    write_profile(dataclasses.replace(profile, workload=profile.workload | {"loaders": [entry]}))
    assert most_workers(autotune.live(DataLoader(Table(), 4, shuffle=True)))[1] == 0
    assert read_profile(profile.path).workload["loaders"][0]["checked"] is False


def test_persistence_needs_a_complete_comparison(build, monkeypatch):
    monkeypatch.setattr("autotune.loading.fingerprints._WHOLE_BYTES", 1000)
    (dataset := Rows()).labels = np.zeros(1000)
    loader = build(dataset, 1, persistent_workers=True)
    assert [most_workers(loader)[1] for _ in range(2)] == [3, 3] and not own_children()


class Augmented(Rows):
    def __getitem__(self, index):
        return index + random.random()


def test_a_pass_from_the_same_seeds_has_the_same_augmentations_and_the_next_has_others(build):
    loader, passes = build(Augmented()), []
    for is_seeded in (True, True, False):
        is_seeded and seed_all()
        passes.append(torch.cat(list(loader)).tolist())
    assert passes[0] == passes[1] and len({*passes[1], *passes[2]}) == 128


def test_a_resumed_epoch_has_the_augmentations_of_the_whole_one():
    def rest(start):
        seed_all()
        loader = DataLoader(Augmented(), 4, sampler=range(4 * start, 64), generator=torch.Generator())
        return torch.cat(list(autotune.live(loader))).tolist()[32 - 4 * start :]

    assert rest(0) == rest(8)


def test_a_loader_that_stays_at_the_exact_level_keeps_its_own_random_numbers(build):
    class Both(Table):
        def __getitem__(self, index):
            return super().__getitem__(index) + random.random()

    loader = build(Both())
    seed_all()
    ours = torch.cat(list(loader)).tolist(), random.random()
    seed_all()
    assert ours == (torch.cat(list(DataLoader(Both(), 4, True))).tolist(), random.random())


@pytest.mark.parametrize(("is_random", "workers"), [(False, 3), (True, 0)])
def test_a_loader_on_a_thread_is_held_back_by_its_own_draws_and_not_by_the_loops(build, is_random, workers):
    class Waiting(Rows):
        def __getitem__(self, index):
            time.sleep(0.002)
            return random.random() if is_random else index

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        reading = pool.submit(most_workers, build(Waiting()))
        while not reading.done():
            random.random(), time.sleep(0.001)
    assert reading.result()[1] == workers


def test_errors_keep_their_attributes(build):
    class Missing(Rows):
        def __getitem__(self, index):
            return os.stat(f"missing-{index}") if index % 16 == 15 else index

    batches, names = iter(build(Missing(), batch_size=1)), set()
    for _ in range(64):
        try:
            next(batches)
        except FileNotFoundError as error:
            names.add(error.filename)
    assert names == {f"missing-{index}" for index in (15, 31, 47, 63)}


def test_a_batch_from_an_added_worker_can_grow(build):
    assert [len(batch.resize_(9)) for batch in build(Rows())] == [9] * 16


def test_added_workers_run_none_of_the_scripts_handlers_and_leave_them_in_place(project, build, monkeypatch):
    monkeypatch.setattr("torch.utils.data._utils.signal_handling._SIGCHLD_handler_set", False)
    handlers = {signal.SIGUSR1: lambda *_: mark("handled"), signal.SIGCHLD: lambda *_: None}
    earlier = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        for _ in build(Rows()):
            for child in own_children():
                os.kill(child.pid, signal.SIGUSR1)
    finally:
        found = {number: signal.signal(number, handler) for number, handler in earlier.items()}
    assert not (project.folder / "handled").exists() and found == handlers


def test_looking_at_the_scripts_variables_keeps_none_of_them_alive(build):
    output, batches = torch.zeros(1), iter(build(Rows()))
    reference = weakref.ref(output)
    next(batches)
    del output
    assert reference() is None


def test_a_check_does_not_use_up_the_scripts_alarm(build, monkeypatch):
    real = run_evidence.check_repeats
    monkeypatch.setattr(run_evidence, "check_repeats", lambda *a, **k: time.sleep(1) or real(*a, **k))
    batches, earlier = iter(build(Rows())), signal.setitimer(signal.ITIMER_REAL, 1000)
    began = time.monotonic()
    next(batches)
    left, _ = signal.setitimer(signal.ITIMER_REAL, *earlier)
    assert 1000 - left <= time.monotonic() - began - 1


def test_neither_a_copy_nor_a_worker_runs_the_scripts_finalizers(project, without_trials):
    class Staged(DataLoader):
        def __del__(self):
            mark("finalized", "loader")

    class Garbage:
        def __del__(self):
            mark("finalized", os.getpid())

    class Collecting(Rows):
        def __getitem__(self, index):
            return gc.collect() * 0 if get_worker_info() and index < 8 else 0

    project.configure()
    project.profile(num_workers=2)
    gc.disable()
    try:
        garbage = Garbage()
        garbage.itself = garbage
        del garbage
        assert most_workers(loader := autotune.live(Staged(Collecting(), 4, shuffle=True)))[1] == 2
    finally:
        gc.enable()
    gc.collect()
    assert project.marks("finalized") == [str(os.getpid())] and loader


def test_after_the_first_minute_checks_have_a_fiftieth_of_the_run(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(run_evidence.time, "perf_counter", lambda: now[0])
    budget = CheckBudget()
    budget.spend(30)
    assert budget.allows(30)
    now[0] = 100
    budget.spend(1.5)
    assert budget.allows(0.4) and not budget.allows(0.6)


def test_a_loader_that_is_not_random_is_not_checked_until_other_settings_are_wanted(without_trials, monkeypatch):
    checks = []
    monkeypatch.setattr(run_evidence, "check_repeats", lambda *arguments, **options: checks.append(arguments))
    assert len(list(autotune.live(DataLoader(Rows(), 4, num_workers=1)))) == 16 and not checks


class Packing(IterableDataset):
    def __iter__(self):
        tokens = (token for document in itertools.count() for token in range(document % 7))
        while True:
            time.sleep(0.002)
            yield [sum(itertools.islice(tokens, 5))]


def test_an_endless_stream_gets_one_worker_and_equal_batches():
    batches = until(autotune.live(telling(Packing(), 4)), lambda batch: batch[1][0], 0.008)
    plain = itertools.islice(telling(Packing(), 4), len(batches))
    assert [each[0].tolist() for each in batches] == [each[0].tolist() for each in plain] and batches[-1][1][0] == 1


def test_persistent_loaders_that_pile_up_get_no_more_workers(project, runs, capsys, without_trials):
    project.configure()
    project.profile(num_workers=3, persistent_workers=True)
    kept = []
    for _ in range(4):
        kept.append(autotune.live(DataLoader(Rows(), 4, shuffle=True, num_workers=1, persistent_workers=True)))
        most = most_workers(kept[-1])[1]
    runs[0].report()
    assert most == 1 and len(own_children()) <= 4 and "pile up" in capsys.readouterr().err


class Leaking(Numbered):
    def __init__(self):
        super().__init__(10**7, ms=5)
        self.decoders = []

    def __getitem__(self, index):
        # Mapped, as the heap may have free room from earlier tests, in which nothing would be seen to grow.
        self.decoders.append(memory := mmap.mmap(-1, MB // 2, access=mmap.ACCESS_COPY))
        memory.write(bytes(MB // 2))
        return super().__getitem__(index)


def test_workers_whose_memory_grows_without_bound_are_not_multiplied(project, runs):
    loader = autotune.live(telling(Leaking(), 4, num_workers=1))
    until(loader, lambda batch: runs[0].loaders[0].reasons and batch[1][0] == 1)
    assert "never emptied" in runs[0].loaders[0].reasons[0]
    outcome = search(project, Leaking(), 1)
    assert outcome.settings.num_workers == 1 and any("never emptied" in each.reason for each in outcome.excluded)


@pytest.mark.parametrize(("dataset", "words"), [(Table, "changes dataset.table"), (ByWorker, "another batch")])
def test_a_search_refuses_what_training_would(project, dataset, words):
    class Slow(dataset):
        def __getitem__(self, index):
            time.sleep(0.004)
            return super().__getitem__(index)

    outcome = search(project, Slow(), 1)
    assert outcome.settings.num_workers == 1 and any(words in each.reason for each in outcome.excluded)


def test_a_search_does_not_blame_the_data_for_a_loader_inside_the_dataset(project):
    with project.local({"_target_": f"{__file__}:Nested"}, loader={"batch_size": 1}, search={"boost": False}) as host:
        outcome = host.search_knobs()
    assert outcome.settings.num_workers == 0 and any("starts a process" in each.reason for each in outcome.excluded)


class Fresh(IterableDataset):
    def __iter__(self):
        return (torch.randn(3) for _ in range(320))


class Round(IterableDataset):
    """One shuffled order without an end, of which each worker takes every nth."""

    def __iter__(self):
        order = torch.Generator().manual_seed(1)
        indices = (index for _ in itertools.count() for index in torch.randperm(60, generator=order).tolist())
        for index in itertools.islice(indices, crowd()[0], None, max(1, crowd()[1])):
            time.sleep(0.05)
            yield index


@pytest.mark.parametrize("name", ["Fresh", "Round"])
def test_a_stream_that_is_split_rightly_is_not_taken_to_repeat(project, name, monkeypatch):
    monkeypatch.setattr("autotune.safety.checks.checker.DataChecker.__init__.__defaults__", (6.0,))
    with project.local({"_target_": f"{__file__}:{name}"}, loader={"batch_size": 4, "num_workers": 2}) as host:
        check = host.check(2)
    assert check.problem is None and check.constraints
