"""A value for each knob, and the DataLoader arguments that they stand for."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

from autotune.config import values
from autotune.config.knobs import BOOSTS, KNOBS, Boosts
from autotune.config.threads import WorkerInit, set_process_threads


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
    boosts: Boosts = dataclasses.field(default=(), repr=False)  # a search's own; what users are given has none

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


def knob_values(settings: Settings) -> dict[str, Any]:
    return {knob: getattr(settings, knob) for knob in KNOBS}


def with_knobs(settings: Settings, **knobs: Any) -> Settings:
    """`settings` with other values, in the one form that equal loaders share. A boost that is None is off."""
    merged: dict[str, Any] = knob_values(settings) | dict(settings.boosts) | knobs
    if workers := merged["num_workers"]:
        merged["prefetch_factor"] = merged["prefetch_factor"] or 2
    else:
        merged |= {"prefetch_factor": None, "persistent_workers": False}
    values = [(row, merged.pop(name, None)) for name, row in BOOSTS.items()]
    return Settings(
        **merged, boosts=tuple((row.name, v) for row, v in values if v and (workers or not row.needs_workers))
    )


def changed_knobs(plain: Settings, boosted: Settings) -> dict[str, Any]:
    """The knobs that differ with the boosts, and the boosts."""
    differing = {knob: value for knob, value in knob_values(boosted).items() if value != getattr(plain, knob)}
    return differing | dict(boosted.boosts)


def parse_knob(knob: str, value: object) -> Any:
    if knob in BOOSTS:
        if not (on := BOOSTS[knob].on):
            return values.whole(value, 1)
        if str(value).strip().lower() != on:
            raise values.expected(f"'{on}', or no such line", value)
        return on
    row = KNOBS[knob]
    if row.flag:
        return values.flag(value)
    return None if row.least and value in (None, "None") else values.whole(value, row.least)


def monai_arguments() -> dict[str, Any]:
    """For a loader that the caller builds. MONAI's seeds its transforms only if it is given no `worker_init_fn`."""
    monai = sys.modules.get("monai.data.utils")
    return {"worker_init_fn": monai.worker_init_fn} if monai else {}


def overridden_arguments(passed: Mapping[str, Any], train: bool = True) -> set[str]:
    """The config's loader arguments that a call leaves no room for."""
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
    """Merge the knobs, the config's other arguments and the call's into what torch accepts."""
    merged = {**knob_values(settings), **inherited, **passed}
    del merged["intra_op_threads"]
    fixed = frozenset(passed).intersection(KNOBS)
    threads, own = merged.pop("worker_threads"), merged.get("worker_init_fn")
    merged["worker_init_fn"] = WorkerInit(threads, own, fixed, train, boosts=settings.boosts)
    dropped = []
    if not merged["num_workers"]:
        dropped += ["prefetch_factor", "persistent_workers", "multiprocessing_context", "timeout"]
    elif merged["prefetch_factor"] is None:
        dropped.append("prefetch_factor")
    if merged.get("batch_sampler") is not None:
        dropped.append("batch_size")
    elif merged["batch_size"] is None:
        dropped.append("drop_last")
    return {name: value for name, value in merged.items() if name not in dropped}


def describe_knobs(knobs: Mapping[str, Any]) -> str:
    return ", ".join(f"{knob}={value}" for knob, value in knobs.items())


def describe_changes(before: Settings, after: Settings) -> str:
    """What `after` changes, in words."""
    applied = (knob for knob, row in KNOBS.items() if after.num_workers or not row.needs_workers)
    pairs = ((knob, getattr(before, knob), getattr(after, knob)) for knob in applied)
    words = [
        f"{knob}={new}" + f" (was {old})" * (old is not None) for knob, old, new in pairs if new not in (old, None)
    ]
    return ", ".join(filter(None, [*words, describe_knobs(dict(after.boosts)) * (after.boosts != before.boosts)]))
