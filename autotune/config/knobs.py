"""The knob table. A new knob is a row here, a field of `Settings`, and the code that applies it.

A new boost is a row here, and a file of its name in `boosts/`.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

_MOST_WORKERS = 512
_MOST_WAITING_WORKERS = 256  # workers that wait for an object store need no core each
_LARGEST_BATCH = 2**16
_FEWEST_BATCHES = 8  # in an epoch, for `batch_size: auto`


@dataclasses.dataclass(frozen=True)
class KnobBounds:
    """What bounds the values of a knob that is left on `auto`."""

    cores: float
    epoch_samples: int | None
    today: Any  # the baseline's value


@dataclasses.dataclass(frozen=True)
class Knob:
    name: str
    heading: str  # in tables
    values: Callable[[KnobBounds], Iterable[Any]]
    # Of equally fast settings the cheapest win. `cost` takes a value and the baseline's. A low `rank` counts first.
    cost: Callable[[Any, Any], float]
    rank: int
    flag: bool = False  # else a count
    least: int = 1
    of_loader: bool = True  # an argument of the DataLoader; else a thread count, which `threads.py` applies
    needs_workers: bool = False
    needs_accelerator: bool = False
    on_request: bool = False  # searched only if the config names it
    options: Mapping[str, str] = dataclasses.field(default_factory=dict)  # other tools' names for it
    variables: tuple[str, ...] = ()  # the libraries' own names for it


def _worker_counts(room: KnobBounds) -> list[int]:
    """Every count up to 8, then steps of an eighth to a quarter."""
    counts = [0]
    while (last := counts[-1]) < min(_MOST_WORKERS, max(_MOST_WAITING_WORKERS, 8 * room.cores)):
        counts.append(last + (1 if last < 8 else max(2, 2 ** (last.bit_length() - 4))))
    return counts


def _batch_sizes(room: KnobBounds) -> list[int]:
    size, largest = room.today or 1, min(_LARGEST_BATCH, (room.epoch_samples or 2**31) // _FEWEST_BATCHES)
    return [size // 2**n for n in range(size.bit_length())] + [size * 2**n for n in range(17) if size * 2**n <= largest]


def _thread_counts(room: KnobBounds) -> range:
    return range(1, max(1, math.floor(room.cores)) + 1)


_ROWS = (
    Knob(
        "num_workers",
        "workers",
        _worker_counts,
        lambda count, _: count,
        rank=1,
        least=0,
        options={"hf": "--dataloader_num_workers", "timm": "--workers"},
    ),
    Knob(
        "batch_size",
        "batch",
        _batch_sizes,
        lambda size, _: size or 0,
        rank=0,
        on_request=True,
        options={"hf": "--per_device_train_batch_size", "timm": "--batch-size"},
    ),
    Knob(
        "prefetch_factor",
        "prefetch",
        lambda _: (1, 2, 4, 8, 16, 32),
        # One batch for each worker leaves nothing for a hiccup, so it comes after two.
        lambda depth, _: 2.5 if depth == 1 else depth or 0,
        rank=3,
        needs_workers=True,
        options={"hf": "--dataloader_prefetch_factor"},
    ),
    Knob(
        "pin_memory",
        "pin",
        lambda _: (False, True),
        lambda pin, today: pin != today,
        rank=4,
        flag=True,
        needs_accelerator=True,
        options={"hf": "--dataloader_pin_memory", "timm": "--pin-mem"},
    ),
    Knob(
        "persistent_workers",
        "persist",
        lambda _: (False, True),
        lambda kept, _: kept,
        rank=2,
        flag=True,
        needs_workers=True,
        options={"hf": "--dataloader_persistent_workers"},
    ),
    Knob(
        "intra_op_threads",
        "threads",
        lambda room: (*_thread_counts(room), room.today),
        lambda count, _: count or math.inf,
        rank=6,
        of_loader=False,
        variables=("OMP_NUM_THREADS", "MKL_NUM_THREADS"),
    ),
    Knob(
        "worker_threads",
        "threads",
        _thread_counts,
        lambda count, _: count or math.inf,
        rank=5,
        of_loader=False,
        needs_workers=True,
        variables=("OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"),
    ),
)

KNOBS = {knob.name: knob for knob in _ROWS}
LOADER_KNOBS = tuple(knob.name for knob in _ROWS if knob.of_loader)
THREAD_KNOBS = tuple(knob.name for knob in _ROWS if not knob.of_loader)
WORKER_KNOBS = tuple(knob.name for knob in _ROWS if knob.needs_workers)


@dataclasses.dataclass(frozen=True)
class Boost:
    """A change to how a loader fetches or hands over, which leaves its batches equal."""

    name: str
    on: str | None  # its value in a profile. None for a count
    needs_workers: bool = True
    on_request: bool = False  # used only if the config names it


# In the order in which they are applied: the hand-over takes what the others have fetched.
_BOOST_ROWS = (
    Boost("indexing", "batch", needs_workers=False),
    Boost("fetch_threads", None, on_request=True),
    Boost("handover", "pooled"),
    Boost("heap", "kept"),
    Boost("collector", "frozen"),
)

BOOSTS = {boost.name: boost for boost in _BOOST_ROWS}
Boosts = tuple[tuple[str, str | int], ...]  # names and values, in the table's order
