"""What a live or a watched run leaves behind: its course, its profile and its closing lines."""

import dataclasses
import json
import os
import time

from autotune import machine, runs
from autotune.config import DEFAULT_NAME, Config, shown
from autotune.errors import ProfileError
from autotune.explain import course
from autotune.files import write_atomically
from autotune.steering import profiles, summary
from autotune.steering.follower import Follower, LiveFollower

_RECORD_SECONDS = 30.0


class Recording:
    """`began` is on the clock of `time.perf_counter`. Followers come with the training loader's first."""

    def __init__(self, config: Config, command: str, began: float, *, is_watched: bool) -> None:
        self._config, self._command, self._began, self._is_watched = config, command, began, is_watched
        self._folder, self._due = runs.new_path(config), began + _RECORD_SECONDS
        self._written = self._about_profile = ""
        self._machine, self._world = machine.detect(), machine.world_size()  # the ranks may have parted by the end

    @property
    def is_due(self) -> bool:
        return time.perf_counter() > self._due

    def keep(self, followers: list[Follower], *, has_gained: bool) -> None:
        self._due = time.perf_counter() + _RECORD_SECONDS
        if has_gained:
            self._write_profile(followers)
        self._write(self._course(followers, has_ended=False))

    def close(self, followers: list[Follower]) -> list[str]:
        """Returns the lines to say."""
        is_stored = self._write(record := self._course(followers, has_ended=True))
        has_gain = any(each.tuner.gain.ratio > 1 for each in followers if isinstance(each, LiveFollower))
        if self._written and not has_gain:
            self._about_profile = f"{self._written} has settings that were dropped later. Do not commit it."
        named = f" {self._config.shown}" * (self._config.shown != DEFAULT_NAME)
        closing = f"{self._about_profile} {f'For the run over time: autotune report{named}' * is_stored}".strip()
        return list(filter(None, (*summary.lines_of(record), closing)))

    def _write_profile(self, followers: list[Follower]) -> None:
        tuned = [each for each in followers if isinstance(each, LiveFollower)]
        if tuned[0] is followers[0] and not os.environ.get("AUTOTUNE_PROFILE"):
            try:
                self._written = shown(profiles.write(self._config, tuned).path)
                self._about_profile = f"Wrote {self._written}. Commit it."
            except ProfileError as error:
                self._about_profile = f"No profile was written: {error}"

    def _course(self, followers: list[Follower], *, has_ended: bool) -> course.Course:
        job = time.perf_counter() - self._began, self._command, self._machine, self._world
        return summary.course_of(followers, *job, is_watched=self._is_watched, has_ended=has_ended)

    def _write(self, record: course.Course) -> bool:
        try:
            if not self._folder.exists():
                runs.create(self._folder)
            write_atomically(self._folder / course.FILE, json.dumps(dataclasses.asdict(record)))
        except OSError:  # a folder that cannot be written to is no reason to stop
            return False
        return True
