"""A case as an ordinary training script: `train_script.py CASE SEED`.

Under torchrun, with settings as a third argument, it times them and prints the job's samples/s.
"""

import sys
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from benchmarks.cases import Case, cases


def train(case: Case) -> None:
    loader, step = DataLoader(case.make_dataset(), shuffle=True, **case.baseline), case.make_step()
    for batch in loader:
        step(batch)


def time_ranks(case: Case, settings: str) -> None:
    workers, prefetch, _, threads, _ = settings.split("/")
    dist.init_process_group("gloo")
    torch.set_num_threads(int(threads))
    queue = {"num_workers": int(workers), "prefetch_factor": int(prefetch)} if int(workers) else {}
    size, step = case.baseline["batch_size"], case.make_step()
    batches = iter(DataLoader(case.make_dataset(), size, shuffle=True, **queue))
    for number in range(110):
        if number == 10:
            began = time.perf_counter()
        step(next(batches))
    if dist.get_rank() == 0:
        print(dist.get_world_size() * 100 * size / (time.perf_counter() - began))
    dist.destroy_process_group()


if __name__ == "__main__":
    chosen = cases(int(sys.argv[2]))[sys.argv[1]]
    if len(sys.argv) > 3:
        time_ranks(chosen.but(decoded=True), sys.argv[3])
    else:
        train(chosen)
