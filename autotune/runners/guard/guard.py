"""The guard of one search, as the driver sees it."""

from pathlib import Path

from autotune.config import Config, shown
from autotune.errors import WorkloadError
from autotune.runners.guard import refusals
from autotune.runners.guard.plan import Report
from autotune.runners.guard.policy import Policy, kernel_layers


class Guard:
    def __init__(self, config: Config, words: list[str]) -> None:
        self.policy = Policy(config, words, kernel_layers())
        self._config = config
        self._exceeded = False
        self._notes: dict[str, str] = {}

    @property
    def notes(self) -> list[str]:
        """What the result must say."""
        return list(self._notes.values())

    def progressed(self) -> None:
        """A trial has finished, so a start can get somewhere within the limit on writes."""
        self._exceeded = False

    def take_note(self, report: Report, output: str) -> None:
        """Learn from a start that the guard did not end."""
        if note := refusals.first_use(report):
            self._notes.setdefault("first use", note)
        if ignored := refusals.refused_paths(report, output):
            self._notes["refused"] = refusals.refusal(self._config, ignored[0])

    def explain(self, report: Report, output: str, error: str) -> str | None:
        """If the guard ended this start, say why another should do better, or raise WorkloadError.

        `error` is the script's traceback or last output, if it failed.
        """
        if report.exceeded:
            if self._exceeded:
                raise WorkloadError(refusals.too_much(report))
            self._exceeded = True
            return "The script has written as much as a search throws away"
        causes = refusals.causes(report, error, output, self._config.folder) if error else []
        if not (causes := [path for path in causes if not self.policy.is_free(path)]):
            self.take_note(report, output)
            return None
        if not self.policy.widen(causes):
            raise WorkloadError(f"{error}\n\n{refusals.refusal(self._config, causes[0])}")
        return f"The script writes to {shown(Path(causes[0]))}, which the file guard now diverts"
