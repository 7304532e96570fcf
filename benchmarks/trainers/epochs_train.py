"""Seeded training that prints its losses and the rate of each epoch: `epochs_train.py RECIPE|timm EPOCHS [DATA]`.

It takes a recipe's dataset, or an image folder through timm's own dataset, loader and a model of its tests.
"""

import json
import random
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset

from autotune.config.train_config import load_config
from autotune.loading.building import build_dataset

_, name, epochs, *data = sys.argv
random.seed(0), np.random.seed(0), torch.manual_seed(0), torch.set_num_threads(1)
if name == "timm":
    import timm
    from timm.data import create_dataset, create_loader

    dataset, model = create_dataset("", data[0], is_training=True), timm.create_model("test_vit", img_size=64)
    loader = create_loader(dataset, (3, 64, 64), 32, is_training=True, num_workers=2, device=torch.device("cpu"))
else:
    config = load_config(Path(__file__).parent.parent.parent / "recipes" / name)
    whole, workers = build_dataset(config), 6 if name == "slow-disk" else 2
    dataset = Subset(whole, range(min(len(whole), 2400)))
    loader = DataLoader(dataset, config.baseline["batch_size"], shuffle=True, num_workers=workers)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(whole[0][0].numel(), 10))
optimizer, losses, rates = torch.optim.SGD(model.parameters(), lr=1e-6), [], []
for _ in range(int(epochs)):
    began = time.perf_counter()
    for inputs, labels in loader:
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(model(inputs.float()), labels)).backward()
        optimizer.step()
        losses.append(loss.item())
        time.sleep(0.005)  # stands in for a GPU's work
    rates.append(len(dataset) / (time.perf_counter() - began))
print(json.dumps({"losses": losses, "rates": rates}))
