"""In training: see to it that a loader with tuned settings gives what it gave untuned.

It works where a loader starts iterating, as frameworks rebuild loaders and keep only their `worker_init_fn`.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

from autotune.config.errors import warn_once
from autotune.config.knobs import BOOSTS
from autotune.config.settings import Settings, changed_knobs, with_knobs
from autotune.config.threads import TuningInfo, WorkerInit
from autotune.loading.boosts import install_boosts, unsupported_boosts
from autotune.loading.building import settings_of
from autotune.loading.hooks import before_workers_start, engine_for
from autotune.loading.torch_internals import on_batches
from autotune.profiles.resolver import Resolution
from autotune.safety.holds import has_other_workers


class _Safeguard:
    """Of one loader. The modules that it needs are imported only then, so that building a loader stays quick."""

    def __init__(self, loader: Any, origin: TuningInfo) -> None:
        from autotune.loading.batches import SharedTensorLimiter
        from autotune.safety.changes import Watch
        from autotune.safety.in_training import vetted
        from autotune.safety.seeding import reseeding_for

        engine = engine_for(loader)
        if loader.worker_init_fn.boosts and origin.boosted_for not in ("", type(loader.dataset).__name__):
            _unboost(loader, origin)
        init = loader.worker_init_fn
        self._untuned = untuned = with_knobs(
            settings_of(loader), num_workers=origin.workers, persistent_workers=origin.persistent
        )
        settings, repeats, self.remark = vetted(loader, untuned, origin)
        if (bound := engine.bound_workers(loader)) not in (None, settings.num_workers):
            settings, self.remark = with_knobs(settings, num_workers=bound), f"its checkpoint needs num_workers={bound}"
        if settings != settings_of(loader):
            engine.retune(loader, dataclasses.replace(settings, worker_threads=init.threads))  # and without boosts
        if has_other_workers(untuned, settings) and engine.has_processes:
            after = reseeding_for(loader, untuned, repeats=repeats)
            loader.worker_init_fn = dataclasses.replace(loader.worker_init_fn, after=after)
        self._has_new_workers = bool(settings.num_workers) and not untuned.num_workers and engine.has_processes
        self._keeping, self._watch = SharedTensorLimiter(), Watch(loader)
        self._state: dict[str, object] | None = None
        self._iterators = weakref.WeakSet[Any]()

    def start(self, loader: Any, real: Callable[[], Any]) -> Any:
        if self._watch.has_seen_a_change:
            engine_for(loader).retune(loader, self._untuned)
            return real()
        if loader.persistent_workers and not self._untuned.persistent_workers:
            engine_for(loader).part_from_open_pass(loader)
            self._keep_current(loader)
        iterator = real()
        if self._has_new_workers:
            self._watch.begin(self._state)
            if iterator not in self._iterators:
                self._iterators.add(iterator)
                on_batches(iterator, self._keeping)
                on_batches(iterator, self._watch)
        return iterator

    def _keep_current(self, loader: Any) -> None:
        """Persistent workers have the dataset as it was when they started."""
        from autotune.loading.fingerprints import changed_paths, fingerprint

        before, self._state = self._state, fingerprint(loader)
        if before and (paths := changed_paths(before, self._state)):
            engine_for(loader).end_workers(loader)
            warn_once(f"{paths[0]} changed between epochs, so the persistent workers are started again to see it.")
        elif self._untuned.num_workers:
            engine_for(loader).draw_as_if_restarted(loader)


def _unboost(loader: Any, origin: TuningInfo) -> None:
    """The boosts were checked and timed on another dataset."""
    boosted = with_knobs(settings_of(loader), worker_threads=loader.worker_init_fn.threads)
    engine_for(loader).retune(loader, with_knobs(boosted, **dict(origin.unboosted)))


_safeguards: weakref.WeakKeyDictionary[Any, _Safeguard] = weakref.WeakKeyDictionary()


def prepare_safeguards(loader: Any) -> str:
    """Take back the settings that are not safe for this loader. Returns why, if it did."""
    init = loader.worker_init_fn
    if loader in _safeguards or not (isinstance(init, WorkerInit) and init.origin):
        return ""
    _safeguards[loader] = _Safeguard(loader, init.origin)
    return _safeguards[loader].remark


def _start(loader: Any, real: Callable[[], Any]) -> Any:
    if remark := prepare_safeguards(loader):
        name = type(loader.dataset).__name__
        warn_once(f"The loader over {name} runs with num_workers={loader.num_workers}, and not as tuned: {remark}")
    return _safeguards[loader].start(loader, real) if loader in _safeguards else real()


@functools.cache
def install_safeguards() -> None:
    install_boosts()
    before_workers_start(_start)


class _Guarded(WorkerInit):
    def __setstate__(self, state: dict[str, Any]) -> None:
        """A loader may be sent to another process to train there, as with `torch.multiprocessing.spawn`."""
        vars(self).update(state)
        install_safeguards()


def with_safeguards(init: WorkerInit, origin: TuningInfo, plain: Settings, tuned: Settings) -> WorkerInit:
    """`init`, for a loader that is to have the safeguards. `plain` is `tuned` as it would be without boosts."""
    install_safeguards()
    unboosted = tuple(changed_knobs(tuned, plain).items())
    return dataclasses.replace(_Guarded(**vars(init)), origin=dataclasses.replace(origin, unboosted=unboosted))


def usable_boost(found: Resolution) -> dict[str, Any]:
    """The profile's boosts and their knobs, unless this torch or this platform lacks something for them."""
    if lacking := unsupported_boosts(name for name in found.boost if name in BOOSTS):
        warn_once(
            f"This torch version or platform does not support the boost '{lacking[0]}' of {found.source}. "
            "Using its plain settings."
        )
    return {} if lacking else found.boost
