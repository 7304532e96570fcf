"""Write a search's profile and result, and read back the last result or run history."""

import dataclasses
import json
import time
from pathlib import Path
from typing import TypeVar

from autotune.config.errors import ProfileError
from autotune.config.files import display_path
from autotune.config.run_folders import run_folders
from autotune.config.train_config import Config
from autotune.profiles import machine
from autotune.profiles.builder import profile_path
from autotune.profiles.storage import Profile, write_profile
from autotune.report.history import HISTORY_FILE, HISTORY_FORMAT, RunHistory
from autotune.report.outcome import Outcome
from autotune.search.run import NodeState
from autotune.search.storage import RECORD_FORMAT, RESULT_FILE, from_json, to_json


@dataclasses.dataclass(frozen=True)
class _StoredOutcome:
    format: int
    outcome: Outcome


def save_outcome(outcome: Outcome, node: NodeState) -> Outcome:
    """Write this node's profile, unless the committed one stays, and store the outcome in the search's folder."""
    committed, profile = node.committed, outcome.profile
    is_kept = outcome.kept and committed is not None and _trains_alike(committed, profile)
    if committed and is_kept:
        profile = committed
    else:
        profile = dataclasses.replace(profile, path=profile_path(node.config, node.machine), machine=node.machine)
        write_profile(profile)
    outcome = dataclasses.replace(
        outcome,
        profile=profile,
        kept=is_kept,
        notes=(*node.guard_notes, *outcome.notes),
        warnings=(*node.guard_notes, *outcome.warnings),
        seconds=time.monotonic() - node.began,
        log=display_path(node.folder.log),
    )
    node.folder.end(to_json(_StoredOutcome(RECORD_FORMAT, outcome)))
    return outcome


def _trains_alike(one: Profile, other: Profile) -> bool:
    return (one.settings, one.boost, one.choices) == (other.settings, other.boost, other.choices)


_Stored = TypeVar("_Stored")


def _read(kind: type[_Stored], path: Path, known_format: int) -> _Stored:
    """Read a stored result, unless its format is newer than `known_format`."""
    try:
        if json.loads(path.read_bytes())["format"] > known_format:
            raise ProfileError(f"{display_path(path)}: is of a newer format. Upgrade loader-autotune.")
        return from_json(kind, path.read_bytes())
    except (ValueError, KeyError, TypeError):
        raise ProfileError(f"{display_path(path)}: is damaged. Run autotune search again.") from None


def latest_result(config: Config) -> Outcome | RunHistory:
    """Return the last finished search, live run or watched run: of this kind of machine, if it has one."""
    newest: Outcome | RunHistory | None = None
    for folder in run_folders(config):
        if (folder / RESULT_FILE).exists():
            result: Outcome | RunHistory = _read(_StoredOutcome, folder / RESULT_FILE, RECORD_FORMAT).outcome
        elif (folder / HISTORY_FILE).exists():
            result = _read(RunHistory, folder / HISTORY_FILE, HISTORY_FORMAT)
        else:
            continue
        ran_on = result.profile.machine if isinstance(result, Outcome) else result.machine
        if ran_on == machine.detect(ran_on.ranks_per_node):
            return result
        newest = newest or result
    if newest is None:
        raise ProfileError(
            "Nothing has been recorded here: no search has finished, and no run has seen a loader. "
            + (
                f"Run: autotune search {config.display_path}"
                if config.path.exists()
                else "Run: autotune run --watch -- CMD"
            )
        )
    return newest
