"""A loop that does nothing but take batches: `empty_loop.py BATCHES [traceml]`.

It prints the microseconds for each, and its memory in MB after a tenth of them and at the end.
"""

import contextlib
import functools
import sys
import time

import psutil
import torch
from torch.utils.data import DataLoader

if __name__ == "__main__":
    count, step = int(sys.argv[1]), contextlib.nullcontext
    if sys.argv[2:]:
        import traceml_ai as traceml

        traceml.init(mode="auto")
        step = functools.partial(traceml.trace_step, torch.nn.Linear(1, 1))
    # With no workers of its own and this config, a live run seeds each batch and changes nothing.
    with open("train_cfg.yaml", "w") as config:
        config.write("{command: python train.py, search: {num_workers: 0}}")
    for number in DataLoader(range(count), None):
        if number == count // 10:
            early, began = psutil.Process().memory_info().rss, time.perf_counter()
        with step():
            pass
    each = (time.perf_counter() - began) / (count - count // 10)
    print("figures", each * 1e6, early / 2**20, psutil.Process().memory_info().rss / 2**20)
