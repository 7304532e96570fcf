"""Keep track of a script's loaders in a search: their feeds, which of them trains, and which passes to cut short."""

import collections
import dataclasses
import time
from collections.abc import Mapping
from typing import Any

import psutil
import torch

from autotune.config.errors import ConfigError
from autotune.config.settings import Settings, WorkerInit
from autotune.config.train_config import Config
from autotune.hosts.handler import Answer
from autotune.hosts.messages import SelectLoaders
from autotune.loading.fingerprints import loading_state
from autotune.loading.registry import LoaderRegistry, shuffles
from autotune.measure.feed import Feed, FeedContext, FeedIterator
from autotune.measure.feed_group import FeedGroup
from autotune.measure.records import EpochSurvey, Failure, LoaderGroup, Record, Request
from autotune.measure.timeline import PEEK_BATCHES, Meter, other_loader_groups, seconds_between_epochs
from autotune.profiles import machine
from autotune.profiles.identity import LoaderId, LoaderInfo
from autotune.profiles.machine import world_size

_RESTARTS = 3  # passes of one batch in a row, which show that it is a habit
RESTARTS_FOR_EACH_BATCH = Failure(
    "error",
    "the script starts its loader anew for every batch, as next(iter(loader)) does. That starts the workers and "
    "shuffles at each step, and no setting can fix it. Make the iterator once, outside the loop",
    where="setup",
)


class ScriptLoaders:
    """A script's loaders, each with its feed.

    With `watch_loading_state`, it can tell whether loading without workers has left state in this process.
    """

    def __init__(self, context: FeedContext, *, watch_loading_state: bool) -> None:
        self._context, self._watches_loading_state = context, watch_loading_state
        self.registry, self.feeds = LoaderRegistry(), dict[str, Feed]()
        self.seen: dict[str, tuple[LoaderInfo, int | None]] = {}  # with the batches in a pass
        self._loading_states: dict[str, object] = {}
        # At each loader's last pass: its batches, the backward() calls, its ended passes, and the streak.
        self._restart_streaks: dict[str, tuple[int, int, int, int]] = {}

    def feed_of(self, loader: Any, settled: Mapping[str, Settings]) -> Feed:
        """Return the feed for a pass that is about to begin. A new feed starts with its `settled` settings."""
        self._info = info = self.registry.identify(loader, self._is_being_read)
        if not (feed := self.feeds.get(info.name)):
            feed = self.feeds[info.name] = Feed(info.name, self._context)
            feed.switch(settled.get(feed.name))
        feed.bind(loader)
        if self._watches_loading_state and not loader.num_workers and feed.name not in self._loading_states:
            self._loading_states[feed.name] = loading_state(loader)
        return feed

    def begin(self, feed: Feed) -> FeedIterator:
        """Return the iterator of that pass, without starting its workers."""
        epoch = feed.begin(idle=True)
        self.seen[feed.name] = self._info, epoch.length
        return epoch

    def _is_being_read(self, name: str) -> bool:
        return (epoch := self.feeds[name].current) is not None and epoch.count != epoch.length

    def restarts_for_each_batch(self, feed: Feed) -> bool:
        """Whether the script keeps starting this loader anew for a single batch and step.

        A pass that ended does not count: it was the loader or the search that ended it, and not the script.
        """
        now = self._context.meter.backwards
        batches, backwards, ends, streak = self._restart_streaks.get(feed.name, (0, now, 0, 0))
        is_step = feed.batches - batches == 1 and 0 < now - backwards <= _RESTARTS and feed.ends == ends
        streak = streak + 1 if is_step and self.seen[feed.name][1] != 1 else 0
        self._restart_streaks[feed.name] = feed.batches, now, feed.ends, streak
        return streak == _RESTARTS

    def have_loading_state(self, feeds: list[Feed]) -> bool:
        """Whether loading from these feeds has opened a file or filled a cache in this process."""
        return any(
            self._loading_states[feed.name] != loading_state(feed.loader)
            for feed in feeds
            if feed.name in self._loading_states
        )

    def are_begun_but_unread(self) -> bool:
        """Whether passes have begun and no batch was ever taken, as on a rank that another feeds."""
        feeds = self.feeds.values()
        return any(feed.current for feed in feeds) and not any(feed.batches for feed in feeds)

    def busiest(self) -> LoaderGroup | None:
        """Return the loader with the most batches, for a script that never calls `backward()`.

        One that is read with gradients on comes first.
        """
        read = [feed for feed in self.feeds.values() if feed.batches]
        feed = max(read, key=lambda feed: (LoaderId.parse(feed.name).has_gradients, feed.batches), default=None)
        return LoaderGroup((self.seen[feed.name][0],), trains=False) if feed else None


