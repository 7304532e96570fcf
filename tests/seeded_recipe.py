"""Runs a recipe's train.py with a seed, and writes each rank's losses to a file: `seeded_recipe.py FILE WORKERS STEPS`.

Loaders without workers get WORKERS. Under `autotune run --live`, the boosts are switched at every tenth step.
"""

import functools
import os
import random
import runpy
import sys

import numpy as np
import torch
from torch.utils.data import DataLoader

_, name, workers, steps = sys.argv
real_init, real_backward, losses = DataLoader.__init__, torch.Tensor.backward, []


@functools.wraps(real_init)
def init(loader, *arguments, **options):
    real_init(loader, *arguments, **options | {"num_workers": options.get("num_workers") or int(workers)})


def switch_boosts(is_on):
    from autotune.config.knobs import WORKER_BOOSTS
    from autotune.config.settings import with_knobs
    from autotune.live_run.run import started_runs

    live = started_runs()[0].loaders[0]
    live.tuner.start_over(with_knobs(live.baseline, **WORKER_BOOSTS if is_on else {}))
    live._apply(live.tuner.best)


def backward(loss, *arguments, **options):
    real_backward(loss, *arguments, **options)
    losses.append(f"{loss.item().hex()} {random.random()} {np.random.rand()} {torch.rand(()).item()}\n")
    if "autotune.live_run.run" in sys.modules and len(losses) % 10 == 0:
        switch_boosts(len(losses) % 20 > 0)
    if len(losses) == int(steps):
        sys.exit()


DataLoader.__init__, torch.Tensor.backward = init, backward
random.seed(0), np.random.seed(0), torch.manual_seed(0)
sys.argv, sys.path[0] = ["train.py", "--epochs", "2"], os.getcwd()
try:
    runpy.run_path("train.py", run_name="__main__")
finally:
    with open(f"{name}-{os.environ.get('RANK', 0)}", "w") as file:
        file.writelines(losses)
