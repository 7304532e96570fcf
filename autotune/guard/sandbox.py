"""The supervisor's part of the guard: set its layers up around the script, and take stock when that has stopped."""

import contextlib
import dataclasses
import json
import os
import shutil
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from autotune.guard import traps
from autotune.guard.landlock import restrict
from autotune.guard.mirror import create_journal
from autotune.guard.overlays import (
    cover,
    detach,
    enter_namespace,
    hide,
    mount_tmpfs,
    replace_shared_memory,
    show_again,
    stable_path,
)
from autotune.guard.plan import (
    PLAN_VARIABLE,
    READY,
    SHARED_MEMORY,
    GuardPlan,
    GuardReport,
    is_device,
    is_within,
    path_under,
)
from autotune.guard.planner import can_cover, file_system
from autotune.profiles.limits import SystemMemory

_QUOTA_SHARE = 4  # one part in so many, of the space that is free
_MAX_QUOTA = 100 * 10**9


def stored_files(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    """Yield each file below a folder with its `lstat`."""
    for at, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                yield os.path.join(at, name), os.lstat(os.path.join(at, name))


class _Store:
    """One folder that takes the script's writes, with the bytes that it may hold."""

    def __init__(self, folder: str, limit: int) -> None:
        self.limit, self._folder = limit, folder
        self._free_when_counted, self._counted = shutil.disk_usage(folder).free, 0

    def is_over(self) -> bool:
        """Whether it holds too much. Its files are counted only once the disk has lost enough space for that."""
        free = shutil.disk_usage(self._folder).free
        self._free_when_counted = max(free, self._free_when_counted)
        # What is left must also exceed what we hold, however much the others take.
        if self._counted + self._free_when_counted - free > min(self.limit, free):
            sizes = (found.st_size for _, found in stored_files(self._folder))
            self._free_when_counted, self._counted = free, sum(sizes)
        return self._counted > min(self.limit, free)


class WriteQuota:
    """Keeps the writes that are thrown away from filling the disk or the memory.

    `folders` says for each folder that takes such writes whether it lies in memory.
    """

    def __init__(self, folders: Mapping[str, bool]) -> None:
        self._stores = []
        for folder, in_memory in folders.items():
            room = min(
                shutil.disk_usage(folder).free, SystemMemory().free() if in_memory else _QUOTA_SHARE * _MAX_QUOTA
            )
            self._stores.append(_Store(folder, min(room // _QUOTA_SHARE, _MAX_QUOTA)))
        self.broken: int | None = None  # the limit that was exceeded

    def exceeded(self) -> bool:
        """Whether the script has ever written more than a limit allows. `broken` then has that limit."""
        self.broken = self.broken or next((store.limit or 1 for store in self._stores if store.is_over()), None)
        return self.broken is not None


_MAX_PATHS = 100  # of each kind in a report
# The names in /dev/shm of semaphores, and of the shared memory of torch, Python, NCCL, CUDA and OpenMP.
_NOT_DATA = ("sem.", "torch_", "pym-", "psm_", "nccl-", "cuda.shm.", "__KMP_")


@contextlib.contextmanager
def restricted(writable: Iterable[str], rules: traps.Rules | None) -> Iterator[ThreadPoolExecutor]:
    """Provide a thread under the kernel's guard, to start processes from. The other threads stay free to clean up."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(restrict, writable, truncation=not rules).result()
        if rules:
            listener = thread.submit(traps.intercept, rules).result()
            threading.Thread(target=traps.serve, args=(listener, rules), daemon=True).start()
        yield thread


def _staged_data() -> list[str]:
    """List what /dev/shm holds that may be the user's data. Landlock must leave that folder open for batches."""
    names = os.listdir(SHARED_MEMORY) if os.path.isdir(SHARED_MEMORY) else []
    return [os.path.join(SHARED_MEMORY, name) for name in names if not name.startswith(_NOT_DATA)]


class Sandbox:
    """The guard around one start of the script.

    Create it while the process has one thread. `root` is a path that leads to the real files, past any overlay.
    """

    def __init__(self, plan: GuardPlan, root: str) -> None:
        self._plan = dataclasses.replace(plan, supervisor=os.getpid())
        self._refused: dict[str, float] = {}
        self._root = root
        has_own_shared_memory = "namespace" in plan.layers and not plan.shares_memory
        self._staged = [] if has_own_shared_memory else _staged_data()
        self._layers = os.path.join(plan.scratch, "layers")
        stores = {folder: file_system(folder) == "tmpfs" for folder in (plan.scratch, plan.folder)}
        for folder in (self._layers, plan.mirror):
            os.mkdir(folder)
        create_journal(plan.folder)
        if "namespace" in plan.layers:
            stores = {self._real(folder): stores[folder] for folder in stores} | dict.fromkeys(self._mount(), True)
        self.quota = WriteQuota(stores)
        file = Path(plan.folder, "guard.json")
        file.write_text(json.dumps(dataclasses.asdict(self._plan)))
        self.environment = {PLAN_VARIABLE: str(file)}

    def _real(self, path: str) -> str:
        return self._root + path

    def _mount(self) -> list[str]:
        """Mount the overlays. Returns the folder in memory that takes their writes, if the disk cannot."""
        plan, stores = self._plan, []
        enter_namespace()
        hidden, spare = self._layers, os.path.join(plan.folder, "layers")
        if not can_cover(hidden) or file_system(hidden) == "overlay":
            os.mkdir(spare)
            mount_tmpfs(spare, SystemMemory().free())
            stores.append(stable_path(spare))
        self._layers = stores[0] if stores else stable_path(hidden)
        sources = {path: stable_path(path) for path in (*plan.bypassed, *plan.writable) if os.path.exists(path)}
        writable = list(plan.writable)
        if plan.shares_memory:
            for path in self._staged:
                with contextlib.suppress(OSError):  # other programs' files come and go
                    show_again(path, path, writable=False)
        else:
            writable.append(SHARED_MEMORY)
            replace_shared_memory()
        overlaid = []
        for folder in plan.overlaid:
            with contextlib.suppress(OSError):  # the mirror stands in
                cover(folder, self._layers)
                overlaid.append(folder)
        if stores:
            detach(self._layers)  # it lives on in the overlays, and its folder can be removed
        for path, source in sources.items():
            if is_within(path, [*overlaid, SHARED_MEMORY]):
                show_again(source, path, writable=path in plan.writable)
        if is_within(hidden, overlaid):
            hide(hidden)  # an overlay fails to list its own upper folder
        missing = [] if overlaid == plan.overlaid else ["mirror"]
        self._plan = dataclasses.replace(plan, writable=writable, overlaid=overlaid, layers=plan.layers + missing)
        return stores

    def starter(self) -> contextlib.AbstractContextManager[ThreadPoolExecutor]:
        """Provide the thread to start the script from."""
        plan, rules = self._plan, None
        if "landlock" not in plan.layers:
            return ThreadPoolExecutor(1)
        if "traps" in plan.layers:
            rules = traps.Rules(lambda path: plan.may_change(path) or is_device(path), self._note_refusal, self._staged)
        return restricted([*plan.writable, *plan.overlaid], rules)

    def _note_refusal(self, path: str) -> None:
        """Remember when a write to `path` was refused. Only the latest paths are kept."""
        if is_within(path, [SHARED_MEMORY]) and not is_within(path, self._staged):  # new files may be made there
            return
        self._refused.pop(path, None)
        self._refused[path] = time.monotonic()
        if len(self._refused) > _MAX_PATHS:
            del self._refused[next(iter(self._refused))]

    def finish(self, ended: float) -> GuardReport:
        """Move new `writable` paths into place, and report. Call it once the script's processes have gone.

        `ended` is when the script stopped, or was told to.
        """
        plan = self._plan
        upper, mirrored = os.path.join(self._layers, "upper"), self._real(plan.mirror)
        for path in plan.writable_later:
            for root in (upper, mirrored):
                if os.path.lexists(source := path_under(root, path)) and not os.path.lexists(self._real(path)):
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
        return GuardReport(
            {path: ended - when for path, when in list(self._refused.items())},
            dict(sorted(prepared.items(), key=lambda pair: -pair[1])[:1]),
            [path.removeprefix(mirrored) for path, _ in stored_files(mirrored)][:_MAX_PATHS],
            self.quota.broken,
        )

    def _first_new(self, path: str) -> str:
        """Return the outermost part of `path` that does not really exist."""
        while not os.path.exists(self._real(os.path.dirname(path))):
            path = os.path.dirname(path)
        return path
