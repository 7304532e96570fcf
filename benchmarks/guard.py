"""What the file guard costs a script that reads small files from the page cache, where a cost shows most."""

import contextlib
import io
import random
import statistics
import sys
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Listener
from pathlib import Path

import numpy as np
import yaml
from PIL import Image

from autotune.config.train_config import load_config
from autotune.guard.planner import GuardPlanner
from autotune.hosts.messages import HostSetup
from autotune.hosts.process import HostProcess
from autotune.hosts.watchdog import HangLimits

LAYERS = {
    "unguarded": None,
    "unguarded again": None,
    "with namespaces": ("landlock", "traps", "namespace"),
    "without namespaces": ("landlock", "traps"),
}
WORK = {
    "open and read, 20,000 files": ("many", "read", 1000),
    "open and decode, 20,000 files": ("many", "decode", 100),
    "open and read, 400 files": ("few", "read", 1000),
    "open and decode, 400 files": ("few", "decode", 100),
}
STARTS, ROUNDS = 8, 30  # two starts of one program differ by a few percent, through their layout in memory


def _fill(folder: Path, seed: int) -> None:
    pixels = np.random.default_rng(seed).integers(0, 255, (64, 64, 3), np.uint8)
    Image.fromarray(pixels).save(picture := io.BytesIO(), "JPEG")
    for name, count in (("many", 20_000), ("few", 400)):
        for number in range(count):
            (path := folder / name / str(number % 20) / f"{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(picture.getvalue())


@contextlib.contextmanager
def _readers(folder: Path) -> Iterator[dict]:
    with Listener(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as stack:
        command = [sys.executable, str(Path(__file__).with_name("guard_reader.py")), str(listener.address[1])]
        (folder / "train_cfg.yaml").write_text(yaml.safe_dump({"command": command}))
        (log := folder / ".autotune/output.log").parent.mkdir(exist_ok=True)
        log.touch()
        config, readers = load_config(folder), {}
        for name, layers in LAYERS.items():
            planner = layers and GuardPlanner(config, command, layers)
            host = HostProcess(config, log, HostSetup(), HangLimits(), planner=planner)
            stack.callback(host.close)
            readers[name] = stack.enter_context(listener.accept())
        yield readers


def guard(seed: int) -> Iterator[str]:
    draw = random.Random(seed)
    times = {work: {name: [] for name in LAYERS} for work in WORK}
    with tempfile.TemporaryDirectory() as folder:
        _fill(Path(folder), seed)
        for _ in range(STARTS):
            with _readers(Path(folder)) as readers:
                for work, (data, action, count) in WORK.items():
                    for _ in range(ROUNDS):
                        for name in draw.sample(list(readers), len(readers)):
                            readers[name].send((data, action, draw.randrange(20_000), count))
                            times[work][name].append(readers[name].recv() / count)
    for work, found in times.items():
        plain = found.pop("unguarded")
        ratios = {name: statistics.median(map(float.__truediv__, own, plain)) for name, own in found.items()}
        costs = ", ".join(f"{name} {ratio - 1:+.1%}" for name, ratio in ratios.items())
        yield f"{work}, {statistics.median(plain) * 1e6:.1f} microseconds each: {costs}"
