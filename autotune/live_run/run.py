"""A live or a watched run in one process: hook its loaders, follow each, and stand down if autotune itself fails."""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.utils.data import IterableDataset

from autotune.config.environment import TRIAL_VARIABLE, WATCH, launch_info
from autotune.config.errors import ConfigError, ProfileError, warn_once
from autotune.config.files import write_atomically
from autotune.config.knobs import ONLY_ON_LINUX
from autotune.config.run_folders import create_run_folder
from autotune.config.settings import Settings, WorkerInit, with_knobs
from autotune.config.train_config import DEFAULT_NAME, Config, ConfigPath, config_or_blank, optional_config
from autotune.live_run.live_loader import LiveLoader
from autotune.live_run.profiles import ProfileWriter
from autotune.live_run.steps import StepWatch
from autotune.live_run.summary import closing_lines, history_of
from autotune.live_run.watched_loader import WatchedLoader
from autotune.loading.borrowed import trainer_of
from autotune.loading.building import inner_loader, settings_of, with_boosts
from autotune.loading.engines import engine_for
from autotune.loading.hooks import BACKWARD_HOOK, Layer, register
from autotune.loading.live_engine import IteratorStandIn, can_replace_workers, store_iterator, stored_iterator
from autotune.loading.registry import LoaderRegistry
from autotune.loading.signal_handlers import is_from_signal_handler
from autotune.measure.batch_timer import ProcessTotals
from autotune.measure.failures import warn_of_internal_error
from autotune.profiles import machine
from autotune.profiles.identity import LoaderId, LoaderInfo
from autotune.profiles.resolver import Resolution, resolve
from autotune.report.history import HISTORY_FILE, RunHistory
from autotune.safety.policy import EXACT
from autotune.safety.run_evidence import CheckBudget
from autotune.search.comparison import Estimate
from autotune.training.safeguards import apply_resolution, install_safeguards, with_baseline_workers

_Entry = TypeVar("_Entry", bound=WatchedLoader)
_MAX_LOADERS = 64  # a script that makes ever new ones must not fill the memory with them
_OWN_ITERATOR = "Its workers cannot be changed while it trains. 'autotune search' tunes them."
_OWN_WORKERS = "Its workers stay as {} starts them. 'autotune search' measures other counts."
_NOTHING_SEEN = (
    "autotune: The script trains, but no DataLoader has been found. To time whatever gives it its batches, wrap that: "
    "batches = autotune.watch(batches). It takes any iterable, or a function that returns a batch."
)
_UNSEEN_STEPS, _UNSEEN_SECONDS = 20, 20.0  # of training without a loader, after either of which the user is told
_SAVE_SECONDS = 30.0
_EXIT_PRIORITY = 100  # before multiprocessing ends the workers


