"""A script's loaders, each under its name and with its feed."""

from collections.abc import Mapping
from typing import Any

from autotune.measure import state
from autotune.measure.feed import Epoch, Feed, Source
from autotune.measure.names import WITHOUT_GRADIENTS, Names
from autotune.records import Failure, Signs, Stage
from autotune.settings import Settings

_RESTARTS = 3  # passes of one batch in a row, which show that it is a habit
RESTARTING = Failure(
    "error",
    "the script starts its loader anew for every batch, as next(iter(loader)) does. That starts the workers and "
    "shuffles at each step, and no setting can mend it. Make the iterator once, outside the loop",
    where="setup",
)


class Loaders:
    """With `watch_traces`, it can tell whether loading without workers has left something in this process."""

    def __init__(self, source: Source, *, watch_traces: bool) -> None:
        self._source, self._watch_traces = source, watch_traces
        self.names, self.feeds = Names(), dict[str, Feed]()
        self.seen: dict[str, tuple[Signs, int | None]] = {}  # with the batches in a pass
        self._traces: dict[str, object] = {}
        self._habits: dict[str, tuple[int, int, int]] = {}  # batches and backwards at the last pass, and the streak

    def feed_of(self, loader: Any, settled: Mapping[str, Settings]) -> Feed:
        """The feed for a pass that is about to begin."""
        self._signs = signs = self.names.of(loader, self._is_being_read)
        if not (feed := self.feeds.get(signs.name)):
            feed = self.feeds[signs.name] = Feed(signs.name, self._source)
            feed.switch(settled.get(feed.name))
        feed.bind(loader)
        if self._watch_traces and not loader.num_workers and feed.name not in self._traces:
            self._traces[feed.name] = state.trace(loader)
        return feed

    def begin(self, feed: Feed) -> Epoch:
        epoch = feed.begin(idle=True)
        self.seen[feed.name] = self._signs, epoch.length
        return epoch

    def _is_being_read(self, name: str) -> bool:
        return (epoch := self.feeds[name].current) is not None and epoch.count != epoch.length

    def restarts_for_each_batch(self, feed: Feed) -> bool:
        now = self._source.meter.backwards
        batches, backwards, streak = self._habits.get(feed.name, (0, now, 0))
        is_step = feed.batches - batches == 1 and 0 < now - backwards <= _RESTARTS
        streak = streak + 1 if is_step and self.seen[feed.name][1] != 1 else 0
        self._habits[feed.name] = feed.batches, now, streak
        return streak == _RESTARTS

    def have_left_traces(self, feeds: list[Feed]) -> bool:
        return any(self._traces[feed.name] != state.trace(feed.loader) for feed in feeds if feed.name in self._traces)

    def are_begun_but_unread(self) -> bool:
        """So it is on a rank that gets its batches from another."""
        feeds = self.feeds.values()
        return any(feed.current for feed in feeds) and not any(feed.batches for feed in feeds)

    def busiest(self) -> Stage | None:
        read = [feed for feed in self.feeds.values() if feed.batches]
        feed = max(read, key=lambda feed: (WITHOUT_GRADIENTS not in feed.name, feed.batches), default=None)
        return Stage((self.seen[feed.name][0],), trains=False) if feed else None
