import pytest

from tests.conftest import WORKLOADS, ref


@pytest.mark.parametrize("how", ["global", "own", "unseeded", "rare", "worker"])
def test_random_augmentation_is_no_difference(project, how):
    with project.host(ref("Augmented", how=how)) as host:
        check = host.check(3)
    assert check.problem is None
    if how != "rare":
        assert ["sample['x']" in note for note in check.unchecked] == [True] * (how != "global")


def test_samples_that_differ_in_any_worker_exclude_all_workers(project):
    with project.host(ref("Augmented", how="wrong")) as host:
        assert host.check(2).fails_from == 1


@pytest.mark.parametrize(("how", "fails_from"), [("eager", 2), ("lazy", None), ("locked", None)])
def test_a_file_offset_that_workers_share_is_caught(project, how, fails_from):
    with project.host(ref("SharedHandle", how=how), loader={"shuffle": True}) as host:
        assert host.check(1).problem is None
        assert host.check(2).fails_from == fails_from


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
def test_a_stream_that_repeats_is_caught(project, options, words):
    with project.host(ref("Stream", **options)) as host:
        check = host.check(2)
    assert words in check.problem and check.fails_from == 2


@pytest.mark.parametrize(
    "options", [{}, {"noise": "global"}, {"noise": "own"}, {"batch": 7}, {"length": None, "noise": "global"}]
)
def test_a_split_stream_passes(project, options):
    with project.host(ref("Stream", split="good", **options), loader={"batch_size": None}) as host:
        check = host.check(3)
    assert check.problem is check.shards is None
    assert any("too long" in note for note in check.unchecked) == ("length" in options)


def test_a_stream_of_endless_random_draws_keeps_its_workers(project):
    with project.host(ref("Draws")) as host:
        check = host.check(2)
    assert check.problem is None and check.unchecked


def test_a_lost_remainder_excludes_only_the_counts_that_lose_it(project):
    with project.host(ref("Stream", split="floor", length=100)) as host:
        assert host.check(4).problem is None
        check = host.check(3)
    assert "99 samples, not 100" in check.problem and check.fails_from is None


def test_last_batches_that_each_worker_drops_count(project):
    with project.host(ref("Stream", split="good", length=64), loader={"batch_size": 16, "drop_last": True}) as host:
        assert host.check(2).problem is None
        assert "drop_last" in host.check(3).problem


def test_workers_beyond_the_shards_are_noticed(project):
    with project.host(ref("Stream", split="two shards")) as host:
        check = host.check(5)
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
