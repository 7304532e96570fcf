"""The second promise: a tuned loader gives what the untuned one would."""

import collections
import contextlib
import functools
import importlib
import itertools
import os
import random
import resource
import time

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, assume, example, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from autotune import AutotuneWarning, WorkloadError, load_tuned_loader, tuned_settings
from autotune.config.settings import Settings
from autotune.hosts.local_runner import LocalRunner
from autotune.loading.engines import Engine
from autotune.measure.feed import FeedContext
from autotune.measure.heartbeat import Heartbeat
from autotune.measure.records import Request
from autotune.measure.timeline import Meter
from autotune.safety.checks.reading import ReadResult
from autotune.safety.checks.streams import _compare_reads
from autotune.safety.late_check import _checked
from autotune.safety.policy import ANY_WORKERS
from autotune.training.tuned_feed import _recent
from tests.conftest import Project, own_children
from tests.safety import datasets
from tests.safety.datasets import GENERATORS, LENGTH, Traits, make
from tests.safety.tuning import search
from tests.workloads import Slow, Stream

TRAITS = st.builds(
    Traits,
    st.sampled_from([None, "sharded", "unsharded", "counted"]),
    st.sampled_from([None, "lazy", *GENERATORS]),
    st.booleans(),
    st.booleans(),
)


def two_epochs(loader):
    """Each epoch's samples, and how many distinct draws there were in both."""
    epochs, draws = [], set()
    for epoch in range(2):
        loader.dataset.epoch = epoch
        rows = torch.cat(list(loader)).tolist()
        epochs.append(collections.Counter(tuple(row[:3]) for row in rows))
        draws |= {row[3] for row in rows}
    return epochs, len(draws)


def tuned(project, workers=0, **knobs):
    """A profile that the search did not write, so that nothing has been checked."""
    project.configure(loader={"batch_size": 4, "num_workers": workers})
    project.profile(**{"num_workers": 3} | knobs)


@pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")
@settings(max_examples=8, suppress_health_check=list(HealthCheck))
@given(TRAITS, st.integers(0, 2), st.booleans())
@example(Traits("counted"), 2, True)
@example(Traits("sharded", "python"), 0, True)
@example(Traits(None, "lazy"), 1, True)
@example(Traits(None, "numpy", handle=True), 0, False)
@example(Traits("sharded", handle=True), 0, False)
def test_two_epochs_have_the_baselines_samples_length_and_variety(
    tmp_path_factory, monkeypatch, forking, traits, workers, searched
):
    assume(workers < 2 or not (traits.handle or traits.split == "unsharded"))  # else the baseline itself is wrong
    monkeypatch.chdir((project := Project(tmp_path_factory.mktemp("data"))).folder)
    _checked.clear()
    search(project, make(traits), workers) if searched else tuned(project, workers)
    epochs, variety = two_epochs(DataLoader(make(traits), 4, num_workers=workers))
    found, draws = two_epochs(load_tuned_loader(make(traits), train=searched))
    assert found == epochs and draws >= variety


@pytest.mark.parametrize("is_built_without", [False, True])
def test_a_loader_that_gets_its_workers_back_has_its_timeout_and_start_method(project, is_built_without):
    project.configure(loader={"batch_size": 4, "num_workers": 2})
    project.profile(num_workers=0 if is_built_without else 2)
    loader = load_tuned_loader(range(8), timeout=7, multiprocessing_context="spawn")
    Engine.retune(loader, Settings(num_workers=0))
    assert loader.timeout == 0 and Engine.multiprocessing_context(loader).get_start_method() == "spawn"
    Engine.retune(loader, Settings(num_workers=2))
    assert loader.timeout == 7 and loader.multiprocessing_context.get_start_method() == "spawn"


@pytest.mark.parametrize("kind", GENERATORS)
def test_a_generator_that_the_dataset_holds_is_reseeded_and_keeps_its_speed(project, forking, kind):
    tuned(project)
    loader = load_tuned_loader(make(Traits(generator=kind, ms=0)))
    assert two_epochs(loader)[1] == 2 * LENGTH and loader.num_workers == 3


