"""The cache on real files, beside the best plain DataLoader and a cache made by hand. It needs torchvision."""

import contextlib
import functools
import io
import json
import multiprocessing.util
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader

import autotune
from autotune.config.knobs import DEFAULT_CACHE_LIMIT, WORKER_BOOSTS
from autotune.config.settings import Settings, with_knobs
from autotune.live_run import run as live_run
from autotune.loading.boosts import cache_limit, heap, install_boosts, set_cache_limit
from autotune.loading.cache import node
from autotune.loading.cache.loader_cache import LoaderCache
from autotune.loading.cache.store import Store
from benchmarks import real_files, tuners
from benchmarks.real_files import JOBS, Job

_EPOCHS, _ROUNDS = 4, 2
Rival = tuple[Callable[[], Any], int]  # makes a loader, which is timed for so many epochs


def epoch_rates(loader: Any, step_ms: float, epochs: int) -> list[float]:
    """Samples/s of each epoch, with its start."""
    rates = []
    for _ in range(epochs):
        began = time.perf_counter()
        for _ in loader:
            time.sleep(step_ms / 1000)
        rates.append(len(loader.dataset) / (time.perf_counter() - began))
    return rates


def interleaved(rivals: dict[str, Rival], step_ms: float, rounds: int = _ROUNDS) -> dict[str, list[float]]:
    """The mean rate of each rival's epochs. Every run begins with an empty cache."""
    runs: dict[str, list[list[float]]] = {name: [] for name in rivals}
    for number in range(rounds):
        for name in random.Random(number).sample(list(rivals), len(rivals)):
            node._store_for.cache_clear()
            set_cache_limit(DEFAULT_CACHE_LIMIT)
            torch.set_num_threads(1)
            runs[name].append(epoch_rates(rivals[name][0](), step_ms, rivals[name][1]))
            multiprocessing.util._run_finalizers(100)  # a live run's closing lines, while they are not shown
            node.node_store(cache_limit()).drop()
    return {name: list(map(statistics.geometric_mean, zip(*each, strict=True))) for name, each in runs.items()}


def loader_with(dataset: Any, job: Job, workers: int, limit: float = DEFAULT_CACHE_LIMIT, **boosts: Any) -> DataLoader:
    """A loader with persistent workers of one thread each, and these boosts."""
    install_boosts()
    set_cache_limit(limit)
    settings = with_knobs(Settings(workers, job.batch_size, persistent_workers=True, worker_threads=1), **boosts)
    return DataLoader(dataset, **settings.loader_kwargs(shuffle=True))


def _later(rates: list[float]) -> float:
    """The rate from the third epoch on, or of the last if there are fewer."""
    return statistics.geometric_mean(rates[2:] or rates[-1:])


def _config(job: Job, workers: int, scope: str) -> dict[str, Any]:
    return {
        "dataset": f"{real_files.__file__}:{job.dataset.__name__}",
        "step": {"sleep_ms": job.step_ms},
        "loader": {"batch_size": job.batch_size, "num_workers": workers, "shuffle": True, "persistent_workers": True},
        "search": {"cache": scope},
    }


def _live(dataset: Any, job: Job, workers: int, folder: str, scope: str = "all") -> DataLoader:
    """A live loader that finds no profile."""
    live_run._runs.clear()
    (config := Path(tempfile.mkdtemp(dir=folder), "train_cfg.yaml")).write_text(
        json.dumps(_config(job, workers, scope))
    )
    return autotune.live(loader_with(dataset, job, workers), config=config)


def _compare(name: str, job: Job) -> tuple[str, dict[str, float]]:
    """Time one job. The plain loader's epochs are all alike, but for the first one's start."""
    dataset, by_hand = job.dataset(), job.dataset(by_hand=True)
    swept = interleaved(
        {count: (lambda n=count: loader_with(dataset, job, n), 1) for count in job.workers}, job.step_ms, 1
    )
    workers = max(swept, key=swept.__getitem__)
    with tuners.searched(_config(job, workers, "all")) as (found, folder), contextlib.redirect_stderr(io.StringIO()):
        rivals: dict[str, Rival] = {
            "plain": (lambda: loader_with(dataset, job, workers), 2),
            "profile": (lambda: autotune.load_tuned_loader(dataset, config=folder, strict=True), _EPOCHS),
            "live": (lambda: _live(dataset, job, workers, folder), _EPOCHS + 2),
            "by hand": (lambda: loader_with(by_hand, job, workers, **WORKER_BOOSTS), 2),
        }
        if name in ("image-folder", "segmentation"):
            rivals["files"] = lambda: loader_with(dataset, job, workers, cache="files", **WORKER_BOOSTS), 3
        rates = interleaved(rivals, job.step_ms)
    plain, ours, measured = rates["plain"], rates["profile"], found["measured"]
    gains = {each: _later(rates[each]) / plain[1] for each in rivals if each != "plain"}
    gains["live"] = statistics.geometric_mean(rates["live"][-2:]) / plain[1]
    return (
        f"{name}: plain {plain[1]:,.0f}/s with {workers} workers; later epochs "
        + ", ".join(f"{each} {gain:.2f}x" for each, gain in gains.items())
        + f"; over by hand {gains['profile'] / gains['by hand']:.2f}; first epoch {ours[0] / plain[0]:.2f}x, "
        f"live {rates['live'][0] / plain[0]:.2f}x; second {ours[1] / plain[1]:.2f}x; reported over run "
        f"{measured['samples_per_sec'] / _later(ours):.2f}, "
        f"first {measured.get('first_epoch_samples_per_sec', 0) / ours[0]:.2f}; "
        f"{measured.get('cached')} in {measured.get('cache_mb')} MB; search {found['wall']:.0f} s"
    ), gains


