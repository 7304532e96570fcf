import os
import subprocess
import sys

import torch

SAVING = """
import io, os, pathlib, shutil
from autotune.script import checkpoints
checkpoints.install()
from torch import load, save

save("trial", "out/last.pt")
assert load("out/last.pt") == "trial" and os.path.getsize("out/last.pt")
save("trial", pathlib.Path("out/epoch-9"))
shutil.copyfile("out/epoch-9", "out/best.pth.tar")
shutil.copy2("out/epoch-9", "out/plain")
shutil.copy("out/last.pt", "elsewhere")
save("trial", "out/tmp")
os.replace("out/tmp", "out/plain")
save("trial", "out/tmp")
pathlib.Path("out/tmp").rename("out/best.pth.tar")
save("trial", "out/tmp")
shutil.move("out/tmp", "out/step-5")
for name in ("out/plain", "out/brand-new", "out/last.pt"):
    with open(name, "wb") as file:
        save("trial", file)
    assert load(name) == "trial"
save("trial", buffer := io.BytesIO())
pathlib.Path("out/new.ckpt").write_bytes(buffer.getvalue())
os.rename("out/old/epoch-1.pt", "out/previous.pt")
os.link("out/last.pt", "out/linked")
os.symlink("last.pt", "out/latest")
os.remove("out/plain")
pathlib.Path("out/best.pth.tar").unlink()
shutil.rmtree("out/old")
pathlib.Path("log.txt").write_text("other files are the script's own business")
os.rename("log.txt", "log.old")
save("trial", "scratch/output/free.pt")
"""


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if not path.is_dir()}


def test_checkpoints_are_neither_changed_nor_removed_nor_left(project):
    for folder in ("out/old", "elsewhere", "scratch/output"):
        os.makedirs(folder)
    for name in ("last.pt", "best.pth.tar", "plain", "old/epoch-1.pt"):
        torch.save("precious", f"out/{name}")
    before = contents(project.folder / "out")
    environment = os.environ | {"_AUTOTUNE_SCRATCH": str(project.folder / "scratch")}
    subprocess.run([sys.executable, "-c", SAVING], env=environment, check=True)
    assert contents(project.folder / "out") == before and not os.listdir("elsewhere")
    assert os.path.exists("log.old") and torch.load("scratch/output/free.pt") == "trial"
