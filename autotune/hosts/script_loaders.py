"""A script's loaders, each under its name and with its feed."""

import collections
import dataclasses
import time
from collections.abc import Mapping
from typing import Any

import psutil
import torch

from autotune.config.errors import ConfigError
from autotune.config.settings import Settings
from autotune.config.threads import WorkerInit
from autotune.config.train_config import Config
from autotune.hosts.channel import process_group_size
from autotune.hosts.handler import Answer
from autotune.hosts.messages import SelectLoaders
from autotune.loading.fingerprints import loading_state
from autotune.loading.registry import WITHOUT_GRADIENTS, LoaderRegistry, shuffles
from autotune.measure.feed import Feed, FeedContext, FeedIterator
from autotune.measure.feed_group import FeedGroup
from autotune.measure.meter import Meter
from autotune.measure.records import EpochSurvey, Failure, LoaderGroup, LoaderInfo, Record, Request
from autotune.measure.timeline import other_loader_groups, seconds_between_epochs

_RESTARTS = 3  # passes of one batch in a row, which show that it is a habit
RESTARTING = Failure(
    "error",
    "the script starts its loader anew for every batch, as next(iter(loader)) does. That starts the workers and "
    "shuffles at each step, and no setting can mend it. Make the iterator once, outside the loop",
    where="setup",
)


class ScriptLoaders:
    """With `watch_traces`, it can tell whether loading without workers has left something in this process."""

    def __init__(self, source: FeedContext, *, watch_traces: bool) -> None:
        self._source, self._watch_traces = source, watch_traces
        self.names, self.feeds = LoaderRegistry(), dict[str, Feed]()
        self.seen: dict[str, tuple[LoaderInfo, int | None]] = {}  # with the batches in a pass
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
            self._traces[feed.name] = loading_state(loader)
        return feed

    def begin(self, feed: Feed) -> FeedIterator:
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
        return any(self._traces[feed.name] != loading_state(feed.loader) for feed in feeds if feed.name in self._traces)

    def are_begun_but_unread(self) -> bool:
        """So it is on a rank that gets its batches from another."""
        feeds = self.feeds.values()
        return any(feed.current for feed in feeds) and not any(feed.batches for feed in feeds)

    def busiest(self) -> LoaderGroup | None:
        read = [feed for feed in self.feeds.values() if feed.batches]
        feed = max(read, key=lambda feed: (WITHOUT_GRADIENTS not in feed.name, feed.batches), default=None)
        return LoaderGroup((self.seen[feed.name][0],), trains=False) if feed else None


UNFED_SECONDS = 5.0  # seconds of training with no loader in sight, or of a shuffled loader with no training
_WORTH_WAITING = 15.0  # seconds that are left of a pass before training
_PASSES_WITHOUT_TRAINING = 4  # a mean and a deviation take two
_COMPANION_BATCHES = 8  # a loader that is not read within so many of the first one's is not read with it
_STEPS_WITHOUT_CHOICE = 50


@dataclasses.dataclass
class TrainingLoaderFinder:
    """Looks for the `wanted` stage, else the config's choice, else the loaders whose batches backward() follows."""

    config: Config
    loaders: ScriptLoaders
    meter: Meter
    wanted: LoaderGroup | None
    may_shorten: bool
    _backwards: dict[str, int] = dataclasses.field(default_factory=dict)  # at the first batch of each loader's pass
    _began: dict[str, float] = dataclasses.field(default_factory=dict)
    _counts: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)  # when a loader first qualified

    def expects(self, feed: Feed, passes: int) -> bool:
        """Whether this pass is known to be the one, so that it need not start with the script's own settings."""
        stage = self.wanted
        if stage is None or stage.skip is None or feed.name not in (each.name for each in stage.loaders):
            return False
        return passes > (stage.skip if feed.name == stage.loaders[0].name else 0)

    def look(self, epoch: FeedIterator) -> list[Feed] | None:
        """Called before each batch. Returns the stage's feeds once they are known, the longest first."""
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
            return self.loaders.names.matches(name, self.config.train_loader)
        if self.meter.backwards > self._backwards.get(name, 0):
            return True
        is_overdue = self.meter.clock() - self._began[name] > UNFED_SECONDS and torch.is_grad_enabled()
        return is_overdue and (isinstance(init, WorkerInit) or shuffles(epoch.loader)) and self._is_all_it_does(epoch)

    def _is_all_it_does(self, epoch: FeedIterator) -> bool:
        """A pass without gradients may only come before training. Then the way to tell is to see what follows it."""
        if epoch.feed.passes >= _PASSES_WITHOUT_TRAINING or epoch.length is None:
            return True
        if (epoch.length - epoch.count) * (self.meter.clock() - epoch.began) / epoch.count < _WORTH_WAITING:
            return False
        if self.may_shorten and not self.config.writable:  # there, what a short pass gave could be kept for real
            epoch.limit = epoch.count
            return False
        return True

    def require_choice(self, *, ending: bool) -> None:
        choice = self.config.train_loader
        is_overdue = ending or self.meter.backwards > _STEPS_WITHOUT_CHOICE
        if choice and self.loaders.names.order and not self.wanted and is_overdue:
            listing = "; ".join(f"{number}: {name}" for number, name in enumerate(self.loaders.names.order, 1))
            raise ConfigError(
                f"{self.config.shown}: train_loader: the script has no loader '{choice}'. It has {listing}."
            )


