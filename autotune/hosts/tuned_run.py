"""Under `autotune run`: give the script's loaders the profile's settings, and say what that changed."""

import atexit
import dataclasses
import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from autotune.config.environment import LaunchInfo
from autotune.config.errors import ProfileError, warn_once
from autotune.config.knobs import THREAD_KNOBS
from autotune.config.settings import describe_changes, with_knobs
from autotune.config.threads import WorkerInit, inherited_worker_threads
from autotune.config.train_config import Config, config_or_blank
from autotune.loading.batches import sample_shape
from autotune.loading.building import settings_of
from autotune.loading.hooks import before_workers_start, engine_for
from autotune.loading.registry import LoaderRegistry
from autotune.loading.torch_internals import on_batches
from autotune.measure.records import LoaderInfo
from autotune.profiles.identity import LoaderEntry, recognise
from autotune.profiles.resolver import Resolution, resolve
from autotune.profiles.storage import Profile, all_profiles, profile_loaders
from autotune.safety.holds import has_other_workers
from autotune.safety.safeguards import install_safeguards, prepare_safeguards, usable_boost, with_safeguards

_STEPS_BEFORE_WARNING = 20


@functools.cache
def _say(line: str) -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print(f"autotune: {line}", file=sys.stderr)


def _recorded(profile: Profile | None, signs: LoaderInfo) -> LoaderEntry | None:
    return recognise(profile_loaders(profile), signs.name, signs.items, signs.twin) if profile else None


class _Applier:
    def __init__(self, orders: LaunchInfo) -> None:
        self._orders, self._names = orders, LoaderRegistry()
        self._settled = False  # the user has been told what became of the training loader

    @functools.cached_property
    def _config(self) -> Config:
        return config_or_blank(Path(self._orders.config))

    @functools.cached_property
    def _profiles(self) -> list[Profile]:
        """Those of all machines: which is this job's shows only once its launcher has said how many ranks it has."""
        return [profile for profile in all_profiles(self._config)[0] if profile_loaders(profile)]

    def _is_wanted(self, signs: LoaderInfo) -> bool:
        known = [seen for profile in self._profiles if (seen := _recorded(profile, signs))]
        if known or (self._profiles and self._config.command):
            return any(seen.tuned or seen.settings for seen in known)
        if choice := self._config.train_loader:
            return self._names.matches(signs.name, choice)
        return signs.name == next((each for each in self._names.order if ", shuffled, no." in each), None)

    def start(self, loader: Any, real: Callable[[], Any]) -> Any:
        signs, init = self._names.of(loader), loader.worker_init_fn
        if isinstance(init, WorkerInit):  # it came by before, or from load_tuned_loader()
            if init.train and not self._settled:
                self._settled = True
                _say("changed nothing: the script gets its settings from load_tuned_loader()")
            return real()
        if not self._is_wanted(signs):
            return real()
        found = self._look_up(signs)
        seen = _recorded(found.profile, signs)
        self._apply(loader, signs, seen, found)
        iterator = real()
        if seen and seen.shape and not found.is_stale:
            on_batches(iterator, functools.partial(_compare_shape, seen, found.source, itertools.count()))
        return iterator

    def _look_up(self, signs: LoaderInfo) -> Resolution:
        config, filled = self._config, self._orders.batch_size

        def changes(profile: Profile) -> list[str]:
            seen = _recorded(profile, signs) or next(iter(profile_loaders(profile)), None)
            # A `dataset` config may name the same data through another loader.
            own = {"loader_class": signs.loader_class, "items": signs.items} if config.command else {}
            return seen.changes(batch_size=signs.batch_size, **own) if seen else []

        found = resolve(config, strict=False, passed=() if filled else ("batch_size",), changes=changes)
        if filled and not found.is_stale and filled != (size := (config.baseline | found.tuned)["batch_size"]):
            raise ProfileError(
                f"{{batch_size}} was filled with {filled}, but {found.source} has {size} for this job. "
                "Set AUTOTUNE_RANKS to the number of ranks per node."
            )
        return found

    def _apply(self, loader: Any, signs: LoaderInfo, seen: LoaderEntry | None, found: Resolution) -> None:
        engine, name = engine_for(loader), signs.name.removesuffix(", no. 1")
        if is_first := seen is None or seen.tuned:
            self._settled = True
            knobs = {knob: value for knob, value in self._config.baseline.items() if knob in THREAD_KNOBS} | found.tuned
        else:
            assert seen
            knobs = {
                k: v for k, v in (seen.settings or {}).items() if not (found.is_stale and k == "persistent_workers")
            }
            knobs |= self._config.fixed if knobs else {}
        knobs.pop("batch_size", None)
        before = with_knobs(
            settings_of(loader), intra_op_threads=torch.get_num_threads(), worker_threads=inherited_worker_threads()
        )
        if self._config.command and seen and seen.num_workers and not before.num_workers:
            _say(f"changed nothing for {name}: the script now asks for no workers, as for debugging")
            return
        plain = with_knobs(settings_of(loader), **knobs)
        settings = with_knobs(plain, **usable_boost(found) if is_first and engine.has_processes else {})
        engine.retune(loader, settings)
        if has_other_workers(before, settings) or settings.boosts:
            origin = found.origin(self._config, before, seen)
            loader.worker_init_fn = with_safeguards(loader.worker_init_fn, origin, plain, settings)
        remark = prepare_safeguards(loader).rstrip(".")
        remark = f"; {remark}" if remark else "; its workers are reseeded" * bool(loader.worker_init_fn.after)
        settings = with_knobs(settings, num_workers=loader.num_workers, persistent_workers=loader.persistent_workers)
        if is_first:
            settings.apply_threads()
        changes = describe_changes(before, dataclasses.replace(settings, boosts=loader.worker_init_fn.boosts))
        _say(f"{changes or 'changed nothing'} for {name} (from {found.source}{remark})")

    def warn_if_idle(self, has_trained: bool) -> None:
        is_live = "autotune.live_run.run" in sys.modules  # the script has called live(), which takes its loader first
        if self._settled or is_live or not (self._names.order or has_trained):
            return
        self._settled = True
        wanted = profile_loaders(self._profiles[0])[0].name if self._profiles else "a shuffled one"
        has = "; ".join(self._names.order) or "no torch DataLoader"
        _say(
            f"warning: changed nothing, as no loader was tuned. The profile is for '{wanted}', and the script has "
            f"{has}. Search again with this command."
        )


def _compare_shape(seen: LoaderEntry, source: str, numbers: Iterator[int], batch: Any) -> None:
    for change in () if next(numbers) else seen.changes(shape=sample_shape(batch)):
        warn_once(f"{source} is stale: for the loader, {change}. Search again with this command.")


def install_tuned_run(orders: LaunchInfo) -> None:
    applier, steps, real_backward = _Applier(orders), itertools.count(1), torch.autograd.backward

    @functools.wraps(real_backward)
    def backward(*arguments: Any, **options: Any) -> None:
        if next(steps) == _STEPS_BEFORE_WARNING:
            if torch.autograd.backward is backward:
                torch.autograd.backward = real_backward  # so that the rest of training pays nothing
            applier.warn_if_idle(True)
        real_backward(*arguments, **options)

    install_safeguards()  # first, so that they see each loader as it has been tuned
    before_workers_start(applier.start)
    torch.autograd.backward = backward
    atexit.register(lambda: applier.warn_if_idle(next(steps) > 1))
