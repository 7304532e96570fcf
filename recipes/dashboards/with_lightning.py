"""Give autotune's figures to a Lightning Trainer's loggers."""

import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader

import autotune

sys.path.append(str(Path(__file__).resolve().parent.parent))
from workloads import Features


class LogLoading(lightning.Callback):
    def on_train_batch_end(self, trainer: lightning.Trainer, module: lightning.LightningModule, *_: object) -> None:
        if trainer.global_step % trainer.log_every_n_steps == 0:
            for logger in trainer.loggers:
                logger.log_metrics(autotune.metrics(), trainer.global_step)


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(256, 10)

    def training_step(self, batch: list[torch.Tensor], index: int) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.layer(batch[0] / 255), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    logger = TensorBoardLogger("output")
    trainer = lightning.Trainer(max_epochs=1, logger=logger, log_every_n_steps=10, callbacks=[LogLoading()])
    trainer.fit(Classifier(), DataLoader(Features(400, latency_ms=5), batch_size=8, shuffle=True, num_workers=1))
