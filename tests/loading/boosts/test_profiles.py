"""From a search to training: who gets a profile's boosts, and who its plain settings."""

import ctypes
import dataclasses
import json
import multiprocessing
import re
import resource
import shutil
import subprocess
import sys

import pytest
import torch
import yaml
from torch.utils.data import DataLoader

from autotune import AutotuneWarning, ConfigError, ProfileError, load_tuned_loader, tuned_settings
from autotune.config.settings import Settings, with_knobs
from autotune.loading import boosts as applying
from autotune.loading.boosts import _is_supported, handover
from autotune.measure.heartbeat import Heartbeat
from autotune.profiles.storage import read_profile, write_profile
from autotune.safety.checks.checker import DataChecker
from tests.conftest import ROOT, Project, linux_only
from tests.guard.layers import PREFIXES, needs
from tests.loading.boosts import batches
from tests.loading.boosts.batches import Images
from tests.workloads import Stream

pytestmark = linux_only
BOOST = {"num_workers": 2, "prefetch_factor": 2, "handover": "pooled"}


def profile(project, boost=BOOST, **keys):
    project.configure(loader={"batch_size": 2, "num_workers": 1}, **keys)
    plain = project.profile(num_workers=1)
    seen = [{"name": "Images, in order, no. 1", "num_workers": 1, "tuned": True, "checked": True}]
    write_profile(boosted := dataclasses.replace(plain, boost=boost, workload=plain.workload | {"loaders": seen}))
    return boosted


def state(loader):
    """Whether its batches come from a pool, and its workers."""
    return not next(iter(loader))[0].is_shared(), loader.num_workers


def test_both_ways_of_building_apply_the_boosts_and_the_attributes_stay_plain(project):
    assert read_profile(profile(project).path).boost == BOOST
    loader, settings = load_tuned_loader(data := Images()), tuned_settings()
    assert type(loader) is DataLoader and loader.dataset is data and state(loader) == (True, 2)
    assert state(DataLoader(data, **settings.loader_kwargs())) == (True, 2) and settings.num_workers == 1
    assert state(load_tuned_loader(data, num_workers=3)) == (True, 3)


def test_validation_and_another_dataset_get_the_plain_settings(project):
    profile(project)
    assert state(load_tuned_loader(Images(), train=False)) == (False, 1)
    assert state(DataLoader(batches.Augmented(), **tuned_settings().loader_kwargs())) == (False, 1)


def test_the_config_and_the_variable_turn_them_off(project, monkeypatch):
    profile(project, search={"boost": False})
    assert state(load_tuned_loader(Images())) == (False, 1)
    profile(project, search={"boost": "auto"})
    monkeypatch.setenv("AUTOTUNE_BOOST", "0")
    assert state(load_tuned_loader(Images())) == (False, 1)
    monkeypatch.setenv("AUTOTUNE_BOOST", "never")
    with pytest.raises(ConfigError, match="AUTOTUNE_BOOST: expected true or false"):
        load_tuned_loader(Images())


def test_threads_need_the_config_to_go_on_naming_them(project):
    profile(project, BOOST | {"fetch_threads": 2}, search={"fetch_threads": "auto"})
    assert state(load_tuned_loader(Images())) == (True, 2)
    project.configure(loader={"batch_size": 2, "num_workers": 1})
    assert state(load_tuned_loader(Images())) == (False, 1)


def test_a_stale_profile_gives_no_boosts(project):
    profile(project)
    project.configure(loader={"batch_size": 3, "num_workers": 1})
    with pytest.warns(AutotuneWarning, match="stale"):
        assert state(load_tuned_loader(Images())) == (False, 1)


def test_without_support_training_has_the_plain_settings_and_one_warning(project, monkeypatch, recwarn):
    profile(project)
    monkeypatch.setattr(applying, "_is_supported", _is_supported.__wrapped__)
    monkeypatch.setattr(handover, "lending_works", lambda: open("/no/proc"))  # noqa: SIM115
    assert [state(load_tuned_loader(Images())) for _ in range(2)] == [(False, 1)] * 2
    assert sum("does not support the boost 'handover'" in str(each.message) for each in recwarn) == 1