def cache(seed: int, names: list[str]) -> Iterator[str]:
    """Each job with a search's profile and in a live run, both under `cache: all`."""
    all_gains = []
    for name in names or JOBS:
        line, gains = _compare(name, JOBS[name])
        all_gains.append(gains)
        yield line
    means = {
        each: statistics.geometric_mean(gains[each] for gains in all_gains) for each in ("profile", "live", "by hand")
    }
    yield "Geometric mean: " + ", ".join(f"{each} {gain:.2f}x" for each, gain in means.items())


def cache_limits(seed: int, names: list[str]) -> Iterator[str]:
    """With room for half the data; and one epoch, in which no sample comes again. All sides have the other boosts."""
    for name in names or ("image-folder", "segmentation", "speech"):
        job = JOBS[name]
        dataset = job.dataset()

        def rival(epochs: int, dataset: Any = dataset, job: Job = job, **options: Any) -> Rival:
            return lambda: loader_with(dataset, job, job.workers[0], **WORKER_BOOSTS | options), epochs

        node._store_for.cache_clear()
        epoch_rates(rival(2, cache="all")[0](), job.step_ms, 2)
        size = node.node_store(cache_limit()).used
        rates = interleaved(
            {"none": rival(2), "all": rival(3, cache="all"), "half": rival(3, cache="all", limit=size / 2)}, job.step_ms
        )
        none, whole, half = (1 / rates[each][-1] for each in ("none", "all", "half"))
        once = {
            "plain": (lambda dataset=dataset, job=job: loader_with(dataset, job, job.workers[0]), 1),
            "none": rival(1),
        }
        once |= {"fits": rival(1, cache="all"), "a tenth fits": rival(1, cache="all", limit=size / 10)}
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
            for scope in ("all", "off"):
                once[scope] = functools.partial(_live, dataset, job, job.workers[0], folder, scope), 1
            single = {each: rate for each, (rate,) in interleaved(once, job.step_ms, 3).items()}
        yield (
            f"{name}: half the room gives {(none - half) / (none - whole):.0%} of the saving. A single epoch: "
            + "; ".join(
                f"if {each}, {single[each] / single['none']:.2f} of the rate with the other boosts alone and "
                f"{single[each] / single['plain']:.2f} of the plain one"
                for each in ("fits", "a tenth fits")
            )
            + f"; live, {single['all'] / single['off']:.2f} of a live run without the cache"
        )


class _Rows:
    """Reads one PNG for each sample, and does nothing else."""

    def __init__(self, count: int, side: int) -> None:
        content = cv2.imencode(".png", np.random.default_rng(0).integers(0, 9, (side, side, 3), np.uint8))[1].tobytes()
        self.paths = real_files.write_files(f"squares-{side}.png", count, lambda chance: content)

    def read(self, paths: list[str]) -> float:
        """Return the microseconds for each file."""
        began = time.perf_counter()
        for path in paths:
            cv2.imread(path)
        return (time.perf_counter() - began) / len(paths) * 1e6


def cache_hits(seed: int, names: list[str]) -> Iterator[str]:
    """The time of a hit beside that of one copy: for large results, for small ones, and with ten times the files."""
    heap.start(None)
    for count, side in ((600, 512), (2000, 128), (20000, 128)):
        rows, store = _Rows(count, side), Store.create(2**30)
        time.sleep(0.1)  # files that have only just been written are not cached
        loading, some = LoaderCache(store, rows, bytes(16), "files", in_worker=True), rows.paths[:: count // 500]
        for paths in (rows.paths, rows.paths, some):
            hit = loading.load(functools.partial(rows.read, paths), len(paths))
        copies = [np.ones((side, side, 3), np.uint8) for _ in some]
        began = time.perf_counter()
        for each in copies:
            each.copy()
        copy = (time.perf_counter() - began) / len(copies) * 1e6
        yield (
            f"{count} files of {3 * side**2 // 1024} KB: a hit {hit:.0f} µs, a copy {copy:.0f} µs, decoding "
            f"{rows.read(some):.0f} µs; {store.used / 2**20:.0f} MB of {store.limit / 2**20:.0f}"
        )
