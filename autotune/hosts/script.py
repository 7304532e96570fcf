"""Answer the driver underneath a script's own loop, each time that the loop comes for a batch."""

import atexit
import contextlib
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from autotune.api import consulted
from autotune.config.environment import launch_info
from autotune.config.errors import ConfigError
from autotune.config.knobs import KNOBS
from autotune.config.threads import WorkerInit, set_process_threads
from autotune.config.train_config import load_config
from autotune.hosts.channel import NO_LOADER, DriverConnection, RankChannel, process_group_size
from autotune.hosts.factories import sample_counter, seed_for_choices, stated_knobs
from autotune.hosts.handler import Answer, RequestHandler
from autotune.hosts.messages import SelectLoaders
from autotune.hosts.script_loaders import RESTARTING, UNFED_SECONDS, EpochSkipper, ScriptLoaders, TrainingLoaderFinder
from autotune.loading.hooks import in_training_process, replace_iterators
from autotune.measure.failures import failure_from
from autotune.measure.feed import Feed, FeedContext, FeedIterator
from autotune.measure.feed_group import FeedGroup
from autotune.measure.meter import Meter
from autotune.measure.records import LoaderGroup, Request


class _RequestServer:
    def __init__(
        self,
        line: RankChannel,
        survey: Callable[[Request, FeedGroup], Answer],
        refocus: Callable[[SelectLoaders], None],
    ) -> None:
        self.line, self._survey, self._refocus = line, survey, refocus
        self.bench: RequestHandler | None = None
        self._answer: Answer | None = None
        self.lock = threading.RLock()  # a loader may be read on a thread of its own

    def attach(self, bench: RequestHandler) -> None:
        self.bench, self.line.turns = bench, 0
        if self.line.world == 1:
            bench.group.stop()
        self.line.post(dataclasses.replace(bench.group.workload(), traced=bench.traced))

    def turn(self, *, leads: bool, error: Exception | None = None) -> None:
        """The loop is about to start a pass or take a batch: of the stage's first loader, if it `leads`.

        Only then does a request begin. `error` is what loading has just raised.
        """
        with self.lock:
            if not (bench := self.bench):
                return
            bench.group.asking = leads
            if self._answer:
                self._resume(bench, error)
            elif error:
                raise error
            while leads and not self._answer:
                if (message := self.line.next(idle=bench.group.idle)) is None:
                    return
                if isinstance(message, SelectLoaders):
                    self.bench = None
                    self._refocus(message)
                    return
                self._answer = self._survey(message, bench.group) if message.kind == "survey" else bench.answer(message)
                self._resume(bench, None)
            self.line.turns += leads

    def _resume(self, bench: RequestHandler, error: Exception | None) -> None:
        assert self._answer
        try:
            self._answer.throw(error) if error else next(self._answer)
        except StopIteration as done:
            self._answer = None
            self.line.post(done.value)
            if self.line.world == 1:
                bench.group.stop()


_UNFED_STEPS = 10

_meter = Meter()
_thread = threading.local()  # `inside`: this thread is in autotune's code, whose loaders are torch's own


