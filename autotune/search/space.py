"""The values that each knob may take."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from autotune.settings import KNOBS, WORKER_KNOBS, Settings, changed
from autotune.trial.messages import Workload

_MOST_WORKERS = 512
_LARGEST_BATCH = 2**16
_FEWEST_BATCHES = 8  # in an epoch, for `batch_size: auto`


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


def _worker_counts(most: int) -> list[int]:
    """Every count up to 8, then steps of about an eighth."""
    counts = [0]
    while counts[-1] < most:
        counts.append(counts[-1] + max(1, 2 ** (counts[-1].bit_length() - 4)) * (2 if 8 <= counts[-1] < 16 else 1))
    return counts


def build_space(candidates: Mapping[str, tuple[Any, ...] | None], workload: Workload) -> Space:
    baseline, cores = workload.baseline, workload.resources.cpus_per_rank
    threads = list(range(1, max(1, math.floor(cores)) + 1))
    size = baseline.batch_size or 1
    largest = min(_LARGEST_BATCH, (workload.epoch_samples or 2**31) // _FEWEST_BATCHES)
    automatic: dict[str, list[Any]] = {
        "num_workers": _worker_counts(min(_MOST_WORKERS, max(64, math.ceil(8 * cores)))),
        "batch_size": [size // 2**n for n in range(size.bit_length())]
        + [size * 2**n for n in range(17) if size * 2**n <= largest],
        "prefetch_factor": [1, 2, 4, 8, 16, 32],
        "pin_memory": [False, True],
        "persistent_workers": [False, True],
        "intra_op_threads": [*threads, baseline.intra_op_threads],
        "worker_threads": threads,
    }
    options: dict[str, tuple[Any, ...]] = {}
    searched, open_ended = [], []
    for knob in KNOBS:
        listed = candidates.get(knob)
        unasked = knob == "batch_size" and knob not in candidates
        if knob not in workload.tunable or unasked or (knob == "pin_memory" and not workload.can_pin):
            held = getattr(baseline, knob)
            options[knob] = (held or 2,) if knob == "prefetch_factor" else (held,)
            continue
        options[knob] = listed or tuple(sorted(set(automatic[knob]) - {None}))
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
