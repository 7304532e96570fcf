"""What a search asks of a runner, and what it gets back. These are also the stored trial records."""

from dataclasses import dataclass
from typing import Any

from autotune.config.choices import Combination
from autotune.config.settings import Settings
from autotune.profiles.machine import Machine
from autotune.safety.holds import Hold


@dataclass(frozen=True)
class Request:
    # inspect: read samples without workers. check: compare the workers' data with that.
    # epochs: see whether set_epoch reaches persistent workers. probe: time the ceiling. trial: time a loader.
    # sizes: see whether batches vary in size. survey: go on to the next epoch, and see what else the script reads.
    # boosts: compare batches with and without the boosts. specimens: read batches to compare choices by.
    kind: str
    settings: Settings
    purpose: str = ""
    seconds: float = 0.7  # the shortest window
    rival: float = 0.0  # samples/s; a trial far below it is abandoned
    give_up_after: float | None = None  # seconds after which that goes even for a trial still warming up
    brief: bool = False  # the script has few epochs, so a trial makes do with a part of one
    shorten: bool = False  # a survey ends the epoch now
    twice: bool = False  # specimens are read again, to show what stays random


@dataclass(frozen=True)
class LoaderInfo:
    """What a loader is known by, in a search and again under `autotune run`."""

    name: str  # the dataset's class, how it is read, and its place among those like it
    items: int | None = None
    twin: int = 0  # its place among loaders of the same kind and length
    loader_class: str = "DataLoader"
    batch_size: int | None = None
    num_workers: int = 0  # as the script has it


@dataclass(frozen=True)
class LoaderGroup:
    """Loaders that the script reads together. The rate counts the samples of the first."""

    loaders: tuple[LoaderInfo, ...]
    trains: bool = True  # backward() follows their batches
    skip: int | None = 0  # passes before training began; None if only some ranks read
    nested: bool = False  # read in the middle of a training epoch
    passes: float = 1.0  # in an epoch of training
    seconds: float = 0.0  # of one pass, roughly: a survey sees only its start
    wait: float = 0.0  # the share of that spent waiting for batches


@dataclass(frozen=True)
class EpochSurvey:
    """What an epoch holds beside the loader that the search began with."""

    stages: tuple[LoaderGroup, ...] = ()
    rest: float = 0.0  # seconds between two epochs in which no loader is read
    unmeasured: tuple[str, ...] = ()  # loaders that were seen, but not in a pass that could be timed
    complete: bool = True  # an epoch's end was reached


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
    world: int = 1  # the ranks that read the loader
    nodes: int = 1
    stream: bool = False
    epoch_samples: int | None = None  # per rank; None if endless or unknown
    has_worker_init: bool = False
    has_set_epoch: bool = False
    can_pin: bool = False
    object_bytes: int = 0  # of Python objects, which forked workers copy as they read them
    stage: LoaderGroup | None = None
    traced: bool = False  # the host holds something that workers would inherit
    boosts: tuple[str, ...] = ()  # those that its loaders can take


@dataclass(frozen=True)
class LoadTimes:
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
class SamplerTimes:
    """What drawing indices costs the training process, in seconds."""

    name: str
    place: str
    first: float  # at each epoch's start
    each: float  # for a later batch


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
    loads: LoadTimes | None = None
    timeline: tuple[tuple[float, float], ...] = ()  # wait and step seconds of the first batches
    burst: int = 1  # batches that the loop fetches at once, before it steps through them
    epoch_seconds: float | None = None  # of one real pass over the loader
    shape: tuple[int, ...] | None = None  # of a sample's largest tensor, if it never varied
    sampler: SamplerTimes | None = None
    collecting: float = 0.0  # seconds of garbage collection in the training process, for each batch
    collector: str = ""  # the user's line at which most full collections ran
    pinning: float = 0.0  # seconds for a batch


READING, DECODING, TRANSFORM, COLLATE = "reading", "decoding", "transform", "collate"


@dataclass(frozen=True)
class Hotspot:
    """A part of loading, as the profiler saw it. Seconds are per sample."""

    stage: str
    name: str = ""  # a transform's
    place: str = ""  # the user's file and line, if their code is on the way
    package: str = ""  # what that line calls
    call: str = ""  # the native function at the bottom
    cpu: float = 0.0
    blocked: float = 0.0

    @property
    def seconds(self) -> float:
        return self.cpu + self.blocked


@dataclass(frozen=True)
class LoadingProfile:
    spots: tuple[Hotspot, ...]
    first: Hotspot | None = None  # a worker's first sample, under the name of its dearest spot
    in_threads: float = 0.0  # the share of the CPU time that other threads took, with worker_threads at 1
    hidden_bytes: float = 0.0  # for each sample: memory that is handed over behind views
    source: str = ""  # where the user's code gives a sample


@dataclass(frozen=True)
class SampleCosts:
    """Samples read without workers. Seconds are per sample."""

    cpu: float
    blocked: float
    cached_cpu: float  # the same samples, read again
    cached_blocked: float
    read_bytes: float
    sample_bytes: float
    epoch_samples: int | None = None  # of a stream that was read to its end
    kept: float | None = None  # what a sample takes the second time, if the dataset keeps what it has read
    breakdown: LoadingProfile | None = None


@dataclass(frozen=True)
class DataCheck:
    problem: str | None = None  # why the setting may not win, and how to mend the dataset
    fails_from: int | None = None  # every worker count from this one up has the problem
    shards: int | None = None  # workers beyond this many get nothing
    unchecked: tuple[str, ...] = ()
    checked: tuple[str, ...] = ()
    holds: tuple[Hold, ...] = ()
    reseed: bool = False  # workers repeat random numbers, and do not once they are reseeded


def checked_workers(settings: Settings, stream: bool) -> int:
    """The workers that a check starts. Over a map dataset, more than two side by side would show nothing new."""
    return settings.num_workers if stream else min(2, settings.num_workers)


@dataclass(frozen=True)
class Failure:
    # error | data | crash | hang | ended | config | budget | gpu_memory | host_memory | shared_memory | open_files
    kind: str
    message: str
    details: str = ""  # the user's traceback, or the end of their output
    where: str = "load"  # setup | load | step
    midway: bool = False  # loading had been going well, so the settings are unlikely to be the cause


SampleBatches = tuple[list[dict[str, Any]], ...]  # for each reading, some batches, each as its parts by their paths


@dataclass(frozen=True)
class Record:
    """A request with its answer."""

    request: Request
    measurement: Measurement | None = None
    reading: SampleCosts | None = None
    check: DataCheck | None = None
    survey: EpochSurvey | None = None
    failure: Failure | None = None
    seconds: float = 0.0
    drawn: int = 0  # samples that trials have used so far
    traced: bool = False  # the host now holds something that workers would inherit
    holds: tuple[Hold, ...] = ()  # from what the script has done to its dataset so far
    combination: Combination = ()  # of the user's choices
    specimens: SampleBatches | None = None  # they are the user's data, and are never stored

    @property
    def settings(self) -> Settings:
        return self.request.settings


EXHAUSTED = ("gpu_memory", "host_memory", "shared_memory", "open_files")
