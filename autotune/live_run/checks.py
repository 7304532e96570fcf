"""The data checks of a live loader. They pause its training, and are made once."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator
from typing import Any

from autotune.config.settings import Settings, with_knobs
from autotune.live_run.feed import LiveFeed
from autotune.loading.engines import kill_workers_on_error
from autotune.loading.live_engine import preserve_interrupts
from autotune.loading.torch_internals import index_sampler
from autotune.measure.heartbeat import Heartbeat
from autotune.safety.checks.checker import DataChecker
from autotune.safety.checks.randomness import uses_randomness
from autotune.safety.checks.samplers import LazySamplerJob, is_torch_sampler
from autotune.safety.holds import NO_WORKERS, restarts_workers
from autotune.safety.in_training import STREAM_SECONDS
from autotune.safety.seeding import BaseSeeds, current_base_seeds, held_generators


@dataclasses.dataclass(frozen=True)
class Found:
    """What the checks say of a loader."""

    refusal: str = ""  # why no other copies of the dataset may read it
    keeps_samples: bool = False
    reseed: bool = False


@contextlib.contextmanager
def checker_for(feed: LiveFeed) -> Iterator[DataChecker]:
    def keys(count: int) -> list[Any]:
        """Those that were read last. The sampler's own would use up its random numbers."""
        items = reversed(feed.recent)
        recent = list(items) if feed.loader.batch_sampler is None else [key for item in items for key in item]
        return (recent or list(range(min(count, len(feed.loader.dataset)))))[:count]

    with tempfile.TemporaryDirectory() as folder, kill_workers_on_error(), preserve_interrupts():
        workspace = Heartbeat(folder, feed.patience(feed.loader))
        yield DataChecker(lambda: feed.loader, workspace, keys, feed.own, STREAM_SECONDS)


def check_sampler(feed: LiveFeed, checker: DataChecker) -> None:
    sampler = index_sampler(feed.loader)
    feed.may_draw_early = is_torch_sampler(sampler) or not checker.reference.in_workers(0, LazySamplerJob(sampler))[0]


def check_data(feed: LiveFeed, checker: DataChecker, settings: Settings, *, trains: bool) -> Found:
    if feed.own.num_workers == 1:  # it may share a file with the check's workers
        feed.wait_until_idle()
    check = checker.check(settings if feed.is_stream else with_knobs(settings, num_workers=2))
    if reason := check.problem or next((hold.reason for hold in check.holds if hold.against != NO_WORKERS), ""):
        return Found(reason)
    keeps = checker.inspect().kept is not None
    if keeps and not restarts_workers(feed.own):
        return Found("Its dataset keeps what it has read, and other workers would not have that")
    if feed.is_stream:
        _, first, second = checker.reference.passes
        is_fixed = first.complete and first.samples == second.samples
        return Found("" if is_fixed else "Its stream is random, or too long to be checked", keeps)
    if not trains and (uses_randomness(checker.reference) or held_generators(feed.loader.collate_fn)):
        return Found("It draws random numbers, and other workers would evaluate on other ones")
    check_sampler(feed, checker)
    return Found("", keeps, check.reseed)


def worker_salts(feed: LiveFeed) -> BaseSeeds:
    """How the script's own first worker seeds its generators, which may depend on the rank."""
    with checker_for(feed) as checker:
        salts: BaseSeeds = checker.reference.in_workers(1, _Salts(feed.loader.collate_fn))[0]
    return salts


@dataclasses.dataclass(frozen=True)
class _Salts:
    collate: Any

    def __call__(self, dataset: Any, workspace: Heartbeat) -> BaseSeeds:
        return current_base_seeds(dataset, self.collate)
