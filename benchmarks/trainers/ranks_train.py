"""Each rank reads its share of the segmentation job for three epochs. The first then prints the MB that caches take."""

import os
from pathlib import Path

import psutil
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.real_files import Segmentation

dist.init_process_group("gloo")
sampler = DistributedSampler(dataset := Segmentation())
loader = DataLoader(dataset, 8, sampler=sampler, num_workers=1)
for epoch in range(3):
    sampler.set_epoch(epoch)
    for images, _ in loader:
        dist.all_reduce(images.mean())
dist.barrier()
if not dist.get_rank():
    files = [path for rank in psutil.Process().parent().children() for path in Path(f"/proc/{rank.pid}/fd").iterdir()]
    stores = [os.stat(path) for path in files if path.exists() and "autotune-cache" in os.readlink(path)]
    print(sum({each.st_ino: each.st_blocks for each in stores}.values()) * 512 / 2**20)
dist.barrier()
