"""What a search asks a runner to do, and the figures that come back. A search stores these as its trial records.

Renaming a field needs an entry in `search/storage.py`, so that stored records stay readable.
"""

import collections
import dataclasses
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from autotune.config.choices import Combination
from autotune.config.settings import Settings
from autotune.profiles.identity import LoaderInfo
from autotune.profiles.machine import Machine


@dataclass(frozen=True)
class Request:
    """One thing for a runner to do with some settings. Its `kind` is one of:

    - `trial`: time the training loop.
    - `probe`: time the loop on cached batches, which gives the ceiling.
    - `inspect`: read samples without workers, to learn what they cost and what they should be.
    - `check`: compare the samples that workers deliver with those.
    - `epochs`: check that `set_epoch` reaches persistent workers.
    - `sizes`: check whether batches vary in size.
    - `boosts`: compare batches with and without the boosts.
    - `cache`: load a few samples again and again with the cache, to learn what each of its scopes would save.
    - `batches`: read the first batches, to compare the user's choices by.
    - `survey`: go on to the script's next epoch, and see which other loaders it reads.
    """

    kind: str
    settings: Settings
    purpose: str = ""  # why it runs, as shown in the report
    seconds: float = 0.7  # the shortest time to measure for
    best_rate: float = 0.0  # the best samples/s so far. A trial that is far below it is abandoned
    give_up_after: float | None = None  # seconds after which even a trial that is still warming up is abandoned
    few_epochs: bool = False  # the script has few epochs, so a trial makes do with a part of one
    shorten: bool = False  # a survey ends the present epoch at once
    twice: bool = False  # batches are read a second time, to show which parts stay random when seeded


# What holds growing memory: `itertools.cycle` keeps the batches, something else keeps them, or they are freed.
CYCLE, BATCHES, OTHER = "cycle", "batches", "other"


@dataclass(frozen=True)
class LoaderUse:
    """What a script does with a loader beside training on it."""

    skipped_batches: int = 0  # that it took before its first step, as a resume does
    skipped_seconds: float = 0.0
    growth: float = 0.0  # bytes that the training process keeps for each batch
    growth_source: str = ""  # CYCLE, BATCHES or OTHER
    idle_loaders: int = 0  # earlier builds of the loader whose workers still run


@dataclass(frozen=True)
class LoaderGroup:
    """Loaders that a script reads together, as with `zip`. Rates count the samples of the first."""

    loaders: tuple[LoaderInfo, ...]
    trains: bool = True  # backward() follows their batches
    skip: int | None = 0  # passes over them before training began. None if only some ranks read them
    nested: bool = False  # read in the middle of a training epoch
    passes: float = 1.0  # in an epoch of training
    seconds: float = 0.0  # of one pass, roughly: a survey sees only its start
    wait: float = 0.0  # the share of that spent waiting for batches
    use: LoaderUse = LoaderUse()  # of the first


@dataclass(frozen=True)
class EpochSurvey:
    """What a script's epoch contains beside its training loader."""

    loader_groups: tuple[LoaderGroup, ...] = ()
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
    """What a host found out about the loader and the machine once the user's code was set up."""

    machine: Machine
    resources: Resources  # of the tightest node
    baseline: Settings
    tunable: tuple[str, ...]  # the knobs that can be changed for this loader
    world: int = 1  # the ranks that read the loader
    nodes: int = 1
    stream: bool = False  # the dataset is an IterableDataset
    epoch_samples: int | None = None  # per rank; None if endless or unknown
    has_worker_init: bool = False
    has_set_epoch: bool = False
    can_pin: bool = False
    object_bytes: int = 0  # of Python objects, which forked workers copy as they read them
    loader_group: LoaderGroup | None = None
    has_loading_state: bool = False  # loading in the host has opened a file or filled a cache
    boosts: tuple[str, ...] = ()  # those that its loaders can take
    unusable_gpu: str | None = None  # the name of a GPU that torch could not use, and that `machine` leaves out
    spawns: bool = False  # its workers are spawned, as on Windows, and so take seconds to start
    trainer: str = ""  # the package that starts the loader's workers itself, so that autotune leaves them as they are
    shortage: str = ""  # what the script's own workers would run out of, if the pooled hand-over were not used for them


@dataclass(frozen=True)
class LoadTimes:
    """What loading costs, as the workers timed it. Seconds are per batch."""

    count: int  # the batches that were timed, without each worker's first
    cpu: tuple[float, ...]  # quantiles, paired with `blocked`
    blocked: tuple[float, ...]  # neither running nor waiting for a core: storage, network or a lock
    total_cpu: float  # with the hand-over to the training process
    collate: float = 0.0  # the part of `cpu` that the collate function takes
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
class CacheUse:
    """What the cache holds once an epoch has been through it."""

    places: tuple[str, ...]  # the functions whose results it keeps
    size: int  # bytes, for the node
    share: float  # of those results, that fit


