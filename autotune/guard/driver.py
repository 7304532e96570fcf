"""The driver's part of the guard: tell whether the guard made a script fail, and say what the user can do."""

import ast
import os
import re
import shlex
from pathlib import Path

from autotune.config.errors import WorkloadError
from autotune.config.files import display_path
from autotune.config.train_config import Config
from autotune.guard.plan import GuardReport, existing_folder, is_device, is_within
from autotune.guard.planner import GuardPlanner, kernel_layers, start_gpu_driver


class FileGuard:
    """The guard of one search. It outlives the hosts."""

    def __init__(self, config: Config, words: list[str]) -> None:
        start_gpu_driver()
        self.planner = GuardPlanner(config, words, kernel_layers())
        self._config = config
        self._exceeded = False
        self._notes: dict[str, str] = {}

    @property
    def notes(self) -> list[str]:
        """What the result must say about writes that were refused or thrown away."""
        return list(self._notes.values())

    def progressed(self) -> None:
        """Note that a trial has finished, which shows that a start gets somewhere within the limit on writes."""
        self._exceeded = False

    def take_note(self, report: GuardReport, output: str) -> None:
        """Learn from the report of a start that the guard did not end."""
        if note := _describe_prepared_data(report):
            self._notes.setdefault("first use", note)
        if ignored := _refused_paths(report, output):
            self._notes["refused"] = _describe_refusal(self._config, ignored[0])

    def explain(self, report: GuardReport, output: str, error: str) -> str | None:
        """If the guard ended this start, say why another should do better, or raise WorkloadError.

        `error` is the script's traceback or last output, if it failed.
        """
        if report.exceeded:
            if self._exceeded:
                raise WorkloadError(_describe_excess(report))
            self._exceeded = True
            return "The script has written as much as a search throws away"
        causes = _causes(report, error, output, self._config.folder) if error else []
        if not (causes := [path for path in causes if not self.planner.is_free(path)]):
            self.take_note(report, output)
            return None
        if not self.planner.widen(causes):
            raise WorkloadError(f"{error}\n\n{_describe_refusal(self._config, causes[0])}")
        return f"The script writes to {display_path(Path(causes[0]))}, which the file guard now diverts"


# Python's words for EPERM, EACCES, EBUSY, EXDEV, EROFS and EOVERFLOW, with the paths that follow.
_QUOTED = r"""b?('(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""
_ERROR = re.compile(rf"\[Errno (?:1|13|16|18|30|75)\] [^:\n]*: {_QUOTED}(?: -> {_QUOTED})?")
_RECENT = 3.0  # seconds from a refusal to the failure that it is taken to have caused
_HARMLESS = {"__pycache__", ".git", "libuuid"}  # their writers go on without them
_WORTH_KEEPING = 64 * 2**10  # bytes of prepared data; logs and copies of a config are smaller


def _could_write(path: str) -> bool:
    """Whether the write would have succeeded without the guard."""
    return not is_device(path) and os.access(path if os.path.isfile(path) else existing_folder(path), os.W_OK)


def _refused_paths(report: GuardReport, output: str) -> list[str]:
    """Return the paths that the script could not write, or that other programs could not find, latest first."""
    refused = [path for path in reversed(report.refused) if _HARMLESS.isdisjoint(Path(path).parts)]
    missing = "\n".join(line for line in output.splitlines() if re.search("No such file|does not exist", line))
    unseen = [path for path in report.mirrored if os.path.basename(path) in missing]
    return list(filter(_could_write, refused + unseen))


def _causes(report: GuardReport, text: str, output: str, working: Path) -> list[str]:
    """Return the refused paths that a failure with this text is due to."""
    literals = (literal for pair in _ERROR.findall(text) for literal in pair if literal)
    named = [os.path.realpath(working / ast.literal_eval(literal)) for literal in literals]
    seen = [
        path
        for path in _refused_paths(report, output)
        if report.refused.get(path, _RECENT) < _RECENT or os.path.basename(path) in text
    ]
    return seen + [path for path in named if _could_write(path)]


def _shown(path: str) -> str:
    return display_path(Path(path))


def with_scratch(config: Config, path: str) -> str:
    """Return the command with `{scratch}` for the argument that leads to `path`, or else for a new argument."""
    words, working = list(config.command or ()), os.path.realpath(config.folder)
    for place, word in reversed(list(enumerate(words))[1:]):
        flag, value = re.fullmatch(r"(?s)([\w.+-]+=)?(.*)", word).groups("")  # type: ignore[union-attr]
        named = os.path.realpath(os.path.join(working, os.path.expanduser(value)))
        if value and is_within(path, [named]) and (value == "." or not is_within(working, [named])):
            is_file = path == named and not os.path.isdir(named) and os.path.splitext(named)[1]
            words[place] = flag + ("{scratch}/" + os.path.basename(named) if is_file else "{scratch}")
            break
    else:
        words += ["--YOUR-OUTPUT-FLAG", "{scratch}"]
    return shlex.join(words)


def _advice(config: Config, path: str) -> str:
    """Say how to get past a refused write to `path`."""
    if missing := [each for each in config.writable if is_within(path, [os.path.realpath(each)])]:
        return f"{_shown(missing[0])} is under search.writable, but only Python can create it here. Create it first."
    return (
        "Send that output to a folder that is thrown away:\n"
        f"  autotune search {shlex.quote(config.display_path)} --replace -- {with_scratch(config, path)}\n"
        "Or, if the search may really write there, add it to 'writable' under 'search:'."
    )


def _describe_refusal(config: Config, path: str) -> str:
    return f"The file guard kept the script from using {_shown(path)}. {_advice(config, path)}"


def _describe_excess(report: GuardReport) -> str:
    """Say that the script wrote more than the guard has room to throw away, and what to do."""
    largest = f", most of it to {_shown(next(iter(report.prepared)))}" if report.prepared else ""
    return (
        f"The script wrote more than {(report.exceeded or 0) / 10**6:,.0f} MB that a search throws away{largest}. "
        "Have it save less often; AUTOTUNE_TRIAL is set during a search. If it prepares its data, add that folder "
        "to 'writable' under 'search:'."
    )


def _describe_prepared_data(report: GuardReport) -> str | None:
    """Return a note if the script wrote much before training, which may be data that it prepares once."""
    path, size = next(iter(report.prepared.items()), ("", 0))
    if size < _WORTH_KEEPING:
        return None
    return (
        f"Before training, the script wrote {size / 10**6:,.1f} MB to {_shown(path)}, which was thrown away. If that "
        f"is data that it prepares once, keep it with 'writable: [{_shown(path)}]' under 'search:'."
    )
