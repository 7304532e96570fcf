"""Describe this machine: its CPUs, its GPU and its ranks. That description is the key of a profile."""

import contextlib
import dataclasses
import functools
import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from autotune.config import values
from autotune.config.errors import ConfigError, warn_once
from autotune.profiles import limits

_SEEN_ALONE = "_AUTOTUNE_SEEN_ALONE"
# The ranks on this node, by the user, torchrun, DeepSpeed, Open MPI, and MPICH or Intel MPI.
_RANK_COUNTS = ("AUTOTUNE_RANKS", "LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_RANK_NUMBERS = {"LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"}


@dataclasses.dataclass(frozen=True)
class Machine:
    """A kind of machine. Nodes that agree in all fields share one profile."""

    cpu: str
    cpus_per_rank: float
    gpu: str | None
    ranks_per_node: int

    @property
    def name(self) -> str:
        """A readable file name that identical nodes share."""
        noise = r"\((r|tm)\)|@.*|\b(cpu|processor|nvidia|\d+-core)\b"
        ranks = f"{self.ranks_per_node}ranks" if self.ranks_per_node > 1 else ""
        models = [re.sub(noise, " ", model.lower()) for model in (self.cpu, self.gpu or "")]
        words = f"{models[0]} {self.cpus_per_rank:g}cpu {models[1]} {ranks}"
        return "-".join(re.findall(r"[a-z0-9]+(?:\.[0-9]+cpu)?", words))

    def __str__(self) -> str:
        ranks = f" per rank, {self.ranks_per_node} ranks" if self.ranks_per_node > 1 else ""
        return f"{self.cpu}, {self.cpus_per_rank:g} usable CPUs{ranks}, {self.gpu or 'no GPU'}"


def detect(ranks: int | None = None) -> Machine:
    """Describe this machine, without initialising CUDA. `ranks` overrides the number of ranks per node."""
    ranks = ranks or ranks_per_node()
    return Machine(_cpu_model(), round(cpus_per_rank(ranks), 2), gpu_names()[0], ranks)


def known_as(ranks: int | None = None) -> list[Machine]:
    """Return the descriptions under which this machine may have a profile: the present one, then format 1's.

    Format 1 divided a bound rank's CPUs by the ranks a second time, and knew only NVML's name for a GPU.
    """
    here = detect(ranks)
    divided = min(here.cpus_per_rank, round(limits.allowed_cpus() / here.ranks_per_node, 2))
    cpus = here.cpus_per_rank if _is_bound_by_slurm(here.ranks_per_node) else divided
    return [here, dataclasses.replace(here, cpus_per_rank=cpus, gpu=gpu_names()[1])]


def cpus_per_rank(ranks: int) -> float:
    """Return each rank's share of the CPUs, under affinity and cgroup quotas."""
    allowed = limits.allowed_cpus()
    share = allowed if ranks == 1 or _is_bound_by_slurm(ranks) else min(allowed, _launchers_cpus() / ranks)
    quota = limits.cpu_quota()
    return float(min(share, quota / ranks) if quota else share)


def _is_bound_by_slurm(ranks: int) -> bool:
    return slurm_tasks() == ranks and limits.allowed_cpus() * ranks <= (_count("SLURM_CPUS_ON_NODE") or 0)


def _launchers_cpus() -> int:
    """Count the CPUs of the process that started the ranks. A rank may be bound to a part of them."""
    import multiprocessing

    import psutil

    own, me = limits.allowed_cpus(), psutil.Process()
    with contextlib.suppress(psutil.Error, AttributeError):  # macOS has no affinity
        # A rank that its script spawned gets its variables too late for them to show here.
        for process in me.parents() if multiprocessing.parent_process() else [me, *me.parents()]:
            if _RANK_NUMBERS.isdisjoint(process.environ()):
                return max(own, len(process.cpu_affinity()))
    return own


def process_group() -> Any:
    """Return `torch.distributed` if the script has set up its process group, or else None."""
    distributed = sys.modules.get("torch.distributed")
    return distributed if distributed and distributed.is_available() and distributed.is_initialized() else None


def world_size() -> int:
    """Count the ranks of the whole job."""
    if distributed := process_group():
        return int(distributed.get_world_size())
    return _count("WORLD_SIZE") or (slurm_tasks() and _count("SLURM_NTASKS")) or 1


def ranks_per_node() -> int:
    """Count the ranks on this node, from the variables that launchers set. Warns if they do not say."""
    if said := next(filter(None, map(_count, _RANK_COUNTS)), None):
        return said
    world, tasks = world_size(), slurm_tasks()
    if tasks and world <= (_count("SLURM_NTASKS") or world):
        return tasks
    if world == 1:
        # Lightning's first rank may ask before it starts the others, which must then get the same answer.
        os.environ[_SEEN_ALONE] = "1"
        return 1
    on_one_node = os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost")
    if on_one_node and "NODE_RANK" in os.environ and _SEEN_ALONE not in os.environ:
        return world
    warn_once(
        f"This job has {world} ranks, but nothing says how many share a node, so autotune assumes one. "
        "Set AUTOTUNE_RANKS to the number of ranks per node."
    )
    return 1


def stated_ranks_per_node() -> int:
    """Return the most ranks that any launcher says it has started on the node, as srun starts one for each GPU."""
    return max(count or 1 for count in (slurm_tasks(), *map(_count, _RANK_COUNTS)))


def local_rank() -> int:
    """Return this process's number among the node's ranks."""
    if said := next(filter(None, map(os.environ.get, (*sorted(_RANK_NUMBERS), "SLURM_LOCALID"))), None):
        return int(said)
    if distributed := process_group():
        return int(distributed.get_rank()) % ranks_per_node()
    return 0


def slurm_tasks() -> int | None:
    """Count the tasks per node of a SLURM job step. None outside one: a batch script is a single process."""
    if "SLURM_PROCID" not in os.environ or (
        "SLURM_STEP_ID" not in os.environ and os.environ.get("ENVIRONMENT") == "BATCH"
    ):
        return None
    for name in ("SLURM_STEP_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE", "SLURM_TASKS_PER_NODE"):
        if first := re.match(r"\d+", os.environ.get(name, "")):  # as in "4(x2),3"
            return int(first[0])
    return None


def _count(variable: str) -> int | None:
    """Parse an environment variable as a positive integer. None if it is not set."""
    try:
        return values.whole(os.environ[variable], least=1) if os.environ.get(variable) else None
    except values.Invalid as error:
        raise ConfigError(f"${variable}: {error}") from None


@functools.cache
def _cpu_model() -> str:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return " ".join(line.partition(":")[2].split())
    return platform.processor() or platform.machine()


# Where one of these exists, torch may have an accelerator that NVML does not show.
_DRIVER_FILES = ("/dev/kfd", "/dev/nvidiactl", "/dev/dxg")
_ASK = "import torch; from autotune.profiles.machine import name_by_torch; print(name_by_torch(torch))"


@functools.cache
def gpu_names() -> tuple[str | None, str | None]:
    """Return the accelerator's name, and the name that profiles of format 1 have for it. Either may be None."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    if not visible or visible.startswith("-"):
        return None, None
    name, earlier = _by_nvml(visible)
    return name or _by_torch(), earlier


def _by_nvml(visible: str) -> tuple[str | None, str | None]:
    """Ask NVML for the name of the first visible GPU, and for that of the whole GPU if it is a MIG slice."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None, None
    count, names, chosen, own = 0, [], [], None
    with contextlib.suppress(pynvml.NVMLError):
        count = pynvml.nvmlDeviceGetCount()
    for index in range(count):
        with contextlib.suppress(pynvml.NVMLError):  # a job may have no permission for its neighbours' GPUs
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            is_ours = visible == str(index) or pynvml.nvmlDeviceGetUUID(handle).startswith(visible)
            names.append(str(pynvml.nvmlDeviceGetName(handle)))
            if is_ours:
                chosen.append(names[-1])
    if visible.startswith("MIG-"):
        with contextlib.suppress(pynvml.NVMLError):
            own = str(pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByUUID(visible)))
    pynvml.nvmlShutdown()
    whole = next(iter(chosen or names), None)
    return own or whole, whole if len(names) == count else None


