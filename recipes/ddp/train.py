"""DistributedDataParallel under torchrun, knowing nothing of autotune."""

import argparse
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

sys.path.append(str(Path(__file__).resolve().parent.parent))
from workloads import Features

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path, default="output")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--resume", action="store_true")
    arguments = parser.parse_args()
    arguments.out.mkdir(exist_ok=True)
    dist.init_process_group("gloo")
    dataset = Features(3200, latency_ms=5)
    loader = DataLoader(dataset, batch_size=16, sampler=DistributedSampler(dataset))
    model, done = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 10)), 0
    if arguments.resume:
        weights, done = torch.load(arguments.out / "last.pt")
        model.load_state_dict(weights)
        print(f"Resumed after epoch {done}")
    optimizer, began = torch.optim.SGD(model.parameters(), lr=0.01), time.perf_counter()
    for epoch in range(done, arguments.epochs):
        loader.sampler.set_epoch(epoch)
        for step, (features, labels) in enumerate(loader, 1):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(features / 255), labels).backward()
            optimizer.step()
            time.sleep(0.02)  # stands in for a GPU's work
            if step % 50 == 0 and dist.get_rank() == 0:
                torch.save((model.state_dict(), epoch + step // len(loader)), arguments.out / "last.pt")
    if dist.get_rank() == 0:
        print(f"{(arguments.epochs - done) * len(dataset) / (time.perf_counter() - began):.0f} samples/s")
    dist.destroy_process_group()
