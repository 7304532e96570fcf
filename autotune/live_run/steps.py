"""Look at a run's first training steps: which thread makes them, and how many of a loader's items each takes."""

import itertools
import statistics
import threading
import time
from collections.abc import Callable, Iterable

from autotune.loading.hooks import BACKWARD_HOOK
from autotune.measure.batch_timer import BatchTimer

_WATCHED_STEPS = 16


class StepWatch:
    """Notes, at the first calls of `backward()`, how many items each of the `timers()` has delivered."""

    def __init__(self, timers: Callable[[], Iterable[BatchTimer]]) -> None:
        self._timers = timers
        self.thread = threading.main_thread().ident  # of the training loop
        self._counts: list[dict[BatchTimer, int]] = []
        self.first_at = 0.0  # on the clock of `time.perf_counter`
        self._seconds_before: dict[BatchTimer, float] = {}  # that each loader had been read for by then
        BACKWARD_HOOK.add(self._note_step)

    def _note_step(self) -> None:
        self.thread = threading.get_ident()
        if not self._counts:
            self.first_at = time.perf_counter()
            self._seconds_before = {timer: timer.seconds for timer in self._timers()}
            for timer in self._seconds_before:
                if timer.delivered > 1:  # so that skipped batches share no interval with many steps
                    timer.cut_soon()
        self._counts.append({timer: timer.delivered for timer in self._timers()})
        if len(self._counts) == _WATCHED_STEPS:
            BACKWARD_HOOK.remove(self._note_step)

    def skipped(self, timer: BatchTimer) -> tuple[int, float]:
        """Return the batches that a loader gave before the one for the first step, and the seconds that they took."""
        if timer not in self._seconds_before:
            return 0, 0.0
        return self._counts[0][timer] // self.items_per_step(timer) - 1, self._seconds_before[timer]

    def items_per_step(self, timer: BatchTimer) -> int:
        """Count the items that a step takes from this timer's loader. It is one, unless the script groups them."""
        taken = [later[timer] - each[timer] for each, later in itertools.pairwise(self._counts) if timer in each]
        return max(1, round(statistics.median(taken))) if taken else 1
