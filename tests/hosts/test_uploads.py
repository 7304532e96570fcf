import subprocess
import sys

import pytest

from tests.test_integrations import needs

pytestmark = pytest.mark.integration


def silenced(code):
    start = "from autotune.hosts import startup; startup._block_uploads()\n"
    return subprocess.check_output([sys.executable, "-c", start + code], text=True).splitlines()[-1]


@needs("lightning")
def test_lightning_saves_to_files_but_not_to_urls(project):
    code = """
import fsspec, os, lightning
trainer = lightning.Trainer(logger=False)
trainer.strategy.connect(lightning.LightningModule())
for path in ("memory://far/last.ckpt", "near.ckpt"):
    trainer.save_checkpoint(path)
print(fsspec.filesystem("memory").find("/"), os.listdir())
"""
    assert silenced(code) == "[] ['near.ckpt']"


@needs("transformers", "accelerate")
def test_the_hugging_face_trainer_does_not_reach_the_hub(project):
    code = """
import socket, torch, transformers
def refuse(*arguments, **options): raise SystemExit("it used the network")
socket.getaddrinfo = socket.socket.connect = refuse
trainer = transformers.Trainer(torch.nn.Linear(1, 1), transformers.TrainingArguments("out", push_to_hub=True))
trainer.save_model()
print(trainer.push_to_hub())
"""
    assert silenced(code) == "None"
