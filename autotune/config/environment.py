"""The environment variables through which autotune instructs the processes that it starts."""

import dataclasses
import json
import os

TRIAL_VARIABLE = "AUTOTUNE_TRIAL"  # lets the user's code see that it runs in a search
# Ends an entry of a search's PYTHONPATH, which launchers carry to other nodes even if they drop other variables.
SEARCH_MARK = "autotune-search"
LIVE, WATCH = "live", "watch"
_VARIABLE = "_AUTOTUNE_LAUNCH"


@dataclasses.dataclass(frozen=True)
class LaunchInfo:
    """How autotune started this process."""

    config: str  # its path. Empty if autotune did not start the process
    batch_size: int | None = None  # what autotune filled into the command
    # The next three are for a search, and empty under `autotune run`.
    folder: str = ""  # private to this host, and removed with it
    address: str = ""  # of the driver's socket
    key: str = ""  # which authenticates a connection to it
    mode: str = ""  # LIVE or WATCH, under `autotune run` with that flag
    command: str = ""  # as the user typed it then
    exact: bool = False  # its `--exact`
    cache: str | None = None  # its `--cache`
    budget: float | None = None  # its `--budget`, in seconds
    choices: dict[str, int] | None = None  # the index of each value in the command. None leaves that to the profile

    def as_environment(self) -> dict[str, str]:
        """Return the variables to start the process with."""
        variables = {_VARIABLE: json.dumps(vars(self))}
        if os.path.exists(self.config):
            variables["AUTOTUNE_CONFIG"] = self.config
        if self.address:
            variables[TRIAL_VARIABLE] = "1"
        return variables


def launch_info() -> LaunchInfo:
    """Read this process's `LaunchInfo` from its environment."""
    return LaunchInfo(**json.loads(os.environ.get(_VARIABLE, '{"config": ""}')))
