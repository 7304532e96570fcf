"""All that a search knows of what runs its requests, and of who watches it."""

from typing import Protocol

from autotune.config.choices import Combination
from autotune.config.settings import Settings
from autotune.measure.records import Failure, LoaderGroup, Record, Request, Workload


class Runner(Protocol):
    def run(self, request: Request, until: float | None = None) -> Record:
        """At the monotonic time `until`, the answer is a failure of the kind `budget`."""


class ScriptRunner(Runner, Protocol):
    def focus(
        self, stage: LoaderGroup, settled: dict[str, Settings], spared: tuple[str, ...], until: float
    ) -> Workload | Failure:
        """Make later requests be about `stage`. Other loaders run with `settled`, and in full if they are `spared`."""


class ChoosingRunner(Runner, Protocol):
    def choose(self, combination: Combination, until: float) -> Workload | Failure:
        """Make later requests run with these of the user's choices."""


class Progress:
    """What a search tells as it goes. This one is silent."""

    def say(self, line: str) -> None: ...

    def ready(self, workload: Workload) -> None: ...

    def choosing(self, choices: str) -> None: ...

    def running(self, request: Request) -> None: ...

    def recorded(self, record: Record) -> None: ...
