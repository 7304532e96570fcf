"""A Hugging Face Trainer with accumulation and evaluation, on an image folder: `hugging_face_train.py DATA WORKERS`."""

import sys
from pathlib import Path

import datasets
import numpy as np
import torch
import transformers


def resized(rows: dict[str, list]) -> dict[str, list]:
    pixels = (np.asarray(image.convert("RGB").resize((64, 64)), np.float32) / 255 for image in rows["image"])
    return {"pixel_values": [torch.from_numpy(each).permute(2, 0, 1) for each in pixels], "labels": rows["label"]}


def split(name: str) -> datasets.Dataset:
    paths = sorted(Path(sys.argv[1], name).glob("*/*.jpg"))
    rows = datasets.Dataset.from_dict({"image": list(map(str, paths)), "label": [int(p.parent.name) for p in paths]})
    return rows.cast_column("image", datasets.Image()).with_transform(resized)


small = {"hidden_size": 96, "num_hidden_layers": 3, "num_attention_heads": 3, "intermediate_size": 192}
options = transformers.TrainingArguments(
    "output",
    per_device_train_batch_size=16,
    per_device_eval_batch_size=16,
    gradient_accumulation_steps=4,
    num_train_epochs=30,
    eval_strategy="epoch",
    save_strategy="epoch",
    save_total_limit=1,
    dataloader_num_workers=int(sys.argv[2]),
    remove_unused_columns=False,
)
transformers.Trainer(
    transformers.ViTForImageClassification(transformers.ViTConfig(image_size=64, num_labels=10, **small)),
    options,
    train_dataset=split("train"),
    eval_dataset=split("val"),
    compute_metrics=lambda found: {"accuracy": (found.predictions.argmax(1) == found.label_ids).mean()},
).train()
