"""Times settings with a plain DataLoader and a stopwatch. It imports nothing from autotune."""

import functools
import itertools
import os
import random
import statistics
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from threadpoolctl import ThreadpoolController
from torch.utils.data import DataLoader

from benchmarks.cases import Case
from benchmarks.loops import Training

CORES = len(os.sched_getaffinity(0))
Pick = dict[str, Any]
Rival = Callable[[], Any]  # makes a loader of another kind, in a process that has one thread

warnings.filterwarnings("ignore", "This DataLoader will create")
_BLAS = ThreadpoolController().select(user_api="blas")
_DEFAULTS = {
    "num_workers": 0,
    "prefetch_factor": 2,
    "persistent_workers": False,
    "pin_memory": False,
    "intra_op_threads": torch.get_num_threads(),
    "worker_threads": _BLAS.info()[0]["num_threads"],
}


def _limit_blas(count: int, worker_id: int = 0) -> None:
    if _BLAS.info()[0]["num_threads"] != count:
        _BLAS.limit(limits=count)


def _loader(dataset: Any, pick: Pick, **arguments: Any) -> DataLoader:
    if pick["num_workers"]:
        arguments |= {knob: pick[knob] for knob in ("num_workers", "prefetch_factor", "persistent_workers")}
        arguments["worker_init_fn"] = functools.partial(_limit_blas, pick["worker_threads"])
    return DataLoader(dataset, pick["batch_size"], shuffle=True, pin_memory=pick["pin_memory"], **arguments)


class Judge:
    def __init__(self, case: Case, seconds: float) -> None:
        self.case, self.dataset, self._other, self._training = (
            case,
            case.make_dataset(),
            case.make_other(),
            Training(case),
        )
        # A window must hold many of the rare stalls, and several rounds of workers that take a second for a batch.
        costs = case.dataset[1]
        self._seconds = seconds * (2 if costs.get("slow_every") else 5 if costs.get("latency_ms", 0) > 20 else 1)

    def complete(self, pick: Pick) -> Pick:
        """Every knob, in one form for equal loaders."""
        full = _DEFAULTS | {"batch_size": self.case.baseline["batch_size"]}
        if self.case.other:  # the second loader's, where they are not the first one's
            full |= {"other_workers": None, "other_persistent": None}
        full |= {knob: value for knob, value in pick.items() if knob in full and value is not None}
        idle = () if full["num_workers"] else ("prefetch_factor", "persistent_workers", "worker_threads")
        return full | {knob: _DEFAULTS[knob] for knob in idle}

    def cool(self) -> None:
        if hasattr(self.dataset, "evict"):
            self.dataset.evict()

    def loader(self, pick: Pick) -> DataLoader:
        return _loader(self.dataset, self.complete(pick), **self.case.loader_arguments())

    def rate(self, pick: Pick | Rival, seconds: float | None = None) -> float:
        return self._training.rate(*self.prepared(pick), seconds or self._seconds)

    def prepared(self, pick: Pick | Rival) -> tuple[Any, DataLoader | None]:
        """Set the threads, and make the loaders. A rival may have the `pick` that its second loader is to have."""
        rival, pick = (pick, getattr(pick, "pick", {"intra_op_threads": 1})) if callable(pick) else (None, pick)
        pick = self.complete(pick)
        self.cool()
        torch.set_num_threads(pick["intra_op_threads"])
        _limit_blas(pick["intra_op_threads"])
        other = pick | {
            knob: pick[name]
            for knob, name in (("num_workers", "other_workers"), ("persistent_workers", "other_persistent"))
            if pick.get(name) is not None
        }
        loader = rival() if rival else self.loader(pick)
        return loader, self._other and _loader(self._other, other)

    def interleaved(self, picks: Iterable[Pick | Rival], rounds: int, seconds: float | None = None) -> list[float]:
        """Mean rates. Each round runs every distinct pick once, in a new order."""
        keys = [pick if callable(pick) else tuple(self.complete(pick).items()) for pick in picks]
        rates: dict[Any, list[float]] = {key: [] for key in keys}
        for number in range(rounds):
            for key in random.Random(number).sample(list(rates), len(rates)):
                rates[key].append(self.rate(key if callable(key) else dict(key), seconds))
        return [statistics.geometric_mean(rates[key]) for key in keys]

    def sweep(self) -> tuple[Pick, int]:
        """The best settings on the grid, and the fewest workers that come within 3% of them."""
        grid = {"worker_threads": [1]} | self.case.sweep
        points = [self.complete(dict(zip(grid, values, strict=True))) for values in itertools.product(*grid.values())]
        rough = sorted(
            zip(self.interleaved(points, 1, self._seconds / 2), range(len(points)), strict=True), reverse=True
        )
        near = [points[index] for rate, index in rough if rate > 0.93 * rough[0][0]]
        leanest = sorted(near, key=lambda point: point["num_workers"])[:2]
        final = [points[index] for _, index in rough[:3]] + leanest
        if self.case.step[0] == "device_step":
            final.append(final[0] | {"pin_memory": True})
        rates = self.interleaved(final, 2)
        fewest = min(
            point["num_workers"] for point, rate in zip(final, rates, strict=True) if rate >= 0.97 * max(rates)
        )
        return final[rates.index(max(rates))], fewest
