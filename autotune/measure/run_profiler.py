"""Profile a few batches of a real run, while they are loaded for the loop. Nothing is read a second time."""

import contextlib
import ctypes
import itertools
import multiprocessing
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import get_worker_info

from autotune.loading.torch_internals import Fetcher
from autotune.measure.failures import InternalError, as_internal_error
from autotune.measure.profiler import PROFILE_SECONDS, Stacks, StackSampler, sum_by_hotspot, transforms_in
from autotune.measure.records import LoadingProfile
from autotune.measure.worker_timer import Stopwatch

_MAX_BATCHES = 64  # starting and stopping the sampler costs more than a quick batch


class _Shared(ctypes.Structure):
    """The request for a profile and its answer, which outlive workers that restart in each epoch."""

    _fields_ = (
        ("batches_left", ctypes.c_int),
        ("seconds_left", ctypes.c_double),
        ("size", ctypes.c_int),
        ("pickled", ctypes.c_ubyte * 2**14),
    )


class RunProfiler:
    """Profiles one loader's next batches when it is asked to: in its first worker, or in this process."""

    def __init__(self) -> None:
        self._shared: Any = multiprocessing.RawValue(_Shared)
        self._stacks, self._cpu, self._blocked = Stacks(), 0.0, 0.0
        self._transforms: set[str] | None = None

    def request(self) -> None:
        """Drop the last profile, and have the next batches profiled."""
        self._shared.size, self._shared.seconds_left, self._shared.batches_left = 0, PROFILE_SECONDS, _MAX_BATCHES

    def result(self) -> LoadingProfile | None:
        """Return the latest profile, or None if there is none yet or a worker is just writing one."""
        with contextlib.suppress(Exception):  # half a pickle can raise anything
            profile: LoadingProfile = pickle.loads(bytes(self._shared.pickled)[: self._shared.size])
            return profile
        return None

    def adapt(self, fetcher: Fetcher) -> None:
        """Make the first worker's fetcher, or one without workers, load through `load`.

        Its first batch is left out, as that also pays for setting things up.
        """
        if (info := get_worker_info()) and info.id > 0:
            return
        fetch, dataset, numbers = fetcher.fetch, fetcher.dataset, itertools.count()
        fetcher.fetch = lambda indices: self.load(dataset, fetch, indices) if next(numbers) else fetch(indices)

    def load(self, dataset: Any, fetch: Callable[..., Any], *arguments: Any) -> Any:
        """Return `fetch(*arguments)`, which loads a batch of `dataset`. A profiler of the user's own comes first."""
        if not self._shared.batches_left or sys.getprofile():
            return fetch(*arguments)
        sampler = None
        with self._giving_up_on_error():
            stopwatch, sampler = Stopwatch(time.thread_time), StackSampler()
            stopwatch.start()
        try:
            return fetch(*arguments)
        finally:
            with self._giving_up_on_error():
                if sampler:
                    cpu, blocked = stopwatch.stop()
                    self._add(dataset, sampler.stop(), cpu, blocked)

    @contextlib.contextmanager
    def _giving_up_on_error(self) -> Iterator[None]:
        try:
            with as_internal_error():
                yield
        except InternalError:
            self._shared.batches_left = 0

    def _add(self, dataset: Any, stacks: Stacks, cpu: float, blocked: float) -> None:
        """Take in a batch's stacks. The profile so far is shared at batch 1, 2, 4 and so on, as a worker may end."""
        shared = self._shared
        if shared.batches_left == _MAX_BATCHES:
            self._stacks, self._cpu, self._blocked = Stacks(), 0.0, 0.0
        self._stacks += stacks
        self._cpu, self._blocked = self._cpu + cpu, self._blocked + blocked
        shared.seconds_left -= cpu + blocked
        shared.batches_left = max(0, shared.batches_left - 1) if shared.seconds_left > 0 else 0
        if self._stacks and (_MAX_BATCHES - shared.batches_left).bit_count() == 1:
            if self._transforms is None:
                self._transforms = transforms_in(dataset)
            hotspots = sum_by_hotspot(self._stacks, self._transforms, self._cpu, self._blocked)
            pickled = pickle.dumps(LoadingProfile(hotspots))
            shared.size, shared.pickled[: len(pickled)] = 0, pickled
            shared.size = len(pickled)
