import time

import torch


class Rows(torch.utils.data.Dataset):
    def __init__(self, reader="slow"):
        self.seconds = {"slow": 0.01, "quick": 0.002}[reader]

    def __len__(self):
        return 4000

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return torch.full((2,), float(index))


def tensors():
    return torch.utils.data.TensorDataset(torch.zeros(400_000, 8))
