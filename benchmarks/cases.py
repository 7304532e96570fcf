"""The workloads, with costs that a seed varies by up to 30% either way."""

import dataclasses
import itertools
import random
from pathlib import Path
from typing import Any

from benchmarks import accelerator
from recipes import workloads

Spec = tuple[str, dict[str, Any]]


def _module_with(name: str) -> Any:
    return workloads if hasattr(workloads, name) else accelerator


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    dataset: Spec
    step: Spec
    baseline: dict[str, Any]
    bottlenecks: tuple[str, ...] = ()  # what was planted, where tuning leaves one sure cause
    sweep: dict[str, list[Any]] = dataclasses.field(default_factory=dict)  # beyond the judge's usual grid
    search: dict[str, Any] = dataclasses.field(default_factory=dict)
    short_epochs: bool = False
    loop: str = ""  # accumulate, zip or validate: a kind that only a script can have
    other: Spec | None = None  # the zipped dataset, or the validation's
    collate: str | None = None
    for_boosts: bool = False

    def loader_arguments(self) -> dict[str, Any]:
        """Beside the knobs."""
        return {"collate_fn": getattr(workloads, self.collate)} if self.collate else {}

    def make_dataset(self) -> Any:
        return getattr(workloads, self.dataset[0])(**self.dataset[1])

    def make_other(self) -> Any:
        return getattr(workloads, self.other[0])(**self.other[1]) if self.other else None

    def make_step(self) -> Any:
        return getattr(_module_with(self.step[0]), self.step[0])(**self.step[1])

    def config(self) -> dict[str, Any]:
        def reference(spec: Spec) -> dict[str, Any]:
            return {"_target_": f"{Path(_module_with(spec[0]).__file__).resolve()}:{spec[0]}", **spec[1]}

        loader = self.baseline | ({} if "Stream" in self.dataset[0] else {"shuffle": True})
        loader |= {"collate_fn": reference((self.collate, {}))["_target_"]} if self.collate else {}
        return {
            "dataset": reference(self.dataset),
            "step": reference(self.step),
            "loader": loader,
            "search": self.search | ({"cache": False} if self.for_boosts else {}),  # it has a part of its own
        }

    def but(self, **arguments: Any) -> "Case":
        """The same with other dataset arguments."""
        return dataclasses.replace(self, dataset=(self.dataset[0], self.dataset[1] | arguments))


def _loader(workers: int, batch_size: int) -> dict[str, Any]:
    return {"num_workers": workers, "batch_size": batch_size}


