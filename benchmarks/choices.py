"""Three choices of three values each, against a sweep of all 27 combinations."""

import io
import itertools
import json
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks import tuners
from benchmarks.cases import Case
from benchmarks.judge import Judge
from recipes import pictures

_VALUES = {
    "decoder": ["by_rows", "opencv", "pillow"],
    "scaling": ["float64", "table", "in_place"],
    "labels": ["parsed", "searched", "listed"],
}
_GRID = {"num_workers": [0, 1, 2, 3, 4], "intra_op_threads": [1]}


class Alternatives(pictures.Pictures):
    """Every combination gives the same samples, but for rounding."""

    def __init__(self, decoder: str, scaling: str, labels: str, side: int) -> None:
        super().__init__("pillow" if decoder == "by_rows" else decoder, side=side, count=64)
        self.by_rows, self.scaling, self.labels = decoder == "by_rows", scaling, labels
        self.rows = [{"name": f"{number}.jpg", "label": number % 10} for number in range(2000)]
        self.text, self.table = json.dumps(self.rows[:600]), np.arange(256, dtype=np.float32) / 255

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        content, name = self.items[index % 64], f"{index % 64}.jpg"
        if self.by_rows:
            image = Image.open(io.BytesIO(content))
            pixels = np.concatenate([image.crop((0, top, image.width, top + 8)) for top in range(0, 160, 8)])
        else:
            pixels = self.decode(content)
        pixels = pixels[:160, :160]
        if self.scaling == "float64":
            scaled = (pixels / 255).clip(0, 1).astype(np.float32)
        elif self.scaling == "table":
            scaled = self.table[pixels]
        else:
            scaled = pixels.astype(np.float32)
            scaled /= 255
        rows = json.loads(self.text) if self.labels == "parsed" else self.rows
        row = rows[index % 64] if self.labels == "listed" else [each for each in rows if each["name"] == name].pop()
        return torch.from_numpy(scaled[::4, ::4].copy()), row["label"]


class _Case(Case):
    def make_dataset(self) -> Any:
        return Alternatives(**self.dataset[1])


def _judge(arguments: dict[str, Any], seconds: float) -> Judge:
    step, baseline = ("accelerator", {"fixed_ms": 4}), {"num_workers": 2, "batch_size": 32}
    return Judge(_Case("choices", ("", arguments), step, baseline, sweep=_GRID), seconds)


def choices(seed: int, names: list[str]) -> Iterator[str]:
    """The sweep starts a process for each combination, as the search does, and runs each worker count once."""
    side, swept, began = 8 * round(28 * random.Random(seed).uniform(0.8, 1.25)), [], time.perf_counter()
    pictures.files(side, 64)
    for values in itertools.product(*_VALUES.values()):
        arguments = dict(zip(_VALUES, values, strict=True), side=side)
        output, _ = tuners.timed(["python", "-m", __name__, json.dumps(arguments)], tempfile.gettempdir())
        swept += [(rate, arguments, pick) for rate, pick in json.loads(output)]
    sweep_seconds = time.perf_counter() - began
    config = _judge(swept[0][1], 0).case.config() | {
        "dataset": {"_target_": f"{Path(__file__)}:Alternatives", "side": side}
        | {name: f"${{choice:{name}}}" for name in _VALUES},
        "search": {
            "boost": False,
            "choices": {name: {"values": values, "tolerance": 0.01} for name, values in _VALUES.items()},
        },
    }
    found = tuners.autotune(config)
    top = [each[1:] for each in sorted(swept, key=lambda each: -each[0])[:4]]
    entrants = [(found["choices"] | {"side": side}, found["settings"]), *top]
    judges, rates = [_judge(arguments, 1.2) for arguments, _ in entrants], np.zeros(len(entrants))
    for turn in range(5):
        for number in random.Random(turn).sample(range(len(entrants)), len(entrants)):
            rates[number] += judges[number].rate(entrants[number][1])
    yield f"the sweep's best: {entrants[1 + int(rates[1:].argmax())]}, in {sweep_seconds:.0f} s"
    yield f"the search: {found['choices']}, {found['settings']['num_workers']} workers, {found['combinations']}"
    yield (
        f"{rates[0] / rates[1:].max():.2f} of the sweep's best, in {found['wall']:.0f} s, "
        f"{found['wall'] / sweep_seconds:.2f} of its time; {found['speedup']:.2f}x the baseline"
    )


if __name__ == "__main__":
    one = _judge(json.loads(sys.argv[1]), 1.0)
    picks = [dict(zip(_GRID, values, strict=True), worker_threads=1) for values in itertools.product(*_GRID.values())]
    print(json.dumps([(one.rate(pick), pick) for pick in picks]))
