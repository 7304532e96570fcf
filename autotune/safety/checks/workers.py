"""Run a check's job on the dataset inside real DataLoader workers, so that the calling process never reads it."""

import contextlib
import dataclasses
import os
import queue
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from autotune.config.settings import WorkerInit
from autotune.loading.engines import Engine, engine_for
from autotune.loading.fingerprints import files_being_read
from autotune.loading.hooks import InternalLoader
from autotune.loading.torch_internals import exit_with_parent, hide_worker_info
from autotune.measure.heartbeat import Heartbeat

Job = Callable[[Any, Heartbeat], Any]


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
    hidden: bool  # the job is not to see that it runs in a worker
    answers: Any  # a queue, on which each worker first says that it is ready, and then gives its result
    go: Any  # a semaphore

    def __call__(self, worker_id: int) -> None:
        exit_with_parent()
        self.heartbeat.report_stacks()
        info = get_worker_info()
        assert info
        try:
            try:
                self.init(worker_id)
            finally:
                self.heartbeat.beat()
                self.answers.put((worker_id, None))
                self.go.acquire()
            if self.hidden:
                hide_worker_info()
            result = self.job(info.dataset, self.heartbeat)
        except JobFailed as error:
            result = error
        except BaseException:
            result = JobFailed(traceback.format_exc())
        self.answers.put((worker_id, result))
        raise JobFailed("done")  # keeps torch from reading the dataset as well; nobody asks for the error


def _answers(start: _JobStart, workers: list[Any]) -> list[Any]:
    """Wait for one answer from each worker, and return them in the workers' order."""
    answers: dict[int, Any] = {}
    start.heartbeat.beat()
    while len(answers) < len(workers):
        try:
            answers.update([start.answers.get(timeout=0.1)])
        except queue.Empty:
            if dead := [worker for worker in workers if not worker.is_alive()]:
                raise RuntimeError(f"DataLoader worker (pid {dead[0].pid}) exited unexpectedly") from None
            start.heartbeat.require_progress()
    return [answers[number] for number in sorted(answers)]


@contextlib.contextmanager
def start_job_workers(
    loader: Any, heartbeat: Heartbeat, workers: int, job: Job, seed: int, reseed: Callable[[], None] | None = None
) -> Iterator[Callable[[], list[Any]]]:
    """Start workers that take their copy of the dataset, and wait.

    It provides a function that lets them all do the job at once, and returns their results. Zero `workers` means one
    process that behaves as if there were no workers.
    """
    context, count = engine_for(loader).multiprocessing_context(loader), max(1, workers)
    # One thread everywhere, as sums differ in their last bits between thread counts.
    init = WorkerInit(1, WorkerInit.of(loader).user_fn if workers else None, reseed=reseed)
    start = _JobStart(job, init, heartbeat, not workers, context.Queue(), context.Semaphore(0))
    engine = Engine(
        InternalLoader(
            loader.dataset,
            batch_size=None,
            sampler=None if isinstance(loader.dataset, IterableDataset) else [],
            num_workers=count,
            worker_init_fn=start,
            multiprocessing_context=context,
            generator=torch.Generator().manual_seed(seed),
        )
    )

    def release() -> None:
        for _ in range(count):
            start.go.release()

    def results() -> list[Any]:
        _answers(start, engine.workers())
        release()
        found = _answers(start, engine.workers())
        if failed := [each for each in found if isinstance(each, JobFailed)]:
            raise failed[0]
        return found

    with preserve_file_offsets():
        engine.start()
        try:
            yield results
        except (TimeoutError, KeyboardInterrupt):
            engine.kill()
            raise
        finally:
            release()
            engine.stop()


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
