"""`live()`, in the test's own process."""

import copy
import functools
import itertools
import multiprocessing
import pickle
import random
import re
import time

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import autotune
from autotune.config.settings import with_knobs
from autotune.config.train_config import optional_config
from autotune.live_run.run import _runs
from autotune.profiles import limits
from autotune.profiles.machine import Machine
from autotune.profiles.storage import all_profiles
from tests.conftest import linux_only
from tests.live_run.loaders import Episodes, Fragile, Numbered, Tracing, draws, seed_all, telling
from tests.safety import datasets
from tests.workloads import crowd, one_disk

pytestmark = pytest.mark.usefixtures("runs")


def until(loader, condition, step=0.005):
    """Train until the condition holds for a batch. Returns the batches."""
    batches, deadline = [], time.monotonic() + 60
    for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
        batches.append([copy.deepcopy(each) for each in batch] if isinstance(batch, list) else batch.clone())
        time.sleep(step)
        if condition(batch):
            break
        assert time.monotonic() < deadline
    return batches


@pytest.fixture
def tuned(runs):
    return lambda: runs[0].loaders[0]


def profiles():
    return all_profiles(optional_config(None))[0]


def test_a_move_whose_boosts_are_not_allowed_costs_no_check(project, tuned, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_BOOST", "0")
    until(autotune.live(telling(Numbered(40_000), 4, num_workers=1)), lambda batch: tuned().tuner.latest, 0.05)
    wanted, answers = with_knobs(tuned().baseline, worker_threads=1, handover="pooled"), []
    tuned().feed.on_batch = lambda: answers.append(tuned().permit(wanted, tuned().tuner.latest))
    was_gathered = tuned().feed.evidence.is_gathered
    next(iter(autotune.live(telling(Numbered(40_000), 4, num_workers=1))))
    assert answers == [None] and tuned().feed.evidence.is_gathered == was_gathered


def test_it_gains_keeps_the_order_writes_a_profile_and_starts_from_that(project, capsys, runs):
    def loader():
        seed_all()
        return telling(Numbered(4000, ms=5), 4, shuffle=True)

    own = loader()
    assert autotune.live(own) is own
    batches = until(own, lambda batch: profiles())
    plain = loader()
    plain.dataset.ms = 0
    assert [batch[0].tolist() for batch in batches] == [batch[0].tolist() for batch in plain][: len(batches)]
    [profile] = profiles()
    assert profile.measured.live and profile.measured.speedup_interval[0] > 1 and profile.settings.num_workers > 1
    assert "a live run" in profile.path.read_text() and own.num_workers == 0
    runs[0].report()
    assert "Commit it." in capsys.readouterr().err
    _runs.clear()
    counts = [batch[1][0] for batch in itertools.islice(autotune.live(loader()), 2)]
    assert counts == [0, profile.boost.get("num_workers", profile.settings.num_workers)]


def test_another_machines_profile_is_scaled_to_these_cores(project, capsys):
    project.configure()
    project.profile(machine=Machine("Other", 4 * limits.allowed_cpus(), None, 1), num_workers=12)
    assert [batch[1][0] for batch in autotune.live(telling(Numbered(3), shuffle=True))] == [0, 3, 3]
    assert "scaled to this machine" in capsys.readouterr().err


def test_a_searched_batch_size_is_not_written_over(project, capsys, tuned, runs):
    project.configure()
    text = project.profile(batch_size=64, num_workers=0).path.read_text()
    until(autotune.live(telling(Numbered(ms=10), 4, shuffle=True)), lambda batch: tuned().tuner.gain.value > 1)
    runs[0].report()
    assert project.profiles()[0].read_text() == text and "another workload" in capsys.readouterr().err


def test_the_configs_limits_hold(project):
    project.configure(search={"num_workers": [1, 2], "boost": False})
    batches = until(autotune.live(telling(Numbered(ms=10), 4, shuffle=True)), lambda batch: profiles())
    assert {int(batch[1][0]) for batch in batches} == {0, 2}


def test_the_memory_budget_holds_before_anything_is_widened(project, monkeypatch, tuned):
    monkeypatch.setenv("AUTOTUNE_BOOST", "0")  # the pooled hand-over needs no /dev/shm
    monkeypatch.setattr("autotune.measure.usage.shared_memory_free", lambda: 0)
    batches = until(autotune.live(telling(Numbered(ms=5), 4)), lambda batch: tuned().reasons)
    assert "--shm-size" in tuned().reasons[0] and not any(batch[1][0] for batch in batches)


@pytest.mark.parametrize(
    ("dataset", "reason"),
    [
        (datasets.Windows, "changes dataset.visits"),
        (functools.partial(datasets.make, datasets.Traits(split="unsharded")), "random"),
    ],
)
def test_data_that_workers_would_spoil_keeps_its_settings(dataset, reason, tuned):
    until(autotune.live(DataLoader(dataset(), 4)), lambda batch: tuned().feed.stop_reason)
    assert reason in tuned().reasons[0] and tuned().feed.wanted.num_workers == 0


def test_a_dataset_that_hangs_in_a_worker_only_delays_the_run(monkeypatch, tuned):
    class Hanging(Fragile):
        def __getitem__(self, index):
            time.sleep(600 if torch.utils.data.get_worker_info() else 0.005)
            return index

    monkeypatch.setattr("autotune.training.feed._MIN_HANG_SECONDS", 1.0)
    until(autotune.live(DataLoader(Hanging("hang"), 4)), lambda batch: tuned().feed.stop_reason)
    assert "hung" in tuned().feed.stop_reason


def test_a_sampler_that_shares_the_loops_random_numbers_is_not_drawn_from_early(tuned):
    def run(loader, condition):
        seed_all()
        seen = []
        until(loader, lambda batch: seen.append((batch[0].tolist(), random.random())) or condition(seen))
        return seen

    def loader(ms):
        return telling(Numbered(ms=ms), batch_sampler=Episodes(), num_workers=1)

    seen = run(autotune.live(loader(5)), lambda seen: profiles())
    assert tuned().tuner.best.num_workers == 2 and "sampler" in tuned().reasons[0]
    assert seen == run(loader(0), lambda plain: len(plain) == len(seen))


def test_validation_keeps_its_own_random_numbers(tuned):
    def epochs(loader):
        with torch.no_grad():
            seed_all()
            return torch.cat([batch for _ in range(2) for batch in loader]).tolist(), draws()

    def loader(ms):
        return DataLoader(Numbered(160, ms, is_random=True), 4)

    assert epochs(autotune.live(loader(8))) == epochs(loader(0))
    assert "evaluate" in tuned().feed.stop_reason


def test_rows_in_memory_come_to_be_indexed_in_place(tuned):
    loader = autotune.live(DataLoader(TensorDataset(torch.arange(100_000)), 512, num_workers=1))
    batches = until(loader, lambda batch: "indexing" in dict(tuned().current.boosts), step=0)
    assert (rows := torch.cat([batch[0] for batch in batches])).equal(torch.arange(len(rows)) % 100_000)


def test_a_fault_in_the_tuner_warns_once_and_training_goes_on(monkeypatch):
    monkeypatch.setattr("autotune.live_run.tuner.LiveTuner.see", lambda *arguments: 1 / 0)
    loader = autotune.live(telling(Numbered(120, ms=4), 4))
    with pytest.warns(autotune.AutotuneWarning, match="ZeroDivisionError") as warned:
        assert [int(index) for _ in range(2) for batch in loader for index in batch[0]] == [*range(120)] * 2
    assert len(warned) == 1


def test_the_mark_survives_a_framework_and_a_pickle(tuned):
    loader = pickle.loads(pickle.dumps(autotune.live(telling(Numbered()))))
    next(iter(DataLoader(loader.dataset, 2, worker_init_fn=loader.worker_init_fn)))
    assert tuned().baseline.batch_size == 2


def test_what_is_no_loader_is_refused():
    with pytest.raises(autotune.ConfigError, match="not Numbered"):
        autotune.live(Numbered())


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_that_are_not_forked_are_tuned_in_the_plain_order(project, method):
    project.configure(loader={}, search={"num_workers": [1, 2], "boost": False})  # each worker imports torch

    def loader(ms, **options):
        seed_all()
        return telling(Numbered(40_000, ms=ms), 4, shuffle=True, **options)

    own = autotune.live(loader(20, num_workers=1, multiprocessing_context=method))
    batches = until(own, lambda batch: batch[1][0] > 1)
    assert [each[0].tolist() for each in batches] == [each[0].tolist() for each in loader(0)][: len(batches)]


@pytest.mark.integration
def test_a_loader_that_accelerate_has_rebuilt_is_tuned():
    accelerate = pytest.importorskip("accelerate")
    loader = accelerate.Accelerator(cpu=True).prepare(autotune.live(telling(Numbered(40_000, ms=5), 4)))
    indices = [int(index) for batch in until(loader, lambda batch: batch[1][0] > 1) for index in batch[0]]
    assert indices == [*range(len(indices))]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        for index in range(240):
            time.sleep(0.002)
            yield [index]


def test_a_stream_gets_a_worker_and_stays_the_same():
    batches = until(autotune.live(telling(Stream(), 4)), lambda batch: batch[1][0] and batch[0][-1] == 239, 0.008)
    assert [int(index) for batch in batches for index in batch[0]] == [*range(240)] * (len(batches) // 60)


def test_a_profile_is_taken_back_when_its_settings_fail(project, tuned, runs, capsys):
    breaks = torch.zeros(1).share_memory_()

    class Breaking(Numbered):
        def __getitem__(self, index):
            return 1 / 0 if breaks.item() and crowd()[1] > 1 else super().__getitem__(index)

    def is_taken_back(batch):
        if profiles():
            breaks.fill_(1)
        return breaks.item() and not profiles()

    batches = until(autotune.live(telling(Breaking(40_000, ms=5), 4, num_workers=1)), is_taken_back)
    assert [int(index) for batch in batches for index in batch[0]] == [*range(4 * len(batches))]
    runs[0].report()
    assert "failed later, and were taken out again" in capsys.readouterr().err


def test_a_gain_in_validation_alone_claims_none_for_training(project):
    training = autotune.live(telling(Numbered(ms=0), 4, shuffle=True))
    validation = autotune.live(telling(Numbered(40_000, ms=5), 4))
    batches = itertools.count()
    until(training, lambda batch: next(batches) > 200)
    with torch.no_grad():
        until(validation, lambda batch: profiles())
    [profile] = profiles()
    assert profile.measured.speedup_interval is None and profile.measured.baseline_samples_per_sec is None
    assert profile.workload["loaders"][1]["settings"]["num_workers"] > 1 and not profile.searched


def test_a_trial_in_an_epoch_that_the_loop_has_left_does_not_hold_up_other_loaders(project, tuned):
    training = iter(autotune.live(telling(Numbered(40_000, ms=5), 4, shuffle=True)))
    until(training, lambda batch: tuned().tuner.trial)
    with torch.no_grad():
        until(autotune.live(telling(Numbered(40_000, ms=5), 4)), lambda batch: batch[1][0])
    assert tuned().tuner.trial and tuned().timer.is_open


def test_a_loader_counts_as_checked_only_while_nothing_has_spoken_against_it(project, tuned, runs):
    until(autotune.live(telling(Numbered(40_000, ms=5), 4, shuffle=True)), lambda batch: profiles())
    assert profiles()[0].workload["loaders"][0]["checked"] is True
    tuned().feed.fixed_because = "A later check has failed"
    runs[0].save_profile()
    assert profiles()[0].workload["loaders"][0]["checked"] is False


@pytest.mark.parametrize(("listed", "after"), [([1, 2, 8], 2), ([1, 7, 8], None)])
def test_backing_off_keeps_to_the_listed_counts_below_the_one_that_failed(project, tuned, listed, after):
    project.configure(loader={}, search={"num_workers": listed, "boost": False, "persistent_workers": False})
    loader = autotune.live(telling(Numbered(), 4, num_workers=1))
    next(iter(loader))
    own, safety = tuned().baseline, tuned().permits
    tuned().feed.evidence.is_gathered = True
    safety.note_failure(failed := with_knobs(own, num_workers=8), "a worker died", is_memory=False)
    permitted = safety.permit(failed, own)
    assert (permitted and permitted.num_workers) == after


def test_a_stream_that_can_be_read_only_once_gets_no_deeper_prefetch(project, tuned):
    (stream := Stream()).source = multiprocessing.Queue()
    loader = autotune.live(telling(stream, 4, num_workers=1))
    next(iter(loader))
    own = tuned().baseline
    assert (
        tuned().permits.permit(with_knobs(own, prefetch_factor=8), own) is None
        and "dataset.source" in tuned().reasons[0]
    )


def test_what_is_planned_for_two_loaders_alike_is_said_once(capsys):
    for dataset in (Numbered(8), Tracing(8)):
        list(autotune.live(DataLoader(dataset, 4, shuffle=True), exact=True))
    said = capsys.readouterr().err
    assert said.count("Found ") == 2 and said.count("An exact run keeps") == said.count("treated alike") == 1


class OneAtATime(Tracing):
    def __getitem__(self, index):
        with one_disk():
            return super().__getitem__(index)


@linux_only
def test_a_run_that_ends_in_a_trial_reports_the_workers_that_it_keeps(project, monkeypatch, capsys, runs, tuned):
    monkeypatch.setenv("AUTOTUNE_BOOST", "0")
    project.write("disk", "")
    loader = autotune.live(telling(OneAtATime(40_000, ms=5), 4, num_workers=2))
    until(loader, lambda batch: batch[1][0] > 2 and tuned().current.num_workers > 2)
    runs[0].report()
    said = capsys.readouterr().err.partition("No gain was confirmed")[2]
    assert set(re.findall(r"[Ww]ith (\d+) workers", said)) == {"2"}


@pytest.mark.parametrize("is_random", [True, False])
def test_a_run_says_when_its_random_numbers_differ_from_a_plain_runs(project, capsys, runs, tuned, is_random):
    loader = autotune.live(DataLoader(Numbered(40_000, ms=5, is_random=is_random), 4, shuffle=True))
    until(loader, lambda batch: tuned().current.num_workers)
    runs[0].report()
    assert ("differ from a plain run's" in capsys.readouterr().err) == is_random