class _Script:
    """What is known of the script that this process runs."""

    def __init__(self) -> None:
        self._link = link = DriverConnection()
        self._config = load_config(link.orders.config)
        self._source = FeedContext(_meter, link.workspace, sample_counter(self._config), drawn=link.start.drawn)
        self._focus, self._may_shorten = focus, may_shorten = link.start.focus, link.start.may_shorten
        self._loaders = ScriptLoaders(self._source, watch_traces=focus is None)
        self._finder = TrainingLoaderFinder(
            self._config, self._loaders, _meter, focus.stage if focus else None, may_shorten
        )
        self._passing = EpochSkipper(self._loaders, _meter, may_shorten)
        self._serving: _RequestServer | None = None
        self._last = "", _meter.clock(), 0  # the last batch's loader, its time, and the count of backwards then
        self._phase, self._between = "running", False
        self._previous_hook, sys.excepthook = sys.excepthook, self._on_exception
        atexit.register(self._on_exit)

    @property
    def _group(self) -> FeedGroup | None:
        return self._serving.bench.group if self._serving and self._serving.bench else None

    def begin(self, loader: Any) -> FeedIterator:
        feed = self._loaders.feed_of(loader, self._focus.settled if self._focus else {})
        if self._loaders.restarts_for_each_batch(feed):
            self._link.fail(RESTARTING)
        if self._serving and (group := self._group):
            self._serving.turn(leads=feed is group.lead)
        epoch = self._loaders.begin(feed)
        try:
            if self._group or not self._finder.expects(feed, feed.passes):
                epoch.start()
        except Exception as error:
            if not (self._serving and self._group and feed in self._group.feeds):
                raise
            self._serving.turn(leads=False, error=error)
        return epoch

    def next(self, epoch: FeedIterator) -> Any:
        feed, group, error = epoch.feed, self._group, None
        leads = group is not None and feed is group.lead
        if not group and not self._sits_out and (feeds := self._finder.look(epoch)):
            group, leads = self._take(feeds), True
        while True:
            if self._serving and (leads or error):
                self._serving.turn(leads=True, error=error)
                group = self._group
            in_focus = group is not None and feed in group.feeds
            if not in_focus and self._focus and self._passing.has_had_enough(epoch, self._focus):
                epoch.limit = epoch.count
            try:
                batch = next(epoch)
            except StopIteration:
                if not in_focus:
                    self._passing.note_end(epoch)
                self._pause()
                raise
            except Exception as raised:
                if not in_focus:
                    raise
                error = raised
                continue
            self._last = feed.name, _meter.clock(), _meter.backwards
            if in_focus:
                self._passing.fed_at = self._last[1]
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
        return self._serving is not None and self._passing.since is None

    def _serve(self) -> _RequestServer:
        self._serving = self._serving or _RequestServer(RankChannel(self._link), self._passing.survey, self._refocus)
        return self._serving

    def _take(self, feeds: list[Feed]) -> FeedGroup:
        config, lead = self._config, feeds[0]
        found = LoaderGroup(
            tuple(self._loaders.seen[feed.name][0] for feed in feeds), _meter.backwards > 0, lead.passes - 1
        )
        stage = self._focus.stage if self._focus else found
        tunable = set(KNOBS)
        if len(feeds) > 1 or not (config.has_placeholder("batch_size") or consulted):
            tunable.discard("batch_size")
        is_first = not (self._focus and self._focus.settled)
        if not is_first and isinstance(lead.loader.worker_init_fn, WorkerInit):
            tunable.clear()  # load_tuned_loader() gives it the first stage's settings
        group = FeedGroup(feeds, stage, tunable, stated_knobs(config) if is_first else {})
        if is_first:
            lead.postponed = self._source.drawn
        serving = self._serve()
        self._passing.note_taken()
        self._focus = self._focus or SelectLoaders(stage)
        may_shorten = self._may_shorten and serving.line.world == 1 and (is_first or stage.trains)
        bench = RequestHandler(group, _meter, self._tell, may_shorten=may_shorten)
        bench.traced = self._loaders.have_left_traces(feeds)
        serving.attach(bench)
        return group

    def _refocus(self, focus: SelectLoaders) -> None:
        self._focus, self._finder.wanted, self._passing.fed_at = focus, focus.stage, 0.0
        for name, feed in self._loaders.feeds.items():
            feed.switch(focus.settled.get(name))
        self._pause()

    def on_backward(self) -> None:
        name, since, backwards = self._last
        self._passing.trained_on = name
        if self._serving:
            # The thread that reads the loader may not be the one that computes.
            if (threads := self._serving.line.threads) and threads != torch.get_num_threads():
                set_process_threads(threads)
            if self._sits_out:
                self._link.workspace.pulse()
            return
        self._link.workspace.pulse()
        self._require_choice(ending=False)
        if backwards == _meter.backwards - 1:  # a first step may take long, so the time counts from its end
            self._last = name, (since := _meter.clock()), backwards
        is_unfed = _meter.clock() - since > UNFED_SECONDS and _meter.backwards - backwards >= _UNFED_STEPS
        if process_group_size() > 1 and (is_unfed or self._loaders.are_begun_but_unread()):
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
        elif not self._serving:
            self._require_choice(ending=True)
            self._link.send("candidate", self._loaders.busiest())


_script = functools.cache(_Script)


class _Batches:
    """The iterator that the script gets."""

    def __init__(self, epoch: FeedIterator) -> None:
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


def install_search() -> None:
    seed_for_choices(load_config(launch_info().config), 0)
    replace_iterators(_iterate)
    _watching.enter_context(_meter.watching(_on_backward))
