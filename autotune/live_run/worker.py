"""What a live run adds to a worker: it seeds each batch, and keeps a tally of what loading costs."""

import ctypes
import dataclasses
import functools
import multiprocessing
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from autotune.config.threads import WorkerInit
from autotune.live_run.faults import OwnFault
from autotune.loading.torch_internals import Fetcher, adapt_in_worker
from autotune.measure.worker_timer import Stopwatch
from autotune.safety.seeding import BatchSeeder, SeededIndices

_FETCHED, _LOADED, _CPU, _BLOCKED, _WHOLE_CPU, _LONGEST, _ENDED = _COLUMNS = range(7)


class Tally:
    """Running totals in shared memory, with a row for each worker. It never grows."""

    def __init__(self, workers: int) -> None:
        self.cells: Any = multiprocessing.RawArray(ctypes.c_double, workers * len(_COLUMNS))
        self._rows = np.ctypeslib.as_array(self.cells).reshape(workers, len(_COLUMNS))
        self._read = np.zeros(len(_COLUMNS))

    @property
    def fetched(self) -> int:
        return int(self._rows[:, _FETCHED].sum())

    def ended(self, batch: int) -> float:
        """When the worker of a pass's batch last finished loading one. torch deals batches out in turn."""
        return float(self._rows[batch % len(self._rows), _ENDED])

    def take(self) -> dict[str, Any]:
        """What has been added since the last call, as fields of a `Stretch`."""
        totals, longest = self._rows.sum(0), float(self._rows[:, _LONGEST].max())
        self._rows[:, _LONGEST] = 0
        added, self._read = (totals - self._read).tolist(), totals
        names = {"loaded": _LOADED, "load_cpu": _CPU, "load_blocked": _BLOCKED, "worker_cpu": _WHOLE_CPU}
        return {name: added[column] for name, column in names.items()} | {"longest": longest}


@dataclasses.dataclass(frozen=True)
class WorkerStart:
    """A `worker_init_fn` that runs the real one first."""

    init: WorkerInit
    cells: Any

    @property
    def boosts(self) -> Any:
        return self.init.boosts

    def __call__(self, worker_id: int) -> None:
        self.init(worker_id)
        adapt_in_worker(_Loading(self.cells, worker_id * len(_COLUMNS)).adapt)


class _Loading:
    def __init__(self, cells: Any, row: int) -> None:
        self._cells, self._row, self._watch = cells, row, Stopwatch(time.thread_time)
        self._seeder: BatchSeeder | None = None
        self._cpu_so_far = 0.0

    def adapt(self, fetcher: Fetcher) -> None:
        self._parts = fetcher.dataset, fetcher.collate_fn
        fetcher.fetch = functools.partial(self._fetch, fetcher.fetch)

    def _fetch(self, fetch: Callable[[Any], Any], item: Any) -> Any:
        try:
            if isinstance(item, SeededIndices):
                self._seeder = self._seeder or BatchSeeder(*self._parts)
                self._seeder.seed(item)
                item = item.item
            self._watch.start()
        except Exception as error:
            raise OwnFault(repr(error)) from error
        try:
            return fetch(item)
        finally:
            self._count(*self._watch.stop())

    def _count(self, cpu: float, blocked: float) -> None:
        cells, row, so_far = self._cells, self._row, time.process_time()
        if cells[row + _FETCHED]:  # a worker's first batch also pays for lazy set-up
            cells[row + _LOADED] += 1
            cells[row + _CPU] += cpu
            cells[row + _BLOCKED] += blocked
            cells[row + _WHOLE_CPU] += so_far - self._cpu_so_far
            cells[row + _LONGEST] = max(cells[row + _LONGEST], cpu + blocked)
        cells[row + _FETCHED] += 1
        cells[row + _ENDED], self._cpu_so_far = self._watch.stopped, so_far
