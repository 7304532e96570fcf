"""Run a check's job on the dataset inside real DataLoader workers, so that the calling process never reads it."""

import contextlib
import dataclasses
import os
import queue
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from autotune.config.settings import WorkerInit
from autotune.loading.engines import Engine, engine_for, kill_workers_on_error, seeded_generator
from autotune.loading.fingerprints import files_being_read
from autotune.loading.hooks import InternalLoader
from autotune.loading.isolation import drop_signal_handlers, isolating_forks, preserve_signals
from autotune.loading.torch_internals import exit_with_parent, hide_worker_info, ignore_worker_deaths, pose_as_worker
from autotune.measure.heartbeat import Heartbeat
from autotune.safety.effects import BrokenRule, EffectWatch

Job = Callable[[Any, Heartbeat], Any]
_POLL_SECONDS = 0.1


class HasEffect(Exception):
    """A guarded job was stopped, as loading would have had this effect."""


class JobFailed(Exception):
    """The dataset raised in a job. `indices` are those that it was reading, if they are known."""

    def __init__(self, trace: str, indices: list[Any] | None = None) -> None:
        super().__init__(trace)
        self.indices = indices


@dataclasses.dataclass(frozen=True)
class _JobStart:
    """A `worker_init_fn` that does the whole job, on the worker's own copy of the dataset."""

    job: Job
    init: WorkerInit
    heartbeat: Heartbeat
    is_hidden: bool  # the job is not to see that it runs in a worker
    pose: tuple[int, int] | None
    is_guarded: bool
    answers: Any  # a queue, on which each worker first says that it is ready, and then gives its result
    go: Any  # a semaphore

    def __call__(self, worker_id: int) -> None:
        exit_with_parent()
        self.heartbeat.report_stacks()
        if self.is_guarded:
            drop_signal_handlers()
        effects = EffectWatch(blocks=True) if self.is_guarded else None
        try:
            with effects or contextlib.nullcontext():
                result = self._run(worker_id)
        except (JobFailed, BrokenRule) as error:
            result = error
        except BaseException:
            result = JobFailed(traceback.format_exc())
        if effects and effects.found:  # the dataset may have caught the error
            result = HasEffect(effects.found)
        self.answers.put((worker_id, [(result, effects.files if effects else set())]))
        raise JobFailed("done")  # keeps torch from reading the dataset as well; nobody asks for the error

    def _run(self, worker_id: int) -> Any:
        """Set the worker up as the loader would, wait for the others, and do the job."""
        info = get_worker_info()
        assert info
        try:
            if self.pose:
                pose_as_worker(*self.pose)
            self.init(self.pose[0] if self.pose else worker_id)
        finally:
            self.heartbeat.beat()
            self.answers.put((worker_id, []))
            self.go.acquire()
        if self.is_hidden:
            hide_worker_info()
        return self.job(info.dataset, self.heartbeat)


class JobWorkers:
    """Workers that take their copy of a loader's dataset at once, and do a job together when they are released.

    Zero `workers` means one process that behaves as if there were no workers. A single worker may `pose` as one with
    another number and count. If they are guarded, they are isolated from this process, and can have no effects.
    """

    def __init__(
        self,
        loader: Any,
        heartbeat: Heartbeat,
        workers: int,
        job: Job,
        seed: int = 0,
        reseed: Callable[[], None] | None = None,
        *,
        pose: tuple[int, int] | None = None,
        is_guarded: bool = False,
    ) -> None:
        context, self._count = engine_for(loader).multiprocessing_context(loader), max(1, workers)
        self._answers: dict[int, list[Any]] = {}
        self._closing = contextlib.ExitStack()
        if not is_guarded:
            self._closing.enter_context(preserve_file_offsets())
        # One thread everywhere, as sums differ in their last bits between thread counts.
        init = WorkerInit(1, WorkerInit.of(loader).user_fn if workers else None, reseed=reseed)
        with isolating_forks(is_check=True) if is_guarded else contextlib.nullcontext():
            self._start = _JobStart(
                job, init, heartbeat, not workers, pose, is_guarded, context.Queue(), context.Semaphore(0)
            )
            self._engine = Engine(
                InternalLoader(
                    loader.dataset,
                    batch_size=None,
                    sampler=None if isinstance(loader.dataset, IterableDataset) else [],
                    num_workers=self._count,
                    worker_init_fn=self._start,
                    multiprocessing_context=context,
                    generator=seeded_generator(seed),
                )
            )
            with kill_workers_on_error(), preserve_signals():
                self._engine.start()
                ignore_worker_deaths(self._engine.iterator)
        heartbeat.beat()

    def __enter__(self) -> "JobWorkers":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def release(self) -> None:
        """Let the workers begin, each as soon as it is ready."""
        for _ in range(self._count):
            self._start.go.release()

    def _receive(self, timeout: float) -> None:
        """Take in the answers that come within `timeout`. Raises if a worker has died or hangs."""
        try:
            while not self._has_results:
                self._answers.update([self._start.answers.get(timeout=timeout)])
                timeout = 0
        except queue.Empty:
            if dead := [worker for worker in self._engine.workers() if not worker.is_alive()]:
                raise RuntimeError(f"DataLoader worker (pid {dead[0].pid}) exited unexpectedly") from None
            self._start.heartbeat.require_progress()

    @property
    def _has_results(self) -> bool:
        return sum(map(len, self._answers.values())) == self._count

    def is_done(self) -> bool:
        """Whether `results` would return at once."""
        self._receive(0)
        return self._has_results

    def results(self) -> list[Any]:
        """Release the workers once all are ready, and return their results in their order."""
        self._start.heartbeat.beat()
        while len(self._answers) < self._count:
            self._receive(_POLL_SECONDS)
        self.release()
        while not self._has_results:
            self._receive(_POLL_SECONDS)
        found = [self._answers[number][0][0] for number in sorted(self._answers)]
        self.files: set[str] = self._answers[0][0][1]  # that a guarded worker has read
        if failed := [each for each in found if isinstance(each, Exception)]:
            raise failed[0]
        return found

    def close(self) -> None:
        """End the workers. Those that have not finished are killed."""
        with self._closing:
            if not self._has_results:
                self._engine.kill()
            self._engine.stop()


@contextlib.contextmanager
def preserve_file_offsets() -> Iterator[None]:
    """Restore the offsets of this process's open files after the block. Forked workers share and move them."""
    offsets = [(file.fd, file.position) for file in files_being_read() if hasattr(file, "position")]
    try:
        yield
    finally:
        for descriptor, offset in offsets:
            with contextlib.suppress(OSError):
                os.lseek(descriptor, offset, os.SEEK_SET)
