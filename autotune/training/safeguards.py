"""Keep a loader with tuned settings giving the data that it gave without them, for the whole of training.

The safeguards act when a loader starts iterating, because frameworks rebuild loaders and keep only their
`worker_init_fn`.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from autotune.config.errors import warn_once
from autotune.config.knobs import THREAD_KNOBS, WORKER_ARGUMENTS
from autotune.config.settings import (
    Settings,
    TuningInfo,
    WorkerInit,
    describe_changes,
    has_other_workers,
    needs_safeguards,
    of_workers,
    with_knobs,
)
from autotune.config.threads import inherited_worker_threads
from autotune.loading.boosts import install_boosts, set_cache_limit
from autotune.loading.borrowed import trainer_of
from autotune.loading.building import settings_of, with_boosts
from autotune.loading.engines import engine_for
from autotune.loading.hooks import Layer, apply_step_threads, register
from autotune.loading.isolation import freezing_garbage, isolating_forks
from autotune.loading.torch_internals import around_batches, end_workers_at_exit
from autotune.profiles.identity import LoaderInfo
from autotune.profiles.resolver import Resolution

if TYPE_CHECKING:
    from autotune.training.tuned_feed import TunedFeed


def _new_safeguard(loader: Any, tuning: TuningInfo) -> "_Safeguard | TunedFeed":
    """Set a tuned loader's safeguards up. It imports the checks only now, so that building a loader stays quick."""
    from autotune.loading.live_engine import can_replace_workers
    from autotune.safety.late_check import is_all_torch
    from autotune.training.tuned_feed import TunedFeed

    set_cache_limit(tuning.cache_limit)
    if loader.worker_init_fn.boosts and not tuning.is_about(loader.dataset):
        engine_for(loader).retune(loader, tuning.plain)  # the boosts were checked and timed on another dataset
    init = loader.worker_init_fn
    tuned = with_knobs(settings_of(loader), worker_threads=init.threads, **dict(init.boosts))
    baseline = with_baseline_workers(tuned, tuning)
    needs_evidence = of_workers(tuned) != of_workers(baseline) and not (tuning.is_vouched_for or is_all_torch(loader))
    is_map = not isinstance(loader.dataset, torch.utils.data.IterableDataset)
    # Without workers torch would skip the loader's `worker_init_fn`, which its dataset may need.
    can_start_untuned = not tuning.is_repair and bool(baseline.num_workers or not init.user_fn)
    if needs_evidence and is_map and can_start_untuned and can_replace_workers(loader):
        return TunedFeed.of(loader, baseline, tuned, tuning)
    return _Safeguard(loader, tuning)


class _Safeguard:
    """The safeguards of a loader that keeps torch's own iterator, and so has its tuned settings from the start."""

    def __init__(self, loader: Any, tuning: TuningInfo) -> None:
        from autotune.loading.batches import SharedTensorLimiter
        from autotune.loading.pinning import PinningGuard
        from autotune.safety.changes import ChangeDetector
        from autotune.safety.late_check import check_tuned_loader
        from autotune.safety.seeding import reseeding_for

        engine = engine_for(loader)
        self._baseline = baseline = with_baseline_workers(settings_of(loader), tuning)
        settings, repeats, self.remark, files, self._is_checked = check_tuned_loader(loader, baseline, tuning)
        if (required := engine.required_workers(loader)) not in (None, settings.num_workers):
            settings = with_knobs(settings, num_workers=required)
            self.remark = f"its checkpoint needs num_workers={required}"
        if settings != settings_of(loader):  # this also drops the boosts
            engine.retune(loader, dataclasses.replace(settings, worker_threads=loader.worker_init_fn.threads))
        if is_changed := has_other_workers(baseline, settings) and engine.has_processes:
            reseed = reseeding_for(loader, baseline, repeats=repeats)
            loader.worker_init_fn = dataclasses.replace(loader.worker_init_fn, reseed=reseed)
        self._has_first_workers = is_changed and not baseline.num_workers
        self._loader = weakref.ref(loader)
        self._limiter, self._detector = SharedTensorLimiter(), ChangeDetector(dict(files))
        self._changed_in_epoch, self._pinning = False, PinningGuard(baseline)
        self._iterators = weakref.WeakSet[Any]()

    def start(self, loader: Any, real: Callable[[], Any]) -> Any:
        """Return the iterator of the next epoch."""
        from autotune.safety.changes import warn_of_restart

        engine = engine_for(loader)
        if self._changed_in_epoch:
            engine.retune(loader, self._baseline)
            return real()
        if loader.persistent_workers and not self._baseline.persistent_workers:
            engine.detach_unfinished_iterator(loader)
            if paths := self._detector.remember(loader):
                engine.end_workers(loader)
                warn_of_restart(paths[0])
            elif self._baseline.num_workers:
                engine.draw_as_if_restarted(loader)
        elif self._has_first_workers:
            self._detector.remember(loader)
        with isolating_forks() if self._is_checked else freezing_garbage(), self._pinning.starting(loader):
            iterator = real()
        end_workers_at_exit(iterator)
        settings = settings_of(loader)
        if (self._has_first_workers or self._pinning.covers(settings)) and iterator not in self._iterators:
            self._iterators.add(iterator)
            around_batches(iterator, functools.partial(self._take, settings, type(loader.dataset).__name__))
        return iterator

    def _take(self, settings: Settings, dataset: str, fetch: Callable[[], Any]) -> Any:
        """Fetch a batch of an iterator with these settings, and return what the loop is to get."""
        from autotune.loading.pinning import warn_of_no_pinning

        batch = fetch()
        if self._has_first_workers:
            self._on_batch(batch)
        batch = self._pinning.deliver(batch, settings)
        if self._pinning.refusal and settings.pin_memory:
            warn_of_no_pinning(dataset, self._pinning.refusal)
        return batch

    def _on_batch(self, batch: Any) -> None:
        """Make up for the two things that only a loader without workers allows: keeping tensors, and changing data."""
        self._limiter(batch)
        if self._changed_in_epoch or not self._detector.is_due or (loader := self._loader()) is None:
            return
        if paths := self._detector.look(loader):
            self._changed_in_epoch = True
            warn_once(
                f"{paths[0]} changed during an epoch, and the workers will not see that. From the next epoch on the "
                "loader has none, as it had untuned. To have none from the start, put 'num_workers: 0' under 'search:'."
            )


