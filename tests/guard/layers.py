"""The guard's layers as test parameters, and a way to compare whole trees."""

import os
import sys
from pathlib import Path

import pytest

from autotune.guard.planner import kernel_layers
from tests.conftest import UNGUARDED

WITHOUT = [sys.executable, str(Path(__file__).with_name("without.py"))]
PREFIXES = {
    "namespaces": [],
    # Where the tests run as root, this is the way that every other user takes.
    "user": ["unshare", "--user", "--map-user=1000", "--map-group=1000"],
    "docker": [*WITHOUT, "namespaces"],
    "nothing": [*WITHOUT, "namespaces,landlock"],
}
_NEEDS = {"namespaces": {"traps", "namespace"}, "user": {"traps", "namespace"}, "docker": {"traps"}, "nothing": set()}


def needs(layer):
    """Skip a test where the kernel lacks the layer. `conftest.py` lists such skips at the end of the run."""
    works = sys.platform == "linux" and _NEEDS[layer] <= set(kernel_layers())
    return pytest.mark.skipif(not works, reason=f"{UNGUARDED} '{layer}'")


def layers(*names):
    return pytest.mark.parametrize("layer", [pytest.param(name, marks=needs(name)) for name in names or PREFIXES])


def fill(folder):
    """The results of a week's training."""
    names = "last.pt best.pt plain old/epoch-1.pt step-1.pt step-2.pt step-3.pt log.txt table.csv state.json array.npy"
    for name in (*names.split(), "model.safetensors", "model.gz", "traced.pt"):
        (path := folder / "out" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("precious")
    (folder / "out/newest.pt").symlink_to("last.pt")


def tree(folder, *ignored):
    """All that a user could notice of each file and folder."""
    found = {}
    for at, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name not in (".autotune", "tuned", *ignored)]
        for path in (os.path.join(at, name) for name in (*folders, *files) if name not in ignored):
            facts = os.lstat(path)
            content = os.readlink(path) if os.path.islink(path) else os.path.isfile(path) and Path(path).read_bytes()
            found[os.path.relpath(path, folder)] = (facts.st_mode, facts.st_mtime_ns, facts.st_ino, content)
    return found


def leftovers(project):
    """What a search has left in its scratch folders."""
    return list(project.folder.glob(".autotune/*/*/scratch*"))
