"""In training: check a loader that gets tuned settings, and that the search did not check."""

import dataclasses
import multiprocessing.connection
import socket
import tempfile
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from autotune.config.settings import Settings, with_knobs
from autotune.config.threads import TuningInfo
from autotune.loading.batches import length_of
from autotune.loading.building import settings_of
from autotune.loading.fingerprints import loader_description
from autotune.loading.objects import walk_objects
from autotune.measure.failures import failure_from
from autotune.measure.heartbeat import Heartbeat
from autotune.profiles.machine import world_size
from autotune.safety.checks.checker import DataChecker
from autotune.safety.holds import UNPROVEN_COUNTS, has_other_workers, restarts_workers
from autotune.safety.seeding import held_generators

STREAM_SECONDS = 6.0


class Vetted(NamedTuple):
    settings: Settings
    repeats: bool = False  # its workers must be reseeded
    remark: str = ""  # why the settings are not the tuned ones


# Scripts build their loaders anew for each epoch.
_known: dict[tuple[Any, ...], Vetted] = {}


def vetted(loader: Any, untuned: Settings, origin: TuningInfo) -> Vetted:
    """The settings that the loader may have."""
    dataset, tuned = loader.dataset, settings_of(loader)
    is_stream, was_searched = isinstance(dataset, IterableDataset), origin.searched in ("", type(dataset).__name__)
    if not has_other_workers(untuned, tuned) or (was_searched and origin.checked):
        return Vetted(tuned, origin.reseed)
    # A profile that does not say what was checked had all but a stream's length and the random draws checked.
    if was_searched and not is_stream and not held_generators(dataset, loader.collate_fn):
        return Vetted(tuned)
    if is_stream and is_read_once(dataset):
        return Vetted(untuned, remark="checking its stream would take samples away from training.")
    key = type(dataset), length_of(dataset), loader_description(loader), tuned, untuned, origin
    if key not in _known:
        try:
            with tempfile.TemporaryDirectory() as folder:
                _known[key] = _check(loader, untuned, origin.trusts_stream or was_searched, Heartbeat(folder))
        except Exception as error:  # the untuned loader may well work
            _known[key] = Vetted(untuned, remark=f"it could not be checked ({failure_from(error, 'load').message}).")
    return _known[key]


def is_read_once(stream: Any) -> bool:
    channels = (socket.socket, multiprocessing.connection.Connection)
    return any(issubclass(type(value), channels) for _, value in walk_objects(stream, code=True))


def _check(loader: Any, untuned: Settings, trusts_stream: bool, workspace: Heartbeat) -> Vetted:
    tuned = settings_of(loader)

    def keys(count: int) -> list[int]:  # not from the sampler, which would use up random numbers
        return list(range(0, len(loader.dataset), max(1, len(loader.dataset) // count)))

    checker = DataChecker(lambda: loader, workspace, keys, untuned, STREAM_SECONDS)
    found = checker.check(tuned if tuned.num_workers else untuned)
    if found.problem:
        most = found.fails_from - 1 if found.fails_from else untuned.num_workers
        return Vetted(with_knobs(untuned, num_workers=min(most, untuned.num_workers)), remark=found.problem)
    for hold in found.holds:
        if hold.covers(untuned, tuned) and not (trusts_stream and hold.against == UNPROVEN_COUNTS):
            return Vetted(untuned, remark=hold.reason)
    if not restarts_workers(untuned) and checker.inspect().kept is not None:
        return Vetted(untuned, remark="its dataset keeps what it has read, and other workers would not have that.")
    if checker.is_stream and world_size() > 1 and not trusts_stream:
        return Vetted(untuned, remark="the search did not check its stream, and all ranks must have one worker count.")
    if found.shards:
        tuned = dataclasses.replace(tuned, num_workers=min(tuned.num_workers, found.shards))
    return Vetted(tuned, found.reseed)
