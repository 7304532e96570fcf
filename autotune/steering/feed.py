"""A live loader's engines: which settings they have, and which may go on from one pass to the next."""

import collections
import dataclasses
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from autotune.boosts import applying
from autotune.engines.fetching import fetcher_of
from autotune.engines.steered import Seed, SteeredEngine
from autotune.measure.repairs.keeping import Keeping
from autotune.settings import Settings
from autotune.steering.faults import warn_of_own_fault
from autotune.steering.pace import Pace
from autotune.steering.seeding import UNSALTED, Seeder
from autotune.steering.watchdog import watchdog
from autotune.steering.worker import Tally, WorkerStart

_REMEMBERED = 128  # items of the sampler, for the checks
# A wait is a hang if it is this many times the longest so far, and at least so many seconds.
_HANG, _LEAST_PATIENCE, _IMPORT_PATIENCE = 10, 10.0, 60.0


def in_flight(settings: Settings) -> int:
    return settings.num_workers * (settings.prefetch_factor or 0)


def of_loading(settings: Settings) -> Settings:
    """Settings that are equal in this can share an engine."""
    return dataclasses.replace(settings, intra_op_threads=None)


class Crew:
    """An engine with its workers' tally. `state` is the dataset's fingerprint when they started."""

    def __init__(self, loader: Any, settings: Settings, state: dict[str, object], is_bare: bool) -> None:
        applying.install()
        self.engine, self.settings, self.state = SteeredEngine(loader, settings), settings, state
        self.tally = Tally(settings.num_workers) if settings.num_workers and not is_bare else None
        self.is_new = True
        if self.tally:
            self.engine.loader.worker_init_fn = WorkerStart(self.engine.loader.worker_init_fn, self.tally.cells)

    def seed_in_place(self) -> None:
        fetcher = fetcher_of(self.engine.iterator)
        fetcher.fetch = functools.partial(Seeder(fetcher.dataset, fetcher.collate_fn).fetch_in_place, fetcher.fetch)


@dataclasses.dataclass
class Lasting:
    """What one loader object keeps between its passes."""

    crew: Crew | None = None  # of persistent workers
    # Where the script's own workers are persistent: their seed, their passes, and the dataset as they would have it.
    seed: Seed | None = None
    passes: int = 0
    state: dict[str, object] | None = None
    open_pass: Callable[[], Any] = lambda: None


class LiveFeed:
    """Stands for one loader with the settings `own`, and for those that a script builds anew in its place.

    To change the settings, assign to `wanted`. After a failure they are `fallback`, and `failures` says why.
    """

    def __init__(self, own: Settings, pace: Pace, *, is_seeded: bool, is_stream: bool = False) -> None:
        self.own = self.wanted = self.fallback = own
        self.pace, self.is_seeded, self.salts = pace, is_seeded, UNSALTED
        self.is_stream = is_stream
        self.failures: list[tuple[Settings, str]] = []
        self.final = ""  # why the settings may change no more
        self.is_bare = False  # autotune's own code has failed, and the engines go without it
        self.may_draw_early = self.rebuilt = False
        self.data_errors: set[type] = set()  # the kinds that the script's own settings have raised too
        self.recent: collections.deque[Any] = collections.deque(maxlen=_REMEMBERED)
        self.first_draw_seconds, self.keeping = 0.0, Keeping()
        self.lasting: weakref.WeakKeyDictionary[Any, Lasting] = weakref.WeakKeyDictionary()
        self._loader: Callable[[], Any] | None = None
        self._crews = weakref.WeakSet[Crew]()

    @property
    def loader(self) -> Any:
        return self._loader and self._loader()

    def bind(self, loader: Any) -> Lasting:
        self.rebuilt |= self._loader is not None and loader is not self.loader and loader not in self.lasting
        self._loader = weakref.ref(loader)
        return self.lasting.setdefault(loader, Lasting())

    def seeds(self, settings: Settings) -> bool:
        """On another thread, seeding in place would disturb the loop's own random numbers."""
        is_alone = bool(settings.num_workers) or threading.current_thread() is threading.main_thread()
        return self.is_seeded and is_alone and not self.is_bare

    def patience(self, loader: Any) -> float:
        imports = SteeredEngine.processes(loader).get_start_method() != "fork"
        total = self.pace.total
        slowest = max(
            total.longest, total.wait_each * max(1, self.own.num_workers), total.restart / max(1, total.starts)
        )
        return max(_IMPORT_PATIENCE if imports else _LEAST_PATIENCE, _HANG * slowest)

    def workers(self) -> list[Any]:
        return [worker for crew in self._crews for worker in crew.engine.workers()]

    def wait_until_idle(self) -> None:
        """Until the workers have loaded all that they were given."""
        total, counts = self.pace.total, None
        while counts != (counts := [crew.tally.fetched for crew in self._crews if crew.tally]):
            time.sleep(2 * max(total.longest, total.wait_each))

    def employ(self, crew: Crew) -> None:
        """Have it watched. The script's own workers may take as long as they like."""
        self._crews.add(crew)
        if crew.settings.num_workers and not self.is_bare:
            is_own = of_loading(crew.settings) == of_loading(self.fallback)
            is_wider = crew.settings.num_workers > self.own.num_workers or in_flight(crew.settings) > in_flight(
                self.own
            )
            watchdog().watch(crew.engine, math.inf if is_own else self.patience(crew.engine.loader), is_wider)

    def fall_back(self, why: str, *, for_good: bool = False) -> None:
        if for_good:
            self.final = self.final or why
        self.failures.append((self.wanted, why))
        self.wanted = self.fallback

    def go_bare(self, error: Exception) -> None:
        warn_of_own_fault(error)
        self.is_bare, self.final, self.wanted = True, "autotune has failed", self.fallback
