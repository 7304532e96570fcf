"""The data checks of a live loader. They pause its training, and are made once."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator
from typing import Any

from autotune.engines.internals import index_sampler
from autotune.engines.steered import keeping_interrupts
from autotune.engines.stock import leaving_no_worker
from autotune.holds import NO_WORKERS, restarts
from autotune.measure.check.checker import Checker
from autotune.measure.check.draws import draws_at_all
from autotune.measure.repairs.reseeding import held_generators
from autotune.measure.workspace import Workspace
from autotune.settings import Settings, changed
from autotune.steering.feed import LiveFeed
from autotune.steering.samplers import DrawsAsItGoes, is_torchs
from autotune.steering.seeding import Salts, salts_here
from autotune.vetting import STREAM_SECONDS


@dataclasses.dataclass(frozen=True)
class Found:
    """What the checks say of a loader."""

    refusal: str = ""  # why no other copies of the dataset may read it
    keeps_samples: bool = False
    reseed: bool = False


@contextlib.contextmanager
def checker_for(feed: LiveFeed) -> Iterator[Checker]:
    def keys(count: int) -> list[Any]:
        """Those that were read last. The sampler's own would use up its random numbers."""
        items = reversed(feed.recent)
        recent = list(items) if feed.loader.batch_sampler is None else [key for item in items for key in item]
        return (recent or list(range(min(count, len(feed.loader.dataset)))))[:count]

    with tempfile.TemporaryDirectory() as folder, leaving_no_worker(), keeping_interrupts():
        workspace = Workspace(folder, feed.patience(feed.loader))
        yield Checker(lambda: feed.loader, workspace, keys, feed.own, STREAM_SECONDS)


def check_sampler(feed: LiveFeed, checker: Checker) -> None:
    sampler = index_sampler(feed.loader)
    feed.may_draw_early = is_torchs(sampler) or not checker.reference.in_workers(0, DrawsAsItGoes(sampler))[0]


def check_data(feed: LiveFeed, checker: Checker, settings: Settings, *, trains: bool) -> Found:
    if feed.own.num_workers == 1:  # it may share a file with the check's workers
        feed.wait_until_idle()
    check = checker.check(settings if feed.is_stream else changed(settings, num_workers=2))
    if reason := check.problem or next((hold.reason for hold in check.holds if hold.against != NO_WORKERS), ""):
        return Found(reason)
    keeps = checker.inspect().kept is not None
    if keeps and not restarts(feed.own):
        return Found("Its dataset keeps what it has read, and other workers would not have that")
    if feed.is_stream:
        _, first, second = checker.reference.passes
        is_fixed = first.complete and first.samples == second.samples
        return Found("" if is_fixed else "Its stream is random, or too long to be checked", keeps)
    if not trains and (draws_at_all(checker.reference) or held_generators(feed.loader.collate_fn)):
        return Found("It draws random numbers, and other workers would evaluate on other ones")
    check_sampler(feed, checker)
    return Found("", keeps, check.reseed)


def worker_salts(feed: LiveFeed) -> Salts:
    """How the script's own first worker seeds its generators, which may depend on the rank."""
    with checker_for(feed) as checker:
        salts: Salts = checker.reference.in_workers(1, _Salts(feed.loader.collate_fn))[0]
    return salts


@dataclasses.dataclass(frozen=True)
class _Salts:
    collate: Any

    def __call__(self, dataset: Any, workspace: Workspace) -> Salts:
        return salts_here(dataset, self.collate)
