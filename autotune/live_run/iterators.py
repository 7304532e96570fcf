"""One pass over a live loader. It gives the batches of the script's own loader, whichever engines load them."""

import collections
import contextlib
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from autotune.config.settings import Settings
from autotune.live_run.faults import OwnFault, is_from_a_signal, own_code
from autotune.live_run.feed import LiveFeed, PersistentState, WorkerPool, loading_knobs
from autotune.loading.fingerprints import changed_paths, fingerprint, paths_read_by
from autotune.loading.live_engine import IteratorStandIn, WorkersLost, begin_epoch
from autotune.loading.torch_internals import index_sampler
from autotune.measure.failures import failure_from

_Found = TypeVar("_Found")


class LiveIterator(IteratorStandIn):
    """What `iter(loader)` gives. A subclass fetches the batches."""

    def __init__(self, feed: LiveFeed, loader: Any) -> None:
        self._is_over, self._pid = True, os.getpid()
        self._feed, self._loader, self._lasting = feed, loader, PersistentState.of(loader)
        self._successor: LiveIterator | None = None
        feed.bind(loader)
        own, lasting = feed.own, self._lasting
        if (earlier := lasting.open_pass()) is not None:
            earlier.give_way(self)
        lasting.open_pass = weakref.ref(self)
        self._items, self._seed = begin_epoch(loader, bool(own.num_workers), lasting.seed)
        if own.persistent_workers:
            lasting.seed, lasting.passes = self._seed, lasting.passes + 1
        self._crews: collections.deque[WorkerPool] = collections.deque()  # the first gives the next batch
        self._wanted: Settings | None = None
        self._more = {} if feed.is_stream else {"sampler": index_sampler(loader)}
        self._has_retried, self._is_over = False, False
        self._take = feed.pace.take

    def __iter__(self) -> Iterator[Any]:
        return self

    def __len__(self) -> int:
        return len(index_sampler(self._loader))

    def __next__(self) -> Any:
        if self._successor is not None:
            return next(self._successor)
        if self._is_over:
            raise StopIteration
        return self._take(self._fetch)

    def _fetch(self) -> Any:
        raise NotImplementedError

    def _carefully(self, look: Callable[[], _Found], nothing: _Found) -> _Found:
        """Look into the user's objects. If that fails, the settings stay the script's own, which need no look."""
        try:
            return nothing if self._feed.is_bare else look()
        except Exception as error:
            if is_from_a_signal(error):
                raise
            self._feed.go_bare(error)
            return nothing

    def _fingerprint(self) -> dict[str, object]:
        return self._carefully(lambda: fingerprint(self._loader, **self._more), {})

    def _read(self, paths: list[str]) -> list[str]:
        return self._carefully(lambda: paths_read_by(self._loader, paths, **self._more), [])

    def _crew(self, settings: Settings, found: dict[str, object]) -> WorkerPool:
        """The persistent workers of the last pass if they will do, or new ones."""
        feed, lasting = self._feed, self._lasting
        crew, lasting.crew = lasting.crew, None
        is_current = crew and (feed.own.persistent_workers or crew.state == found)
        if crew and (crew.engine.fault or not is_current or loading_knobs(crew.settings) != loading_knobs(settings)):
            crew.engine.stop()
            crew = None
        with own_code():
            crew = crew or WorkerPool(self._loader, settings, found, feed.is_bare)
            crew.settings = settings
            feed.employ(crew)
        return crew

    def _lead_with(self, crew: WorkerPool) -> None:
        is_cold = crew.is_new and crew.settings.persistent_workers
        self._feed.pace.runs_with(crew.settings, crew.tally, is_cold=is_cold)
        crew.is_new = False

    def _would_differ(self, found: dict[str, object]) -> bool:
        """Whether new workers would see a change that the script's persistent ones do not."""
        lasting = self._lasting
        if not self._feed.own.persistent_workers:
            return False
        lasting.state = lasting.state or found
        if paths := self._read(changed_paths(lasting.state, found)):
            self._feed.final = f"{paths[0]} has changed, which new workers would see and the script's own do not"
            self._feed.wanted = lasting.crew.settings if lasting.crew else self._feed.fallback
        return bool(paths)

    def _is_put_right(self, error: Exception, settings: Settings) -> bool:
        """Whether the batch is to be fetched again. If not, the error is the script's."""
        feed = self._feed
        if isinstance(error, OwnFault) and not feed.is_bare:
            feed.go_bare(error)
        elif is_from_a_signal(error) or isinstance(error, StopIteration) or not settings.num_workers:
            return False
        elif loading_knobs(settings) != loading_knobs(feed.fallback) and type(error) not in feed.data_errors:
            why = self._crews[0].engine.fault if isinstance(error, WorkersLost) and self._crews else ""
            failure = failure_from(error, "load")
            feed.fall_back(why or ("a worker died" if failure.kind == "crash" else failure.message))
        elif self._has_retried or not isinstance(error, WorkersLost):
            return False
        self._has_retried = True
        return True

    def _pass_on(self, error: Exception) -> None:
        """The script's own settings raise it too, so those before them were not at fault."""
        feed = self._feed
        if self._has_retried and feed.failures and not isinstance(error, WorkersLost) and not feed.final:
            feed.data_errors.add(type(error))
            feed.wanted = feed.failures.pop()[0]
        self._has_retried = False

    def _dismiss(self, *, at_once: bool = False) -> None:
        while self._crews:
            engine = self._crews.pop().engine
            if at_once:
                engine.kill()
            engine.stop()

    def give_way(self, successor: "LiveIterator") -> None:
        """A new pass begins, while the script still holds this one."""
        if self._feed.own.persistent_workers:  # torch has one iterator for such a loader, and rewinds it
            self.close()
            self._successor = successor

    def end_workers(self) -> None:
        self.close()
        self._lasting.end_workers()

    def close(self) -> None:
        self._is_over, lasting = True, self._lasting
        if self._crews and self._crews[-1].settings.persistent_workers and not lasting.crew:
            lasting.crew = self._crews.pop()
        self._dismiss()

    def __del__(self) -> None:
        if not self._is_over and self._pid == os.getpid():
            with contextlib.suppress(Exception):  # the interpreter may be going
                self.close()
                if self._lasting.open_pass() is None:  # no newer pass is being timed
                    self._feed.pace.end()


