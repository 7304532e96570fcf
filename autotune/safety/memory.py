"""The memory budget: what some settings need of a node by the end of an epoch, and whether the node has it."""

import dataclasses
import math

from autotune.config.knobs import HELD_BATCHES
from autotune.config.settings import Settings, queued_batches
from autotune.measure.evidence import Evidence
from autotune.profiles.builder import rounded
from autotune.profiles.limits import MB

_PAGE = 4096
_UNMEASURED_WORKER = 30 * MB  # private memory, until a worker has been seen
_FILES_PER_WORKER = 5
_USABLE_MEMORY = 0.85  # of the free memory


@dataclasses.dataclass(frozen=True)
class MemoryNeeds:
    """What all ranks of a node need together: bytes of /dev/shm and of RAM, and one rank's descriptors."""

    shared_memory: float
    memory: float
    open_files: float


class MemoryBudget:
    """Estimates the needs of any settings from the batches and the workers that have been measured."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._measured = [(s, m) for s, m in evidence.probes + evidence.trials if m.batch_bytes]
        loads = [(m.loads, m.batch_samples) for _, m in self._measured if m.loads and m.loads.private]
        self._private = min((times.private for times, _ in loads), default=_UNMEASURED_WORKER)
        watched = [pair for pair in loads if pair[0].copied is not None]
        # Bytes for each sample: that a worker copies from the training process, and that it newly keeps.
        self.copied = max(((times.copied or 0) / samples for times, samples in watched), default=_PAGE)
        self.grown = min((times.grown / samples for times, samples in watched), default=0.0)
        self._copyable = min([evidence.workload.object_bytes, *(times.shared for times, _ in loads[:1])])
        self._sizes: dict[int | None, tuple[float, float, int]] = {}

    @property
    def is_leaking(self) -> bool:
        """Whether what the workers keep would take half of the free memory by the end of an epoch."""
        return self.grown * (self._evidence.epoch_samples or 0) > self._evidence.workload.resources.memory_free / 2

    def _size(self, batch_size: int | None) -> tuple[float, float, int]:
        """Return the bytes, the shared bytes and the tensors of the largest batch of this size."""
        if batch_size not in self._sizes:
            same = [pair for pair in self._measured if pair[0].batch_size == batch_size]
            scaled = [((batch_size or 1) / (s.batch_size or 1), m) for s, m in same or self._measured]
            reading = self._evidence.sample_costs
            guess = (reading.sample_bytes if reading else 0) * (batch_size or 1)
            sizes = [(k * m.batch_bytes, k * m.shared_bytes, m.batch_tensors) for k, m in scaled]
            self._sizes[batch_size] = max(sizes, default=(guess, guess, 1))
        return self._sizes[batch_size]

    def copied_by_worker(self, settings: Settings) -> float:
        """Estimate the bytes that one worker will have copied from the training process."""
        samples = (self._evidence.epoch_samples or 2**40) / max(1, settings.num_workers)
        # A persistent worker meets other samples in every epoch.
        return min(self._copyable, self.copied * (2**40 if settings.persistent_workers else samples))

    def needs(self, settings: Settings, *, spare: bool) -> MemoryNeeds:
        """Estimate what the node needs. With `spare`, a validation loader with the same settings runs alongside."""
        total, shared, tensors = self._size(settings.batch_size)
        workers, ranks = settings.num_workers, self._evidence.workload.resources.ranks
        loaders = 2 if spare else 1
        epoch = self._evidence.epoch_samples
        queued = queued_batches(settings)
        if epoch and settings.batch_size:
            queued = min(queued, math.ceil(epoch / settings.batch_size))
        # The pooled hand-over's buffers lie outside /dev/shm. A worker keeps as many as it ever needed at once.
        if self._evidence.workload.shortage:  # then any loader that needs them gets them
            batches, in_files = loaders * queued + HELD_BATCHES * workers, 0
        elif "handover" in dict(settings.boosts):
            batches, in_files = loaders * queued + HELD_BATCHES * workers, (loaders - 1) * queued
        else:
            batches = loaders * queued + HELD_BATCHES
            in_files = batches if workers else 0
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

    def requirements(self, *each: Settings) -> dict[str, float]:
        """Return a profile's `requires` section: enough for any of these settings, as training may fall back."""
        needs = [self.needs(settings, spare=False) for settings in each]
        return {
            "shared_memory_mb": math.ceil(max(need.shared_memory for need in needs) / MB),
            "memory_mb": rounded(max(need.memory for need in needs) // MB, 2) or 0,
        }

    def shortage(self, settings: Settings, *, spare: bool = True) -> str | None:
        """Say what the node lacks for these settings, or return None if they fit."""
        needs, node = self.needs(settings, spare=spare), self._evidence.workload.resources
        room = " with room for a validation loader" if spare else ""
        if node.shared_memory_free is not None and needs.shared_memory > node.shared_memory_free:
            return (
                f"Needs {needs.shared_memory / MB:,.0f} MB of shared memory{room}, and /dev/shm has "
                f"{node.shared_memory_free / MB:,.0f} MB free. In Docker, start with "
                f"--shm-size={math.ceil(2 * needs.shared_memory / 2**30)}g."
            )
        if needs.memory > node.memory_free * (_USABLE_MEMORY if spare else 1):
            copied = self.copied_by_worker(settings)
            cause = ""
            if settings.num_workers * copied * node.ranks > needs.memory / 2:
                cause = (
                    f" Each worker grows by about {copied / MB:,.0f} MB as it reads Python objects: "
                    "keep long lists in NumPy or Arrow arrays."
                )
            return (
                f"Needs {needs.memory / MB:,.0f} MB of memory by the end of an epoch{room}, and "
                f"{node.memory_free / MB:,.0f} MB are free.{cause}"
            )
        if node.open_files is not None and needs.open_files > node.open_files:
            return f"Needs {needs.open_files:,.0f} open files{room}, and {node.open_files:,} are left. Raise ulimit -n."
        return None
