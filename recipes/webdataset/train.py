"""A loop over a WebDataset of four shards that knows nothing of autotune."""

import time
from pathlib import Path

import numpy as np
import torch
import webdataset

SHARDS = [Path(__file__).with_name("data") / f"{number}.tar" for number in range(4)]


def fetch(sample: tuple[np.ndarray, int]) -> tuple[np.ndarray, int]:
    time.sleep(0.004)  # stands in for remote storage
    return sample


def make_dataset() -> webdataset.WebDataset:
    for number, path in enumerate(SHARDS):
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            with webdataset.TarWriter(str(path)) as shard:
                for key in range(320 * number, 320 * (number + 1)):
                    shard.write({"__key__": str(key), "npy": np.full(8, key / 1000, np.float32), "cls": key % 10})
    shards = webdataset.WebDataset(list(map(str, SHARDS)), shardshuffle=False)
    return shards.shuffle(50).decode().to_tuple("npy", "cls").map(fetch).batched(16)


if __name__ == "__main__":
    loader, model = webdataset.WebLoader(make_dataset(), batch_size=None, num_workers=1), torch.nn.Linear(8, 10)
    optimizer, began, samples = torch.optim.SGD(model.parameters(), lr=0.01), time.perf_counter(), 0
    for features, labels in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(features), labels).backward()
        optimizer.step()
        time.sleep(0.02)  # stands in for a GPU's work
        samples += len(labels)
    print(f"{samples / (time.perf_counter() - began):.0f} samples/s")
