"""Datasets, batches and steps that behave as they do on a GPU."""

import time

import torch
from torch.utils.data import Dataset, IterableDataset, default_collate

from benchmarks.accelerator import device

WIDTH = 2**13  # so that a batch of four is too large for CUDA to copy from pageable memory without waiting


class Rows(Dataset):
    def __init__(self, length=100_000, ms=0.0):
        self.length, self.ms = length, ms

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.ms / 1000)
        return torch.full((WIDTH,), float(index), device="cpu"), index


class RowStream(IterableDataset):
    def __init__(self, length=100_000):
        self.rows = Rows(length)

    def __iter__(self):
        return map(self.rows.__getitem__, range(len(self.rows)))


class OnDevice(Rows):
    """It keeps its data on the device, as small datasets do."""

    def __init__(self, **options):
        super().__init__(**options)
        self.table = torch.ones(8, device=device().NAME)

    def __getitem__(self, index):
        time.sleep(self.ms / 1000)
        return self.table, index


def with_positions(samples):
    return *default_collate(samples), torch.arange(16).expand(len(samples), -1)


def with_positions_later(samples):
    return with_positions(samples) if samples[0][1] >= 160 else default_collate(samples)


class Labelled(torch.Tensor):
    """A tensor with an attribute, which survives the hand-over from a worker and not pinning."""

    def new_empty(self, *sizes, **options):
        return super().new_empty(*sizes, **options).as_subclass(Labelled)


def labelled(samples):
    rows, labels = default_collate(samples)
    (rows := rows.as_subclass(Labelled)).source = "camera"
    return [rows, labels]


class SelfPinning:
    """A batch as in torch's own example, whose `pin_memory()` changes it in place."""

    def __init__(self, samples):
        self.rows, self.labels = default_collate(samples)

    def pin_memory(self):
        if not self.rows.is_pinned():
            time.sleep(0.02)
            self.rows = self.rows.pin_memory()
        return self


class EventInCycle:
    """Garbage that only the collector frees, and that aborts a fork which does."""

    def __init__(self):
        self.event, self.cycle = torch.Event(device().NAME), self
        self.event.record()


def step(ms=10.0, habit="", from_step=0):
    """A step that queues its work and returns. It has its `habit` from step `from_step` on."""
    accelerator, weight, steps = device(), torch.ones(1, requires_grad=True, device="cpu"), [0]
    accelerator.launch(0)

    def run(batch):
        rows, has_habit = batch.rows if isinstance(batch, SelfPinning) else batch[0], steps[0] >= from_step
        sent = rows.to(accelerator.NAME, non_blocking=True) if habit.startswith(("zeroes", "uploads")) else None
        accelerator.launch(ms / 1000)
        if habit == "synchronizes":
            torch.accelerator.synchronize()
        elif habit == "zeroes" and has_habit:
            rows.zero_()
        elif habit == "zeroes in numpy" and has_habit:
            rows.numpy()[:] = 0
        elif habit == "captures" and has_habit and (steps[0] - from_step) % 10 == 0:
            with accelerator.capturing():
                time.sleep(0.02)
        elif habit == "leaves events":
            EventInCycle()
        elif habit == "pauses" and steps[0] == from_step:
            time.sleep(2)
        (weight * 1).sum().backward()
        steps[0] += 1
        return sent

    return run
