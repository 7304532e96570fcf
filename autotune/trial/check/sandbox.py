"""Run a job on the dataset inside real DataLoader workers, so that the host itself never reads it."""

import contextlib
import dataclasses
import os
import pickle
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data._utils import worker as torch_worker

from autotune.threads import WorkerInit, own_init
from autotune.trial.link import orders, pulse, report_stacks
from autotune.trial.state import files_being_read

Job = Callable[[Any], Any]


class JobFailed(Exception):
    """The dataset raised. The message is its traceback."""


@dataclasses.dataclass(frozen=True)
class _Start:
    """Does the whole job as the `worker_init_fn`, on the worker's own copy of the dataset."""

    job: Job
    init: WorkerInit
    folder: Path
    workers: int

    def __call__(self, worker_id: int) -> None:
        report_stacks()
        info = get_worker_info()
        assert info
        try:
            try:
                self.init(worker_id)
            finally:
                (self.folder / f"ready-{worker_id}").touch()
            pulse()
            if not self.workers:
                torch_worker._worker_info = None  # the dataset now sees what it would without workers
            while not (self.folder / "go").exists():
                time.sleep(0.003)
            result = self.job(info.dataset)
        except BaseException:
            result = JobFailed(traceback.format_exc())
        draft = self.folder / f"draft-{worker_id}"
        draft.write_bytes(pickle.dumps(result))
        draft.rename(self.folder / f"result-{worker_id}")
        raise JobFailed("done")  # keeps torch from reading the dataset as well; nobody asks for the error


class Workers:
    def __init__(self, pool: Any, folder: Path) -> None:
        self._pool, self._folder = pool, folder

    def _wait_for(self, kind: str) -> None:
        for number, worker in enumerate(self._pool._workers):
            while not (self._folder / f"{kind}-{number}").exists():
                if not worker.is_alive():
                    raise RuntimeError(f"DataLoader worker (pid {worker.pid}) exited unexpectedly")
                time.sleep(0.003)

    def results(self) -> list[Any]:
        """Let all the workers go at once, and collect what the job returns in each."""
        self._wait_for("ready")
        (self._folder / "go").touch()
        self._wait_for("result")
        paths = [self._folder / f"result-{number}" for number in range(len(self._pool._workers))]
        results = [pickle.loads(path.read_bytes()) for path in paths]
        for result in results:
            if isinstance(result, JobFailed):
                raise result
        return results


@contextlib.contextmanager
def started(loader: Any, workers: int, job: Job, seed: int) -> Iterator[Workers]:
    """Workers that have their copy of the dataset, and wait. Zero is one process that is not told so."""
    offsets = [(file.fd, file.position) for file in files_being_read() if hasattr(file, "position")]
    with tempfile.TemporaryDirectory(dir=orders().folder) as name:
        # One thread everywhere, as sums differ in their last bits between thread counts.
        init = WorkerInit(1, own_init(loader.worker_init_fn) if workers else None)
        pool: Any = DataLoader(
            loader.dataset,
            batch_size=None,
            sampler=None if isinstance(loader.dataset, IterableDataset) else [],
            num_workers=max(1, workers),
            worker_init_fn=_Start(job, init, Path(name), workers),
            multiprocessing_context=loader.multiprocessing_context,
            generator=torch.Generator().manual_seed(seed),
        )._get_iterator()
        try:
            yield Workers(pool, Path(name))
        finally:
            Path(name, "go").touch()
            pool._shutdown_workers()
            for descriptor, offset in offsets:  # a fork shares them with the host
                with contextlib.suppress(OSError):
                    os.lseek(descriptor, offset, os.SEEK_SET)


def in_workers(loader: Any, workers: int, job: Job, seed: int = 0) -> list[Any]:
    with started(loader, workers, job, seed) as running:
        return running.results()