def test_the_search_says_what_it_checked_and_repaired(project):
    outcome = search(project, make(Traits(generator="numpy", ms=80)))
    assert outcome.settings.num_workers == 3 and outcome.profile.workload["loaders"][0]["reseed"]
    notes = " ".join(outcome.notes)
    assert "samples in workers, random draws" in notes and "Not checked:" in notes and "reseeds them" in notes
    assert two_epochs(DataLoader(make(Traits(generator="numpy", ms=0)), **tuned_settings().loader_kwargs()))[1] == 96


def test_draws_that_cannot_be_repaired_keep_the_baseline_and_show_the_fix(project):
    outcome = search(project, make(Traits(generator="lazy")))
    assert outcome.settings.num_workers == 0
    assert any("generators that exist before the first sample" in each.reason for each in outcome.excluded)


def test_a_collate_functions_generator_and_a_constant_seed_are_repaired(project):
    tuned(project)
    mixing = load_tuned_loader(range(24), collate_fn=datasets.Mixing())
    assert len({*mixing, *mixing}) == 12 and mixing.num_workers == 3
    seeded = load_tuned_loader(datasets.Seeds(), worker_init_fn=datasets.seed_by_id)
    assert len(torch.cat([*seeded, *seeded])[:, 1].unique()) == 32 and seeded.num_workers == 3


@pytest.mark.integration
def test_monais_loader_still_seeds_its_transforms_when_it_is_given_loader_kwargs(project):
    monai = pytest.importorskip("monai")
    tuned(project, 2, num_workers=2)
    noisy = monai.transforms.Compose([monai.transforms.RandGaussianNoise(prob=1)])
    loader = monai.data.DataLoader(monai.data.Dataset(torch.zeros(16, 1), noisy), **tuned_settings().loader_kwargs())
    assert len(torch.cat([*loader, *loader]).unique()) == 32


def draws_of_rank(rank, init=None):
    """Its workers get the same seed from torch as any other rank's do."""
    torch.manual_seed(0), np.random.seed(rank), random.seed(0)
    _recent.clear()
    return torch.cat(list(load_tuned_loader(datasets.Seeds(), worker_init_fn=init)))


@pytest.fixture
def two_ranks(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "more"), [("mmengine.dataset:worker_init_fn", {"seed": 7}), ("transformers.trainer_utils:seed_worker", {})]
)
def test_ranks_share_no_seed_though_their_function_has_the_old_count(project, two_ranks, name, more):
    module, function = name.split(":")
    pytest.importorskip(module)
    seed = functools.partial(getattr(importlib.import_module(module), function), num_workers=2, **more)
    tuned(project, 2, num_workers=4)
    one, other = (draws_of_rank(rank, functools.partial(seed, rank=rank)) for rank in (0, 1))
    assert len(torch.cat([one, other]).unique()) == 2 * 16 * 3


def test_ranks_draw_alike_in_workers_just_where_they_did_without(project, two_ranks):
    tuned(project)
    assert (draws_of_rank(0) == draws_of_rank(1)).sum(0).tolist() == [16, 0, 16]


