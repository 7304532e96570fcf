"""The search of `tune_loader()`, for objects that exist only in this process, as in a notebook."""

import contextlib
import copy
import dataclasses
import math
import numbers
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from autotune.config.errors import ConfigError
from autotune.config.settings import TuningInfo, WorkerInit
from autotune.config.threads import set_process_threads
from autotune.config.train_config import DEFAULT_NAME, Config, blank_config
from autotune.hosts.local_runner import LocalRunner
from autotune.loading.boosts import set_cache_limit
from autotune.loading.engines import copy_loader, kill_workers_on_error
from autotune.loading.generators import global_generators, held_generators, preserve_generators
from autotune.measure.evidence import Evidence, build_space
from autotune.measure.feed import FeedContext
from autotune.measure.heartbeat import Heartbeat
from autotune.measure.records import Record, Request
from autotune.measure.timeline import Meter
from autotune.safety.late_check import HANG_SECONDS
from autotune.search.result import SearchResult, require_settings
from autotune.search.run import SearchOptions
from autotune.search.session import Progress, Session
from autotune.search.study import Study
from autotune.training.safeguards import retune_safely

_REALLY_CALLED = (
    "The step is really called, hundreds of times and also on repeated batches. If it trains a model, build that "
    "model anew afterwards."
)


def search_in_process(
    loader: Any,
    step: Callable[[Any], object] | float | None,
    budget: float | str | None,
    progress: Progress,
    cache: str | None = None,
) -> SearchResult:
    """Search the knobs and the boosts on a copy of the loader."""
    if not isinstance(loader, DataLoader):
        raise ConfigError(f"tune_loader() needs a DataLoader, not {type(loader).__name__}.")
    config, take_step = _with_step(blank_config(Path.cwd() / DEFAULT_NAME).with_flags(exact=False, cache=cache), step)
    seconds = SearchOptions.parse(budget, 0, None).budget or config.budget
    if callable(step):
        progress.say(_REALLY_CALLED)
    set_cache_limit(config.cache_limit)
    limit, meter = time.monotonic() + seconds, Meter()
    # The folder must outlast the workers, which write their heartbeats into it.
    with tempfile.TemporaryDirectory() as folder, _leaving_no_trace(loader), meter.watching():
        context = FeedContext(meter, Heartbeat(folder, min(seconds, 2 * HANG_SECONDS)))
        runner = _Interruptible(_with_own_samplers(loader), take_step, context)
        with runner.listening():
            progress.ready(workload := runner.local.start())
            space = build_space({}, workload)
            if loader.num_workers and "indexing" not in workload.boosts:
                # Loading here could leave a file open, which the user's own workers would then share.
                space.options["num_workers"] = tuple(filter(None, space.options["num_workers"]))
            session = Session(runner, Study(space, 0), limit, limit, progress)
            knobs = session.search_knobs(Evidence(workload, space))
            require_settings(knobs, 0.0, seconds)
            boosts = session.search_boosts(knobs, config.allowed_boosts)
            runner.local.close()
    return SearchResult(config, boosts, boosts.recommendation)


def tuned_copy(loader: Any, result: SearchResult) -> tuple[Any, str]:
    """Return a copy of the loader with the result's settings, and why the safeguards took any of them back."""
    clone, best, evidence = _copy(loader), result.best, result.boosts.evidence
    if best.settings == evidence.baseline:
        return clone, ""
    best.settings.apply_threads()
    # What loading here has left in the dataset came after the checks, so they must be made again.
    checked = best.is_checked and not evidence.has_loading_state
    reseed = bool(best.check and best.check.reseed)
    name, gain = type(loader.dataset).__name__, best.gain.value if best.gain else None
    tuning = TuningInfo(
        evidence.baseline, best.plain, name, checked, reseed, is_repair=best.verdict == "repaired", gain=gain
    )
    return clone, retune_safely(clone, best.settings, tuning)


def _copy(loader: Any) -> Any:
    """Copy a loader, without the marks of an earlier tuning and without the original's workers."""
    clone = copy_loader(loader)
    vars(clone).update(_iterator=None, worker_init_fn=WorkerInit.of(loader).user_fn)
    if hasattr(loader, "__del__"):
        clone._original = loader  # which cleans up for both, and so must live as long
    return clone


def _with_own_samplers(loader: Any) -> Any:
    """Copy a loader together with its samplers, which may count their epochs. One that cannot be copied is shared."""
    clone, same = _copy(loader), {id(loader.dataset): loader.dataset}
    with contextlib.suppress(TypeError):
        vars(clone).update(copy.deepcopy({"sampler": loader.sampler, "batch_sampler": loader.batch_sampler}, same))
    return clone


def _with_step(config: Config, step: Any) -> tuple[Config, Callable[[Any], object]]:
    """Validate `tune_loader()`'s step: None, a function, or seconds to sleep.

    Returns the config with the step in it, where a sleep is in milliseconds, and the function to call for each batch.
    """
    if step is None:
        return config, lambda batch: None
    if callable(step):
        return dataclasses.replace(config, step=step), step
    if isinstance(step, bool) or not isinstance(step, numbers.Real) or not 0 <= float(step) < math.inf:
        raise ConfigError(f"step: expected a function of a batch, or a time in seconds such as 0.03, not {step!r}.")
    return dataclasses.replace(config, step=1000 * float(step)), lambda batch: time.sleep(float(step))


@contextlib.contextmanager
def _leaving_no_trace(loader: Any) -> Iterator[None]:
    """Restore the thread count and the random generators after the block, and leave no worker if it raises."""
    held, threads = held_generators(loader.dataset, loader.collate_fn, loader.generator), torch.get_num_threads()
    try:
        with preserve_generators([*global_generators(), *held]), kill_workers_on_error():
            yield
    finally:
        set_process_threads(threads)


class _Interruptible:
    """A runner that stops for every Ctrl-C. Python loses one that lands in a finalizer, or among dying workers."""

    def __init__(self, loader: Any, step: Callable[[Any], object], source: FeedContext) -> None:
        self._step, self._was_interrupted = step, False
        self.local = LocalRunner(loader, self._take, source)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Note each Ctrl-C in the block, and raise it as usual."""
        owner = os.getpid()

        def interrupt(number: int, frame: object) -> None:
            # Forked workers have this handler too. If they quit, a lost interrupt would leave this process waiting.
            if os.getpid() == owner:
                self._was_interrupted = True
                raise KeyboardInterrupt

        is_usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        with contextlib.ExitStack() as stack:
            if is_usual and threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, interrupt))
            yield

    def _take(self, batch: Any) -> None:
        self._stop_if_interrupted()
        self._step(batch)

    def run(self, request: Request, until: float | None = None) -> Record:
        try:
            return self.local.run(request, until)
        finally:
            self._stop_if_interrupted()

    def _stop_if_interrupted(self) -> None:
        if self._was_interrupted:
            raise KeyboardInterrupt
