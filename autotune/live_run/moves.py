"""From what a stretch of the run cost, the settings that are worth a try. Nothing here has a clock or a process."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from autotune.config.settings import Settings, with_knobs
from autotune.measure.batch_timer import IntervalStats

WIDER, DEEPER, LEANER = "wider", "deeper", "leaner"
# Set with the benchmark's workloads. Most are shares of the time.
_WORTH = 0.05
_LATE = 0.03
_HEADROOM = 1.3  # workers that only just keep up fall behind at every hiccup
_BUSY = 0.8  # of the workers' time
_FULL = 0.9  # of the cores at hand
_CROWD = 2  # times the workers that are needed
_OVERHEAD = 0.1  # of the CPU time, spent on handing over or in thread pools
_POOLS, _SENDING = 0.25, 0.003  # a worker has thread pools if its other threads take that share, and seconds
_LARGE_BATCH = 2**20
_THREADED = 1.15  # cores that the training process keeps busy
_HANDOVER = 0.0005  # seconds, before one has been seen
_QUICK_STEP = 0.002  # seconds; such a step may only be queueing work for a device
_GROWTH, _DEEPEST = 4, 32
_STALL = 3  # times the usual load
_SHORT_PASS = 120.0  # seconds
_WORKER_BOOSTS = {"handover": "pooled", "heap": "kept", "collector": "frozen"}


class Move(NamedTuple):
    kind: str
    settings: Settings


@dataclasses.dataclass(frozen=True)
class Room:
    """What a loader has to work with."""

    cores: float  # this rank's share
    allowed_cpus: int
    ranks: int = 1
    length: int | None = None  # batches in a pass
    batch_bytes: int = 0
    first_draw: float = 0.0  # seconds that a pass waits for its sampler, whatever the settings
    can_index: bool = False
    can_pin: bool = False


class Situation:
    """`restart` is what starting and ending a pass takes with these settings."""

    def __init__(self, settings: Settings, seen: IntervalStats, restart: float, room: Room) -> None:
        self.settings, self.seen, self._restart, self._room = settings, seen, restart, room
        self.workers = workers = settings.num_workers
        self.cpu, self.blocked = seen.load(workers)
        self.load = self.cpu + self.blocked
        self.cores = seen.cores_at_hand(room.cores, room.allowed_cpus, room.ranks)
        self.is_full = seen.cores_used > max(self.cores / 2, self.cores - (1 - _FULL) * room.cores)
        # The shortest period that any number of workers could give.
        fed = seen.step_each + (seen.handover if workers else _HANDOVER)
        self._all_cpu = seen.host_cpu_each + (self.cpu if workers else 2 * _HANDOVER)
        self.floor = max(fed, self._all_cpu / self.cores, 1e-5)
        self._needed = math.ceil(_HEADROOM * self.load / self.floor)

    @property
    def are_busy(self) -> bool:
        return self.load > _BUSY * self.workers * self.seen.period

    def _with(self, **knobs: object) -> Settings:
        """New workers are persistent where passes are short, which spares a trial of that alone."""
        length = self._room.length
        is_kept = self.settings.persistent_workers or bool(length and length * self.floor < _SHORT_PASS)
        return with_knobs(self.settings, **{"worker_threads": 1, "persistent_workers": is_kept} | knobs)

    def _deeper(self) -> int:
        return min(_DEEPEST, _GROWTH * (self.settings.prefetch_factor or 2))

    def moves(self, *, is_curious: bool = False) -> Iterator[Move]:
        """The likeliest first. With `is_curious`, also those that nothing speaks for or against."""
        seen, workers, room = self.seen, self.workers, self._room
        waits = seen.wait_each / seen.period
        if room.can_index and waits > _WORTH:
            yield Move("indexed", with_knobs(self.settings, num_workers=0, indexing="batch"))
        if self.are_busy and self.floor < (1 - _WORTH) * seen.period and self._needed > workers:
            is_sure = seen.step_each > _QUICK_STEP
            count = self._needed if is_sure else min(self._needed, _GROWTH * max(2, workers))
            has_stalls = seen.longest > _STALL * self.load
            depth = self._deeper() if has_stalls else self.settings.prefetch_factor
            yield Move(WIDER, wider := self._with(num_workers=count, prefetch_factor=depth))
            if not workers and self.cpu > self.blocked:  # plain workers may lose to none by their hand-over alone
                yield Move("boosted", with_knobs(wider, **_WORKER_BOOSTS))
        if not workers:
            return
        avoidable = self._restart - self.load - room.first_draw
        if room.length and avoidable > _LATE * room.length * seen.period:
            yield Move("persistent", with_knobs(self.settings, persistent_workers=True))
        if not self.is_full and seen.late / seen.batches > _LATE * seen.period:
            yield Move(DEEPER, self._with(num_workers=max(workers, self._needed), prefetch_factor=self._deeper()))
        if self.is_full:
            yield from self._on_full_cores(waits)
        yield from self._boosts(waits, is_curious)
        if is_curious and room.can_pin:
            yield Move("pinned", with_knobs(self.settings, pin_memory=True))

    def _on_full_cores(self, waits: float) -> Iterator[Move]:
        seen, workers, room = self.seen, self.workers, self._room
        has_pools = self.settings.worker_threads != 1 and self._beside_loading > max(_POOLS * self.cpu, _SENDING)
        # Thread pools that fight keep their worker waiting, which reads as storage.
        needed = min(workers, math.ceil(room.cores) if has_pools else max(self._needed, math.ceil(room.cores)))
        if has_pools or workers > _CROWD * needed:
            yield Move(LEANER, self._with(num_workers=needed))
        threads = self.settings.intra_op_threads or 1
        if threads > 1 and seen.host_cpu_each - seen.handover > _THREADED * seen.step_each * self._share_of_a_core:
            left = math.floor(room.cores * (1 - self.cpu / self._all_cpu))
            yield Move("threads", with_knobs(self.settings, intra_op_threads=max(1, min(threads // 2, left))))
        if waits > 2 * _WORTH and self.cores < _BUSY * room.cores and workers < _CROWD * room.cores:
            # Other programs have taken cores, and the system shares them out by process.
            yield Move(WIDER, self._with(num_workers=2 * workers))

    @property
    def _share_of_a_core(self) -> float:
        """What each thread gets while the step and all workers want to run."""
        return min(1.0, self.cores / ((self.settings.intra_op_threads or 1) + min(self.workers, 1)))

    @property
    def _beside_loading(self) -> float:
        """A worker's CPU time for each batch, outside the thread that loads."""
        return self.cpu - self.seen.load_cpu / self.seen.loaded if self.seen.loaded else 0.0

    def _boosts(self, waits: float, is_curious: bool) -> Iterator[Move]:
        seen = self.seen
        if "handover" in dict(self.settings.boosts):
            return
        is_dear = self._beside_loading + seen.handover > _OVERHEAD * self._all_cpu
        is_slow_to_take = not self.are_busy and waits > _OVERHEAD
        if is_slow_to_take or (self.is_full and (is_dear or is_curious or self._room.batch_bytes > _LARGE_BATCH)):
            count = min(self.workers, max(self._needed, math.ceil(self._room.cores))) if self.is_full else self.workers
            yield Move("boosted", self._with(num_workers=count, **_WORKER_BOOSTS))

    def trimmed(self) -> Move | None:
        """Fewer workers, where a guess has overshot. A rank cannot tell, as its step may be a wait for the others."""
        if self._room.ranks == 1 and self.workers > _CROWD * self._needed and self.seen.longest < _STALL * self.load:
            return Move(LEANER, with_knobs(self.settings, num_workers=max(1, self._needed)))
        return None
