"""Decide in a live run when a loader's cache fills, when it is tried, and when its memory is given back."""

import enum
from collections.abc import Callable
from typing import Any

from autotune.config.knobs import WORKER_BOOSTS
from autotune.config.settings import cache_scope, with_knobs
from autotune.live_run.moves import UNCACHED, Move
from autotune.live_run.tuner import LiveTuner
from autotune.live_run.windows import Window
from autotune.loading.batches import length_of
from autotune.loading.boosts import cache_limit
from autotune.measure.batch_timer import IntervalStats
from autotune.measure.cache_costs import main_places
from autotune.measure.records import CacheUse
from autotune.profiles.builder import rounded
from autotune.profiles.machine import world_size
from autotune.report.cache import cache_fields
from autotune.search.cost_model import WAITING_SHARE
from autotune.training.feed import LiveFeed
from autotune.training.permits import Permits

_ENOUGH_CALLS = 16  # to tell the share of hits from
_FEW = 0.1  # of the calls
_JUMP = 0.25  # in the share of hits, after which earlier windows are no guide
_FED_WINDOWS = 3  # in a row, after which a cache that has had no hits is not needed


class _State(enum.Enum):
    UNNEEDED = enum.auto()  # loading does not hold training back
    FILLING = enum.auto()  # it is on, whatever the tuner's settings
    IN_USE = enum.auto()  # it is one of the best settings' boosts, and the tuner tries going without it
    OVER = enum.auto()


class CacheControl:
    """Turns on one loader's cache in a live run, and hands it to the tuner for a trial once it has filled.

    An earlier trial would show no gain.
    Without a `scope`, the loader gets no cache. `note` adds a line to the run's history.
    """

    def __init__(
        self, feed: LiveFeed, permits: Permits, tuner: LiveTuner, scope: Any, note: Callable[[str], None]
    ) -> None:
        self._feed, self._permits, self._tuner, self.scope, self._note = feed, permits, tuner, scope, note
        self._state = _State.UNNEEDED if scope else _State.OVER
        self._store: Any = None
        self._dataset, self._has_length = b"", False
        self._counts: Any = None  # of all places together, at the last look
        self.hit_share = self._share_when_measured = 0.0
        self._window: Window | None = None  # the latest that was looked at
        self._fed_windows = 0
        self._cold: Window | None = None  # the latest from before there were hits

    def bind(self, loader: Any) -> None:
        """Follow the dataset of the loader that starts an epoch."""
        if self._state is not _State.OVER:
            from autotune.loading.cache.node import dataset_id, node_store

            self._store, self._dataset = node_store(cache_limit()), dataset_id(loader.dataset)
            self._has_length = length_of(loader.dataset) is not None

    @property
    def is_filling(self) -> bool:
        return self._state is _State.FILLING

    def fill(self) -> None:
        """Turn the cache on."""
        if self._state is _State.UNNEEDED:
            self._state, self._counts = _State.FILLING, None
            self._feed.keep_on((("cache", self.scope),))

    @property
    def first_epoch_workers(self) -> int:
        """The workers that loading needed before there were hits. The next run's first epoch needs them again."""
        if not self._cold or self.hit_share < _FEW:
            return 0
        settings = self._cold.settings
        return min(settings.num_workers, self._cold.analysis().model.filling_workers(settings.batch_size))

    def see(self, stats: IntervalStats, *, has_own_memo: bool) -> None:
        """Take in an interval, before the tuner does."""
        if self._state is _State.OVER:
            return
        if has_own_memo or (self._state is _State.IN_USE and not cache_scope(self._tuner.best)):
            self._give_back(_State.OVER)
        elif self._state is _State.IN_USE:
            self._count_hits()
        elif self._is_held_back(stats):
            # A stream without a length may never end, and a loader that is not trained on may be read only once.
            if self._feed.timer.total.starts > 1 or (self._feed.evidence.trains and self._has_length):
                self.fill()
        elif self._state is _State.FILLING and self._fed_windows >= _FED_WINDOWS and self.hit_share < _FEW:
            self._give_back(_State.UNNEEDED)
        if self._state is _State.FILLING:
            self._try_once_full()

    def _is_held_back(self, stats: IntervalStats) -> bool:
        """Whether loading slows training: by the best settings' latest window, or by this interval if there is none."""
        if (window := self._tuner.latest) is None:
            return stats.wait - stats.hidden_wait > WAITING_SHARE * stats.seconds
        if window is not self._window:
            self._window = window
            run = window.analysis()
            is_only_fetching = run.bottleneck == "serial" and run.losses.is_mostly_fetching
            self._fed_windows = self._fed_windows + 1 if run.bottleneck == "step" or is_only_fetching else 0
        return not self._fed_windows

    def _count_hits(self) -> Any:
        """Update the share of hits. Returns the counts since the last time, or None if they are too few yet."""
        from autotune.loading.cache.store import Tally

        counts = sum((each for each in self._store.tallies(self._dataset).values() if each.stored), Tally())
        recent = counts - (self._counts or Tally())
        if 0 <= recent.calls < _ENOUGH_CALLS:
            return None
        self._counts = counts
        if recent.calls < 0:  # a place has been given up
            return None
        self.hit_share = min(1.0, max(0.0, recent.hits / recent.calls))
        return recent

    def _try_once_full(self) -> None:
        """Hand the cache to the tuner once it stores no more. Until then, no trial may take hits for its gain."""
        tuner = self._tuner
        if self.hit_share < _FEW:
            self._cold = tuner.latest or self._cold
        if not (recent := self._count_hits()):
            return
        if self.hit_share > _FEW and recent.stored + recent.postponed < _FEW * recent.calls:
            self._state, plain = _State.IN_USE, with_knobs(tuner.best, cache=None)
            # As in a search, with the workers' boosts. Without the heap's, each large hit faults new pages in.
            boosts = {name: word for name, word in WORKER_BOOSTS.items() if name in self._permits.usable_boosts}
            tuner.measure_again(with_knobs(plain, **boosts, cache=self.scope), Move(UNCACHED, plain))
            self._feed.wanted = tuner.wanted
            self._feed.keep_on(())
            self._note(f"the cache is full, and has {self.hit_share:.0%} of the results")
        elif abs(self.hit_share - self._share_when_measured) > _JUMP:
            self._share_when_measured = self.hit_share
            tuner.measure_again(tuner.best)

    def _give_back(self, state: _State) -> None:
        """Turn the cache off, and free the memory of this loader's results unless other ranks may use them."""
        self._state, self.hit_share = state, 0.0
        self._feed.keep_on(())
        if world_size() == 1 and any(each.stored for each in self._store.tallies(self._dataset).values()):
            self._store.forget(self._dataset)
            self._note("the cache gains nothing, and its memory is given back")

    def figures(self, world: int) -> dict[str, Any]:
        """Return the fields of a profile's `Measured` for a cache that is in use, and none otherwise."""
        if self._state not in (_State.FILLING, _State.IN_USE) or self.hit_share < _FEW:
            return {}
        sizes = {name: tally.size for name, tally in self._store.tallies(self._dataset).items()}
        use = CacheUse(main_places(sizes), int(min(sum(sizes.values()), self._store.used)), self.hit_share)
        fields = cache_fields(use, world * self._cold.measurement.samples_per_sec if self._cold else None)
        if latest := self._tuner.latest:
            fields["samples_per_sec"] = rounded(world * latest.measurement.samples_per_sec)
        return fields
