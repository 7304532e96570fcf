"""Give autotune's figures to the loggers of Hugging Face's Trainer."""

import sys
from pathlib import Path

import torch
import transformers

import autotune

sys.path.append(str(Path(__file__).resolve().parent.parent))
from workloads import Features


class Trainer(transformers.Trainer):
    def log(self, logs: dict[str, float], *arguments: object, **options: object) -> None:
        super().log(logs | autotune.metrics(), *arguments, **options)


class Classifier(torch.nn.Linear):
    def forward(self, features: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": torch.nn.functional.cross_entropy(super().forward(features / 255), labels)}


def collate(samples: list[tuple[torch.Tensor, int]]) -> dict[str, torch.Tensor]:
    return dict(zip(("features", "labels"), torch.utils.data.default_collate(samples), strict=True))


if __name__ == "__main__":
    arguments = transformers.TrainingArguments(
        "output", num_train_epochs=1, logging_steps=10, report_to="tensorboard", dataloader_num_workers=1
    )
    Trainer(Classifier(256, 10), arguments, collate, Features(400, latency_ms=5)).train()