def name_by_torch(torch: Any) -> str:
    """Return torch's name for the accelerator, or "". This initialises the device's runtime."""
    if not torch.accelerator.is_available():
        return ""
    kind = torch.accelerator.current_accelerator().type
    backend = torch.get_device_module(kind)
    return str(backend.get_device_name(0)) if hasattr(backend, "get_device_name") else kind.upper()


def _by_torch() -> str | None:
    """Ask torch for the accelerator's name, in a way that leaves this process able to fork."""
    if torch := sys.modules.get("torch"):
        kinds = [getattr(torch, kind) for kind in ("cuda", "xpu")]
        if sys.platform == "darwin" or any(kind.is_initialized() for kind in kinds):
            return name_by_torch(torch) or None
    build = torch.__version__ if torch else _installed_torch()
    if "+cpu" in build or not (sys.platform == "darwin" or "xpu" in build or any(map(os.path.exists, _DRIVER_FILES))):
        return None
    # In a process of its own: after it, this one could not fork ranks that use the device.
    plain = {name: value for name, value in os.environ.items() if not name.startswith("_AUTOTUNE")}
    answer = subprocess.run([sys.executable, "-c", _ASK], capture_output=True, text=True, env=plain)
    return answer.stdout.rstrip("\n").rpartition("\n")[2] or None


def _installed_torch() -> str:
    import importlib.metadata

    return importlib.metadata.version("torch")
