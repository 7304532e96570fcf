"""Tell which of a script's loaders the search is about."""

import dataclasses

import torch

from autotune.config import Config
from autotune.errors import ConfigError
from autotune.measure.feed import Epoch, Feed
from autotune.measure.meter import Meter
from autotune.measure.names import shuffles
from autotune.records import Stage
from autotune.runners.inside.loaders import Loaders
from autotune.threads import WorkerInit

PATIENCE = 5.0  # seconds of training with no loader in sight, or of a shuffled loader with no training
_WORTH_WAITING = 15.0  # seconds that are left of a pass before training
_PASSES_WITHOUT_TRAINING = 4  # a mean and a deviation take two
_COMPANION_BATCHES = 8  # a loader that is not read within so many of the first one's is not read with it
_STEPS_WITHOUT_CHOICE = 50


@dataclasses.dataclass
class Finder:
    """Looks for the `wanted` stage, else the config's choice, else the loaders whose batches backward() follows."""

    config: Config
    loaders: Loaders
    meter: Meter
    wanted: Stage | None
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

    def look(self, epoch: Epoch) -> list[Feed] | None:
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

    def _qualifies(self, epoch: Epoch) -> bool:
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
        is_overdue = self.meter.clock() - self._began[name] > PATIENCE and torch.is_grad_enabled()
        return is_overdue and (isinstance(init, WorkerInit) or shuffles(epoch.loader)) and self._is_all_it_does(epoch)

    def _is_all_it_does(self, epoch: Epoch) -> bool:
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