@pytest.mark.parametrize(
    ("boost", "words"),
    [({"handover": "fast"}, "expected 'pooled'"), ({"handoff": 1}, "'handover'"), ({"batch_size": 8}, "unknown key")],
)
def test_a_bad_boost_is_named(project, boost, words):
    with pytest.raises(ProfileError, match=f"boost.*{words}"):
        read_profile(profile(project, boost).path)


def _train_elsewhere(loader, results):
    results.put(state(loader))


def test_a_loader_that_is_sent_to_another_process_keeps_its_boosts_and_safeguards(project):
    profile(project)
    context = multiprocessing.get_context("forkserver")
    loader, results = load_tuned_loader(Images(), multiprocessing_context="fork"), context.SimpleQueue()
    (process := context.Process(target=_train_elsewhere, args=(loader, results))).start()
    process.join()
    assert not process.exitcode and results.get() == (True, 2)


class Seldom(Images):
    def __getitem__(self, index):
        return index, torch.rand(()) < 1e-6


class Entropic(Images):
    def __getitem__(self, index):
        return torch.rand(3, generator=torch.Generator().manual_seed(torch.Generator().seed())), index


@pytest.mark.parametrize(
    ("dataset", "boosts", "problem", "is_whole"),
    [
        (batches.Augmented(), {"handover": "pooled"}, None, True),
        (Stream("good", length=30), {"handover": "pooled"}, None, True),
        (Entropic(), {"handover": "pooled"}, None, False),
        (Seldom(), {"fetch_threads": 4}, "draws random numbers", True),
        (Images(width=3), {"fetch_threads": 4}, None, True),
        (batches.Nosy(), {"collector": "frozen"}, "batch differs, in ", True),
    ],
)
def test_the_check_compares_the_users_own_batches(tmp_path, dataset, boosts, problem, is_whole):
    loader, settings = DataLoader(dataset, 4), with_knobs(Settings(2, 4), **boosts)
    found = DataChecker(
        lambda: loader, Heartbeat(tmp_path), lambda count: list(range(40))[:count], settings
    ).check_boosts(settings)
    assert (problem in found.problem if problem else not found.problem) and is_whole != bool(found.unchecked)


@needs("docker")
def test_an_unmodified_detection_script_is_boosted_and_has_the_same_losses(project):
    shutil.copytree(ROOT / "recipes/detection", folder := project.folder / "detection", ignore=lambda *_: ["tuned"])
    shutil.copy(ROOT / "recipes/workloads.py", project.folder)
    own = Project(folder)
    fixed = {"num_workers": 2, "prefetch_factor": 2, "persistent_workers": False, "intra_op_threads": 1, "cache": False}
    own.path.write_text(yaml.safe_dump({"command": "python train.py --epochs 90 --images 1280", "search": fixed}))
    found = own.search(prefix=PREFIXES["docker"])
    assert found["verdict"] == "faster" and found["boost"]["handover"] == "pooled" and found["format"] == 3
    assert found["measured"]["samples_per_sec"] > found["measured"]["plain_samples_per_sec"]
    assert not any("guard" in note for note in found["notes"])
    words = ["train.py", "--images", "1280", "--epochs", "1"]
    plain = subprocess.check_output([sys.executable, *words], cwd=folder, text=True)
    boosted = own.run("run", "--", "python", *words)
    assert "handover=pooled" in boosted.stderr
    assert re.findall(r"loss (\S+),", boosted.stdout) == re.findall(r"loss (\S+),", plain)
    exported = own.run("export")
    assert "handover" not in json.loads(exported.stdout) and "would add handover=pooled" in exported.stderr


def _drop_dumpable(_):
    ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # as a change of user does


def _limit_address_space(_):
    resource.setrlimit(resource.RLIMIT_AS, (2**44, resource.getrlimit(resource.RLIMIT_AS)[1]))


@pytest.mark.parametrize("init", [_drop_dumpable, _limit_address_space])
def test_a_worker_that_cannot_lend_its_buffers_hands_over_as_torch_does(init):
    ours = list(batches.boosted(Images(), worker_init_fn=init, multiprocessing_context="fork"))
    batches.assert_same(ours, list(DataLoader(Images(), 2)))
    assert all(images.is_shared() for images, _ in ours)
