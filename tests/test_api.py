import dataclasses
import logging
import pickle
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from autotune import AutotuneWarning, ConfigError, ProfileError, Settings, load_tuned_loader, tuned_settings
from autotune.profiles import limits
from autotune.profiles.machine import Machine
from autotune.profiles.storage import write_profile
from tests import workloads
from tests.conftest import WORKLOADS, ref
from tests.profiles.test_profile import SETTINGS

DATA = list(range(24))
OTHER = Machine("another", 8, None, 1)


@pytest.fixture(autouse=True)
def restore_threads():
    before = torch.get_num_threads()
    yield
    Settings(intra_op_threads=before).apply_threads()


@pytest.fixture
def tuned(project):
    project.configure(loader={"batch_size": 4, "num_workers": 1, "shuffle": True, "drop_last": True})
    project.profile(num_workers=3, batch_size=8, prefetch_factor=4, persistent_workers=True, intra_op_threads=3)
    return project


def test_precedence_is_call_then_fixed_then_profile_then_baseline(project, caplog):
    loader = {"batch_size": 4, "num_workers": 1, "prefetch_factor": 7}
    project.configure(loader=loader, search={"prefetch_factor": 5})
    project.profile(["num_workers", "prefetch_factor"], num_workers=3, prefetch_factor=9, batch_size=99)
    with caplog.at_level(logging.INFO, "autotune"):
        loader = load_tuned_loader(DATA)
    assert (type(loader), loader.num_workers, loader.prefetch_factor, loader.batch_size) == (DataLoader, 3, 5, 4)
    assert len(caplog.messages) == 1
    assert "num_workers=3" in caplog.text and "tuned/train_cfg/" in caplog.text
    assert load_tuned_loader(DATA, prefetch_factor=6).prefetch_factor == 6


def test_what_is_passed_displaces_what_cannot_go_with_it(tuned):
    alone = load_tuned_loader(DATA, num_workers=0)
    assert (alone.prefetch_factor, alone.persistent_workers) == (None, False)
    sampler = SequentialSampler(DATA)
    assert load_tuned_loader(DATA, sampler=sampler).sampler is sampler
    assert len(load_tuned_loader(DATA, batch_sampler=BatchSampler(sampler, 12, False))) == 2
    assert load_tuned_loader(DATA, batch_size=None).drop_last is False
    assert load_tuned_loader(workloads.Stream("good")).batch_size == 8


OVERRIDES = {
    "num_workers": st.integers(0, 2),
    "timeout": st.just(5),
    "persistent_workers": st.booleans(),
    "batch_sampler": st.just([[0]]),
    "worker_threads": st.just(1),
    "intra_op_threads": st.just(1),
}


@given(SETTINGS, st.fixed_dictionaries({}, optional=OVERRIDES))
def test_loader_kwargs_are_always_valid(settings, overrides):
    loader = DataLoader(DATA, **settings.loader_kwargs(**overrides))
    assert loader.num_workers == overrides.get("num_workers", settings.num_workers)
    assert loader.num_workers or not loader.timeout


def test_tuned_settings_give_the_same_loader(tuned):
    settings = tuned_settings()
    assert settings == Settings(3, 8, 4, False, True, 3)
    loader = DataLoader(DATA, **settings.loader_kwargs())
    assert isinstance(loader.sampler, RandomSampler)
    assert (loader.drop_last, loader.num_workers) == (True, 3)


def test_loader_kwargs_pass_the_dataset_to_a_sampler_that_needs_it(project):
    project.configure(loader={"sampler": "torch.utils.data.RandomSampler"})
    project.profile(num_workers=0)
    with pytest.raises(ConfigError, match="dataset=dataset"):
        tuned_settings().loader_kwargs()
    assert DataLoader(**tuned_settings().loader_kwargs(dataset=DATA)).sampler.data_source is DATA


def test_a_validation_loader_inherits_no_training_habits(tuned):
    torch.set_num_threads(1)
    loader = load_tuned_loader(DATA, train=False)
    assert isinstance(loader.sampler, SequentialSampler)
    assert (loader.drop_last, loader.persistent_workers, loader.num_workers) == (False, False, 3)
    assert torch.get_num_threads() == 1


@pytest.mark.parametrize("context", ["fork", "spawn"])
@pytest.mark.parametrize("threads", [1, 3])
def test_thread_knobs_reach_torch_blas_and_opencv(project, context, threads):
    project.configure(loader={"batch_size": 4, "num_workers": 1})
    project.profile(num_workers=1, intra_op_threads=2, worker_threads=threads)
    loader = load_tuned_loader(
        workloads.ThreadCounts(), multiprocessing_context=context, worker_init_fn=workloads.note_worker
    )
    assert next(iter(loader))[0].tolist() == [1, threads, threads]
    assert workloads.thread_counts()[:2] == (2, 2)
    assert project.marks("inits") == ["0"]
    assert pickle.loads(pickle.dumps(loader.worker_init_fn)) == loader.worker_init_fn


