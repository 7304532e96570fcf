"""The table of knobs and the table of boosts.

A knob is a DataLoader argument or a thread count that a search may vary. A boost speeds a DataLoader up in a way that
no argument can. docs/architecture.md says how to add either.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

DEFAULT_PREFETCH = 2  # torch's
HELD_BATCHES = 2  # by any training loop: the one in the step, and the one being handed over
_MAX_WORKERS = 512
_MIN_WORKER_LIMIT = 256  # workers that wait for an object store need no core each
_MAX_BATCH_SIZE = 2**16
_MIN_BATCHES = 8  # in an epoch, for `batch_size: auto`


@dataclasses.dataclass(frozen=True)
class KnobBounds:
    """The facts that limit the values of a knob that is left on `auto`."""

    cores: float
    epoch_samples: int | None
    baseline: Any  # the baseline's value


@dataclasses.dataclass(frozen=True)
class Knob:
    """One setting that a search may vary: a flag or a whole number. `Settings` has a field of the same name."""

    name: str
    heading: str  # in tables
    values: Callable[[KnobBounds], Iterable[Any]]  # the candidates under `auto`
    cost: Callable[[Any, Any], float]  # of a value, given the baseline's. Among equally fast settings the cheapest win
    rank: int  # the order in which costs are compared, lowest first
    is_flag: bool = False  # True or False, and not a count
    minimum: int = 1
    is_loader_argument: bool = True  # otherwise it is a thread count, which `threads.py` applies
    needs_workers: bool = False
    needs_accelerator: bool = False
    on_request: bool = False  # searched only if the config names it
    export_flags: Mapping[str, str] = dataclasses.field(default_factory=dict)  # its flag in other tools
    variables: tuple[str, ...] = ()  # the environment variables that set it in libraries, for `export`


def _worker_counts(bounds: KnobBounds) -> list[int]:
    """Return every count up to 8, and then counts that are an eighth to a quarter apart."""
    counts = [0]
    while (last := counts[-1]) < min(_MAX_WORKERS, max(_MIN_WORKER_LIMIT, 8 * bounds.cores)):
        counts.append(last + (1 if last < 8 else max(2, 2 ** (last.bit_length() - 4))))
    return counts


def _batch_sizes(bounds: KnobBounds) -> list[int]:
    """Return the baseline's batch size, halved and doubled as often as the epoch allows."""
    size, largest = bounds.baseline or 1, min(_MAX_BATCH_SIZE, (bounds.epoch_samples or 2**31) // _MIN_BATCHES)
    return [size // 2**n for n in range(size.bit_length())] + [size * 2**n for n in range(17) if size * 2**n <= largest]


def _thread_counts(bounds: KnobBounds) -> range:
    return range(1, max(1, math.floor(bounds.cores)) + 1)


_ROWS = (
    Knob(
        "num_workers",
        "workers",
        _worker_counts,
        lambda count, _: count,
        rank=1,
        minimum=0,
        export_flags={"hf": "--dataloader_num_workers", "timm": "--workers"},
    ),
    Knob(
        "batch_size",
        "batch",
        _batch_sizes,
        lambda size, _: size or 0,
        rank=0,
        on_request=True,
        export_flags={"hf": "--per_device_train_batch_size", "timm": "--batch-size"},
    ),
    Knob(
        "prefetch_factor",
        "prefetch",
        lambda _: (1, 2, 4, 8, 16, 32),
        # A depth of 1 has no slack for a slow batch, so a depth of 2 wins a tie with it.
        lambda depth, _: 2.5 if depth == 1 else depth or 0,
        rank=3,
        needs_workers=True,
        export_flags={"hf": "--dataloader_prefetch_factor"},
    ),
    Knob(
        "pin_memory",
        "pin",
        lambda _: (False, True),
        lambda pin, baseline: pin != baseline,
        rank=4,
        is_flag=True,
        needs_accelerator=True,
        export_flags={"hf": "--dataloader_pin_memory", "timm": "--pin-mem"},
    ),
    Knob(
        "persistent_workers",
        "persist",
        lambda _: (False, True),
        lambda kept, _: kept,
        rank=2,
        is_flag=True,
        needs_workers=True,
        export_flags={"hf": "--dataloader_persistent_workers"},
    ),
    Knob(
        "intra_op_threads",
        "threads",
        lambda bounds: (*_thread_counts(bounds), bounds.baseline),
        lambda count, _: count or math.inf,
        rank=6,
        is_loader_argument=False,
        variables=("OMP_NUM_THREADS", "MKL_NUM_THREADS"),
    ),
    Knob(
        "worker_threads",
        "worker threads",
        _thread_counts,
        lambda count, _: count or math.inf,
        rank=5,
        is_loader_argument=False,
        needs_workers=True,
        variables=("OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"),
    ),
)

KNOBS = {knob.name: knob for knob in _ROWS}
LOADER_KNOBS = tuple(knob.name for knob in _ROWS if knob.is_loader_argument)
THREAD_KNOBS = tuple(knob.name for knob in _ROWS if not knob.is_loader_argument)
WORKER_KNOBS = tuple(knob.name for knob in _ROWS if knob.needs_workers)
WORKER_ARGUMENTS = tuple(knob for knob in WORKER_KNOBS if knob in LOADER_KNOBS)  # torch refuses these without workers
# The cost model and Optuna choose these. Settings that differ in no other knob are one family.
WORKER_SIZING_KNOBS = ("num_workers", "prefetch_factor", "worker_threads")


@dataclasses.dataclass(frozen=True)
class Boost:
    """A change to how a loader fetches or hands over batches, which leaves them equal.

    Its code is the module of the same name in `loading/boosts/`.
    """

    name: str
    on: str | None  # the word that turns it on in a profile. None if its value is a count, which must be `on_request`
    needs_workers: bool = True
    on_request: bool = False  # used only if the config names it
    other_words: tuple[str, ...] = ()  # that turn it on in another way


# The cache's scopes: what libraries read from files, and also the user's own code.
CACHE_OFF, CACHE_FILES, CACHE_ALL = "off", "files", "all"
DEFAULT_CACHE_LIMIT = 0.5  # of the free memory. A limit above 1 is in bytes
ONLY_ON_LINUX = "The cache and the boosts 'handover', 'heap' and 'collector' need Linux, and are left out here."
FIRST_EPOCH_COST = 0.04  # of loading's time: the most that goes to storing results before any is asked for again

# In the order in which they are applied: the hand-over takes what the others have fetched.
_BOOST_ROWS = (
    Boost("cache", CACHE_FILES, needs_workers=False, other_words=(CACHE_ALL,)),
    Boost("indexing", "batch", needs_workers=False),
    Boost("fetch_threads", None, on_request=True),
    Boost("handover", "pooled"),
    Boost("heap", "kept"),
    Boost("collector", "frozen"),
)

BOOSTS = {boost.name: boost for boost in _BOOST_ROWS}
Boosts = tuple[tuple[str, str | int], ...]  # names and values, in the table's order


# The boosts that need nothing of the dataset, with the words that turn them on.
EXACT_BOOSTS = {boost.name: boost.on for boost in _BOOST_ROWS if boost.on and not boost.on_request}
# The boosts that are tried together whenever there are workers, with the words that turn them on.
WORKER_BOOSTS = {boost.name: boost.on for boost in _BOOST_ROWS if boost.needs_workers and not boost.on_request}
