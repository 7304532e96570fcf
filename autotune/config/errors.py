"""The exceptions and warnings that autotune raises."""

import difflib
import functools
import warnings
from collections.abc import Iterable
from typing import Any


class AutotuneError(Exception):
    """Base class. The message is written to be shown without a traceback."""


class ConfigError(AutotuneError):
    """The config or the call is wrong."""


class ProfileError(AutotuneError):
    """A profile is unreadable, unwritable, or missing or stale where one is required."""


class WorkloadError(AutotuneError):
    """The user's dataset, step or script cannot run."""


class AutotuneWarning(UserWarning):
    """Training goes on, but not with the tuned settings."""


# For the kinds of failure that no change to the script's code would mend.
CURES = {
    "shared_memory": "Make /dev/shm larger, as with --shm-size in Docker, or use fewer workers.",
    "open_files": "Raise the limit on open files with ulimit -n, or use fewer workers.",
}


def workload_error(summary: str, failure: Any) -> WorkloadError:
    """Make the error for a recorded `Failure`, with the user's traceback below the summary."""
    details = f"\n\n{failure.details}" if failure.details else ""
    cure = f" {CURES[failure.kind]}" if failure.kind in CURES else ""
    return WorkloadError(f"{summary}: {failure.message.rstrip('.')}.{cure}{details}")


@functools.cache
def warn_once(message: str) -> None:
    """Issue an `AutotuneWarning`, unless this process has issued the same one before."""
    warnings.warn_explicit(message, AutotuneWarning, "autotune", 0)  # a line of our source would only distract


def suggest(word: object, known: Iterable[str]) -> str:
    """Return a sentence that offers the closest of the `known` names, or lists them all."""
    names = sorted(known)
    close = difflib.get_close_matches(str(word).lower(), names, n=1, cutoff=0.55)
    return f"Did you mean '{close[0]}'?" if close else f"Known: {', '.join(names)}." if names else ""