class LiveRun:
    """All the loaders of a process that are watched or tuned. Only a node's first rank prints and writes files."""

    def __init__(self, config: Config, command: str, *, is_watched: bool) -> None:
        self.config, self._command, self._is_watched = config, command, is_watched
        self.totals, self._registry, self._lock = ProcessTotals(), LoaderRegistry(), threading.RLock()
        self.machine, self.world = machine.detect(), machine.world_size()  # the ranks may have parted by the end
        self._loaders: dict[tuple[str, Settings, str], WatchedLoader] = {}
        self._profile, self.budget = ProfileWriter(config, self.machine), CheckBudget()
        self._folder: Path | None = None
        self._save_at = self.totals.began + _SAVE_SECONDS
        self._reported_batches = 0
        self._sources: dict[LoaderId, Any] = {}
        self._introduced: list[tuple[str, str]] = []  # what was said of each loader: its name, and the plan for it
        self._thread = threading.local()
        self.is_in_source = False  # a source of `watch()` is being read
        self.steps = StepWatch(lambda: [each.timer for each in self._entries()])
        self.has_failed, self._speaks = False, machine.local_rank() == 0
        # Unlike `atexit`, this also runs in a rank that the script has spawned.
        multiprocessing.util.Finalize(None, self.report, exitpriority=_EXIT_PRIORITY)

    def _entries(self) -> list[WatchedLoader]:
        return [*self._loaders.values(), *self._sources.values()]

    @property
    def loaders(self) -> list[WatchedLoader]:
        """The loaders that have given a batch, the training loader first."""
        read = [each for each in self._entries() if each.batch_samples]
        most = max((each.timer.total.batches for each in read if each.trains), default=0)
        return sorted(read, key=lambda each: (not each.trains, each.timer.total.batches < most / 2))

    @contextlib.contextmanager
    def surviving_errors(self) -> Iterator[None]:
        """If autotune's code in the block raises, warn once and leave all loaders to the script."""
        try:
            yield
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            if not self.has_failed:
                self.has_failed = True
                for each in self._loaders.values():
                    each.stand_down()
                warn_of_internal_error(error)

    def iterate(self, loader: Any, real: Callable[[], Any]) -> Any:
        """Return the iterator for `iter(loader)`."""
        followed = None
        with self._lock, self.surviving_errors():
            followed = self._find_or_add(loader)
        is_ours = WorkerInit.of(loader).tuning or (isinstance(followed, LiveLoader) and followed.has_own_iterator)
        if not is_ours and isinstance(stored_iterator(loader), IteratorStandIn):
            store_iterator(loader, None)  # torch takes the loader back
        outer, self._thread.loader = getattr(self._thread, "loader", None), loader
        try:
            return followed.begin(loader, real) if followed else real()
        finally:
            self._thread.loader = outer

    def is_starting(self, loader: Any) -> bool:
        """Whether the caller is inside `iterate` for this loader."""
        return getattr(self._thread, "loader", None) is loader

    def source_entry(self, source: LoaderId, make: Callable[["LiveRun", LoaderInfo], _Entry]) -> _Entry | None:
        """Return the entry for a source of `watch()`, and `make` it if there is none yet."""
        if source not in self._sources and len(self._sources) < _MAX_LOADERS:
            with self._lock, self.surviving_errors():
                self._sources[source] = make(self, LoaderInfo(source.name))
        return self._sources.get(source)

    def introduce(self, loader: WatchedLoader) -> None:
        """Tell the user of a loader that has given its first batch, and what will be done for it."""
        kind = f"the {loader.info.loader_class} over " if loader.info.loader_class else ""
        if (found := (f"Found {kind}{loader.name}.", loader.plan)) not in self._introduced:
            is_alike = isinstance(loader, LiveLoader) and loader.plan in [plan for _, plan in self._introduced[-1:]]
            self._introduced.append(found)
            self.say(f"{found[0]} It is treated alike." if is_alike else " ".join(found))
            if sys.platform != "linux" and isinstance(loader, LiveLoader) and len(self._introduced) == 1:
                self.say(ONLY_ON_LINUX)

    def _find_or_add(self, loader: Any) -> WatchedLoader | None:
        """Return the entry that follows this loader, which it shares with earlier ones of its name and settings."""
        known = next((each for each in reversed(self._loaders.values()) if each.follows(loader)), None)
        if self.has_failed or len(self._loaders) >= _MAX_LOADERS:
            return known
        info, tuning = self._registry.identify(loader), WorkerInit.of(loader).tuning
        is_same = known and known.info.name == info.name and (tuning or known.baseline.num_workers == info.num_workers)
        if known and is_same and not (isinstance(known, LiveLoader) and known.has_own_iterator):
            return known  # its settings may now be the profile's
        baseline = with_baseline_workers(_settings(loader), tuning) if tuning else _settings(loader)
        if (key := (info.name, baseline, self._why_fixed(loader))) not in self._loaders:
            # Merely asking fixes this thread's count, which a pin thread of the script's may be about to set to one.
            threads = None if self._only_watches(loader) or self._is_exact(loader) else torch.get_num_threads()
            self._loaders[key] = self._add(loader, info, with_knobs(baseline, intra_op_threads=threads))
        elif not isinstance(self._loaders[key], LiveLoader) and not self._only_watches(loader):
            self._apply_profile(loader, info)  # to a loader that has been built anew
        return self._loaders[key]

    def _only_watches(self, loader: Any) -> bool:
        return self._is_watched or not (_launch().mode or isinstance(loader.worker_init_fn, _LiveInit))

    def _why_fixed(self, loader: Any) -> str:
        """Say why the loader's workers must stay as they are, or return "" if evidence may allow others."""
        if trainer := trainer_of(loader):
            return _OWN_WORKERS.format(trainer)
        if not can_replace_workers(loader):
            return _OWN_ITERATOR
        return EXACT.reason if self._is_exact(loader) else ""

    def _is_exact(self, loader: Any) -> bool:
        return self.config.exact or getattr(loader.worker_init_fn, "is_exact", False)

    def _add(self, loader: Any, info: LoaderInfo, baseline: Settings) -> WatchedLoader:
        """Decide whether a new loader is tuned or only watched, and which settings it is to go over to."""
        init, is_stream = WorkerInit.of(loader), isinstance(loader.dataset, IterableDataset)
        fixed_because = self._why_fixed(loader)
        resolution = None if self._only_watches(loader) or init.tuning else self._resolve(info)
        # A profile has what a live run cannot get to: other workers for these loaders, or a repair.
        is_repair = init.tuning.is_repair if init.tuning else bool(resolution and resolution.is_repair)
        needs_profile = bool(fixed_because) or is_stream or is_repair
        is_exact = self._is_exact(loader)
        has_profile = init.tuning or (
            resolution and needs_profile and not is_exact and self._apply_profile(loader, info)
        )
        can_gain = engine_for(loader).has_processes and not self.is_budget_spent
        if self._only_watches(loader) or (needs_profile and has_profile) or not can_gain:
            watched = WatchedLoader(self, info, settings_of(loader))
            watched.can_be_tuned = self._only_watches(loader) and engine_for(loader).has_processes
            watched.has_profile = bool(has_profile)
            return watched
        stored: Any = resolution.boost.get("cache") if resolution else dict(init.boosts).get("cache")
        cache = getattr(init, "cache", None) or self.config.cache or stored
        config = dataclasses.replace(self.config, cache=cache, exact=is_exact)
        live = LiveLoader(self, info, baseline, loader, fixed_because, config)
        if init.tuning:  # it is from load_tuned_loader()
            tuned = with_knobs(_settings(loader), intra_op_threads=baseline.intra_op_threads, **dict(init.boosts))
            live.start_with(tuned, "its profile")
        elif resolution and not fixed_because and (resolution.profile or (resolution.knobs and live.trains)):
            plain = with_knobs(baseline, **resolution.knobs | {"batch_size": baseline.batch_size})
            is_measured = bool(resolution.tuning_info(baseline, plain).checked)
            source = resolution.source if resolution.profile else self.config.display_path
            live.start_with(with_boosts(plain, resolution), source, _stored_gain(resolution) if is_measured else None)
        return live

    @property
    def is_budget_spent(self) -> bool:
        """Whether the time that `--budget` gives for tuning is over."""
        return time.perf_counter() - self.totals.began > (_launch().budget or math.inf)

    def _resolve(self, info: LoaderInfo) -> Resolution | None:
        """Find this loader's settings in the profile. A broken profile only gets a warning."""
        try:
            return resolve(self.config, info, passed={"batch_size": info.batch_size or 1}, live=True)
        except ProfileError as error:
            warn_once(f"{error} The run starts from the script's own settings.")
            return None

    def _apply_profile(self, loader: Any, info: LoaderInfo) -> bool:
        """Give a loader whose workers cannot change as it runs this machine's profile, as `autotune run` does."""
        if WorkerInit.of(loader).tuning or not (resolution := self._resolve(info)):
            return False
        own = settings_of(loader)
        is_of_here = resolution.profile is not None and resolution.profile.machine in machine.known_as()
        if not is_of_here or (with_knobs(own, **resolution.knobs) == own and not resolution.boost):
            return False
        self.say(apply_resolution(loader, info, resolution))
        return True

    def say(self, line: str) -> None:
        """Print a line, on the node's first rank only."""
        if self._speaks:
            with contextlib.suppress(OSError, ValueError):  # the script may have closed stderr
                print(f"autotune: {line}", file=sys.stderr, flush=True)

    def save_profile(self) -> None:
        """Bring the profile and the history up to date at once, so that a job that is killed keeps them."""
        tuned = [each for each in self.loaders if isinstance(each, LiveLoader)]
        if self._speaks and tuned:
            if tuned[0] is self.loaders[0] and not os.environ.get("AUTOTUNE_PROFILE"):
                self._profile.update(tuned)
            self._save_history(has_ended=False)

    def save_if_due(self) -> None:
        """Write the run's history, if it was last written long enough ago."""
        if self._speaks and time.perf_counter() > self._save_at:
            self._save_history(has_ended=False)

    def _save_history(self, *, has_ended: bool) -> RunHistory:
        """Write the run's history so far into its folder, and return it."""
        self._save_at = time.perf_counter() + _SAVE_SECONDS
        history = history_of(self.loaders, self.machine, self.world, self._command, has_ended=has_ended)
        with contextlib.suppress(OSError):  # a folder that cannot be written to is no reason to stop
            self._folder = self._folder or create_run_folder(self.config)
            write_atomically(self._folder / HISTORY_FILE, json.dumps(dataclasses.asdict(history)))
        return history

    def report(self) -> None:
        """Print what came of the run, if there have been batches since the last time."""
        if self.totals.batches == self._reported_batches or self.has_failed or not self._speaks or not self.loaders:
            return
        with self.surviving_errors():
            self._reported_batches = self.totals.batches
            for each in self.loaders:
                each.timer.cut()
                each.take_intervals()
                if isinstance(each, LiveLoader):
                    each.take_failures()
            for line in closing_lines(self._save_history(has_ended=True)):
                self.say(line)
            config = "" if self.config.display_path == DEFAULT_NAME else f" {self.config.display_path}"
            hint = f"For the run over time: autotune report{config}" if self._folder else ""
            if last_line := f"{self._profile.message} {hint}".strip():
                self.say(last_line)


