"""Plant one cause in each workload. Is it the first finding, and does its fix give what was predicted?"""

import contextlib
import dataclasses
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from autotune import load_tuned_loader
from autotune.config.train_config import load_config
from autotune.report.doubts import BUSY
from benchmarks import tuners
from benchmarks.busy import LOADS, neighbours

_FILES = {
    "": Path(__file__).with_name("slow_code.py"),
    "u": Path(__file__).with_name("unseen_code.py"),
    "w": tuners.ROOT / "recipes" / "workloads.py",
}


@dataclasses.dataclass(frozen=True)
class Planted:
    """`config(fixed)` is the workload. The first finding must be of `kind` and have `words`, or give no advice."""

    name: str
    config: Callable[[bool], dict[str, Any]]
    kind: str | None
    words: tuple[str, ...] = ()
    has_fix: bool = True
    whole_epochs: bool = False
    flags: tuple[str, ...] = ()


def ref(name: str, **arguments: Any) -> dict[str, Any]:
    """A name of `slow_code.py`, or after `u.` or `w.` one of another of `_FILES`."""
    file, _, name = name.rpartition(".")
    return {"_target_": f"{_FILES[file]}:{name}", **arguments}


def planted(seed: int) -> list[Planted]:
    scale = random.Random(seed).uniform(0.8, 1.25)

    def config(dataset: Any, step_ms: float, size: int, collate: str = "", **more: Any) -> dict[str, Any]:
        loader = {"batch_size": size, "num_workers": 2, "shuffle": True} | more.pop("loader", {})
        loader |= {"collate_fn": ref(collate)["_target_"]} if collate else {}
        return {"dataset": dataset, "step": {"sleep_ms": round(step_ms * scale, 2)}, "loader": loader} | more

    def fixable(dataset: str, *arguments: Any, **more: Any) -> Callable[[bool], dict[str, Any]]:
        return lambda fixed: config(ref(dataset, fixed=fixed), *arguments, **more)

    def rows(fixed: bool) -> dict[str, Any]:  # a subclass, which the indexing boost leaves alone
        return config(ref("IndexedRows" if fixed else "Rows"), 1, 1024, "as_they_are" * fixed, search={"boost": False})

    def collector(fixed: bool) -> dict[str, Any]:
        return config(ref("w.Features"), 0, 16) | {"step": ref("collecting", fixed_ms=30 * scale, fixed=fixed)}

    def sampler(fixed: bool) -> dict[str, Any]:
        loader = {"shuffle": False, "sampler": ref("Balanced", fixed=fixed), "persistent_workers": True}
        return config(ref("w.Features", length=1600), 10, 16, loader=loader)

    def weighted(fixed: bool) -> dict[str, Any]:
        loader = {"shuffle": False, "sampler": ref("u.Weighted", fixed=fixed)}
        return config(ref("w.Features", length=2_000_000), 10, 32, loader=loader)

    def decoding(fixed: bool) -> dict[str, Any]:
        return config(ref("w.Jpegs", side=400, decoded=fixed), 12, 32)

    def disk(fixed: bool) -> dict[str, Any]:
        return config(ref("w.Features", **({} if fixed else {"latency_ms": 1, "mb_per_sec": 8})), 10, 16)

    def restarts(fixed: bool) -> dict[str, Any]:
        return config(ref("w.EpochFeatures", length=480, latency_ms=2, start_ms=400, shared=fixed), 12, 16)

    def healthy(dataset: Any, step: Any) -> Callable[[bool], dict[str, Any]]:
        return lambda _: config(dataset, 0, 32) | {"step": step}

    unshuffled, transform = {"loader": {"shuffle": False}}, fixable("Augmented", 10, 32)
    lists = {False: "from_lists", True: "stacked"}
    return [
        Planted(
            "collate", lambda f: config(ref("Spectrograms"), 5, 32, lists[f]), "collate", ("slow_code.py", "stack")
        ),
        Planted("rows", rows, "rows"),
        Planted("views", fixable("Clips", 10, 16, "as_they_are"), "views", ("slow_code.py",)),
        Planted("iloc", fixable("Table", 5, 256), "reading", ("slow_code.py", "pandas")),
        Planted("hdf5", fixable("Slices", 10, 32), "reading", ("slow_code.py", "h5py", "chunk")),
        Planted("video", fixable("Videos", 10, 8), "threads", ("slow_code.py", "av")),
        Planted("collector", collector, "collection", ("slow_code.py",)),
        Planted("buffer", fixable("Buffered", 10, 16, **unshuffled), "startup", ("shuffle buffer",), whole_epochs=True),
        Planted("sampler", sampler, "startup", ("Balanced", "slow_code.py"), whole_epochs=True),
        Planted("transform", transform, "transform", ("Denoise", "slow_code.py")),
        Planted("decoding", decoding, "decoding", ("PIL",)),
        Planted("bandwidth", disk, "storage", ("bandwidth",)),
        Planted("restarts", restarts, "startup", ("workers",), whole_epochs=True),
        Planted("zip", fixable("u.Archived", 10, 32), "reading", ("unseen_code.py", "zipfile")),
        Planted("sqlite", fixable("u.Queried", 10, 32), "reading", ("unseen_code.py", "sqlite")),
        Planted("weighted", weighted, "sampler", ("Weighted", "unseen_code.py")),
        Planted("deepcopy", fixable("u.Annotated", 10, 64), "reading", ("unseen_code.py", "copy")),
        Planted("filter", fixable("u.Resampled", 10, 32), "reading", ("unseen_code.py", "numpy")),
        Planted("cut-short", transform, "transform", ("Denoise",), has_fix=False, flags=("--budget", "10")),
        Planted("healthy", healthy(ref("w.Features", latency_ms=0.5), {"sleep_ms": 40}), None, has_fix=False),
        Planted("healthy-jpeg", healthy(ref("w.Jpegs", side=160), {"sleep_ms": 40}), None, has_fix=False),
        Planted("healthy-cpu", healthy(ref("w.Jpegs", side=96), ref("w.cpu_training", width=96)), None, has_fix=False),
    ]


