import os
import subprocess
import sys

import torch

from autotune.script.standins import StandIns

SAVING = """
import io, os, pathlib, shutil, tempfile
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
descriptor, draft = tempfile.mkstemp(".pt", dir="out")
with os.fdopen(descriptor, "wb") as file:
    save("trial", file)
os.replace(draft, "out/last.pt")
save("trial", draft := tempfile.mkstemp(".pt", dir="out")[1])
os.replace(draft, "out/last.pt")
for final in ("out/step-7", "out/old", "out/step-7"):
    os.mkdir("out/draft")
    save(final, "out/draft/model.pt")
    pathlib.Path("out/draft/state.json").write_text("{}")
    shutil.rmtree(final, ignore_errors=True)
    os.rename("out/draft", final)
    assert load(f"{final}/model.pt") == final
os.makedirs("out/run-2/step-9")
save("trial", "out/run-2/step-9/model.bin")
save("trial", "scratch/output/model.bin")
shutil.copy("scratch/output/model.bin", "out/pytorch_model.bin")
shutil.move("scratch/output/model.bin", "out/moved.bin")
os.makedirs("out-of-the-way/hub")
save("trial", "out-of-the-way/last.pt")
save("download", "out-of-the-way/hub/weights.pth")
os.mkdir("shared")
save("trial", "shared/last.pt")
pathlib.Path("log.txt").write_text("other files are the script's own business")
os.rename("log.txt", "log.old")
save("trial", "scratch/output/free.pt")
"""


def contents(folder):
    return {path: path.is_dir() or path.read_bytes() for path in folder.rglob("*")}


def test_checkpoints_are_neither_changed_nor_removed_nor_left(project):
    for folder in ("out/old", "elsewhere", "scratch/output"):
        os.makedirs(folder)
    for name in ("last.pt", "best.pth.tar", "plain", "old/epoch-1.pt"):
        torch.save("precious", f"out/{name}")
    before = contents(project.folder / "out")
    environment = os.environ | {"_AUTOTUNE_SCRATCH": str(project.folder / "scratch"), "TORCH_HOME": "out-of-the-way"}
    subprocess.run([sys.executable, "-c", SAVING], env=environment, check=True)
    project.write("shared/notes.txt", "someone else's, in a folder that the script made")
    StandIns(str(project.folder / "scratch")).tidy()
    assert os.listdir("shared") == ["notes.txt"] and os.listdir("out-of-the-way") == ["hub"]
    assert torch.load("out-of-the-way/hub/weights.pth") == "download"
    assert contents(project.folder / "out") == before and not os.listdir("elsewhere")
    assert os.path.exists("log.old") and torch.load("scratch/output/free.pt") == "trial"
