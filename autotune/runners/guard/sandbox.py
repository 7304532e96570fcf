"""The keeper's part: set the guard's layers up around the script, and take stock when it has stopped."""

import contextlib
import dataclasses
import json
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from autotune.limits import Memory
from autotune.runners.guard import journal, landlock, overlays, traps
from autotune.runners.guard.allowance import Allowance, stored_files
from autotune.runners.guard.layout import can_cover, file_system
from autotune.runners.guard.paths import under, within
from autotune.runners.guard.plan import READY, SHARED_MEMORY, VARIABLE, Plan, Report, is_device

_MOST_PATHS = 100  # of each kind in a report


@contextlib.contextmanager
def restricted(
    writable: Iterable[str], may_change: Callable[[str], bool] | None, refused: Callable[[str], None]
) -> Iterator[ThreadPoolExecutor]:
    """A thread under the kernel's guard, to start processes from. The other threads stay free to clean up."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(landlock.restrict, writable, truncation=not may_change).result()
        if may_change:
            listener = thread.submit(traps.intercept).result()
            threading.Thread(target=traps.serve, args=(listener, may_change, refused), daemon=True).start()
        yield thread


class Sandbox:
    """Make it while the process has one thread. `root` leads to the real files, past any overlay."""

    def __init__(self, plan: Plan, root: str) -> None:
        self._plan = dataclasses.replace(plan, keeper=os.getpid())
        self._refused: dict[str, float] = {}
        self._root = root
        self._layers = os.path.join(plan.scratch, "layers")
        stores = {folder: file_system(folder) == "tmpfs" for folder in (plan.scratch, plan.folder)}
        for folder in (self._layers, plan.mirror):
            os.mkdir(folder)
        journal.prepare(plan.folder)
        if "namespace" in plan.layers:
            stores = {self._real(folder): stores[folder] for folder in stores} | dict.fromkeys(self._mount(), True)
        self.allowance = Allowance(stores)
        file = Path(plan.folder, "guard.json")
        file.write_text(json.dumps(dataclasses.asdict(self._plan)))
        self.environment = {VARIABLE: str(file)}

    def _real(self, path: str) -> str:
        return self._root + path

    def _mount(self) -> list[str]:
        """Mount the overlays. Returns the folder in memory that takes their writes, if the disk cannot."""
        plan, stores = self._plan, []
        overlays.enter_namespace()
        hidden, spare = self._layers, os.path.join(plan.folder, "layers")
        if not can_cover(hidden) or file_system(hidden) == "overlay":
            os.mkdir(spare)
            overlays.in_memory(spare, Memory().free())
            stores.append(overlays.pinned(spare))
        self._layers = stores[0] if stores else overlays.pinned(hidden)
        sources = {path: overlays.pinned(path) for path in (*plan.left_out, *plan.free) if os.path.exists(path)}
        free = [*plan.free, SHARED_MEMORY]
        overlays.replace_shared_memory()
        covered = []
        for folder in plan.covered:
            with contextlib.suppress(OSError):  # the mirror stands in
                overlays.cover(folder, self._layers)
                covered.append(folder)
        if stores:
            overlays.detach(self._layers)  # it lives on in the overlays, and its folder can be removed
        for path, source in sources.items():
            if within(path, [*covered, SHARED_MEMORY]):
                overlays.show_again(source, path, writable=path in plan.free)
        if within(hidden, covered):
            overlays.hide(hidden)  # an overlay fails to list its own upper folder
        missing = ["mirror"] * (covered != plan.covered)
        self._plan = dataclasses.replace(plan, free=free, covered=covered, layers=plan.layers + missing)
        return stores

    def starter(self) -> contextlib.AbstractContextManager[ThreadPoolExecutor]:
        """The thread to start the script from."""
        plan = self._plan
        if "landlock" not in plan.layers:
            return ThreadPoolExecutor(1)
        may_change = (lambda path: plan.may_change(path) or is_device(path)) if "traps" in plan.layers else None
        return restricted([*plan.free, *plan.covered], may_change, self._note_refusal)

    def _note_refusal(self, path: str) -> None:
        if within(path, [SHARED_MEMORY]):  # Landlock lets files be made there
            return
        self._refused.pop(path, None)
        self._refused[path] = time.monotonic()
        if len(self._refused) > _MOST_PATHS:
            del self._refused[next(iter(self._refused))]

    def finish(self, ended: float) -> Report:
        """Call when the script's processes have gone. `ended` is when it was told to stop, or stopped."""
        plan = self._plan
        upper, mirrored = os.path.join(self._layers, "upper"), self._real(plan.mirror)
        for path in plan.later:
            for root in (upper, mirrored):
                if os.path.lexists(source := under(root, path)) and not os.path.lexists(self._real(path)):
                    os.makedirs(os.path.dirname(self._real(path)), exist_ok=True)
                    shutil.move(source, self._real(path))
        ready = Path(self._real(plan.folder), READY)
        trains_since = ready.stat().st_mtime if ready.exists() else time.time()
        prepared: dict[str, int] = {}
        for root in (upper, mirrored):
            for path, found in stored_files(root):
                if found.st_mtime <= trains_since:
                    top = self._first_new(path.removeprefix(root))
                    prepared[top] = prepared.get(top, 0) + found.st_size
        return Report(
            {path: ended - when for path, when in list(self._refused.items())},
            dict(sorted(prepared.items(), key=lambda pair: -pair[1])[:1]),
            [path.removeprefix(mirrored) for path, _ in stored_files(mirrored)][:_MOST_PATHS],
            self.allowance.broken,
        )

    def _first_new(self, path: str) -> str:
        """The outermost part of `path` that the user does not have."""
        while not os.path.exists(self._real(os.path.dirname(path))):
            path = os.path.dirname(path)
        return path
