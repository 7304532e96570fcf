"""A value for each knob, and the DataLoader arguments that they stand for."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from autotune.config import values
from autotune.config.errors import ConfigError
from autotune.config.knobs import (
    BOOSTS,
    CACHE_ALL,
    CACHE_FILES,
    CACHE_OFF,
    DEFAULT_CACHE_LIMIT,
    DEFAULT_PREFETCH,
    EXACT_BOOSTS,
    KNOBS,
    WORKER_ARGUMENTS,
    WORKER_SIZING_KNOBS,
    Boosts,
)
from autotune.config.threads import set_process_threads, set_worker_threads


@dataclasses.dataclass(frozen=True)
class Settings:
    """One value for each knob. A thread count of None leaves the libraries' own."""

    num_workers: int = 0
    batch_size: int | None = 1
    prefetch_factor: int | None = None
    pin_memory: bool = False
    persistent_workers: bool = False
    intra_op_threads: int | None = None
    worker_threads: int | None = None
    boosts: Boosts = dataclasses.field(default=(), repr=False)  # always empty in what the public API returns

    @property
    def choices(self) -> Mapping[str, Any]:
        """The value of each of the config's `search.choices`, in what `tuned_settings()` returns."""
        return {}

    def loader_kwargs(self, **overrides: Any) -> dict[str, Any]:
        """A valid set of DataLoader arguments, `worker_init_fn` included. `overrides` win."""
        return loader_arguments(self, monai_arguments(), overrides)

    def apply_threads(self) -> None:
        """Set this process's torch, OpenMP and BLAS threads."""
        if self.intra_op_threads:
            set_process_threads(self.intra_op_threads)


@dataclasses.dataclass(frozen=True)
class TuningInfo:
    """What the safeguards must know of a loader that has been given tuned settings."""

    baseline: Settings  # what the loader had before
    plain: Settings  # the tuned settings without their boosts
    dataset: str = ""  # the class of the dataset that was tuned. Empty if the profile does not say
    checked: bool | None = None  # whether its data passed the checks with these settings. None if unknown
    reseed: bool = False  # its workers repeat random numbers unless they are reseeded
    is_vouched_for: bool = False  # the user has fixed the worker count, so no check is made
    trusts_stream: bool = False  # the config's `search.trust_stream`
    listed: tuple[str, ...] = ()  # the knobs whose values the config gives
    is_repair: bool = False  # the baseline's data is wrong or its workers crash, so that it is no place to start from
    gain: float | None = None  # what the tuned settings were measured to give
    cache_limit: float = DEFAULT_CACHE_LIMIT  # the config's

    def is_about(self, dataset: object) -> bool:
        """Whether `dataset` is of the class that was tuned, as far as that is known."""
        return self.dataset in ("", type(dataset).__name__)


@dataclasses.dataclass(frozen=True)
class WorkerInit:
    """A picklable `worker_init_fn` that sets the worker's threads, calls the user's function, and then reseeds.

    Frameworks that rebuild a loader keep its `worker_init_fn`. So this object also carries all that autotune must
    remember about the loader.
    """

    threads: int | None
    user_fn: Callable[[int], None] | None = None
    fixed: frozenset[str] = frozenset()  # the knobs that the user passed to `load_tuned_loader()`
    train: bool = True  # False for `load_tuned_loader(train=False)`
    tuning: TuningInfo | None = None
    reseed: Callable[[], None] | None = None
    boosts: Boosts = ()
    # The user's arguments of these names. torch refuses them without workers, and a loader may get workers back.
    timeout: float = 0
    multiprocessing_context: Any = None

    @staticmethod
    def of(loader: Any) -> WorkerInit:
        """Return the loader's `worker_init_fn` if it is a `WorkerInit`, or else one that wraps it."""
        init = loader.worker_init_fn
        return init if isinstance(init, WorkerInit) else WorkerInit(None, init)

    def __call__(self, worker_id: int) -> None:
        if self.threads:
            set_worker_threads(self.threads)
        if self.user_fn is not None:
            self.user_fn(worker_id)
        elif os.environ.get("PL_SEED_WORKERS") == "1":
            # Lightning adds its seeding only to loaders that have no worker_init_fn.
            for package in ("lightning.fabric", "lightning_fabric"):
                if seeding := sys.modules.get(f"{package}.utilities.seed"):
                    seeding.pl_worker_init_function(worker_id)
                    break
        if self.reseed:
            self.reseed()


