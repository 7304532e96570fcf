"""In a search: put a feed in the place of each of a script's loaders, and serve the driver from them."""

import atexit
import collections
import contextlib
import dataclasses
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import torch

from autotune import loader as training
from autotune.config import load_config
from autotune.engines.kinds import in_training_process, replace_iterators
from autotune.errors import ConfigError
from autotune.knobs import KNOBS
from autotune.measure import state, survey
from autotune.measure.bench import Answer, Bench
from autotune.measure.failures import failure_from
from autotune.measure.feed import Epoch, Feed, Source
from autotune.measure.group import Group
from autotune.measure.meter import Meter
from autotune.measure.names import WITHOUT_GRADIENTS, Names
from autotune.records import Failure, Record, Request, Signs, Stage, Survey
from autotune.runners.inside.factories import sample_counter, stated_knobs
from autotune.runners.inside.finder import PATIENCE, Finder
from autotune.runners.inside.line import NO_LOADER, Line, world_size
from autotune.runners.inside.link import Link
from autotune.runners.inside.serving import Serving
from autotune.runners.messages import Focus
from autotune.threads import WorkerInit, set_process_threads

_GLIMPSE = 3  # batches of a pass that is cut short
_RESTARTS = 3  # passes of one batch in a row, which show that it is a habit
_RESTARTING = (
    "the script starts its loader anew for every batch, as next(iter(loader)) does. That starts the workers and "
    "shuffles at each step, and no setting can mend it. Make the iterator once, outside the loop"
)

_meter = Meter()
_thread = threading.local()  # `inside`: this thread is in autotune's code, whose loaders are torch's own


