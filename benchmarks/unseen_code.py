"""Five more slow habits, written after the diagnosis was, so that it could not be shaped to them."""

import copy
import os
import sqlite3
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Sampler

from benchmarks.slow_code import Long
from recipes.workloads import DATA


class Archived(Long):
    """A zip file that is opened for each sample, or once in each process."""

    def __init__(self, fixed: bool = False) -> None:
        self.fixed, self.path, self.archive, self.opener = fixed, DATA / "archived.zip", None, 0
        if not self.path.exists():
            DATA.mkdir(exist_ok=True)
            with zipfile.ZipFile(self.path, "w") as archive:
                for number in range(1000):
                    archive.writestr(f"{number}.bin", bytes(4096))

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        if not (self.fixed and self.opener == os.getpid()):
            self.archive, self.opener = zipfile.ZipFile(self.path), os.getpid()
        return torch.frombuffer(bytearray(self.archive.read(f"{index % 1000}.bin")), dtype=torch.uint8), index % 10


class Queried(Long):
    """SQLite, asked by a column without an index, or with one."""

    def __init__(self, fixed: bool = False) -> None:
        self.path, self.connection = DATA / f"queried-{fixed}.sqlite", None
        if not self.path.exists():
            DATA.mkdir(exist_ok=True)
            with sqlite3.connect(self.path) as database:
                database.execute(f"create table rows (name text {'primary key' * fixed}, features blob)")
                database.executemany("insert into rows values (?, ?)", ((str(n), bytes(64)) for n in range(30_000)))

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        self.connection = self.connection or sqlite3.connect(self.path)
        rows = self.connection.execute("select features from rows where name = ?", [str(index % 30_000)]).fetchall()
        return torch.frombuffer(bytearray(rows[0][0]), dtype=torch.uint8), index % 10


class Weighted(Sampler):
    """Weighted draws, one at a time or many in one call."""

    def __init__(self, dataset: Any, fixed: bool = False) -> None:
        self.length, self.draws = len(dataset), 10_000 if fixed else 1
        self.weights = np.random.default_rng(0).dirichlet(np.ones(150_000))

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[int]:
        for _ in range(self.length // self.draws):
            yield from np.random.choice(len(self.weights), self.draws, p=self.weights).tolist()


class Annotated(Long):
    """A deep copy of an image's whole annotation, of which only the boxes are used."""

    def __init__(self, fixed: bool = False) -> None:
        objects = [{"box": [n, n, 9, 9], "outline": [[n, point] for point in range(30)]} for n in range(16)]
        self.fixed, self.record = fixed, {"objects": objects}

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        record = self.record if self.fixed else copy.deepcopy(self.record)
        return torch.tensor([each["box"] for each in record["objects"]]), index % 10


def filter_bank() -> np.ndarray:
    return np.sinc(np.subtract.outer(np.arange(256), np.arange(512) / 2)).astype(np.float32)


class Resampled(Long):
    """Audio, through a filter that is computed for each sample, or once."""

    def __init__(self, fixed: bool = False) -> None:
        self.audio, self.bank = np.ones(512, dtype=np.float32), filter_bank() if fixed else None

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        bank = filter_bank() if self.bank is None else self.bank
        return torch.from_numpy(bank @ self.audio), index % 10