def knob_values(settings: Settings) -> dict[str, Any]:
    """Return the knobs by name, without the boosts."""
    return {knob: getattr(settings, knob) for knob in KNOBS}


def with_knobs(settings: Settings, **knobs: Any) -> Settings:
    """Return `settings` with other values for some knobs or boosts. A boost that is None is turned off.

    The result is normalised, so that two `Settings` are equal if they describe the same loader.
    """
    merged: dict[str, Any] = knob_values(settings) | dict(settings.boosts) | knobs
    if workers := merged["num_workers"]:
        merged["prefetch_factor"] = merged["prefetch_factor"] or DEFAULT_PREFETCH
    else:
        merged |= {knob: getattr(Settings, knob) for knob in WORKER_ARGUMENTS}
    boosts = []
    for name, boost in BOOSTS.items():
        if (value := merged.pop(name, None)) and (workers or not boost.needs_workers):
            boosts.append((name, value))
    return Settings(**merged, boosts=tuple(boosts))


def family_of(settings: Settings) -> tuple[Any, ...]:
    """Return a key that is equal for settings that differ only in the number, queue and threads of their workers."""
    return tuple(getattr(settings, knob) for knob in KNOBS if knob not in WORKER_SIZING_KNOBS)


def restarts_workers(settings: Settings) -> bool:
    """Whether each epoch starts new workers, which have new copies of the dataset."""
    return bool(settings.num_workers) and not settings.persistent_workers


def has_other_workers(old: Settings, new: Settings) -> bool:
    """Whether the number of workers or their persistence differs. No other knob can change a dataset's samples."""
    return (old.num_workers, restarts_workers(old)) != (new.num_workers, restarts_workers(new))


def queued_batches(settings: Settings) -> int:
    """Return how many batches the workers are asked for ahead of the training loop."""
    return settings.num_workers * (settings.prefetch_factor or 0)


def needs_safeguards(baseline: Settings, tuned: Settings) -> bool:
    """Whether a loader with the tuned settings has boosts, or could give other samples than with the baseline."""
    has_other_queue = queued_batches(tuned) != queued_batches(baseline)
    has_other_pinning = tuned.pin_memory != baseline.pin_memory
    return has_other_workers(baseline, tuned) or has_other_queue or has_other_pinning or bool(tuned.boosts)


def of_workers(settings: Settings) -> Settings:
    """Return the settings without those that can change while the workers run: the step's threads, and exact boosts."""
    boosts = tuple(pair for pair in settings.boosts if pair[0] not in EXACT_BOOSTS)
    return dataclasses.replace(settings, intra_op_threads=None, boosts=boosts)


def with_exact_boosts(settings: Settings, boosts: Boosts) -> Settings:
    """Return the same workers as in `settings`, with the exact ones among `boosts` and no other exact one."""
    return with_knobs(settings, **{name: dict(boosts).get(name) for name in EXACT_BOOSTS})


def changed_knobs(before: Settings, after: Settings) -> dict[str, Any]:
    """Return the knobs in which `after` differs, and its boosts."""
    differing = {knob: value for knob, value in knob_values(after).items() if value != getattr(before, knob)}
    return differing | dict(after.boosts)


def parse_knob(knob: str, value: object) -> Any:
    """Parse the value of a knob or a boost, as it stands in a config or a profile."""
    if knob in BOOSTS:
        if not (on := BOOSTS[knob].on):
            return values.whole(value, 1)
        if (word := str(value).strip().lower()) not in (words := (on, *BOOSTS[knob].other_words)):
            raise values.expected(f"{', '.join(map(repr, words))}, or no such line", value)
        return word
    row = KNOBS[knob]
    if row.is_flag:
        return values.flag(value)
    return None if row.minimum and value in (None, "None") else values.whole(value, row.minimum)


