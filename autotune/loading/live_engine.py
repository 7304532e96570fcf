"""The engine of a live run, whose workers can be replaced, and may die or hang without the script noticing."""

import multiprocessing.connection
import time
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe

from autotune.config.settings import Settings, queued_batches
from autotune.loading.borrowed import trainer_of
from autotune.loading.building import settings_of
from autotune.loading.engines import Engine, engine_for
from autotune.loading.hooks import starting
from autotune.loading.isolation import preserve_signals
from autotune.loading.torch_internals import ignore_worker_deaths, index_sampler, send_kill_signals, wake_reader

_DYING_SECONDS = 0.5  # seconds; a worker's connections close before it is seen to have ended


def can_replace_workers(loader: Any) -> bool:
    """Whether a `LiveEngine` can stand in for the loader's own iterator without the script noticing.

    That rules out loaders with their own iterator class or order, those whose trainer creates the iterator, DataPipes,
    whose start is a collective call, and a loader whose persistent workers are already running.
    """
    if trainer_of(loader) or not isinstance(stored_iterator(loader), IteratorStandIn | None):
        return False
    is_stock = engine_for(loader) is Engine and type(loader)._get_iterator is DataLoader._get_iterator
    on_cpu = (loader.generator.device if loader.generator else torch.get_default_device()).type == "cpu"
    is_pipe = isinstance(loader.dataset, IterDataPipe | MapDataPipe)
    return is_stock and on_cpu and not is_pipe and getattr(loader, "in_order", True)


class BaseSeed(NamedTuple):
    """The number that torch derives the seeds of a loader's workers from."""

    value: int
    state: torch.Tensor  # of the generator that it was drawn from, just before

    def later(self, batches: int) -> "BaseSeed":
        """Return the seed for workers that start after so many batches, and must not repeat the first ones' draws."""
        return self._replace(state=torch.Generator().manual_seed(self.value + batches).get_state()) if batches else self


def begin_epoch(loader: Any, has_workers: bool, kept: BaseSeed | None) -> tuple[Iterator[Any], BaseSeed]:
    """Use the sampler and the random numbers exactly as `iter(loader)` does. Returns the indices and the base seed.

    `kept` is the seed of persistent workers, which draw no new one.
    """
    items = iter(index_sampler(loader))
    if kept:
        return items, kept
    state = (loader.generator or torch.default_generator).get_state()
    seed = BaseSeed(int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator)), state)
    return iter(index_sampler(loader)) if has_workers else items, seed


class IteratorStandIn:
    """Base class for objects that take the place of torch's iterator. Frameworks may ask it to end its workers."""

    def end_workers(self) -> None:
        raise NotImplementedError

    def _shutdown_workers(self) -> None:
        self.end_workers()


def stored_iterator(loader: Any) -> Any:
    """Return what a loader keeps between epochs for its persistent workers. Lightning may reset it to None."""
    return loader._iterator


def store_iterator(loader: Any, kept: IteratorStandIn | None) -> None:
    """Keep an object on the loader between epochs, where torch keeps its persistent iterator."""
    loader._iterator = kept


def was_raised_in_worker(error: Exception) -> bool:
    """Whether the dataset raised the error in a worker, as opposed to a failure in passing a batch on."""
    return any(frame.f_code.co_name == "_process_data" for frame, _ in traceback.walk_tb(error.__traceback__))


class WorkersLost(RuntimeError):
    """A worker died, or the watchdog gave the workers up."""


class LiveEngine(Engine):
    """An engine that reports dead or hung workers as `WorkersLost` from `next()`, and at no other time."""

    freezes_garbage = False  # the feed isolates the workers that the script would not have started

    def __init__(self, loader: Any, settings: Settings) -> None:
        super().__init__(loader, settings)
        self.is_stream = isinstance(loader.dataset, IterableDataset)
        self.fault = ""  # why its workers were given up
        self.asked_at = 0.0  # when the loop began to wait for it. Zero while the loop does not wait
        if settings.num_workers != loader.num_workers:
            self.loader.check_worker_number_rationality = lambda: None  # the script did not ask for so many
        if not loader.num_workers:
            self.set_start_method(self.loader, self.multiprocessing_context(loader).get_start_method())

    def begin(self, seed: BaseSeed, indices: Iterator[Any] | None) -> None:
        """Begin an epoch whose workers get the seeds that the script's own would have got."""
        self.loader.generator = torch.Generator().set_state(seed.state)
        self.start(indices)

    def _iterate(self) -> Iterator[Any]:
        """Begin a pass on persistent workers, or start new ones."""
        # Bypass `__iter__`, where hooks would take the copy for another loader of the script's.
        loader = self.loader
        if loader._iterator is not None:
            self._waiting_for(lambda: loader._iterator._reset(loader))
            return self._iterator
        with preserve_signals(), starting(loader):
            iterator: Iterator[Any] = loader._get_iterator()
            ignore_worker_deaths(iterator)
        loader._iterator = iterator if loader.persistent_workers else None
        return iterator

    def has_room(self) -> bool:
        """Whether the workers have fewer items than they may be given at once."""
        iterator: Any = self._iterator
        queue_length = queued_batches(settings_of(self.loader))
        return bool(queue_length and iterator._send_idx - iterator._rcvd_idx < queue_length)

    def ask_for_more(self) -> None:
        """Give the workers an item that the sampler did not have yet when torch last asked it."""
        iterator: Any = self._iterator
        iterator._try_put_index()

    def __next__(self) -> Any:
        return self._waiting_for(self._iterator.__next__)

    def _waiting_for(self, answer: Any) -> Any:
        """Call `answer`, which blocks on the workers, in a way that the watchdog can see and interrupt."""
        self.asked_at = time.perf_counter()
        try:
            result = None if self.fault else answer()
        except Exception as error:
            may_be_dying = not (isinstance(error, StopIteration) or was_raised_in_worker(error))
            if not (self.fault or (may_be_dying and self.has_lost_a_worker(_DYING_SECONDS))):
                raise
            self.fault = self.fault or "a worker died"
        finally:
            self.asked_at = 0.0
        if self.fault:  # the watchdog woke the reader by writing zeros into its pipe, so `result` is no batch
            raise WorkersLost(f"DataLoader worker exited unexpectedly: {self.fault}")
        return result

    def has_lost_a_worker(self, within: float = 0.0) -> bool:
        """Whether a worker has died, waiting up to `within` seconds. A stream's workers may end normally."""
        workers = {worker.sentinel: worker for worker in self.workers()}
        ended = [workers[each] for each in multiprocessing.connection.wait(workers, within)] if workers else []
        for worker in ended:
            worker.join(within)
        return any(worker.exitcode or not self.is_stream for worker in ended)

    def give_up(self, why: str) -> None:
        """Kill the workers and end the loop's wait for them. It is called from the watchdog's thread."""
        self.fault, iterator = why, self._iterator
        send_kill_signals(iterator)
        wake_reader(iterator, lambda: bool(self.asked_at))

    def stop(self) -> None:
        """Shut the workers down, or kill them if one has failed."""
        if self.fault or self.has_lost_a_worker():
            self.kill()
        iterators, self._iterators = self._iterators, []  # first, or the watchdog would take their end for a death
        for iterator in iterators:
            if (alive := iterator()) is not None and hasattr(alive, "_shutdown_workers"):
                alive._shutdown_workers()
        self._iterator = iter(())
        self.loader._iterator = None
