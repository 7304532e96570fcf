"""The search's memory budget, for a live loader."""

import contextlib

import psutil

from autotune import machine
from autotune.measure import state
from autotune.measure.batches import Size, length_of
from autotune.measure.usage import resources
from autotune.records import Loads, Measurement, Record, Request, Workload
from autotune.search.evidence import Evidence
from autotune.search.memory import Memory
from autotune.search.space import Space
from autotune.settings import Settings
from autotune.steering.feed import LiveFeed


def memory_of(feed: LiveFeed, now: Settings, batch: Size) -> Memory:
    """For all the node's ranks, from what one batch and one worker are seen to take."""
    dataset, here = feed.loader.dataset, machine.detect()
    workload = Workload(
        here,
        resources(here.ranks_per_node),
        now,
        (),
        epoch_samples=length_of(dataset),
        object_bytes=state.object_bytes(dataset),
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
    return Memory(Evidence(workload, Space({}, ()), (Record(Request("trial", now), seen),)))


def _of_a_worker(feed: LiveFeed) -> Loads | None:
    with contextlib.suppress(psutil.Error, IndexError):
        used = psutil.Process(feed.workers()[0].pid).memory_full_info()
        return Loads(0, (), (), 0.0, private=used.uss, shared=used.rss - used.uss)
    return None
