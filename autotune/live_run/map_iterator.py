"""One epoch of a sampler, drawn when the script's own loader would draw it."""

import collections
import dataclasses
import time
from collections.abc import Iterator
from typing import Any

from autotune.config.settings import Settings
from autotune.live_run.faults import is_from_a_signal, own_code
from autotune.live_run.feed import LiveFeed, loading_knobs, queued_batches
from autotune.live_run.iterators import LiveIterator
from autotune.loading.fingerprints import changed_paths
from autotune.loading.live_engine import was_raised_in_worker
from autotune.safety.checks.samplers import sampler_generators
from autotune.safety.seeding import (
    BaseSeeds,
    SeededIndices,
    current_base_seeds,
    derive_seeds,
    generator_state,
    restore_generator,
    state_digest,
)


class EpochIndices:
    """An item is what a loader fetches at once. Items are numbered from the epoch's start.

    The script's own loader draws `lead` items ahead of the loop. More workers need items sooner than that, so what
    those early draws do to the sampler's `generators` is undone if the loop leaves the epoch before they were due.
    Nothing is drawn early beyond its `length`, as a sampler may count its epochs at its end.
    """

    def __init__(self, items: Iterator[Any], lead: int, generators: list[Any], length: int | None = None) -> None:
        self._rest: Iterator[Any] | None = items
        self._lead, self._generators, self._length = lead, generators, length
        self._drawn: collections.deque[Any] = collections.deque()  # and not delivered
        self._before_early: collections.deque[list[Any]] = collections.deque()  # the generators' states
        self._after_early: list[bytes] = []
        self._error: Exception | None = None
        self.delivered = self._draws = self._due = 0
        self.first_draw_seconds = 0.0
        self._fall_due(lead)

    @property
    def is_exhausted(self) -> bool:
        return self._rest is None or self._draws == self._length

    def has(self, number: int) -> bool:
        while self._draws <= number and self._rest is not None:
            if self._draws == self._length and self._draws >= self._due:
                break
            self._draw(self._rest)
        return number - self.delivered < len(self._drawn)

    def __getitem__(self, number: int) -> Any:
        return self._drawn[number - self.delivered]

    def _draw(self, rest: Iterator[Any]) -> None:
        if is_early := bool(self._generators) and self._draws >= self._due:
            self._before_early.append(list(map(generator_state, self._generators)))
        began = 0.0 if self._draws else time.perf_counter()
        try:
            self._drawn.append(next(rest))
        except Exception as error:  # the script gets it when it is due
            self._rest, self._error = None, None if isinstance(error, StopIteration) else error
        self._draws += 1
        if began:
            self.first_draw_seconds = time.perf_counter() - began
        if is_early:
            self._after_early = list(map(state_digest, self._generators))

    def _fall_due(self, count: int) -> None:
        while self._due < count:
            self._due += 1
            if self._before_early:
                self._before_early.popleft()
            self.has(self._due - 1)
        if self._error and self._due >= self._draws:
            error, self._error = self._error, None
            raise error

    def ask(self) -> bool:
        """The loop wants a batch. Returns whether there is one."""
        if not self._lead:
            self._fall_due(self.delivered + 1)
        return bool(self._drawn)

    def expect_delivery(self) -> None:
        """Workers are given one more item as each batch is handed to the loop."""
        self._fall_due(self.delivered + 1 + self._lead)

    def deliver(self) -> Any:
        self.delivered += 1
        return self._drawn.popleft()

    def leave(self) -> None:
        if self._before_early and self._after_early == list(map(state_digest, self._generators)):
            for generator, state in zip(self._generators, self._before_early[0], strict=True):
                restore_generator(generator, state)
        self._before_early.clear()


_PAUSE = 200  # times what a look at the dataset costs, until the next
_FIRST_LOOKS = 3  # batches after a change of settings, before each of which there is a look


@dataclasses.dataclass
class _IndexSource:
    """Lends an engine the order's items from `number` on, until it is closed."""

    order: EpochIndices
    number: int
    salts: BaseSeeds | None
    is_open: bool = True
    has_run_dry: bool = False

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if not (self.is_open and self.order.has(number := self.number)):
            self.has_run_dry = True
            raise StopIteration
        self.number += 1
        return SeededIndices(self.order[number], self.salts, number) if self.salts else self.order[number]


