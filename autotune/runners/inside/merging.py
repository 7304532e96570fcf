"""Make one answer of those of all ranks."""

import dataclasses
import statistics
from typing import Any

from autotune.measure.bench import together
from autotune.records import Record, Resources

_SUMS = ("samples_per_sec", "steady_per_sec")
_MEANS = ("data_wait", "start_share", "step_seconds", "cpu_cores", "host_cores", "other_cores", "gpu_busy")
_PEAKS = ("error", "epoch_start", "memory", "gpu_memory", "gpu_memory_share", "batch_bytes", "shared_bytes")


def tightest(own: Resources, nodes: list[Resources]) -> Resources:
    """This node's resources, cut to the smallest node's: one setting has to fit on all."""

    def least(name: str, per_rank: bool) -> Any:
        known = [(getattr(node, name), node.ranks) for node in nodes if getattr(node, name) is not None]
        return min((value * own.ranks // ranks if per_rank else value for value, ranks in known), default=None)

    limits: dict[str, Any] = {name: least(name, False) for name in ("cpus_per_rank", "open_files")}
    limits |= {name: least(name, True) for name in ("memory_free", "shared_memory_free")}
    return dataclasses.replace(own, **limits)


def merged_record(records: list[Record], ranks_here: int) -> Record:
    """The job's total rate, its mean shares, and any rank's objection to the data."""
    holds = tuple(dict.fromkeys(hold for each in records for hold in each.holds))
    record = dataclasses.replace(records[0], traced=any(each.traced for each in records), holds=holds)
    if checks := [each.check for each in records if each.check]:
        return dataclasses.replace(record, check=together(checks))
    measurements = [each.measurement for each in records if each.measurement]
    if not record.measurement or len(records) == 1:
        return record
    merged: dict[str, Any] = {}
    for names, merge in ((_SUMS, sum), (_MEANS, statistics.fmean), (_PEAKS, max)):
        for name in names:
            if known := [getattr(each, name) for each in measurements if getattr(each, name) is not None]:
                merged[name] = merge(known)
    # Each rank took its neighbours for other programs.
    merged["other_cores"] = max(0.0, merged["other_cores"] - (ranks_here - 1) * merged["cpu_cores"]) / ranks_here
    return dataclasses.replace(record, measurement=dataclasses.replace(record.measurement, **merged))
