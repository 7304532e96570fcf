"""The cache in a search, in a profile, in a live run, and on two ranks."""

import dataclasses
import itertools
import json
import linecache
import time

import numpy as np
import pytest
import torch
import yaml
from torch.utils.data import DataLoader

import autotune
from autotune import ConfigError, load_tuned_loader
from autotune.config.settings import cache_scope, with_knobs
from autotune.config.train_config import load_config, optional_config
from autotune.live_run.cache_control import _State
from autotune.loading.boosts import cache_limit, set_cache_limit
from autotune.loading.cache import calls
from autotune.measure import cache_costs
from autotune.measure.heartbeat import Deadline
from autotune.measure.records import CACHE, COLLATE, DECODING, CacheCosts, CacheUse, Hotspot, Request
from autotune.profiles.storage import all_profiles, read_profile, write_profile
from tests import workloads
from tests.conftest import FEW_KNOBS, ref
from tests.loading.cache.conftest import hits, store
from tests.workloads import Repeating, one_disk

SEARCH = FEW_KNOBS | {"num_workers": 1, "boost": True}
LOADER = {"batch_size": 4, "num_workers": 1, "shuffle": True}


@pytest.mark.parametrize(
    ("typed", "limit"), [("50%", 0.5), ("100 %", 1), ("40GB", 40 * 2**30), ("1.5 GiB", 1.5 * 2**30), ("512m", 2**29)]
)
def test_the_limit_is_a_share_or_a_size(project, typed, limit):
    assert project.configure(search={"cache_limit": typed}).cache_limit == limit


@pytest.mark.parametrize(
    "search", [{"cache_limit": each} for each in (40, 0.5, "0%", "120%", "lots")] + [{"cache": "ram"}]
)
def test_a_bad_value_names_its_key_and_what_it_takes(project, search):
    with pytest.raises(ConfigError, match=rf"search\.{next(iter(search))}: expected (a share|files)"):
        project.configure(search=search)


def test_the_scope_is_read_as_people_type_it(project):
    for typed, scope in (("off", "off"), ("false", "off"), ("Files", "files"), ("yes", "files"), ("all", "all")):
        project.write("train_cfg.yaml", f"dataset: data.py:make\nsearch:\n  cache: {typed}\n")
        assert load_config(None).cache == scope
    with pytest.raises(ConfigError, match="cache: expected files, all or off"):
        autotune.live(DataLoader([1]), cache="ram")
    assert "goes with --live" in project.run("run", "--cache", "all", "--", "true", status=2).stderr


def test_a_search_says_what_all_would_gain_and_with_the_flag_a_profile_gives_it(project):
    project.configure(ref("Repeating"), loader=LOADER, search=SEARCH, step={"sleep_ms": 2})
    found = project.search()
    (option,) = (each for each in found["findings"] if each["kind"] == "cache")
    assert "--cache all" in option["next_step"] and "Repeating.load" in option["evidence"] and option["gain"] > 1.5
    assert "cache" not in found.get("boost", {}) and found["format"] == 3

    found = project.search("--cache", "all")
    measured = found["measured"]
    assert found["boost"]["cache"] == "all" and found["format"] == 3 and measured["cached"] == ["Repeating.load"]
    assert measured["cache_share"] == 1 and 7 < measured["cache_mb"] < 10
    assert measured["first_epoch_samples_per_sec"] < measured["samples_per_sec"] / 1.5
    project.run("report")
    assert "The cache keeps the results of Repeating.load" in (project.folder / "autotune-report.html").read_text()

    loader = load_tuned_loader(dataset := Repeating(40), strict=True)
    assert all(sorted(int(each) for _, batch in loader for each in batch) == list(range(40)) for _ in range(3))
    assert hits(dataset)["Repeating.load"] >= 40