def _settings(loader: Any) -> Settings:
    return with_knobs(settings_of(loader), worker_threads=WorkerInit.of(loader).threads)


def _stored_gain(resolution: Resolution) -> Estimate | None:
    """Return the gain that the profile has measured for this loader, if it has."""
    if not (resolution.profile and resolution.recorded and resolution.recorded.tuned):
        return None
    tuned, baseline = resolution.profile.measured.samples_per_sec, resolution.profile.measured.baseline_samples_per_sec
    return Estimate.around(max(1.0, tuned / baseline)) if tuned and baseline else None


@dataclasses.dataclass(frozen=True)
class _LiveInit(WorkerInit):
    """The mark of `live()`. It is on the `worker_init_fn`, which frameworks keep when they rebuild a loader."""

    config: str = ""
    is_exact: bool = False
    cache: str | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Install the hook when unpickled, as a loader may be sent to another process to train there."""
        vars(self).update(state)
        install_live_run()


def mark_as_live(loader: Any, config: ConfigPath, *, exact: bool, cache: str | None) -> None:
    """Make one loader tune itself, for `autotune.live()`."""
    if (inner := inner_loader(loader)) is None:
        raise ConfigError(
            f"live() needs a DataLoader or something that holds one, not {type(loader).__name__}. "
            "'autotune run --live -- CMD' also finds a trainer's own loaders, and autotune.watch() times anything else."
        )
    path = optional_config(config).path
    if not os.environ.get(TRIAL_VARIABLE):  # in a search, the search decides
        mark = _LiveInit(**vars(WorkerInit.of(inner)))
        inner.worker_init_fn = dataclasses.replace(mark, config=str(path), is_exact=exact, cache=cache)
        install_live_run()


_launch = functools.cache(launch_info)


_runs: dict[tuple[str, int], LiveRun | None] = {}  # by config and process id


def _run_for(config: str) -> LiveRun | None:
    """Return the run of this config in this process, or None if it cannot be set up."""
    if (key := (config, os.getpid())) in _runs:
        return _runs[key]
    _runs[key] = None
    try:
        parsed, launch = config_or_blank(Path(config)), _launch()
        parsed = parsed.with_flags(exact=launch.exact, cache=launch.cache)
        run = _runs[key] = LiveRun(parsed, launch.command, is_watched=launch.mode == WATCH)
    except Exception as error:
        warn_of_internal_error(error)
        return None
    if shell := getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)():
        shell.events.register("post_run_cell", lambda _: run.report())  # a notebook's process does not end
    return run


def started_runs() -> list[LiveRun]:
    """Return this process's runs. There are several only if `live()` was given several configs."""
    return [run for (_, pid), run in list(_runs.items()) if run and pid == os.getpid()]


