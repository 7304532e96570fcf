"""Plan the guard for each start of the script: its layers, and the folders that get an overlay.

The plan is widened when a write was refused. Nothing is mounted here.
"""

import contextlib
import dataclasses
import functools
import getpass
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from autotune.config.files import make_temporary_folder, remove_folder
from autotune.config.train_config import Config
from autotune.guard.plan import GuardPlan, existing_folder, is_within, outermost
from autotune.profiles import limits, machine

# A list of the safe kinds, since an overlay on a network file system can crash the kernel.
_LOCAL = frozenset({"ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs", "tmpfs", "overlay"})
_MANY_FILES = 500
_HUGGING_FACE = {
    "hub": "HF_HUB_CACHE",
    "datasets": "HF_DATASETS_CACHE",
    "modules": "HF_MODULES_CACHE",
    "assets": "HF_ASSETS_CACHE",
    "xet": "HF_XET_CACHE",
}
_VARIABLES = (
    "HUGGINGFACE_HUB_CACHE",
    "TRANSFORMERS_CACHE",
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "PYTORCH_KERNEL_CACHE_PATH",
    "NUMBA_CACHE_DIR",
    "MPLCONFIGDIR",
)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The folders that get an overlay."""

    overlaid: list[str]
    bypassed: list[str]  # inside overlaid folders: read directly, and not written


def mounts() -> dict[str, str]:
    """Return the kind of file system at each mount point."""
    found = {}
    table = limits.ROOT / "proc/self/mountinfo"
    for line in table.read_bytes().splitlines() if table.exists() else ():
        mount, _, source = line.partition(b" - ")
        point = re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), mount.split()[4])
        found[os.fsdecode(point)] = source.split()[0].decode()
    return found


def file_system(path: str) -> str:
    """Return the kind of file system that holds `path`."""
    table = mounts()
    return table.get(max((point for point in table if is_within(path, [point])), key=len, default=""), "")


def can_cover(folder: str) -> bool:
    """Whether an overlay can go on the folder: it must be local and writable, with nothing mounted inside it."""
    if any(point != folder and is_within(point, [folder]) for point in mounts()):
        return False
    return file_system(folder) in _LOCAL and os.access(folder, os.W_OK)


def cover_for(path: str) -> str | None:
    """Return the folder to cover for writing to `path`.

    The one above is preferred, as a mount point cannot be removed.
    """
    return next(filter(can_cover, (existing_folder(os.path.dirname(path)), existing_folder(path))), None)


def choose_layout(working: str, named: Sequence[str], written: Sequence[str], writable: Sequence[str]) -> Layout:
    """Choose the overlays for a script in the `working` folder.

    `named` are the paths in its command, and `written` those that it is known to write. `writable` ones need none.
    """
    named = [path for path in named if not is_within(path, writable) and not _read_directly(path)]
    wanted = [cover_for(path) for path in (*named, *written) if not is_within(os.path.dirname(path), [working])]
    inside = [path for path in written if is_within(path, [working])]
    if can_cover(working) and (inside or not _is_flat_data(working)):
        wanted.append(working)
    else:
        wanted += [cover_for(path) for path in (*named, *inside) if path != working]
    overlaid = outermost(folder for folder in wanted if folder and not is_within(folder, writable))
    kept = [working, *named, *written]
    return Layout(overlaid, [path for folder in overlaid for path in _bypassing(folder, kept, writable)])


def _entries(folder: str) -> Iterator[os.DirEntry[str]]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        yield from entries


def _is_special(entry: os.DirEntry[str]) -> bool:
    """Whether it is a socket, a pipe or a device, which would not reach its other end through an overlay."""
    return not (entry.is_symlink() or entry.is_file() or entry.is_dir())


def _is_flat_data(folder: str) -> bool:
    """Whether the folder itself holds very many files."""
    return any(count >= _MANY_FILES for count, _ in enumerate(each for each in _entries(folder) if each.is_file()))


def _read_directly(folder: str) -> bool:
    """Whether the folder is better left out of an overlay: it has very many files, or a special one."""
    pending, count = [folder], 0
    while pending:
        for entry in _entries(pending.pop()):
            count += 1
            if count >= _MANY_FILES or _is_special(entry):
                return True
            if entry.is_dir(follow_symlinks=False):
                pending.append(entry.path)
    return False


def _bypassing(folder: str, kept: Sequence[str], writable: Sequence[str]) -> Iterator[str]:
    """Yield the entries of an overlaid folder that bypass its overlay, except those on the way to `kept` paths."""
    for entry in _entries(folder):
        if is_within(entry.path, writable):
            continue
        if _is_special(entry):
            yield entry.path
        elif entry.is_dir(follow_symlinks=False):
            if any(is_within(path, [entry.path]) for path in kept):
                yield from _bypassing(entry.path, kept, writable)
            elif _read_directly(entry.path):
                yield entry.path


def _compile_cache() -> dict[str, str]:
    """Return the variable that keeps torch.compile's cache in its usual place, although a search replaces TMPDIR."""
    with contextlib.suppress(KeyError, OSError):  # a user without a name
        usual = os.path.join(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
        return {"TORCHINDUCTOR_CACHE_DIR": usual}
    return {}


def _cache_folders(environment: dict[str, str]) -> list[str]:
    """List where libraries keep what they download or compile. A search may write there, so that it is done once.

    HF_HOME and TORCH_HOME are not among them, as people keep their own models there too.
    """
    home = environment.get("HOME") or os.path.expanduser("~")
    general = environment.get("XDG_CACHE_HOME") or os.path.join(home, ".cache")
    hugging_face = environment.get("HF_HOME") or os.path.join(general, "huggingface")
    folders = [
        general,
        os.path.join(environment.get("TORCH_HOME") or os.path.join(general, "torch"), "hub"),
        *(environment.get(name) or os.path.join(hugging_face, part) for part, name in _HUGGING_FACE.items()),
        environment.get("TRITON_CACHE_DIR") or os.path.join(environment.get("TRITON_HOME") or home, ".triton"),
        environment.get("CUDA_CACHE_PATH") or os.path.join(home, ".nv"),
        *(environment.get(name) for name in _VARIABLES),
    ]
    return [os.path.expanduser(folder) for folder in folders if folder]


def _mps_folder(environment: dict[str, str]) -> str | None:
    """Return the folder through which CUDA programs reach NVIDIA's Multi-Process Service, if that runs."""
    folder = environment.get("CUDA_MPS_PIPE_DIRECTORY") or "/tmp/nvidia-mps"
    return folder if os.path.exists(os.path.join(folder, "control")) else None


_START_CUDA = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"
_START_SECONDS = 10  # the modules are loaded first, and waking many GPUs may then take longer


def start_gpu_driver() -> None:
    """Have CUDA load its kernel modules, on a host that has not run it yet.

    It does that through the setuid program nvidia-modprobe, which loses its rights under the guard.
    """
    if not (limits.ROOT / "dev/nvidia-uvm").exists() and machine.gpu_names()[0]:
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run([sys.executable, "-IS", "-c", _START_CUDA], capture_output=True, timeout=_START_SECONDS)


_PROBE = Path(__file__).with_name("probe.py")


@functools.cache
def kernel_layers() -> tuple[str, ...]:
    """Return those of "landlock", "traps" and "namespace" that work on this system."""
    if sys.platform != "linux":
        return ()
    folder = make_temporary_folder()
    try:
        done = subprocess.run([sys.executable, _PROBE, folder], capture_output=True, text=True, check=False)
    finally:
        remove_folder(folder)
    return tuple(done.stdout.split())


def is_guard_off(config: Config) -> bool:
    """Whether nothing is guarded: for a `dataset` config, and for a script that may write everywhere."""
    return not config.command or os.path.abspath(os.sep) in config.writable


def are_files_safe(config: Config) -> bool:
    """Whether the kernel keeps the script from changing the user's files."""
    return not is_guard_off(config) and "traps" in kernel_layers()


class GuardPlanner:
    """Makes the plan for each host of a search, from what earlier hosts have shown about where the script writes."""

    def __init__(self, config: Config, words: list[str], layers: Iterable[str]) -> None:
        self._working = os.path.realpath(config.folder)
        self._writable = [os.path.realpath(path) for path in config.writable]
        self._named = _paths_in(words, self._working)
        self._written: list[str] = []
        self._layers = list(layers)
        self._caches: list[str] = []
        self._plan: GuardPlan | None = None

    def prepare(self, scratch: Path, folder: Path, environment: dict[str, str]) -> tuple[GuardPlan, dict[str, str]]:
        """Return the plan for one start, and the script's environment under it."""
        environment = _compile_cache() | environment | {"PYTHONDONTWRITEBYTECODE": "1"}
        mps = _mps_folder(environment)
        self._caches = self._usable([*_cache_folders(environment), *filter(None, [mps])])
        temporary = _private_temporary(folder, environment.get("TMPDIR") or tempfile.gettempdir())
        real_scratch = os.path.realpath(scratch)
        own = [os.path.join(real_scratch, "output"), os.path.join(real_scratch, "mirror"), str(folder)]
        writable = outermost([*own, *self._caches, *filter(os.path.exists, self._writable)])
        writable_later = [path for path in self._writable if not is_within(path, writable)]
        chosen = self._layout(writable, writable_later)
        mirrors = "landlock" not in self._layers or not is_within(self._working, [*chosen.overlaid, *writable])
        layers = [*self._layers, "mirror"] if mirrors and "mirror" not in self._layers else list(self._layers)
        # NCCL uses NVLink only between ranks with the same /dev/shm, and MPS meets its clients there.
        shares_memory = bool(mps) or machine.stated_ranks_per_node() > 1
        self._plan = GuardPlan(
            real_scratch, str(folder), writable, writable_later, chosen.overlaid, chosen.bypassed, layers, shares_memory
        )
        return self._plan, environment | dict.fromkeys(("TMPDIR", "TEMP", "TMP"), temporary)

    def _layout(self, writable: list[str], writable_later: list[str]) -> Layout:
        if "namespace" not in self._layers:
            return Layout([], [])
        return choose_layout(self._working, self._named, [*self._written, *writable_later], writable)

    def _usable(self, candidates: list[str]) -> list[str]:
        """Keep the cache folders that hold nothing of the user's, as far as is known. Missing ones are created."""
        precious = [self._working, os.path.realpath(Path.home()), *self._named]
        resolved = (os.path.realpath(os.path.join(self._working, folder)) for folder in candidates)
        usable = outermost(folder for folder in resolved if not any(is_within(path, [folder]) for path in precious))
        for folder in usable:
            with contextlib.suppress(OSError):
                os.makedirs(folder, exist_ok=True)
        return list(filter(os.path.isdir, usable))

    def is_free(self, path: str) -> bool:
        """Whether the last plan let the script really write to `path`."""
        return bool(self._plan and is_within(path, [*self._plan.writable, self._plan.scratch]))

    def widen(self, refused: list[str]) -> bool:
        """Take the next step that may let these writes succeed. Returns False if there is none."""
        assert self._plan
        plan = self._plan
        if "namespace" in self._layers and (new := [path for path in refused if path not in self._written]):
            self._written += new
            if self._layout(plan.writable, plan.writable_later) != Layout(plan.overlaid, plan.bypassed):
                return True
        if "mirror" not in plan.layers and not all(map(plan.may_change, refused)):
            self._layers.append("mirror")
            return True
        if "namespace" in self._layers and any(is_within(path, plan.overlaid) for path in refused):
            self._layers.remove("namespace")  # the overlay itself is in the way, as with another user's files
            return True
        return False


def _paths_in(words: list[str], working: str) -> list[str]:
    """Return all that may be a path among a command's arguments, as in `--out runs/a` or `out=/data/a`."""
    values = (re.sub(r"^[\w.+-]+=", "", word) for word in words if "{scratch}" not in word)
    paths = (os.path.join(working, os.path.expanduser(value)) for value in values if value and "://" not in value)
    return [os.path.realpath(path) for path in paths if "\0" not in path]


def _private_temporary(folder: Path, real: str) -> str:
    """Create a TMPDIR that ends with the host. Links let the script read what the real one holds."""
    (temporary := folder / "tmp").mkdir()
    with contextlib.suppress(OSError):
        for name in os.listdir(real):
            if not name.startswith("autotune-"):
                (temporary / name).symlink_to(os.path.join(os.path.abspath(real), name))
    return str(temporary)