def parse_cache(value: object) -> str:
    """Parse the config's `search.cache`."""
    with contextlib.suppress(values.Invalid):
        return CACHE_FILES if values.flag(value) else CACHE_OFF
    if (word := str(value).strip().lower()) not in (CACHE_FILES, CACHE_ALL):
        raise values.expected("files, all or off", value)
    return word


def cache_argument(value: object, name: str = "cache") -> str | None:
    """Validate the argument or the flag that overrides `search.cache`. None leaves that as it is."""
    try:
        return None if value is None else parse_cache(value)
    except values.Invalid as error:
        raise ConfigError(f"{name}: {error}") from None


def cache_scope(settings: Settings) -> str | None:
    """Return `files` or `all` if these settings have the cache, or else None."""
    return next((str(value) for name, value in settings.boosts if name == "cache"), None)


def monai_arguments() -> dict[str, Any]:
    """Return MONAI's `worker_init_fn` as a loader argument, if MONAI is imported.

    MONAI's loader seeds its transforms only if it is given no `worker_init_fn`, and autotune always gives one.
    """
    monai = sys.modules.get("monai.data.utils")
    return {"worker_init_fn": monai.worker_init_fn} if monai else {}


def overridden_arguments(passed: Mapping[str, Any], train: bool = True) -> set[str]:
    """Return the names of the config's loader arguments that the `passed` arguments replace or contradict."""
    names = set(passed)
    if not train or passed.get("batch_sampler") is not None:
        names |= {"shuffle", "drop_last", "sampler", "batch_sampler"}
    if passed.get("sampler") is not None or passed.get("shuffle"):
        names |= {"shuffle", "sampler", "batch_sampler"}
    if "batch_size" in passed or passed.get("drop_last"):
        names.add("batch_sampler")
    return names


def loader_arguments(
    settings: Settings, inherited: Mapping[str, Any], passed: Mapping[str, Any], train: bool = True
) -> dict[str, Any]:
    """Merge the knobs, the config's other arguments and the caller's into a set that DataLoader accepts."""
    merged = {**knob_values(settings), **inherited, **passed}
    del merged["intra_op_threads"]
    fixed = frozenset(passed).intersection(KNOBS)
    threads, own = merged.pop("worker_threads"), merged.get("worker_init_fn")
    dropped, kept_aside = [], {}
    if not merged["num_workers"]:
        kept_aside = {name: merged[name] for name in ("timeout", "multiprocessing_context") if name in merged}
        dropped += [*WORKER_ARGUMENTS, *kept_aside]
    elif merged["prefetch_factor"] is None:
        dropped.append("prefetch_factor")
    merged["worker_init_fn"] = WorkerInit(threads, own, fixed, train, boosts=settings.boosts, **kept_aside)
    if merged.get("batch_sampler") is not None:
        dropped.append("batch_size")
    elif merged["batch_size"] is None:
        dropped.append("drop_last")
    return {name: value for name, value in merged.items() if name not in dropped}


def describe_knobs(knobs: Mapping[str, Any]) -> str:
    return ", ".join(f"{knob}={value}" for knob, value in knobs.items())


def describe_changes(before: Settings, after: Settings) -> str:
    """Describe what `after` changes, as in `num_workers=4 (was 16), handover=pooled`."""
    words = []
    for knob, row in KNOBS.items():
        old, new = getattr(before, knob), getattr(after, knob)
        if new not in (old, None) and (after.num_workers or not row.needs_workers):
            words.append(f"{knob}={new}" if old is None else f"{knob}={new} (was {old})")
    if after.boosts and after.boosts != before.boosts:
        words.append(describe_knobs(dict(after.boosts)))
    return ", ".join(words)
