"""Ways in which scripts save. Each checks that it reads back what it wrote."""

import csv
import glob
import gzip
import io
import json
import logging
import os
import pickle
import shutil
import sqlite3
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import load, save


def with_torch():
    save("trial", "out/last.pt")
    assert load("out/last.pt") == load("out/newest.pt") == "trial"
    save(torch.ones(3), f=Path("out/mapped.pt"))
    assert load("out/mapped.pt", mmap=True).sum() == 3
    with gzip.open("out/model.gz", "wb") as file:
        save("trial", file)
    assert load(io.BytesIO(gzip.decompress(Path("out/model.gz").read_bytes()))) == "trial"
    size = os.path.getsize("out/step-1.pt")
    with open("out/step-1.pt", "ab") as file:
        save("trial", file)
    assert os.path.getsize("out/step-1.pt") > size
    torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(1)), "out/traced.pt")
    assert torch.jit.load("out/traced.pt")(torch.ones(1)) == 1


def distributed_checkpoint():
    import torch.distributed.checkpoint as checkpoint

    checkpoint.save({"weight": torch.ones(2)}, checkpoint_id="out/sharded")
    checkpoint.load(state := {"weight": torch.zeros(2)}, checkpoint_id="out/sharded")
    assert state["weight"].sum() == 2


def with_libraries():
    np.save("out/array.npy", np.arange(3))
    assert np.load("out/array.npy", mmap_mode="r").sum() == 3
    np.savez_compressed("out/arrays", first=np.arange(3))
    np.savetxt("out/array.txt.bz2", np.arange(3))
    np.arange(3).tofile("out/raw")
    assert np.load("out/arrays.npz")["first"].sum() == np.loadtxt("out/array.txt.bz2").sum() == 3
    assert np.fromfile("out/raw", int).sum() == 3
    Path("out/plain").write_bytes(pickle.dumps("trial"))
    assert pickle.loads(Path("out/plain").read_bytes()) == "trial"
    with open("out/table.csv", "a", newline="") as table, open("out/state.json", "w") as state:
        csv.writer(table).writerow([1, 2])
        json.dump({}, state)
    assert Path("out/table.csv").read_text() == "precious1,2\n" and Path("out/state.json").read_text() == "{}"
    logging.FileHandler("out/log.txt").emit(logging.makeLogRecord({"msg": "trial"}))
    assert Path("out/log.txt").read_text() == "precioustrial\n"


def with_hugging_face():
    import safetensors.torch
    import tokenizers

    safetensors.torch.save_file({"weight": torch.ones(2)}, "out/model.safetensors")
    assert safetensors.torch.load_file("out/model.safetensors")["weight"].sum() == 2
    tokenizers.Tokenizer(tokenizers.models.BPE()).save("out/tokenizer.json")
    assert "BPE" in Path("out/tokenizer.json").read_text()


def with_moves():
    shutil.move("out/best.pt", "out/backup.pt")
    save("trial", "out/best.pt")
    assert (Path("out/backup.pt").read_text(), load("out/best.pt")) == ("precious", "trial")
    descriptor, draft = tempfile.mkstemp(".pt", dir="out")
    with os.fdopen(descriptor, "wb") as file:
        save("draft", file)
    os.replace(draft, "out/last.pt")
    save("elsewhere", draft := tempfile.mktemp())
    os.rename(draft, "out/step-9.pt")
    assert (load("out/last.pt"), load("out/step-9.pt")) == ("draft", "elsewhere")
    for old in sorted(glob.glob("out/step-*.pt"))[:-3]:
        os.remove(old)
    assert sorted(glob.glob("out/step-*.pt")) == [f"out/step-{number}.pt" for number in (2, 3, 9)]
    os.rename("out/old", "out/older")
    os.symlink("older", "out/latest")
    assert Path("out/latest/epoch-1.pt").read_text() == "precious" and not os.path.exists("out/old")


def a_cache_and_its_marker():
    assert not os.path.exists("features/done")
    os.makedirs("features")
    save(torch.ones(9), "features/all.pt")
    Path("features/done").touch()
    assert sorted(os.listdir("features")) == ["all.pt", "done"]


def natively():
    save("copied", "out/last.pt")
    assert os.system("cp out/last.pt out/best.pt && chmod 600 out/plain && rm out/table.csv") == 0
    assert load("out/best.pt") == "copied" and not os.path.exists("out/table.csv")
    with sqlite3.connect("out/runs.db") as database:
        database.execute("create table runs (loss)")
    subprocess.run(["sh", "-c", "echo trial > note.txt"], check=True)


def starting_afresh():
    shutil.rmtree("out")
    os.makedirs("out")
    assert os.listdir("out") == []
    save("trial", "out/last.pt")


IN_PYTHON = [with_torch, distributed_checkpoint, with_libraries, with_moves, a_cache_and_its_marker]