UNFED_SECONDS = 5.0  # seconds of training with no loader in sight, or of a shuffled loader with no training
_WORTH_WAITING = 15.0  # seconds that are left of a pass before training
_PASSES_WITHOUT_TRAINING = 4  # a mean and a deviation take two
_COMPANION_BATCHES = 8  # a loader that is not read within so many of the first one's is not read with it
_STEPS_WITHOUT_CHOICE = 50


@dataclasses.dataclass
class TrainingLoaderFinder:
    """Finds the loaders to search: the `wanted` ones, the config's, or those whose batches `backward()` follows."""

    config: Config
    loaders: ScriptLoaders
    meter: Meter
    wanted: LoaderGroup | None
    may_shorten: bool
    _backwards: dict[str, int] = dataclasses.field(default_factory=dict)  # at the first batch of each loader's pass
    _began: dict[str, float] = dataclasses.field(default_factory=dict)
    _counts: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)  # when a loader first qualified

    def expects(self, feed: Feed, passes: int) -> bool:
        """Whether this pass is known to be the wanted one, so that it need not start with the script's settings."""
        loader_group = self.wanted
        if (
            loader_group is None
            or loader_group.skip is None
            or feed.name not in (each.name for each in loader_group.loaders)
        ):
            return False
        return passes > (loader_group.skip if feed.name == loader_group.loaders[0].name else 0)

    def seconds_since_first(self, feed: Feed) -> float:
        """Return the time since this loader's first pass began."""
        return self.meter.clock() - self._began.get(feed.name, self.meter.clock())

    def look(self, epoch: FeedIterator) -> list[Feed] | None:
        """Return the feeds to search once they are known, the longest first. Call it before each batch."""
        feed = epoch.feed
        if self.wanted and self.wanted.skip is not None:
            feeds = [self.loaders.feeds.get(each.name) for each in self.wanted.loaders]
            ready = [each for each in feeds if each and each.current and self.expects(each, each.passes)]
            return ready if ready == feeds and feed in ready else None
        if feed.name not in self._counts and self._qualifies(epoch):
            self._counts[feed.name] = {name: each.batches for name, each in self.loaders.feeds.items()}
        if (counts := self._counts.get(feed.name)) is None:
            return None
        others = [each for each in self.loaders.feeds.values() if each.current and each is not feed]
        alongside = [each for each in others if each.batches > counts.get(each.name, 0)]
        if alongside != others and feed.batches < counts[feed.name] + _COMPANION_BATCHES:
            return None
        return sorted([feed, *alongside], key=lambda each: -((each.current and each.current.length) or 2**62))

    def _qualifies(self, epoch: FeedIterator) -> bool:
        """Whether this pass has shown that it is training."""
        name, init = epoch.feed.name, epoch.loader.worker_init_fn
        self._began.setdefault(name, epoch.began)
        if not epoch.count:  # a script may look at one batch before it trains
            self._backwards[name] = self.meter.backwards
            return False
        if isinstance(init, WorkerInit) and not init.train:
            return False
        if self.wanted and name not in (each.name for each in self.wanted.loaders):
            return False
        if self.config.train_loader:
            return name == self.loaders.registry.find(self.config.train_loader)
        if self.meter.backwards > self._backwards.get(name, 0):
            return True
        is_overdue = self.meter.clock() - self._began[name] > UNFED_SECONDS and torch.is_grad_enabled()
        return is_overdue and (isinstance(init, WorkerInit) or shuffles(epoch.loader)) and self._is_all_it_does(epoch)

    def _is_all_it_does(self, epoch: FeedIterator) -> bool:
        """Whether a pass without gradients is all that the script does, and not a step before training.

        The way to tell is to see what follows it. So a short pass is waited for, and a long one is ended early.
        """
        if epoch.feed.passes >= _PASSES_WITHOUT_TRAINING or epoch.length is None:
            return True
        if (epoch.length - epoch.count) * (self.meter.clock() - epoch.began) / epoch.count < _WORTH_WAITING:
            return False
        if self.may_shorten and not self.config.writable:  # there, what a short pass gave could be kept for real
            epoch.limit = epoch.count
            return False
        return True

    def require_choice(self, *, ending: bool) -> None:
        """Raise ConfigError if the config's `train_loader` has not turned up by now."""
        choice = self.config.train_loader
        is_overdue = ending or self.meter.backwards > _STEPS_WITHOUT_CHOICE
        if choice and self.loaders.registry.ids and not self.wanted and is_overdue:
            listing = "; ".join(f"{number}: {each.label}" for number, each in enumerate(self.loaders.registry.ids, 1))
            raise ConfigError(
                f"{self.config.display_path}: train_loader: the script has no loader '{choice}'. It has {listing}."
            )


