"""The guard's part in each Python process of the script."""

import dataclasses
import functools
import json
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from autotune.guard import landlock
from autotune.guard.patching import Function, rename_anywhere, replace_everywhere
from autotune.guard.plan import PLAN_VARIABLE, GuardPlan
from autotune.guard.redirect import Redirect

AfterImport = Callable[[str, Callable[[ModuleType], None]], None]

# Functions that hand a path to native code, which cannot see the mirror: module, name, the path's place and keyword.
_NATIVE_WRITERS = (
    ("torch", "save", 1, "f"),
    ("torch", "serialization.save", 1, "f"),
    ("torch", "jit.ScriptModule.save", 1, "f"),
    ("torch", "jit.RecursiveScriptModule.save", 1, "f"),
    ("safetensors", "serialize_file", 1, "filename"),
    ("tokenizers", "Tokenizer.save", 1, "path"),
)
_NATIVE_READERS = (
    ("torch", "load", 0, "f"),
    ("torch", "jit.load", 0, "f"),
    ("safetensors", "safe_open", 0, "filename"),
)


def install_guard(after_import: AfterImport) -> None:
    """Apply the guard's plan to this process. It exits if it runs on a machine that the plan does not reach."""
    try:
        with open(os.environ[PLAN_VARIABLE], "rb") as file:
            plan = GuardPlan(**json.load(file))
    except OSError:
        print("autotune cannot guard a process on another machine. Run the search on every node.", file=sys.stderr)
        os._exit(1)
    # Landlock hides the supervisor from its children. A process that a daemon started, as under srun, is not one.
    if "landlock" in plan.layers and os.path.exists(f"/proc/{plan.supervisor}/cwd"):
        landlock.restrict(plan.writable)
        plan = dataclasses.replace(plan, overlaid=[], layers=["mirror"])
    if "mirror" not in plan.layers:
        replace_everywhere({real: functools.partial(rename_anywhere, real) for real in (os.rename, os.replace)})
        return
    redirect = Redirect(plan)
    redirect.install()
    for table, locate in ((_NATIVE_WRITERS, redirect.for_writing), (_NATIVE_READERS, redirect.for_reading)):
        for module, dotted, place, keyword in table:
            after_import(module, functools.partial(_locate_first, locate, dotted, place, keyword))


def _locate_first(locate: Function, dotted: str, place: int, keyword: str, owner: Any) -> None:
    """Wrap a library's function, so that `locate` translates its path argument before native code gets it."""
    *parents, name = dotted.split(".")
    for parent in parents:
        owner = getattr(owner, parent, None)
    if not (real := getattr(owner, name, None)):
        return

    def located(value: Any) -> Any:
        return locate(value) if isinstance(value, str | os.PathLike) else value

    @functools.wraps(real, updated=())
    def wrapper(*arguments: Any, **options: Any) -> Any:
        if keyword in options:
            options[keyword] = located(options[keyword])
        return real(*(located(each) if at == place else each for at, each in enumerate(arguments)), **options)

    if isinstance(real, type):  # it stays a class, for annotations such as `safe_open | None`
        setattr(owner, name, type(name, (), {"__new__": lambda _, *given, **named: wrapper(*given, **named)}))
    else:
        setattr(owner, name, wrapper)
