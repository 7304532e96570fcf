"""The search's memory budget, for a live loader."""

import contextlib

import psutil

from autotune.config.settings import Settings
from autotune.live_run.feed import LiveFeed
from autotune.loading.batches import BatchSize, length_of
from autotune.loading.fingerprints import object_bytes
from autotune.measure.evidence import Evidence, Space
from autotune.measure.records import LoadTimes, Measurement, Record, Request, Workload
from autotune.measure.usage import resources
from autotune.profiles import machine
from autotune.safety.memory import MemoryBudget


def memory_of(feed: LiveFeed, now: Settings, batch: BatchSize) -> MemoryBudget:
    """For all the node's ranks, from what one batch and one worker are seen to take."""
    dataset, here = feed.loader.dataset, machine.detect()
    workload = Workload(
        here,
        resources(here.ranks_per_node),
        now,
        (),
        epoch_samples=length_of(dataset),
        object_bytes=object_bytes(dataset),
    )
    seen = Measurement(
        samples_per_sec=0,
        steady_per_sec=0,
        error=0,
        batch_samples=feed.pace.batch_samples or 1,
        step_seconds=0,
        batch_bytes=batch.total,
        shared_bytes=batch.shared,
        batch_tensors=batch.tensors,
        loads=_of_a_worker(feed),
    )
    return MemoryBudget(Evidence(workload, Space({}, ()), (Record(Request("trial", now), seen),)))


def _of_a_worker(feed: LiveFeed) -> LoadTimes | None:
    with contextlib.suppress(psutil.Error, IndexError):
        used = psutil.Process(feed.workers()[0].pid).memory_full_info()
        return LoadTimes(0, (), (), 0.0, private=used.uss, shared=used.rss - used.uss)
    return None