ROUTES = {
    "attribute": lambda data, patch: setattr(data, "epoch", 1),
    "slot": lambda data, patch: setattr(data.options, "stage", 1),
    "list": lambda data, patch: data.order.__setitem__(1, 2),
    "tensor": lambda data, patch: data.weights[1].add_(1),
    "array": lambda data, patch: data.table.__setitem__(1, 1),
    "function": lambda data, patch: setattr(data, "transform", datasets.adding(1)),
    "builtin": lambda data, patch: setattr(data, "builtin", max),
    "class": lambda data, patch: patch.setattr(datasets.Staged, "level", 1),
    "global": lambda data, patch: patch.setattr(datasets, "STAGE", 1),
    "member of a long list": lambda data, patch: data.rows[1].update(label=1),
    "variable": lambda data, patch: patch.setenv("CURRICULUM_STAGE", "1"),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_change_between_epochs_reaches_persistent_workers_by_any_route(project, monkeypatch, route):
    tuned(project, 1, num_workers=1, persistent_workers=True)
    loader = load_tuned_loader(data := datasets.Staged(), multiprocessing_context="fork")
    assert [batch.tolist() for _ in range(2) for batch in loader] == [[1] * 4] * 2 and len(own_children()) == 1
    ROUTES[route](data, monkeypatch)
    with pytest.warns(AutotuneWarning, match="changed between epochs"):
        assert next(iter(loader)).tolist() == [2] * 4


def test_a_second_iterator_leaves_the_pass_of_newly_persistent_workers_alone(project):
    tuned(project, 1, num_workers=1, persistent_workers=True)
    loader, seen = load_tuned_loader(range(24)), []
    for batch in itertools.islice(loader, 20):
        seen += batch.tolist()
        assert next(iter(loader)).tolist() == [0, 1, 2, 3]
    assert seen == list(range(24))


def test_a_change_during_an_epoch_is_told_and_ends_workers_that_the_user_has_fixed(project):
    project.configure(search={"num_workers": 1})
    project.profile(num_workers=1)
    batches = iter(loader := load_tuned_loader(data := datasets.Staged(), multiprocessing_context="fork"))
    data.epoch = 1
    with pytest.warns(AutotuneWarning, match="dataset.epoch changed during an epoch"):
        next(batches)
    batches, data.epoch = iter(loader), 2
    assert next(batches).tolist() == [3] * 4


def test_a_dataset_that_counts_its_reads_gets_no_copies(project):
    outcome = search(project, datasets.Windows())
    assert outcome.settings.num_workers == 0 and any(
        "changes dataset.visits" in each.reason for each in outcome.excluded
    )


@pytest.mark.parametrize("own_generator", [False, True])
def test_persistence_leaves_a_seeded_order_as_it_was(project, own_generator):
    tuned(project, 1, num_workers=2, persistent_workers=True)
    orders = []
    for build in (functools.partial(DataLoader, batch_size=4, num_workers=1), load_tuned_loader):
        generator = torch.manual_seed(0) and (torch.Generator().manual_seed(1) if own_generator else None)
        loader = build(range(20), shuffle=True, generator=generator)
        orders.append([torch.cat(list(loader)).tolist() for _ in range(3)])
    assert orders[0] == orders[1] and loader.persistent_workers


def test_later_epochs_decide_where_the_dataset_keeps_what_it_read(project):
    outcome = search(project, make(Traits(cache=True, ms=25)))
    assert outcome.settings.num_workers == 0 and any("later epochs" in note for note in outcome.notes)
    assert outcome.measured.samples_per_sec > 3 / 0.025  # more than three workers could load


@pytest.mark.parametrize("size", [5, 8, 10, 12, 16, 24])
def test_a_change_in_the_step_is_seen_wherever_in_the_epoch_the_probe_ends(project, size):
    def step(batch):
        data.epoch += 1

    loader = DataLoader(data := make(Traits()), size)
    runner = LocalRunner(loader, step, FeedContext(Meter(), Heartbeat(project.folder)))
    constraints = runner.run(Request("probe", runner.start().baseline)).constraints
    runner.close()
    assert ANY_WORKERS in [hold.against for hold in constraints]


def test_workers_that_draw_the_same_shard_by_chance_do_not_repeat_the_stream():
    def read(shard):
        return ReadResult([{"key": bytes([shard, number])} for number in range(9)], complete=True)

    draws = iter([[read(0), read(0)], [read(1), read(2)]])
    options = {"finite": True, "dropped_below": None, "draw_alike": False, "again": lambda same_seed: next(draws)}
    found = _compare_reads(read(0), read(1), [read(3), read(3)], **options)
    assert not found.problem and "each worker counts its own" in found.constraints[0].reason


def test_a_dataset_that_the_step_changes_keeps_loading_in_place(project):
    data = make(Traits(ms=8))

    def step(batch):
        data.epoch += 1
        time.sleep(0.004)

    outcome = search(project, data, step=step)
    assert outcome.settings.num_workers == 0
    assert any("dataset.epoch during an epoch" in each.reason for each in outcome.excluded)


@contextlib.contextmanager
def few_descriptors(more):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + more, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_loop_that_keeps_its_labels_does_not_run_out_of_descriptors(project):
    tuned(project, num_workers=2)
    with few_descriptors(150):
        kept = [labels for _, labels in load_tuned_loader(Slow(1600, ms=0, width=100))]
    assert torch.cat(kept).tolist() == list(range(1600))


def test_a_loop_that_keeps_nothing_is_spared_the_copies(project):
    tuned(project, num_workers=1)
    shared = [images.is_shared() for images, _ in load_tuned_loader(Slow(600, ms=0, width=2**15))]
    assert all(shared[1:])  # the first is loaded without workers


@pytest.mark.parametrize(("split", "workers", "kept"), [("none", 0, 0), ("none", 2, 1), ("good", 0, 3)])
def test_a_stream_for_validation_is_read_once(project, recwarn, split, workers, kept):
    tuned(project, workers)
    loader = load_tuned_loader(Stream(split, length=60), train=False)
    assert sorted(torch.cat([ids for _, ids in loader]).tolist()) == list(range(60))
    assert loader.num_workers == kept
    assert any("repeats in every worker" in str(each.message) for each in recwarn) == (split == "none")


def test_streams_of_one_class_are_each_checked_and_a_rebuilt_one_is_not_again(project, recwarn):
    tuned(project)
    _checked.clear()
    loaders = [load_tuned_loader(Stream(split, length=24), train=False) for split in ("good", "none", "good")]
    assert [sum(len(ids) for _, ids in loader) for loader in loaders] == [24] * 3
    assert [loader.num_workers for loader in loaders] == [3, 0, 3] and len(_checked) == 2


def test_a_stream_that_reading_would_use_up_is_not_checked(project):
    tuned(project)
    stream = Stream("none", length=8)
    stream.queue = torch.multiprocessing.Queue()
    with pytest.warns(AutotuneWarning, match="holds a queue.* in dataset.queue"):
        assert len(list(load_tuned_loader(stream, train=False))) == 2


@pytest.mark.integration
def test_a_stateful_loader_resumes_at_its_checkpoints_worker_count(project):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    next(iter(saving := stateful(range(12), 4, num_workers=2)))
    tuned(project, 2)
    (resuming := load_tuned_loader(range(12), loader_cls=stateful)).load_state_dict(saving.state_dict())
    with pytest.warns(AutotuneWarning, match="checkpoint needs num_workers=2"):
        assert torch.cat(list(resuming)).tolist() == list(range(4, 12))


def test_a_sample_that_raises_is_named_with_its_traceback(project):
    with pytest.raises(WorkloadError, match=r"(?s)sample 317 of OneBad raises OSError: image file.*in decode_it"):
        search(project, datasets.OneBad(), 1)


def test_an_error_that_comes_at_random_is_no_fault_of_the_settings(project):
    with pytest.raises(WorkloadError, match=r"(?s)whatever the settings.*in decode_it.*The batch's samples: \["):
        search(project, datasets.OneBad(flaky=True), 1)


def test_a_dataset_that_deadlocks_after_a_fork_only_delays_training(project, forking, monkeypatch):
    class Deadlocking(Slow):
        def __getitem__(self, index):
            time.sleep(600 if torch.utils.data.get_worker_info() else 0)
            return super().__getitem__(index)

    monkeypatch.setattr("autotune.safety.late_check.HANG_SECONDS", 1.0)
    tuned(project)
    loader = load_tuned_loader(Deadlocking(12, ms=0), train=False)
    with pytest.warns(AutotuneWarning):
        assert len(list(loader)) == 3
    assert loader.num_workers == 0 and not own_children()
