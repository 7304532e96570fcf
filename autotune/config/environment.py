"""The one value that autotune hands to the processes that it starts, through their environment."""

import dataclasses
import json
import os

TRIAL_VARIABLE = "AUTOTUNE_TRIAL"  # for the user's code to see that it runs in a search
# Ends an entry of a search's PYTHONPATH, which launchers carry to other nodes even where they drop the orders.
SEARCH_MARK = "autotune-search"
LIVE, WATCH = "live", "watch"
_VARIABLE = "_AUTOTUNE_ORDERS"


@dataclasses.dataclass(frozen=True)
class LaunchInfo:
    config: str
    batch_size: int | None = None  # what the command was started with, if autotune chose it
    # The next three are for a search, and empty under `autotune run`.
    folder: str = ""  # private to this host, and removed with it
    address: str = ""  # of the driver
    key: str = ""
    mode: str = ""  # LIVE or WATCH, for `autotune run` with that flag
    command: str = ""  # as it was typed then
    # The number of each choice's value that the command was started with. None leaves that to the profile.
    choices: dict[str, int] | None = None

    def as_environment(self) -> dict[str, str]:
        trial = {TRIAL_VARIABLE: "1"} if self.address else {}
        config = {"AUTOTUNE_CONFIG": self.config} if os.path.exists(self.config) else {}
        return {_VARIABLE: json.dumps(vars(self))} | config | trial


def launch_info() -> LaunchInfo:
    """This process's orders. They are empty if autotune did not start it."""
    return LaunchInfo(**json.loads(os.environ.get(_VARIABLE, '{"config": ""}')))
