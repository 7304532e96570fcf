"""Get into a process of the user's command, without importing any library earlier than it would."""

import os
import sys
from collections.abc import Callable
from types import ModuleType

import wrapt

from autotune.orders import SEARCH_MARK, own_orders

SIGN = "autotune-hooks"  # a file that each process with the hooks holds open: a fork keeps it, and an exec does not


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    wrapt.register_post_import_hook(action, name)


def _search(torch: ModuleType) -> None:
    from autotune.runners.inside import script

    script.install()


def _apply(torch: ModuleType) -> None:
    from autotune.runners.inside import apply

    apply.install(own_orders())


def _refuse_other_nodes() -> None:
    """What a search's command starts on another node is out of the search's reach, and would really train."""
    for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep):
        if os.path.basename(entry) == SEARCH_MARK and not os.path.isdir(os.path.dirname(entry)):
            message = "autotune: the command started a rank on another node. Run the search on every node instead."
            print(message, file=sys.stderr, flush=True)
            os._exit(1)


def install(follow: Callable[[ModuleType], None]) -> None:
    """`follow` begins a live or a watched run."""
    _refuse_other_nodes()
    orders = own_orders()
    if orders.address:
        from autotune.runners.guard import inside, plan
        from autotune.runners.inside import uploads

        if plan.VARIABLE in os.environ:
            inside.install(after_import)
        os.open(os.path.join(orders.folder, SIGN), os.O_RDONLY | os.O_CREAT)
        uploads.install()
        after_import("torch", _search)
    elif orders.config:
        after_import("torch", follow if orders.mode else _apply)
