"""Write autotune's figures to TensorBoard from a loop of your own."""

import sys
import time
from pathlib import Path

from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter

import autotune

sys.path.append(str(Path(__file__).resolve().parent.parent))
from workloads import Features

if __name__ == "__main__":
    loader = autotune.watch(DataLoader(Features(400, latency_ms=5), batch_size=8, shuffle=True, num_workers=1))
    with SummaryWriter("output") as writer:
        for step, _ in enumerate(loader):
            time.sleep(0.01)  # stands in for the training step
            if step % 10 == 0:
                for name, value in autotune.metrics().items():
                    writer.add_scalar(name, value, step)
