"""Act on a library as soon as the script has imported it, without importing it any earlier."""

import importlib.abc
import importlib.util
import json
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

APPLY = "_AUTOTUNE_APPLY"
FILLED_BATCH_SIZE = "_AUTOTUNE_FILLED_BATCH_SIZE"
SIGN = "autotune-hooks"  # a file that each process with the hooks holds open: a fork keeps it, and an exec does not


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action, self._searching = name, action, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    self._action(module)

            spec.loader.exec_module = execute_and_act
        return spec


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, action))


def _search(torch: ModuleType) -> None:
    from autotune.script import takeover

    takeover.install()


def _apply(torch: ModuleType) -> None:
    from autotune.script import apply

    apply.install(os.environ[APPLY])


def install() -> None:
    if APPLY in os.environ:
        after_import("torch", _apply)
    elif "_AUTOTUNE_HOST" in os.environ:
        from autotune.runners.guard import inside, plan
        from autotune.script import uploads

        if plan.VARIABLE in os.environ:
            inside.install(after_import)
        os.open(os.path.join(json.loads(os.environ["_AUTOTUNE_HOST"])["folder"], SIGN), os.O_RDONLY | os.O_CREAT)
        uploads.install()
        after_import("torch", _search)
