"""Check whether a sampler's items may be drawn sooner than the script's own loader would draw them."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler

from autotune.loading.attribute_watch import AttributeWatch
from autotune.loading.batches import length_of
from autotune.loading.generators import global_generators, held_generators, preserve_generators, state_digest
from autotune.loading.objects import as_written, definition_line, walk_objects
from autotune.loading.signal_handlers import is_from_signal_handler
from autotune.loading.torch_internals import index_sampler
from autotune.measure.failures import failure_from
from autotune.measure.heartbeat import Heartbeat
from autotune.measure.records import Constraint, format_place
from autotune.safety.checks.workers import JobWorkers
from autotune.safety.policy import LONGER_QUEUE, VOUCH

_MAX_DRAWS = 600  # of an epoch, which a check makes
LAST_ITEMS = 2  # of an epoch, at which a sampler may use anything. Some look one batch ahead


def _innermost(sampler: Any) -> Any:
    return sampler.sampler if type(sampler) is BatchSampler else sampler


def is_torch_sampler(sampler: Any) -> bool:
    """Whether it is one of torch's samplers, which take all that they need at an epoch's first draw."""
    return type(_innermost(sampler)).__module__.startswith("torch.utils.data.")


def epoch_length(loader: Any) -> int | None:
    """Return the batches in an epoch, or None. If the sampler draws an epoch to count them, that is undone."""
    sampler = index_sampler(loader)
    with preserve_generators([] if is_torch_sampler(sampler) else [*global_generators(), *sampler_generators(loader)]):
        return length_of(sampler)


def sampler_generators(loader: Any) -> list[Any]:
    """Return the generators that last from one epoch to the next, and that the sampler may draw from."""
    sampler = _innermost(index_sampler(loader))
    if is_torch_sampler(sampler):
        return [generator] if (generator := getattr(sampler, "generator", None)) else []
    return held_generators(sampler, without=loader.dataset)


def watch_sampler(sampler: Any, dataset: Any) -> AttributeWatch:
    """Watch a sampler's attributes, without those of the dataset that it holds."""
    return AttributeWatch({"sampler": sampler}, lambda holder, name, value: True, without=dataset)


@dataclasses.dataclass(frozen=True)
class _LastingDrawJob:
    """A job that finds the first of an epoch's later draws to use what outlasts the epoch.

    It returns that draw's number and what it uses, or None. An epoch's first draw is never made early.
    """

    sampler: Any

    def __call__(self, dataset: Any, heartbeat: Heartbeat) -> tuple[int, str] | None:
        for path, each in walk_objects({"sampler": self.sampler}, code=True, without=dataset):
            if isinstance(each, Iterator):
                return 1, f"takes from the iterator in {as_written(path)}"
        items = iter(self.sampler)
        next(items, None)
        generators = [*global_generators(), *held_generators(self.sampler, dataset)]
        before, attributes = list(map(state_digest, generators)), watch_sampler(self.sampler, dataset)
        for number in range(1, _MAX_DRAWS):
            has_ended = next(items, items) is items
            heartbeat.beat()
            if paths := list(attributes.changes()):
                return number, f"changes {paths[0]}"
            if before != list(map(state_digest, generators)):
                return number, "draws from a generator that outlasts it"
            if has_ended:
                return number, ""
        return None


class SamplerCheck(NamedTuple):
    """How far ahead of the script's own loader a sampler may be drawn from."""

    held_back: int  # the items at an epoch's end that must be drawn when the script's loader would draw them
    constraint: Constraint | None = None  # against drawing any item early


def check_sampler(loader: Any, heartbeat: Heartbeat) -> SamplerCheck:
    """Find out whether the sampler's draws are its own, so that the time at which they are made changes nothing."""
    sampler, length = index_sampler(loader), epoch_length(loader)
    if is_torch_sampler(sampler) and not sampler_generators(loader):
        return SamplerCheck(0)
    try:
        with JobWorkers(loader, heartbeat, 0, _LastingDrawJob(sampler), is_guarded=True) as workers:
            found = workers.results()[0]
    except Exception as error:
        if is_from_signal_handler(error):
            raise
        found = 1, f"cannot be checked ({failure_from(error, 'load').message})"
    if found is None:
        return SamplerCheck(LAST_ITEMS)
    number, what = found
    if not what or (length and number >= length - LAST_ITEMS):
        return SamplerCheck(max(0, (length or 0) - number))
    place = format_place(definition_line(type(_innermost(sampler)).__iter__))
    reason = (
        f"During an epoch its sampler {what}{place}, so loading further ahead could change the order. Draw the whole "
        f"epoch as __iter__ begins, or from a generator that is made there. {VOUCH}"
    )
    return SamplerCheck(0, Constraint(LONGER_QUEUE, reason, vouched_by="num_workers"))
