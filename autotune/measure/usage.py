"""Read how much CPU time the training process, its workers and the rest of the machine use, and what the node has."""

import contextlib
import dataclasses
import os
import sys
import time
from collections.abc import Iterable

import psutil

from autotune.loading.torch_internals import forkserver_id
from autotune.measure.records import Resources
from autotune.profiles import machine
from autotune.profiles.limits import SystemMemory, allowed_cpus, cpu_quota, open_files, shared_memory_free


@dataclasses.dataclass(frozen=True)
class Usage:
    """Running totals at one moment. Subtract two to get those of an interval. CPU figures are seconds."""

    time: float = 0.0
    host: float = 0.0  # of this process
    tree: float = 0.0  # of this process and its workers
    kernel: float = 0.0  # the part of `tree` that was spent in the kernel
    machine: float = 0.0  # of all programs, on the CPUs that this process may use
    switches: float = 0.0

    def __sub__(self, other: "Usage") -> "Usage":
        return Usage(*(a - b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))


def usage(workers: Iterable[int]) -> Usage:
    """Read the present totals. `workers` are the process ids of the running workers."""
    now, host, me = time.perf_counter(), time.process_time(), psutil.Process()
    times = me.cpu_times()
    # Workers of earlier epochs have been reaped, and count among the children.
    tree, kernel = host + times.children_user + times.children_system, times.system + times.children_system
    switches = sum(me.num_ctx_switches())
    if sys.platform != "win32":
        import resource

        ended = resource.getrusage(resource.RUSAGE_CHILDREN)
        switches += ended.ru_nvcsw + ended.ru_nivcsw
    for pid in filter(None, (*workers, forkserver_id())):
        with contextlib.suppress(psutil.Error), (worker := psutil.Process(pid)).oneshot():
            times = worker.cpu_times()
            tree, kernel = tree + sum(times[:4]), kernel + times.system + times.children_system
            switches += sum(worker.num_ctx_switches())
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    busy = sum(
        cpu.user + cpu.system + getattr(cpu, "nice", 0) + getattr(cpu, "steal", 0)
        for index, cpu in enumerate(psutil.cpu_times(percpu=True))
        if allowed is None or index in allowed
    )
    return Usage(now, host, tree, kernel, busy, switches)


def resources(ranks: int) -> Resources:
    """Read what this node has free now, for `ranks` ranks."""
    limit = open_files()
    slurm = os.environ.get("SLURM_CPUS_PER_TASK", "")
    return Resources(
        cpus_per_rank=machine.cpus_per_rank(ranks),
        ranks=ranks,
        memory_free=SystemMemory().free(),
        shared_memory_free=shared_memory_free(),
        open_files=limit and limit - psutil.Process().num_fds(),
        installed_cpus=os.cpu_count() or 1,
        allowed_cpus=allowed_cpus(),
        cpu_quota=cpu_quota(),
        slurm_cpus=int(slurm) if slurm.isdigit() else None,
    )
