import pytest
import torch

from autotune.config.settings import Settings
from autotune.safety.checks.checker import DataChecker
from autotune.safety.comparison import digest
from autotune.safety.policy import MORE_WORKERS, UNPROVEN_COUNTS
from tests import workloads
from tests.conftest import WORKLOADS, ref
from tests.measure.test_feed import feed_of
from tests.safety import datasets


@pytest.fixture
def checker_of(project):
    """Checks in real workers of this process, which spares each test the start of a host."""

    def make(dataset, batch_size=4, longest=3, **arguments):
        loader = torch.utils.data.DataLoader(dataset, batch_size, **arguments)
        feed = feed_of(loader, project.folder)
        checker = DataChecker(lambda: loader, feed.heartbeat, feed.take_unread_indices, Settings(), longest)
        return lambda workers: checker.check(Settings(workers, loader.batch_size))

    return make


@pytest.mark.parametrize("how", ["global", "own", "unseeded", "rare", "worker"])
def test_random_augmentation_is_no_difference(checker_of, how):
    check_with = checker_of(workloads.Augmented(how=how))
    check = check_with(3)
    assert check.problem is None
    if how != "rare":
        assert ["sample['x']" in note for note in check.unchecked] == [True] * (how != "global")


def test_samples_that_differ_in_any_worker_exclude_all_workers(checker_of):
    check_with = checker_of(workloads.Augmented(how="wrong"))
    assert check_with(2).fails_from == 1


@pytest.mark.parametrize(("how", "fails_from"), [("eager", 2), ("lazy", None), ("locked", None)])
def test_a_file_offset_that_workers_share_is_caught(checker_of, forking, how, fails_from):
    check_with = checker_of(workloads.SharedHandle(how=how), shuffle=True)
    assert check_with(1).problem is None
    assert check_with(2).fails_from == fails_from


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"split": "none"}, "repeats in every worker"),
        ({"split": "none", "noise": "global", "ids": False}, "repeats in every worker"),
        ({"split": "none", "length": None}, "more than one worker"),
        ({"split": "none", "length": None, "noise": "global", "ids": False}, "more than one worker"),
        ({"split": "own shuffle"}, "twice and others never"),
    ],
)
def test_a_stream_that_repeats_is_caught(checker_of, options, words):
    check_with = checker_of(workloads.Stream(**options))
    check = check_with(2)
    assert words in check.problem and check.fails_from == 2


@pytest.mark.parametrize(
    "options", [{}, {"noise": "global"}, {"noise": "own"}, {"batch": 7}, {"length": None, "noise": "global"}]
)
def test_a_split_stream_passes(checker_of, options):
    check_with = checker_of(workloads.Stream(split="good", **options), batch_size=None)
    check = check_with(3)
    assert check.problem is check.shards is None
    assert (UNPROVEN_COUNTS in [hold.against for hold in check.constraints]) == ("length" in options)
    assert (MORE_WORKERS in [hold.against for hold in check.constraints]) == (options.get("noise") == "own")


def test_a_stream_of_endless_random_draws_is_no_fault(checker_of):
    check_with = checker_of(workloads.Draws())
    check = check_with(2)
    assert check.problem is None and check.unchecked


def test_a_stream_that_one_process_does_not_finish_at_first_is_read_whole_after_all(checker_of):
    check = checker_of(workloads.Stream(split="good", length=60, ms=45), longest=20)(3)
    assert (check.problem, check.constraints, check.checked[0]) == (None, (), "all 60 samples of the stream")


@pytest.mark.parametrize(("collate", "varies"), [(datasets.padded, True), (datasets.cropped, False), (None, False)])
def test_a_collate_function_shows_whether_batches_could_grow(project, collate, varies):
    loader = torch.utils.data.DataLoader(datasets.Ragged(), 4, collate_fn=collate)
    feed = feed_of(loader, project.folder)
    assert (
        bool(
            DataChecker(lambda: loader, feed.heartbeat, feed.take_unread_indices, Settings()).check_sizes().constraints
        )
        == varies
    )


def test_a_lost_remainder_excludes_only_the_counts_that_lose_it(checker_of):
    check_with = checker_of(workloads.Stream(split="floor", length=100))
    assert check_with(4).problem is None
    check = check_with(3)
    assert "99 samples, not 100" in check.problem and check.fails_from is None


def test_last_batches_that_each_worker_drops_count(checker_of):
    check_with = checker_of(workloads.Stream(split="good", length=64), batch_size=16, drop_last=True)
    assert check_with(2).problem is None
    assert "drop_last" in check_with(3).problem


def test_workers_beyond_the_shards_are_noticed(checker_of):
    check_with = checker_of(workloads.Stream(split="two shards"))
    check = check_with(5)
    assert (check.problem, check.shards) == (None, 2)


def test_the_users_worker_init_fn_runs_in_the_check(project):
    with project.host(ref("SplitByInit"), loader={"worker_init_fn": f"{WORKLOADS}:split_by_init"}) as host:
        assert host.workload.has_worker_init
        assert host.check(3).problem is None


@pytest.mark.parametrize(
    ("dataset", "hidden"),
    [
        (ref("Epochal"), True),
        (ref("wrapped_epochal"), True),
        (ref("Epochal", visible=False), True),
        (ref("Epochal", shared=True), False),
    ],
)
def test_set_epoch_must_reach_persistent_workers(project, dataset, hidden):
    with project.host(dataset) as host:
        assert host.workload.has_set_epoch
        assert bool(host.check(1, "epochs").problem) == hidden


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.to(torch.bfloat16),
        lambda x: x.to(torch.float8_e4m3fn),
        lambda x: x.to_sparse(),
        lambda x: x.requires_grad_(),
        lambda x: torch.complex(x, x).conj(),
        lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
        lambda x: torch.nested.nested_tensor([x, x[:1]]),
    ],
)
def test_any_kind_of_tensor_is_compared_by_its_values(make):
    assert digest(make(torch.ones(2))) == digest(make(torch.ones(2))) != digest(make(torch.zeros(2)))