class MapIterator(LiveIterator):
    """New workers start on the next items while the old ones finish theirs, so that a change loses no work."""

    def __init__(self, feed: LiveFeed, loader: Any) -> None:
        self._loans: collections.deque[_IndexSource] = collections.deque()
        self._order = EpochIndices(iter(()), 0, [])
        super().__init__(feed, loader)
        own, salts = feed.own, feed.salts
        if feed.is_seeded and not own.num_workers:
            salts = self._carefully(lambda: current_base_seeds(loader.dataset, loader.collate_fn), salts)
        self._salts = derive_seeds(salts, self._seed.value, self._lasting.passes)
        if not own.num_workers:
            self._salts = feed.going_on(self._salts)
        generators: list[Any] = self._carefully(lambda: sampler_generators(loader), [])
        self._order = EpochIndices(self._items, queued_batches(own), generators, feed.length)
        self._state: dict[str, object] | None = None
        self._look_at, self._looks = float("inf"), 0
        if own.num_workers:  # they start now, and not at the first batch
            self._start()

    def _changes(self) -> list[str]:
        """What the script has changed in this pass. A sampler that has ended may count its epochs as it likes."""
        assert self._state is not None
        paths = changed_paths(self._state, self._fingerprint())
        paths = [path for path in paths if not (self._order.is_exhausted and path.startswith("sampler"))]
        return self._read(paths)

    def _start(self) -> None:
        self._feed.first_draw_seconds = self._order.first_draw_seconds
        self._state = self._fingerprint()
        self._would_differ(_of_dataset(self._state))
        self._start_crew(self._feed.wanted)

    def _start_crew(self, settings: Settings) -> None:
        feed, order = self._feed, self._order
        assert self._state is not None
        self._wanted, first = settings, self._loans[-1].number if self._loans else order.delivered
        try:
            crew = self._crew(settings, _of_dataset(self._state))
            loan = _IndexSource(order, first, self._salts if feed.seeds(settings) else None)
            self._crews.append(crew)
            self._loans.append(loan)
            crew.engine.begin(self._seed, loan)
            if loan.salts and not settings.num_workers:
                with own_code():
                    crew.seed_in_place()
        except Exception as error:
            self._start_again(error, settings)
            return
        self._lead_with(crew) if len(self._crews) == 1 else feed.pace.runs_with(None)
        sees_less = bool(settings.num_workers and not feed.own.num_workers)
        draws_early = queued_batches(settings) > queued_batches(feed.own)
        self._look_at, self._looks = 0.0 if sees_less or draws_early else float("inf"), 0

    def _start_again(self, error: Exception, settings: Settings) -> None:
        if not self._is_put_right(error, settings):
            raise error
        self._drop_crews()
        self._start_crew(self._feed.wanted)

    def _drop_crews(self) -> None:
        self._dismiss(at_once=any(crew.engine.fault for crew in self._crews))
        self._loans.clear()

    def _switch(self) -> None:
        feed, last = self._feed, self._crews[-1]
        self._wanted = wanted = feed.wanted
        if loading_knobs(wanted) == loading_knobs(last.settings):
            last.settings = wanted
            feed.pace.runs_with(wanted if len(self._crews) == 1 else None, last.tally)
            return
        paths = self._changes()
        if of_sampler := [path for path in paths if path.startswith("sampler")]:
            self._keep_own(of_sampler[0])
        elif paths and feed.own.num_workers:
            return  # the script's workers would not see that before the next pass, so it waits for that
        if not last.settings.num_workers:  # loading in place may have changed the dataset
            self._state = self._fingerprint()
        if loading_knobs(feed.wanted) == loading_knobs(last.settings):
            self._wanted = feed.wanted
            return
        self._loans[-1].is_open = False
        if not feed.may_draw_early or not last.settings.num_workers:
            self._drop_crews()
        self._start_crew(feed.wanted)

    def _keep_own(self, path: str) -> None:
        self._feed.fall_back(f"{path} changes during an epoch, which other workers would see too late", for_good=True)

    def _look(self) -> None:
        """Without workers, the next sample shows a change to the dataset, and the next draw one to the sampler."""
        began, has_workers = time.perf_counter(), self._feed.own.num_workers
        if paths := [path for path in self._changes() if not has_workers or path.startswith("sampler")]:
            self._keep_own(paths[0])
            self._drop_crews()
            self._start_crew(self._feed.wanted)
            return
        self._looks += 1
        self._look_at = began + _PAUSE * (time.perf_counter() - began) * (self._looks >= _FIRST_LOOKS)

    def _fetch(self) -> Any:
        feed, order = self._feed, self._order
        if not order.ask():
            self.close()
            raise StopIteration
        if self._loans and self._loans[-1].has_run_dry and self._loans[-1].number == order.delivered:
            self._drop_crews()  # the sampler has more items than its length said
        if not self._crews:
            self._start() if self._state is None else self._start_crew(feed.wanted)
        elif feed.wanted is not self._wanted:
            self._switch()
        elif time.perf_counter() >= self._look_at:
            self._look()
        order.expect_delivery()
        batch = self._load()
        feed.recent.append(order.deliver())
        if self._crews[0].settings.num_workers and not feed.own.num_workers:
            feed.keeping(batch)
        self._has_retried = False
        return batch

    def _load(self) -> Any:
        while True:
            while not self._loans[0].is_open and self._loans[0].number == self._order.delivered:
                self._loans.popleft()
                self._crews.popleft().engine.stop()
                if len(self._crews) == 1:
                    self._lead_with(self._crews[0])
            crew = self._crews[0]
            try:
                return next(crew.engine)
            except Exception as error:
                if self._is_put_right(error, crew.settings):
                    self._drop_crews()
                    self._start_crew(self._feed.wanted)
                    continue
                if is_from_a_signal(error) or (crew.settings.num_workers and not was_raised_in_worker(error)):
                    self._interrupt()
                else:
                    self._pass_on(error)
                    self._order.deliver()  # as in torch, the loop may go on with the next batch
                raise
            except BaseException:
                self._interrupt()
                raise

    def _interrupt(self) -> None:
        """The batch may be half read. If the loop goes on, it is fetched again."""
        self._dismiss(at_once=True)
        self._loans.clear()

    def give_way(self, successor: LiveIterator) -> None:
        self._order.leave()
        super().give_way(successor)

    def close(self) -> None:
        self._order.leave()
        super().close()
        self._loans.clear()


def _of_dataset(found: dict[str, object]) -> dict[str, object]:
    return {path: token for path, token in found.items() if not path.startswith("sampler")}