@dataclass(frozen=True)
class CacheCosts:
    """What one scope of the cache does for loading. Seconds are per sample."""

    scope: str
    use: CacheUse
    plain: float  # without the cache, and with the files in the page cache
    warm: float  # once its results are kept
    storing: float  # what keeping them adds
    hotspots: "tuple[Hotspot, ...]" = ()  # of loading once its results are kept, without collating

    @property
    def saved_share(self) -> float:
        """The share of loading's time that later epochs are spared."""
        return self.use.share * max(0.0, 1 - self.warm / self.plain)

    @property
    def is_worth_a_trial(self) -> bool:
        """Whether later epochs are spared at least a tenth of loading's time."""
        return self.saved_share >= 0.1

    def later_hotspots(self, plain: "Iterable[Hotspot]") -> "tuple[Hotspot, ...]":
        """Return the hotspots of a later epoch, given the `plain` ones. Samples that do not fit still have those."""
        if not self.hotspots:
            return ()
        misses = (each if each.stage == COLLATE else each.times(1 - self.use.share) for each in plain)
        return *misses, *(each.times(self.use.share) for each in self.hotspots)


@dataclass(frozen=True)
class Measurement:
    """The figures of one timed interval of training. Rates are of the whole job; the rest is per rank."""

    samples_per_sec: float  # over the user's real epoch, its start included
    steady_per_sec: float  # once the epoch is under way
    error: float  # relative standard error of the rate
    batch_samples: float  # in one batch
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
    event_seconds: float = 0.0  # for each batch, that a search took to record and read the GPU's timing events
    # Where later epochs come from memory, the rates are theirs.
    cache: CacheUse | None = None
    first_epoch_per_sec: float | None = None  # as it was measured, if they are projected from that
    breakdown: "LoadingProfile | None" = None  # of these very batches, as only a real run has it


READING, DECODING, TRANSFORM, COLLATE, CACHE = "reading", "decoding", "transform", "collate", "the cache"


@dataclass(frozen=True)
class Hotspot:
    """A part of loading that the profiler saw take time. Seconds are per sample."""

    stage: str  # READING, DECODING, TRANSFORM, COLLATE or CACHE
    name: str = ""  # a transform's
    place: str = ""  # the user's file and line, if their code is on the way
    package: str = ""  # what that line calls
    call: str = ""  # the native function at the bottom
    cpu: float = 0.0
    blocked: float = 0.0
    entry: str = ""  # the function of `package` that the user's line calls

    @property
    def seconds(self) -> float:
        return self.cpu + self.blocked

    def times(self, factor: float) -> "Hotspot":
        return dataclasses.replace(self, cpu=self.cpu * factor, blocked=self.blocked * factor)


@dataclass(frozen=True)
class LoadingProfile:
    """Where the time of loading goes, according to the profiler."""

    hotspots: tuple[Hotspot, ...]
    first: Hotspot | None = None  # a worker's first sample, under the name of its main hotspot
    in_threads: float = 0.0  # the share of the CPU time that other threads took, with worker_threads at 1
    hidden_bytes: float = 0.0  # for each sample: memory that is handed over behind views
    source: str = ""  # where the user's code gives a sample


@dataclass(frozen=True)
class SampleCosts:
    """What reading a sample costs without workers. Seconds are per sample."""

    cpu: float
    blocked: float
    cached_cpu: float  # the same samples, read again
    cached_blocked: float
    read_bytes: float
    sample_bytes: float
    epoch_samples: int | None = None  # of a stream that was read to its end
    memoized: float | None = None  # seconds for a sample's second read, if the dataset keeps what it has read
    breakdown: LoadingProfile | None = None
    memo_is_random: bool = False  # what it keeps may be random, so that only a new worker would draw it again
    growing: str = ""  # the dataset's container that gains an item for about each sample


@dataclass(frozen=True)
class Constraint:
    """Settings that a loader may not have, and why. `SafetyPolicy` applies it.

    Without a `test`, `against` is one of the policy's named changes to the baseline, such as "more workers".
    """

    against: str  # the settings that it rules out, in words
    reason: str  # for the user, with the fix
    test: Callable[[Settings], bool] | None = dataclasses.field(default=None, compare=False, repr=False)
    is_fault: bool = False  # it was observed and not inferred, so it counts against the baseline too
    is_memory: bool = False  # it is about memory or descriptors running out
    vouched_by: str = ""  # it stands for missing evidence, which the user makes up for by listing this knob's values