class _Script:
    """What is known of the script that this process runs."""

    def __init__(self) -> None:
        self._link = link = Link()
        self._config = load_config(link.orders.config)
        self._source = Source(_meter, link.workspace, sample_counter(self._config), drawn=link.start.drawn)
        self._names, self._feeds = Names(), dict[str, Feed]()
        self._seen: dict[str, tuple[Signs, int | None]] = {}
        self._traces: dict[str, object] = {}
        self._focus, self._may_shorten = link.start.focus, link.start.may_shorten
        self._finder = Finder(
            self._config,
            self._names,
            self._feeds,
            _meter,
            self._focus.stage if self._focus else None,
            self._may_shorten,
        )
        self._serving: Serving | None = None
        self._taken: tuple[int, dict[str, int]] | None = None  # the log's length then, and each loader's passes
        self._fed_at = 0.0  # when the stage in focus last gave a batch
        self._unfed = _meter.clock(), 0  # the time and the count of backwards, at the last batch of any loader
        self._last = self._trained_on = ""  # the loader of the last batch, and of the last one before a backward()
        self._set_up_seconds, self._passing = time.time() - psutil.Process().create_time(), 0.0
        self._habits: dict[str, tuple[int, int, int]] = {}
        self._phase, self._between = "running", False
        self._previous_hook, sys.excepthook = sys.excepthook, self._on_exception
        atexit.register(self._on_exit)

    @property
    def _group(self) -> Group | None:
        return self._serving.bench.group if self._serving and self._serving.bench else None

    def begin(self, loader: Any) -> Epoch:
        signs = self._names.of(loader, lambda name: self._feeds[name].current is not None)
        if not (feed := self._feeds.get(signs.name)):
            feed = self._feeds[signs.name] = Feed(signs.name, self._source)
            feed.switch(self._focus.settled.get(feed.name) if self._focus else None)
        feed.bind(loader)
        self._notice_restarts(feed)
        if self._serving and (group := self._group):
            self._serving.turn(leads=feed is group.lead)
        is_expected = not self._group and self._finder.expects(feed, feed.passes + 1)
        if not loader.num_workers and not self._link.start.focus and feed.name not in self._traces:
            self._traces[feed.name] = state.trace(loader)
        epoch = feed.begin(idle=True)
        self._seen[feed.name] = signs, epoch.length
        try:
            if not is_expected:
                epoch.start()
        except Exception as error:
            if not (self._serving and self._group and feed in self._group.feeds):
                raise
            self._serving.turn(leads=False, error=error)
        return epoch

    def next(self, epoch: Epoch) -> Any:
        feed, group, error = epoch.feed, self._group, None
        leads = group is not None and feed is group.lead
        if not group and not self._sits_out and (feeds := self._finder.look(epoch)):
            group, leads = self._take(feeds), True
        while True:
            if self._serving and (leads or error):
                self._serving.turn(leads=True, error=error)
                group = self._group
            in_focus = group is not None and feed in group.feeds
            if not in_focus and self._passes_by(epoch):
                epoch.limit = epoch.count
            try:
                batch = next(epoch)
            except StopIteration:
                self._passing += 0.0 if in_focus or not self._taken else _meter.clock() - epoch.began
                self._pause()
                raise
            except Exception as raised:
                if not in_focus:
                    raise
                error = raised
                continue
            self._unfed, self._last = (_meter.clock(), _meter.backwards), feed.name
            if in_focus:
                self._fed_at = self._unfed[0]
                if self._between:
                    self._tell(self._phase)
            return batch

    def _tell(self, phase: str) -> None:
        self._phase, self._between = phase, False
        self._link.tell(phase)

    def _pause(self) -> None:
        if self._serving and not self._between:
            self._between = True
            self._link.tell("between passes")

    @property
    def _sits_out(self) -> bool:
        return self._serving is not None and self._taken is None

    def _serve(self) -> Serving:
        self._serving = self._serving or Serving(Line(self._link), self._survey, self._refocus)
        return self._serving

    def _take(self, feeds: list[Feed]) -> Group:
        config, lead = self._config, feeds[0]
        found = Stage(tuple(self._seen[feed.name][0] for feed in feeds), _meter.backwards > 0, lead.passes - 1)
        stage = self._focus.stage if self._focus else found
        tunable = set(KNOBS)
        if len(feeds) > 1 or not (config.has_placeholder("batch_size") or training.consulted):
            tunable.discard("batch_size")
        is_first = not (self._focus and self._focus.settled)
        if not is_first and isinstance(lead.loader.worker_init_fn, WorkerInit):
            tunable.clear()  # load_tuned_loader() gives it the first stage's settings
        group = Group(feeds, stage, tunable, stated_knobs(config) if is_first else {})
        if is_first:
            lead.postponed = self._source.drawn
        serving = self._serve()
        self._taken = self._taken or (len(_meter.events), {name: each.passes for name, each in self._feeds.items()})
        self._focus = self._focus or Focus(stage)
        may_shorten = self._may_shorten and serving.line.world == 1 and (is_first or stage.trains)
        bench = Bench(group, _meter, self._tell, may_shorten=may_shorten)
        bench.traced = any(self._traces[f.name] != state.trace(f.loader) for f in feeds if f.name in self._traces)
        serving.attach(bench)
        return group

    def _refocus(self, focus: Focus) -> None:
        self._focus, self._finder.wanted, self._fed_at = focus, focus.stage, 0.0
        for name, feed in self._feeds.items():
            feed.switch(focus.settled.get(name))
        self._pause()

    def _passes_by(self, epoch: Epoch) -> bool:
        """Whether a pass outside the focus has gone on long enough."""
        focus = self._focus
        if not (focus and self._may_shorten and epoch.length and (self._taken or _meter.backwards)):
            return False
        if epoch.feed.name in (*focus.spared, *(each.name for each in focus.stage.loaders)):
            return False
        if not (_GLIMPSE <= epoch.count < epoch.length and self._fed_at < epoch.began):
            return False
        if world_size() > 1 or self._trained_on == epoch.feed.name:  # ranks must stop together, so not by the clock
            return True
        # A script may crash over a short validation. That is risked once such passes cost more than starting again.
        spent = self._passing + _meter.clock() - epoch.began
        return spent > 2 * self._set_up_seconds and epoch.count <= epoch.length / 2

    def _survey(self, request: Request) -> Answer:
        group = self._group
        assert group and self._taken
        request.settings.apply_threads()
        group.switch(request.settings)
        lead = group.lead
        is_complete = not request.shorten or bool(self._may_shorten and self._seen[lead.name][1])
        while (
            is_complete and not group.ending and not (lead.current and lead.current.count >= _GLIMPSE * request.shorten)
        ):
            yield
        if is_complete and request.shorten and lead.current:
            lead.current.limit = lead.current.count
        passes = lead.passes
        while is_complete and not group.ending and lead.passes == passes:
            yield
        start, before = self._taken
        events = _meter.events[start:]
        stages = [
            dataclasses.replace(stage, skip=before.get(stage.loaders[0].name, 0))
            for stage in survey.other_stages(events, group.names, self._seen)
        ]
        measured = {*group.names, *(each.name for stage in stages for each in stage.loaders)}
        read = collections.Counter(event.loader for event in events if event.samples)
        unmeasured = [name for name in self._feeds if read[name] > _GLIMPSE or WITHOUT_GRADIENTS in name]
        rest = survey.between_epochs(events, group.names) * is_complete
        is_complete |= lead.passes > before.get(lead.name, 0) > 0  # a trial has been there
        found = Survey(tuple(stages), rest, tuple(name for name in unmeasured if name not in measured), is_complete)
        return Record(request, survey=found)

    def _notice_restarts(self, feed: Feed) -> None:
        batches, backwards, streak = self._habits.get(feed.name, (0, _meter.backwards, 0))
        is_step = feed.batches - batches == 1 and 0 < _meter.backwards - backwards <= _RESTARTS
        streak = streak + 1 if is_step and self._seen[feed.name][1] != 1 else 0
        self._habits[feed.name] = feed.batches, _meter.backwards, streak
        if streak == _RESTARTS:
            self._link.fail(Failure("error", _RESTARTING, where="setup"))

    def on_backward(self) -> None:
        self._trained_on = self._last
        if self._serving:
            # The thread that reads the loader may not be the one that computes.
            if (threads := self._serving.line.threads) and threads != torch.get_num_threads():
                set_process_threads(threads)
            if self._sits_out:
                self._link.workspace.pulse()
            return
        self._link.workspace.pulse()
        self._require_choice(ending=False)
        since, backwards = self._unfed
        if backwards == _meter.backwards - 1:
            self._unfed = since, backwards = _meter.clock(), backwards
        is_unfed = _meter.clock() - since > PATIENCE and _meter.backwards - backwards >= 10
        is_handed = any(feed.current for feed in self._feeds.values()) and not any(
            feed.batches for feed in self._feeds.values()
        )
        if world_size() > 1 and (is_unfed or is_handed):
            self._serve().line.sit_out()
        elif is_unfed:
            self._link.fail(NO_LOADER)

    def _require_choice(self, *, ending: bool) -> None:
        try:
            self._finder.require_choice(ending=ending)
        except ConfigError as error:
            self._link.fail(failure_from(error, "setup"))

    def _on_exception(self, kind: Any, error: BaseException, trace: Any) -> None:
        self._previous_hook(kind, error, trace)
        self._link.fail(failure_from(error, "step" if self._serving or _meter.backwards else "setup"))

    def _on_exit(self) -> None:
        _thread.inside = True
        if self._serving and (group := self._group):
            group.ending = True
            self._link.send("passes", group.lead.passes)
            if self._serving.lock.acquire(timeout=1):
                self._serving.turn(leads=False)  # what ran to the script's last batch can still be answered
                self._serving.line.flush()
        elif not self._serving and self._feeds:
            self._require_choice(ending=True)
            busiest = max(self._feeds.values(), key=lambda feed: feed.batches * (WITHOUT_GRADIENTS not in feed.name))
            if busiest.batches:
                self._link.send("candidate", Stage((self._seen[busiest.name][0],), trains=False))


_script = functools.cache(_Script)


class _Batches:
    """The iterator that the script gets."""

    def __init__(self, epoch: Epoch) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        return self

    def __len__(self) -> int:
        return len(self._epoch.loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not (engine := self._epoch.engine):
            raise AttributeError(name)
        return getattr(engine.iterator, name)

    def __next__(self) -> Any:
        outer, _thread.inside = getattr(_thread, "inside", False), True
        try:
            return _script().next(self._epoch)
        finally:
            _thread.inside = outer


def _iterate(loader: Any, real: Callable[[], Any]) -> Any:
    if getattr(_thread, "inside", False):
        return real()
    _thread.inside = True
    try:
        return _Batches(_script().begin(loader))
    finally:
        _thread.inside = False


def _on_backward() -> None:
    if in_training_process():
        _script().on_backward()


_watching = contextlib.ExitStack()  # for the life of the process


def install() -> None:
    replace_iterators(_iterate)
    _watching.enter_context(_meter.watching(_on_backward))
