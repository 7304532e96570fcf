"""Hugging Face's Trainer on a `datasets` dataset of images. A third argument makes that a shuffled stream."""

import sys

import datasets
import torch
import transformers
from common import BATCH, EPOCHS, FILES, WORKERS, EpochLog, augmented, small_cnn

log = EpochLog()


class Classifier(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = small_cnn()

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        log.add((loss := torch.nn.functional.cross_entropy(self.model(images), labels)).item())
        return {"loss": loss}


class Log(transformers.TrainerCallback):
    def on_epoch_end(self, *arguments: object, **options: object) -> None:
        log.end_epoch()


def collate(rows: list[dict]) -> dict[str, torch.Tensor]:
    labels = torch.tensor([row["label"] for row in rows])
    return {"images": torch.stack([augmented(row["image"]) for row in rows]), "labels": labels}


if __name__ == "__main__":
    columns = {"image": list(map(str, FILES)), "label": [int(path.parent.name) for path in FILES]}
    dataset = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    if sys.argv[3:]:
        dataset = dataset.to_iterable_dataset(num_shards=8).shuffle(seed=0, buffer_size=32)
    arguments = transformers.TrainingArguments(
        "output",
        max_steps=EPOCHS * len(FILES) // BATCH,
        per_device_train_batch_size=BATCH,
        dataloader_num_workers=WORKERS,
        remove_unused_columns=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    transformers.Trainer(Classifier(), arguments, collate, dataset, callbacks=[Log()]).train()
