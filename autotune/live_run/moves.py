"""Propose the settings that a live run should try next, from the cost model of its last window."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from autotune.config.knobs import BOOSTS, WORKER_BOOSTS
from autotune.config.settings import Settings, with_knobs
from autotune.live_run.windows import Window
from autotune.search.confirmation import CROWD
from autotune.search.cost_model import THREADED, WAITING_SHARE
from autotune.search.plan import REACH, with_deeper_queue
from autotune.search.ranking import WORTHWHILE, Ranking

WIDER, DEEPER, LEANER, UNCACHED = "wider", "deeper", "leaner", "uncached"
# Set with the benchmark's workloads.
_WORTH_A_TRIAL = 1.05  # the least predicted gain
_OVERHEAD = 0.1  # the share of the CPU time or of the period, spent on hand-overs, from which boosts are tried
_OWN_THREADS = 2  # of a worker without thread pools: one that loads, and one that sends
_LARGE_BATCH = 2**20  # bytes
_QUEUED_STEP = 0.002  # seconds. Such a step may only be queueing work for a device, so its time is no guide
_SHORT_EPOCH = 120.0  # seconds
_SLIGHT_START = 0.01  # of an epoch, which spawning its workers may take


class Move(NamedTuple):
    """Settings to try. Each `kind` is tried once in a round of tuning."""

    kind: str
    settings: Settings


class MovePlan:
    """The moves that one window suggests. It is to a live run what `TrialPlan` is to a search."""

    def __init__(self, window: Window) -> None:
        self._evidence, self._settings, self._measurement = window.evidence, window.settings, window.measurement
        self._ranking, self._spawn = Ranking(window.evidence), window.spawn
        self._model, self._workers = self._ranking.model, window.settings.num_workers
        self._costs = self._model.costs(window.settings.batch_size)
        self.is_full = window.evidence.cores_full(window.measurement)

    @functools.cached_property
    def _start(self) -> Settings:
        """What new workers start from. They are persistent if epochs are short, which spares a trial of that alone."""
        samples = self._evidence.epoch_samples
        longest = max(_SHORT_EPOCH, self._spawn / _SLIGHT_START)
        is_short = samples is not None and samples / self._model.bound(self._settings) < longest
        persistent = self._settings.persistent_workers or is_short
        return with_knobs(
            self._settings, num_workers=self._workers or 1, worker_threads=1, persistent_workers=persistent
        )

    @functools.cached_property
    def _predicted(self) -> Settings:
        """The cost model's workers and prefetch. The safety policy narrows them later, and says why."""
        most = (self._evidence.epoch_samples or math.inf) / self._measurement.batch_samples
        if self._measurement.step_seconds < _QUEUED_STEP and self._measurement.gpu_busy is None:
            most = min(most, REACH * max(2, self._workers))
        most = max(most, self._workers, min(self._evidence.space.options["num_workers"]))
        return self._ranking.prediction(self._start, lambda each: each.num_workers <= most) or self._settings

    def _gains(self, settings: Settings, least: float) -> bool:
        """Whether the cost model expects more than `least` times the present rate."""
        present = max(self._model.predict(self._settings), self._measurement.samples_per_sec)
        return self._model.predict(settings) > least * present

    def moves(self, *, with_guesses: bool) -> Iterator[Move]:
        """Yield the moves, the likeliest first. `with_guesses` adds those that no timing speaks for or against."""
        settings, measurement, workload = self._settings, self._measurement, self._evidence.workload
        if "indexing" in workload.boosts and measurement.data_wait - measurement.start_share > _WORTH_A_TRIAL - 1:
            yield Move("indexed", with_knobs(settings, num_workers=0, indexing=BOOSTS["indexing"].on))
        is_starved = self._evidence.starved_share(measurement) > WORTHWHILE
        if is_starved and self._predicted.num_workers > self._workers and self._gains(self._predicted, _WORTH_A_TRIAL):
            yield Move(WIDER, self._predicted)
            if not self._workers and self._costs.worker_cpu > self._costs.blocked:
                # Plain workers may lose to `num_workers=0` by their hand-over alone.
                yield Move("boosted", with_knobs(self._predicted, **WORKER_BOOSTS))
        if not self._workers:
            return
        if self._gains(persistent := with_knobs(settings, persistent_workers=True), 1 + WORTHWHILE):
            yield Move("persistent", persistent)
        if self.is_full:
            yield from self._on_full_cores()
        elif is_starved:
            deeper = with_deeper_queue(self._evidence.space, self._start)
            yield Move(DEEPER, with_knobs(deeper, num_workers=max(self._workers, self._predicted.num_workers)))
        if WORKER_BOOSTS.keys().isdisjoint(dict(settings.boosts)) and self._could_gain_from_boosts(with_guesses):
            count = self._needed_on_full_cores if self.is_full else self._workers
            yield Move("boosted", with_knobs(self._start, num_workers=count, **WORKER_BOOSTS))
        if with_guesses and workload.can_pin and measurement.on_gpu and (measurement.gpu_busy or 0) < 1 - WORTHWHILE:
            yield Move("pinned", with_knobs(settings, pin_memory=True))

    @property
    def _needed_on_full_cores(self) -> int:
        return min(self._workers, max(self._predicted.num_workers, math.ceil(self._evidence.cores)))

    def _on_full_cores(self) -> Iterator[Move]:
        """Yield fewer workers or threads, or more workers if other programs have taken the cores."""
        settings, measurement, cores = self._settings, self._measurement, self._evidence.cores
        if settings.worker_threads != 1 and measurement.loads and measurement.loads.threads > _OWN_THREADS:
            # Thread pools that fight keep their worker waiting, which the model takes for storage.
            yield Move(LEANER, with_knobs(self._start, num_workers=min(self._workers, math.ceil(cores))))
        elif self._workers > CROWD * self._needed_on_full_cores:
            yield Move(LEANER, with_knobs(self._start, num_workers=self._needed_on_full_cores))
        threads, (step, step_cpu) = settings.intra_op_threads or 1, self._model.step(settings)
        if threads > 1 and step_cpu > THREADED * step * min(1.0, cores / (threads + 1)):
            left = math.floor(cores * step_cpu / (step_cpu + self._costs.worker_cpu))
            yield Move("threads", with_knobs(settings, intra_op_threads=max(1, min(threads // 2, left))))
        if (
            self._evidence.cores_taken(measurement)
            and measurement.data_wait > WAITING_SHARE
            and self._workers < CROWD * cores
        ):
            yield Move(WIDER, with_knobs(self._start, num_workers=2 * self._workers))  # cores are shared out by process

    def _could_gain_from_boosts(self, with_guesses: bool) -> bool:
        """Whether handing batches over costs enough to try the boosts."""
        costs, measurement = self._costs, self._measurement
        if costs.handover > _OVERHEAD * self._evidence.period(measurement):
            return True
        all_cpu = costs.worker_cpu + self._model.step(self._settings)[1] + costs.handover
        is_costly = costs.sending + costs.handover > _OVERHEAD * all_cpu or measurement.batch_bytes > _LARGE_BATCH
        return self.is_full and (is_costly or with_guesses)

    def trimmed(self) -> Move | None:
        """Return fewer workers if a move has overshot. A rank cannot tell, as its step may be a wait for the others."""
        if self._evidence.workload.resources.ranks > 1 or self._model.stall(self._settings.batch_size):
            return None
        count = self._predicted.num_workers
        return Move(LEANER, with_knobs(self._settings, num_workers=count)) if self._workers > CROWD * count else None
