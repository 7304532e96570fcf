"""A case as a script that trains on so many samples: `live_script.py CASE SEED SAMPLES [SETTINGS]`.

The settings are JSON, and without them it has the case's baseline. It imports nothing of autotune.
"""

import json
import sys

from torch.utils.data import DataLoader

from benchmarks.accelerator import finished_at
from benchmarks.cases import cases
from benchmarks.judge import Judge
from benchmarks.loops import Training

if __name__ == "__main__":
    case, left = cases(int(sys.argv[2]))[sys.argv[1]], int(sys.argv[3])
    judge = Judge(case, 0)
    if sys.argv[4:]:
        loader, other = judge.prepared(json.loads(sys.argv[4]))
    else:
        judge.cool()
        arguments = case.baseline | case.loader_arguments()
        loader = DataLoader(judge.dataset, shuffle=True, **arguments)
        other = case.other and DataLoader(case.make_other(), shuffle=True, **arguments)
    training = Training(case)
    while left > 0:
        for samples in training.epoch(loader, other):
            if (left := left - samples) <= 0:
                break
    finished_at()