@dataclass(frozen=True)
class DataCheck:
    """The result of checking whether some settings leave the data as it is."""

    problem: str | None = None  # why the setting may not win, and how to fix the dataset
    fails_from: int | None = None  # every worker count from this one up has the problem
    shards: int | None = None  # workers beyond this many get nothing
    unchecked: tuple[str, ...] = ()  # in words, for the result
    checked: tuple[str, ...] = ()
    constraints: tuple[Constraint, ...] = ()
    reseed: bool = False  # workers repeat random numbers, and do not once they are reseeded


def checked_workers(settings: Settings, stream: bool) -> int:
    """Return how many workers a check of these settings starts. Over a map dataset, two show all that more would."""
    return settings.num_workers if stream else min(2, settings.num_workers)


@dataclass(frozen=True)
class Failure:
    """Why a request could not be answered."""

    # error | data | crash | hang | ended | config | budget | gpu_memory | host_memory | shared_memory | open_files
    kind: str
    message: str
    details: str = ""  # the user's traceback, or the end of their output
    where: str = "load"  # setup | load | step
    midway: bool = False  # loading had been going well, so the settings are unlikely to be the cause


SampleBatches = tuple[list[dict[str, Any]], ...]  # for each read, some batches, each as its leaves by their paths


@dataclass(frozen=True)
class Record:
    """A request with its answer."""

    request: Request
    measurement: Measurement | None = None
    sample_costs: SampleCosts | None = None
    check: DataCheck | None = None
    survey: EpochSurvey | None = None
    failure: Failure | None = None
    seconds: float = 0.0
    samples_read: int = 0  # by all trials so far. A new host skips as many, as they are in the page cache
    has_loading_state: bool = False  # loading in the host has opened a file or filled a cache
    constraints: tuple[Constraint, ...] = ()  # from what the script has done to its dataset so far
    combination: Combination = ()  # of the user's choices
    sample_batches: SampleBatches | None = None  # they are the user's data, and are never stored
    cache_costs: tuple[CacheCosts, ...] = ()

    @property
    def settings(self) -> Settings:
        return self.request.settings


EXHAUSTED = ("gpu_memory", "host_memory", "shared_memory", "open_files")  # the failures in which something ran out


def mean_rate(runs: Iterable[Measurement]) -> float:
    """Return the geometric mean of the runs' samples/s."""
    return statistics.geometric_mean(run.samples_per_sec for run in runs)


def at_rate(runs: list[Measurement], rate: float) -> list[Measurement]:
    """Return the runs with their rates and epochs as on a machine whose speed gives them this mean samples/s."""
    factor = rate / mean_rate(runs)
    return [
        dataclasses.replace(
            run,
            samples_per_sec=run.samples_per_sec * factor,
            steady_per_sec=run.steady_per_sec * factor,
            epoch_seconds=run.epoch_seconds and run.epoch_seconds / factor,
        )
        for run in runs
    ]


def grouped(measurement: Measurement, count: int) -> Measurement:
    """Return the same run as if each `count` of its batches had been one."""

    def scaled(record: Any, *names: str) -> Any:
        values = {name: value for name in names if record and (value := getattr(record, name))}
        products = {
            name: tuple(each * count for each in value) if isinstance(value, tuple) else value * count
            for name, value in values.items()
        }
        return record and dataclasses.replace(record, **products)

    whole: Measurement = scaled(
        measurement, "batch_samples", "step_seconds", "handover", "collecting", "pinning", "batch_bytes", "narrow_bytes"
    )
    loads = scaled(measurement.loads, "cpu", "blocked", "total_cpu", "collate", "read_bytes")
    return dataclasses.replace(whole, loads=loads, sampler=scaled(measurement.sampler, "each"), burst=1)


def hotspots_by_stage(hotspots: Iterable[Hotspot]) -> dict[str, list[Hotspot]]:
    """Group hotspots by their stage of loading. Each transform counts as a stage of its own."""
    stages = collections.defaultdict(list)
    for hotspot in hotspots:
        stages[hotspot.name or hotspot.stage].append(hotspot)
    return stages


def merge_hotspots(hotspots: list[Hotspot]) -> Hotspot:
    """Add hotspots up into one, which is named after the line and package that have most of their time."""
    lines = collections.defaultdict[tuple[str, str], float](float)
    for hotspot in hotspots:
        lines[hotspot.place, hotspot.package] += hotspot.seconds
    main_line = max(lines, key=lambda line: (any(line), lines[line]))
    first = next(each for each in hotspots if (each.place, each.package) == main_line)
    cpu, blocked = sum(each.cpu for each in hotspots), sum(each.blocked for each in hotspots)
    return dataclasses.replace(first, cpu=cpu, blocked=blocked)


def format_place(place: str, package: str = "") -> str:
    """Return words such as ", at data.py:12, in PIL" to end a statement with."""
    return (f", at {place}" if place else "") + (f", in {package}" if package else "")


WHOLE_EPOCH = 2.0  # seconds; a shorter epoch is run to its end
