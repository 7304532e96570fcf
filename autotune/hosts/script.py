"""The host of an unmodified script: put a feed in the place of each loader, and answer the driver from inside them."""

import atexit
import contextlib
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from autotune.config.environment import launch_info
from autotune.config.errors import ConfigError
from autotune.config.knobs import KNOBS
from autotune.config.settings import WorkerInit
from autotune.config.threads import set_process_threads
from autotune.config.train_config import load_config
from autotune.hosts.channel import NO_LOADER, DriverConnection, RankChannel
from autotune.hosts.factories import sample_counter, seed_for_choices, stated_knobs
from autotune.hosts.handler import Answer, RequestHandler
from autotune.hosts.messages import SelectLoaders
from autotune.hosts.script_loaders import (
    RESTARTS_FOR_EACH_BATCH,
    UNFED_SECONDS,
    EpochSkipper,
    ScriptLoaders,
    TrainingLoaderFinder,
    has_ranks,
)
from autotune.loading.boosts import check_all_for_shortages, set_cache_limit
from autotune.loading.hooks import Layer, in_training_process, register
from autotune.measure.failures import failure_from
from autotune.measure.feed import Feed, FeedContext, FeedIterator
from autotune.measure.feed_group import FeedGroup
from autotune.measure.growth import WeakBatch
from autotune.measure.records import LoaderGroup, LoaderUse, Request
from autotune.measure.timeline import Meter
from autotune.profiles.resolver import asked_in_search


class _RequestServer:
    """Works on the driver's requests, a little each time that the script's loop asks for a batch."""

    def __init__(
        self,
        channel: RankChannel,
        survey: Callable[[Request, FeedGroup], Answer],
        reselect: Callable[[SelectLoaders], None],
    ) -> None:
        self.channel, self._survey, self._reselect = channel, survey, reselect
        self.handler: RequestHandler | None = None
        self._answer: Answer | None = None
        self.lock = threading.RLock()  # a loader may be read on a thread of its own

    def attach(self, handler: RequestHandler) -> None:
        """Make requests be about the handler's loaders, and describe those to the driver."""
        self.handler, self.channel.turns = handler, 0
        if self.channel.world == 1:
            handler.group.stop()
        self.channel.post(dataclasses.replace(handler.group.workload(), has_loading_state=handler.has_loading_state))

    def turn(self, *, leads: bool, error: Exception | None = None) -> None:
        """Do the next part of the work, as the loop is about to start a pass or take a batch.

        `leads` says that it asks the first selected loader. Only then does a new request begin. `error` is what loading
        has just raised.
        """
        with self.lock:
            if not (handler := self.handler):
                return
            handler.group.asking = leads
            if self._answer:
                self._resume(handler, error)
            elif error:
                raise error
            while leads and not self._answer:
                if (message := self.channel.next(idle=handler.group.idle)) is None:
                    return
                if isinstance(message, SelectLoaders):
                    self.handler = None
                    self._reselect(message)
                    return
                self._answer = (
                    self._survey(message, handler.group) if message.kind == "survey" else handler.answer(message)
                )
                self._resume(handler, None)
            if leads:
                self.channel.turns += 1

    def _resume(self, handler: RequestHandler, error: Exception | None) -> None:
        """Let the request's generator go on after a batch or an error, and post its answer if it has one."""
        assert self._answer
        try:
            self._answer.throw(error) if error else next(self._answer)
        except StopIteration as done:
            self._answer = None
            self.channel.post(done.value)
            if self.channel.world == 1:
                handler.group.stop()


_UNFED_STEPS = 10

_meter = Meter()
_thread = threading.local()  # `inside`: this thread is in autotune's code, whose loaders are torch's own


