"""A Lightning Trainer that knows nothing of autotune."""

import argparse
import sys
import time
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

sys.path.append(str(Path(__file__).resolve().parent.parent))
from workloads import Features


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(256, 10)

    def training_step(self, batch: list[torch.Tensor], index: int) -> torch.Tensor:
        time.sleep(0.02)  # stands in for a GPU's work
        return torch.nn.functional.cross_entropy(self.layer(batch[0] / 255), batch[1])

    def validation_step(self, batch: list[torch.Tensor], index: int) -> None:
        self.layer(batch[0] / 255)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", default="output")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--resume", action="store_true")
    arguments = parser.parse_args()
    train = DataLoader(Features(1200, latency_ms=5), batch_size=16, shuffle=True)
    trainer = lightning.Trainer(
        max_epochs=arguments.epochs,
        devices=arguments.devices,
        default_root_dir=arguments.out,
        callbacks=[ModelCheckpoint(arguments.out, every_n_train_steps=25, save_last=True)],
        enable_progress_bar=False,
    )
    last, steps = Path(arguments.out, "last.ckpt") if arguments.resume else None, 0
    if last:
        steps = torch.load(last)["global_step"]
        print(f"Resumed after epoch {steps // len(train)}")
    began = time.perf_counter()
    trainer.fit(Classifier(), train, DataLoader(Features(32), batch_size=16), ckpt_path=last)
    samples = (trainer.global_step - steps) * train.batch_size * arguments.devices
    print(f"{samples / (time.perf_counter() - began):.0f} samples/s")
