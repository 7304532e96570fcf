"""Make a search's trial of the cache run as a later epoch would, without loading a whole epoch first."""

import itertools
from collections.abc import Callable
from typing import Any

from autotune.config.settings import Settings, cache_scope
from autotune.loading.batches import length_of
from autotune.loading.boosts import cache_limit
from autotune.measure.cache_costs import projected_use
from autotune.measure.feed import Feed
from autotune.measure.records import CacheUse

_MIN_BATCHES, _MAX_BATCHES, _SECONDS = 2, 8, 0.4  # that are put into the cache
_ROUNDS = 3  # over those: one in which places are chosen, one that stores what is left, and one of hits


class WarmCache:
    """Puts a few batches of each feed into the cache. A trial then loads those in place of the share that would fit."""

    def __init__(self, feeds: list[Feed]) -> None:
        self._feeds = feeds
        self._warm: dict[
            tuple[str | None, int | None], tuple[list[list[Any]], CacheUse]
        ] = {}  # by scope and batch size

    def prepare(self, settings: Settings, batch_seconds: float) -> CacheUse:
        """Call this once the feeds have `settings`. Returns what the cache would hold for the whole datasets."""
        from autotune.loading.cache.node import dataset_id, node_store

        store, feeds = node_store(cache_limit()), [feed for feed in self._feeds if feed.loader is not None]
        datasets = [(dataset_id(feed.loader.dataset), length_of(feed.loader.dataset) or 0) for feed in feeds]
        if (key := (cache_scope(settings), settings.batch_size)) not in self._warm:
            count = max(_MIN_BATCHES, min(_MAX_BATCHES, int(_SECONDS / max(batch_seconds, 1e-6))))
            chosen = [_latest_items(feed, count) for feed in feeds]
            for feed, items in zip(feeds, chosen, strict=True):
                feed.load_unseen(items * (_ROUNDS - 1))
            before = {each: store.tallies(each) for each, _ in datasets}
            for feed, items in zip(feeds, chosen, strict=True):
                feed.load_unseen(items)
            self._warm[key] = chosen, projected_use(store, datasets, before)
        chosen, use = self._warm[key]
        # Of a small dataset, earlier trials have stored a part already, so that its own batches hit too.
        held = min(use.share, use.share * store.used / max(1, use.size))
        for feed, items in zip(feeds, chosen, strict=False):
            feed.substitute = _substituting(items, 1.0 if use.share == 1 else (use.share - held) / (1 - held))
        return use


def _latest_items(feed: Feed, count: int) -> list[Any]:
    """Return the last items of the sampler that the feed has loaded, of the usual size."""
    recent = list(feed.recent)[-2 * count :]
    sizes = list(map(length_of, recent))
    usual = max(sizes, key=sizes.count, default=None)
    return [item for item, size in zip(recent, sizes, strict=True) if size == usual][-count:]


def _substituting(items: list[Any], share: float) -> Callable[[Any], Any] | None:
    """Return a function that replaces an evenly spread `share` of a sampler's items with these, in turn."""
    numbers, turns = itertools.count(), itertools.cycle(items)

    def substitute(item: Any) -> Any:
        number = next(numbers)
        is_short = (length_of(item) or 0) < (length_of(items[0]) or 0)  # a script may count its samples
        return next(turns) if int((number + 1) * share) > int(number * share) and not is_short else item

    return substitute if items else None
