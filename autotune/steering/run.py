"""A live or a watched run, in one process: its loaders, its record and its profile."""

import contextlib
import dataclasses
import json
import multiprocessing.util
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import IterableDataset

from autotune import machine, runs, safeguards
from autotune.building import settings_of
from autotune.config import Config, shown
from autotune.engines.kinds import engine_for
from autotune.engines.steered import StandIn, can_steer, keep_on, kept_on
from autotune.errors import ProfileError, warn_once
from autotune.explain import course
from autotune.files import write_atomically
from autotune.measure.names import Names
from autotune.records import Signs
from autotune.settings import Settings, changed, differences
from autotune.steering import profiles, summary
from autotune.steering.faults import is_from_a_signal, warn_of_own_fault
from autotune.steering.follower import Follower, LiveFollower
from autotune.steering.pace import Shared

_MOST_LOADERS = 64  # a script that makes ever new ones must not fill the memory with them
_RECORD_SECONDS = 30.0


class Run:
    def __init__(self, config: Config, command: str, *, is_watched: bool) -> None:
        self._config, self._command, self._is_watched = config, command, is_watched
        self.shared, self._names, self._lock = Shared(), Names(), threading.RLock()
        self._followers: dict[tuple[str, Settings, bool], Follower] = {}
        self._folder, self._record_at, self._reported = runs.new_path(config), _RECORD_SECONDS, 0
        self._has_failed, self._written, self._about_profile = False, "", ""
        self._speaks = machine.local_rank() == 0
        self._machine, self._world = machine.detect(), machine.world_size()  # the ranks may have parted by the end
        # Unlike `atexit`, this also runs in a rank that the script has spawned.
        multiprocessing.util.Finalize(None, self.report, exitpriority=100)

    @property
    def followers(self) -> list[Follower]:
        """The training loader's first."""
        read = [each for each in self._followers.values() if each.pace.batch_samples]
        most = max((each.pace.total.batches for each in read if each.trains), default=0)
        return sorted(read, key=lambda each: (not each.trains, each.pace.total.batches < most / 2))

    def iterate(self, loader: Any, real: Callable[[], Any]) -> Any:
        """What `iter(loader)` gives."""
        follower = None
        with self._lock, self._own_faults():
            follower = self._follower(loader)
        if not isinstance(follower, LiveFollower) and isinstance(kept_on(loader), StandIn):
            keep_on(loader, None)  # torch takes the loader back
        return follower.begin(loader, real) if follower else real()

    @contextlib.contextmanager
    def _own_faults(self) -> Any:
        try:
            yield
        except Exception as error:
            if is_from_a_signal(error):
                raise
            self.give_up(error)

    def give_up(self, error: Exception) -> None:
        if not self._has_failed:
            self._has_failed = True
            for follower in self._followers.values():
                follower.stand_down()
            warn_of_own_fault(error)

    def _follower(self, loader: Any) -> Follower | None:
        known = next((each for each in self._followers.values() if each.is_of(loader)), None)
        if self._has_failed or len(self._followers) >= _MOST_LOADERS:
            return known
        signs, own = self._names.of(loader), _own_settings(loader)
        if known and known.signs.name == signs.name and not isinstance(known, LiveFollower):
            return known  # its settings may now be the profile's
        if (key := (signs.name, own, can_steer(loader))) not in self._followers:
            self._followers[key] = self._new_follower(
                loader, signs, changed(own, intra_op_threads=torch.get_num_threads())
            )
        elif not isinstance(self._followers[key], LiveFollower) and not self._is_watched:
            self._apply_profile(loader, signs, own)  # to a loader that has been built anew
        return self._followers[key]

    def _new_follower(self, loader: Any, signs: Signs, own: Settings) -> Follower:
        is_stream, origin = isinstance(loader.dataset, IterableDataset), getattr(loader.worker_init_fn, "origin", None)
        is_bound = not can_steer(loader) or (is_stream and bool(origin))
        if self._is_watched or ((is_bound or is_stream) and (self._apply_profile(loader, signs, own) or is_bound)):
            follower = Follower(self, signs, settings_of(loader))
            follower.can_be_tuned = not (is_bound or is_stream)
            return follower
        follower = LiveFollower(self, signs, own, loader, self._config)
        fixed = {knob: value for knob, value in self._config.fixed.items() if knob != "batch_size"}
        if origin:  # it is from load_tuned_loader()
            tuned = changed(settings_of(loader), **_beside_the_loader(loader), **dict(loader.worker_init_fn.boosts))
            is_checked = origin.checked and origin.searched == type(loader.dataset).__name__
            follower.start_with(
                changed(tuned, intra_op_threads=own.intra_op_threads), "its profile", is_checked=is_checked
            )
        elif start := self._start_for(signs, own):
            follower.start_with(
                changed(start.settings, **fixed), start.found.source, is_checked=start.is_checked, gain=start.gain
            )
        elif fixed and follower.trains:
            follower.start_with(changed(own, **fixed), self._config.shown, is_checked=False)
        return follower

    def _start_for(self, signs: Signs, own: Settings) -> profiles.Start | None:
        try:
            return profiles.start_for(self._config, signs, own)
        except ProfileError as error:
            warn_once(f"{error} The run starts from the script's own settings.")
            return None

    def _apply_profile(self, loader: Any, signs: Signs, own: Settings) -> bool:
        """A loader that cannot change its workers as it goes gets this machine's profile, as under `autotune run`."""
        if getattr(loader.worker_init_fn, "origin", None) or not (start := self._start_for(signs, own)):
            return False
        if not (
            start.found.profile
            and start.found.profile.machine in machine.known_as()
            and differences(own, start.settings)
        ):
            return False
        engine_for(loader).retune(loader, start.settings)
        origin = start.found.origin(self._config, own, start.seen)
        loader.worker_init_fn = safeguards.guarded(loader.worker_init_fn, origin, start.plain, start.settings)
        safeguards.prepare(loader)
        self.say(
            f"{differences(own, settings_of(loader)) or 'changed nothing'} for {signs.name} (from {start.found.source})"
        )
        return True

    def say(self, line: str) -> None:
        if self._speaks:
            with contextlib.suppress(OSError, ValueError):  # the script may have closed it
                print(f"autotune: {line}", file=sys.stderr, flush=True)

    def keep_record(self, *, has_gained: bool = False) -> None:
        """Now and then, so that a job that is killed leaves its record, and at once its profile."""
        seconds = time.perf_counter() - self.shared.began
        if (has_gained or seconds > self._record_at) and self._speaks:
            self._record_at = seconds + _RECORD_SECONDS
            if has_gained:
                self._write_profile()
            self._write_course(has_ended=False)

    def _write_profile(self) -> None:
        tuned = [each for each in self.followers if isinstance(each, LiveFollower)]
        if tuned[0] is self.followers[0] and not os.environ.get("AUTOTUNE_PROFILE"):
            try:
                self._written = shown(profiles.write(self._config, tuned).path)
                self._about_profile = f"Wrote {self._written}. Commit it."
            except ProfileError as error:
                self._about_profile = f"No profile was written: {error}"

    def _write_course(self, *, has_ended: bool) -> tuple[course.Course, Path | None]:
        seconds, flags = (
            time.perf_counter() - self.shared.began,
            {"is_watched": self._is_watched, "has_ended": has_ended},
        )
        record = summary.course_of(self.followers, seconds, self._command, self._machine, self._world, **flags)
        try:
            if not self._folder.exists():
                runs.create(self._folder)
            write_atomically(path := self._folder / course.FILE, json.dumps(dataclasses.asdict(record)))
        except OSError:  # a folder that cannot be written to is no reason to stop
            return record, None
        return record, path

    def report(self) -> None:
        """Say what came of it, if there have been batches since the last time."""
        if self.shared.batches == self._reported or self._has_failed or not self._speaks or not self.followers:
            return
        with self._own_faults():
            self._reported = self.shared.batches
            for follower in self.followers:
                follower.pace.cut()
                follower.catch_up(is_ending=True)
            record, path = self._write_course(has_ended=True)
            has_gain = any(each.tuner.gain.ratio > 1 for each in self.followers if isinstance(each, LiveFollower))
            if self._written and not has_gain:
                self._about_profile = f"{self._written} has settings that were dropped later. Do not commit it."
            named = f" {self._config.shown}" * (self._config.shown != "train_cfg.yaml")
            closing = self._about_profile, f"For the run over time: autotune report{named}" if path else ""
            for line in (*summary.lines_of(record), " ".join(filter(None, closing))):
                self.say(line) if line else None


def _beside_the_loader(loader: Any) -> dict[str, Any]:
    return {"worker_threads": getattr(loader.worker_init_fn, "threads", None)}


def _own_settings(loader: Any) -> Settings:
    """As the script has them. For a loader from `load_tuned_loader()`, the workers that it had untuned."""
    own = changed(settings_of(loader), **_beside_the_loader(loader))
    origin = getattr(loader.worker_init_fn, "origin", None)
    return changed(own, num_workers=origin.workers, persistent_workers=origin.persistent) if origin else own
