"""A case as an ordinary training script: `train_script.py CASE SEED`.

With a batch size as a third argument, it prints its samples/s after a few seconds; a fourth is plain settings, as
JSON, to use in place of its own. Under torchrun the third argument is settings, which it times.
"""

import json
import os
import sys
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from benchmarks.cases import Case, cases
from benchmarks.judge import Judge
from benchmarks.loops import Training


def train(case: Case, timed_size: int | None) -> None:
    arguments = case.baseline | case.loader_arguments() | ({"batch_size": timed_size} if timed_size else {})
    loader, training = DataLoader(case.make_dataset(), shuffle=True, **arguments), Training(case)
    other = case.other and DataLoader(case.make_other(), shuffle=case.loop == "zip", **arguments)
    if timed_size:
        getattr(loader.dataset, "evict", int)()
        print(training.rate(loader, other, 6.0 if case.dataset[1].get("slow_every") else 4.0))
    while not timed_size:
        sum(training.epoch(loader, other))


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
    if "RANK" in os.environ:
        time_ranks(chosen.but(decoded=True), sys.argv[3])
    elif sys.argv[4:]:
        print(Judge(chosen, 4.0).rate(json.loads(sys.argv[4])))
    else:
        train(chosen, int(sys.argv[3]) if sys.argv[3:] else None)
