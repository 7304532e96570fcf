"""Get through the parts of a script's run that are not being measured, and say what they hold."""

import collections
import dataclasses
import time

import psutil

from autotune.measure import survey
from autotune.measure.bench import Answer
from autotune.measure.feed import Epoch
from autotune.measure.group import Group
from autotune.measure.meter import Meter
from autotune.measure.names import WITHOUT_GRADIENTS
from autotune.records import Record, Request, Survey
from autotune.runners.inside.line import world_size
from autotune.runners.inside.loaders import Loaders
from autotune.runners.messages import Focus

_GLIMPSE = 3  # batches of a pass that is cut short


class Passing:
    def __init__(self, loaders: Loaders, meter: Meter, may_shorten: bool) -> None:
        self._loaders, self._meter, self._may_shorten = loaders, meter, may_shorten
        self._set_up_seconds = time.time() - psutil.Process().create_time()
        self._spent = 0.0  # on passes outside the focus
        self.trained_on = ""  # the loader whose batch the last backward() followed
        self.fed_at = 0.0  # when the stage in focus last gave a batch
        self.since: tuple[int, dict[str, int]] | None = None  # the log's length and each loader's passes, once taken

    def note_taken(self) -> None:
        passes = {name: feed.passes for name, feed in self._loaders.feeds.items()}
        self.since = self.since or (len(self._meter.events), passes)

    def note_end(self, epoch: Epoch) -> None:
        self._spent += self._meter.clock() - epoch.began if self.since else 0.0

    def has_had_enough(self, epoch: Epoch, focus: Focus) -> bool:
        """Whether a pass outside the focus should end now. None does before training, or while the focus is read."""
        if not (self._may_shorten and epoch.length and (self.since or self._meter.backwards)):
            return False
        if epoch.feed.name in (*focus.spared, *(each.name for each in focus.stage.loaders)):
            return False
        if not (_GLIMPSE <= epoch.count < epoch.length and self.fed_at < epoch.began):
            return False
        if world_size() > 1 or self.trained_on == epoch.feed.name:  # ranks must stop together, so not by the clock
            return True
        # A script may crash over a short validation. That is risked once such passes cost more than starting again.
        spent = self._spent + self._meter.clock() - epoch.began
        return spent > 2 * self._set_up_seconds and epoch.count <= epoch.length / 2

    def survey(self, request: Request, group: Group) -> Answer:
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

    def _surveyed(self, group: Group, went_on: bool) -> Survey:
        assert self.since
        events, before = self._meter.events[self.since[0] :], self.since[1]
        stages = [
            dataclasses.replace(stage, skip=before.get(stage.loaders[0].name, 0))
            for stage in survey.other_stages(events, group.names, self._loaders.seen)
        ]
        measured = {*group.names, *(each.name for stage in stages for each in stage.loaders)}
        read = collections.Counter(event.loader for event in events if event.samples)
        others = (name for name in self._loaders.feeds if name not in measured)
        return Survey(
            tuple(stages),
            survey.between_epochs(events, group.names) * went_on,  # an earlier gap may hold the search's own work
            tuple(name for name in others if read[name] > _GLIMPSE or WITHOUT_GRADIENTS in name),
            went_on or group.lead.passes > before[group.lead.name],
        )
