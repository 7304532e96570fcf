import sys
import time

import torch
from data import Rows

torch.multiprocessing.set_start_method("fork", force=True)  # as the script has no __main__ guard
model = torch.nn.Linear(2, 1)
loader = torch.utils.data.DataLoader(Rows(), 4, shuffle=True)
for step, batch in enumerate(loader):
    model(batch).sum().backward()
    time.sleep(0.02)
    if step == int(sys.argv[1]):
        break
print("workers", loader.num_workers)
