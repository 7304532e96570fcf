"""The cases' training loops, and a stopwatch for them. Nothing here imports autotune."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from benchmarks.accelerator import finished_at
from benchmarks.cases import Case

GROUP = 8  # batches in an accumulated step


class Training:
    def __init__(self, case: Case) -> None:
        self.case, self._step = case, case.make_step()
        self._weight = torch.zeros(1, requires_grad=True)
        self._optimizer = torch.optim.SGD([self._weight], lr=0.1) if case.loop else None

    def _learn(self, batches: list[Any]) -> int:
        for batch in batches:
            self._step(batch)
            if self._optimizer:  # so that the script has gradients and an optimizer, as a real one does
                self._weight.sum().backward()
        if self._optimizer:
            self._optimizer.step()
        return sum(len(batch[0]) for batch in batches)

    def epoch(self, loader: DataLoader, other: DataLoader | None) -> Iterator[int]:
        """Yields the samples of each optimizer step. `other` is zipped with the loader, or is the validation."""
        batches = (pair[0] for pair in zip(loader, other, strict=False)) if self.case.loop == "zip" else iter(loader)
        while group := list(itertools.islice(batches, GROUP if self.case.loop == "accumulate" else 1)):
            yield self._learn(group)
        if self.case.loop == "validate":
            with torch.no_grad():
                for batch in other:
                    self._step(batch)

    def rate(self, loader: DataLoader, other: DataLoader | None, seconds: float) -> float:
        """Samples/s: over whole epochs if they are short, else over whole rounds of the workers."""
        if self.case.short_epochs:
            for each in filter(None, (loader, other)):
                # What is paid once in a whole run. Under `autotune run` it is also when the settings are applied.
                with torch.set_grad_enabled(each is loader):
                    next(iter(each)) if not each.persistent_workers else list(each)
            began, samples = finished_at(), 0
            while time.perf_counter() - began < seconds:
                samples += sum(self.epoch(loader, other))
            return samples / (finished_at() - began)
        started, opened, samples = time.perf_counter(), None, 0
        for number, count in enumerate(self.epoch(loader, other)):
            now, samples = time.perf_counter(), samples + count
            if not number or (self.case.loop != "accumulate" and number % max(1, loader.num_workers)):
                continue
            if opened is None and now - started > 0.3:
                opened, samples = finished_at(), 0
            elif opened and now - opened >= seconds:
                break
        return samples / (finished_at() - (opened or started))