def test_a_search_with_the_cache_names_the_slow_line_that_is_left(project):
    project.configure(ref("SlowlyAugmented"), loader=LOADER, search=SEARCH | {"cache": "all"}, step={"sleep_ms": 2})
    found = project.search()
    (slow,) = (each for each in found["findings"] if each["kind"] == "reading")
    stage = max(found["stages"]["loading"], key=lambda each: each["seconds"])
    assert found["boost"]["cache"] == "all" and (stage["stage"], stage["place"]) == (
        "the dataset's code",
        slow["place"],
    )
    assert "the slow augmentation" in linecache.getline(workloads.__file__, int(slow["place"].rpartition(":")[2]))


def test_samples_that_do_not_fit_keep_their_hotspots_in_later_epochs():
    warm = (Hotspot(CACHE, cpu=1.0),)
    costs = CacheCosts("files", CacheUse(("decode",), 1, 0.25), 8.0, 1.0, 0.0, warm)
    later = costs.later_hotspots([Hotspot(DECODING, cpu=8.0), Hotspot(COLLATE, cpu=2.0)])
    assert {each.stage: each.cpu for each in later} == {DECODING: 6.0, COLLATE: 2.0, CACHE: 0.25}


class OneDisk(Repeating):
    def load(self, index):
        with one_disk():
            return Repeating.load(self, index)


def test_tune_loader_returns_a_loader_with_the_cache(project, forking, capsys):
    project.write("disk", "")
    loader = autotune.tune_loader(DataLoader(OneDisk(), 2, True, num_workers=1), 0.004, cache="all")
    assert dict(loader.worker_init_fn.boosts)["cache"] == "all"
    assert "The cache keeps the results of OneDisk.load" in capsys.readouterr().out


def test_a_trial_loads_as_many_batches_anew_as_would_not_fit(project):
    set_cache_limit(2**22)
    with project.local(ref("Repeating"), loader=LOADER, step={"sleep_ms": 2}) as host:
        plain, settings = host.measure(), with_knobs(host.workload.baseline, cache="all")
        cached = host.runner.run(Request("trial", settings, seconds=1)).measurement
    assert 0.4 < cached.cache.share < 0.55 and cached.cache.size <= 2**22
    quick = np.mean(np.add(cached.loads.cpu, cached.loads.blocked) < min(plain.loads.blocked))
    assert 0.25 < quick < 0.7


class Patches(Repeating):
    def __getitem__(self, index):
        return self.load(index % 3) + torch.rand(()), index


def test_samples_that_share_their_results_are_not_taken_for_a_large_dataset(monkeypatch):
    monkeypatch.setattr(cache_costs, "_MIN_SAMPLES", 32)
    monkeypatch.setattr(cache_costs.heap, "start", id)  # it would last for the whole process
    costs = cache_costs.CacheJob(list(range(99)), True, 2**22)(Patches(10**6, ms=1), Deadline(60))[1]
    assert costs.use.places == ("Repeating.load",) and costs.use.share == 1 and costs.use.size < 10**5


def profile(project, scope, **search):
    project.configure(loader=LOADER, search=search)
    plain = project.profile(num_workers=1)
    write_profile(dataclasses.replace(plain, boost={"cache": scope, "heap": "kept"}))
    assert read_profile(plain.path).boost["cache"] == scope


@pytest.mark.parametrize(
    ("search", "boosts"),
    [
        ({}, {"cache": "all", "heap": "kept"}),
        ({"cache": "files"}, {"cache": "files", "heap": "kept"}),
        ({"cache": False}, {"heap": "kept"}),
        ({"boost": False}, {}),
    ],
)
def test_the_config_narrows_a_profiles_cache(project, search, boosts):
    profile(project, "all", **search)
    assert dict(load_tuned_loader(Repeating()).worker_init_fn.boosts) == boosts


def test_validation_gets_the_cache_within_the_configs_limit_unless_boosts_are_off(project, monkeypatch):
    profile(project, "all", cache_limit="3MB")
    loader = load_tuned_loader(dataset := Repeating(12), train=False)
    assert sum(1 for _ in range(3) for _ in loader) == 9
    assert dict(loader.worker_init_fn.boosts) == {"cache": "all"} and hits(dataset) and cache_limit() == 3 * 2**20
    monkeypatch.setenv("AUTOTUNE_BOOST", "0")
    assert not load_tuned_loader(dataset, train=False).worker_init_fn.boosts


