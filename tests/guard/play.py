"""Play seeded random file operations in each of the folders 0, 1, 2..., and print what each one gave."""

import errno
import glob
import json
import os
import random
import shutil
import stat
import sys
import tempfile
from pathlib import Path

NAMES = ("a", "b", "d", "e", "link", "latest")
# Where both paths of a call are bad, it does not matter which one is blamed.
ERRORS = dict.fromkeys((errno.ENOENT, errno.ENOTDIR, errno.ELOOP), "no such path")


def fill(folder):
    """The user's files."""
    for name in ("a", "d/a", "d/b", "d/e/a"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"the user's {name}")
    (folder / "link").symlink_to("d")
    (folder / "latest").symlink_to("d/a")


def write(path, mode):
    with open(path, mode) as file:
        return file.write("new"), file.name


def kind(path, follow):
    found = os.stat(path, follow_symlinks=follow)
    return stat.S_IFMT(found.st_mode), stat.S_ISREG(found.st_mode) and (found.st_size, found.st_mode)


def elsewhere(path):
    before = os.getcwd()
    os.chdir(path)
    try:
        return os.path.relpath(os.getcwd(), before), sorted(os.listdir()), write("b", "a"), Path("b").read_text()
    finally:
        os.chdir(before)


def temporary(path):
    with tempfile.NamedTemporaryFile(dir=path) as file:
        return os.path.exists(file.name)


def in_a_child(path):
    if not (child := os.fork()):
        try:
            write(path, "w")
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1]


def everything():
    return sorted(
        (at, name, os.readlink(path) if os.path.islink(path) else os.path.isfile(path) and Path(path).read_text())
        for at, folders, files in os.walk(".")
        for name in (*folders, *files)
        if (path := os.path.join(at, name))
    )


OPERATIONS = {
    "write": lambda one, other: write(one, "w"),
    "append": lambda one, other: write(one, "a"),
    "create": lambda one, other: write(one, "x"),
    "update": lambda one, other: write(one, "r+"),
    "child": lambda one, other: in_a_child(one),
    "read": lambda one, other: Path(one).read_text(),
    "touch": lambda one, other: os.path.isdir(one) or Path(one).touch(),
    "truncate": lambda one, other: os.path.isdir(one) or os.truncate(one, 2),
    "chmod": lambda one, other: os.chmod(one, 0o750),
    "stat": lambda one, other: kind(one, True),
    "lstat": lambda one, other: kind(one, False),
    "exists": lambda one, other: (os.path.exists(one), os.access(one, os.R_OK)),
    "realpath": lambda one, other: os.path.relpath(os.path.realpath(one)),
    "list": lambda one, other: sorted(os.listdir(one)),
    "scan": lambda one, other: sorted((each.path, each.is_symlink(), each.is_file()) for each in os.scandir(one)),
    "glob": lambda one, other: sorted(glob.glob(f"{one}/*")),
    "mkdir": lambda one, other: os.mkdir(one),
    "makedirs": lambda one, other: os.makedirs(one, exist_ok=True),
    "remove": lambda one, other: os.remove(one),
    "rmdir": lambda one, other: os.rmdir(one),
    "rmtree": lambda one, other: shutil.rmtree(one),
    "rename": os.rename,
    "replace": lambda one, other: str(Path(one).replace(other)),
    "move": lambda one, other: os.path.isdir(one) or shutil.move(one, other),
    "copy": shutil.copy2,
    "link": lambda one, other: os.link(one, other, follow_symlinks=False),
    "symlink": lambda one, other: os.symlink(os.path.basename(one), other),
    "chdir": lambda one, other: elsewhere(one),
    "temporary": lambda one, other: temporary(one),
}


def play(seed):
    draw, results = random.Random(seed), []
    for _ in range(25):
        name = draw.choice(sorted(OPERATIONS))
        paths = ["/".join(draw.choices(NAMES, k=draw.choice((1, 1, 1, 2, 2, 3)))) for _ in range(2)]
        try:
            result = OPERATIONS[name](*paths)
        except OSError as error:
            result = "refused" if error.errno == errno.EACCES else ERRORS.get(error.errno, f"error {error.errno}")
        results.append([name, *paths, result])
    return [*results, ["everything", everything()]]


if __name__ == "__main__":
    top, played = os.getcwd(), []
    for seed in range(int(sys.argv[1])):
        os.chdir(os.path.join(top, str(seed)))
        played.append(play(seed))
    print("played", json.dumps(played))
