"""Keep all ranks of a job on the same trial and the same batch, and merge what they measure."""

import dataclasses
import statistics
from typing import Any

import torch
import torch.distributed as dist

from autotune.trial.messages import Record, Resources, Workload


class Ranks:
    def __init__(self) -> None:
        joined = dist.is_available() and dist.is_initialized()
        self.world, self.rank = (dist.get_world_size(), dist.get_rank()) if joined else (1, 0)
        # A group of our own, on the CPU, cannot get mixed up with the step's collectives.
        self._group = dist.new_group(backend="gloo") if self.world > 1 else None

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.world
        if self.world > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def most(self, number: int) -> int:
        if self.world == 1:
            return number
        tensor = torch.tensor([number], device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self._group)
        return int(tensor)


def merged_workload(own: Workload, workloads: list[Workload]) -> Workload:
    """This node's view of the job: one setting has to fit on every node."""
    nodes = [workload.resources for workload in workloads]

    def tightest(name: str, per_rank: bool) -> Any:
        scale = own.resources.ranks
        known = [(getattr(node, name), node.ranks) for node in nodes if getattr(node, name) is not None]
        return min((value * scale // ranks if per_rank else value for value, ranks in known), default=None)

    least: dict[str, Any] = {name: tightest(name, False) for name in ("cpus_per_rank", "open_files")}
    least |= {name: tightest(name, True) for name in ("memory_free", "shared_memory_free")}
    resources: Resources = dataclasses.replace(own.resources, **least)
    return dataclasses.replace(own, resources=resources, can_pin=all(each.can_pin for each in workloads))


def merged_record(records: list[Record], ranks_here: int) -> Record:
    """The job's total rate, its mean shares, and any rank's objection to the data."""
    record = dataclasses.replace(records[0], traced=any(each.traced for each in records))
    if checks := [each.check for each in records if each.check]:
        worst = min(checks, key=lambda check: (check.problem is None, check.shards or 2**31))
        return dataclasses.replace(record, check=worst)
    measurements = [each.measurement for each in records if each.measurement]
    if not record.measurement or len(records) == 1:
        return record

    def known(name: str) -> list[float]:
        return [getattr(each, name) for each in measurements if getattr(each, name) is not None]

    means = ("data_wait", "start_share", "step_seconds", "cpu_cores", "host_cores", "other_cores", "gpu_busy")
    peaks = (
        "error",
        "epoch_start",
        "memory",
        "gpu_memory",
        "gpu_memory_share",
        "batch_bytes",
        "shared_bytes",
    )
    merged: dict[str, Any] = {name: sum(known(name)) for name in ("samples_per_sec", "steady_per_sec")}
    merged |= {name: statistics.fmean(known(name)) for name in means if known(name)}
    merged |= {name: max(known(name)) for name in peaks if known(name)}
    # Each rank took its neighbours for other programs.
    merged["other_cores"] = max(0.0, merged["other_cores"] - (ranks_here - 1) * merged["cpu_cores"]) / ranks_here
    return dataclasses.replace(record, measurement=dataclasses.replace(record.measurement, **merged))
