"""Learn from a few samples what the cache would hold for a whole dataset, and what it would save."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterable
from typing import Any

from autotune.config.knobs import CACHE_ALL, CACHE_FILES
from autotune.loading.batches import length_of
from autotune.loading.boosts import cache_limit, heap, unsupported_boosts
from autotune.loading.torch_internals import new_fetcher
from autotune.measure.heartbeat import Heartbeat
from autotune.measure.profiler import PROFILE_SECONDS, Stacks, sample_stacks, sum_by_hotspot, transforms_in
from autotune.measure.records import CacheCosts, CacheUse, Hotspot
from autotune.measure.worker_timer import Stopwatch

_SAMPLES, _MIN_SAMPLES, _ROUND_SECONDS = 32, 2, 0.04  # in one round
_MAX_ROUNDS, _MAX_SECONDS = 12, 2.0  # for a scope. The cache needs a few samples for each place that it gives up
_ID = bytes(16)


def store_size() -> int:
    """Return the bytes that this node's store may take now."""
    from autotune.loading.cache.node import node_store

    return int(node_store(cache_limit()).room())


def projected_use(store: Any, datasets: Iterable[tuple[bytes, int]], before: dict[bytes, dict[str, Any]]) -> CacheUse:
    """Scale what the store holds to whole datasets, each given by its id and length.

    The calls for each sample are counted in one last round over the stored samples, from each dataset's tallies
    `before` it.
    """
    sizes, file_bytes = dict[str, float](), 0.0
    for dataset, length in datasets:
        for name, tally in store.tallies(dataset).items():
            recent = tally - before[dataset][name] if name in before[dataset] else tally
            if tally.stored and recent.samples > 0:
                results = length * recent.calls / recent.samples
                if tally.stored < recent.hits == recent.calls:  # samples share results, as patches of one image do
                    results = min(results, _distinct_results(recent.calls, tally.stored))
                sizes[name] = sizes.get(name, 0.0) + results * tally.size / tally.stored
                file_bytes += results * tally.file_bytes / tally.stored
    whole, room = sum(sizes.values()), store.room()
    if whole > room:
        room = store.room(file_bytes * (1 - room / whole))
    return CacheUse(main_places(sizes), int(min(whole, room)), min(1.0, room / whole) if whole else 0.0)


def _distinct_results(calls: float, distinct: float) -> float:
    """Estimate how many results there are, if so many calls at random have met so many different ones."""
    results = distinct
    for _ in range(1000):
        results = distinct / -math.expm1(-calls / results)
    return results


def main_places(sizes: dict[str, float]) -> tuple[str, ...]:
    """Return the names of the places that take a noticeable part of the memory, the largest first."""
    least = sum(sizes.values()) / 100
    return tuple(name for name in sorted(sizes, key=sizes.__getitem__, reverse=True) if sizes[name] > least)


@dataclasses.dataclass(frozen=True)
class CacheJob:
    """A job that loads some samples in rounds: plain, and then with each scope until nothing more is stored."""

    indices: list[Any]
    is_batched: bool
    store_size: int

    def __call__(self, dataset: Any, heartbeat: Heartbeat) -> tuple[CacheCosts, ...]:
        if not unsupported_boosts(["heap"]):  # as in the trials. Otherwise a hit would fault all its pages in
            heap.start(None)
        fetcher = new_fetcher(dataset, lambda samples: samples, self.is_batched)

        def timed_round(indices: list[Any]) -> float:
            """Load the samples, and return the seconds for each."""
            began = time.perf_counter()
            for index in indices:
                fetcher.fetch([index] if self.is_batched else index)
                heartbeat.beat()
            return (time.perf_counter() - began) / len(indices)

        timed_round(self.indices[:1])  # it pays for what is set up on first use
        count = max(_MIN_SAMPLES, min(_SAMPLES, int(_ROUND_SECONDS / timed_round(self.indices[:1]))))
        indices = self.indices[:count]
        load, plain = functools.partial(timed_round, indices), timed_round(indices)
        return tuple(self._costs(dataset, scope, load, len(indices), plain) for scope in (CACHE_FILES, CACHE_ALL))

    def _costs(self, dataset: Any, scope: str, load: Any, count: int, plain: float) -> CacheCosts:
        """Load rounds with a new store until two in a row have stored nothing and given no place up.

        A round's time drifts by more than a small saving. So each hit is compared with the call that it replaces.
        """
        from autotune.loading.cache.loader_cache import LoaderCache
        from autotune.loading.cache.store import Store

        store, deadline, settled = Store.create(self.store_size), time.perf_counter() + _MAX_SECONDS, list[float]()
        cache = LoaderCache(store, dataset, _ID, scope, in_worker=True, audits=False)
        for number in range(_MAX_ROUNDS):
            before, cache.calls.saved_seconds = store.tallies(_ID), 0.0
            seconds = cache.load(load, count)
            warm = plain * seconds / (seconds + max(0.0, cache.calls.saved_seconds / count))
            cache.end_epoch()
            after = store.tallies(_ID)
            is_settled = _progress(before) == _progress(after)
            settled = [*settled, warm] if is_settled else []
            if len(settled) > 1 or not after or (number and time.perf_counter() > deadline):
                break
        use = projected_use(store, [(_ID, length_of(dataset) or 0)], {_ID: before})
        costs = CacheCosts(scope, use, plain, min(settled or [warm]), cache.calls.storing_seconds / count)
        if not costs.is_worth_a_trial:
            return costs
        return dataclasses.replace(costs, hotspots=_hotspots(dataset, lambda: cache.load(load, count), count))


def _hotspots(dataset: Any, load: Callable[[], object], count: int) -> tuple[Hotspot, ...]:
    """Profile `load`, which loads `count` samples, for a moment. Returns its hotspots for one sample."""
    stacks, stopwatch, samples = Stacks(), Stopwatch(), 0
    with sample_stacks(stacks):
        stopwatch.start()
        while not samples or time.perf_counter() < stopwatch.started + PROFILE_SECONDS:
            load()
            samples += count
        cpu, blocked = stopwatch.stop()
    return sum_by_hotspot(stacks, transforms_in(dataset), cpu / samples, blocked / samples)


def _progress(tallies: dict[str, Any]) -> object:
    """Return a value that changes while the cache still stores results, or tries places of the user's."""
    return {name: (tally.stored, tally.postponed) for name, tally in tallies.items()}


def merge_cache_costs(each_loader: list[tuple[CacheCosts, ...]]) -> tuple[CacheCosts, ...]:
    """Add up the costs of loaders that are read together, scope by scope."""
    merged = []
    for costs in zip(*each_loader, strict=True):
        uses = [each.use for each in costs if each.use.places] or [costs[0].use]
        places = tuple(dict.fromkeys(name for use in uses for name in use.places))
        use = CacheUse(places, sum(use.size for use in uses), min(use.share for use in uses))
        times = {name: sum(getattr(each, name) for each in costs) for name in ("plain", "warm", "storing")}
        # A loader that was not profiled would be missing from the account.
        hotspots = sum((each.hotspots for each in costs), ()) if all(each.hotspots for each in costs) else ()
        merged.append(CacheCosts(costs[0].scope, use, hotspots=hotspots, **times))
    return tuple(merged)
