"""What a live or a watched run leaves behind: its course, its profile and its closing lines."""

import dataclasses
import json
import os
import time

from autotune.config.errors import ProfileError
from autotune.config.files import write_atomically
from autotune.config.run_folders import create_run_folder, new_run_path
from autotune.config.train_config import DEFAULT_NAME, Config, display_path
from autotune.live_run import profiles, summary
from autotune.live_run.loaders import LiveLoader, WatchedLoader
from autotune.profiles import machine
from autotune.report.history import HISTORY_FILE, RunHistory

_RECORD_SECONDS = 30.0


class Recording:
    """`began` is on the clock of `time.perf_counter`. Followers come with the training loader's first."""

    def __init__(self, config: Config, command: str, began: float, *, is_watched: bool) -> None:
        self._config, self._command, self._began, self._is_watched = config, command, began, is_watched
        self._folder, self._due = new_run_path(config), began + _RECORD_SECONDS
        self._written = self._about_profile = ""
        self._machine, self._world = machine.detect(), machine.world_size()  # the ranks may have parted by the end

    @property
    def is_due(self) -> bool:
        return time.perf_counter() > self._due

    def keep(self, followers: list[WatchedLoader], *, has_gained: bool) -> None:
        self._due = time.perf_counter() + _RECORD_SECONDS
        if has_gained:
            self._write_profile(followers)
        self._write(self._course(followers, has_ended=False))

    def close(self, followers: list[WatchedLoader]) -> list[str]:
        """Returns the lines to say."""
        is_stored = self._write(record := self._course(followers, has_ended=True))
        has_gain = any(each.tuner.gain.ratio > 1 for each in followers if isinstance(each, LiveLoader))
        if self._written and not has_gain:
            self._about_profile = f"{self._written} has settings that were dropped later. Do not commit it."
        named = f" {self._config.shown}" * (self._config.shown != DEFAULT_NAME)
        closing = f"{self._about_profile} {f'For the run over time: autotune report{named}' * is_stored}".strip()
        return list(filter(None, (*summary.lines_of(record), closing)))

    def _write_profile(self, followers: list[WatchedLoader]) -> None:
        tuned = [each for each in followers if isinstance(each, LiveLoader)]
        if tuned[0] is followers[0] and not os.environ.get("AUTOTUNE_PROFILE"):
            try:
                self._written = display_path(profiles.write(self._config, tuned).path)
                self._about_profile = f"Wrote {self._written}. Commit it."
            except ProfileError as error:
                self._about_profile = f"No profile was written: {error}"

    def _course(self, followers: list[WatchedLoader], *, has_ended: bool) -> RunHistory:
        job = time.perf_counter() - self._began, self._command, self._machine, self._world
        return summary.course_of(followers, *job, is_watched=self._is_watched, has_ended=has_ended)

    def _write(self, record: RunHistory) -> bool:
        try:
            if not self._folder.exists():
                create_run_folder(self._folder)
            write_atomically(self._folder / HISTORY_FILE, json.dumps(dataclasses.asdict(record)))
        except OSError:  # a folder that cannot be written to is no reason to stop
            return False
        return True
