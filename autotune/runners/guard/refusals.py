"""Tell whether the guard made a script fail, and say what the user can do."""

import ast
import os
import re
import shlex
from pathlib import Path

from autotune.config import Config, shown
from autotune.runners.guard.paths import existing_folder, within
from autotune.runners.guard.plan import Report, is_device

# Python's words for EPERM, EACCES, EBUSY, EXDEV, EROFS and EOVERFLOW, with the paths that follow.
_QUOTED = r"""b?('(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""
_ERROR = re.compile(rf"\[Errno (?:1|13|16|18|30|75)\] [^:\n]*: {_QUOTED}(?: -> {_QUOTED})?")
_RECENT = 3.0  # seconds from a refusal to the failure that it is taken to have caused
_HARMLESS = {"__pycache__", ".git"}  # their writers go on without them
_WORTH_KEEPING = 64 * 2**10  # bytes of prepared data; logs and copies of a config are smaller


def _could_write(path: str) -> bool:
    """Whether the write would have succeeded without the guard."""
    return not is_device(path) and os.access(path if os.path.isfile(path) else existing_folder(path), os.W_OK)


def refused_paths(report: Report, output: str) -> list[str]:
    """The paths that the script could not write, or that other programs could not find. The latest is first."""
    refused = [path for path in reversed(report.refused) if _HARMLESS.isdisjoint(Path(path).parts)]
    missing = "\n".join(line for line in output.splitlines() if re.search("No such file|does not exist", line))
    unseen = [path for path in report.mirrored if os.path.basename(path) in missing]
    return list(filter(_could_write, refused + unseen))


def causes(report: Report, text: str, output: str, working: Path) -> list[str]:
    """The refused paths that a failure with this text is due to."""
    literals = (literal for pair in _ERROR.findall(text) for literal in pair if literal)
    named = [os.path.realpath(working / ast.literal_eval(literal)) for literal in literals]
    seen = [
        path
        for path in refused_paths(report, output)
        if report.refused.get(path, _RECENT) < _RECENT or os.path.basename(path) in text
    ]
    return seen + [path for path in named if _could_write(path)]


def _shown(path: str) -> str:
    return shown(Path(path))


def with_scratch(config: Config, path: str) -> str:
    """The command, with `{scratch}` for the argument that leads to `path`, or else for a new one."""
    words, working = list(config.command or ()), os.path.realpath(config.folder)
    for place, word in reversed(list(enumerate(words))[1:]):
        flag, value = re.fullmatch(r"(?s)([\w.+-]+=)?(.*)", word).groups("")  # type: ignore[union-attr]
        named = os.path.realpath(os.path.join(working, os.path.expanduser(value)))
        if value and within(path, [named]) and (value == "." or not within(working, [named])):
            is_file = path == named and not os.path.isdir(named) and os.path.splitext(named)[1]
            words[place] = flag + ("{scratch}/" + os.path.basename(named) if is_file else "{scratch}")
            break
    else:
        words += ["--YOUR-OUTPUT-FLAG", "{scratch}"]
    return shlex.join(words)


def advice(config: Config, path: str) -> str:
    if missing := [each for each in config.writable if within(path, [os.path.realpath(each)])]:
        return f"{_shown(missing[0])} is under search.writable, but only Python can create it here. Create it first."
    return (
        "Send that output to a folder that is thrown away:\n"
        f"  autotune search {shlex.quote(config.shown)} --replace -- {with_scratch(config, path)}\n"
        "Or, if the search may really write there, add it to 'writable' under 'search:'."
    )


def refusal(config: Config, path: str) -> str:
    return f"The file guard kept the script from using {_shown(path)}. {advice(config, path)}"


def too_much(report: Report) -> str:
    largest = f", most of it to {_shown(next(iter(report.prepared)))}" if report.prepared else ""
    return (
        f"The script wrote more than {(report.exceeded or 0) / 10**6:,.0f} MB that a search throws away{largest}. "
        "Have it save less often; AUTOTUNE_TRIAL is set during a search. If it prepares its data, add that folder "
        "to 'writable' under 'search:'."
    )


def first_use(report: Report) -> str | None:
    """A note for a script that may have prepared its data."""
    path, size = next(iter(report.prepared.items()), ("", 0))
    if size < _WORTH_KEEPING:
        return None
    return (
        f"Before training, the script wrote {size / 10**6:,.1f} MB to {_shown(path)}, which was thrown away. If that "
        f"is data that it prepares once, keep it with 'writable: [{_shown(path)}]' under 'search:'."
    )