def _rate(folder: str, whole_epochs: bool) -> float:
    """Batches/s with the profile in `folder`, by a stopwatch."""
    config = load_config(folder)
    step = config.build("step", config.step) if config.step_kind == "real" else lambda _: time.sleep(config.step / 1000)
    loader = load_tuned_loader(config=folder, strict=True)

    def batches(until: float) -> Iterator[float]:
        for number, batch in enumerate(loader):
            step(batch)
            yield (now := time.perf_counter())
            if not whole_epochs and now > until and not number % max(1, loader.num_workers):
                return

    warm = list(batches(time.perf_counter() + 2.5))
    if whole_epochs:
        began = time.perf_counter()
        return len([*batches(0), *batches(0)]) / (time.perf_counter() - began)
    first = len(warm) // 4 // max(1, loader.num_workers) * max(1, loader.num_workers)
    return (len(warm) - 1 - first) / (warm[-1] - warm[first])


def _in_a_fresh_process(folder: str, whole_epochs: bool) -> float:
    """What forking and collecting cost depends on all that a process has imported."""
    return float(tuners.timed(["python", "-m", __name__, *["--whole-epochs"] * whole_epochs], folder)[0])


def _first_finding(each: Planted, found: dict[str, Any], *, is_busy: bool = False) -> tuple[bool, str]:
    """Whether the result names the planted cause first, or for a healthy workload gives no advice; and what it says."""
    if each.kind is None:
        advice = [f["title"] for f in found["findings"] if f["next_step"] and f["about"] != "baseline"]
        advice = [title for title in advice if not (is_busy and title == BUSY)]
        return not advice, f"It waits {found['measured']['data_wait']:.0%}. Advice: {advice or 'none'}"
    first = found["findings"][0]
    text = f"{first['title']}. {first['evidence']} {first['next_step']}"
    return first["kind"] == each.kind and all(word in text for word in each.words), text


def busy_diagnosis(seed: int, names: list[str]) -> Iterator[str]:
    """The same causes, beside each kind of load."""
    for each in (each for each in planted(seed) if each.name in names or not names):
        for load, states in LOADS.items():
            with neighbours(max(states), load):
                is_right, text = _first_finding(each, tuners.autotune(each.config(False), *each.flags), is_busy=True)
            yield f"{each.name}, {load}: " + ("right" if is_right else f"WRONG\n    {text}")


def diagnosis(seed: int, names: list[str]) -> Iterator[str]:
    """The fixed workload is searched too, and the two profiles are timed in turn."""
    for each in (each for each in planted(seed) if each.name in names or not names):
        with contextlib.ExitStack() as stack:
            found, folder = stack.enter_context(tuners.searched(each.config(False), *each.flags))
            is_right, text = _first_finding(each, found)
            doubts = [f["title"] for f in found["findings"] if f["about"] == "measurement"]
            line = f"{each.name}: {'right' if is_right else 'WRONG'}"
            if each.has_fix:
                _, fixed = stack.enter_context(tuners.searched(each.config(True)))
                rates = [[_in_a_fresh_process(at, each.whole_epochs) for at in (folder, fixed)] for _ in range(2)]
                gain, predicted = (
                    statistics.geometric_mean(new / old for old, new in rates),
                    found["findings"][0]["gain"] or 1,
                )
                line += f", predicted {predicted:.2f}x, gave {gain:.2f}x ({predicted / gain - 1:+.0%})"
            yield f"{line}\n    {text}" + f"\n    Doubts: {doubts}" * bool(doubts)


if __name__ == "__main__":
    print(_rate(".", "--whole-epochs" in sys.argv))
