"""Train a small ResNet on a folder of JPEGs, on the GPU if there is one: `SCRIPT TRAINER DATA STEPS`.

TRAINER is a key of `TRAINERS`. The last line printed has a hash of the losses, and the samples/s of the
second half of the steps.
"""

import hashlib
import itertools
import json
import os
import random
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from resnet_train import Photos, resnet
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

TRAINER, DATA, STEPS = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BATCH, SIDE, WIDTH = (64, 224, 32) if DEVICE.type == "cuda" else (8, 32, 2)
WORKERS, SAMPLES = 2, 200_000
losses: list[torch.Tensor] = []
times: list[float] = []


def logged_loss(scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    losses.append((loss := nn.functional.cross_entropy(scores, labels)).detach().clone())
    times.append(time.perf_counter())
    return loss


def train(model: nn.Module, loader: Iterable) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for images, labels in itertools.islice(loader, STEPS):
        optimizer.zero_grad()
        logged_loss(model(images.to(DEVICE, non_blocking=True)), labels.to(DEVICE, non_blocking=True)).backward()
        optimizer.step()


def with_cuda_graphs(model: nn.Module, dataset: Photos) -> None:
    compiled = torch.compile(model.to(DEVICE), mode="reduce-overhead")
    train(compiled, DataLoader(dataset, BATCH, shuffle=True, num_workers=WORKERS))


def with_nccl(model: nn.Module, dataset: Photos) -> None:
    torch.distributed.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo")
    loader = DataLoader(dataset, BATCH, sampler=DistributedSampler(dataset), num_workers=WORKERS, pin_memory=True)
    train(nn.parallel.DistributedDataParallel(model.to(DEVICE)), loader)
    torch.distributed.destroy_process_group()


def with_timm(model: nn.Module, dataset: Photos) -> None:
    """Its loader copies and normalises the next batch on a second CUDA stream."""
    from timm.data import ImageDataset, create_loader

    pictures = ImageDataset(str(DATA))
    pictures.reader.samples *= SAMPLES // len(pictures)
    train(model.to(DEVICE), create_loader(pictures, SIDE, BATCH, is_training=True, num_workers=WORKERS, device=DEVICE))


def with_lightning(model: nn.Module, dataset: Photos) -> None:
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: list[torch.Tensor], index: int) -> torch.Tensor:
            return logged_loss(self.model(batch[0]), batch[1])

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), lr=0.01)

    trainer = lightning.Trainer(max_steps=STEPS, precision="bf16-mixed", enable_progress_bar=False)
    trainer.fit(Classifier(), DataLoader(dataset, BATCH, shuffle=True, num_workers=WORKERS))


def collate_by_name(samples: list[tuple[torch.Tensor, int]]) -> dict[str, torch.Tensor]:
    return dict(zip(("images", "labels"), torch.utils.data.default_collate(samples), strict=True))


def with_hugging_face(model: nn.Module, dataset: Photos) -> None:
    import transformers

    class Classifier(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, images: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
            return {"loss": logged_loss(self.model(images), labels)}

    arguments = transformers.TrainingArguments(
        "output",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        dataloader_num_workers=WORKERS,
        bf16=DEVICE.type == "cuda",
        remove_unused_columns=False,
        report_to="none",
        disable_tqdm=True,
    )
    transformers.Trainer(Classifier(), arguments, collate_by_name, dataset).train()


TRAINERS = {
    "lightning": with_lightning,
    "hugging_face": with_hugging_face,
    "timm": with_timm,
    "nccl": with_nccl,
    "cuda_graphs": with_cuda_graphs,
}

if __name__ == "__main__":
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.backends.cudnn.deterministic = True
    TRAINERS[TRAINER](resnet((1, 1), WIDTH), Photos(DATA, SIDE, SAMPLES))
    digest, later = hashlib.sha256(str(torch.stack(losses).tolist()).encode()).hexdigest(), times[len(times) // 2 :]
    print("\n" + json.dumps({"losses": digest[:16], "rate": BATCH * (len(later) - 1) / (later[-1] - later[0])}))