def test_the_config_supplies_the_dataset_the_class_and_the_functions(project):
    own = {"_target_": f"{WORKLOADS}:OwnLoader", "collate_fn": f"{WORKLOADS}:as_mapping"}
    project.configure(ref("Slow", length=6, ms=0), loader=own | {"sampler": "torch.utils.data.RandomSampler"})
    project.profile(batch_size=3)
    loader = load_tuned_loader()
    assert type(loader).__name__ == "OwnLoader"
    assert [batch["x"].shape for batch in loader] == [(3, 2)] * 2


def test_without_a_profile_it_warns_once_and_uses_the_baseline(project):
    project.configure(loader={"num_workers": 2})
    project.profile(machine=OTHER, num_workers=7)
    with pytest.warns(AutotuneWarning, match="autotune search train_cfg.yaml") as caught:
        assert [load_tuned_loader(DATA).num_workers for _ in range(2)] == [2, 2]
    assert sum(each.category is AutotuneWarning for each in caught) == 1
    with pytest.raises(ProfileError):
        load_tuned_loader(DATA, strict=True)


def test_a_stale_profile_is_used_except_for_batch_size_and_persistence(tuned):
    tuned.configure(ref("Slow", ms=1), loader={"batch_size": 4, "num_workers": 1, "shuffle": True, "drop_last": True})
    with pytest.warns(AutotuneWarning, match="stale: dataset changed"):
        loader = load_tuned_loader(DATA)
    assert (loader.num_workers, loader.batch_size, loader.persistent_workers) == (3, 4, False)
    with pytest.raises(ProfileError, match="stale"):
        tuned_settings(strict=True)


def test_a_profile_that_was_written_without_a_config_is_read_without_one(project):
    project.configure()
    profile = project.profile(num_workers=1)
    project.path.unlink()
    with pytest.raises(ConfigError, match="no such config"):
        load_tuned_loader(DATA)
    seen = {"name": "list, shuffled, #1", "batch_size": 4, "tuned": True}
    write_profile(dataclasses.replace(profile, workload=profile.workload | {"hashes": {}, "loaders": [seen]}))
    assert load_tuned_loader(DATA, batch_size=4, shuffle=True, strict=True).num_workers == 1
    project.run("check")
    with pytest.warns(AutotuneWarning, match="had batch_size=4 and shuffle=True, and this one has not"):
        load_tuned_loader(DATA)


def test_variables_name_the_config_and_the_profile(project, monkeypatch):
    with pytest.raises(ConfigError, match="no such config"):
        tuned_settings()
    project.configure()
    monkeypatch.setenv("AUTOTUNE_PROFILE", str(project.profile(machine=OTHER, num_workers=7).path))
    monkeypatch.setenv("AUTOTUNE_CONFIG", str(project.path))
    monkeypatch.chdir("/")
    assert tuned_settings(strict=True).num_workers == 7


def test_shared_memory_that_is_gone_warns(project, monkeypatch):
    project.configure()
    project.profile(num_workers=2, requires={"shared_memory_mb": 500})
    monkeypatch.setattr(limits, "shared_memory_free", lambda: 64 * 2**20)
    with pytest.warns(AutotuneWarning, match="500 MB of shared memory.*--shm-size"):
        load_tuned_loader(DATA)


def test_nodes_that_could_disagree_on_the_batch_size_raise(tuned, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    assert load_tuned_loader(DATA).batch_size == 8
    tuned.profile(machine=OTHER, batch_size=16)
    with pytest.raises(ProfileError, match="different batch sizes"):
        load_tuned_loader(DATA)
    assert load_tuned_loader(DATA, batch_size=2).batch_size == 2


def test_training_imports_none_of_the_search(tuned):
    script = tuned.write(
        "train.py",
        """
        import sys, autotune
        assert "torch" not in sys.modules
        autotune.load_tuned_loader([1], strict=True)
        print(*sys.modules)
        """,
    )
    loaded = set(subprocess.check_output([sys.executable, script], cwd="/", text=True).split())
    assert "autotune.api" in loaded
    assert not loaded & {"optuna", "pydantic", "rich", "typer", "autotune.search", "autotune.hosts", "autotune.report"}


def test_the_commands_import_no_torch_so_a_search_starts_its_host_at_once():
    modules = "autotune.cli.show, autotune.search.run, autotune.report.page, autotune.report.storage"
    assert (
        "torch"
        not in subprocess.check_output(
            [sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)"], text=True
        ).split()
    )