_GLIMPSE = 3  # batches of a pass that is cut short


class EpochSkipper:
    def __init__(self, loaders: ScriptLoaders, meter: Meter, may_shorten: bool) -> None:
        self._loaders, self._meter, self._may_shorten = loaders, meter, may_shorten
        self._set_up_seconds = time.time() - psutil.Process().create_time()
        self._spent = 0.0  # on passes outside the focus
        self.trained_on = ""  # the loader whose batch the last backward() followed
        self.fed_at = 0.0  # when the stage in focus last gave a batch
        self.since: tuple[int, dict[str, int]] | None = None  # the log's length and each loader's passes, once taken

    def note_taken(self) -> None:
        passes = {name: feed.passes for name, feed in self._loaders.feeds.items()}
        self.since = self.since or (len(self._meter.events), passes)

    def note_end(self, epoch: FeedIterator) -> None:
        self._spent += self._meter.clock() - epoch.began if self.since else 0.0

    def has_had_enough(self, epoch: FeedIterator, focus: SelectLoaders) -> bool:
        """Whether a pass outside the focus should end now. None does before training, or while the focus is read."""
        if not (self._may_shorten and epoch.length and (self.since or self._meter.backwards)):
            return False
        if epoch.feed.name in (*focus.spared, *(each.name for each in focus.stage.loaders)):
            return False
        if not (_GLIMPSE <= epoch.count < epoch.length and self.fed_at < epoch.began):
            return False
        if (
            process_group_size() > 1 or self.trained_on == epoch.feed.name
        ):  # ranks must stop together, so not by the clock
            return True
        # A script may crash over a short validation. That is risked once such passes cost more than starting again.
        spent = self._spent + self._meter.clock() - epoch.began
        return spent > 2 * self._set_up_seconds and epoch.count <= epoch.length / 2

    def survey(self, request: Request, group: FeedGroup) -> Answer:
        request.settings.apply_threads()
        group.switch(request.settings)
        lead = group.lead
        if goes_on := not request.shorten or bool(self._may_shorten and self._loaders.seen[lead.name][1]):
            while not group.ending and not (lead.current and lead.current.count >= _GLIMPSE * request.shorten):
                yield
            if request.shorten and lead.current:
                lead.current.limit = lead.current.count
            passes = lead.passes
            while not group.ending and lead.passes == passes:
                yield
        return Record(request, survey=self._surveyed(group, goes_on))

    def _surveyed(self, group: FeedGroup, went_on: bool) -> EpochSurvey:
        assert self.since
        events, before = self._meter.events[self.since[0] :], self.since[1]
        stages = [
            dataclasses.replace(stage, skip=before.get(stage.loaders[0].name, 0))
            for stage in other_loader_groups(events, group.names, self._loaders.seen)
        ]
        measured = {*group.names, *(each.name for stage in stages for each in stage.loaders)}
        read = collections.Counter(event.loader for event in events if event.samples)
        others = (name for name in self._loaders.feeds if name not in measured)
        return EpochSurvey(
            tuple(stages),
            seconds_between_epochs(events, group.names) * went_on,  # an earlier gap may hold the search's own work
            tuple(name for name in others if read[name] > _GLIMPSE or WITHOUT_GRADIENTS in name),
            went_on or group.lead.passes > before[group.lead.name],
        )