class EpochSkipper:
    """Gets quickly through the parts of a script's run that are not being measured, and surveys what they hold."""

    def __init__(self, loaders: ScriptLoaders, meter: Meter, may_shorten: bool) -> None:
        self._loaders, self._meter, self._may_shorten = loaders, meter, may_shorten
        self._set_up_seconds = time.time() - psutil.Process().create_time()
        self._spent = 0.0  # on passes over other loaders
        self.trained_on = ""  # the loader whose batch the last backward() followed
        self.fed_at = 0.0  # when the selected loaders last gave a batch
        self.since: tuple[int, dict[str, int]] | None = (
            None  # the log's length and each loader's passes, once loaders are selected
        )

    def note_selected(self) -> None:
        """Note that the search has found its first loaders. A survey covers what follows."""
        passes = {name: feed.passes for name, feed in self._loaders.feeds.items()}
        self.since = self.since or (len(self._meter.events), passes)

    def note_end(self, epoch: FeedIterator) -> None:
        """Note the end of a pass over other loaders."""
        self._spent += self._meter.clock() - epoch.began if self.since else 0.0

    def has_had_enough(self, epoch: FeedIterator, selection: SelectLoaders) -> bool:
        """Whether a pass over other loaders should end now. None does before training, or inside a selected pass."""
        if not (self._may_shorten and epoch.length and (self.since or self._meter.backwards)):
            return False
        if epoch.feed.name in (*selection.spared, *(each.name for each in selection.loader_group.loaders)):
            return False
        if not (PEEK_BATCHES <= epoch.count < epoch.length and self.fed_at < epoch.began):
            return False
        if world_size() > 1 or self.trained_on == epoch.feed.name:  # ranks must stop together, so not by the clock
            return True
        # A script may crash over a short validation. That is risked once such passes cost more than starting again.
        spent = self._spent + self._meter.clock() - epoch.began
        return spent > 2 * self._set_up_seconds and epoch.count <= epoch.length / 2

    def survey(self, request: Request, group: FeedGroup) -> Answer:
        """Answer a `survey` request: switch to its settings, wait for the next epoch, and describe the other loaders.

        It is a generator that yields at each batch. With the request's `shorten`, it cuts the pass short where it may.
        """
        request.settings.apply_threads()
        group.switch(request.settings)
        lead = group.lead
        if goes_on := not request.shorten or bool(self._may_shorten and self._loaders.seen[lead.name][1]):
            while not group.ending and not (
                lead.current and lead.current.count >= (PEEK_BATCHES if request.shorten else 0)
            ):
                yield
            if request.shorten and lead.current:
                lead.current.limit = lead.current.count
            passes = lead.passes
            while not group.ending and lead.passes == passes:
                yield
        return Record(request, survey=self._make_survey(group, goes_on))

    def _make_survey(self, group: FeedGroup, went_on: bool) -> EpochSurvey:
        """Sum up the other loaders that the script read after the training loader's pass, and its other time."""
        assert self.since
        events, before = self._meter.events[self.since[0] :], self.since[1]
        groups = [
            dataclasses.replace(loader_group, skip=before.get(loader_group.loaders[0].name, 0))
            for loader_group in other_loader_groups(events, group.names, self._loaders.seen)
        ]
        measured = {*group.names, *(each.name for loader_group in groups for each in loader_group.loaders)}
        read = collections.Counter(event.loader for event in events if event.samples)
        others = (name for name in self._loaders.feeds if name not in measured)
        return EpochSurvey(
            tuple(groups),
            seconds_between_epochs(events, group.names) if went_on else 0.0,  # an earlier gap holds the search's work
            tuple(name for name in others if read[name] > PEEK_BATCHES or not LoaderId.parse(name).has_gradients),
            went_on or group.lead.passes > before[group.lead.name],
        )


def has_ranks() -> bool:
    """Whether the script has set up a process group of several ranks."""
    return machine.process_group() is not None and machine.world_size() > 1
