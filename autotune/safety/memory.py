"""What a setting needs of a node by the end of an epoch, and whether the node has it."""

import dataclasses
import math

from autotune.config.settings import Settings
from autotune.measure.evidence import Evidence

MB = 2**20
_PAGE = 4096
_UNMEASURED_WORKER = 30 * MB
_FILES_PER_WORKER = 5
_HELD_BATCHES = 2  # the one in the step, and the one being handed over
_USABLE_MEMORY = 0.85


@dataclasses.dataclass(frozen=True)
class MemoryNeeds:
    shared_memory: float
    memory: float
    open_files: float


class MemoryBudget:
    """The memory budget."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._measured = [(s, m) for s, m in evidence.probes + evidence.trials if m.batch_bytes]
        loads = [(m.loads, m.batch_samples) for _, m in self._measured if m.loads and m.loads.private]
        self._private = min((each.private for each, _ in loads), default=_UNMEASURED_WORKER)
        # The longest-lived worker has the truest slope.
        watched = [pair for pair in loads if pair[0].copied is not None]
        watched.sort(key=lambda pair: pair[0].private)
        self.copied = max(((each.copied or 0) / samples for each, samples in watched), default=_PAGE)
        self.grown = min((each.grown / samples for each, samples in watched), default=0.0)
        self._copyable = min([evidence.workload.object_bytes, *(each.shared for each, _ in loads[:1])])
        self._sizes: dict[int | None, tuple[float, float, int]] = {}

    def _size(self, batch_size: int | None) -> tuple[float, float, int]:
        """Bytes, shared bytes and tensors of the largest batch."""
        if batch_size not in self._sizes:
            same = [pair for pair in self._measured if pair[0].batch_size == batch_size]
            scaled = [((batch_size or 1) / (s.batch_size or 1), m) for s, m in same or self._measured]
            reading = self._evidence.reading
            guess = (reading.sample_bytes if reading else 0) * (batch_size or 1)
            sizes = [(k * m.batch_bytes, k * m.shared_bytes, m.batch_tensors) for k, m in scaled]
            self._sizes[batch_size] = max(sizes, default=(guess, guess, 1))
        return self._sizes[batch_size]

    def copied_by_worker(self, settings: Settings) -> float:
        """Bytes that one worker will have copied from the training process."""
        samples = (self._evidence.epoch_samples or 2**40) / max(1, settings.num_workers)
        # A persistent worker meets other samples in every epoch.
        return min(self._copyable, self.copied * (2**40 if settings.persistent_workers else samples))

    def needs(self, settings: Settings, *, spare: bool) -> MemoryNeeds:
        """For all ranks of the node. With `spare`, a validation loader like it runs alongside."""
        total, shared, tensors = self._size(settings.batch_size)
        workers, ranks, loaders = settings.num_workers, self._evidence.workload.resources.ranks, 1 + spare
        epoch = self._evidence.epoch_samples
        queued = workers * (settings.prefetch_factor or 0)
        if epoch and settings.batch_size:
            queued = min(queued, math.ceil(epoch / settings.batch_size))
        # A pool lies outside /dev/shm. Each worker's keeps as many batches as it has ever had at once.
        is_pooled = "handover" in dict(settings.boosts)
        batches = loaders * queued + _HELD_BATCHES * (workers if is_pooled else 1)
        in_files = (spare * queued if is_pooled else batches) if workers else 0
        # Pinned blocks round up to a power of two, and are kept.
        pinned = 2 ** math.ceil(math.log2(shared)) if settings.pin_memory and shared else 0
        worker = loaders * max(self._private, total) + self.copied_by_worker(settings)
        if spare and settings.persistent_workers:
            worker += self.grown * (epoch or 0)
        return MemoryNeeds(
            ranks * in_files * shared,
            ranks * (workers * worker + batches * (total + pinned)),
            loaders * workers * _FILES_PER_WORKER + in_files * tensors,
        )

    def shortage(self, settings: Settings, *, spare: bool = True) -> str | None:
        needs, has = self.needs(settings, spare=spare), self._evidence.workload.resources
        room = " with room for a validation loader" if spare else ""
        if has.shared_memory_free is not None and needs.shared_memory > has.shared_memory_free:
            return (
                f"Needs {needs.shared_memory / MB:,.0f} MB of shared memory{room}, and /dev/shm has "
                f"{has.shared_memory_free / MB:,.0f} MB free. In Docker, start with "
                f"--shm-size={math.ceil(2 * needs.shared_memory / 2**30)}g."
            )
        if needs.memory > has.memory_free * (_USABLE_MEMORY if spare else 1):
            copied = self.copied_by_worker(settings)
            cause = ""
            if settings.num_workers * copied * has.ranks > needs.memory / 2:
                cause = (
                    f" Each worker grows by about {copied / MB:,.0f} MB as it reads Python objects: "
                    "keep long lists in NumPy or Arrow arrays."
                )
            return (
                f"Needs {needs.memory / MB:,.0f} MB of memory by the end of an epoch{room}, and "
                f"{has.memory_free / MB:,.0f} MB are free.{cause}"
            )
        if has.open_files is not None and needs.open_files > has.open_files:
            return f"Needs {needs.open_files:,.0f} open files{room}, and {has.open_files:,} are left. Raise ulimit -n."
        return None
