"""SPDL's two loaders, in the shape that the judge times."""

import dataclasses
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import RandomSampler, default_collate

from benchmarks.judge import Judge, Rival


@dataclasses.dataclass(frozen=True)
class _Timed:
    loader: Any
    num_workers: int = 1  # its batches come as they are ready, and in no rounds

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)


def _in_threads(judge: Judge, count: int) -> Callable[[], _Timed]:
    from spdl.dataloader import DataLoader

    dataset, case = judge.dataset, judge.case
    collate, size = case.loader_arguments().get("collate_fn", default_collate), case.baseline["batch_size"]
    options = {"preprocessor": dataset.__getitem__, "batch_size": size, "aggregator": collate, "num_threads": count}
    return lambda: _Timed(DataLoader(RandomSampler(dataset), **options))


def _in_processes(judge: Judge, count: int) -> Callable[[], _Timed]:
    from spdl.dataloader import get_pytorch_dataloader

    options = {"num_workers": count, "multiprocessing_context": "fork", **judge.case.loader_arguments()}
    return lambda: _Timed(get_pytorch_dataloader(judge.dataset, judge.case.baseline["batch_size"], True, **options))


def best(judge: Judge) -> tuple[str, Rival] | None:
    """The fastest of a few settings of each, with its name. None where SPDL is not installed."""
    if not importlib.util.find_spec("spdl"):
        return None
    waits = "fetch_threads" in judge.case.search
    rivals = {f"{count} threads": _in_threads(judge, count) for count in ((128, 256) if waits else (2, 4))}
    rivals |= {f"{count} processes": _in_processes(judge, count) for count in (() if waits else (2, 4))}
    rates = dict(zip(rivals, judge.interleaved(rivals.values(), 1), strict=True))
    return (name := max(rates, key=rates.__getitem__)), rivals[name]
