"""Findings about the machine rather than the workload: CPUs that are missing, and figures to distrust."""

import statistics
from collections.abc import Iterator

from autotune.report.analysis import RunAnalysis
from autotune.report.findings import Finding, format_bytes
from autotune.search.cost_model import WAITING_SHARE

BUSY = "The machine was busy"
_BURSTS = 0.1  # of the cores, by which other programs' load must vary to be called so


def fewer_cpus(run: RunAnalysis) -> Iterator[Finding]:
    """Yield a finding if a quota, SLURM or an affinity mask leaves the job fewer CPUs than the machine has."""
    node = run.evidence.workload.resources
    usable = node.cpus_per_rank * node.ranks
    possible: float = node.installed_cpus
    if node.cpu_quota and node.cpu_quota < node.allowed_cpus:
        text = f"The machine shows {node.allowed_cpus} CPUs, but the container's quota is {node.cpu_quota:g}."
        advice = "Raise the limit: --cpus in Docker, resources.limits.cpu in Kubernetes."
    elif node.slurm_cpus and node.allowed_cpus < node.slurm_cpus:
        text = f"SLURM reserved {node.slurm_cpus} CPUs for the task, but it may run on {node.allowed_cpus}."
        advice, possible = (
            "Pass --cpus-per-task to srun too, or use --cpu-bind=none.",
            node.slurm_cpus * node.ranks,
        )
    elif usable < node.installed_cpus:
        text = f"The machine has {node.installed_cpus} CPUs, but this job may run on {usable:g}."
        advice = "Check taskset, numactl, --cpuset-cpus and SLURM's --cpus-per-task."
    else:
        return
    with_all = run.model.bound(run.settings, cores=possible / node.ranks)
    gain = run.gain_at(run.rate * with_all / run.model.bound(run.settings))
    yield Finding("cpus", "tuned", "Fewer CPUs than it seems", text, gain, advice)


CUT_SHORT = Finding(
    "doubt",
    "measurement",
    "The search was cut short",
    "The findings rest on few runs, and other settings may yet cure some of them.",
    None,
    "Search again with a larger --budget.",
)


def doubts(run: RunAnalysis) -> Iterator[Finding]:
    """Yield the reasons to distrust a search's figures, and a finding if its workers were pinned to one core."""
    evidence, settings, measurement = run.evidence, run.settings, run.measurement
    node = evidence.workload.resources
    workers_on = measurement.loads.allowed_cpus if measurement.loads else 0
    if (
        workers_on == 1 < node.allowed_cpus
        and measurement.data_wait > WAITING_SHARE
        and measurement.cpu_cores - measurement.host_cores < 1.1
    ):
        yield Finding(
            "cpus",
            "tuned",
            "Workers are pinned to one core",
            f"A worker may run on 1 of the {node.allowed_cpus} CPUs, and all together kept "
            f"{measurement.cpu_cores - measurement.host_cores:.1f} busy.",
            run.gain_at(run.model.bound(settings)),
            "Unset OMP_PROC_BIND, GOMP_CPU_AFFINITY and KMP_AFFINITY, or widen the affinity in worker_init_fn.",
        )

    def doubt(title: str, text: str, advice: str) -> Finding:
        return Finding("doubt", "measurement", title, text, None, advice)

    taken = [evidence.cores_taken(each) for _, each in evidence.trials]
    has_bursts = evidence.other_cores_stdev > _BURSTS * evidence.cores
    if statistics.median_low(taken) or has_bursts:
        amount = f"up to {max(taken):.1f}" if has_bursts else f"{statistics.median_low(taken):.1f}"
        text = f"Other programs used {amount} of {evidence.cores:g} cores during the trials."
        yield doubt(BUSY, text, "Search again when it is as busy as it will be in training.")
    if (busy := max((each.gpu_busy_before or 0 for _, each in evidence.probes), default=0)) > 0.2:
        text = f"The GPU read {busy:.0%} busy before the first step."
        yield doubt("The GPU was in use", text, "Search again on a GPU that nothing else uses.")
    rates = [each.samples_per_sec for each in evidence.runs(settings)]
    if len(rates) >= 3 and max(rates[-2:]) < rates[0] * (0.85 - 3 * measurement.error):
        text = f"The same settings ran at {rates[0]:,.0f} samples/s at first, and at {rates[-1]:,.0f} at the end."
        yield doubt(
            "The rate fell during the search",
            text,
            "Look for thermal throttling, burst credits or another job.",
        )
    if (alone := evidence.sample_costs) and evidence.epoch_samples:
        total = alone.read_bytes * evidence.epoch_samples * evidence.workload.world
        if total > node.memory_free and alone.blocked < 0.02 * alone.cpu + 2e-5:
            text = (
                f"The trials never waited for storage, but an epoch reads {format_bytes(total)}, and "
                f"{format_bytes(node.memory_free)} can stay cached."
            )
            yield doubt(
                "The reads came from cache",
                text,
                "Unless it reads the same bytes over and over, it may be slower. Drop the page cache and search again.",
            )
