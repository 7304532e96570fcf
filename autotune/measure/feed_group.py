"""The feeds of loaders that are read together, which a search gives the same settings."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import torch

from autotune.config.knobs import KNOBS
from autotune.config.settings import Settings, WorkerInit, of_workers, with_knobs
from autotune.config.threads import inherited_worker_threads
from autotune.loading.batches import length_of
from autotune.loading.boosts import usable_boosts
from autotune.loading.boosts.shortage import repaired_shortage
from autotune.loading.borrowed import trainer_of
from autotune.loading.building import settings_of
from autotune.loading.engines import engine_for, spawns_workers
from autotune.loading.fingerprints import epoch_owners, object_bytes
from autotune.loading.isolation import collect_device_garbage
from autotune.loading.torch_internals import index_sampler
from autotune.measure import accelerator
from autotune.measure.feed import Feed
from autotune.measure.records import LoaderGroup, Workload
from autotune.measure.usage import resources
from autotune.profiles import machine


class FeedGroup:
    """The feeds of one `LoaderGroup`, of which the first is the `lead`.

    Only the `tunable` knobs may change. `given` has the baseline's knobs that the config states and a loader cannot
    show.
    """

    def __init__(
        self,
        feeds: list[Feed],
        loader_group: LoaderGroup,
        tunable: Collection[str] = KNOBS,
        given: Mapping[str, Any] | None = None,
    ) -> None:
        self.feeds, self.lead, self.loader_group = feeds, feeds[0], loader_group
        self.names = [feed.name for feed in feeds]
        self.asking = True  # the loop is asking for a batch of the first loader, and not of another
        self.ending = False  # the script is exiting
        self.idle = not any(feed.batches for feed in feeds)  # nothing is loading, so a rank may wait for the others
        fixed = {knob for loader in self.loaders for knob in WorkerInit.of(loader).fixed}
        fixed |= {knob for loader in self.loaders for knob in engine_for(loader).fixed}
        if any(feed.rebuilt for feed in feeds):
            fixed.add("persistent_workers")  # they would go with each epoch's loader
        self._trainer = next(filter(None, map(trainer_of, self.loaders)), "")
        if self._trainer:
            fixed |= KNOBS.keys() - {"intra_op_threads"}
        self._tunable = set(tunable) - fixed
        self.can_pin = accelerator.can_pin()
        self.baseline = self._baseline(given or {})

    @property
    def loaders(self) -> list[Any]:
        return [loader for feed in self.feeds if (loader := feed.loader) is not None]

    def _baseline(self, given: Mapping[str, Any]) -> Settings:
        """Return the settings that the loader has without autotune. Those that the config gives come first."""
        loader = self.lead.loader
        threads = {
            "intra_op_threads": given.get("intra_op_threads") or torch.get_num_threads(),
            "worker_threads": WorkerInit.of(loader).threads
            or given.get("worker_threads")
            or given.get("intra_op_threads")  # workers inherit the BLAS limit
            or inherited_worker_threads(),
        }
        stated = {knob: value for knob, value in given.items() if knob in self._tunable and knob not in threads}
        found = with_knobs(settings_of(loader), **threads | stated)
        return with_knobs(found, pin_memory=found.pin_memory and self.can_pin)

    def epoch_samples(self) -> int | None:
        """Count one rank's samples in an epoch of the first loader. None if that is not known."""
        loader = self.lead.loader
        if self.lead.stream:
            items = length_of(loader.dataset)
            return items and items * (1 if loader.batch_sampler is not None else self.lead.largest_batch)
        batches, size = length_of(sampler := index_sampler(loader)), settings_of(loader).batch_size
        if type(sampler) is torch.utils.data.BatchSampler:
            return length_of(sampler.sampler)
        if batches and not size and loader.batch_sampler is not None:
            size = len(self.lead.recent[0] if self.lead.recent else next(iter(sampler)))
        return batches and batches * (size or 1)

    def workload(self) -> Workload:
        """Describe the loaders and the machine, as if this were the only rank."""
        loaders, here = self.loaders, machine.detect(1)
        unusable_gpu = here.gpu if here.gpu and accelerator.is_unusable() else None
        return Workload(
            machine=dataclasses.replace(here, gpu=None) if unusable_gpu else here,
            resources=resources(1),
            baseline=self.baseline,
            tunable=tuple(sorted(self._tunable)),
            stream=any(feed.stream for feed in self.feeds),
            epoch_samples=self.epoch_samples(),
            has_worker_init=any(WorkerInit.of(loader).user_fn is not None for loader in loaders),
            has_set_epoch=any(epoch_owners(loader.dataset) for loader in loaders),
            can_pin=self.can_pin,
            unusable_gpu=unusable_gpu,
            object_bytes=object_bytes([loader.dataset for loader in loaders]),
            loader_group=self.loader_group,
            boosts=tuple(sorted(self._usable_boosts())),
            spawns=any(map(spawns_workers, loaders)),
            trainer=self._trainer,
            shortage=repaired_shortage(),
        )

    def _usable_boosts(self) -> set[str]:
        """Return the boosts that any loader can take. A trial of the cache must be able to load samples again."""
        usable = set[str]().union(*map(usable_boosts, self.loaders))
        return usable if all(feed.takes_indices for feed in self.feeds) else usable - {"cache"}

    def switch(self, settings: Settings) -> None:
        """Give all feeds `settings`. Under the baseline, each loader keeps the script's own."""
        is_baseline = with_knobs(settings, intra_op_threads=self.baseline.intra_op_threads) == self.baseline
        has_own_workers = of_workers(settings) == of_workers(self.baseline)
        for feed in self.feeds:
            feed.switch(None if is_baseline and feed is not self.lead else settings, is_baseline=has_own_workers)
        if has_own_workers and settings.num_workers:
            collect_device_garbage()
        self.idle = False

    def start(self) -> None:
        """Start the workers of all feeds at once, as `zip` does."""
        for feed in self.feeds:
            if feed.current:
                feed.current.start()

    def stop(self) -> None:
        for feed in self.feeds:
            feed.stop()
        self.idle = True

    def worker_ids(self) -> list[int]:
        return [pid for feed in self.feeds for pid in feed.worker_ids()]