class StreamIterator(LiveIterator):
    """It keeps its settings to its end. After a failure it is read again, from the same seed, up to where it was."""

    def __init__(self, feed: LiveFeed, loader: Any) -> None:
        super().__init__(feed, loader)
        self._count, self._state = 0, self._fingerprint()
        self._would_differ(self._state)
        self._start()

    def _start(self) -> None:
        self._wanted = self._feed.wanted
        try:
            self._crews.append(crew := self._crew(self._wanted, self._state))
            crew.engine.begin(self._seed, None)
        except Exception as error:
            self._start_again(error)
            return
        self._lead_with(crew)
        for _ in range(self._count):
            next(crew.engine)

    def _start_again(self, error: Exception) -> None:
        settings = self._wanted or self._feed.own
        # The script's own workers are not started twice: a stream may have given its samples away.
        is_own = loading_knobs(settings) == loading_knobs(self._feed.fallback) and not isinstance(error, OwnFault)
        if is_own or not self._is_put_right(error, settings):
            raise error
        self._dismiss(at_once=True)
        self._start()

    def _fetch(self) -> Any:
        while True:
            try:
                batch = next(self._crews[0].engine)
            except StopIteration:
                self.close()
                raise
            except Exception as error:
                self._start_again(error)
            else:
                self._count += 1
                if self._crews[0].settings.num_workers and not self._feed.own.num_workers:
                    self._feed.keeping(batch)
                return batch
