"""The CPUs and memory that this process may really use."""

import contextlib
import os
import shutil
import sys
from pathlib import Path
from typing import Any

ROOT = Path("/")  # tests point it at a folder of fake limit files
MB = 2**20
_MAX_RESERVE = 2 * 2**30  # bytes


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _groups(controller: str) -> list[Path]:
    """Return this process's cgroup folders for a controller, and their ancestors, whose limits apply too."""
    memberships: dict[str, str] = {}
    for line in _read(ROOT / "proc/self/cgroup").splitlines():
        _, names, group = line.split(":", 2)
        memberships |= dict.fromkeys(names.split(","), group)
    folders = []
    for line in _read(ROOT / "proc/self/mountinfo").splitlines():
        mount, _, source = line.partition(" - ")
        kind, *_, options = source.split()
        if kind == "cgroup2":
            path = memberships.get("")
        elif kind == "cgroup" and controller in options.split(","):
            path = memberships.get(controller)
        else:
            continue
        if path is None:
            continue
        mounted, point = mount.split()[3:5]
        # A container sees its own group at the mount point, whatever the path outside.
        inside = Path(path).relative_to(mounted) if Path(path).is_relative_to(mounted) else Path()
        folders += [ROOT / point.lstrip("/") / part for part in (inside, *inside.parents)]
    return folders


def allowed_cpus() -> int:
    """Count the CPUs in this process's affinity mask."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def cpu_quota() -> float | None:
    """Return the tightest cgroup quota in CPUs, or None if there is none."""
    quotas = []
    for folder in _groups("cpu"):
        version_1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        fields = (_read(folder / "cpu.max") or version_1).split()
        if len(fields) == 2 and fields[0].isdigit():
            quotas.append(int(fields[0]) / int(fields[1]))
    return min(quotas, default=None)


def open_files() -> int | None:
    """Return the limit on this process's file descriptors, or None if there is none."""
    if sys.platform == "win32":
        return None
    import resource

    return max(0, resource.getrlimit(resource.RLIMIT_NOFILE)[0]) or None


def shared_memory_free() -> int | None:
    """Return the free bytes in /dev/shm, where workers put their batches. None if it does not exist."""
    with contextlib.suppress(OSError):
        return shutil.disk_usage(ROOT / "dev/shm").free
    return None


def io_counters(process: Any) -> dict[str, int]:
    """Return a psutil process's counts of reads and writes. Empty where there are none, as on macOS and old gVisor."""
    import psutil

    with contextlib.suppress(AttributeError, ValueError, RuntimeError, OSError, psutil.Error):
        return dict(process.io_counters()._asdict())
    return {}


class SystemMemory:
    """The machine's memory, in bytes, as far as the cgroup limits allow. Cheap enough to poll."""

    def __init__(self) -> None:
        import psutil

        self._system = psutil.virtual_memory
        physical = int(self._system().total)
        self._limits = [
            (folder, int(limit))
            for folder in _groups("memory")
            for name in ("memory.max", "memory.high", "memory.limit_in_bytes")
            if (limit := _read(folder / name).strip()).isdigit() and int(limit) < physical
        ]
        self.total = min([physical, *(limit for _, limit in self._limits)])
        self.reserve = min(self.total // 20, _MAX_RESERVE)  # tuning must leave this much free

    def free(self) -> int:
        """Return the bytes that can be taken before anything is swapped or killed."""
        room = [int(self._system().available)]
        for folder, limit in self._limits:
            used = int(_read(folder / "memory.current") or _read(folder / "memory.usage_in_bytes") or 0)
            stat = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
            # The page cache counts as usage, but the kernel gives it up first.
            cache = sum(int(stat.get(f"total_{k}", stat.get(k, 0))) for k in ("inactive_file", "active_file"))
            room.append(limit - used + cache)
        return max(0, min(room))