class _Script:
    """The state of the search in one process of the script."""

    def __init__(self) -> None:
        self._connection = connection = DriverConnection()
        self._config = load_config(connection.launch.config)
        set_cache_limit(self._config.cache_limit)
        check_all_for_shortages(repairs="handover" in self._config.allowed_boosts)
        self._context = FeedContext(
            _meter,
            connection.heartbeat,
            sample_counter(self._config),
            connection.setup.samples_read,
            connection.loading,
        )
        self._selection, self._may_shorten = selection, may_shorten = (
            connection.setup.selection,
            connection.setup.may_shorten,
        )
        self._loaders = ScriptLoaders(self._context, watch_loading_state=selection is None)
        self._finder = TrainingLoaderFinder(
            self._config, self._loaders, _meter, selection.loader_group if selection else None, may_shorten
        )
        self._skipper = EpochSkipper(self._loaders, _meter, may_shorten)
        self._server: _RequestServer | None = None
        self._last = "", _meter.clock(), 0  # the last batch's loader, its time, and the count of backwards then
        self._phase, self._between = "running", False
        self._last_batch = WeakBatch(None)  # the last one before the loaders were selected
        self._skipped: dict[str, tuple[int, float]] = {}  # each loader's batches and seconds before the first step
        self._previous_hook, sys.excepthook = sys.excepthook, self._on_exception
        atexit.register(self._on_exit)

    @property
    def _group(self) -> FeedGroup | None:
        return self._server.handler.group if self._server and self._server.handler else None

    def begin(self, loader: Any) -> FeedIterator:
        """Start a pass over one of the script's loaders."""
        feed = self._loaders.feed_of(loader, self._selection.settled if self._selection else {})
        if self._loaders.restarts_for_each_batch(feed):
            self._connection.fail(RESTARTS_FOR_EACH_BATCH)
        if self._server and (group := self._group):
            self._server.turn(leads=feed is group.lead)
        epoch = self._loaders.begin(feed)
        try:
            if self._group or not self._finder.expects(feed, feed.passes):
                epoch.start()
        except Exception as error:
            if not (self._server and self._group and feed in self._group.feeds):
                raise
            self._server.turn(leads=False, error=error)
        return epoch

    def next(self, epoch: FeedIterator) -> Any:
        """Return a pass's next batch, after any work on the driver's requests that is due."""
        feed, group, error = epoch.feed, self._group, None
        leads = group is not None and feed is group.lead
        if not group and not self._sits_out and (feeds := self._finder.look(epoch)):
            group, leads = self._select(feeds), True
        while True:
            if self._server and (leads or error):
                self._server.turn(leads=True, error=error)
                group = self._group
            is_selected = group is not None and feed in group.feeds
            if not is_selected and self._selection and self._skipper.has_had_enough(epoch, self._selection):
                epoch.limit = epoch.count
            try:
                batch = next(epoch)
            except StopIteration:
                feed.ends += 1
                if not is_selected:
                    self._skipper.note_end(epoch)
                self._report_between_passes()
                raise
            except Exception as raised:
                if not is_selected:
                    raise
                error = raised
                continue
            self._last = feed.name, _meter.clock(), _meter.backwards
            if not self._selection:
                self._last_batch = WeakBatch(batch)
                if not _meter.backwards:
                    self._skipped[feed.name] = feed.batches - 1, self._finder.seconds_since_first(feed)
            if is_selected:
                self._skipper.fed_at = self._last[1]
                if self._between:
                    self._set_phase(self._phase)
            return batch

    def _set_phase(self, phase: str) -> None:
        self._phase, self._between = phase, False
        self._connection.set_phase(phase)

    def _report_between_passes(self) -> None:
        """Tell the watchdog that the script is between two passes, where it may take long."""
        if self._server and not self._between:
            self._between = True
            self._connection.set_phase("between passes")

    @property
    def _sits_out(self) -> bool:
        """Whether this rank reads no loader of its own."""
        return self._server is not None and self._skipper.since is None

    def _get_server(self) -> _RequestServer:
        self._server = self._server or _RequestServer(
            RankChannel(self._connection), self._skipper.survey, self._reselect
        )
        return self._server

    def _select(self, feeds: list[Feed]) -> FeedGroup:
        """Make these feeds the ones that the search is about."""
        config, lead = self._config, feeds[0]
        trains, infos = _meter.backwards > 0, tuple(self._loaders.seen[feed.name][0] for feed in feeds)
        use = LoaderUse(*self._skipped.get(lead.name, (0, 0.0)), *self._last_batch.cycle_growth())
        found = LoaderGroup(infos, trains, lead.passes - 1, use=use if trains else LoaderUse())
        loader_group = self._selection.loader_group if self._selection else found
        tunable = set(KNOBS)
        if len(feeds) > 1 or not (config.has_placeholder("batch_size") or asked_in_search.is_set()):
            tunable.discard("batch_size")
        is_first = not (self._selection and self._selection.settled)
        if not is_first and isinstance(lead.loader.worker_init_fn, WorkerInit):
            tunable.clear()  # load_tuned_loader() gives it the training loader's settings
        group = FeedGroup(feeds, loader_group, tunable, stated_knobs(config) if is_first else {})
        if is_first:
            lead.postponed = self._context.samples_read
        server = self._get_server()
        self._skipper.note_selected()
        self._selection = self._selection or SelectLoaders(loader_group)
        may_shorten = self._may_shorten and server.channel.world == 1 and (is_first or loader_group.trains)
        handler = RequestHandler(group, _meter, self._set_phase, may_shorten=may_shorten)
        handler.has_loading_state = self._loaders.have_loading_state(feeds)
        server.attach(handler)
        return group

    def _reselect(self, selection: SelectLoaders) -> None:
        """Let go of the selected loaders, and look for the ones that the driver now wants."""
        self._selection, self._finder.wanted, self._skipper.fed_at = selection, selection.loader_group, 0.0
        for name, feed in self._loaders.feeds.items():
            feed.switch(selection.settled.get(name))
        self._report_between_passes()

    def on_backward(self) -> None:
        """Note a training step. A script that trains for long without any loader is reported."""
        name, since, backwards = self._last
        self._skipper.trained_on = name
        if self._server:
            # The thread that reads the loader may not be the one that computes.
            if (threads := self._server.channel.threads) and threads != torch.get_num_threads():
                set_process_threads(threads)
            if self._sits_out:
                self._connection.heartbeat.beat()
            return
        self._connection.heartbeat.beat()
        self._require_choice(ending=False)
        if backwards == _meter.backwards - 1:  # a first step may take long, so the time counts from its end
            self._last = name, (since := _meter.clock()), backwards
        is_unfed = _meter.clock() - since > UNFED_SECONDS and _meter.backwards - backwards >= _UNFED_STEPS
        if has_ranks() and (is_unfed or self._loaders.are_begun_but_unread()):
            self._get_server().channel.sit_out()
        elif is_unfed:
            self._connection.fail(NO_LOADER)

    def _require_choice(self, *, ending: bool) -> None:
        """Report a failure to the driver if the config's `train_loader` has not turned up by now."""
        try:
            self._finder.require_choice(ending=ending)
        except ConfigError as error:
            self._connection.fail(failure_from(error, "setup"))

    def _on_exception(self, kind: Any, error: BaseException, trace: Any) -> None:
        self._previous_hook(kind, error, trace)
        self._connection.fail(failure_from(error, "step" if self._server or _meter.backwards else "setup"))

    def _on_exit(self) -> None:
        """Answer what can still be answered as the script ends."""
        _thread.inside = True
        if self._server and (group := self._group):
            group.ending = True
            self._connection.send("passes", group.lead.passes)
            if self._server.lock.acquire(timeout=1):
                self._server.turn(leads=False)  # what ran to the script's last batch can still be answered
                self._server.channel.flush()
        elif not self._server:
            self._require_choice(ending=True)
            self._connection.send("busiest", self._loaders.busiest())


_script = functools.cache(_Script)


class _ScriptIterator:
    """The iterator that the script gets in place of torch's."""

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
    """Handle `iter(loader)` in a searched script. A nested call, by autotune itself, goes straight to torch."""
    if getattr(_thread, "inside", False):
        return real()
    _thread.inside = True
    try:
        return _ScriptIterator(_script().begin(loader))
    finally:
        _thread.inside = False


def _on_backward() -> None:
    if in_training_process():
        _script().on_backward()


_watching = contextlib.ExitStack()  # for the life of the process


def install_search() -> None:
    """Hook this process's loaders and steps for the search."""
    seed_for_choices(load_config(launch_info().config), 0)
    register(Layer.SEARCH, _iterate)
    _watching.enter_context(_meter.watching(_on_backward))
