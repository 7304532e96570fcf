"""The values that each knob may take."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from autotune.knobs import KNOBS, WORKER_KNOBS, Room
from autotune.records import Workload
from autotune.settings import Settings, changed


@dataclasses.dataclass(frozen=True)
class Space:
    options: dict[str, tuple[Any, ...]]
    searched: tuple[str, ...]
    open_ended: tuple[str, ...] = ()  # the knobs left on `auto`

    def nearest(self, knob: str, value: Any) -> Any:
        return min(self.options[knob], key=lambda option: abs((option or 0) - (value or 0)))

    def snap(self, settings: Settings) -> Settings:
        """The closest settings in the space."""
        return changed(settings, **{knob: self.nearest(knob, getattr(settings, knob)) for knob in KNOBS})

    def holds(self, settings: Settings) -> bool:
        idle = () if settings.num_workers else WORKER_KNOBS
        return all(getattr(settings, knob) in self.options[knob] or knob in (*idle, *self.open_ended) for knob in KNOBS)


def build_space(candidates: Mapping[str, tuple[Any, ...] | None], workload: Workload) -> Space:
    baseline = workload.baseline
    options: dict[str, tuple[Any, ...]] = {}
    searched, open_ended = [], []
    for knob, row in KNOBS.items():
        listed, today = candidates.get(knob), getattr(baseline, knob)
        is_unasked = row.on_request and knob not in candidates
        if knob not in workload.tunable or is_unasked or (row.needs_accelerator and not workload.can_pin):
            options[knob] = (today,)
            continue
        automatic = row.values(Room(workload.resources.cpus_per_rank, workload.epoch_samples, today))
        options[knob] = listed or tuple(sorted(set(automatic) - {None}))
        if listed is None:
            open_ended.append(knob)
        if listed is None or len(listed) > 1:
            searched.append(knob)
    if options["prefetch_factor"] == (None,):
        options["prefetch_factor"] = (2,)
    if workload.has_worker_init and baseline.num_workers:
        # Without workers torch would skip the user's worker_init_fn.
        options["num_workers"] = tuple(filter(None, options["num_workers"])) or (baseline.num_workers,)
    return Space(options, tuple(searched), tuple(open_ended))