def current_run() -> LiveRun | None:
    """Return the run that a source of `watch()` belongs to, and start one if there is none."""
    if runs := started_runs():
        return runs[0]
    return _run_for(_launch().config or str(optional_config(None).path))


def _iterate(loader: Any, real: Callable[[], Any]) -> Any:
    """Handle `iter(loader)`: under `autotune run`, or for a loader marked by `live()`, give it to the live run."""
    if _launch().mode:
        run = _run_for(_launch().config)
    elif isinstance(loader.worker_init_fn, _LiveInit):
        run = _run_for(loader.worker_init_fn.config)
    else:
        run = None
    return run.iterate(loader, real) if run else real()


def _tell_if_nothing_is_seen() -> None:
    """Once the script has trained for a while without a loader, or as it ends, tell the user what to do."""
    began, steps, has_told = time.monotonic(), itertools.count(2), threading.Event()

    def tell() -> None:
        if not (_runs or has_told.is_set() or machine.local_rank()):
            has_told.set()
            print(_NOTHING_SEEN, file=sys.stderr, flush=True)

    def note_step() -> None:
        if _runs or next(steps) >= _UNSEEN_STEPS or time.monotonic() - began > _UNSEEN_SECONDS:
            BACKWARD_HOOK.remove(note_step)
            tell()

    BACKWARD_HOOK.add(note_step)
    multiprocessing.util.Finalize(None, tell, exitpriority=_EXIT_PRIORITY)


@functools.cache
def install_live_run() -> None:
    """Hook the loaders of this process: all of them under `--live` and `--watch`, or else those marked by `live()`."""
    install_safeguards()
    register(Layer.LIVE_RUN, _iterate)
    if _launch().mode:  # a launcher also imports torch and has no loader, but it does not train
        BACKWARD_HOOK.add_once(_tell_if_nothing_is_seen)