_safeguards: weakref.WeakKeyDictionary[Any, "_Safeguard | TunedFeed"] = weakref.WeakKeyDictionary()


def with_baseline_workers(settings: Settings, tuning: TuningInfo) -> Settings:
    """Return a tuned loader's `settings` with the workers and the pinning that it had untuned, and no boosts."""
    knobs = {knob: getattr(tuning.baseline, knob) for knob in ("num_workers", "pin_memory", *WORKER_ARGUMENTS)}
    return with_knobs(dataclasses.replace(settings, boosts=()), **knobs)


def _prepare(loader: Any) -> str:
    """Set a tuned loader's safeguards up, the first time. Returns why they took settings back, if they did."""
    if loader in _safeguards or not (tuning := WorkerInit.of(loader).tuning):
        return ""
    safeguard = _safeguards[loader] = _new_safeguard(loader, tuning)
    return safeguard.remark if isinstance(safeguard, _Safeguard) else ""


def _start(loader: Any, real: Callable[[], Any]) -> Any:
    """Handle `iter(loader)`: check a tuned loader before its first epoch, and start each under its safeguards."""
    if remark := _prepare(loader):
        name = type(loader.dataset).__name__
        warn_once(f"The loader over {name} runs with num_workers={loader.num_workers}, and not as tuned: {remark}")
    return _safeguards[loader].start(loader, real) if loader in _safeguards else real()


def install_safeguards() -> None:
    """Make the tuned loaders of this process apply their safeguards and their boosts."""
    install_boosts()
    register(Layer.SAFEGUARDS, _start)


class _GuardedInit(WorkerInit):
    """Installs the safeguards when unpickled, as `torch.multiprocessing.spawn` may send a loader to a new rank."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        install_safeguards()


def with_safeguards(init: WorkerInit, tuning: TuningInfo, settings: Settings) -> WorkerInit:
    """Return the `worker_init_fn` for a loader with the tuned `settings`, marked for safeguards if it needs any."""
    if not needs_safeguards(tuning.baseline, settings):
        return init
    install_safeguards()
    return dataclasses.replace(_GuardedInit(**vars(init)), tuning=tuning)


def retune_safely(loader: Any, settings: Settings, tuning: TuningInfo) -> str:
    """Give an existing loader tuned settings and their safeguards. Returns why any setting was taken back, or ""."""
    engine_for(loader).retune(loader, settings)
    loader.worker_init_fn = with_safeguards(loader.worker_init_fn, tuning, settings)
    return _prepare(loader)


def apply_resolution(loader: Any, info: LoaderInfo, resolution: Resolution) -> str:
    """Give a script's loader the settings that were resolved for it. Returns a line that says what changed."""
    own = settings_of(loader)
    is_training_loader = resolution.recorded is None or resolution.recorded.tuned
    knobs = resolution.knobs | {"batch_size": own.batch_size}
    if trainer_of(loader):
        knobs = {knob: value for knob, value in knobs.items() if knob == "intra_op_threads"}
    if is_training_loader:
        knobs = {knob: value for knob, value in resolution.config.baseline.items() if knob in THREAD_KNOBS} | knobs
    # Merely asking fixes this thread's count, which a pin thread of the script's may be about to set to one.
    threads = torch.get_num_threads() if knobs.get("intra_op_threads") else None
    before = with_knobs(own, intra_op_threads=threads, worker_threads=inherited_worker_threads())
    plain = with_knobs(own, **knobs)
    settings = with_boosts(plain, resolution) if engine_for(loader).has_processes else plain
    remark = retune_safely(loader, settings, resolution.tuning_info(before, plain)).rstrip(".")
    if not remark and loader.worker_init_fn.reseed:
        remark = "its workers are reseeded"
    if is_training_loader:
        apply_step_threads(settings)
    settings = with_knobs(settings, num_workers=loader.num_workers, persistent_workers=loader.persistent_workers)
    changes = describe_changes(before, dataclasses.replace(settings, boosts=loader.worker_init_fn.boosts))
    source = f"{resolution.source}; {remark}" if remark else resolution.source
    return f"{changes or 'changed nothing'} for {info.id.label} (from {source})"
