"""A live or a watched run, in one process: it follows each loader, and stands down if autotune itself fails."""

import contextlib
import multiprocessing.util
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from autotune import machine
from autotune.config import Config
from autotune.engines.steered import StandIn, can_steer, keep_on, kept_on
from autotune.measure.names import Names
from autotune.settings import Settings, changed
from autotune.steering.faults import is_from_a_signal, warn_of_own_fault
from autotune.steering.follower import Follower, LiveFollower
from autotune.steering.pace import Shared
from autotune.steering.recording import Recording
from autotune.steering.starting import apply_profile, new_follower, own_settings

_MOST_LOADERS = 64  # a script that makes ever new ones must not fill the memory with them


class Run:
    def __init__(self, config: Config, command: str, *, is_watched: bool) -> None:
        self._config, self._is_watched = config, is_watched
        self.shared, self._names, self._lock = Shared(), Names(), threading.RLock()
        self._followers: dict[tuple[str, Settings, bool], Follower] = {}
        self._recording = Recording(config, command, self.shared.began, is_watched=is_watched)
        self._has_failed, self._reported, self._speaks = False, 0, machine.local_rank() == 0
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
        signs, own = self._names.of(loader), own_settings(loader)
        if known and known.signs.name == signs.name and not isinstance(known, LiveFollower):
            return known  # its settings may now be the profile's
        if (key := (signs.name, own, can_steer(loader))) not in self._followers:
            own = changed(own, intra_op_threads=torch.get_num_threads())
            self._followers[key] = new_follower(self, self._config, loader, signs, own, is_watched=self._is_watched)
        elif not isinstance(self._followers[key], LiveFollower) and not self._is_watched:
            apply_profile(self, self._config, loader, signs, own)  # to a loader that has been built anew
        return self._followers[key]

    def say(self, line: str) -> None:
        if self._speaks:
            with contextlib.suppress(OSError, ValueError):  # the script may have closed it
                print(f"autotune: {line}", file=sys.stderr, flush=True)

    def keep_record(self, *, has_gained: bool = False) -> None:
        """Now and then, so that a job that is killed leaves its record, and at once its profile."""
        if (has_gained or self._recording.is_due) and self._speaks:
            self._recording.keep(self.followers, has_gained=has_gained)

    def report(self) -> None:
        """Say what came of it, if there have been batches since the last time."""
        if self.shared.batches == self._reported or self._has_failed or not self._speaks or not self.followers:
            return
        with self._own_faults():
            self._reported = self.shared.batches
            for follower in self.followers:
                follower.pace.cut()
                follower.catch_up(is_ending=True)
            for line in self._recording.close(self.followers):
                self.say(line)
