"""`tune_loader()`: a search of objects that exist only in this process, as in a notebook."""

import contextlib
import copy
import dataclasses
import math
import numbers
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from autotune.config.errors import ConfigError
from autotune.config.threads import TuningInfo, WorkerInit, set_process_threads, user_init_fn
from autotune.config.train_config import DEFAULT_NAME, Config, blank_config
from autotune.hosts.local_runner import LocalRunner
from autotune.loading.boosts import indexing
from autotune.loading.engines import kill_workers_on_error
from autotune.loading.hooks import engine_for
from autotune.measure.evidence import Evidence, build_space
from autotune.measure.feed import FeedContext
from autotune.measure.heartbeat import Heartbeat
from autotune.measure.meter import Meter
from autotune.measure.records import Record, Request
from autotune.report import terminal
from autotune.report.outcome import Outcome, conclude
from autotune.safety.holds import has_other_workers
from autotune.safety.safeguards import prepare_safeguards, with_safeguards
from autotune.safety.seeding import global_generators, held_generators, preserve_generators
from autotune.search.boosts import Boosting
from autotune.search.hosting import SearchOptions
from autotune.search.loop import Deadlines, search_boosts, search_stage
from autotune.search.nothing_ran import nothing_ran
from autotune.search.study import Study

_PATIENCE = 60.0  # seconds after which a worker that gives nothing counts as hung
_REALLY_CALLED = (
    "The step is really called, hundreds of times and also on repeated batches. If it trains a model, build that "
    "model anew afterwards."
)


def tuned_copy(loader: Any, step: Callable[[Any], object] | float | None, budget: float | str | None) -> Any:
    if not isinstance(loader, DataLoader):
        raise ConfigError(f"tune_loader() needs a DataLoader, not {type(loader).__name__}.")
    config, take = _with_step(blank_config(Path.cwd() / DEFAULT_NAME), step)
    seconds, own = SearchOptions.given(budget, 0, None).budget or config.budget, _copy(loader)
    if callable(step):
        print(_REALLY_CALLED, file=sys.stderr)
    with _leaving_no_trace(loader):
        outcome = _search(config, _with_own_samplers(own), take, seconds)
    # The advice is worded for the command line.
    notes = tuple(note.replace("--budget", "the budget") for note in outcome.notes if "'search:'" not in note)
    terminal.print_findings(dataclasses.replace(outcome, notes=notes))
    return _tuned(own, outcome)


def _copy(loader: Any) -> Any:
    """Without the marks of an earlier tuning, and with no workers of the original's."""
    twin = copy.copy(loader)
    vars(twin).update(_iterator=None, worker_init_fn=user_init_fn(loader.worker_init_fn))
    return twin


def _with_own_samplers(loader: Any) -> Any:
    """A sampler may count its epochs. One that cannot be copied is shared."""
    twin, same = _copy(loader), {id(loader.dataset): loader.dataset}
    with contextlib.suppress(TypeError):
        vars(twin).update(copy.deepcopy({"sampler": loader.sampler, "batch_sampler": loader.batch_sampler}, same))
    return twin


def _with_step(config: Config, step: Any) -> tuple[Config, Callable[[Any], object]]:
    if step is None:
        return config, lambda batch: None
    if callable(step):
        return dataclasses.replace(config, step=step), step
    if isinstance(step, bool) or not isinstance(step, numbers.Real) or not 0 <= float(step) < math.inf:
        raise ConfigError(f"step: expected a function of a batch, or a time in seconds such as 0.03, not {step!r}.")
    return dataclasses.replace(config, step=1000 * float(step)), lambda batch: time.sleep(float(step))


@contextlib.contextmanager
def _leaving_no_trace(loader: Any) -> Iterator[None]:
    """The thread count and the random numbers are afterwards as they were, however it ends."""
    held, threads = held_generators(loader.dataset, loader.collate_fn, loader.generator), torch.get_num_threads()
    try:
        with preserve_generators([*global_generators(), *held]), kill_workers_on_error():
            yield
    finally:
        set_process_threads(threads)


class _Interruptible:
    """A runner that stops for every interrupt. One that lands in a finalizer, or among dying workers, would be lost."""

    def __init__(self, loader: Any, step: Callable[[Any], object], source: FeedContext) -> None:
        self._step, self._was_interrupted = step, False
        self.inner = LocalRunner(loader, self._take, source)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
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
            return self.inner.run(request, until)
        finally:
            self._stop_if_interrupted()

    def _stop_if_interrupted(self) -> None:
        if self._was_interrupted:
            raise KeyboardInterrupt


def _search(config: Config, loader: Any, step: Callable[[Any], object], seconds: float) -> Outcome:
    began, meter = time.monotonic(), Meter()
    deadlines = Deadlines(began + seconds, began + seconds)
    with contextlib.ExitStack() as stack:
        workspace = Heartbeat(stack.enter_context(tempfile.TemporaryDirectory()), min(seconds, _PATIENCE))
        runner = _Interruptible(loader, step, FeedContext(meter, workspace))
        stack.enter_context(runner.listening())
        stack.enter_context(meter.watching())
        progress = stack.enter_context(terminal.TerminalProgress(is_script=False).shown())
        progress.ready(workload := runner.inner.start())
        space = build_space({}, workload)
        if loader.num_workers and not indexing.fits(loader.dataset, loader.collate_fn):
            # Loading here could leave a file open, which the user's own workers would then share.
            space.options["num_workers"] = tuple(filter(None, space.options["num_workers"]))
        study = Study(space, 0)
        plain = search_stage(runner, Evidence(workload, space), study, deadlines, progress)
        if plain.settings is None:
            raise nothing_ran(plain, 0.0, seconds)
        decision = search_boosts(runner, Boosting.after(plain, config.allowed_boosts), study, deadlines, progress)
        runner.inner.close()
    return conclude(config, decision)


def _tuned(loader: Any, outcome: Outcome) -> Any:
    before, settings, (seen,) = outcome.evidence.baseline, outcome.settings, outcome.profile.workload["loaders"]
    if settings != before:
        engine_for(loader).retune(loader, settings)
        settings.apply_threads()
    if has_other_workers(before, settings) or settings.boosts:
        # What loading here has left in the dataset came after the checks, so they are made again.
        is_checked = not any(record.traced for record in outcome.evidence.records)
        name = type(loader.dataset).__name__ if is_checked else None
        origin = TuningInfo(before.num_workers, before.persistent_workers, name, is_checked, bool(seen.get("reseed")))
        init: WorkerInit = loader.worker_init_fn
        loader.worker_init_fn = with_safeguards(init, origin, outcome.profile.settings, settings)
        if remark := prepare_safeguards(loader):
            print(f"\nIt keeps num_workers={loader.num_workers} after all: {remark}")
    print(f"\nThe returned loader has {'these' if settings != before else 'the same'} settings. Yours is as it was.")
    return loader
