"""Run a job on the dataset inside real DataLoader workers, so that the host itself never reads it."""

import contextlib
import dataclasses
import os
import queue
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from autotune.config.threads import WorkerInit, user_init_fn
from autotune.loading.engines import Engine
from autotune.loading.fingerprints import files_being_read
from autotune.loading.hooks import InternalLoader, engine_for
from autotune.loading.torch_internals import exit_with_parent, hide_worker_info
from autotune.measure.heartbeat import Heartbeat

Job = Callable[[Any, Heartbeat], Any]


class JobFailed(Exception):
    """The dataset raised. `keys` are those that it was reading, if they are known."""

    def __init__(self, trace: str, keys: list[Any] | None = None) -> None:
        super().__init__(trace)
        self.keys = keys


@dataclasses.dataclass(frozen=True)
class _JobStart:
    """Does the whole job as the `worker_init_fn`, on the worker's own copy of the dataset."""

    job: Job
    init: WorkerInit
    workspace: Heartbeat
    hidden: bool
    answers: Any  # a queue, on which each worker first says that it is ready, and then gives its result
    go: Any  # a semaphore

    def __call__(self, worker_id: int) -> None:
        exit_with_parent()
        self.workspace.report_stacks()
        info = get_worker_info()
        assert info
        try:
            try:
                self.init(worker_id)
            finally:
                self.workspace.pulse()
                self.answers.put((worker_id, None))
                self.go.acquire()
            if self.hidden:
                hide_worker_info()
            result = self.job(info.dataset, self.workspace)
        except JobFailed as error:
            result = error
        except BaseException:
            result = JobFailed(traceback.format_exc())
        self.answers.put((worker_id, result))
        raise JobFailed("done")  # keeps torch from reading the dataset as well; nobody asks for the error


def _answers(start: _JobStart, workers: list[Any]) -> list[Any]:
    answers: dict[int, Any] = {}
    start.workspace.pulse()
    while len(answers) < len(workers):
        try:
            answers.update([start.answers.get(timeout=0.1)])
        except queue.Empty:
            if dead := [worker for worker in workers if not worker.is_alive()]:
                raise RuntimeError(f"DataLoader worker (pid {dead[0].pid}) exited unexpectedly") from None
            start.workspace.require_progress()
    return [answers[number] for number in sorted(answers)]


@contextlib.contextmanager
def start_job_workers(
    loader: Any, workspace: Heartbeat, workers: int, job: Job, seed: int, repair: Callable[[], None] | None = None
) -> Iterator[Callable[[], list[Any]]]:
    """Workers that have their copy of the dataset, and wait. Zero is one process that is not told that it is one.

    Gives a function that lets them all go at once, and returns what the job returns in each.
    """
    context, count = engine_for(loader).processes(loader), max(1, workers)
    # One thread everywhere, as sums differ in their last bits between thread counts.
    init = WorkerInit(1, user_init_fn(loader.worker_init_fn) if workers else None, after=repair)
    start = _JobStart(job, init, workspace, not workers, context.Queue(), context.Semaphore(0))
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
    """Forked workers share this process's open files, and move their offsets."""
    offsets = [(file.fd, file.position) for file in files_being_read() if hasattr(file, "position")]
    try:
        yield
    finally:
        for descriptor, offset in offsets:
            with contextlib.suppress(OSError):
                os.lseek(descriptor, offset, os.SEEK_SET)