def cases(seed: int) -> dict[str, Case]:
    """Ten kinds that any tuner can take, five of real loops, and seven in which the DataLoader itself is dear."""
    generator = random.Random(seed)

    def vary(value: float) -> Any:
        varied = value * generator.uniform(0.7, 1.3)
        return round(varied) if isinstance(value, int) else round(varied, 3)

    turns = itertools.count(seed)

    def on_device(fixed_ms: float, **more: float) -> Spec:
        """Every other workload synchronises in each step, and with the next seed the others do."""
        return "device_step", {"fixed_ms": vary(fixed_ms), "synchronizes": next(turns) % 2 == 0, **more}

    few, many = [0, 1, 2, 3, 4, 8], [2, 4, 6, 8, 12, 16, 20, 24, 32, 48]
    sizes = [16, 32, 64, 128, 256]
    stalls = {"latency_ms": vary(0.3), "slow_every": vary(400), "slow_ms": vary(200.0)}
    listed = [
        Case("jpeg", ("Jpegs", {"side": vary(320)}), on_device(8.0), _loader(16, 32), ("cpu",), {"num_workers": few}),
        Case(
            "blas",
            ("PackedFaces", {"side": vary(180), "products": vary(5)}),
            on_device(4.0),
            _loader(4, 16),
            ("cpu",),
            {"num_workers": [0, 1, 2, 3, 4], "intra_op_threads": [1, 2]},
        ),
        Case(
            "latency",
            ("Features", {"latency_ms": vary(8.0)}),
            on_device(10.0),
            _loader(2, 16),
            (),
            {"num_workers": many},
        ),
        Case(
            "short-epochs",
            ("Features", {"length": 16 * vary(40), "latency_ms": vary(1.0), "start_ms": vary(400.0)}),
            on_device(15.0),
            _loader(2, 16),
            sweep={"num_workers": [0, 1, 2, 3, 4, 6], "persistent_workers": [False, True]},
            short_epochs=True,
        ),
        Case(
            "rare-stalls",
            ("Features", stalls),
            on_device(10.0),
            _loader(2, 16),
            sweep={"num_workers": [2, 3, 4, 6, 8, 16], "prefetch_factor": [2, 8, 32]},
        ),
        Case(
            "in-memory", ("tensors", {"width": vary(32)}), on_device(0.3), _loader(4, 32), (), {"num_workers": few[:5]}
        ),
        Case(
            "cpu-training",
            ("Jpegs", {"side": vary(160)}),
            ("cpu_training", {"width": 8 * vary(4)}),
            _loader(4, 32),
            sweep={"num_workers": few[:5], "intra_op_threads": [1, 2]},
        ),
        Case(
            "slow-step",
            ("Features", {"latency_ms": vary(0.5)}),
            on_device(100.0),
            _loader(2, 16),
            ("step",),
            {"num_workers": [0, 1, 2, 4]},
        ),
        Case("cold-files", ("Files", {}), on_device(8.0), _loader(0, 32), (), {"num_workers": [*few, 6, 16]}),
        Case(
            "batch-size",
            ("Features", {"latency_ms": vary(0.1)}),
            on_device(10.0, sample_ms=vary(0.2)),
            _loader(2, 32),
            ("step",),
            {"num_workers": [0, 1, 2, 4], "batch_size": sizes[2:]},
            {"batch_size": sizes},
        ),
        Case(
            "object-store",
            ("Features", {"length": 2_000_000, "latency_ms": vary(40.0)}),
            on_device(10.0),
            _loader(8, 32),
            sweep={"num_workers": [64, 96, 128, 160, 224]},
        ),
        Case(
            "accumulation",
            ("Features", {"latency_ms": vary(2.0)}),
            on_device(15.0),
            _loader(1, 16),
            sweep={"num_workers": [2, 3, 4, 8], "prefetch_factor": [2, 8]},
            loop="accumulate",
        ),
        Case(
            "zipped",
            ("Features", {"latency_ms": vary(2.0)}),
            on_device(15.0),
            _loader(1, 16),
            sweep={"num_workers": [2, 4, 6, 8, 12]},
            loop="zip",
            other=("Features", {"latency_ms": vary(4.0)}),
        ),
        Case(
            "validation",
            ("Features", {"length": 16 * vary(30), "latency_ms": vary(0.3)}),
            on_device(10.0),
            _loader(2, 16),
            sweep={"num_workers": [1, 2], "persistent_workers": [True], "other_workers": [4, 6, 8]},
            short_epochs=True,
            loop="validate",
            other=("Features", {"length": 16 * vary(50), "latency_ms": vary(3.0), "start_ms": vary(200.0)}),
        ),
        Case(
            "queued-step",
            ("Features", {"latency_ms": vary(3.0)}),
            on_device(12.0, synchronizes=False),
            _loader(2, 16),
            ("step",),
            {"num_workers": [2, 4, 6, 8, 12]},
        ),
    ]
    plain = {"num_workers": few[:5], "intra_op_threads": [1]}
    dear = [
        Case(
            "detection",
            ("Detections", {"side": vary(192)}),
            on_device(10.0),
            _loader(4, 32),
            sweep=plain,
            collate="as_lists",
        ),
        Case(
            "scans",
            ("LargeImages", {"side": vary(768)}),
            on_device(10.0),
            _loader(4, 8),
            sweep={"num_workers": few[:5], "intra_op_threads": [1, 2]},
        ),
        Case(
            "jpeg-224",
            ("FloatJpegs", {"side": vary(400), "out": 224}),
            on_device(15.0),
            _loader(4, 32),
            sweep=plain,
        ),
        Case(
            "text", ("Sentences", {}), ("launching_accelerator", {"fixed_ms": vary(3.0)}), _loader(4, 32), sweep=plain
        ),
        Case(
            "rows", ("tensors", {"length": 2_000_000, "width": vary(64)}), on_device(1.0), _loader(4, 1024), sweep=plain
        ),
    ]
    store = next(case for case in listed if case.name == "object-store")
    dear.append(dataclasses.replace(store, name="threaded-store", search={"fetch_threads": "auto"}))
    step = on_device(15.0)
    dear.append(Case("torchvision", ("image_folder", {"side": vary(400)}), step, _loader(4, 32), sweep=plain))
    return {case.name: case for case in (*listed, *(dataclasses.replace(each, for_boosts=True) for each in dear))}
