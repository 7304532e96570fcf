"""What the driver asks of a host, and what it gets back. These are also the stored trial records."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any

from autotune.machine import Machine
from autotune.settings import Settings


@dataclass(frozen=True)
class Request:
    # inspect: read samples without workers. check: compare the workers' data with that.
    # epochs: see whether set_epoch reaches persistent workers. probe: time the ceiling. trial: time a loader.
    kind: str
    settings: Settings
    purpose: str = ""
    seconds: float = 0.7  # the shortest window
    rival: float = 0.0  # samples/s; a trial far below it is abandoned
    give_up_after: float | None = None  # seconds after which that goes even for a trial still warming up
    max_batches: int | None = None  # what a script that ends early can take


@dataclass(frozen=True)
class Relaunch:
    """Tells the other nodes' drivers to start their scripts with another batch size."""

    batch_size: int | None


@dataclass(frozen=True)
class Finish:
    """Gives the other nodes' drivers the result."""

    outcome: Any


@dataclass(frozen=True)
class Resources:
    """What a node has, with the workload set up and no loader running. Sizes are bytes."""

    cpus_per_rank: float
    ranks: int = 1
    memory_free: int = 2**62
    shared_memory_free: int | None = None
    open_files: int | None = None  # descriptors that the training process can still open
    installed_cpus: int = 0
    allowed_cpus: int = 0
    cpu_quota: float | None = None
    slurm_cpus: int | None = None


@dataclass(frozen=True)
class Workload:
    """What a host found on setting up."""

    machine: Machine
    resources: Resources  # of the tightest node
    baseline: Settings
    tunable: tuple[str, ...]
    world: int = 1
    nodes: int = 1
    stream: bool = False
    epoch_samples: int | None = None  # per rank; None if endless or unknown
    has_worker_init: bool = False
    has_set_epoch: bool = False
    can_pin: bool = False
    object_bytes: int = 0  # of Python objects, which forked workers copy as they read them
    loader: str | None = None  # which of a script's loaders was taken
    loader_items: int | None = None
    loader_description: str | None = None


@dataclass(frozen=True)
class Loads:
    """What the workers say of their own work. Seconds are per batch."""

    count: int
    cpu: tuple[float, ...]  # quantiles, paired with `blocked`
    blocked: tuple[float, ...]  # neither running nor waiting for a core: storage, network or a lock
    total_cpu: float  # with the hand-over to the training process
    collate: float = 0.0
    read_bytes: float = 0.0
    private: int = 0  # bytes that one worker does not share
    shared: int = 0  # bytes that it still shares with the training process
    copied: float | None = None  # bytes per batch that turn from shared to private
    grown: float = 0.0  # bytes per batch that it newly keeps
    threads: int = 1
    allowed_cpus: int = 0


@dataclass(frozen=True)
class Measurement:
    """One timed run. Rates are of the whole job; the rest is per rank."""

    samples_per_sec: float  # over the user's real epoch, its start included
    steady_per_sec: float  # once the epoch is under way
    error: float  # relative standard error of the rate
    batch_samples: float
    step_seconds: float  # per batch
    data_wait: float = 0.0  # share of the epoch spent waiting for a batch
    start_share: float = 0.0  # the part of that which starting and ending the epoch takes
    epoch_start: float = 0.0  # seconds from iter() to the first batch
    spawn_seconds: float = 0.0  # starting the workers and, if the epoch ended, stopping them
    handover: float | None = None  # seconds from a batch being ready to the loop having it
    seconds: float = 0.0  # of the window
    cpu_cores: float = 0.0  # kept busy by the training process and its workers
    host_cores: float = 0.0  # by the training process alone
    other_cores: float = 0.0  # by other programs
    kernel_share: float = 0.0
    context_switches: float = 0.0  # per second
    memory: int = 0  # bytes of the process tree, shared pages counted once
    gpu_busy: float | None = None  # None without an NVML reading
    gpu_memory: int | None = None
    gpu_memory_share: float | None = None  # the step's peak over what it can have
    gpu_busy_before: float | None = None  # while this host left the GPU idle
    on_gpu: bool = False
    batch_bytes: int = 0
    shared_bytes: int = 0  # the part that travels through shared memory
    narrow_bytes: int = 0  # with one byte for each element
    batch_tensors: int = 0
    loads: Loads | None = None
    timeline: tuple[tuple[float, float], ...] = ()  # wait and step seconds of the first batches


@dataclass(frozen=True)
class Reading:
    """Samples read without workers. Seconds are per sample."""

    cpu: float
    blocked: float
    cached_cpu: float  # the same samples, read again
    cached_blocked: float
    read_bytes: float
    sample_bytes: float
    functions: tuple[tuple[str, float], ...] = ()  # the dearest, with their share of the time
    epoch_samples: int | None = None  # of a stream that was read to its end


@dataclass(frozen=True)
class DataCheck:
    problem: str | None = None  # why the setting may not win, and how to mend the dataset
    fails_from: int | None = None  # every worker count from this one up has the problem
    shards: int | None = None  # workers beyond this many get nothing
    unchecked: tuple[str, ...] = ()


@dataclass(frozen=True)
class Failure:
    # error | crash | hang | ended | config | gpu_memory | host_memory | shared_memory | open_files
    kind: str
    message: str
    details: str = ""  # the user's traceback, or the end of their output
    where: str = "load"  # setup | load | step


@dataclass(frozen=True)
class Record:
    """A request with its answer."""

    request: Request
    measurement: Measurement | None = None
    reading: Reading | None = None
    check: DataCheck | None = None
    failure: Failure | None = None
    seconds: float = 0.0
    drawn: int = 0  # indices that trials have used so far
    traced: bool = False  # the host now holds something that workers would inherit

    @property
    def settings(self) -> Settings:
        return self.request.settings


EXHAUSTED = ("gpu_memory", "host_memory", "shared_memory", "open_files")

_SIGNS = {
    "host_memory": r"in pin memory thread[\s\S]*out of memory|can't allocate memory|\bMemoryError|"
    r"Cannot allocate memory|killed by signal: Killed",
    "gpu_memory": r"OutOfMemoryError|(CUDA|HIP|MPS backend)( error:)? out of memory|STATUS_ALLOC(ATION)?_FAILED|"
    r"CUDNN_STATUS_NOT_SUPPORTED",
    "shared_memory": r"Bus error|unable to allocate shared memory|unable to write to file </torch",
    "open_files": r"Too many open files|received 0 items of ancdata",
    "crash": r"DataLoader worker \(pid",
}


def classified(failure: Failure) -> Failure:
    """The failure under the name of what ran out, if its text says so."""
    text = f"{failure.message}\n{failure.details}"
    kind = next((kind for kind, signs in _SIGNS.items() if re.search(signs, text)), failure.kind)
    # torch reports a dead worker from a signal handler, wherever the loop then is.
    where = "load" if "DataLoader worker (pid" in text and failure.where == "step" else failure.where
    return dataclasses.replace(failure, kind=kind, where=where)