def train_until(loader, condition, step):
    deadline = time.monotonic() + 90
    for _ in itertools.chain.from_iterable(itertools.repeat(loader)):
        time.sleep(step)
        if condition():
            return
        assert time.monotonic() < deadline


@pytest.mark.parametrize(("workers", "exact"), [(1, True), (0, True), (1, False)])
def test_a_live_run_fills_the_cache_confirms_its_gain_and_writes_it_into_the_profile(runs, capsys, workers, exact):
    with open("train_cfg.yaml", "w") as file:
        yaml.safe_dump({"command": "python train.py", "search": {"num_workers": workers}}, file)
    loader = autotune.live(DataLoader(Repeating(240), 4, True, num_workers=workers), exact=exact, cache="all")

    def profiles():
        return [each for each in all_profiles(optional_config(None))[0] if "cache" in each.boost]

    train_until(loader, profiles, 0.002)
    measured = profiles()[0].measured
    assert profiles()[0].boost["cache"] == "all" and measured.cached == ("Repeating.load",)
    assert measured.speedup_interval[0] > 1 and measured.first_epoch_samples_per_sec < measured.samples_per_sec
    runs[0].report()
    assert "the cache keeps the results of Repeating.load" in capsys.readouterr().err


def test_a_live_run_whose_step_is_the_limit_holds_no_memory(runs, project):
    project.configure(command="python train.py", search={"cache_limit": "16MB"})  # and so a small hash table
    loader = autotune.live(DataLoader(Repeating(4000, ms=1), 2, num_workers=2), exact=True, cache="all")

    def is_over():
        return (
            (tuned := runs[0].loaders) and tuned[0].timer.total.seconds > 4 and tuned[0].cache._state is _State.UNNEEDED
        )

    train_until(loader, is_over, 0.1)
    assert not cache_scope(runs[0].loaders[0].tuner.best) and store().used < 2**17


def test_a_cache_that_gains_nothing_is_given_back(runs, project, monkeypatch):
    project.configure(command="python train.py", search={"cache_limit": "16MB"})
    real = calls.CallCache._read
    monkeypatch.setattr(calls.CallCache, "_read", lambda *arguments: (time.sleep(0.03), real(*arguments))[1])
    loader = autotune.live(DataLoader(Repeating(120), 4, num_workers=1), exact=True, cache="all")
    train_until(loader, lambda: runs[0].loaders and runs[0].loaders[0].cache._state is _State.OVER, 0.002)
    assert store().used < 2**18 and not cache_scope(runs[0].loaders[0].tuner.best)


RANKS = """
import json, os, torch.distributed as dist
from torch.utils.data import DistributedSampler
from autotune.loading.boosts import set_cache_limit
from tests.loading.boosts.batches import boosted
from tests.loading.cache.conftest import hits, store
from tests.workloads import Repeating

if __name__ == "__main__":
    dist.init_process_group("gloo")
    set_cache_limit(2**24)
    dataset = Repeating(40)
    dataset.rank = dist.get_rank()
    loader = boosted(dataset, 1, boosts={"cache": "all"}, sampler=(sampler := DistributedSampler(dataset)))
    for epoch in range(4):
        sampler.set_epoch(epoch)
        list(loader)
        dist.barrier()
    with open(f"rank-{dataset.rank}", "w") as file:
        json.dump([os.fstat(store()._descriptor).st_ino, store().used, hits(dataset)], file)
"""


def test_two_ranks_have_one_store_and_hit_each_others_results(project):
    project.write("ranks.py", RANKS)
    launcher = "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    project.run("run", "--watch", "--", *launcher, "ranks.py")
    first, second = (json.loads((project.folder / f"rank-{rank}").read_text()) for rank in (0, 1))
    assert first == second and first[1] < 40 * 8500 + 2**16 and first[2]["Repeating.load"] >= 80
